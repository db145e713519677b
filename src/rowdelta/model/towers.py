"""Finds the parts of TorchRec's sharded towers, under the names that they have when unsharded.

A tower lives on the ranks of one host, and the other ranks keep no trace of it. Yet all ranks must
agree on the model's tables and tensors, so in the first walk they tell each other what they hold.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed.embedding_tower_sharding import (
    ShardedEmbeddingTower,
    ShardedEmbeddingTowerCollection,
)

from rowdelta._compat import torchrec_modules
from rowdelta._utils.locks import DEFAULT_TIMEOUT
from rowdelta._utils.ranks import Ranks
from rowdelta.errors import StreamError, TrackingError
from rowdelta.model.adapters.collection import Collection, Sharding
from rowdelta.model.view import ModelView
from rowdelta.specs import CollectionSpec, join

Towers: TypeAlias = ShardedEmbeddingTower | ShardedEmbeddingTowerCollection


class _PartSummary(NamedTuple):
    """What one rank tells the others of a part. The keys are relative to the part."""

    collections: dict[str, tuple[CollectionSpec, frozenset[str]]]  # with its split_columns
    dense: dict[str, tuple[tuple[int, ...], torch.dtype]]


@dataclass(frozen=True)
class TowerPart:
    """A tower's ``embedding`` or ``interaction``.

    Attributes:
        name: Its path within the unsharded module.
        first_rank: The lowest of the ranks that hold it.
        collections: If this rank does not hold it, its collections by relative path, with no rows.
        dense: If this rank does not hold it, placeholder tensors that take what a replica writes.
    """

    name: str
    first_rank: int
    collections: dict[str, Collection] = field(default_factory=dict)
    dense: dict[str, Tensor] = field(default_factory=dict)


_parts_cache: weakref.WeakKeyDictionary[nn.Module, list[TowerPart]] = weakref.WeakKeyDictionary()


def local_parts(towers: Towers) -> dict[str, nn.Module]:
    """Return the parts that this rank holds, by name."""
    if isinstance(towers, ShardedEmbeddingTower):
        parts = {"embedding": towers.embedding, "interaction": towers.interaction}
        return {name: part for name, part in parts.items() if part is not None}
    found = {}
    for index, embedding in towers.embeddings.items():
        found[f"towers.{index}.embedding"] = embedding
        found[f"towers.{index}.interaction"] = towers.interactions[index]
    return found


def all_parts(towers: Towers, view_of: Callable[[nn.Module], ModelView]) -> list[TowerPart]:
    """List all ranks' parts, in one order. With several hosts, the first call is collective."""
    if torchrec_modules.num_tower_hosts(towers) == 1:
        return [TowerPart(name, 0) for name in local_parts(towers)]
    if towers not in _parts_cache:
        _parts_cache[towers] = _exchange(towers, view_of)
    return _parts_cache[towers]


def with_world_group(collection: Collection) -> Collection:
    """Put a tower's collection in the world group, since all ranks publish together."""
    if collection.sharding is None:
        return collection
    return replace(collection, sharding=replace(collection.sharding, group=_world()))


def _exchange(towers: Towers, view_of: Callable[[nn.Module], ModelView]) -> list[TowerPart]:
    local = local_parts(towers)

    def summaries() -> dict[str, _PartSummary]:
        return {name: _summarize(name, view_of(part)) for name, part in local.items()}

    try:
        ranks = Ranks.connect(_world(), DEFAULT_TIMEOUT)
        try:
            by_rank = ranks.call(lambda: ranks.run(summaries))
        finally:
            ranks.close()
    except StreamError as error:
        raise TrackingError(
            "the model has towers on several hosts, so all ranks must make the first call of "
            f"rowdelta on it: {error}"
        ) from error

    parts: dict[str, TowerPart] = {}
    for rank, theirs in enumerate(by_rank):
        for name, summary in theirs.items():
            if name in local:
                parts.setdefault(name, TowerPart(name, rank))
            elif name not in parts:
                parts[name] = _absent_part(name, rank, summary)
    return list(parts.values())


def _summarize(name: str, view: ModelView) -> _PartSummary:
    collections = {}
    for path, collection in view.collections.items():
        sharding = collection.sharding
        if sharding is None or sharding.replicated or view.schema.id_maps:
            raise TrackingError(
                f"{join(name, path)!r} is in a tower that only some ranks hold, where tables must "
                "be sharded and have no managed collision. Make it a table of the tower's "
                "embedding collection, or move it out of the tower."
            )
        collections[path] = (collection.spec, sharding.split_columns)
    dense = {key: (shape, view.dense[key]().dtype) for key, shape in view.schema.dense.items()}
    return _PartSummary(collections, dense)


def _absent_part(name: str, first_rank: int, summary: _PartSummary) -> TowerPart:
    collections = {}
    for path, (spec, split_columns) in summary.collections.items():
        sharding = Sharding(_world(), frozenset(), split_columns)
        collections[path] = Collection(spec, sites=(), table_state=None, sharding=sharding)
    dense = {
        key: torch.zeros(shape, dtype=dtype, device="cpu")
        for key, (shape, dtype) in summary.dense.items()
    }
    return TowerPart(name, first_rank, collections, dense)


def _world() -> dist.ProcessGroup:
    """Return the world group, which TorchRec spreads towers over even if given another."""
    world = dist.group.WORLD
    if world is None:
        raise TrackingError("the process group of the sharded towers has been destroyed")
    return world
