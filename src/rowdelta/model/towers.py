"""TorchRec's sharded towers, under the names that their parts have in the unsharded model.

A tower lives on the ranks of one host, and the others keep no trace of it. Yet all ranks must agree
on the model's tables and tensors. So at the first look they tell each other what they hold.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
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


class _Outline(NamedTuple):
    """What one rank tells the others of a part. The keys are relative to the part."""

    collections: dict[str, tuple[CollectionSpec, frozenset[str]]]  # with its split_columns
    dense: dict[str, tuple[tuple[int, ...], torch.dtype]]


@dataclass(frozen=True)
class Part:
    """A tower's ``embedding`` or ``interaction``.

    Attributes:
        name: Its path within the unsharded module.
        first_rank: The lowest of the ranks that hold it.
        collections: On the other ranks, its collections by relative path, with no rows.
        dense: On the other ranks, stand-ins for its tensors, which take what a replica writes.
    """

    name: str
    first_rank: int
    collections: dict[str, Collection]
    dense: dict[str, Tensor]


_known: weakref.WeakKeyDictionary[nn.Module, list[Part]] = weakref.WeakKeyDictionary()


def local_parts(towers: Towers) -> dict[str, nn.Module]:
    """Those that this rank holds, by name."""
    if isinstance(towers, ShardedEmbeddingTower):
        parts = {"embedding": towers.embedding, "interaction": towers.interaction}
        return {name: part for name, part in parts.items() if part is not None}
    found = {}
    for index, embedding in towers.embeddings.items():
        found[f"towers.{index}.embedding"] = embedding
        found[f"towers.{index}.interaction"] = towers.interactions[index]
    return found


def all_parts(towers: Towers, look: Callable[[nn.Module], ModelView]) -> list[Part]:
    """In the same order on all ranks. If there are several hosts, the first call is collective."""
    if torchrec_modules.num_tower_hosts(towers) == 1:
        return [Part(name, 0, {}, {}) for name in local_parts(towers)]
    if towers not in _known:
        _known[towers] = _exchange(towers, look)
    return _known[towers]


def among_all_ranks(collection: Collection) -> Collection:
    """A tower's tables are sharded over its host, but published along with all the others."""
    if collection.sharding is None:
        return collection
    return replace(collection, sharding=replace(collection.sharding, group=_world()))


def _exchange(towers: Towers, look: Callable[[nn.Module], ModelView]) -> list[Part]:
    local = local_parts(towers)

    def outlines() -> dict[str, _Outline]:
        return {name: _outline(name, look(part)) for name, part in local.items()}

    try:
        ranks = Ranks.beside(_world(), DEFAULT_TIMEOUT)
        try:
            by_rank = ranks.call(lambda: ranks.run(outlines))
        finally:
            ranks.close()
    except StreamError as error:
        raise TrackingError(
            "the model has towers on several hosts, so all ranks must make the first call of "
            f"rowdelta on it: {error}"
        ) from error

    parts: dict[str, Part] = {}
    for rank, theirs in enumerate(by_rank):
        for name, outline in theirs.items():
            if name in parts:
                continue
            parts[name] = (
                Part(name, rank, {}, {}) if name in local else _absent(name, rank, outline)
            )
    return list(parts.values())


def _outline(name: str, view: ModelView) -> _Outline:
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
    return _Outline(collections, dense)


def _absent(name: str, first_rank: int, outline: _Outline) -> Part:
    collections = {}
    for path, (spec, split_columns) in outline.collections.items():
        sharding = Sharding(_world(), frozenset(), split_columns)
        collections[path] = Collection(spec, sites=(), table_state=None, sharding=sharding)
    dense = {
        key: torch.zeros(shape, dtype=dtype, device="cpu")
        for key, (shape, dtype) in outline.dense.items()
    }
    return Part(name, first_rank, collections, dense)


def _world() -> dist.ProcessGroup:
    """TorchRec spreads towers over all ranks, whichever group the model was sharded with."""
    world = dist.group.WORLD
    if world is None:
        raise TrackingError("the process group of the sharded towers has been destroyed")
    return world
