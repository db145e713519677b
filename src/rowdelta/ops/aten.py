"""The reference capture: plain aten on any device, with no data-dependent shape and no sync."""

import torch
from torch import Tensor

from rowdelta.ops import geometry


def key_bounds(values: Tensor, lengths: Tensor | None, num_keys: int) -> Tensor:
    """``int64[num_keys + 1]``: key ``k`` owns ``values[bounds[k]:bounds[k + 1]]``."""
    size = values.shape[0]
    if lengths is None:
        return torch.arange(2, device=values.device) * size
    totals = lengths.view(num_keys, lengths.shape[0] // num_keys).sum(1, dtype=torch.int64)
    ends = torch.nn.functional.pad(totals.cumsum(0), (1, 0))
    return ends.cummax(0).values.clamp(max=size)


def capture(
    marks: Tensor,
    counts: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    routes: list[list[int]],
    num_keys: int,
) -> None:
    device, scratch = marks.device, marks.shape[0] - 1
    summary = geometry.summary_start(marks.shape[0])
    ids = values.long()
    bounds = key_bounds(values, lengths, num_keys)
    key_of_id = torch.bucketize(torch.arange(ids.shape[0], device=device), bounds[1:], right=True)
    one = marks.new_ones(())

    for layer in _layers(routes, num_keys):
        route, base, rows = torch.tensor(layer, device=device)[key_of_id].unbind(1)
        routed = route >= 0
        valid = (ids >= 0) & (ids < rows)
        byte = base + ids
        marks.index_put_((torch.where(valid, byte, scratch),), one)
        marks.index_put_((torch.where(valid, summary + byte // geometry.BLOCK, scratch),), one)
        tally = torch.stack([routed, routed & ~valid], dim=1).long()
        counts.index_put_((route.clamp(min=0),), tally, accumulate=True)


def _layers(routes: list[list[int]], num_keys: int) -> list[list[list[int]]]:
    """Deal the routes into layers that hold at most one ``[route, base, rows]`` for each key.

    A layer's extra last entry catches the ids beyond the last key.
    """
    layers: list[list[list[int]]] = []
    depth = [0] * num_keys
    for route, (key, base, rows) in enumerate(routes):
        if key < 0:
            continue
        if depth[key] == len(layers):
            layers.append([[-1, 0, 0] for _ in range(num_keys + 1)])
        layers[depth[key]][key] = [route, base, rows]
        depth[key] += 1
    return layers
