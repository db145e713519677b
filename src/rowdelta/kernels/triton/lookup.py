"""The Triton kernel that marks a batch's ids and looks them up, in one launch and with no sync.

It adds a bag's rows in order, and rounds once, as ``torch.embedding_bag`` does on CUDA. Kernels
have no Python type annotations, because Triton would read them as its own types.
"""

# mypy: disable-error-code="no-untyped-def"

import functools
from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from rowdelta.kernels import lookup_plan, transfer
from rowdelta.kernels.addresses import CheckedAddresses
from rowdelta.kernels.lookup_plan import DONE, LOOKUP_JOB, LookupPlan, Operands
from rowdelta.kernels.triton.launch import launch_cached, unspecialized
from rowdelta.kernels.triton.marks import capture_route, sum_lengths

_MEAN = tl.constexpr(lookup_plan.MEAN)
_FLOAT16, _BFLOAT16 = tl.constexpr(lookup_plan.FLOAT16), tl.constexpr(lookup_plan.BFLOAT16)
_JOB_WORDS = tl.constexpr(LOOKUP_JOB.itemsize // 8)
_BAGS_TILE = tl.constexpr(16)
_COLUMNS_TILE = tl.constexpr(64)

_MAX_PROGRAMS = 1024  # for all jobs together; each program sums the lengths before its own


class TritonLauncher:
    """The GPU's ``LookupLauncher``. It clamps bad lengths, and asserts that ids are in range."""

    def __init__(self, plan: LookupPlan) -> None:
        self._plan = plan
        self._addresses = CheckedAddresses()
        self._is_pooled = plan.jobs["mode"][0] != lookup_plan.UNPOOLED
        self._jobs = transfer.constant(plan.device, plan.jobs.tobytes())
        self._routes = None
        if len(plan.routes):
            self._routes = transfer.constant(plan.device, plan.routes.tobytes())

    def __call__(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor], captures: bool) -> int:
        plan = self._plan
        operands = Operands.of(tensors, plan.num_tables, plan.num_buffers)
        weights, buffers, values, lengths, scales = operands
        num_ids, stride = values.shape[0], lengths.shape[0] // plan.num_keys
        if self._is_pooled:
            bags, output, addresses = stride, outputs[0], None
        else:
            bags, output = max(len(rows) for rows in outputs), None
            addresses = transfer.integers([rows.data_ptr() for rows in outputs], plan.device)
        marks, counts, routes = None, None, None
        if captures and self._routes is not None:
            (marks, counts), routes = buffers, self._routes
        tables = np.array(self._addresses.of(weights), np.int64)
        tasks = len(plan.jobs) + (0 if routes is None else len(plan.routes))
        programs = min(bags // _BAGS_TILE.value, _MAX_PROGRAMS // len(plan.jobs)) + 1
        launch_cached(
            lookup_kernel,
            (tasks, programs),
            plan.device,
            *(marks, counts, routes, plan.summary),
            *(self._jobs, len(plan.jobs), transfer.constant(plan.device, tables.tobytes())),
            *(values, num_ids, lengths, plan.num_keys, stride, scales),
            *(output, addresses, plan.width),
        )
        return DONE


@functools.partial(unspecialized, debug=True)  # Triton drops assertions without ``debug``
def lookup_kernel(
    marks,
    counts,
    routes,
    summary,
    jobs,
    num_jobs,
    tables,
    values,
    num_ids,
    lengths,
    num_keys,
    stride,
    scales,
    output,
    addresses,
    output_width,
):
    """Run one lookup in each of the grid's first ``num_jobs`` rows, and one capture in each other.

    Pooled lookups write to ``output``. Unpooled ones each write to their entry of ``addresses``.
    """
    task = tl.program_id(0)
    if task < num_jobs:
        job = jobs + _JOB_WORDS * task
        if output is not None:
            _pool(
                job,
                tables,
                values,
                num_ids,
                lengths,
                num_keys,
                stride,
                scales,
                output,
                output_width,
            )
        else:
            rows = tl.load(addresses + task).to(tl.pointer_type(tl.float32))
            _copy(job, tables, values, num_ids, lengths, rows)
    elif marks is not None:
        route = task - num_jobs
        capture_route(
            marks, counts, values, lengths, routes, route, summary, num_ids, num_keys, stride, False
        )


@triton.jit
def _load_job(job, tables):
    """Load the fields of a ``LOOKUP_JOB``, with the table's address in place of its number."""
    key, table = tl.load(job), tl.load(tables + tl.load(job + 1))
    mode, dtype = tl.load(job + 2), tl.load(job + 3)
    rows, width = tl.load(job + 4), tl.load(job + 5)
    return key, table, mode, dtype, rows, width, tl.load(job + 6), tl.load(job + 8)


@triton.jit
def _pool(job, tables, values, num_ids, lengths, num_keys, stride, scales, output, output_width):
    """Pool this program's range of the key's bags. Clamp lengths as ``clamp_lengths`` does."""
    key, table, mode, dtype, rows, width, row_stride, first_column = _load_job(job, tables)
    zero = tl.zeros([], tl.int64)
    bag = (zero + stride) * tl.program_id(1) // tl.num_programs(1)
    end_bag = (zero + stride) * (tl.program_id(1) + 1) // tl.num_programs(1)
    start, _ = sum_lengths(lengths, zero, key * stride + bag, num_ids)

    while bag < end_bag:
        bags = bag + tl.arange(0, _BAGS_TILE)
        present = bags < end_bag
        sizes = tl.load(lengths + key * stride + bags, mask=present, other=0).to(tl.int64)
        sizes = tl.minimum(tl.maximum(sizes, 0), num_ids)
        ends = start + tl.cumsum(sizes, 0)
        starts = tl.minimum(ends - sizes, num_ids)
        start += tl.sum(sizes)
        is_last = (key == num_keys - 1) & (bags == stride - 1)
        sizes = tl.where(present, tl.where(is_last, num_ids, tl.minimum(ends, num_ids)) - starts, 0)
        longest = tl.max(sizes)

        column = zero
        while column < width:
            columns = column + tl.arange(0, _COLUMNS_TILE)
            total = tl.zeros([_BAGS_TILE, _COLUMNS_TILE], tl.float32)
            step = zero
            while step < longest:
                has_id = step < sizes
                ids = tl.load(values + starts + step, mask=has_id, other=0).to(tl.int64)
                found = _load_rows(table, dtype, rows, width, row_stride, ids, has_id, columns)
                if scales is not None:
                    scale = tl.load(scales + starts + step, mask=has_id, other=0)
                    found *= _round_to(scale, dtype)[:, None]
                total += found
                step += 1
            if mode == _MEAN:
                total = tl.div_rn(total, tl.maximum(sizes, 1).to(tl.float32)[:, None])
            target = output + bags[:, None] * output_width + first_column + columns[None, :]
            tl.store(
                target, _round_to(total, dtype), mask=present[:, None] & (columns < width)[None, :]
            )
            column += _COLUMNS_TILE
        bag += _BAGS_TILE


@triton.jit
def _copy(job, tables, values, num_ids, sizes, output):
    """Copy the rows of this program's ids. ``sizes`` holds each key's number of ids, checked."""
    key, table, _, dtype, rows, width, row_stride, _ = _load_job(job, tables)
    zero = tl.zeros([], tl.int64)
    first, _ = sum_lengths(sizes, zero, key, num_ids)
    size = tl.load(sizes + key)
    start = (zero + tl.program_id(1)) * _BAGS_TILE
    while start < size:
        index = start + tl.arange(0, _BAGS_TILE)
        present = index < size
        ids = tl.load(values + first + index, mask=present, other=0).to(tl.int64)
        column = zero
        while column < width:
            columns = column + tl.arange(0, _COLUMNS_TILE)
            found = _load_rows(table, dtype, rows, width, row_stride, ids, present, columns)
            target = output + index[:, None] * width + columns[None, :]
            tl.store(target, found, mask=present[:, None] & (columns < width)[None, :])
            column += _COLUMNS_TILE
        start += tl.num_programs(1) * _BAGS_TILE


@triton.jit
def _load_rows(table, dtype, rows, width, row_stride, ids, present, columns):
    """Load some columns of the rows of ``ids`` as float32, with zeros where not ``present``."""
    in_range = (ids >= 0) & (ids < rows)
    tl.device_assert(in_range | ~present, "an id is out of range")
    mask = (present & in_range)[:, None] & (columns < width)[None, :]
    if dtype == _FLOAT16:
        halves = table.to(tl.pointer_type(tl.float16)) + ids[:, None] * (row_stride // 2)
        found = tl.load(halves + columns[None, :], mask=mask, other=0).to(tl.float32)
    elif dtype == _BFLOAT16:
        shorts = table.to(tl.pointer_type(tl.int16)) + ids[:, None] * (row_stride // 2)
        bits = tl.load(shorts + columns[None, :], mask=mask, other=0).to(tl.int32) << 16
        found = bits.to(tl.float32, bitcast=True)
    else:
        floats = table.to(tl.pointer_type(tl.float32)) + ids[:, None] * (row_stride // 4)
        found = tl.load(floats + columns[None, :], mask=mask, other=0)
    return found


@triton.jit
def _round_to(values, dtype):
    """Round float32 values to the precision of ``dtype``."""
    if dtype == _FLOAT16:
        values = values.to(tl.float16).to(tl.float32)
    elif dtype == _BFLOAT16:
        values = values.to(tl.bfloat16).to(tl.float32)
    return values
