"""Sets of row ids on the host, and the drain that fills them from a marks buffer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rowdelta.ops import cpu, geometry
from rowdelta.ops.cpu import kernel
from rowdelta.ops.geometry import BLOCK
from rowdelta.ops.intrinsics import popcount, trailing_zeros

_UNROLL = 4


class RowSet:
    """One bit per row. Every operation costs O(rows involved), not O(rows of the table).

    Ids must be int64 and in range. The caller provides the locking.
    """

    def __init__(self, rows: int) -> None:
        padded = geometry.num_blocks(rows) * BLOCK  # a drain brings whole blocks
        self._words = np.zeros(padded // 64, np.uint64)
        self._dirty = np.zeros(-(-len(self._words) // 64), np.uint64)  # one bit per word

    @property
    def nbytes(self) -> int:
        return self._words.nbytes + self._dirty.nbytes

    def add(self, ids: np.ndarray) -> np.ndarray:
        """Add ``ids``, and return those that were new, once each."""
        return _add(self._words, self._dirty, ids)

    def ids(self, clear: bool = False) -> np.ndarray:
        """The members, sorted."""
        count = _count(self._words, self._dirty)
        out = np.empty(count + _UNROLL, np.int64)  # NumPy asks for huge pages
        _list(self._words, self._dirty, out, clear)
        return out[:count]

    def merge(self, indices: np.ndarray, words: np.ndarray) -> None:
        """Add the rows whose bits are set in ``words``, which stand at these word ``indices``."""
        _merge(self._words, self._dirty, indices, words)


def drain(marks: Tensor, base: int, rows: int, into: Sequence[RowSet]) -> None:
    """Move one table's marks into each set. Marks set meanwhile are moved or kept, never lost."""
    if not marks.is_cpu:
        drain_reference(marks, base, rows, into)
        return
    flags, count = marks.numpy(), geometry.num_blocks(rows)
    summary = geometry.summary_start(len(flags)) + base // BLOCK
    indices, words = cpu.drain(flags[base : base + count * BLOCK], flags[summary : summary + count])
    if len(indices):
        for rowset in into:
            rowset.merge(indices, words)


def drain_reference(marks: Tensor, base: int, rows: int, into: Sequence[RowSet]) -> None:
    """The drain for any device. It scans every row, as GPU stores to the two levels may reorder."""
    region = marks[base : base + rows]
    ids = region.clone().nonzero().view(-1)  # nonzero corrupts the heap if its input changes
    region.index_fill_(0, ids, 0)
    on_host = ids.cpu().numpy()
    for rowset in into:
        rowset.add(on_host)


def nonzero_rows(matrix: Tensor) -> Tensor:
    """Ids that cover the rows of a gradient or optimizer state that are not all zero.

    They may repeat. On accelerators they are padded with -1, which avoids a sync.
    """
    if matrix.is_sparse:
        return matrix._indices()[0]
    matrix = matrix.detach().reshape(len(matrix), -1)
    if not matrix.is_cpu:
        ids = torch.arange(len(matrix), device=matrix.device)
        return torch.where(matrix.any(dim=1), ids, -1)
    data = matrix.contiguous().view(torch.uint8).numpy()
    words = data.view(np.int64) if data.shape[1] % 8 == 0 else data
    return torch.from_numpy(cpu.nonzero_rows(words.reshape(-1), words.shape[1]))


@kernel
def _add(words: np.ndarray, dirty: np.ndarray, ids: np.ndarray) -> np.ndarray:
    new = np.empty(len(ids), np.int64)
    count = 0
    for row in ids:
        bit = np.uint64(1) << np.uint64(row & 63)
        if not words[row >> 6] & bit:
            words[row >> 6] |= bit
            dirty[row >> 12] |= np.uint64(1) << np.uint64(row >> 6 & 63)
            new[count] = row
            count += 1
    return new[:count].copy()


@kernel
def _merge(words: np.ndarray, dirty: np.ndarray, indices: np.ndarray, more: np.ndarray) -> None:
    for i, index in enumerate(indices):
        words[np.uint64(index)] |= more[i]
        dirty[np.uint64(index >> 6)] |= np.uint64(1) << np.uint64(index & 63)


@kernel
def _count(words: np.ndarray, dirty: np.ndarray) -> int:
    count = 0
    for group, flags in enumerate(dirty):
        while flags:
            count += popcount(words[np.uint64(group * 64 + trailing_zeros(flags))])
            flags &= flags - np.uint64(1)
    return count


@kernel
def _list(words: np.ndarray, dirty: np.ndarray, out: np.ndarray, clear: bool) -> None:
    """``out`` needs ``_UNROLL`` spare entries at its end.

    Writing that many ids at a time, wanted or not, saves most words a mispredicted branch.
    """
    count = 0
    for group, flags in enumerate(dirty):
        while flags:
            index = group * 64 + trailing_zeros(flags)
            flags &= flags - np.uint64(1)
            word = words[np.uint64(index)]
            end = count + popcount(word)
            while count < end:
                for k in range(_UNROLL):
                    out[np.uint64(count + k)] = index * 64 + trailing_zeros(word)
                    word &= word - np.uint64(1)
                count += _UNROLL
            count = end
            if clear:
                words[np.uint64(index)] = 0
        if clear:
            dirty[group] = 0
