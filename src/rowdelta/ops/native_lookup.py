"""Hands a collection's lookups to the CPU's or Triton's kernel, where one of them can take them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rowdelta.ops import backend, kernels, lookup_plan, transfer
from rowdelta.ops.backend import Backend
from rowdelta.ops.library import is_muted
from rowdelta.ops.lookup_plan import DONE, MALFORMED, MEAN, Launcher, Plan
from rowdelta.private import torch_guards

_INDEX_TYPES = (torch.int64, torch.int32)
_MAX_LAYOUTS = 4  # a program has one for each of inference mode and autocast, on and off


@dataclass
class _Layout:
    """A plan, and a test for the tensors that it holds for."""

    fits: Callable[..., bool]
    plan: Plan
    blank: Tensor  # of the outputs' dtype and device
    launchers: dict[tuple[Backend, torch.dtype, bool], Launcher] = field(default_factory=dict)


class NativeLookup:
    """Each method returns whether the capture is done, and the result or else None.

    What is not done is left to aten, which then also raises for all that is wrong. ``buffers`` are
    the marks and the counts, or nothing. It keeps no tensor that it is given, and no address.
    """

    def __init__(self, routes: tuple[int, ...], lookups: tuple[int, ...], num_keys: int) -> None:
        self._routes = routes
        self._lookups = lookups
        self._num_keys = num_keys
        self._has_mean = MEAN in lookups[2::3]
        self._layouts: tuple[_Layout, ...] = ()

    def pooled(
        self,
        buffers: Sequence[Tensor],
        weights: Sequence[Tensor],
        values: Tensor,
        lengths: Tensor,
        scales: Tensor | None,
    ) -> tuple[bool, Tensor | None]:
        layout = self._layout(buffers, weights)
        if layout is None or not _is_index(values, layout) or not _is_index(lengths, layout):
            return False, None
        batch_size, odd_bags = divmod(lengths.numel(), self._num_keys)
        if odd_bags or not batch_size:
            return False, None
        if scales is not None:
            is_plain = lookup_plan.is_in_memory(scales, layout.plan.device)
            if self._has_mean or not is_plain or scales.shape != values.shape:
                return False, None
            scales = scales.float().contiguous()
        output = layout.blank.new_empty(batch_size, layout.plan.width)
        status = _launch(layout, buffers, weights, values, lengths.contiguous(), scales, (output,))
        return status != MALFORMED, output if status == DONE else None

    def sequences(
        self, buffers: Sequence[Tensor], weights: Sequence[Tensor], values: Tensor, sizes: list[int]
    ) -> tuple[bool, list[Tensor] | None]:
        layout = self._layout(buffers, weights)
        if layout is None or not _is_index(values, layout):
            return False, None
        if min(sizes) < 0 or sum(sizes) != values.numel():
            return False, None
        new_empty, width = layout.blank.new_empty, layout.plan.width
        outputs = [new_empty(sizes[key], width) for key in self._lookups[::3]]
        lengths = transfer.integers(sizes, layout.plan.device)
        status = _launch(layout, buffers, weights, values, lengths, None, outputs)
        return True, outputs if status == DONE else None

    def _layout(self, buffers: Sequence[Tensor], weights: Sequence[Tensor]) -> _Layout | None:
        tensors = (*buffers, *weights)
        for layout in self._layouts:
            if layout.plan.num_tables == len(weights) and layout.fits(*tensors):
                return None if backend.of(layout.plan.device) is Backend.ATEN else layout
        if not weights or backend.of(weights[0].device) is Backend.ATEN:
            return None
        plan = lookup_plan.plan(buffers, weights, self._routes, self._lookups, self._num_keys)
        if plan is None:
            return None
        blank = torch.empty(0, dtype=torch.float32, device=plan.device)
        layout = _Layout(torch_guards.same_layout_as(tensors), plan, blank)
        self._layouts = (layout, *self._layouts[: _MAX_LAYOUTS - 1])
        return layout


def _is_index(tensor: Tensor, layout: _Layout) -> bool:
    is_vector = tensor.dtype in _INDEX_TYPES and tensor.dim() == 1
    return is_vector and lookup_plan.is_in_memory(tensor, layout.plan.device)


def _launch(
    layout: _Layout,
    buffers: Sequence[Tensor],
    weights: Sequence[Tensor],
    values: Tensor,
    lengths: Tensor,
    scales: Tensor | None,
    outputs: Sequence[Tensor],
) -> int:
    kind, is_weighted = backend.of(layout.plan.device), scales is not None
    launcher = layout.launchers.get((kind, values.dtype, is_weighted))
    if launcher is None:
        if kind is Backend.TRITON:
            launcher = kernels.cuda_lookup.Launcher(layout.plan)
        else:
            launcher = kernels.cpu_lookup.Launcher(layout.plan, values.element_size(), is_weighted)
        layout.launchers[kind, values.dtype, is_weighted] = launcher
    if buffers and is_muted(buffers[0]):
        buffers = ()
    return launcher(buffers, weights, values.contiguous(), lengths, scales, outputs)
