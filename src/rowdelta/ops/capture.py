"""``torch.ops.rowdelta.capture``: set a byte for every id of a batch. ir/ops.md is the contract."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rowdelta import kernels
from rowdelta._compat.torch_guards import outside_dynamo
from rowdelta.errors import ArgumentError
from rowdelta.kernels import backend, geometry, transfer
from rowdelta.kernels.backend import Backend
from rowdelta.ops import aten, bags
from rowdelta.ops.library import LIBRARY, is_muted

LIBRARY.define(
    "capture(Tensor(a!) marks, Tensor(b!) counts, Tensor values, Tensor? lengths, "
    "int[] routes, int num_keys, str description) -> ()",
    tags=(torch.Tag.pt2_compliant_tag,),
)
op = torch.ops.rowdelta.capture.default


def run(
    marks: Tensor,
    counts: Tensor | None,
    values: Tensor,
    lengths: Tensor | None,
    routes: Sequence[int],
    num_keys: int,
    out_of_range_marks_row_0: bool = False,
) -> None:
    """What the op does, outside the dispatcher and deaf to ``mute``.

    Args:
        counts: None if nobody wants them.
        strays_mark_row_0: Let an id out of range stand for row 0, which FBGEMM trains in its place.
    """
    device = marks.device
    table = geometry.checked_routes(marks, counts, tuple(routes), num_keys)
    if not len(table):
        return
    if not values.numel():
        if lengths is not None and counts is not None and not marks.is_cpu:
            bags.count_malformed(counts, bags.is_malformed(_as_ids("lengths", lengths, device), 0))
        return
    values = _as_ids("values", values, device)
    if lengths is None:
        bags_divide = num_keys == 1
    else:
        lengths = _as_ids("lengths", lengths, device)
        bags_divide = num_keys >= 1 and lengths.numel() % num_keys == 0
    if not bags_divide:
        raise ArgumentError(f"lengths must hold the same number of bags for {num_keys} keys")

    kind = backend.of(device)
    if kind is Backend.TRITON:
        kernels.triton.marks.capture(
            marks, counts, values, lengths, table, num_keys, out_of_range_marks_row_0
        )
    elif kind is Backend.NUMBA:
        kernels.cpu.marks.capture(
            marks, counts, values, lengths, table, num_keys, out_of_range_marks_row_0
        )
    else:
        reference(marks, counts, values, lengths, table, num_keys, out_of_range_marks_row_0)


def reference(
    marks: Tensor,
    counts: Tensor | None,
    values: Tensor,
    lengths: Tensor | None,
    routes: np.ndarray,
    num_keys: int,
    out_of_range_marks_row_0: bool = False,
) -> None:
    layers = _layers_of(routes.tobytes(), num_keys)
    on_device = transfer.constant(marks.device, layers).to(marks.device, non_blocking=True)
    on_device = on_device.view(-1, num_keys + 1, 3)
    aten.capture(marks, counts, values, lengths, on_device, out_of_range_marks_row_0)


@functools.lru_cache(maxsize=1024)
def _layers_of(routes: bytes, num_keys: int) -> bytes:
    triples = np.frombuffer(routes, dtype=np.int64).reshape(-1, 3).tolist()
    return np.array(aten.layers(triples, num_keys), dtype=np.int64).tobytes()


def _as_ids(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device != device:
        raise ArgumentError(f"{name} are on {tensor.device}, but the tables are on {device}")
    if tensor.dtype != torch.int64 and tensor.dtype != torch.int32:
        if tensor.is_floating_point():
            raise ArgumentError(f"{name} must be integers, not {tensor.dtype}")
        tensor = tensor.long()
    if type(tensor) is not Tensor and device.type == "cpu":  # it may have no memory of its own
        tensor = torch.from_numpy(tensor.numpy())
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
    if not routes:
        return
    triples = [routes[i : i + 3] for i in range(0, len(routes), 3)]
    layers = torch.tensor(aten.layers(triples, num_keys), device=marks.device)
    aten.capture(marks, counts, values.reshape(-1), lengths, layers)


LIBRARY.impl("capture", outside_dynamo(_capture), "CompositeExplicitAutograd")
torch.library.register_fake(op, lambda *args, **kwargs: None, lib=LIBRARY)
