"""Sets of row ids on the host, and the drain that fills them from a marks buffer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rowdelta.ops import geometry, kernels
from rowdelta.ops.geometry import BLOCK, WORDS_PER_BLOCK
from rowdelta.private import torch_nn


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
        new = np.empty(len(ids), np.int64)
        count = kernels.cpu_sets.add_rows(self._words, self._dirty, ids, new)
        return new[:count].copy()

    def ids(self) -> np.ndarray:
        """The members, sorted."""
        count = kernels.cpu_sets.count_rows(self._words, self._dirty)
        out = np.empty(count + kernels.cpu_sets.UNROLL, np.int64)  # NumPy asks for huge pages
        kernels.cpu_sets.list_rows(self._words, self._dirty, out)
        return out[:count]

    def clear(self) -> None:
        kernels.cpu_sets.clear_rows(self._words, self._dirty)

    def merge(self, blocks: np.ndarray, words: np.ndarray) -> None:
        """Add the rows whose bits are set in ``words``, which cover these ``blocks`` in turn."""
        kernels.cpu_sets.merge_blocks(self._words, self._dirty, blocks, words)


def drain(marks: Tensor, base: int, rows: int, into: Sequence[RowSet]) -> None:
    """Move one table's marks into each set.

    A mark is moved or kept, and never lost: not if it is set meanwhile, nor if this raises.
    """
    if not marks.is_cpu:
        drain_reference(marks, base, rows, into)
        return
    flags, num_blocks = marks.numpy(), geometry.num_blocks(rows)
    summary = geometry.summary_start(len(flags)) + base // BLOCK
    row_bytes = flags[base : base + num_blocks * BLOCK]
    block_bytes = flags[summary : summary + num_blocks]
    blocks = np.empty(num_blocks, np.int64)
    count = kernels.cpu.list_blocks(block_bytes, blocks)
    if not count:
        return
    blocks, words = blocks[:count], np.zeros(count * WORDS_PER_BLOCK, np.uint64)
    try:
        kernels.cpu.drain(row_bytes, block_bytes, blocks, words)
        for rowset in into:
            rowset.merge(blocks, words)
    except BaseException:
        for rowset in into:  # by now, only ``words`` may have the marks
            rowset.merge(blocks, words)
        raise


def drain_reference(marks: Tensor, base: int, rows: int, into: Sequence[RowSet]) -> None:
    """The drain for any device. It scans every row, as GPU stores to the two levels may reorder."""
    region = marks[base : base + rows]
    ids = region.clone().nonzero().view(-1)  # nonzero corrupts the heap if its input changes
    on_host = ids.cpu().numpy()
    for rowset in into:
        rowset.add(on_host)
    region.index_fill_(0, ids, 0)  # last, so that an exception leaves the marks


def nonzero_rows(matrix: Tensor) -> Tensor:
    """Ids that cover the rows of a gradient or optimizer state that are not all zero.

    They may repeat. On accelerators they are padded with -1, which avoids a sync.
    """
    if matrix.is_sparse:
        return torch_nn.sparse_indices(matrix)[0]
    matrix = matrix.detach().reshape(len(matrix), -1)
    if not matrix.is_cpu:
        ids = torch.arange(len(matrix), device=matrix.device)
        return torch.where(matrix.any(dim=1), ids, -1)
    data = matrix.contiguous().view(torch.uint8).numpy()
    words = data.view(np.int64) if data.shape[1] % 8 == 0 else data
    rows = np.empty(len(matrix), np.int64)
    count = kernels.cpu.nonzero_rows(words.reshape(-1), words.shape[1], rows)
    return torch.from_numpy(rows[:count].copy())
