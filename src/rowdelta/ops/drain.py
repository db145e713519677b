"""``torch.ops.rowdelta.drain``: turn a collection's marks into ids. ir/ops.md is the contract.

The op writes into the caller's buffers. So it needs no sync, and an exception that is raised as it
returns cannot lose the ids.
"""

import numpy as np
import torch
from torch import Tensor

from rowdelta import kernels
from rowdelta.errors import ArgumentError
from rowdelta.kernels import backend, geometry, transfer
from rowdelta.kernels.backend import Backend
from rowdelta.ops import library

op = library.define("drain(Tensor(a!) marks, int[] rows, Tensor(b!) ids, Tensor(c!) counts) -> ()")


def _drain(marks: Tensor, rows: list[int], ids: Tensor, counts: Tensor) -> None:
    geometry.require_marks(marks)
    geometry.require_int64(ids, "ids", marks.device)
    geometry.require_int64(counts, "counts", marks.device)
    if ids.dim() != 1 or counts.shape != (len(rows) + 1,):
        raise ArgumentError(f"ids must be a vector, and counts one of {len(rows) + 1} entries")
    bounds = geometry.table_bounds(tuple(rows), marks.numel())
    kind = backend.of(marks.device)
    if kind is Backend.TRITON:
        kernels.triton.marks.drain(marks, bounds, ids, counts)
    elif kind is Backend.NUMBA:
        kernels.cpu.marks.drain(marks, bounds, ids, counts)
    else:
        _reference(marks, bounds, ids, counts)


def _reference(marks: Tensor, bounds: np.ndarray, ids: Tensor, counts: Tensor) -> None:
    """Drain in aten. It scans every row, as a GPU may reorder a capture's row and block stores."""
    end, device = int(bounds[-1]), marks.device
    is_marked = marks[:end] != 0  # nonzero corrupts the heap if its input changes
    # In two steps, since a sum first casts all of its input.
    by_group = is_marked.view(torch.uint8).view(end // 128, 128).sum(1, dtype=torch.uint8)
    left = (by_group.sum() - len(ids)).clamp(min=0).view(1)
    if not len(ids) or not end:
        counts.copy_(torch.nn.functional.pad(left, (len(bounds) - 1, 0)))
        return
    scratch = len(marks) - 1
    found = torch.nonzero_static(is_marked, size=len(ids), fill_value=scratch).view(-1)
    starts = transfer.constant(device, bounds.tobytes())
    tables = torch.bucketize(found, starts, right=True) - 1
    ids.copy_(found - starts[tables])
    counts.copy_(torch.cat([torch.searchsorted(found, starts).diff(), left]))
    marks.index_fill_(0, found, 0)  # last, so that an exception leaves the marks


library.implement(op, _drain, library.writes_nothing)
