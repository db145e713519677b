"""``torch.ops.rowdelta.capture``: set a byte for every id of a batch. ir/ops.md is the contract."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rowdelta import kernels
from rowdelta._compat.torch_guards import outside_dynamo
from rowdelta.errors import ArgumentError
from rowdelta.kernels import backend, geometry, transfer
from rowdelta.kernels.backend import Backend
from rowdelta.ops import bags, library
from rowdelta.ops.library import is_muted

op = library.define(
    "capture(Tensor(a!) marks, Tensor(b!) counts, Tensor values, Tensor? lengths, "
    "int[] routes, int num_keys, str description) -> ()"
)


def run(
    marks: Tensor,
    counts: Tensor | None,
    values: Tensor,
    lengths: Tensor | None,
    routes: Sequence[int],
    num_keys: int,
    out_of_range_marks_row_0: bool = False,
) -> None:
    """Capture a batch as the op does, but without the dispatcher, and even if muted.

    Args:
        counts: None to skip the counting.
        out_of_range_marks_row_0: Mark row 0 for an id out of range, since FBGEMM trains that row.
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
    if kind is Backend.ATEN:
        flat = transfer.constant(device, _layers_as_bytes(table.tobytes(), num_keys))
        layers = flat.view(-1, num_keys + 1, 3)
        _capture_in_aten(marks, counts, values, lengths, layers, out_of_range_marks_row_0)
    else:
        native = kernels.triton.marks if kind is Backend.TRITON else kernels.cpu.marks
        native.capture(marks, counts, values, lengths, table, num_keys, out_of_range_marks_row_0)


def lower(
    marks: Tensor,
    counts: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    routes: list[int],
    num_keys: int,
    description: str,
) -> None:
    """Express the op in traceable aten, for runtimes without Python."""
    if routes:
        layers = torch.tensor(_layers(routes, num_keys), device=marks.device)
        _capture_in_aten(marks, counts, values.reshape(-1), lengths, layers)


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


def _capture_each(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> tuple[None, None]:
    """Act as the rule for ``torch.vmap``: capture the ids of each of the mapped calls."""
    marks, counts, values, lengths, *others = arguments
    if lengths is None and in_dims[0] is None:  # all ids have one key, in whatever shape
        op(*arguments)
        return None, None
    for index in range(info.batch_size):
        pairs = zip((marks, counts, values, lengths), in_dims[:4], strict=True)
        op(*(each if dim is None else each.select(dim, index) for each, dim in pairs), *others)
    return None, None


def _as_ids(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device != device:
        raise ArgumentError(f"{name} are on {tensor.device}, but the tables are on {device}")
    if tensor.dtype != torch.int64 and tensor.dtype != torch.int32:
        if tensor.is_floating_point():
            raise ArgumentError(f"{name} must be integers, not {tensor.dtype}")
        tensor = tensor.long()
    if type(tensor) is not Tensor and device.type == "cpu":  # a subclass may have no storage
        tensor = torch.from_numpy(tensor.numpy())
    return tensor.contiguous() if tensor.dim() == 1 else tensor.contiguous().view(-1)


@functools.lru_cache(maxsize=1024)
def _layers_as_bytes(routes: bytes, num_keys: int) -> bytes:
    layers = _layers(np.frombuffer(routes, np.int64).tolist(), num_keys)
    return np.array(layers, np.int64).tobytes()


def _layers(routes: list[int], num_keys: int) -> list[list[list[int]]]:
    """Sort the routes into layers that hold at most one ``[route, base, rows]`` for each key.

    A layer's extra last entry catches the ids beyond the last key. There is at least one layer.
    """

    def no_routes() -> list[list[int]]:
        return [[-1, 0, 0] for _ in range(num_keys + 1)]

    layers = [no_routes()]
    depth = [0] * num_keys
    for route, (key, base, rows) in enumerate(geometry.triples(routes)):
        if key < 0:
            continue
        if depth[key] == len(layers):
            layers.append(no_routes())
        layers[depth[key]][key] = [route, base, rows]
        depth[key] += 1
    return layers


def _capture_in_aten(
    marks: Tensor,
    counts: Tensor | None,
    values: Tensor,
    lengths: Tensor | None,
    layers: Tensor,
    out_of_range_marks_row_0: bool = False,
) -> None:
    """Mark the ids one of ``_layers`` at a time, with no data-dependent shape and no sync."""
    scratch, summary = marks.shape[0] - 1, geometry.summary_start(marks.shape[0])
    ids = values.long()
    key_of_id = _key_of_each_id(ids, lengths, layers.shape[1] - 1)
    one = marks.new_ones(())

    for layer in layers.unbind():
        route, base, rows = layer[key_of_id].unbind(1)
        in_range = (ids >= 0) & (ids < rows)
        is_marked, byte = in_range, base + ids
        if out_of_range_marks_row_0:
            is_marked, byte = rows > 0, torch.where(in_range, byte, base)
        marks.index_put_((torch.where(is_marked, byte, scratch),), one)
        marks.index_put_((torch.where(is_marked, summary + byte // geometry.BLOCK, scratch),), one)
        if counts is not None:
            routed = route >= 0
            increments = torch.stack([routed, routed & ~in_range], dim=1).long()
            counts.view(-1, 2).index_put_((route.clamp(min=0),), increments, accumulate=True)
    if counts is not None and lengths is not None:
        bags.count_malformed(counts, bags.is_malformed(lengths, ids.shape[0]))


def _key_of_each_id(ids: Tensor, lengths: Tensor | None, num_keys: int) -> Tensor:
    """Return the key of each id, or ``num_keys`` for an id that the lengths do not reach."""
    if lengths is None:
        return torch.zeros_like(ids)
    size = ids.shape[0]
    by_key = lengths.long().clamp(0, size).view(num_keys, lengths.shape[0] // num_keys)
    ends = by_key.sum(1).cumsum(0)
    return torch.bucketize(torch.arange(size, device=ids.device), ends, right=True)


library.implement(op, outside_dynamo(_capture), lambda *args, **kwargs: None)
torch.library.register_vmap(op, _capture_each, lib=library.LIBRARY)
