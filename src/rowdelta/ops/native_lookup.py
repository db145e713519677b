"""Runs a collection's lookups in the Numba or the Triton kernel, if it can take the tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rowdelta import kernels
from rowdelta._compat import torch_guards
from rowdelta.kernels import backend, lookup_plan, transfer
from rowdelta.kernels.backend import Backend
from rowdelta.kernels.lookup_plan import (
    DONE,
    MALFORMED,
    SUM,
    LookupLauncher,
    LookupPlan,
    Operands,
    PackedTable,
)
from rowdelta.ops import bags, capture
from rowdelta.ops.library import is_muted

_MAX_PLANS = 8  # inference mode, autocast and the dtypes of a batch each need another plan


class _CachedPlan(NamedTuple):
    """A plan with its launcher. ``fits`` tests whether the plan is valid for a call's tensors."""

    num_tensors: int
    fits: Callable[..., bool]
    plan: LookupPlan
    backend: Backend
    launch: LookupLauncher
    new_output: Callable[[int, int], Tensor]


class NativeLookup:
    """One collection's lookups, with a plan for each kind of tensors that they have been given.

    ``pooled`` and ``sequences`` return whether the capture is done, and the result or None. The
    caller does the rest in aten, which also raises for bad input. ``buffers`` holds the marks and
    the counts, or is empty. No tensor is kept between calls, and each call takes their addresses.
    """

    def __init__(
        self,
        routes: Sequence[int],
        lookups: Sequence[int],
        num_keys: int,
        num_tables: int,
        modes: tuple[int, ...] = lookup_plan.POOLED,
        packed: Sequence[PackedTable | None] = (),
    ) -> None:
        lookup_plan.check(tuple(lookups), num_keys, len(packed) or num_tables, modes)
        self._packed = tuple(packed)
        self._routes = list(routes)
        self._lookups = list(lookups)
        self._num_keys = num_keys
        self._num_tables = num_tables
        self._plans: tuple[_CachedPlan, ...] = ()

    def pooled(
        self,
        buffers: Sequence[Tensor],
        weights: Sequence[Tensor],
        values: Tensor,
        lengths: Tensor,
        scales: Tensor | None,
    ) -> tuple[bool, Tensor | None]:
        batch_size, extra_bags = divmod(lengths.numel(), self._num_keys)
        if extra_bags or not batch_size:
            return False, None
        tensors = [*weights, *buffers, values.contiguous(), lengths.contiguous()]
        if scales is not None:
            if scales.shape != values.shape:
                return False, None
            tensors.append(scales.float().contiguous())
        cached = self._plan_for(tensors, len(buffers))
        if cached is None:
            return False, None
        output = cached.new_output(batch_size, cached.plan.width)
        status = cached.launch(tensors, (output,), _should_capture(buffers))
        return status != MALFORMED, output if status == DONE else None

    def sequences(
        self, buffers: Sequence[Tensor], weights: Sequence[Tensor], values: Tensor, sizes: list[int]
    ) -> tuple[bool, list[Tensor] | None]:
        if min(sizes) < 0 or sum(sizes) != values.numel():
            return False, None
        tensors = [*weights, *buffers, values.contiguous(), transfer.integers(sizes, values.device)]
        cached = self._plan_for(tensors, len(buffers))
        if cached is None:
            return False, None
        outputs = [cached.new_output(sizes[key], cached.plan.width) for key in self._lookups[::3]]
        status = cached.launch(tensors, outputs, _should_capture(buffers))
        return True, outputs if status == DONE else None

    def capture_sequences(
        self, marks: Tensor, counts: Tensor, values: Tensor, sizes: list[int]
    ) -> None:
        """Do the capture that ``sequences`` has left undone."""
        lengths = transfer.integers(sizes, values.device)
        capture.op(marks, counts, values, lengths, self._routes, len(sizes), "")

    def compile_for(self, id_dtype: torch.dtype, is_weighted: bool) -> None:
        """Compile the CPU kernels that a request needs for the packed tables."""
        for table in filter(None, self._packed):
            _compile_for_packed(table._replace(tensor=0, offset=0, rows=1), id_dtype, is_weighted)

    def _plan_for(self, tensors: list[Tensor], num_buffers: int) -> _CachedPlan | None:
        for cached in self._plans:
            fits = cached.num_tensors == len(tensors) and cached.fits(*tensors)
            if fits and cached.backend is backend.of(cached.plan.device):
                return cached

        kind = backend.of(tensors[0].device)
        if kind is Backend.ATEN:
            return None
        operands = Operands.of(tensors, self._num_tables, num_buffers)
        routes, lookups = tuple(self._routes), self._lookups
        plan = lookup_plan.make_plan(operands, routes, lookups, self._num_keys, self._packed)
        if plan is None:
            return None
        if kind is Backend.TRITON:
            launch: LookupLauncher = kernels.triton.lookup.TritonLauncher(plan)
        else:
            launch = kernels.cpu.lookup.NumbaLauncher(plan)
        fits_again = torch_guards.same_layout_as(tensors, self._num_tables + num_buffers)
        new_output = torch.empty(0, dtype=torch.float32, device=plan.device).new_empty
        cached = _CachedPlan(len(tensors), fits_again, plan, kind, launch, new_output)
        self._plans = (cached, *self._plans[: _MAX_PLANS - 1])
        return cached


@functools.cache
def compile_for(width: int, dtype: torch.dtype, id_dtype: torch.dtype, is_weighted: bool) -> None:
    """Compile the CPU kernels that a request for such a table needs, by looking up one row."""
    _look_up_a_row(torch.zeros(1, width, dtype=dtype, device=transfer.HOST), id_dtype, is_weighted)


@functools.cache
def _compile_for_packed(table: PackedTable, id_dtype: torch.dtype, is_weighted: bool) -> None:
    """Do as ``compile_for``, for a packed table of one row that is alone in its vector."""
    vector = torch.zeros(table.stride, dtype=torch.uint8, device=transfer.HOST)
    _look_up_a_row(vector, id_dtype, is_weighted, [table])


def _look_up_a_row(
    weight: Tensor, id_dtype: torch.dtype, is_weighted: bool, packed: Sequence[PackedTable] = ()
) -> None:
    values, lengths = weight.new_zeros(1, dtype=id_dtype), weight.new_ones(1, dtype=torch.int64)
    bags.add_up_to(lengths, 1)
    scales = lengths if is_weighted else None
    NativeLookup((), (0, 0, SUM), 1, 1, packed=packed).pooled((), [weight], values, lengths, scales)


def _should_capture(buffers: Sequence[Tensor]) -> bool:
    return bool(buffers) and not is_muted(buffers[0])
