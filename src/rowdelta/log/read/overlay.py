"""Keeps the newest value of each row in some deltas, to lay over the snapshot before them."""

import contextlib
import math
import tempfile
from dataclasses import replace
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowdelta.errors import StreamError
from rowdelta.log.format.digests import wider
from rowdelta.log.format.safetensors_index import raw_bytes
from rowdelta.log.read.staging import StagedCommit, StreamedCommit
from rowdelta.types import TableRows

_CHUNK_OVERHEAD = 1024  # the bytes of Python's and torch's objects, for each chunk that is held


class _SpilledRows(NamedTuple):
    """Sorted rows of one table, whose values lie in the temporary file at offset ``start``."""

    ids: Tensor
    raw_ids: Tensor | None
    dtype: torch.dtype
    start: int


class RowOverlay:
    """Collects the rows of deltas, newest first, and then overwrites a snapshot's with them.

    Each row is kept once. Beyond ``max_bytes`` the values wait in a temporary file, and what stays
    in memory is a bit for each row of a table, and the ids of those that have changed.
    """

    def __init__(self, max_bytes: float = math.inf) -> None:
        self.dense: dict[str, Tensor] = {}  # the newest of each dense tensor in the deltas
        self._max_bytes = max_bytes
        self._seen: dict[str, np.ndarray] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._held: dict[str, list[TableRows]] = {}
        self._held_bytes = 0
        self._spilled: dict[str, list[_SpilledRows]] = {}
        self._file: IO[bytes] | None = None

    def add_older_delta(self, delta: StagedCommit | StreamedCommit) -> None:
        for fqn, rows in delta.rows():
            self.add_older(fqn, rows)
        self.dense = delta.dense | self.dense

    def add_older(self, fqn: str, rows: TableRows) -> None:
        """Keep a copy of those of these whole rows that no earlier call has added."""
        ids = rows.ids.numpy()
        if not len(ids):
            return
        seen = self._seen_up_to(fqn, int(ids.max()))
        places, bits = ids >> 3, (1 << (ids & 7)).astype(np.uint8)
        is_new = (seen[places] & bits) == 0
        if not is_new.any():
            return
        np.bitwise_or.at(seen, places, bits)
        rows = rows.select(torch.from_numpy(np.flatnonzero(is_new)))
        dtype = rows.values.dtype
        self._dtypes[fqn] = wider(self._dtypes.get(fqn, dtype), dtype)
        self._held.setdefault(fqn, []).append(rows)
        self._held_bytes += rows.nbytes + _CHUNK_OVERHEAD
        if self._held_bytes > self._max_bytes:
            self._spill()

    def overwrite(self, fqn: str, rows: TableRows) -> TableRows:
        """Return a chunk of the snapshot with the deltas' values. It may be changed in place."""
        if fqn not in self._dtypes or not len(rows.ids):
            return rows
        dtype = wider(rows.values.dtype, self._dtypes[fqn])  # the trainer may have been cast
        rows = replace(rows, values=rows.values.to(dtype))
        ascending, order = rows.ids.sort()
        bounds = int(ascending[0]), int(ascending[-1])
        if fqn in self._held:
            held = self._sorted(fqn)
            _copy(held.select(_between(held.ids, *bounds)), rows, ascending, order)
        for spilled in self._spilled.get(fqn, []):
            newer = self._read(spilled, _between(spilled.ids, *bounds), rows.values.shape[1])
            _copy(newer, rows, ascending, order)
        return rows

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()

    def _seen_up_to(self, fqn: str, last_id: int) -> np.ndarray:
        seen = self._seen.get(fqn, np.zeros(0, np.uint8))
        if last_id // 8 >= len(seen):
            longer = np.zeros(max(last_id // 8 + 1, 2 * len(seen)), np.uint8)
            longer[: len(seen)] = seen
            seen = self._seen[fqn] = longer
        return seen

    def _sorted(self, fqn: str) -> TableRows:
        chunks = self._held[fqn]
        if len(chunks) > 1 or not (chunks[0].ids[1:] > chunks[0].ids[:-1]).all():
            dtype = self._dtypes[fqn]
            chunks[:] = [TableRows.stack([replace(p, values=p.values.to(dtype)) for p in chunks])]
        return chunks[0]

    def _spill(self) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
            for fqn in list(self._held):
                rows = self._sorted(fqn)
                spilled = _SpilledRows(rows.ids, rows.raw_ids, rows.values.dtype, self._file.tell())
                self._file.write(raw_bytes(rows.values))
                self._spilled.setdefault(fqn, []).append(spilled)
                del self._held[fqn]
            self._file.flush()
        except OSError as error:
            raise StreamError(f"cannot keep the rows of a fold in TMPDIR: {error}") from error
        self._held_bytes = 0

    def _read(self, spilled: _SpilledRows, some: slice, dim: int) -> TableRows:
        assert self._file is not None
        ids = spilled.ids[some]
        values = torch.empty(len(ids), dim, dtype=spilled.dtype, device="cpu")
        if values.numel():
            self._file.seek(spilled.start + some.start * dim * spilled.dtype.itemsize)
            self._file.readinto(raw_bytes(values))  # type: ignore[attr-defined]
        return TableRows(ids, values, None if spilled.raw_ids is None else spilled.raw_ids[some])


def _between(ascending: Tensor, first: int, last: int) -> slice:
    start, stop = ascending.numpy().searchsorted([first, last + 1])
    return slice(int(start), int(stop))


def _copy(newer: TableRows, rows: TableRows, ascending: Tensor, order: Tensor) -> None:
    """Copy the matching rows of ``newer`` into ``rows``, whose id range must span them.

    ``ascending`` and ``order`` are the result of sorting ``rows.ids``.
    """
    if not len(newer.ids):
        return
    place = torch.searchsorted(ascending, newer.ids)
    found = ascending[place] == newer.ids
    if not found.all():
        newer, place = newer.select(found), place[found]
    rows.values.index_copy_(0, order[place], newer.values.to(rows.values.dtype))
    if rows.raw_ids is not None and newer.raw_ids is not None:
        rows.raw_ids[order[place]] = newer.raw_ids
