"""The reference capture: plain aten on any device, with no data-dependent shape and no sync."""

import torch
from torch import Tensor

from rowdelta.kernels import geometry
from rowdelta.ops import bags


def layers(routes: list[list[int]], num_keys: int) -> list[list[list[int]]]:
    """Deal the routes into layers that hold at most one ``[route, base, rows]`` for each key.

    A layer's extra last entry catches the ids beyond the last key. There is at least one layer.
    """

    def no_routes() -> list[list[int]]:
        return [[-1, 0, 0] for _ in range(num_keys + 1)]

    dealt = [no_routes()]
    depth = [0] * num_keys
    for route, (key, base, rows) in enumerate(routes):
        if key < 0:
            continue
        if depth[key] == len(dealt):
            dealt.append(no_routes())
        dealt[depth[key]][key] = [route, base, rows]
        depth[key] += 1
    return dealt


def capture(
    marks: Tensor,
    counts: Tensor | None,
    values: Tensor,
    lengths: Tensor | None,
    routes: Tensor,
    out_of_range_marks_row_0: bool = False,
) -> None:
    """``routes`` holds the result of ``layers``."""
    scratch, summary = marks.shape[0] - 1, geometry.summary_start(marks.shape[0])
    ids = values.long()
    key_of_id = _keys(ids, lengths, routes.shape[1] - 1)
    one = marks.new_ones(())

    for layer in routes.unbind():
        route, base, rows = layer[key_of_id].unbind(1)
        in_range = (ids >= 0) & (ids < rows)
        is_marked, byte = in_range, base + ids
        if out_of_range_marks_row_0:
            is_marked, byte = rows > 0, torch.where(in_range, byte, base)
        marks.index_put_((torch.where(is_marked, byte, scratch),), one)
        marks.index_put_((torch.where(is_marked, summary + byte // geometry.BLOCK, scratch),), one)
        if counts is not None:
            routed = route >= 0
            tally = torch.stack([routed, routed & ~in_range], dim=1).long()
            counts.view(-1, 2).index_put_((route.clamp(min=0),), tally, accumulate=True)
    if counts is not None and lengths is not None:
        bags.count_malformed(counts, bags.is_malformed(lengths, ids.shape[0]))


def _keys(ids: Tensor, lengths: Tensor | None, num_keys: int) -> Tensor:
    """The key of each id, or ``num_keys`` for one that the lengths do not reach."""
    if lengths is None:
        return torch.zeros_like(ids)
    size = ids.shape[0]
    by_key = lengths.long().clamp(0, size).view(num_keys, lengths.shape[0] // num_keys)
    ends = by_key.sum(1).cumsum(0)
    return torch.bucketize(torch.arange(size, device=ids.device), ends, right=True)
