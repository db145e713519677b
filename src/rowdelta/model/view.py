"""A model as rowdelta sees it: tables and dense state, under names that no wrapper changes."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.train_pipeline.postproc import PipelinedPostproc

from rowdelta._compat import torch_nn, torchrec_modules
from rowdelta.errors import ArgumentError, TrackingError
from rowdelta.model import programs
from rowdelta.model.adapters import training
from rowdelta.model.adapters.collection import Collection
from rowdelta.model.storage import caches
from rowdelta.model.storage.caches import RowCache
from rowdelta.model.storage.scratch import CHILD, UNFILLED
from rowdelta.model.storage.tables import QuantizedShard, Shard, Table
from rowdelta.specs import AccessedFeatures, FeatureType, Pooling, Schema, TableSpec, join
from rowdelta.types import dtype_name


class Branch(NamedTuple):
    """A module, and the children that it had when the view was made."""

    path: str
    module: nn.Module
    children: Mapping[str, nn.Module | None]


class Holder(NamedTuple):
    """A module, and the shapes that its own tensors had when the view was made."""

    path: str
    module: nn.Module
    shapes: Mapping[str, tuple[int, ...] | None]


class BagSettings(NamedTuple):
    """An ``nn.EmbeddingBag``, and how it pooled when the view was made."""

    module: nn.EmbeddingBag
    mode: str
    padding_idx: int | None


@dataclass(frozen=True, eq=False)
class ModelView:
    """The result of one walk over a model; ``view_of`` makes it. It never changes afterwards.

    It holds no copy of any tensor, only ways to fetch them, so it follows ``to`` and
    ``load_state_dict``. It does not follow a change of structure, which ``replaced``,
    ``changed_tensor`` and ``repooled`` find.

    Attributes:
        root: The model, without its wrappers.
        modules: Every module outside the tables, by path.
        collections: The embedding modules, by path.
        tables: Their tables, by fqn.
        dense: A getter for every other persistent tensor, by name.
        caveats: What a user should be warned of.
        omissions: The caveats that name tables which an exported program has lost.
        twins: In an exported program, the other modules that stand for one of ``modules``.
        dropped_names: Second paths of collections, at which an exported program has no module.
        senders: The rank that publishes a dense tensor, where that is not rank 0.
        absent: The dense tensors that only other ranks hold. Their getters give stand-ins.
        scattered: The tensors outside tables of which each rank holds a part.
        bags: The tables that are an ``nn.EmbeddingBag``, by fqn.
        extra_state: The modules that have ``get_extra_state`` and ``set_extra_state``, by path.
        mislabelled: The fused collections that give their outputs the wrong keys.
    """

    root: nn.Module
    modules: Mapping[str, nn.Module]
    collections: Mapping[str, Collection]
    tables: Mapping[str, Table]
    dense: Mapping[str, Callable[[], Tensor]]
    caveats: tuple[str, ...]
    branches: tuple[Branch, ...]
    holders: tuple[Holder, ...]
    omissions: tuple[str, ...]
    twins: Mapping[nn.Module, Sequence[nn.Module]]
    dropped_names: frozenset[str]
    senders: Mapping[str, int]
    absent: frozenset[str]
    scattered: tuple[str, ...]
    bags: Mapping[str, BagSettings]
    extra_state: Mapping[str, nn.Module]
    mislabelled: tuple[str, ...]

    @functools.cached_property
    def group(self) -> dist.ProcessGroup | None:
        """The process group that the tables are sharded over."""
        for collection in self.collections.values():
            if collection.sharding is not None:
                return collection.sharding.group
        return None

    @property
    def num_ranks(self) -> int:
        return 1 if self.group is None else self.group.size()

    @functools.cached_property
    def schema(self) -> Schema:
        """Worked out at first use, since a lazy module has no shapes until it has run."""
        for name, tensor in self.dense.items():
            if nn.parameter.is_lazy(tensor()):
                raise TrackingError(f"{name!r} is lazy, and has no shape yet; run the model once")
        return Schema(
            tables={fqn: (table.spec.rows, table.spec.dim) for fqn, table in self.tables.items()},
            dense={name: tuple(tensor().shape) for name, tensor in self.dense.items()},
            id_maps={fqn: self.num_ranks for fqn, table in self.tables.items() if table.id_map},
            pooling=dict(self._pooling()),
            id_map_kinds={
                fqn: t.spec.id_map.kind
                for fqn, t in self.tables.items()
                if t.id_map and t.spec.id_map
            },
            extra_state=tuple(self.extra_state),
        )

    def _pooling(self) -> Iterator[tuple[str, Pooling]]:
        for path, collection in self.collections.items():
            spec = collection.spec
            is_weighted = spec.feature_type == FeatureType.WEIGHTED_ID_LIST
            for table in spec.tables:
                if table.pooling != "none":
                    fqn, weighted = join(path, table.key), is_weighted if spec.keyed else None
                    yield fqn, Pooling(table.pooling, weighted, self._padding_of(fqn))

    def _padding_of(self, fqn: str) -> int | None:
        """As ``Pooling.padding_idx``."""
        if fqn not in self.bags:
            return None
        index = self.bags[fqn].padding_idx
        return -1 if index is None else index % self.tables[fqn].spec.rows

    def read_extra_state(self) -> dict[str, Any]:
        return {path: module.get_extra_state() for path, module in self.extra_state.items()}

    def dense_sent_by(self, rank: int) -> dict[str, Callable[[], Tensor]]:
        """Each tensor is published by the first rank that holds it."""
        return {name: get for name, get in self.dense.items() if self.senders.get(name, 0) == rank}

    def check_shippable(self) -> None:
        """Raise unless a delta can hold all that a replica needs in order to answer alike."""
        if self.scattered:
            raise TrackingError(scattered_message(self.scattered[0]))
        if self.mislabelled:
            raise TrackingError(mislabelled_message(self.mislabelled[0]))

    def unfilled_program(self) -> str | None:
        """The path of a program without weights, if its memory could pass for some by now."""
        for path, module in self.modules.items():
            if UNFILLED in vars(module) and vars(module)[UNFILLED].has_memory:
                return path
        return None

    def declared_features(self) -> dict[str, list[AccessedFeatures]]:
        """What modules report through ``get_accessed_features()``, and exported ones did."""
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
        """The path of a module or table that has been swapped, added or resized since the walk."""
        return _first_replaced(self.branches, self.tables.values())

    def replaced_around(self, fqn: str) -> str | None:
        """``replaced``, for only one table and the modules that it lies in."""
        branches = [self._branch_at[path] for path in paths_to(fqn) if path in self._branch_at]
        return _first_replaced(branches, [self.tables[fqn]])

    def changed_tensor(self) -> str | None:
        """The name of a tensor that has appeared, gone or changed shape since the walk."""
        for path, module, before in self.holders:
            now = own_shapes(module)
            if now != before:
                changed = before.items() ^ now.items()
                return join(path, min(name for name, _ in changed))
        return None

    def repooled(self) -> str | None:
        """The fqn of a table whose ``mode`` or ``padding_idx`` has changed since the walk."""
        for fqn, (module, mode, padding_idx) in self.bags.items():
            if (module.mode, module.padding_idx) != (mode, padding_idx):
                return fqn
        return None

    def with_tables(self, fqns: Iterable[str]) -> "ModelView":
        """Another view, in which the dense matrix ``<fqn>.weight`` is a table for each fqn."""
        tables, dense = dict(self.tables), dict(self.dense)
        for fqn in fqns:
            weight = dense.pop(join(fqn, "weight"))
            rows, dim = weight().shape
            spec = TableSpec(fqn, "", rows, dim, dtype_name(weight()), "none", (), tracked=False)
            tables[fqn] = Table(fqn, spec, (Shard(weight, rows, dim),))
        return replace(self, tables=tables, dense=dense)

    def flush_caches(self) -> None:
        """Write cached rows back to their tables. Call it before reading or writing rows."""
        caches.flush(self._caches)

    def drop_caches(self) -> None:
        """Forget whatever was copied or derived from the state. Call it after writing to that."""
        for cache in self._caches:
            cache.drop()
        programs.retie(self.twins)
        for refresh in self._refreshers:
            refresh()

    @functools.cached_property
    def _branch_at(self) -> dict[str, Branch]:
        return {branch.path: branch for branch in self.branches}

    @functools.cached_property
    def _caches(self) -> list[RowCache]:
        return [cache for collection in self.collections.values() for cache in collection.caches]

    @functools.cached_property
    def _refreshers(self) -> list[Callable[[], None]]:
        refreshers: list[Callable[[], None]] = []
        for module in self.modules.values():
            if torchrec_modules.is_jagged_pool(module):
                refreshers.append(functools.partial(torchrec_modules.refresh_jagged_pool, module))
            elif isinstance(module, training.FusedCollection):
                refreshers.append(functools.partial(training.show_kernel_rows, module))
        return refreshers


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any number of wrappers that leave ``state_dict`` keys as they are."""
    if isinstance(module, DistributedModelParallel | DistributedDataParallel):
        return unwrap(module.module)
    if isinstance(module, PipelinedPostproc):  # a train pipeline wraps modules as it starts
        return unwrap(module.postproc_module)
    inner = torch_nn.wrapped_by(module)
    return module if inner is None else unwrap(inner)


def paths_to(name: str) -> list[str]:
    """``["", "a", "a.b"]`` for ``a.b``."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) + 1)]


def scattered_message(name: str) -> str:
    return (
        f"{name!r} is split over ranks, and is no table that rowdelta knows, so ids can be read "
        "but no delta can hold it. Leave its module unsharded, keep its rows in an "
        "EmbeddingCollection, or track only the module that holds the tables."
    )


def mislabelled_message(path: str) -> str:
    return (
        f"{path or 'the model'!r} gives its outputs the wrong keys, so a plain collection with the "
        "same rows would answer differently, and no delta is made of it. List its tables so that "
        "those with the same pooling and data_type stand together."
    )


def own_state(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own parameters and persistent buffers."""
    transient = torch_nn.transient_buffers(module)
    tensors = torch_nn.tensors(module)
    if not transient:
        return tensors
    return {name: tensor for name, tensor in tensors.items() if name not in transient}


def own_shapes(module: nn.Module) -> dict[str, tuple[int, ...] | None]:
    """Of ``own_state``. A lazy tensor has none yet."""
    return {
        name: None if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
        for name, tensor in own_state(module).items()
        if tensor is not None
    }


def _first_replaced(branches: Iterable[Branch], tables: Iterable[Table]) -> str | None:
    for path, module, before in branches:
        now = torch_nn.children(module)
        if now == before:
            continue
        for name in (before.keys() | now.keys()) - {CHILD}:
            old, new = before.get(name), now.get(name)
            if old is not new and _changes_state(old, new):
                return join(path, name)
    for table in tables:
        if any(map(_is_resized, table.shards)):
            return table.fqn
    return None


def _is_resized(shard: Shard) -> bool:
    if isinstance(shard, QuantizedShard):  # its columns are bytes
        return len(shard.weight()) != shard.rows
    return shard.weight().shape != (shard.rows, shard.cols)


def _changes_state(before: nn.Module | None, now: nn.Module | None) -> bool:
    """Whether putting one child in place of the other gives the model other tensors."""
    present = [unwrap(module) for module in (before, now) if module is not None]
    if len(present) == 2 and present[0] is present[1]:
        return False
    return any(own_state(part) for module in present for part in module.modules())


def _as_features(reported: object, path: str) -> list[AccessedFeatures]:
    if isinstance(reported, AccessedFeatures):
        return [reported]
    if isinstance(reported, list | tuple):
        features = list(reported)
        if all(isinstance(entry, AccessedFeatures) for entry in features):
            return features
    raise ArgumentError(
        f"get_accessed_features() of {path or 'the model'!r} must return a list "
        f"of rowdelta.AccessedFeatures, not {reported!r}"
    )
