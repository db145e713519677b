"""``ModelView``: a model as tables and dense state. ``walk.view_of`` makes one.

A *table* is an embedding matrix, of which a delta carries only the changed rows. *Dense state* is
every other persistent tensor, which is sent whole. Both are named as in the ``state_dict`` of the
plain float model, so a sharded, quantized or exported form of it has the same names. A table's
*fqn* is that name without ``.weight``, such as ``sparse.ebc.embedding_bags.user``.
If the parameter has another name, such as ``hashed.weight_q``, that is the fqn.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed.types import ShardedTensor

from rowdelta._compat import torch_nn, torchrec_modules
from rowdelta.errors import ArgumentError, TrackingError
from rowdelta.model import program_index
from rowdelta.model.adapters import training
from rowdelta.model.adapters.collection import Collection
from rowdelta.model.adapters.wrappers import unwrap
from rowdelta.model.storage import caches
from rowdelta.model.storage.scratch import SCRATCH_CHILD, UNFILLED
from rowdelta.model.storage.tables import Shard, Table
from rowdelta.specs import AccessedFeatures, FeatureType, Pooling, Schema, TableSpec, join
from rowdelta.types import dtype_name

# A module's path, the module, and what it had when the view was made: children, or tensor shapes.
_Children = tuple[str, nn.Module, Mapping[str, nn.Module | None]]
_Shapes = tuple[str, nn.Module, Mapping[str, tuple[int, ...] | None]]

_MAX_NAMED = 5  # of the modules that an error lists


class BagSettings(NamedTuple):
    """An ``nn.EmbeddingBag``, and how it pooled when the view was made."""

    module: nn.EmbeddingBag
    mode: str
    padding_idx: int | None


@dataclass(frozen=True, eq=False)
class ModelView:
    """A model's tables and dense state. Only the walk that makes a view may change its fields.

    A view holds getters rather than tensors, so it follows ``to`` and ``load_state_dict``. It does
    not follow a change of structure: ``replaced`` and the methods after it detect one.
    """

    root: nn.Module  # the model, without wrappers such as DDP
    # For an exported program (see ``program_index``): the duplicates of each module, and the second
    # paths of collections, at which strict export has left no module.
    duplicates: Mapping[nn.Module, Sequence[nn.Module]]
    dropped_names: frozenset[str]

    # The contents, each by path or name. ``modules`` leaves out the modules inside tables.
    modules: dict[str, nn.Module] = field(default_factory=dict)
    collections: dict[str, Collection] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    dense: dict[str, Callable[[], Tensor]] = field(default_factory=dict)
    extra_state: dict[str, nn.Module] = field(default_factory=dict)  # with get/set_extra_state

    # For a sharded model: the copies of dense tensors on further devices, the rank that publishes
    # a dense tensor if not rank 0, and the dense tensors that are only placeholders on this rank.
    dense_copies: list[tuple[str, Callable[[], Tensor]]] = field(default_factory=list)
    senders: dict[str, int] = field(default_factory=dict)
    absent: set[str] = field(default_factory=set)

    # Messages for the user. ``caveats`` has all of them, including the other lists.
    caveats: list[str] = field(default_factory=list)
    untracked: list[str] = field(default_factory=list)  # embedding modules that are sent whole
    omissions: list[str] = field(default_factory=list)  # tables that an export has lost
    delta_errors: list[str] = field(default_factory=list)  # reasons why no delta can be made

    # The structure at the time of the walk, kept in order to detect changes.
    module_children: list[_Children] = field(default_factory=list)
    module_shapes: list[_Shapes] = field(default_factory=list)
    bags: dict[str, BagSettings] = field(default_factory=dict)

    @functools.cached_property
    def group(self) -> dist.ProcessGroup | None:
        """The process group that the tables are sharded over, if they are sharded."""
        return next((c.sharding.group for c in self.collections.values() if c.sharding), None)

    @property
    def num_ranks(self) -> int:
        return 1 if self.group is None else self.group.size()

    @functools.cached_property
    def schema(self) -> Schema:
        """The names and shapes of all state, as of first use: a lazy module has none at first."""
        for name, tensor in self.dense.items():
            if nn.parameter.is_lazy(tensor()):
                raise TrackingError(f"{name!r} is lazy, and has no shape yet; run the model once")
        id_maps = {fqn: table.spec.id_map for fqn, table in self.tables.items() if table.id_map}
        return Schema(
            tables={fqn: (table.spec.rows, table.spec.dim) for fqn, table in self.tables.items()},
            dense={name: tuple(tensor().shape) for name, tensor in self.dense.items()},
            id_maps=dict.fromkeys(id_maps, self.num_ranks),
            pooling=dict(self._pooling()),
            id_map_kinds={fqn: spec.kind for fqn, spec in id_maps.items() if spec},
            extra_state=tuple(self.extra_state),
        )

    def read_extra_state(self) -> dict[str, Any]:
        return {path: module.get_extra_state() for path, module in self.extra_state.items()}

    def dense_sent_by(self, rank: int) -> dict[str, Callable[[], Tensor]]:
        """Return the dense tensors that ``rank`` publishes: those that no lower rank holds."""
        return {name: get for name, get in self.dense.items() if self.senders.get(name, 0) == rank}

    def why_no_table(self) -> str:
        """Return sentences for an error message that explain why the model has no table."""
        if self.untracked:
            return " ".join(f"{message}." for message in self.untracked[:_MAX_NAMED])
        return (
            "A table is an nn.Embedding or nn.EmbeddingBag, a table of a TorchRec collection, or a "
            "parameter that its module passes to F.embedding or F.embedding_bag."
        )

    def unfilled_program(self) -> str | None:
        """Return the path of a program whose weights are allocated but not yet filled, if any."""
        for path, module in self.modules.items():
            if UNFILLED in vars(module) and vars(module)[UNFILLED].has_memory:
                return path
        return None

    def declared_features(self) -> dict[str, list[AccessedFeatures]]:
        """Return each module's ``get_accessed_features()``, or what it gave before its export."""
        declared: dict[str, list[AccessedFeatures]] = {}
        for path, collection in self.collections.items():
            if collection.description is not None:
                declared |= collection.description.declared_at(path)
        for path, module in self.modules.items():
            report = getattr(module, "get_accessed_features", None)
            if callable(report):
                declared[path] = _as_features(report(), path)
        return declared

    def replaced(self) -> str | None:
        """Return the path of a module or table that was swapped, added or resized, if any."""
        return _first_replaced(self.module_children, self.tables.values())

    def replaced_around(self, fqn: str) -> str | None:
        """Return what ``replaced`` would, but check only one table and the modules around it."""
        parents = [self._children_at[path] for path in paths_to(fqn) if path in self._children_at]
        return _first_replaced(parents, [self.tables[fqn]])

    def changed_tensor(self) -> str | None:
        """Return the name of a tensor that has appeared, gone or changed shape, if any."""
        for path, module, before in self.module_shapes:
            now = own_shapes(module)
            if now != before:
                return join(path, min(name for name, _ in before.items() ^ now.items()))
        return None

    def changed_pooling(self) -> str | None:
        """Return the fqn of a table whose ``mode`` or ``padding_idx`` has changed, if any."""
        for fqn, (module, mode, padding_idx) in self.bags.items():
            if (module.mode, module.padding_idx) != (mode, padding_idx):
                return fqn
        return None

    def with_tables_of(self, trainer: Schema) -> "ModelView":
        """Return a view in which a matrix is a table if, and only if, it is one in the trainer.

        The two can differ. A plain export holds a table that ``forward`` never calls as an ordinary
        parameter, and a log may hold a whole matrix where this model looks up its rows.
        """
        tables, dense = dict(self.tables), dict(self.dense)
        for fqn, (rows, dim) in trainer.tables.items():
            key = self.schema.dense_key_of(fqn)
            if key is not None and self.schema.dense[key] == (rows, dim):
                weight = dense.pop(key)
                spec = TableSpec(fqn, "", rows, dim, dtype_name(weight()), "none", ())
                spec = replace(spec, tracked=False, is_tensor=key == fqn)
                tables[fqn] = Table(fqn, spec, (Shard(weight, rows, dim),))
        for fqn, table in self.tables.items():
            key = table.spec.state_key(fqn)
            if key in trainer.dense and table.is_one_matrix:
                dense[key] = tables.pop(fqn).shards[0].weight
        if tables.keys() == self.tables.keys():
            return self
        return replace(self, tables=tables, dense=dense)

    def with_unpruned_sizes(self, trainer: Schema) -> "ModelView":
        """Return a view whose pruned tables have their full size, where the trainer's still do.

        Quantizing under ``set_pruning_data`` keeps only a table's first rows. With its full size,
        the table counts as partly held here, and so takes only its own rows of a delta.
        """
        unpruned = {}
        for fqn, table in self.tables.items():
            rows = table.spec.unpruned_rows
            if rows is not None and trainer.tables.get(fqn) == (rows, table.spec.dim):
                unpruned[fqn] = replace(table, spec=replace(table.spec, rows=rows))
        return replace(self, tables=self.tables | unpruned) if unpruned else self

    def flush_caches(self) -> None:
        """Write cached rows back to their tables. Call it before reading or writing rows."""
        caches.flush(self._caches)

    def drop_caches(self) -> None:
        """Discard or refresh whatever modules have copied from the state. Call it after a write."""
        for cache in self._caches:
            cache.drop()
        program_index.retie(self.duplicates)
        for refresh in self._refreshers:
            refresh()

    def _pooling(self) -> Iterator[tuple[str, Pooling]]:
        for path, collection in self.collections.items():
            spec = collection.spec
            is_weighted = spec.feature_type == FeatureType.WEIGHTED_ID_LIST if spec.keyed else None
            for table in spec.tables:
                fqn = join(path, table.key)
                if table.pooling != "none" and fqn in self.tables:
                    yield fqn, Pooling(table.pooling, is_weighted, self._padding_idx(fqn))

    def _padding_idx(self, fqn: str) -> int | None:
        """Return the row that the table's bags leave out: -1 for none, or None if unknown."""
        if fqn not in self.bags:
            return None
        index = self.bags[fqn].padding_idx
        return -1 if index is None else index % self.tables[fqn].spec.rows

    @functools.cached_property
    def _children_at(self) -> dict[str, _Children]:
        return {path: (path, module, children) for path, module, children in self.module_children}

    @functools.cached_property
    def _caches(self) -> list[caches.RowCache]:
        return [cache for collection in self.collections.values() for cache in collection.caches]

    @functools.cached_property
    def _refreshers(self) -> list[Callable[[], None]]:
        refreshers: list[Callable[[], None]] = []
        for module in self.modules.values():
            if torchrec_modules.is_jagged_pool(module):
                refreshers.append(functools.partial(torchrec_modules.refresh_jagged_pool, module))
            elif isinstance(module, training.FusedCollection):
                refreshers.append(functools.partial(training.retie_parameters, module))
        return refreshers


def paths_to(name: str) -> list[str]:
    """Return the paths from the root down to ``name``: ``["", "a", "a.b"]`` for ``a.b``."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) + 1)]


def own_state(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's parameters and persistent buffers, without those of its children."""
    transient = torch_nn.transient_buffers(module)
    tensors = torch_nn.tensors(module)
    if not transient:
        return tensors
    return {name: tensor for name, tensor in tensors.items() if name not in transient}


def own_shapes(module: nn.Module) -> dict[str, tuple[int, ...] | None]:
    """Return the shape of each tensor in ``own_state``, with None for a lazy one."""
    return {name: _shape(t) for name, t in own_state(module).items() if t is not None}


def _shape(tensor: Tensor) -> tuple[int, ...] | None:
    if isinstance(tensor, ShardedTensor):  # whose own ``shape`` raises a FutureWarning
        return tuple(tensor.metadata().size)
    return None if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def _first_replaced(parents: Iterable[_Children], tables: Iterable[Table]) -> str | None:
    for path, module, before in parents:
        now = torch_nn.children(module)
        if now == before:
            continue
        for name in (before.keys() | now.keys()) - {SCRATCH_CHILD}:
            old, new = before.get(name), now.get(name)
            if old is not new and _changes_state(old, new):
                return join(path, name)
    for table in tables:
        for shard in table.shards:
            if shard.is_resized():
                return table.fqn
    return None


def _changes_state(before: nn.Module | None, now: nn.Module | None) -> bool:
    """Return whether putting one child in place of the other gives the model other tensors."""
    present = [unwrap(module) for module in (before, now) if module is not None]
    if len(present) == 2 and present[0] is present[1]:
        return False
    return any(own_state(part) for module in present for part in module.modules())


def _as_features(reported: object, path: str) -> list[AccessedFeatures]:
    entries = [reported] if isinstance(reported, AccessedFeatures) else reported
    if isinstance(entries, list | tuple) and all(isinstance(e, AccessedFeatures) for e in entries):
        return list(entries)
    raise ArgumentError(
        f"get_accessed_features() of {path or 'the model'!r} must return a list "
        f"of rowdelta.AccessedFeatures, not {reported!r}"
    )
