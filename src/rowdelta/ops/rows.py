"""``torch.ops.rowdelta.gather`` and ``patch``: copy rows out of, and into, many tables at once.

The kernels move bytes, and find each table by its address. So one call serves tables of any widths
and dtypes, quantized ones too. ir/ops.md is the contract.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from rowdelta import kernels
from rowdelta.errors import ArgumentError
from rowdelta.kernels import backend
from rowdelta.kernels.addresses import CopyJob, require_memory
from rowdelta.kernels.backend import Backend
from rowdelta.ops import library

# Each call sends the addresses to the device anew, which a CUDA graph would not repeat.
gather_op = library.define(
    "gather(Tensor[] weights, Tensor[] ids, Tensor(a!)[] rows) -> ()", cudagraph_unsafe=True
)
patch_op = library.define(
    "patch(Tensor(a!)[] weights, Tensor[] ids, Tensor[] rows) -> ()", cudagraph_unsafe=True
)

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_bits(tensor: Tensor) -> Tensor:
    """View a tensor of any dtype as integers, which aten can index and compare bit for bit."""
    return tensor.detach().view(_INTEGERS.get(tensor.element_size(), tensor.dtype))


def _copy(weights: list[Tensor], ids: list[Tensor], rows: list[Tensor], into_weights: bool) -> None:
    if not len(weights) == len(ids) == len(rows):
        raise ArgumentError("weights, ids and rows must be lists of one length")
    tables = list(zip(weights, ids, rows, strict=True))
    for number, table in enumerate(tables):
        _check(number, *table)

    reference = _patch_reference if into_weights else _gather_reference
    jobs: dict[torch.device, list[CopyJob]] = {}
    for weight, its_ids, its_rows in tables:
        if not its_rows.numel():
            continue
        device = weight.device
        job = None if backend.of(device) is Backend.ATEN else _copy_job(weight, its_ids, its_rows)
        if job is None:
            reference(as_bits(weight), its_ids, as_bits(its_rows))
        else:
            jobs.setdefault(device, []).append(job)
    for device, its_jobs in jobs.items():
        if backend.of(device) is Backend.TRITON:
            kernels.triton.rows.copy_rows(np.array(its_jobs, np.int64), into_weights, device)
        else:
            kernels.cpu.rows.copy_rows(np.array(its_jobs, np.int64), into_weights)
    torch.autograd.graph.increment_version(weights if into_weights else rows)


def _check(number: int, weight: Tensor, ids: Tensor, rows: Tensor) -> None:
    if weight.dim() != 2 or ids.dim() != 1 or ids.dtype != torch.int64:
        raise ArgumentError(f"table {number}: the weight must be a matrix, and ids an int64 vector")
    shape = (ids.shape[0], weight.shape[1])
    if rows.shape != shape or rows.dtype != weight.dtype:
        raise ArgumentError(
            f"table {number}: rows must be {shape} of {weight.dtype}, "
            f"not {tuple(rows.shape)} of {rows.dtype}"
        )
    if not weight.device == ids.device == rows.device:
        raise ArgumentError(f"table {number}: ids and rows must be on {weight.device}, as it is")
    require_memory(weight)


def _copy_job(weight: Tensor, ids: Tensor, rows: Tensor) -> CopyJob | None:
    """Describe a copy to the kernels. Return None unless each row, and the ids, are contiguous."""
    (weight_stride, weight_step), (rows_stride, rows_step) = weight.stride(), rows.stride()
    (table_rows, columns), size = weight.shape, weight.element_size()
    if not ids.is_contiguous() or (columns > 1 and (weight_step, rows_step) != (1, 1)):
        return None
    return CopyJob(
        weight.data_ptr(),
        weight_stride * size,
        rows.data_ptr(),
        rows_stride * size,
        columns * size,
        ids.data_ptr(),
        ids.shape[0],
        table_rows,
    )


def _gather_reference(weight: Tensor, ids: Tensor, rows: Tensor) -> None:
    if not weight.shape[0]:
        rows.zero_()
        return
    nearest = ids.clamp(0, weight.shape[0] - 1)
    rows.copy_(weight.index_select(0, nearest).masked_fill_((nearest != ids).unsqueeze(1), 0))


def _patch_reference(weight: Tensor, ids: Tensor, rows: Tensor) -> None:
    """Patch one table in aten.

    Dropping the ids that are out of range would take a sync. So each repeats a write that is in
    range; and if there is none, they write a row's own values back.
    """
    if not weight.shape[0]:
        return
    nearest = ids.clamp(0, weight.shape[0] - 1)
    in_range = nearest == ids
    fallback = in_range.to(torch.uint8).argmax(0, keepdim=True)
    sources = torch.where(in_range, torch.arange(ids.shape[0], device=ids.device), fallback)
    targets = nearest[sources]
    weight.index_copy_(0, targets, torch.where(in_range.any(), rows[sources], weight[targets]))


library.implement(gather_op, functools.partial(_copy, into_weights=False), library.writes_nothing)
library.implement(patch_op, functools.partial(_copy, into_weights=True), library.writes_nothing)
