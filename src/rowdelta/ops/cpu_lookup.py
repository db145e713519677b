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

from rowdelta.ops.cpu import mark_ids
from rowdelta.ops.cpu_pooling import CALL, SHARE, loop_for
from rowdelta.ops.intrinsics import atomic_add, call_function, load_integer, pointer_to
from rowdelta.ops.jit import callback, subroutine
from rowdelta.ops.lookup_plan import DONE, JOB, MALFORMED, UNPOOLED, Plan
from rowdelta.private import torch_threads

_CALL_WORDS, _JOB_SIZE = len(CALL), JOB.itemsize
_NEXT_TASK, _STATUS = 0, 1  # among those words

_MIN_SHARED_WORK = 4096  # ids and bags; fewer are done before another thread has woken
_TASKS_PER_THREAD = 4

_address = Tensor.data_ptr


class Launcher:
    """Calls the kernel for one plan, and one kind of batch. Making it compiles what that takes."""

    def __init__(self, plan: Plan, id_size: int, is_weighted: bool) -> None:
        tables = plan.jobs[["width", "kind"]].tolist()
        loops = [loop_for(width, kind, id_size, is_weighted).address for width, kind in tables]
        self._plan, self._loops = plan, np.array(loops, np.int64)  # the kernel reads their memory
        self._work = _compiled()
        self._id_size = id_size
        num_outputs = int(plan.jobs["output"].max()) + 1
        self._start_of_call = (
            *(0, DONE, plan.jobs.ctypes.data, len(plan.jobs), plan.routes.ctypes.data),
            *(len(plan.routes), plan.num_keys, plan.num_tables, num_outputs, plan.summary),
            *(plan.width, self._loops.ctypes.data),
        )
        words = _CALL_WORDS + plan.num_tables + num_outputs
        self._new_call = ctypes.c_int64 * words
        self._fill = struct.Struct(f"{words}q").pack_into

    def __call__(
        self,
        buffers: Sequence[Tensor],
        weights: Sequence[Tensor],
        values: Tensor,
        lengths: Tensor,
        scales: Tensor | None,
        outputs: Sequence[Tensor],
    ) -> int:
        """See ``lookup_plan.Launcher``."""
        num_ids, num_bags = values.numel(), lengths.numel()
        threads = torch.get_num_threads() if num_ids + num_bags >= _MIN_SHARED_WORK else 1
        parts = 1 if threads == 1 else -(-threads * _TASKS_PER_THREAD // len(self._loops))
        marks, counts = map(_address, buffers) if buffers else (0, 0)
        call = self._new_call()
        self._fill(
            call,
            0,
            *self._start_of_call,
            *(parts, marks, counts, _address(values), self._id_size, num_ids, _address(lengths)),
            *(lengths.element_size(), num_bags, 0 if scales is None else _address(scales)),
            *map(_address, weights),
            *map(_address, outputs),
        )
        if threads == 1:
            self._work(call)
        else:
            torch_threads.run_on_each(threads, self._work, call)
        return call[_STATUS]


@functools.cache
def _compiled() -> Callable[[object], None]:
    return callback(_work).ctypes


def _work(shared: Any) -> None:
    """Check the lengths, and then take tasks until none is left.

    A task is all marks of a route, so that threads do not write to the same cache lines, or else
    one of the ``parts`` of a job.
    """
    call = carray(shared, 1, CALL)[0]
    words = carray(shared, _CALL_WORDS + call.num_tables + call.num_outputs, np.int64)
    bags_per_key = call.num_bags // call.num_keys

    bounds = np.empty(call.num_keys + 1, np.int64)
    bounds[0] = 0
    for key in range(call.num_keys):
        total = _sum_lengths(call, key * bags_per_key, (key + 1) * bags_per_key)
        if total < 0:
            call.status = MALFORMED
            return
        bounds[key + 1] = bounds[key] + total
    if bounds[call.num_keys] != call.num_ids:
        call.status = MALFORMED
        return

    routes = carray(pointer_to(call.routes), (call.num_routes, 3), np.int64)
    counts = carray(pointer_to(call.counts), 2 * call.num_routes, np.int64)
    num_routes = call.num_routes if call.marks else 0
    task = atomic_add(words, _NEXT_TASK, 1)
    while task < num_routes:
        key, base, rows = routes[task, 0], routes[task, 1], routes[task, 2]
        if key >= 0:
            ids, num_ids = call.values + call.id_size * bounds[key], bounds[key + 1] - bounds[key]
            strays = mark_ids(call.marks, call.summary, base, rows, ids, call.id_size, num_ids)
            atomic_add(counts, 2 * task, num_ids)
            if strays:
                atomic_add(counts, 2 * task + 1, strays)
        task = atomic_add(words, _NEXT_TASK, 1)

    shares = np.empty(1, SHARE)
    share = shares[0]
    share.call = words.ctypes.data
    while task < num_routes + call.num_jobs * call.parts:
        number, part = (task - num_routes) // call.parts, (task - num_routes) % call.parts
        share.job = call.jobs + number * _JOB_SIZE
        job = carray(pointer_to(share.job), 1, JOB)[0]
        start, end = bounds[job.key], bounds[job.key + 1]
        bags = end - start if job.mode == UNPOOLED else bags_per_key  # there, each id is a bag
        skipped, before = bags * part // call.parts, job.key * bags
        share.first_bag, share.end_bag = before + skipped, before + bags * (part + 1) // call.parts
        if job.mode == UNPOOLED:
            start += skipped
        else:
            start += max(_sum_lengths(call, before, share.first_bag), 0)
        share.first_id, share.end_id = start, end
        share.table = words[_CALL_WORDS + job.table]
        share.output = words[_CALL_WORDS + call.num_tables + job.output]
        share.output += 4 * (skipped * call.width + job.column)
        call_function(load_integer(call.loops, number, 8), shares.ctypes.data)
        task = atomic_add(words, _NEXT_TASK, 1)


@subroutine
def _sum_lengths(call: Any, first: int, end: int) -> int:
    """Of these bags; -1 if one is negative or too long."""
    lengths, size, most = call.lengths, call.length_size, np.uint64(call.num_ids)
    total, stray = 0, False
    for bag in range(first, end):
        length = load_integer(lengths, bag, size)
        stray |= bool(np.uint64(length) > most)
        total += length
    return -1 if stray else total
