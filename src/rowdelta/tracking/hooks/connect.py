"""Connects a model to its tracked tables, so that they learn of each lookup and each write."""

import functools
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rowdelta._compat import require, torch_export, torch_nn, torchrec_modules
from rowdelta._utils.locks import Mutex
from rowdelta.model.adapters import exported
from rowdelta.model.storage.scratch import scratch_child
from rowdelta.model.view import ModelView
from rowdelta.specs import join
from rowdelta.tracking.hooks import attach, ddp, patched_methods
from rowdelta.tracking.hooks.attach import MarkedSite
from rowdelta.tracking.hooks.sharing import Sharing
from rowdelta.tracking.pending.marks import Local, Marks, Owner, RawIdPairs
from rowdelta.tracking.pending.raw_history import RawIdHistory
from rowdelta.tracking.pending.tracked_table import Region, TrackedTable
from rowdelta.tracking.writes import changes
from rowdelta.tracking.writes.excess import ExcessWatch
from rowdelta.tracking.writes.known import LoadWatch, TableWriter
from rowdelta.tracking.writes.optimizers import OptimizerWatch
from rowdelta.tracking.writes.watch import WriteWatch


class Hooks:
    """Everything that tracking adds to a model and to the process, until ``remove``.

    Lookups, fused updates and evictions are seen by patched methods. Other updates are seen by
    hooks on optimizer steps and on ``load_state_dict``. ``writes`` finds the rest.

    Args:
        model: The model as the user holds it, with its wrappers.
        tables: The tables to track. The others of ``view`` are skipped.
        owner: The tracker. The model keeps it alive.
    """

    def __init__(
        self,
        model: nn.Module,
        view: ModelView,
        tables: Mapping[str, TrackedTable],
        lock: Mutex,
        owner: Owner,
    ) -> None:
        self._model = model
        self._view = view
        self._tables = tables
        self.sites = attach.attach(view, skipped=view.tables.keys() - tables.keys())
        self.writes = WriteWatch(tables.values(), view.root.parameters)
        for marked in self.sites:
            self._connect_site(marked, owner)
        self._note_rescaling_graphs()
        self._tie_tables()
        self._pairs = self._connect_id_maps()
        self._load_hooks = self._watch_loads()
        self.excess = ExcessWatch(tables.values())
        self._optimizers = OptimizerWatch(self.writes, self.excess)
        self._resetters = self._watch_resets()
        ddp.announce_wrapping(self.writes)
        ddp.shield(model)
        self.sharing = Sharing(self.sites, list(tables.values()), lock)
        attach.hide_buffers(model)

    @property
    def marks(self) -> list[Marks]:
        """Each once, though a module may stand at several paths."""
        return list(dict.fromkeys(marked.marks for marked in self.sites))

    def buffers(self) -> list[Tensor]:
        """All that the capture ops write to."""
        return [buffer for scratch in (*self.marks, *self._pairs) for buffer in scratch.buffers()]

    def remove(self) -> None:
        self._optimizers.close()
        self.sharing.close()
        attach.show_buffers(self._model)
        ddp.stop_announcing(self.writes)
        for wrapper in self._resetters:
            patched_methods.remove(wrapper, torchrec_modules.MC_RESET)
        for hook in self._load_hooks:
            hook.remove()
        for marked in self.sites:
            patched_methods.remove(marked.site.module, torch_nn.CONVERT)
        for marks in self.marks:
            marks.owner.value = None
            marks.before_change.value = None
            marks.writer.value = None
        for pairs in self._pairs:
            pairs.on_evict.value = None
        for module in attach.capturing_modules(self._view):
            attach.detach(module)
        ddp.shield(self._model)

    def _connect_site(self, marked: MarkedSite, owner: Owner) -> None:
        marks, fqns = marked.marks, marked.fqns()
        marks.owner.value = owner
        marks.writer.value = self._writer(fqns)
        attach.patch_once(marked.site.module, torch_nn.CONVERT, patched_methods.convert)
        for index, fqn in enumerate(fqns):
            tracked = self._tables.get(fqn)
            if tracked is None:
                continue
            if marked.site.shards[index].rows:
                tracked.regions.append(Region(marks, index))
            if tracked.meter.mode.needs_earlier:
                marks.before_change.value = functools.partial(self._before_change, fqns)

    def _writer(self, fqns: Iterable[str]) -> TableWriter:
        return TableWriter(self.writes, [self._tables.get(fqn) for fqn in fqns])

    def _before_change(self, fqns: list[str], batches: list[tuple[int, np.ndarray]]) -> None:
        changes.save_earlier([(self._tables[fqns[index]], ids) for index, ids in batches])

    def _note_rescaling_graphs(self) -> None:
        """An exported graph does not say whose ``max_norm`` it applies, so any plain table's."""
        if exported.rescales_rows(self._view.modules.values()):
            for marks in self.marks:
                if marks.in_graph and not marks.spec.keyed:
                    marks.graph_rescales_rows = True

    def _tie_tables(self) -> None:
        by_weight: dict[Hashable, list[TrackedTable]] = {}
        for tracked in self._tables.values():
            if not tracked.table.shards:
                continue
            weight = tracked.table.shards[0].weight()
            place: Hashable = weight.data_ptr()
            if weight.is_meta:  # it has no address, and may be a view that is made at each call
                place = torch_export.storage_identity(weight), weight.storage_offset()
            tracked.tied = by_weight.setdefault((place, weight.shape), [])
            tracked.tied.append(tracked)

    def _connect_id_maps(self) -> list[RawIdPairs]:
        connected = []
        for tracked in self._tables.values():
            id_map = tracked.table.id_map
            if id_map is None:
                continue
            pairs = scratch_child(id_map.module)
            assert isinstance(pairs, RawIdPairs)
            pairs.on_evict.value = functools.partial(changes.evicted, tracked)
            tracked.raw_ids = RawIdHistory(id_map, pairs, tracked.table.local_rows)
            connected.append(pairs)
        return connected

    def _watch_resets(self) -> list[nn.Module]:
        """Patch the managed-collision wrappers of sharded collections, and return them."""
        wrappers = []
        for path, collection in self._view.collections.items():
            parent, _, name = path.rpartition(".")
            if collection.sharding is None or name != torchrec_modules.MC_TABLES:
                continue
            wrapper = self._view.modules[parent]
            require(wrapper, torchrec_modules.MC_RESET)
            writer = self._writer(join(path, table.key) for table in collection.spec.tables)
            patched_methods.install(
                wrapper, torchrec_modules.MC_RESET, patched_methods.collision_reset, Local(writer)
            )
            wrappers.append(wrapper)
        return wrappers

    def _watch_loads(self) -> list[RemovableHandle]:
        by_module: dict[nn.Module, list[tuple[str | None, TrackedTable]]] = {}
        for tracked in self._tables.values():
            if tracked.table.loader is not None:
                module, key = tracked.table.loader
                by_module.setdefault(module, []).append((key, tracked))
        handles = []
        for module, tables in by_module.items():
            watch = LoadWatch(self.writes, tables)
            handles.append(module.register_load_state_dict_pre_hook(Local(watch.before)))
            handles.append(module.register_load_state_dict_post_hook(Local(watch.after)))
        return handles
