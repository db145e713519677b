"""Sets of row ids on the host, and the drain that fills them from a marks buffer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rowdelta.ops import cpu, geometry
from rowdelta.ops.cpu import WORDS_PER_BLOCK, kernel
from rowdelta.ops.geometry import BLOCK, BLOCK_SHIFT
from rowdelta.ops.intrinsics import popcount, trailing_zeros


class RowSet:
    """One bit per row. Every operation costs O(rows involved), not O(rows of the table).

    Ids must be int64 and in range. The caller provides the locking.
    """

    def __init__(self, rows: int) -> None:
        blocks = geometry.num_blocks(rows)
        self._words = np.zeros(blocks * WORDS_PER_BLOCK, np.uint64)
        self._dirty = np.zeros(-(-blocks // 64), np.uint64)  # one bit per block

    @property
    def nbytes(self) -> int:
        return self._words.nbytes + self._dirty.nbytes

    def add(self, ids: np.ndarray) -> np.ndarray:
        """Add ``ids``, and return those that were new, once each."""
        return _add(self._words, self._dirty, ids)

    def ids(self, clear: bool = False) -> np.ndarray:
        """The members, sorted."""
        out = np.empty(_count(self._words, self._dirty), np.int64)  # NumPy asks for huge pages
        _list(self._words, self._dirty, out, clear)
        return out

    def merge(self, blocks: np.ndarray, words: np.ndarray) -> None:
        _merge(self._words, self._dirty, blocks, words)


def drain(marks: Tensor, base: int, rows: int, into: Sequence[RowSet]) -> None:
    """Move one table's marks into each set. Marks set meanwhile are moved or kept, never lost."""
    if not marks.is_cpu:
        drain_reference(marks, base, rows, into)
        return
    flags, count = marks.numpy(), geometry.num_blocks(rows)
    summary = geometry.summary_start(len(flags)) + base // BLOCK
    blocks, words = cpu.drain(flags[base : base + count * BLOCK], flags[summary : summary + count])
    if len(blocks):
        for rowset in into:
            rowset.merge(blocks, words)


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
            block = row >> BLOCK_SHIFT
            dirty[block >> 6] |= np.uint64(1) << np.uint64(block & 63)
            new[count] = row
            count += 1
    return new[:count].copy()


@kernel
def _merge(words: np.ndarray, dirty: np.ndarray, blocks: np.ndarray, more: np.ndarray) -> None:
    for i, block in enumerate(blocks):
        dirty[block >> 6] |= np.uint64(1) << np.uint64(block & 63)
        for w in range(WORDS_PER_BLOCK):
            words[np.uint64(block * WORDS_PER_BLOCK + w)] |= more[i, w]


@kernel
def _count(words: np.ndarray, dirty: np.ndarray) -> int:
    count = 0
    for group, flags in enumerate(dirty):
        while flags:
            first = (group * 64 + trailing_zeros(flags)) * WORDS_PER_BLOCK
            flags &= flags - np.uint64(1)
            for w in range(WORDS_PER_BLOCK):
                count += popcount(words[np.uint64(first + w)])
    return count


@kernel
def _list(words: np.ndarray, dirty: np.ndarray, out: np.ndarray, clear: bool) -> None:
    count = 0
    for group, flags in enumerate(dirty):
        while flags:
            first = (group * 64 + trailing_zeros(flags)) * WORDS_PER_BLOCK
            flags &= flags - np.uint64(1)
            for w in range(first, first + WORDS_PER_BLOCK):
                word = words[np.uint64(w)]
                while word:
                    out[np.uint64(count)] = w * 64 + trailing_zeros(word)
                    count += 1
                    word &= word - np.uint64(1)
                if clear:
                    words[np.uint64(w)] = 0
        if clear:
            dirty[group] = 0
