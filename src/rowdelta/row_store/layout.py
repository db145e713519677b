"""Where each row lies in a store: generations, partitions, blocks and records.

A *record* is a row behind its *stamp*, the seq that last wrote it. A *block* is one string with the
records of consecutive rows. A *partition* is the blocks that share a hash tag, and so a node. A
*generation* is one copy of a model's tables, from one snapshot or new program to the next.
"""

import functools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rowdelta import specs
from rowdelta.errors import FormatError
from rowdelta.log.format import digests
from rowdelta.log.format.records import Commit, checksum, digests_after, schema_of
from rowdelta.model.storage.packing import Quantize, RowFormat
from rowdelta.specs import Count, Position
from rowdelta.types import dtype_named

ROW_STORE_FORMAT = 1
PREFIX = "rowdelta:"
STAMP_BYTES = 8

_BLOCK_BYTES = (1 << 20) - 64  # with its header, a string then fills one size of the allocator


@dataclass(frozen=True)
class Source:
    """What a follower copies. ``log`` is the log's address, with any secret masked."""

    log: str
    channel: str | None
    quantize: Quantize | None

    @property
    def key(self) -> str:
        """The start of the id of each of its generations."""
        return checksum(specs.encode(self).encode())[:16]


@dataclass(frozen=True)
class StoredTable:
    """One table of a generation. Its blocks have consecutive numbers."""

    rows: Count
    dim: Count
    dtype: str
    is_quantized: bool
    first_block: Count
    rows_per_block: Count

    @property
    def format(self) -> RowFormat:
        return RowFormat(self.dim, self.dtype, self.is_quantized)

    @property
    def record_bytes(self) -> int:
        return STAMP_BYTES + self.format.nbytes

    @property
    def blocks(self) -> range:
        return range(self.first_block, self.first_block + -(-self.rows // self.rows_per_block))

    def rows_of(self, block: int) -> range:
        first = (block - self.first_block) * self.rows_per_block
        return range(first, min(first + self.rows_per_block, self.rows))

    def locate(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the block of each row, and the offset of its record in that block."""
        blocks, places = np.divmod(ids, self.rows_per_block)
        return self.first_block + blocks, places * self.record_bytes


@dataclass(frozen=True)
class StoreGeneration:
    """The description of a generation, which never changes.

    Attributes:
        id: The source's key, a number that counts the source's generations, and a random part.
        programs: The checksum of each program of its commits, by name.
        tags: The hash tag of each partition. Block ``b`` lies in partition ``b % len(tags)``.
    """

    id: str
    source: Source
    start: Position
    fingerprint: str
    programs: dict[str, str]
    tables: dict[str, StoredTable]
    tags: list[str]
    format_version: int = ROW_STORE_FORMAT

    @functools.cached_property
    def block_sizes(self) -> np.ndarray:
        """The length of each block, in bytes."""
        sizes = [np.zeros(0, np.int64)]
        for table in sorted(self.tables.values(), key=lambda table: table.first_block):
            firsts = np.arange(0, table.rows, table.rows_per_block)
            sizes.append(np.minimum(table.rows_per_block, table.rows - firsts) * table.record_bytes)
        return np.concatenate(sizes)

    def can_take(self, commit: Commit) -> bool:
        """Return whether a commit can be written over the rows of this generation."""
        is_same_model = (commit.fingerprint, _programs_of(commit)) == (
            self.fingerprint,
            self.programs,
        )
        if commit.kind != "delta" or not is_same_model or commit.digests is None:
            return False
        for fqn, digest in commit.digests.tables.items():  # the trainer may have been cast
            table = self.tables[fqn]
            if not table.is_quantized and not digests.can_hold(dtype_named(table.dtype), digest):
                return False
        return True


def stored_tables(commits: Sequence[Commit], quantize: Quantize | None) -> dict[str, StoredTable]:
    """Lay out the tables of the state after a snapshot and its deltas."""
    logged = digests_after(commits)
    if logged is None:
        raise FormatError(
            f"seq {commits[-1].seq} is in log format 1, which has no program to serve. Upgrade the "
            "trainer."
        )
    tables, first_block = {}, 0
    for fqn, (rows, dim) in schema_of(commits[0]).tables.items():
        row_format = RowFormat.of(dim, logged.tables[fqn].dtype, quantize)
        rows_per_block = max(1, _BLOCK_BYTES // (STAMP_BYTES + row_format.nbytes))
        tables[fqn] = StoredTable(rows, *row_format, first_block, rows_per_block)
        first_block = tables[fqn].blocks.stop
    return tables


def new_generation(
    source: Source, number: int, commit: Commit, tables: dict[str, StoredTable], tags: list[str]
) -> StoreGeneration:
    new_id = f"{source.key}-{number}-{uuid.uuid4().hex[:8]}"
    programs = _programs_of(commit)
    return StoreGeneration(
        new_id, source, commit.position, commit.fingerprint, programs, tables, tags
    )


def number_in(generation_id: str) -> int:
    return int(generation_id.split("-")[1])


def encode_position(position: Position) -> bytes:
    return f"{position.run_id}/{position.seq}".encode()


@functools.lru_cache(maxsize=64)
def decode_position(text: bytes | None) -> Position | None:
    """Return the position that a store has returned, or None if it has none that can be read."""
    run_id, _, seq = (text or b"").rpartition(b"/")
    return Position(run_id.decode(errors="replace"), int(seq)) if seq.isdigit() else None


def _programs_of(commit: Commit) -> dict[str, str]:
    return {name: file.checksum for name, file in commit.programs.items()}
