"""What the lookup kernels know of a collection, apart from where its tensors are."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rowdelta.errors import ArgumentError
from rowdelta.ops import geometry

SUM, MEAN, UNPOOLED = 0, 1, 2  # a lookup's mode
FLOAT32, FLOAT16, BFLOAT16 = 0, 1, 2  # a table's kind
DONE, MALFORMED, OUT_OF_RANGE = 0, 1, 2  # how a launch went
POOLED = (SUM, MEAN)

_PLAIN = (Tensor, nn.Parameter)
_KINDS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}


def record(*names: str) -> np.dtype[Any]:
    """A struct of int64 fields."""
    return np.dtype([(name, np.int64) for name in names], align=True)


# One lookup. ``stride`` is the bytes from row to row; it writes from ``column`` of ``output`` on.
JOB = record("key", "table", "mode", "kind", "rows", "width", "stride", "output", "column")


class Plan(NamedTuple):
    """It holds for any tensors with the shapes, strides and dtypes of those it was made for.

    Attributes:
        jobs: A ``JOB`` for each lookup. All that pool write to output 0; each other has its own.
        routes: As ``geometry.route_table`` gives them, or none if there are no marks.
        summary: Where the marks' per-block bytes begin.
        width: That of each output.
    """

    device: torch.device
    num_keys: int
    num_tables: int
    jobs: np.ndarray
    routes: np.ndarray
    summary: int
    width: int


class Launcher(Protocol):
    """Runs the kernel of one backend, for one plan."""

    def __call__(
        self,
        buffers: Sequence[Tensor],
        weights: Sequence[Tensor],
        values: Tensor,
        lengths: Tensor,
        scales: Tensor | None,
        outputs: Sequence[Tensor],
    ) -> int:
        """Fill ``outputs``, and capture into ``buffers`` if there are any.

        The batch is contiguous, and ``scales`` are float32. After ``MALFORMED`` lengths nothing has
        been written, and after an id ``OUT_OF_RANGE`` only the capture is complete.
        """


def triples(numbers: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    return zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True)


@functools.lru_cache(maxsize=1024)
def check(lookups: tuple[int, ...], num_keys: int, num_tables: int, modes: tuple[int, ...]) -> None:
    """Raise unless ``lookups`` holds triples (key, table, mode) that fit."""
    if not lookups or len(lookups) % 3:
        raise ArgumentError(f"routes must hold triples, but has {len(lookups)} entries")
    for key, table, mode in triples(lookups):
        if not (0 <= key < num_keys and 0 <= table < num_tables and mode in modes):
            raise ArgumentError(
                f"route {(key, table, mode)} does not fit {num_keys} keys and {num_tables} tables"
            )


def plan(
    buffers: Sequence[Tensor],
    weights: Sequence[Tensor],
    routes: tuple[int, ...],
    lookups: tuple[int, ...],
    num_keys: int,
) -> Plan | None:
    """None if only aten can read these tables. ``buffers`` are the marks and counts, or nothing."""
    is_pooled = UNPOOLED not in lookups[2::3]
    check(lookups, num_keys, len(weights), POOLED if is_pooled else (UNPOOLED,))
    device = weights[0].device
    if not all(is_in_memory(tensor, device) for tensor in (*buffers, *weights)):
        return None
    if not all(map(_has_plain_rows, weights)):
        return None

    jobs, column = [], 0
    for number, (key, table, mode) in enumerate(triples(lookups)):
        weight = weights[table]
        stride = weight.stride(0) * weight.element_size()
        place = (number, 0) if mode == UNPOOLED else (0, column)
        jobs.append((key, table, mode, _KINDS[weight.dtype], *weight.shape, stride, *place))
        column += weight.shape[1]
    table = np.array(jobs, JOB)
    width = column
    if not is_pooled:
        width = int(table["width"][0])
        if (table["width"] != width).any():
            return None

    if not buffers:
        return Plan(device, num_keys, len(weights), table, np.empty((0, 3), np.int64), 0, width)
    marks, counts = buffers
    checked = geometry.checked_routes(marks, counts, routes, num_keys)
    summary = geometry.summary_start(marks.numel())
    return Plan(device, num_keys, len(weights), table, checked, summary, width)


def is_in_memory(tensor: Tensor, device: torch.device) -> bool:
    """Whether a kernel on ``device`` finds its values at its address."""
    is_plain = type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and tensor.device == device


def _has_plain_rows(weight: Tensor) -> bool:
    if weight.dtype not in _KINDS or weight.dim() != 2 or weight.is_neg():
        return False
    if weight.is_cpu and weight.dtype != torch.float32 and not _is_modern_x86():
        return False
    return weight.shape[1] == 1 or (weight.shape[1] > 1 and weight.stride(1) == 1)


def _is_modern_x86() -> bool:
    """Elsewhere torch rounds 16-bit sums in another way, and float16 may have no instructions."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
