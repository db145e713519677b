"""The Triton capture kernels, in a form that AOTInductor embeds in a package.

Inductor inlines a ``triton_op``, so these ops appear in no saved graph and no compiled code. A
trace cannot branch on the size of a batch, so the launches are those that suit a large one.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import triton_op, wrap_triton

from rowdelta.kernels import geometry
from rowdelta.kernels.triton import marks as mark_kernels
from rowdelta.kernels.triton import offsets as bag_offsets
from rowdelta.kernels.triton import sets

_PROGRAMS = 1024  # for all routes together
_TILE = 512


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
    wrap_triton(kernel)[grid](*arguments)


@triton_op("rowdelta_embedded::capture", mutates_args=("marks", "counts"))
def _capture(
    marks: Tensor,
    counts: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    routes: Tensor,
    num_keys: int,
) -> None:
    num_ids, num_routes, num_bags, offsets = values.shape[0], routes.shape[0], 0, None
    if lengths is not None:
        num_bags, offsets = lengths.shape[0], bag_offsets.allocate(lengths)
        grid = (bag_offsets.CHUNKS.value,)
        _launch(bag_offsets.offsets_kernel, grid, lengths, offsets, num_bags, num_ids)
    parts = -(-_PROGRAMS // num_routes)
    _launch(
        mark_kernels.capture_kernel,
        (num_routes * parts + 1,),
        *(marks, counts, geometry.summary_start(marks.shape[0]), routes, num_routes, parts),
        *(values, num_ids, lengths, offsets, num_bags, num_keys),
        False,  # an id out of range marks nothing
        _TILE,
    )


@triton_op("rowdelta_embedded::capture_raw", mutates_args=("pairs", "dropped"))
def _capture_raw(pairs: Tensor, dropped: Tensor, raw_ids: Tensor, rows: Tensor) -> None:
    count, slots, tile = rows.shape[0], pairs.shape[0] - 1, sets.TILE.value
    grid = ((count + tile - 1) // tile,)
    _launch(sets.insert_pairs_kernel, grid, pairs, dropped, raw_ids, rows, count, slots)


def capture(
    marks: Tensor,
    counts: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    routes: list[int],
    num_keys: int,
    description: str,
) -> None:
    """Replace ``torch.ops.rowdelta.capture`` in a graph that is being compiled."""
    if not routes:
        return
    table = torch.tensor(routes, dtype=torch.int64, device=marks.device).view(-1, 3)
    lengths = None if lengths is None else lengths.reshape(-1).contiguous()
    _capture(marks, counts, values.reshape(-1).contiguous(), lengths, table, num_keys)


def capture_raw(pairs: Tensor, dropped: Tensor, raw_ids: Tensor, rows: Tensor) -> None:
    """Replace ``torch.ops.rowdelta.capture_raw`` in a graph that is being compiled."""
    _capture_raw(pairs, dropped, raw_ids.contiguous(), rows.contiguous())
