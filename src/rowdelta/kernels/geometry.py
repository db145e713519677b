"""The layout of a marks buffer, and the routes that lead ids into it.

A marks buffer is ``uint8[blocks * BLOCK + blocks + 1]``:

- one byte per row, each table starting on a block boundary;
- one byte per block, set after any of its rows, which lets a drain skip clean blocks;
- one scratch byte, where branch-free kernels send the ids that they must ignore.

A route is three integers: the position of a key in the batch (-1 if absent), the table's first
byte, and its number of rows.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rowdelta.errors import ArgumentError

BLOCK_SHIFT = 9  # 64- to 256-row blocks drain sparse marks sooner, but slow every capture
BLOCK = 1 << BLOCK_SHIFT
WORDS_PER_BLOCK = BLOCK // 64  # once its rows are packed into bits

# All three kernels of ``capture_raw`` hash a (raw id, row) pair with these, and so find its slot.
PROBES = 16
MIX = -7046029254386353131  # 2**64 / golden ratio, as an int64
ROW_MIX = 40503  # 2**16 / golden ratio
POSITIVE = 2**63 - 1


def num_blocks(rows: int) -> int:
    return -(-rows // BLOCK)


def allocate(table_rows: Sequence[int]) -> tuple[list[int], int]:
    """Lay out a marks buffer, and return the first byte of each table and the buffer's size."""
    bases, blocks = [], 0
    for rows in table_rows:
        bases.append(blocks * BLOCK)
        blocks += num_blocks(rows)
    return bases, blocks * (BLOCK + 1) + 1


def triples(numbers: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    return zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True)


def require_marks(marks: Tensor) -> None:
    if marks.dtype != torch.uint8 or not marks.is_contiguous() or marks.dim() != 1:
        raise ArgumentError("marks must be a contiguous uint8 vector")


def require_int64(tensor: Tensor, name: str, device: torch.device) -> None:
    """Raise unless a kernel on ``device`` can write int64 values at the tensor's address."""
    if tensor.dtype != torch.int64 or not tensor.is_contiguous() or tensor.device != device:
        raise ArgumentError(f"{name} must be contiguous int64, on {device}")


def summary_start(size: int) -> int:
    """Return where the per-block bytes begin in a marks buffer of ``size`` bytes."""
    return (size - 1) // (BLOCK + 1) * BLOCK


@functools.lru_cache(maxsize=1024)
def table_bounds(table_rows: tuple[int, ...], size: int) -> np.ndarray:
    """Return each table's first byte and the last table's end. Raise unless they match ``size``."""
    bases, needed = allocate(table_rows)
    if min(table_rows, default=0) < 0 or needed != size:
        raise ArgumentError(f"tables of {list(table_rows)} rows do not have {size} bytes of marks")
    return np.array([*bases, summary_start(size)], dtype=np.int64)


def checked_routes(
    marks: Tensor, counts: Tensor | None, routes: tuple[int, ...], num_keys: int
) -> np.ndarray:
    """Check the buffers that a capture writes, and return its ``route_table``."""
    require_marks(marks)
    table = route_table(routes, num_keys, marks.numel())
    if counts is not None:
        require_int64(counts, "counts", marks.device)
        if counts.numel() != 2 * len(table):
            raise ArgumentError(f"{len(table)} routes do not go with {counts.numel()} counts")
    return table


@functools.lru_cache(maxsize=1024)
def route_table(routes: tuple[int, ...], num_keys: int, size: int) -> np.ndarray:
    """Return ``routes`` as an ``[n, 3]`` array. Raise if one would lead outside the buffers."""
    if len(routes) % 3:
        raise ArgumentError(f"routes must hold triples, but has {len(routes)} entries")
    table = np.array(routes, dtype=np.int64).reshape(-1, 3)
    for key, base, rows in table.tolist():
        if not -1 <= key < num_keys or min(base, rows) < 0 or base + rows > summary_start(size):
            raise ArgumentError(
                f"route {(key, base, rows)} does not fit {num_keys} keys and {size} bytes of marks"
            )
    return table
