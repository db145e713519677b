"""What an adapter makes of an embedding module."""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch.distributed as dist
from torch import Tensor, nn

from rowdelta.errors import TrackingError
from rowdelta.model.storage.caches import RowCache
from rowdelta.model.storage.tables import Loader, Shard, Table
from rowdelta.specs import CollectionSpec, TableSpec


class SiteKind(enum.Enum):
    """How ids reach a site."""

    COLLECTION = enum.auto()  # forward(KeyedJaggedTensor)
    EMBEDDING = enum.auto()  # forward(input)
    EMBEDDING_BAG = enum.auto()  # forward(input, offsets, per_sample_weights)
    KERNEL = enum.auto()  # FBGEMM's forward(indices, offsets)
    INFERENCE_KERNEL = enum.auto()  # the same, of its quantized kernel
    REMAPPING_COLLECTION = enum.auto()  # forward takes raw ids, and returns their rows as well
    INPUT_DIST = enum.auto()  # input_dist(context, KeyedJaggedTensor), before ids go to shards
    GRAPH = enum.auto()  # the module is bare, and an exported graph looks its tables up

    @property
    def method(self) -> str:
        """The name of the site's method that gets the ids."""
        return "input_dist" if self is SiteKind.INPUT_DIST else "forward"


@dataclass(frozen=True)
class LookupSite:
    """A module that ids pass through. ``shards[i]`` is what it holds of ``spec.tables[i]``."""

    module: nn.Module
    kind: SiteKind
    spec: CollectionSpec
    shards: tuple[Shard, ...]


@dataclass(frozen=True)
class Sharding:
    """How a collection is spread over ranks. The sets hold table names."""

    group: dist.ProcessGroup
    replicated: frozenset[str]
    split_columns: frozenset[str]


@dataclass(frozen=True)
class Collection:
    """A module's tables, and the sites where they are looked up.

    Attributes:
        table_state: The module's children and tensors that make up its tables. The rest is dense
            state. None if there is no rest.
        description: For a bare module of an exported program, its spec as the graph has it.
        sees_rows: False if the sites get raw ids, and no module gets to see the rows.
        grids: If the one site stands before several shards of a table, then all of them, by the
            table's key. The site itself lists the first.
        dense: Dense state that a walk would not find, by name: a getter for each of its copies.
    """

    spec: CollectionSpec
    sites: tuple[LookupSite, ...]
    table_state: tuple[str, ...] | None
    caches: tuple[RowCache, ...] = ()
    sharding: Sharding | None = None
    description: CollectionSpec | None = None
    sees_rows: bool = True
    grids: Mapping[str, tuple[Shard, ...]] = field(default_factory=dict)
    dense: Mapping[str, Sequence[Callable[[], Tensor]]] = field(default_factory=dict)

    @functools.cached_property
    def is_quantized(self) -> bool:
        return bool(self.grids) or any(table.packed for table in self.spec.tables)

    @property
    def runs_training_kernels(self) -> bool:
        return self.sharding is not None or (bool(self.caches) and not self.is_quantized)

    def table(self, module: nn.Module, fqn: str, spec: TableSpec) -> Table:
        """One of the tables. ``module`` is the collection's own."""
        table = Table(fqn, spec, self._local_shards(fqn, spec), self._loader(module, spec))
        if self.sharding is None:
            return table
        return replace(
            table,
            sharded=spec.name not in self.sharding.replicated,
            split_columns=spec.name in self.sharding.split_columns,
        )

    def _local_shards(self, fqn: str, spec: TableSpec) -> tuple[Shard, ...]:
        """What this process holds of a table, from its first column to its last."""
        if self.grids:
            return self.grids[spec.key]
        shards = self._shards_by_key.get(spec.key, [])
        if len({(shard.row_offset, shard.rows) for shard in shards}) > 1:
            raise TrackingError(f"table {fqn!r} has several row ranges on one rank")
        return tuple(sorted(shards, key=lambda shard: shard.col_offset))

    @functools.cached_property
    def _shards_by_key(self) -> dict[str, list[Shard]]:
        by_key: dict[str, list[Shard]] = {}
        for site in self.sites:
            for local, shard in zip(site.spec.tables, site.shards, strict=True):
                if shard.rows:
                    by_key.setdefault(local.key, []).append(shard)
        return by_key

    def _loader(self, module: nn.Module, spec: TableSpec) -> Loader | None:
        if self.sharding is not None:
            return Loader(module, spec.tensor_name)
        if self.runs_training_kernels:
            return Loader(module, key=None)
        if spec.packed is None and not self.grids:
            return Loader(module.get_submodule(spec.key), "weight")
        return None
