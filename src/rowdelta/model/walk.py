"""Builds a ``ModelView`` by walking a model's modules, depth first.

Each module is offered to the adapters. If one recognises it, the module is a collection, and its
embedding weights become tables. Every other parameter and persistent buffer is dense state.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn
from torchrec.distributed.keyed_jagged_tensor_pool import ShardedKeyedJaggedTensorPool
from torchrec.distributed.tensor_pool import ShardedTensorPool
from torchrec.distributed.types import ShardedTensor
from torchrec.modules.keyed_jagged_tensor_pool import KeyedJaggedTensorPool

from rowdelta._compat import torch_nn, torchrec_modules
from rowdelta.errors import ArgumentError, TrackingError
from rowdelta.model import adapters, large_tensors, towers
from rowdelta.model.adapters import eager, exported, training
from rowdelta.model.adapters.collection import Collection
from rowdelta.model.adapters.configs import FloatCollection
from rowdelta.model.adapters.wrappers import unwrap
from rowdelta.model.program_index import ProgramIndex, first_call
from rowdelta.model.storage import id_maps
from rowdelta.model.storage.scratch import SCRATCH_CHILD
from rowdelta.model.storage.tables import Table
from rowdelta.model.view import BagSettings, ModelView, own_shapes, own_state, paths_to
from rowdelta.specs import TableSpec, join, qualname

_POOLS_WITH_LOOKUP = (KeyedJaggedTensorPool, ShardedKeyedJaggedTensorPool, ShardedTensorPool)


def view_of(model: nn.Module, *, names_data_parallel: bool = False) -> ModelView:
    """Find the tables and dense state of an eager, sharded, quantized or exported model.

    Args:
        names_data_parallel: Keep the ``module`` of each ``nn.DataParallel`` in the names, as the
            logs and deltas of earlier releases do.

    Raises:
        TrackingError: A table is sharded or stored in a way that rowdelta does not support.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"expected an nn.Module, not {type(model).__name__}")
    walk = _Walk(model, names_data_parallel)
    walk.visit_modules()
    walk.add_tables()  # after the visits, since a table's id map may come after its collection
    walk.drop_id_maps_from_dense()
    walk.add_warnings()
    return walk.view


def refreshed(view: ModelView) -> ModelView:
    """Return ``view``, or a new one if the model's dense tensors or pooling have changed since."""
    is_current = view.changed_tensor() is None and view.changed_pooling() is None
    return view if is_current else view_of(view.root)


class _Walk:
    """Fills an empty view. The public methods are the steps of ``view_of``, in order."""

    def __init__(self, model: nn.Module, names_data_parallel: bool) -> None:
        root = unwrap(model)
        self._model = model
        self._names_data_parallel = names_data_parallel
        self._index = ProgramIndex(root)
        self.view = ModelView(root, self._index.duplicates, frozenset(self._index.dropped_names))
        self._table_state: set[str] = set()  # the paths of children and tensors that are tables
        self._float_paths: dict[str, str] = {}  # a quantized module's path -> the float model's
        self._configured: dict[nn.Module, eager.ConfiguredTables] = {}
        self._id_map_paths: set[str] = set()

    def visit_modules(self) -> None:
        """Record every module, collection and dense tensor."""
        self.view.modules[""] = self.view.root
        self._visit_wrapped(self._model, "")
        for path, module in self._index.dropped_names.items():
            self._visit(module, path)

    def add_tables(self) -> None:
        """Make each collection's tables, and put its path and their final specs in its spec."""
        for path, collection in self.view.collections.items():
            tables = [self._table(path, collection, spec) for spec in collection.spec.tables]
            self.view.tables.update((table.fqn, table) for table in tables)
            spec = replace(collection.spec, tables=tuple(table.spec for table in tables), path=path)
            module = self.view.modules[path]
            sites = [replace(s, spec=spec) if s.module is module else s for s in collection.sites]
            self.view.collections[path] = replace(collection, spec=spec, sites=tuple(sites))

    def drop_id_maps_from_dense(self) -> None:
        """Remove the id maps' tensors from the dense state: raw ids travel with their rows."""
        if self._id_map_paths:
            for name in list(self.view.dense):
                if not self._id_map_paths.isdisjoint(paths_to(name)):
                    del self.view.dense[name]

    def add_warnings(self) -> None:
        """Record what is not tracked, what no delta can hold, and what makes deltas large."""
        view = self.view
        for path, module in view.modules.items():
            if isinstance(module, training.FusedCollection) and training.mislabels_outputs(module):
                view.delta_errors.append(
                    f"{path or 'the model'!r} gives its outputs the wrong keys, so a plain "
                    "collection with the same rows would answer differently, and no delta is made "
                    "of it. List its tables so that those with the same pooling and data_type "
                    "stand together."
                )
        view.caveats.extend(f"{why}; its tensors are sent whole" for why in view.untracked)
        view.omissions.extend(self._index.omissions(view.tables, view.dense))
        view.caveats.extend([*view.omissions, *view.delta_errors, *large_tensors.caveats(view)])

    def _visit_wrapped(
        self, module: nn.Module, path: str, ancestors: tuple[nn.Module, ...] = ()
    ) -> None:
        if self._names_data_parallel and isinstance(module, nn.DataParallel):
            path = join(path, "module")
        self._visit(self._index.canonical(unwrap(module)), path, ancestors)

    def _visit(self, module: nn.Module, path: str, ancestors: tuple[nn.Module, ...] = ()) -> None:
        self.view.modules[path] = module
        if isinstance(module, towers.Towers):
            self._add_towers(module, path)
            return
        torchrec_modules.check_collision_wrapper(module)
        grandparent = ancestors[-2] if len(ancestors) > 1 else None
        if (collection := self._adapt(module, grandparent)) is not None:
            self._add_collection(collection, path)
            if collection.table_state is None:  # the module holds nothing but tables
                return
        elif (reason := adapters.why_untracked(module)) is not None:
            name = f"{path or 'the model'!r} ({qualname(type(module))})"
            self.view.untracked.append(
                f"{name} is an embedding module whose rows rowdelta cannot track, since {reason}"
            )
            if adapters.is_opaque_embedding(module):
                self._add_opaque(module, path, name)
                return

        self._add_dense(module, path)
        self._record_children(module, path)
        for name, child in torch_nn.children(module).items():
            if child is None or name == SCRATCH_CHILD or first_call(module, name):
                continue
            child_path = join(path, name)
            if child_path in self._table_state:
                self._add_table_container(child, child_path)
            else:
                child_path = self._float_paths.get(child_path, child_path)
                self._visit_wrapped(child, child_path, (*ancestors, module))

    def _adapt(self, module: nn.Module, grandparent: nn.Module | None) -> Collection | None:
        """Return the module as a collection, or None if no adapter recognises it."""
        if (description := self._index.descriptions.get(module)) is not None:
            return exported.collection(module, description)
        if not isinstance(grandparent, FloatCollection):
            return adapters.adapt(module, {})
        # The module may be a table of a collection that no adapter took whole.
        if grandparent not in self._configured:
            self._configured[grandparent] = eager.configured_tables(grandparent)
        return adapters.adapt(module, self._configured[grandparent])

    def _add_collection(self, collection: Collection, path: str) -> None:
        self.view.collections[path] = collection
        for name, (first, *others) in collection.dense.items():
            self.view.dense[join(path, name)] = first
            self.view.dense_copies.extend((join(path, name), getter) for getter in others)
        self._table_state.update(join(path, name) for name in collection.table_state or ())
        for name, original in collection.spec.renamed.items():
            self._float_paths[join(path, name)] = join(path, original)

    def _add_dense(self, module: nn.Module, path: str) -> None:
        """Add the module's own tensors, other than tables, as dense state."""
        self._record_state(module, path)
        if isinstance(module, nn.EmbeddingBag):
            self.view.bags[path] = BagSettings(module, module.mode, module.padding_idx)
        pool_getters = _pool_getters(module)
        for name, tensor in own_state(module).items():
            full_name = join(path, name)
            if tensor is None or full_name in self._table_state:
                continue
            getter = pool_getters.get(name) or functools.partial(getattr, module, name)
            if isinstance(tensor, ShardedTensor) and not _is_whole(tensor, getter()):
                self.view.delta_errors.append(
                    f"{full_name!r} is split over ranks, and is no table that rowdelta knows, so "
                    "ids can be read but no delta can hold it. Leave its module unsharded, keep "
                    "its rows in an EmbeddingCollection, or track only the module that holds the "
                    "tables."
                )
            else:
                self.view.dense[full_name] = getter

    def _add_table_container(self, container: nn.Module, path: str) -> None:
        """Add as dense state whatever the modules of a collection's tables hold besides weights."""
        self._record_children(container, path)
        for name, table in torch_nn.children(container).items():
            if isinstance(table, nn.Embedding | nn.EmbeddingBag):
                self._table_state.add(join(path, name, "weight"))
                self._add_dense(table, join(path, name))

    def _add_opaque(self, module: nn.Module, path: str, name: str) -> None:
        """Add the whole ``state_dict`` of an unknown kind of embedding module as dense state."""
        for inner_path, inner in module.named_modules(prefix=path):
            self._record_state(inner, inner_path)
        for key, value in module.state_dict().items():
            if isinstance(value, ShardedTensor):
                raise TrackingError(f"{name} is sharded, and of a kind that rowdelta cannot ship")
            is_extra_state = key.rpartition(".")[2] == torch_nn.EXTRA_STATE_KEY
            if isinstance(value, Tensor) and not value.is_quantized and not is_extra_state:
                self.view.dense[join(path, key)] = functools.partial(_state_entry, module, key)

    def _add_towers(self, module: towers.Towers, path: str) -> None:
        """Add every part of the sharded towers, including those that only other ranks hold."""
        view, local = self.view, towers.local_parts(module)
        for part in towers.all_parts(module, view_of):
            part_path = join(path, part.name)
            num_collections, num_dense = len(view.collections), len(view.dense)
            if part.name in local:
                self._visit(unwrap(local[part.name]), part_path, (module,))
            else:
                self._add_absent_part(part, part_path)
            for added in list(view.collections)[num_collections:]:
                view.collections[added] = towers.with_world_group(view.collections[added])
            view.senders.update(dict.fromkeys(list(view.dense)[num_dense:], part.first_rank))

    def _add_absent_part(self, part: towers.TowerPart, path: str) -> None:
        """Add placeholders for a part of a tower that only other ranks hold."""
        for name, collection in part.collections.items():
            self.view.modules[join(path, name)] = nn.Module()
            self.view.collections[join(path, name)] = collection
        for name in part.dense:
            self.view.dense[join(path, name)] = functools.partial(part.dense.__getitem__, name)
            self.view.absent.add(join(path, name))

    def _record_children(self, module: nn.Module, path: str) -> None:
        self.view.module_children.append((path, module, dict(torch_nn.children(module))))

    def _record_state(self, module: nn.Module, path: str) -> None:
        """Record the shapes of the module's own tensors, and whether it has extra state."""
        self.view.module_shapes.append((path, module, own_shapes(module)))
        cls = type(module)
        has_getter = cls.get_extra_state is not nn.Module.get_extra_state
        if has_getter and cls.set_extra_state is not nn.Module.set_extra_state:
            self.view.extra_state[path] = module

    def _table(self, path: str, collection: Collection, spec: TableSpec) -> Table:
        if not spec.name:  # a plain nn.Embedding is named after its attribute
            name = path.rpartition(".")[2] or "input"
            spec = replace(spec, name=name, features=(name,))
        table = collection.table(self.view.modules[path], join(path, spec.key), spec)
        id_map_path = id_maps.locate(table.fqn)
        return table if id_map_path is None else self._with_id_map(table, id_map_path)

    def _with_id_map(self, table: Table, path: str) -> Table:
        """Give the table the id map at ``path``, or warn that its raw ids are not tracked."""
        module = self.view.modules.get(path)
        if module is not None and (found := id_maps.describe(module)) is not None:
            self._id_map_paths.add(path)
            spec = table.spec.id_map or found
            id_map = id_maps.KINDS[spec.kind](module, table.row_offset)
            return replace(table, spec=replace(table.spec, id_map=spec), id_map=id_map)
        if table.spec.id_map is not None:
            self.view.caveats.append(
                f"the program has no id map at {path!r}, so the raw ids of {table.fqn!r} are not "
                "tracked. Strict export leaves one out if its module has two names."
            )
        elif module is not None:
            self.view.caveats.append(
                f"{path!r} ({qualname(type(module))}) is a kind of managed collision whose raw "
                "ids rowdelta cannot track; its tensors are sent whole, as dense state"
            )
        return table


def _pool_getters(module: nn.Module) -> dict[str, Callable[[], Tensor]]:
    """Return getters of the tensors that a TorchRec object pool really uses, by buffer name.

    The pool's buffers may be ShardedTensors, or be stale after ``load_state_dict``.
    """
    if not isinstance(module, _POOLS_WITH_LOOKUP):
        return {}
    lookup = torchrec_modules.pool_lookup(module)
    names = [name for name, _ in lookup.states_to_register()]
    return {name: functools.partial(_pool_tensor, lookup, name) for name in names}


def _pool_tensor(lookup: torchrec_modules.PoolLookup, name: str) -> Tensor:
    return dict(lookup.states_to_register())[name]


def _state_entry(module: nn.Module, key: str) -> Tensor:
    return module.state_dict(keep_vars=True)[key]


def _is_whole(sharded: ShardedTensor, local: Tensor) -> bool:
    """Return whether ``sharded`` has only one shard, and ``local`` is that as a plain tensor."""
    return len(sharded.metadata().shards_metadata) == 1 and not isinstance(local, ShardedTensor)
