"""The Triton capture kernel. It reads its bounds on the device, so it never syncs with the host."""

import functools
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rowdelta.ops import aten, geometry

TILE = 1024
_MAX_PROGRAMS_PER_ROUTE = 128


@triton.jit
def capture_kernel(  # type: ignore[no-untyped-def]  # Triton reads annotations as kernel types
    marks, counts, values, bounds, routes, summary, TILE: tl.constexpr, BLOCK_SHIFT: tl.constexpr
):
    route = tl.program_id(0)
    key = tl.load(routes + 3 * route)
    if key >= 0:
        base = tl.load(routes + 3 * route + 1)
        rows = tl.load(routes + 3 * route + 2)
        first = tl.load(bounds + key)
        end = tl.load(bounds + key + 1)
        if tl.program_id(1) == 0:
            tl.atomic_add(counts + 2 * route, end - first)

        one = tl.full([TILE], 1, tl.uint8)
        out_of_range = tl.zeros([TILE], tl.int64)
        start = first + tl.program_id(1) * TILE
        while start < end:
            index = start + tl.arange(0, TILE)
            present = index < end
            ids = tl.load(values + index, mask=present, other=0).to(tl.int64)
            valid = present & (ids >= 0) & (ids < rows)
            tl.store(marks + base + ids, one, mask=valid)
            tl.store(marks + summary + ((base + ids) >> BLOCK_SHIFT), one, mask=valid)
            out_of_range += (present & ~valid).to(tl.int64)
            start += tl.num_programs(1) * TILE
        total = tl.sum(out_of_range)
        if total > 0:
            tl.atomic_add(counts + 2 * route + 1, total)


@functools.cache  # never evicted: a CUDA graph may hold the address
def _routes_on(device: torch.device, routes: bytes) -> Tensor:
    host = torch.frombuffer(bytearray(routes), dtype=torch.int64)
    if device.type != "cuda":  # Triton's interpreter
        return host
    return host.pin_memory().to(device, non_blocking=True)


def capture(
    marks: Tensor,
    counts: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    routes: np.ndarray,
    num_keys: int,
) -> None:
    tiles = triton.cdiv(values.numel(), TILE)
    launch: Any = capture_kernel[len(routes), min(tiles, _MAX_PROGRAMS_PER_ROUTE)]
    with torch.cuda.device_of(marks):
        launch(
            marks,
            counts,
            values,
            aten.key_bounds(values, lengths, num_keys),
            _routes_on(marks.device, routes.tobytes()),
            geometry.summary_start(marks.numel()),
            TILE=TILE,
            BLOCK_SHIFT=geometry.BLOCK_SHIFT,
        )
