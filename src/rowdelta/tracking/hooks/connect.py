"""Connects a model to its tracked tables, so that they learn of each lookup and each write."""

from collections.abc import Hashable, Iterable, Mapping

from torch import Tensor, fx, nn
from torch.utils.hooks import RemovableHandle

from rowdelta._compat import require, torch_export, torch_nn, torchrec_modules
from rowdelta._utils.locks import Mutex
from rowdelta.model.adapters import exported
from rowdelta.model.storage.scratch import scratch_child
from rowdelta.model.view import ModelView
from rowdelta.specs import join
from rowdelta.tracking.hooks import attach, patched_methods, wrappers
from rowdelta.tracking.hooks.attach import MarkedSite
from rowdelta.tracking.hooks.sharing import SharedMarks
from rowdelta.tracking.pending.marks import CaptureBuffers, RawIdPairs, Transient
from rowdelta.tracking.pending.raw_history import RawIdHistory
from rowdelta.tracking.pending.tracked_table import MarksRegion, TrackedTable
from rowdelta.tracking.writes import optimizers
from rowdelta.tracking.writes.detector import WriteDetector
from rowdelta.tracking.writes.known import LoadHooks, TableWriter
from rowdelta.tracking.writes.large_deltas import LargeDeltaWarner


class ModelHooks:
    """Everything that tracking adds to a model and to the process, until ``remove``.

    Lookups, fused updates and evictions are seen by patched methods. Other updates are seen by
    hooks on optimizer steps and on ``load_state_dict``. ``detector`` finds the rest.

    Args:
        model: The model as the user holds it, with its wrappers.
        tables: The tables to track. The others of ``view`` are skipped.
        owner: The tracker. The model keeps it alive.

    Attributes:
        marks: Those of all ``sites``, once each, though a module may stand at several paths.
    """

    def __init__(
        self,
        model: nn.Module,
        view: ModelView,
        tables: Mapping[str, TrackedTable],
        lock: Mutex,
        owner: object,
    ) -> None:
        self._model = model
        self._view = view
        self._tables = tables
        self.sites = attach.attach(view, skipped=view.tables.keys() - tables.keys())
        self.marks = list(dict.fromkeys(marked.marks for marked in self.sites))
        self.detector = WriteDetector(tables.values(), view.root.parameters)
        for marked in self.sites:
            self._connect_site(marked, owner)
        self._note_rescaling_graphs()
        self._tie_tables()
        self._pairs = self._connect_id_maps()
        self._load_hooks = self._hook_loads()
        self.warner = LargeDeltaWarner(tables.values())
        self._optimizers = optimizers.OptimizerHooks(self.detector, self.warner)
        self._resetters = self._patch_resets()
        wrappers.watch(self.detector)
        wrappers.make_ddp_ignore_marks(model)
        self.sharing = SharedMarks(self.sites, list(tables.values()), lock)
        self._hide_buffers()

    def buffers(self) -> list[Tensor]:
        """List all buffers that the capture ops write to."""
        return [buffer for scratch in (*self.marks, *self._pairs) for buffer in scratch.buffers()]

    def remove(self) -> None:
        optimizers.unwatch(self._optimizers)
        self.sharing.close()
        for module in self._model.modules():
            patched_methods.remove(module, "buffers")
        wrappers.unwatch(self.detector)
        for wrapper in self._resetters:
            patched_methods.remove(wrapper, torchrec_modules.MC_RESET)
        for hook in self._load_hooks:
            hook.remove()
        for marked in self.sites:
            patched_methods.remove(marked.site.module, torch_nn.CONVERT)
        for marks in self.marks:
            marks.owner.value = None
            marks.writer.value = None
        for pairs in self._pairs:
            pairs.on_evict.value = pairs.on_update.value = None
        for module in attach.capturing_modules(self._view):
            attach.detach(module)
        wrappers.make_ddp_ignore_marks(self._model)

    def _connect_site(self, marked: MarkedSite, owner: object) -> None:
        marks, fqns = marked.marks, marked.fqns()
        marks.owner.value = owner
        marks.writer.value = self._writer(fqns)
        _patch_once(marked.site.module, torch_nn.CONVERT, patched_methods.convert)
        for index, fqn in enumerate(fqns):
            if fqn in self._tables and marked.site.shards[index].rows:
                self._tables[fqn].regions.append(MarksRegion(marks, index))

    def _writer(self, fqns: Iterable[str]) -> TableWriter:
        return TableWriter(self.detector, [self._tables.get(fqn) for fqn in fqns])

    def _note_rescaling_graphs(self) -> None:
        """Flag every plain table of a graph that applies ``max_norm``: it does not say whose."""
        if exported.rescales_rows(self._view.modules.values()):
            for marks in self.marks:
                if marks.in_graph and not marks.spec.keyed:
                    marks.graph_rescales_rows = True

    def _tie_tables(self) -> None:
        """Group the tables that share their weights."""
        by_weight: dict[Hashable, list[TrackedTable]] = {}
        for tracked in self._tables.values():
            if not tracked.table.shards:
                continue
            weight = tracked.table.shards[0].weight()
            address: Hashable = weight.data_ptr()
            if weight.is_meta:  # it has no address, and may be a view that is made at each call
                address = torch_export.storage_identity(weight), weight.storage_offset()
            tracked.tied = by_weight.setdefault((address, weight.shape), [])
            tracked.tied.append(tracked)

    def _connect_id_maps(self) -> list[RawIdPairs]:
        connected = []
        for tracked in self._tables.values():
            id_map = tracked.table.id_map
            if id_map is None:
                continue
            pairs = scratch_child(id_map.module)
            assert isinstance(pairs, RawIdPairs)
            pairs.on_evict.value = tracked.mark_evicted
            pairs.on_update = Transient(tracked.update_id_map)
            tracked.raw_ids = RawIdHistory(id_map, pairs, tracked.table.local_rows)
            connected.append(pairs)
        return connected

    def _patch_resets(self) -> list[nn.Module]:
        """Patch the managed-collision wrappers of sharded collections, and return them."""
        patched = []
        for path, collection in self._view.collections.items():
            parent, _, name = path.rpartition(".")
            if collection.sharding is None or name != torchrec_modules.MC_TABLES:
                continue
            wrapper = self._view.modules[parent]
            require(wrapper, torchrec_modules.MC_RESET)
            writer = self._writer(join(path, table.key) for table in collection.spec.tables)
            patched_methods.install(
                wrapper,
                torchrec_modules.MC_RESET,
                patched_methods.collision_reset,
                Transient(writer),
            )
            patched.append(wrapper)
        return patched

    def _hook_loads(self) -> list[RemovableHandle]:
        by_module: dict[nn.Module, list[tuple[str | None, TrackedTable]]] = {}
        for tracked in self._tables.values():
            if tracked.table.loader is not None:
                module, key = tracked.table.loader
                by_module.setdefault(module, []).append((key, tracked))
        handles = []
        for module, tables in by_module.items():
            hooks = LoadHooks(self.detector, tables)
            handles.append(module.register_load_state_dict_pre_hook(Transient(hooks.before)))
            handles.append(module.register_load_state_dict_post_hook(Transient(hooks.after)))
        return handles

    def _hide_buffers(self) -> None:
        """Leave the marks out of ``buffers()``, which AveragedModel zips with those of a copy."""
        for module in self._model.modules():
            below = (part for part in module.modules() if part is not module)
            if any(isinstance(part, CaptureBuffers) and not part.in_graph for part in below):
                _patch_once(module, "buffers", patched_methods.own_buffers)


def _patch_once(module: nn.Module, name: str, patch: patched_methods.Method) -> None:
    """Install a patch, unless a copied model has it. A GraphModule could not pickle with one."""
    if not isinstance(module, fx.GraphModule) and not patched_methods.is_installed(module, name):
        patched_methods.install(module, name, patch)
