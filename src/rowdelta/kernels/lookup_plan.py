"""What the lookup kernels know of a call, apart from addresses and the size of the batch."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rowdelta.errors import ArgumentError
from rowdelta.kernels import geometry

SUM, MEAN, UNPOOLED = 0, 1, 2  # a lookup's mode
FLOAT32, FLOAT16, BFLOAT16 = 0, 1, 2  # a table's kind
DONE, MALFORMED, OUT_OF_RANGE = 0, 1, 2  # how a launch went
POOLED = (SUM, MEAN)

_KINDS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}


def record(*names: str) -> np.dtype[Any]:
    """A struct of int64 fields."""
    return np.dtype([(name, np.int64) for name in names], align=True)


# One lookup. ``stride`` is the bytes from row to row; it writes from ``column`` of ``output`` on.
JOB = record("key", "table", "mode", "kind", "rows", "width", "stride", "output", "column")


class Operands(NamedTuple):
    """The tensors of a call, which launchers get as one flat list in this order.

    ``buffers`` are the marks and the counts, or nothing. The last three are contiguous.
    """

    weights: Sequence[Tensor]
    buffers: Sequence[Tensor]
    values: Tensor
    lengths: Tensor
    scales: Tensor | None = None  # float32

    @staticmethod
    def of(tensors: Sequence[Tensor], num_tables: int, num_buffers: int) -> "Operands":
        batch = num_tables + num_buffers
        return Operands(tensors[:num_tables], tensors[num_tables:batch], *tensors[batch:])


class Plan(NamedTuple):
    """It holds for any call with the same dtypes, and tables of the same shapes and strides.

    Attributes:
        jobs: A ``JOB`` for each lookup. All that pool write to output 0; each other has its own.
        routes: As ``geometry.route_table`` gives them, or none without buffers.
        summary: Where the marks' per-block bytes begin.
        width: That of each output.
    """

    device: torch.device
    num_keys: int
    num_tables: int
    num_buffers: int
    id_size: int
    length_size: int
    is_weighted: bool
    jobs: np.ndarray
    routes: np.ndarray
    summary: int
    width: int


class Launcher(Protocol):
    """Runs the kernel of one backend, for one plan."""

    def __call__(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor], captures: bool) -> int:
        """Returns the status.

        After ``MALFORMED`` lengths nothing has been written, and after an id ``OUT_OF_RANGE`` only
        the capture is complete.
        """


@functools.lru_cache(maxsize=1024)
def check(lookups: tuple[int, ...], num_keys: int, num_tables: int, modes: tuple[int, ...]) -> None:
    """Raise unless ``lookups`` holds triples (key, table, mode) that fit."""
    if not lookups or len(lookups) % 3:
        raise ArgumentError(f"routes must hold triples, but has {len(lookups)} entries")
    for key, table, mode in geometry.triples(lookups):
        if not (0 <= key < num_keys and 0 <= table < num_tables and mode in modes):
            raise ArgumentError(
                f"route {(key, table, mode)} does not fit {num_keys} keys and {num_tables} tables"
            )


def plan(
    operands: Operands, routes: tuple[int, ...], lookups: Sequence[int], num_keys: int
) -> Plan | None:
    """For lookups that have passed ``check``. None if only aten can take these tensors."""
    weights, buffers, values, lengths, scales = operands
    batch = [values, lengths] if scales is None else [values, lengths, scales]
    if not all(_is_in_memory(tensor, values.device) for tensor in (*weights, *buffers, *batch)):
        return None
    if not all(map(_has_plain_rows, weights)) or not _is_index(values) or not _is_index(lengths):
        return None

    jobs, width = _jobs(weights, lookups)
    if jobs["mode"][0] == UNPOOLED:
        width = int(jobs["width"][0])
        if (jobs["width"] != width).any():
            return None
    if scales is not None and MEAN in jobs["mode"]:  # torch refuses it
        return None

    table, summary = np.empty((0, 3), np.int64), 0
    if buffers:
        marks, counts = buffers
        table = geometry.checked_routes(marks, counts, routes, num_keys)
        summary = geometry.summary_start(marks.numel())
    return Plan(
        device=values.device,
        num_keys=num_keys,
        num_tables=len(weights),
        num_buffers=len(buffers),
        id_size=values.element_size(),
        length_size=lengths.element_size(),
        is_weighted=scales is not None,
        jobs=jobs,
        routes=table,
        summary=summary,
        width=width,
    )


def _jobs(weights: Sequence[Tensor], lookups: Sequence[int]) -> tuple[np.ndarray, int]:
    """With the sum of their widths."""
    jobs, column = [], 0
    for number, (key, table, mode) in enumerate(geometry.triples(lookups)):
        weight = weights[table]
        stride = weight.stride(0) * weight.element_size()
        place = (number, 0) if mode == UNPOOLED else (0, column)
        jobs.append((key, table, mode, _KINDS[weight.dtype], *weight.shape, stride, *place))
        column += weight.shape[1]
    return np.array(jobs, JOB), column


def _is_in_memory(tensor: Tensor, device: torch.device) -> bool:
    """Whether a kernel on ``device`` finds its values at its address."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.device != device:
        return False
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_neg()


def _is_index(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and tensor.dtype in (torch.int64, torch.int32)


def _has_plain_rows(weight: Tensor) -> bool:
    if weight.dtype not in _KINDS or weight.dim() != 2:
        return False
    if weight.is_cpu and weight.dtype != torch.float32 and not _is_modern_x86():
        return False
    return weight.shape[1] == 1 or (weight.shape[1] > 1 and weight.stride(1) == 1)


def _is_modern_x86() -> bool:
    """Elsewhere torch rounds 16-bit sums in another way, and float16 may have no instructions."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
