"""``torch.ops.rowdelta.capture``: set a byte for every id of a batch. ir/ops.md is the contract."""

import functools
import importlib.util
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rowdelta.errors import ArgumentError
from rowdelta.ops import aten, bags, geometry, kernels
from rowdelta.ops.library import LIBRARY, is_muted

LIBRARY.define(
    "capture(Tensor(a!) marks, Tensor(b!) counts, Tensor values, Tensor? lengths, "
    "int[] routes, int num_keys, str description) -> ()",
    tags=(torch.Tag.pt2_compliant_tag,),
)
op = torch.ops.rowdelta.capture.default

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, np.ndarray, int], None]


def reference(
    marks: Tensor,
    counts: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    routes: np.ndarray,
    num_keys: int,
) -> None:
    aten.capture(marks, counts, values, lengths, routes.tolist(), num_keys)


@functools.cache
def kernel_for(device: torch.device) -> Kernel:
    if device.type == "cpu":
        return kernels.cpu.capture
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        return kernels.cuda.capture
    return reference


def run(
    marks: Tensor,
    counts: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    routes: Sequence[int],
    num_keys: int,
) -> None:
    """What the op does, outside the dispatcher and deaf to ``mute``."""
    device = marks.device
    if marks.dtype != torch.uint8 or not marks.is_contiguous() or marks.dim() != 1:
        raise ArgumentError("marks must be a contiguous uint8 vector")
    if counts.dtype != torch.int64 or not counts.is_contiguous() or counts.device != device:
        raise ArgumentError("counts must be contiguous int64, on the device of the marks")
    table = geometry.route_table(tuple(routes), num_keys, marks.numel(), counts.numel())
    if not len(table):
        return
    if lengths is not None and not marks.is_cpu:
        lengths = _as_ids("lengths", lengths, device)
        bags.count_malformed(counts, bags.is_malformed(lengths, values.numel()))
    if not values.numel():
        return
    if lengths is None:
        bags_divide = num_keys == 1
    else:
        lengths = _as_ids("lengths", lengths, device)
        bags_divide = num_keys >= 1 and lengths.numel() % num_keys == 0
    if not bags_divide:
        raise ArgumentError(f"lengths must hold the same number of bags for {num_keys} keys")
    kernel_for(device)(marks, counts, _as_ids("values", values, device), lengths, table, num_keys)


def _as_ids(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device != device:
        raise ArgumentError(f"{name} are on {tensor.device}, but the tables are on {device}")
    if tensor.dtype != torch.int64 and tensor.dtype != torch.int32:
        if tensor.is_floating_point():
            raise ArgumentError(f"{name} must be integers, not {tensor.dtype}")
        tensor = tensor.long()
    return tensor.contiguous() if tensor.dim() == 1 else tensor.contiguous().view(-1)


def _capture(
    marks: Tensor,
    counts: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    routes: list[int],
    num_keys: int,
    description: str,
) -> None:
    if not is_muted(marks):
        run(marks, counts, values, lengths, routes, num_keys)


def lower(
    marks: Tensor,
    counts: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    routes: list[int],
    num_keys: int,
    description: str,
) -> None:
    """The op in traceable aten, for runtimes without Python."""
    triples = [routes[i : i + 3] for i in range(0, len(routes), 3)]
    aten.capture(marks, counts, values.reshape(-1), lengths, triples, num_keys)
    if lengths is not None and routes:
        bags.count_malformed(counts, bags.is_malformed(lengths, values.numel()))


LIBRARY.impl("capture", _capture, "CompositeExplicitAutograd")
torch.library.register_fake(op, lambda *args, **kwargs: None, lib=LIBRARY)
