"""Reads and writes the blocks of one generation. Each script is atomic, and checks the marker.

A partition's *marker* is a hash in the same slot as its blocks. ``position`` is the commit up to
which every block that exists is complete, and ``next`` the one that is being written, if any. A
failover loses only the newest writes of a node, and eviction only whole keys, so the marker stays
true.
"""

import itertools
import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rowdelta.row_store import layout
from rowdelta.row_store.client import ScriptCall, StoreClient
from rowdelta.row_store.layout import StoreGeneration, decode_position, encode_position
from rowdelta.specs import Position

_MAX_KEYS = 1024  # in one script, during which a node answers nobody else

_MARKER = b"return redis.call('HMGET', KEYS[1], 'position', 'next')"
# ARGV[1] has the offset and the length of a range for each block in KEYS.
_READ = b"""
local call, keys = redis.call, KEYS
local ranges = {struct.unpack('<' .. string.rep('I4', 2 * #keys - 2), ARGV[1])}
local reply = {call('HGET', keys[1], 'position')}
for i = 2, #keys do
  local offset, length = ranges[2 * i - 3], ranges[2 * i - 2]
  local record = call('GETRANGE', keys[i], offset, offset + length - 1)
  reply[i] = #record == length and record or string.rep('\\0', length)
end
return reply"""
_LENGTHS = b"""
local lengths = {}
for i = 2, #KEYS do lengths[i - 1] = redis.call('STRLEN', KEYS[i]) end
return lengths"""
# ARGV: the base, the commit, the writer's field, the number of this chunk, 1 if it is the last, the
# ranges as for a read, and the records.
_WRITE = b"""
local marker = redis.call('HMGET', KEYS[1], 'position', 'next', ARGV[3])
if marker[1] == ARGV[2] then return 1 end
local has_gap = tonumber(marker[3] or 0) < tonumber(ARGV[4])
if marker[1] ~= ARGV[1] or (marker[2] and marker[2] ~= ARGV[2]) or has_gap then return 0 end
redis.call('HSET', KEYS[1], 'next', ARGV[2])
local start = 1
for i = 2, #KEYS do
  local offset, length = struct.unpack('<I4I4', ARGV[6], 8 * i - 15)
  if redis.call('STRLEN', KEYS[i]) >= offset + length then
    redis.call('SETRANGE', KEYS[i], offset, string.sub(ARGV[7], start, start + length - 1))
  end
  start = start + length
end
if ARGV[5] == '1' then
  redis.call('DEL', KEYS[1])
  redis.call('HSET', KEYS[1], 'position', ARGV[2])
else
  redis.call('HSET', KEYS[1], ARGV[3], ARGV[4] + 1)
end
return 1"""
_FILL = b"""
local marker = redis.call('HMGET', KEYS[1], 'position', 'next')
if marker[1] ~= ARGV[1] or marker[2] then return 0 end
redis.call('SET', KEYS[2], ARGV[2])
return 1"""
_RESET = b"""
if redis.call('HEXISTS', KEYS[1], 'position') == 1 then return end
for i = 1, #KEYS do redis.call('UNLINK', KEYS[i]) end
redis.call('HSET', KEYS[1], 'position', ARGV[1])"""


class OvertakenError(Exception):
    """A marker is not as a writer has found it: another follower, or a failover, has moved it."""


class Marker(NamedTuple):
    """The state of a partition. Without a ``position``, nothing is known about its blocks."""

    position: Position | None
    next: Position | None


class Records(NamedTuple):
    """The reply to a read.

    Attributes:
        data: The records, each of them at its place in ``starts``. A missing one is zeros.
        positions: The marker's position for each group of records that was read at once.
        groups: The group of each record.
    """

    data: bytes
    starts: np.ndarray
    positions: list[Position | None]
    groups: np.ndarray


class Partitions:
    """The partitions of one generation. Any number of threads and processes may use them."""

    def __init__(self, client: StoreClient, generation: StoreGeneration) -> None:
        self.client = client
        self.generation = generation
        self.count = len(generation.tags)
        prefixes = [
            f"{layout.PREFIX}{generation.id}:{{{tag}}}:".encode() for tag in generation.tags
        ]
        self._markers = [prefix + b"marker" for prefix in prefixes]
        self._patterns = [prefix + b"%d" for prefix in prefixes]

    def markers(self) -> list[Marker]:
        replies = self.client.run([ScriptCall(_MARKER, [key]) for key in self._markers])
        return [Marker(*map(decode_position, reply)) for reply in replies]

    def read(self, blocks: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> Records:
        order, runs = self.grouped(blocks)
        lengths = lengths[order]
        numbers, ranges = blocks[order].tolist(), _ranges(offsets[order], lengths)
        calls = [
            ScriptCall(
                _READ, self.keys(partition, numbers[first:stop]), [ranges[8 * first : 8 * stop]]
            )
            for partition, first, stop in runs
        ]
        positions, parts = [], []
        for position, *records in self.client.run(calls):
            positions.append(decode_position(position))
            parts += records
        starts, groups = np.empty((2, len(order)), np.int64)
        starts[order] = lengths.cumsum() - lengths
        groups[order] = np.arange(len(runs)).repeat([stop - first for _, first, stop in runs])
        return Records(b"".join(parts), starts, positions, groups)

    def missing_among(self, blocks: np.ndarray) -> list[int]:
        """Return those of the blocks that do not exist, or have the wrong length."""
        order, runs = self.grouped(blocks)
        blocks = blocks[order]
        calls = [
            ScriptCall(_LENGTHS, self.keys(partition, blocks[first:stop].tolist()))
            for partition, first, stop in runs
        ]
        lengths = list(itertools.chain.from_iterable(self.client.run(calls)))
        return sorted(blocks[self.generation.block_sizes[blocks] != lengths].tolist())

    def delete(self, blocks: Sequence[int]) -> None:
        self.client.delete([self._patterns[block % self.count] % block for block in blocks])

    def reset(self, partitions: Sequence[int], position: Position) -> None:
        """Give these partitions a marker if they have none, and then delete their blocks."""
        total = len(self.generation.block_sizes)
        for partition in partitions:
            keys = self.keys(partition, range(partition, total, self.count))
            self.client.run([ScriptCall(_RESET, keys, [encode_position(position)])])

    def fill(self, blocks: Mapping[int, np.ndarray], position: Position) -> None:
        """Write whole blocks, whose partitions must be at ``position``. Raises OvertakenError."""
        text = encode_position(position)
        calls = [
            ScriptCall(_FILL, self.keys(block % self.count, [block]), [text, records.tobytes()])
            for block, records in blocks.items()
        ]
        if not all(self.client.run(calls)):
            raise OvertakenError

    def keys(self, partition: int, blocks: Sequence[int]) -> list[bytes]:
        pattern = self._patterns[partition]
        return [self._markers[partition], *[pattern % block for block in blocks]]

    def grouped(self, blocks: np.ndarray) -> tuple[np.ndarray, list[tuple[int, int, int]]]:
        """Return the order that sorts blocks by partition, and each call's partition and range."""
        partitions = blocks % self.count
        runs, start = [], 0
        for partition, count in enumerate(np.bincount(partitions).tolist()):
            for first in range(start, start + count, _MAX_KEYS):
                runs.append((partition, first, min(first + _MAX_KEYS, start + count)))
            start += count
        return partitions.argsort(kind="stable"), runs


class DeltaWrite:
    """The write of one delta into some partitions, which are at its base.

    A marker counts this writer's chunks. So if a failover loses one, the next is refused, and the
    position never moves past a gap. Both methods raise OvertakenError.
    """

    def __init__(
        self, partitions: Partitions, behind: Sequence[int], base: Position, position: Position
    ) -> None:
        self._partitions = partitions
        self._chunks = dict.fromkeys(behind, 0)
        self._arguments = (
            encode_position(base),
            encode_position(position),
            f"chunks:{uuid.uuid4().hex}",
        )
        self._waiting: dict[int, list[_Chunk]] = {partition: [] for partition in behind}

    def add(self, blocks: np.ndarray, offsets: np.ndarray, records: np.ndarray) -> None:
        """Write a matrix of records, now or together with later ones."""
        order, runs = self._partitions.grouped(blocks)
        for partition, first, stop in runs:
            if partition not in self._waiting:
                continue
            some = order[first:stop]
            if sum(len(chunk.blocks) for chunk in self._waiting[partition]) + len(some) > _MAX_KEYS:
                self._send([partition], is_last=False)
            ranges = _ranges(offsets[some], records.shape[1])
            chunk = _Chunk(blocks[some].tolist(), ranges, records[some].tobytes())
            self._waiting[partition].append(chunk)

    def finish(self) -> None:
        self._send(list(self._waiting), is_last=True)

    def _send(self, partitions: list[int], is_last: bool) -> None:
        calls = []
        for partition in partitions:
            chunks, self._waiting[partition] = self._waiting[partition], []
            keys = self._partitions.keys(partition, [b for chunk in chunks for b in chunk.blocks])
            ranges = b"".join(chunk.ranges for chunk in chunks)
            records = b"".join(chunk.records for chunk in chunks)
            arguments = *self._arguments, self._chunks[partition], int(is_last), ranges, records
            calls.append(ScriptCall(_WRITE, keys, arguments))
            self._chunks[partition] += 1
        if not all(self._partitions.client.run(calls)):
            raise OvertakenError


class _Chunk(NamedTuple):
    """Records of one table and one partition, as the script takes them."""

    blocks: list[int]
    ranges: bytes
    records: bytes


def _ranges(offsets: np.ndarray, lengths: np.ndarray | int) -> bytes:
    ranges = np.empty((len(offsets), 2), "<u4")
    ranges[:, 0], ranges[:, 1] = offsets, lengths
    return ranges.tobytes()
