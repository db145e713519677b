"""Saves the earlier values of rows on the CPU: one kernel call for all tables, and no allocation.

A tensor for each table and step would take several times as long as the copying does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from rowdelta import kernels
from rowdelta.kernels import host_memory
from rowdelta.kernels.rowset import RowSet


class Slab:
    """Room for rows of ``matrix``, and their ids. The part that is not filled takes no memory.

    It takes the rows that ``saved`` lacks, which then join that set.
    """

    def __init__(self, capacity: int, matrix: Tensor, saved: RowSet) -> None:
        self.saved = saved
        self._ids = np.empty(capacity, np.int64)
        self._values = host_memory.empty((capacity, matrix.shape[1]), matrix.dtype)
        self._count = np.zeros(1, np.int64)
        self._dtype = matrix.dtype
        self._item_size = matrix.element_size()
        own = (self._ids.ctypes.data, self._values.data_ptr(), self._count.ctypes.data)
        self._constants = (matrix.shape[1] * self._item_size, len(matrix), *saved.addresses(), *own)

    def job(self, matrix: Tensor, num_ids: int) -> tuple[int, ...]:
        """What the kernel reads."""
        self.saved.expect_members()
        return (num_ids, matrix.data_ptr(), matrix.stride(0) * self._item_size, *self._constants)

    def __len__(self) -> int:
        return self._count.item()

    def has_room(self, count: int, matrix: Tensor) -> bool:
        return len(self) + count <= len(self._ids) and matrix.dtype == self._dtype

    def contents(self) -> tuple[np.ndarray, Tensor]:
        """Views, which later rows leave as they are."""
        return self._ids[: len(self)], self._values[: len(self)]


class Request(NamedTuple):
    """Some rows to save, unless they have been."""

    matrix: Tensor
    ids: np.ndarray
    slab: Slab


def can_take(matrix: Tensor, rows: int, width: int) -> bool:
    is_in_memory = type(matrix) in (Tensor, nn.Parameter) and matrix.is_cpu
    return is_in_memory and matrix.shape == (rows, width) and matrix.stride(1) == 1


def save(requests: Sequence[Request]) -> None:
    """No exception can come between a row's joining the set and its joining the slab."""
    if not requests:
        return
    jobs = [slab.job(matrix, len(ids)) for matrix, ids, slab in requests]
    all_ids = np.concatenate([request.ids for request in requests])
    kernels.cpu.rows.save_rows(np.array(jobs, np.int64), all_ids)
