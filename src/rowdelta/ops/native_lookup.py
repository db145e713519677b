"""Hands a collection's lookups to the CPU's or Triton's kernel, where one of them can take them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rowdelta import kernels
from rowdelta._compat import torch_guards
from rowdelta.kernels import backend, lookup_plan, transfer
from rowdelta.kernels.backend import Backend
from rowdelta.kernels.lookup_plan import DONE, MALFORMED, SUM, Launcher, Operands, Plan
from rowdelta.ops import bags
from rowdelta.ops.library import is_muted

_MAX_LAYOUTS = 8  # inference mode, autocast and the dtypes of a batch each make another


class _Layout(NamedTuple):
    """A plan, what runs it, and a test for the tensors that it holds for."""

    num_tensors: int
    fits: Callable[..., bool]
    plan: Plan
    backend: Backend
    launch: Launcher
    new_output: Callable[[int, int], Tensor]


class NativeLookup:
    """Each method returns whether the capture is done, and the result or else None.

    What is not done is left to aten, which then also raises for all that is wrong. ``buffers`` are
    the marks and the counts, or nothing. It keeps no tensor that it is given, and no address.
    """

    def __init__(
        self,
        routes: Sequence[int],
        lookups: Sequence[int],
        num_keys: int,
        num_tables: int,
        modes: tuple[int, ...] = lookup_plan.POOLED,
    ) -> None:
        lookup_plan.check(tuple(lookups), num_keys, num_tables, modes)
        self._routes = list(routes)
        self._lookups = list(lookups)
        self._num_keys = num_keys
        self._num_tables = num_tables
        self._layouts: tuple[_Layout, ...] = ()

    def pooled(
        self,
        buffers: Sequence[Tensor],
        weights: Sequence[Tensor],
        values: Tensor,
        lengths: Tensor,
        scales: Tensor | None,
    ) -> tuple[bool, Tensor | None]:
        batch_size, odd_bags = divmod(lengths.numel(), self._num_keys)
        if odd_bags or not batch_size:
            return False, None
        tensors = [*weights, *buffers, values.contiguous(), lengths.contiguous()]
        if scales is not None:
            if scales.shape != values.shape:
                return False, None
            tensors.append(scales.float().contiguous())
        layout = self._layout(tensors, len(buffers))
        if layout is None:
            return False, None
        output = layout.new_output(batch_size, layout.plan.width)
        status = layout.launch(tensors, (output,), _captures(buffers))
        return status != MALFORMED, output if status == DONE else None

    def sequences(
        self, buffers: Sequence[Tensor], weights: Sequence[Tensor], values: Tensor, sizes: list[int]
    ) -> tuple[bool, list[Tensor] | None]:
        if min(sizes) < 0 or sum(sizes) != values.numel():
            return False, None
        tensors = [*weights, *buffers, values.contiguous(), transfer.integers(sizes, values.device)]
        layout = self._layout(tensors, len(buffers))
        if layout is None:
            return False, None
        outputs = [layout.new_output(sizes[key], layout.plan.width) for key in self._lookups[::3]]
        status = layout.launch(tensors, outputs, _captures(buffers))
        return True, outputs if status == DONE else None

    def _layout(self, tensors: list[Tensor], num_buffers: int) -> _Layout | None:
        for layout in self._layouts:
            fits = layout.num_tensors == len(tensors) and layout.fits(*tensors)
            if fits and layout.backend is backend.of(layout.plan.device):
                return layout

        kind = backend.of(tensors[0].device)
        if kind is Backend.ATEN:
            return None
        operands = Operands.of(tensors, self._num_tables, num_buffers)
        plan = lookup_plan.plan(operands, tuple(self._routes), self._lookups, self._num_keys)
        if plan is None:
            return None
        module = kernels.triton.lookup if kind is Backend.TRITON else kernels.cpu.lookup
        fits_again = torch_guards.same_layout_as(tensors, self._num_tables + num_buffers)
        new_output = torch.empty(0, dtype=torch.float32, device=plan.device).new_empty
        layout = _Layout(len(tensors), fits_again, plan, kind, module.Launcher(plan), new_output)
        self._layouts = (layout, *self._layouts[: _MAX_LAYOUTS - 1])
        return layout


@functools.cache
def compile_for(width: int, dtype: torch.dtype, id_dtype: torch.dtype, is_weighted: bool) -> None:
    """Have ready what a request for such a table takes on a CPU, by looking up one row."""
    weight = torch.zeros(1, width, dtype=dtype, device=transfer.HOST)
    values, lengths = weight.new_zeros(1, dtype=id_dtype), weight.new_ones(1, dtype=torch.int64)
    bags.add_up_to(lengths, 1)
    scales = lengths if is_weighted else None
    NativeLookup((), (0, 0, SUM), 1, 1).pooled((), [weight], values, lengths, scales)


def _captures(buffers: Sequence[Tensor]) -> bool:
    return bool(buffers) and not is_muted(buffers[0])
