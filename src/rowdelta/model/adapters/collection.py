"""``Collection`` and ``LookupSite``: what an adapter says about an embedding module."""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch.distributed as dist
from torch import Tensor, nn

from rowdelta.errors import TrackingError
from rowdelta.model.storage.caches import RowCache
from rowdelta.model.storage.tables import Shard, StateDictLoader, Table
from rowdelta.specs import CollectionSpec, TableSpec


class SiteKind(enum.Enum):
    """How ids reach a lookup site."""

    COLLECTION = enum.auto()  # forward(KeyedJaggedTensor)
    EMBEDDING = enum.auto()  # forward(input)
    EMBEDDING_BAG = enum.auto()  # forward(input, offsets, per_sample_weights)
    FUNCTIONAL = enum.auto()  # the module's own code passes them to F.embedding or the like
    KERNEL = enum.auto()  # FBGEMM's forward(indices, offsets)
    INFERENCE_KERNEL = enum.auto()  # the same, of its quantized kernel
    REMAPPING_COLLECTION = enum.auto()  # forward takes raw ids, and returns their rows as well
    INPUT_DIST = enum.auto()  # input_dist(context, KeyedJaggedTensor), before ids go to shards
    GRAPH = enum.auto()  # an exported graph does the lookups; the module only holds tensors


@dataclass(frozen=True)
class LookupSite:
    """A module whose input is the ids to look up, and so the place where tracking captures them.

    An unsharded ``EmbeddingBagCollection`` or ``nn.Embedding`` is its own site. A collection that
    is fused, or sharded for training, has a site for each FBGEMM kernel in it. ``shards[i]`` is
    what the site holds of ``spec.tables[i]``.
    """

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
    """An embedding module of any kind: its tables, and the sites where they are looked up.

    Attributes:
        table_state: The names of the module's children and tensors that make up its tables. The
            rest is dense state. None if the walk should not look inside the module.
        description: For a module of an exported program, the spec in its capture op.
        sees_rows: False if the site gets raw ids and does not return the rows that they map to.
        shard_grids: For a sharded quantized collection, all shards of each table, by the table's
            key. Its one site lists only the first.
        dense: Dense state that the walk would not find, by name: a getter for each device's copy.
    """

    spec: CollectionSpec
    sites: tuple[LookupSite, ...]
    table_state: tuple[str, ...] | None
    caches: tuple[RowCache, ...] = ()
    sharding: Sharding | None = None
    description: CollectionSpec | None = None
    sees_rows: bool = True
    shard_grids: Mapping[str, tuple[Shard, ...]] = field(default_factory=dict)
    dense: Mapping[str, Sequence[Callable[[], Tensor]]] = field(default_factory=dict)

    @functools.cached_property
    def is_quantized(self) -> bool:
        return bool(self.shard_grids) or any(table.packed for table in self.spec.tables)

    @property
    def runs_training_kernels(self) -> bool:
        return self.sharding is not None or (bool(self.caches) and not self.is_quantized)

    def table(self, module: nn.Module, fqn: str, spec: TableSpec) -> Table:
        """Make the ``Table`` for one of the collection's specs. ``module`` is the collection's."""
        table = Table(fqn, spec, self._local_shards(fqn, spec), self._loader(module, spec))
        if self.sharding is None:
            return table
        return replace(
            table,
            sharded=spec.name not in self.sharding.replicated,
            split_columns=spec.name in self.sharding.split_columns,
        )

    def _local_shards(self, fqn: str, spec: TableSpec) -> tuple[Shard, ...]:
        """Return this process's shards of a table, from its first column to its last."""
        if self.shard_grids:
            return self.shard_grids[spec.key]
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

    def _loader(self, module: nn.Module, spec: TableSpec) -> StateDictLoader | None:
        if self.sharding is not None:
            return StateDictLoader(module, spec.tensor_name)
        if self.runs_training_kernels:
            return StateDictLoader(module, key=None)
        if spec.packed is None and not self.shard_grids:
            owner, _, name = spec.tensor_name.rpartition(".")
            return StateDictLoader(module.get_submodule(owner), name)
        return None
