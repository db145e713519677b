"""The keys that say which generations a store has, which are filled, and which are still in use.

No answer depends on them: each read is checked against its partition's own marker.
"""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rowdelta import specs
from rowdelta.errors import FormatError
from rowdelta.row_store import layout
from rowdelta.row_store.client import ScriptCall, StoreClient
from rowdelta.row_store.layout import StoreGeneration
from rowdelta.specs import Position

logger = logging.getLogger(__name__)

LEASE_SECONDS = 30

_PREFIX = f"{layout.PREFIX}{{directory}}:"
_KEYS = [f"{_PREFIX}{name}".encode() for name in ("generations", "positions", "leases")]

_LIST = b"return {redis.call('HKEYS', KEYS[1]), redis.call('HGETALL', KEYS[2])}"
_DESCRIBE = b"return redis.call('HMGET', KEYS[1], unpack(ARGV))"
# ARGV: the id, its start up to the random part, and the description.
_REGISTER = b"""
for _, id in ipairs(redis.call('HKEYS', KEYS[1])) do
  if string.sub(id, 1, #ARGV[2]) == ARGV[2] then return id == ARGV[1] end
end
return redis.call('HSET', KEYS[1], ARGV[1], ARGV[3])"""
_ANNOUNCE = b"""
if redis.call('HEXISTS', KEYS[1], ARGV[1]) == 0 then return end
redis.call('HSET', KEYS[2], ARGV[1], ARGV[2])"""
# Leases are scores, not keys with a TTL, which a full store would evict first.
_RENEW = b"""
local now = redis.call('TIME')[1]
redis.call('ZREMRANGEBYSCORE', KEYS[3], '-inf', now)
for i = 2, #ARGV do redis.call('ZADD', KEYS[3], now + ARGV[1], ARGV[i]) end"""
_RETIRE = b"""
local lease = redis.call('ZSCORE', KEYS[3], ARGV[1])
if lease and tonumber(lease) > tonumber(redis.call('TIME')[1]) then return 0 end
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HDEL', KEYS[2], ARGV[1])
redis.call('DEL', KEYS[4])
return 1"""
_ADD_MISSING = b"for i = 1, #ARGV do redis.call('SADD', KEYS[4], ARGV[i]) end"
_REMOVE_MISSING = b"for i = 1, #ARGV do redis.call('SREM', KEYS[4], ARGV[i]) end"
_LIST_MISSING = b"return redis.call('SMEMBERS', KEYS[4])"


class StoreListing(NamedTuple):
    """The contents of a directory.

    Attributes:
        ids: Those of all generations.
        generations: The ones that this release can read, by id.
        positions: Where each generation that has been filled is, by id.
    """

    ids: list[str]
    generations: dict[str, StoreGeneration]
    positions: dict[str, Position]


class StoreDirectory:
    """Reads and writes the directory of one store."""

    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._known: dict[str, StoreGeneration | None] = {}

    def read(self) -> StoreListing:
        listed, flat = self._run(_LIST)
        ids = [each.decode(errors="replace") for each in listed]
        if unknown := [each for each in ids if each not in self._known]:
            for each, text in zip(unknown, self._run(_DESCRIBE, *unknown), strict=True):
                self._known[each] = None if text is None else self._decoded(each, text)
        self._known = {each: self._known[each] for each in ids}
        generations = {each: known for each, known in self._known.items() if known is not None}
        positions = {}
        for key, text in zip(flat[::2], flat[1::2], strict=True):
            each, position = key.decode(errors="replace"), layout.decode_position(text)
            if each in generations and position is not None:
                positions[each] = position
        return StoreListing(ids, generations, positions)

    def register(self, generation: StoreGeneration) -> bool:
        """Add a generation, and return False if another follower has taken its number."""
        start = generation.id.rpartition("-")[0] + "-"
        return bool(self._run(_REGISTER, generation.id, start, specs.encode(generation)))

    def announce(self, generation: StoreGeneration, position: Position) -> None:
        """Say that a generation has been filled, and how far it has got since."""
        self._run(_ANNOUNCE, generation.id, layout.encode_position(position))

    def renew_leases(self, ids: Iterable[str]) -> None:
        """Keep these generations from being deleted for ``LEASE_SECONDS``, by the store's clock."""
        self._run(_RENEW, LEASE_SECONDS, *ids)

    def retire(self, generation_id: str) -> bool:
        """Remove a generation, unless it has a lease. Return whether it has gone."""
        return bool(self._run(_RETIRE, generation_id, of=generation_id))

    def add_missing(self, generation: StoreGeneration, blocks: Sequence[int]) -> None:
        """Ask the followers to write these blocks again."""
        self._run(_ADD_MISSING, *blocks, of=generation.id)

    def remove_missing(self, generation: StoreGeneration, blocks: Sequence[int]) -> None:
        self._run(_REMOVE_MISSING, *blocks, of=generation.id)

    def missing(self, generation: StoreGeneration) -> list[int]:
        return sorted(map(int, self._run(_LIST_MISSING, of=generation.id)))

    def _run(self, script: bytes, *args: Any, of: str | None = None) -> Any:
        keys = _KEYS if of is None else [*_KEYS, f"{_PREFIX}missing:{of}".encode()]
        (reply,) = self._client.run([ScriptCall(script, keys, args)])
        return reply

    def _decoded(self, generation_id: str, text: bytes) -> StoreGeneration | None:
        try:
            source = f"generation {generation_id!r} of {self._client}"
            return specs.decode(text, StoreGeneration, source)
        except FormatError as error:  # it may be another log's
            logger.warning("%s", error)
            return None
