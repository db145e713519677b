"""Sets of row ids on the host, and the drain that fills them from a marks buffer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rowdelta.ops import geometry, kernels
from rowdelta.ops.geometry import BLOCK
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
        return kernels.cpu_sets.add_rows(self._words, self._dirty, ids)

    def ids(self, clear: bool = False) -> np.ndarray:
        """The members, sorted."""
        count = kernels.cpu_sets.count_rows(self._words, self._dirty)
        out = np.empty(count + kernels.cpu_sets.UNROLL, np.int64)  # NumPy asks for huge pages
        kernels.cpu_sets.list_rows(self._words, self._dirty, out, clear)
        return out[:count]

    def merge(self, indices: np.ndarray, words: np.ndarray) -> None:
        """Add the rows whose bits are set in ``words``, which stand at these word ``indices``."""
        kernels.cpu_sets.merge_words(self._words, self._dirty, indices, words)


def drain(marks: Tensor, base: int, rows: int, into: Sequence[RowSet]) -> None:
    """Move one table's marks into each set. Marks set meanwhile are moved or kept, never lost."""
    if not marks.is_cpu:
        drain_reference(marks, base, rows, into)
        return
    flags, blocks = marks.numpy(), geometry.num_blocks(rows)
    summary = geometry.summary_start(len(flags)) + base // BLOCK
    row_bytes = flags[base : base + blocks * BLOCK]
    block_bytes = flags[summary : summary + blocks]
    indices, words = kernels.cpu.drain(row_bytes, block_bytes)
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
        return torch_nn.sparse_indices(matrix)[0]
    matrix = matrix.detach().reshape(len(matrix), -1)
    if not matrix.is_cpu:
        ids = torch.arange(len(matrix), device=matrix.device)
        return torch.where(matrix.any(dim=1), ids, -1)
    data = matrix.contiguous().view(torch.uint8).numpy()
    words = data.view(np.int64) if data.shape[1] % 8 == 0 else data
    return torch.from_numpy(kernels.cpu.nonzero_rows(words.reshape(-1), words.shape[1]))
