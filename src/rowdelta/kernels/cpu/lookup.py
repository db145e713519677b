"""The Numba kernel that marks a batch's ids and looks them up, on any number of threads.

It finds every tensor by its address, so it is compiled once for all models.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from rowdelta._compat import torch_threads
from rowdelta.kernels.addresses import CheckedAddresses
from rowdelta.kernels.cpu.bags import sum_lengths
from rowdelta.kernels.cpu.intrinsics import (
    atomic_add,
    call_function,
    load_integer,
    pointer_to,
    prefetch_address,
    prefetch_lines,
)
from rowdelta.kernels.cpu.jit import callback
from rowdelta.kernels.cpu.marks import mark_ids
from rowdelta.kernels.cpu.pooling import CALL, CHUNK, loop_for
from rowdelta.kernels.lookup_plan import LOOKUP_JOB, MALFORMED, UNPOOLED, LookupPlan

_CALL_WORDS, _JOB_SIZE = CALL.itemsize // 8, LOOKUP_JOB.itemsize
_NEXT_TASK, _STATUS = 0, 1  # positions of two fields of ``CALL``
_VARYING_WORDS = 4  # the last fields of ``CALL``, which differ from call to call
_VARYING_START = 8 * (_CALL_WORDS - _VARYING_WORDS)

_MIN_PARALLEL_WORK = 4096  # ids and bags; fewer are done before another thread has woken
_TASKS_PER_THREAD = 4
_MAX_SMALL_BATCH = 512  # ids


class NumbaLauncher:
    """The CPU's ``LookupLauncher``. Creating one compiles the loops that its plan needs."""

    def __init__(self, plan: LookupPlan) -> None:
        tables = plan.jobs[["width", "dtype"]].tolist()
        batch = (plan.id_size, plan.is_weighted)
        loops = [loop_for(width, dtype, *batch).address for width, dtype in tables]
        self._plan, self._loops = plan, np.array(loops, np.int64)  # the kernel reads their memory
        self._work = _compiled()
        self._addresses = CheckedAddresses()

        self._first_of_batch = plan.num_tables + plan.num_buffers
        first_output = self._first_of_batch + (3 if plan.is_weighted else 2)
        num_addresses = first_output + int(plan.jobs["output"].max()) + 1
        call = np.zeros((), CALL)
        call["jobs"], call["num_jobs"] = plan.jobs.ctypes.data, len(plan.jobs)
        call["routes"], call["num_routes"] = plan.routes.ctypes.data, len(plan.routes)
        call["loops"], call["first_buffer"] = self._loops.ctypes.data, plan.num_tables
        call["first_of_batch"], call["first_output"] = self._first_of_batch, first_output
        for name in ("num_keys", "summary", "width", "id_size", "length_size"):
            call[name] = getattr(plan, name)
        self._call_template = call.tobytes() + bytes(8 * num_addresses)
        self._copy = (ctypes.c_int64 * (_CALL_WORDS + num_addresses)).from_buffer_copy
        self._fill = struct.Struct(f"{_VARYING_WORDS + num_addresses}q").pack_into

    def __call__(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor], captures: bool) -> int:
        num_ids = tensors[self._first_of_batch].numel()
        num_bags = tensors[self._first_of_batch + 1].numel()
        threads = torch.get_num_threads() if num_ids + num_bags >= _MIN_PARALLEL_WORK else 1
        parts = 1 if threads == 1 else -(-threads * _TASKS_PER_THREAD // len(self._loops))
        call = self._copy(self._call_template)
        state = self._addresses.of(tensors[: self._first_of_batch])
        batch = map(Tensor.data_ptr, (*tensors[self._first_of_batch :], *outputs))
        self._fill(call, _VARYING_START, captures, parts, num_ids, num_bags, *state, *batch)
        if threads == 1:
            self._work(call)
        else:
            torch_threads.run_on_each(threads, self._work, call)
        return call[_STATUS]


@functools.cache
def _compiled() -> Callable[[object], None]:
    return callback(_work).ctypes


def _work(shared: Any) -> None:
    """Check the lengths, and then take tasks until none is left. Every thread runs this.

    A task is either one route's capture, so that threads do not write to the same cache lines, or
    one of the ``parts`` chunks of a lookup. Marking inside the pooling loop is no faster.
    """
    call = carray(shared, 1, CALL)[0]
    words = carray(shared, _CALL_WORDS + call.first_output + 1, np.int64)
    addresses = words[_CALL_WORDS:]
    marks = addresses[call.first_buffer]
    values, lengths = addresses[call.first_of_batch], addresses[call.first_of_batch + 1]
    size, num_ids = call.length_size, call.num_ids
    bags_per_key = call.num_bags // call.num_keys

    bounds = np.empty(call.num_keys + 1, np.int64)
    bounds[0] = 0
    for key in range(call.num_keys):
        total = sum_lengths(lengths, size, key * bags_per_key, (key + 1) * bags_per_key, num_ids)
        if total < 0:
            call.status = MALFORMED
            return
        bounds[key + 1] = bounds[key] + total
    if bounds[call.num_keys] != num_ids:
        call.status = MALFORMED
        return

    routes = carray(pointer_to(call.routes), (call.num_routes, 3), np.int64)
    counts = carray(pointer_to(addresses[call.first_buffer + 1]), 2 * call.num_routes, np.int64)
    num_routes = call.num_routes if call.captures else 0
    jobs = carray(pointer_to(call.jobs), call.num_jobs, LOOKUP_JOB)
    if num_ids <= _MAX_SMALL_BATCH:
        # Each task has too few ids to overlap its cache misses, so prefetch for all tasks now.
        for route in range(num_routes):
            key, base = routes[route, 0], routes[route, 1]
            if key >= 0:
                for i in range(bounds[key], bounds[key + 1]):
                    prefetch_address(marks + base + load_integer(values, i, call.id_size))
        for number in range(call.num_jobs):
            job = jobs[number]
            table = addresses[job.table] + job.offset
            for i in range(bounds[job.key], bounds[job.key + 1]):
                prefetch_lines(table + load_integer(values, i, call.id_size) * job.stride, 1)

    task = atomic_add(words, _NEXT_TASK, 1)
    while task < num_routes:
        key, base, rows = routes[task, 0], routes[task, 1], routes[task, 2]
        if key >= 0:
            ids, count = values + call.id_size * bounds[key], bounds[key + 1] - bounds[key]
            out_of_range = mark_ids(marks, call.summary, base, rows, ids, call.id_size, count)
            atomic_add(counts, 2 * task, count)
            if out_of_range:
                atomic_add(counts, 2 * task + 1, out_of_range)
        task = atomic_add(words, _NEXT_TASK, 1)

    chunks = np.empty(1, CHUNK)
    chunk = chunks[0]
    chunk.call, chunk.values, chunk.lengths = words.ctypes.data, values, lengths
    chunk.scales = addresses[call.first_of_batch + 2]  # only a weighted loop looks at it
    while task < num_routes + call.num_jobs * call.parts:
        number, part = (task - num_routes) // call.parts, (task - num_routes) % call.parts
        chunk.job = call.jobs + number * _JOB_SIZE
        job = jobs[number]
        start, end = bounds[job.key], bounds[job.key + 1]
        bags = end - start if job.mode == UNPOOLED else bags_per_key  # unpooled: an id is a bag
        skipped, before = bags * part // call.parts, job.key * bags
        chunk.first_bag, chunk.end_bag = before + skipped, before + bags * (part + 1) // call.parts
        if job.mode == UNPOOLED:
            start += skipped
            end = start + chunk.end_bag - chunk.first_bag
        elif call.parts > 1:
            start += max(sum_lengths(lengths, size, before, chunk.first_bag, num_ids), 0)
            count = sum_lengths(lengths, size, chunk.first_bag, chunk.end_bag, num_ids)
            end = min(start + count, end)
        chunk.first_id, chunk.end_id = start, end
        chunk.table = addresses[job.table] + job.offset
        chunk.output = addresses[call.first_output + job.output]
        chunk.output += 4 * (skipped * call.width + job.column)
        call_function(load_integer(call.loops, number, 8), chunks.ctypes.data)
        task = atomic_add(words, _NEXT_TASK, 1)
