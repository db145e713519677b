"""Launches the Triton kernels for a collection's lookups, and chooses their tiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton
from torch import Tensor

from rowdelta.kernels import lookup_plan, transfer
from rowdelta.kernels.addresses import CheckedAddresses
from rowdelta.kernels.lookup_plan import DONE, LookupPlan, Operands
from rowdelta.kernels.triton import marks as mark_kernels
from rowdelta.kernels.triton import offsets as bag_offsets
from rowdelta.kernels.triton import pooling
from rowdelta.kernels.triton.launch import launch_cached

_WARPS = 1  # so that a program's sums and maxima need no barrier
_LONG_BAG = 2  # ids, on average
# For short bags and for long ones: the values of the result that a lane holds, and the ids of each
# bag that it loads at once. More would take over 128 registers.
_SHORT_TILE, _LONG_TILE = (16, 1), (8, 4)
_MIN_COLUMNS, _MAX_COLUMNS = 16, 128
_UNALIGNED_COLUMNS = 32
_LOAD_BITS = 128  # what a lane loads at once
_CODE_LOAD_BITS = 32  # codes come after a row's scale and bias, and so are only aligned to 4 bytes


class _Variant(NamedTuple):
    """The compile-time arguments of a kernel that suit a table. See ``pooled_kernel``."""

    dtype: int
    vector: int
    columns: int

    def tile(self, has_long_bags: bool) -> tuple[int, int]:
        """Return the bags of a program, and how many ids of each it loads at once."""
        values_per_lane, steps = _LONG_TILE if has_long_bags else _SHORT_TILE
        return 32 * _WARPS * values_per_lane // self.columns, steps


class _Group(NamedTuple):
    """The lookups that one launch runs, with their ``pooling.JOB`` and address on the device."""

    variant: _Variant
    numbers: list[int]
    jobs: Tensor
    tables: Tensor


class TritonLauncher:
    """The GPU's ``LookupLauncher``, which cannot report a fault without a sync.

    It takes bad lengths as a capture does. An id out of range fails an assertion, except in a
    table without ``checks_ids``, where it has the effect that it has in FBGEMM.
    """

    def __init__(self, plan: LookupPlan) -> None:
        self._plan = plan
        self._is_pooled = plan.jobs["mode"][0] != lookup_plan.UNPOOLED
        self._jobs, self._jobs_capture = _with_routes(plan.jobs, plan.routes)
        self._addresses = CheckedAddresses()
        self._latest: tuple[list[int], list[_Group]] = ([], [])

    def __call__(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor], captures: bool) -> int:
        plan = self._plan
        operands = Operands.of(tensors, plan.num_tables, plan.num_buffers)
        groups = self._groups_for(operands.weights)
        marks = counts = None
        if captures and self._jobs_capture:
            marks, counts = operands.buffers
        elif captures:
            self._capture_apart(operands)
        if self._is_pooled:
            self._pool(groups, marks, counts, operands, outputs[0])
        else:
            self._copy(groups, marks, counts, operands, outputs)
        return DONE

    def _capture_apart(self, operands: Operands) -> None:
        _, (marks, counts), values, lengths, _ = operands
        routes, num_keys = self._plan.routes, self._plan.num_keys
        mark_kernels.capture(marks, counts, values, lengths, routes, num_keys, False)

    def _groups_for(self, weights: Sequence[Tensor]) -> list[_Group]:
        addresses = self._addresses.of(weights)
        known, groups = self._latest
        if addresses != known:
            groups = _make_groups(self._plan, self._jobs, addresses)
            self._latest = (addresses, groups)
        return groups

    def _pool(
        self,
        groups: list[_Group],
        marks: Tensor | None,
        counts: Tensor | None,
        operands: Operands,
        output: Tensor,
    ) -> None:
        plan, (_, _, values, lengths, scales) = self._plan, operands
        num_ids, num_bags = values.shape[0], lengths.shape[0]
        batch_size = num_bags // plan.num_keys
        offsets = bag_offsets.compute_if_large(lengths, num_ids)
        for group in groups:
            bags, steps = group.variant.tile(has_long_bags=num_ids > _LONG_BAG * num_bags)
            num_jobs, tiles = len(group.numbers), -(-batch_size // bags)
            checks_lengths = counts is not None and group is groups[0]
            arguments = (
                *(group.jobs, group.tables, num_jobs, tiles),
                *(marks, counts, plan.summary, len(plan.routes)),
                *(values, num_ids, lengths, offsets, num_bags, batch_size, scales),
                *(output, plan.width, *group.variant, bags, steps),
            )
            programs = num_jobs * tiles + checks_lengths
            launch_cached(pooling.pooled_kernel, programs, plan.device, arguments, _WARPS)

    def _copy(
        self,
        groups: list[_Group],
        marks: Tensor | None,
        counts: Tensor | None,
        operands: Operands,
        outputs: Sequence[Tensor],
    ) -> None:
        plan, (_, _, values, sizes, _) = self._plan, operands
        for group in groups:
            its_outputs = [outputs[number] for number in group.numbers]
            most_ids = max(rows.shape[0] for rows in its_outputs)
            ids, _ = group.variant.tile(has_long_bags=False)
            tiles = -(-most_ids // ids)
            if not tiles:
                continue
            addresses = transfer.integers([rows.data_ptr() for rows in its_outputs], plan.device)
            arguments = (
                *(group.jobs, group.tables, tiles, marks, counts, plan.summary),
                *(values, values.shape[0], sizes, addresses, *group.variant, ids),
            )
            programs = len(its_outputs) * tiles
            launch_cached(pooling.unpooled_kernel, programs, plan.device, arguments, _WARPS)


def _with_routes(lookups: np.ndarray, routes: np.ndarray) -> tuple[np.ndarray, bool]:
    """Make a ``pooling.JOB`` of each lookup, with a route that has the same key and rows.

    Returns:
        The jobs, and whether they capture all routes. If not, a capture needs its own launch.
    """
    unused: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for number, (key, base, rows) in enumerate(routes.tolist()):
        if key >= 0:
            unused.setdefault((key, rows), []).append((number, base))
    jobs = []
    for lookup in lookups[pooling.LOOKUP_FIELDS].tolist():
        key, _, rows, *_ = lookup
        matches = unused.get((key, rows))
        jobs.append((*lookup, *(matches.pop() if matches else (-1, 0))))
    return np.array(jobs, pooling.JOB), not any(unused.values())


def _make_groups(plan: LookupPlan, jobs: np.ndarray, addresses: list[int]) -> list[_Group]:
    tables = np.array(addresses, np.int64)[plan.jobs["table"]] + plan.jobs["offset"]
    by_variant: dict[_Variant, list[int]] = {}
    fields = plan.jobs[["dtype", "width", "stride", "column"]].tolist()
    for number, (dtype, width, stride, column) in enumerate(fields):
        row_alignment = math.gcd(int(tables[number]), stride)
        variant = _variant_for(dtype, width, row_alignment, math.gcd(column, plan.width))
        by_variant.setdefault(variant, []).append(number)

    def on_device(array: np.ndarray) -> Tensor:
        return transfer.constant(plan.device, array.tobytes())

    return [
        _Group(variant, numbers, on_device(jobs[numbers]), on_device(tables[numbers]))
        for variant, numbers in by_variant.items()
    ]


def _variant_for(dtype: int, width: int, row_alignment: int, output_alignment: int) -> _Variant:
    """Choose tiles for rows that are aligned to so many bytes, and outputs to so many columns."""
    bits = lookup_plan.VALUE_BITS[dtype]
    has_codes = dtype in (lookup_plan.INT8, lookup_plan.INT4)
    load_bits = _CODE_LOAD_BITS if has_codes else _LOAD_BITS
    vector = math.gcd(load_bits // bits, width, 8 * row_alignment // bits)
    columns = min(max(triton.next_power_of_2(width), _MIN_COLUMNS), _MAX_COLUMNS)
    if vector < 4 or output_alignment % 4:
        vector, columns = 1, _UNALIGNED_COLUMNS
    return _Variant(dtype, vector, columns)
