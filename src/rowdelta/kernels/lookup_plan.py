"""Describes a collection's lookups to the Numba and Triton kernels, once for many calls."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rowdelta.errors import ArgumentError
from rowdelta.kernels import geometry

SUM, MEAN, UNPOOLED = 0, 1, 2  # the modes of a lookup
# The codes by which kernels know a table's dtype. The first three are summed and rounded as torch
# does. The others are rows of a ``PackedTable``, which are summed as FBGEMM does.
FLOAT32, FLOAT16, BFLOAT16, PACKED_FLOAT32, PACKED_FLOAT16, INT8, INT4 = range(7)
VALUE_BITS = {
    FLOAT32: 32,
    FLOAT16: 16,
    BFLOAT16: 16,
    PACKED_FLOAT32: 32,
    PACKED_FLOAT16: 16,
    INT8: 8,
    INT4: 4,
}
DONE, MALFORMED, OUT_OF_RANGE = 0, 1, 2  # the status that a launch returns
POOLED = (SUM, MEAN)
ALL_ROWS = -1  # for a ``PackedTable`` that fills its vector, however long that is

_DTYPE_CODES = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}


def int64_struct(*names: str) -> np.dtype[Any]:
    return np.dtype([(name, np.int64) for name in names], align=True)


# One lookup. Its rows begin ``offset`` bytes into tensor number ``table``, and are ``stride`` bytes
# apart. The result goes to output number ``output``, starting at ``column``.
LOOKUP_JOB = int64_struct(
    *("key", "table", "mode", "dtype", "rows", "width", "stride", "output", "column", "offset"),
    "checks_ids",
)


class PackedTable(NamedTuple):
    """A table inside the byte vector of an FBGEMM inference kernel.

    An ``INT8`` or ``INT4`` row is a float16 scale, a float16 bias, and then its codes. A plan
    describes a plain table in the same way, as one that fills a tensor of its own.

    Attributes:
        tensor: The position of that vector among the weights.
        offset: Where the first row begins, in bytes.
        stride: The distance between rows, in bytes.
        checks_ids: On a GPU, fail for an id out of range. FBGEMM reads row 0 instead.
    """

    tensor: int
    offset: int
    dtype: int
    rows: int
    width: int
    stride: int
    checks_ids: bool = False


class Operands(NamedTuple):
    """The input tensors of a lookup. Launchers get them as one flat list, in this order.

    ``buffers`` holds the marks and the counts, or is empty. The last three tensors are contiguous.
    """

    weights: Sequence[Tensor]
    buffers: Sequence[Tensor]
    values: Tensor
    lengths: Tensor
    scales: Tensor | None = None  # the per-sample weights, as float32

    @staticmethod
    def of(tensors: Sequence[Tensor], num_tables: int, num_buffers: int) -> "Operands":
        batch = num_tables + num_buffers
        return Operands(tensors[:num_tables], tensors[num_tables:batch], *tensors[batch:])


class LookupPlan(NamedTuple):
    """What stays the same between calls whose dtypes, table shapes and table strides are the same.

    Attributes:
        jobs: A ``LOOKUP_JOB`` for each lookup. Pooled ones share output 0; others each have one.
        routes: The ``geometry.route_table``, which is empty if there are no marks.
        summary: Where the marks' per-block bytes begin.
        width: The number of columns of each output.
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


class LookupLauncher(Protocol):
    """Runs one backend's lookup kernel for one plan."""

    def __call__(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor], captures: bool) -> int:
        """Run the lookups into ``outputs``, and mark the ids as well if ``captures``.

        Returns:
            ``DONE``; ``MALFORMED`` for bad lengths, with nothing written; or ``OUT_OF_RANGE`` for
            a bad id, with only the capture complete.
        """


@functools.lru_cache(maxsize=1024)
def check(lookups: tuple[int, ...], num_keys: int, num_tables: int, modes: tuple[int, ...]) -> None:
    """Raise unless ``lookups`` holds triples (key, table, mode) that are all in range."""
    if not lookups or len(lookups) % 3:
        raise ArgumentError(f"routes must hold triples, but has {len(lookups)} entries")
    for key, table, mode in geometry.triples(lookups):
        if not (0 <= key < num_keys and 0 <= table < num_tables and mode in modes):
            raise ArgumentError(
                f"route {(key, table, mode)} does not fit {num_keys} keys and {num_tables} tables"
            )


def make_plan(
    operands: Operands,
    routes: tuple[int, ...],
    lookups: Sequence[int],
    num_keys: int,
    packed: Sequence[PackedTable | None] = (),
) -> LookupPlan | None:
    """Plan lookups that have passed ``check``. Return None if only aten can take these tensors.

    The tables that ``lookups`` names are those of ``packed``. Where that is empty or has None, they
    are the weights themselves.
    """
    weights, buffers, values, lengths, scales = operands
    batch = [values, lengths] if scales is None else [values, lengths, scales]
    if not all(_is_addressable(tensor, values.device) for tensor in (*weights, *buffers, *batch)):
        return None
    tables = []
    for number, given in enumerate(packed or [None] * len(weights)):
        tables.append(_plain_table(number, weights) if given is None else _fitted(given, weights))
    supported = [table for table in tables if table is not None]
    if len(supported) < len(tables) or not _is_index(values) or not _is_index(lengths):
        return None

    jobs, width = _jobs(supported, lookups)
    if jobs["mode"][0] == UNPOOLED:
        width = int(jobs["width"][0])
        if (jobs["width"] != width).any():
            return None
    if scales is not None and MEAN in jobs["mode"]:  # torch refuses a weighted mean
        return None

    table, summary = np.empty((0, 3), np.int64), 0
    if buffers:
        marks, counts = buffers
        table = geometry.checked_routes(marks, counts, routes, num_keys)
        summary = geometry.summary_start(marks.numel())
    return LookupPlan(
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


def _plain_table(number: int, weights: Sequence[Tensor]) -> PackedTable | None:
    """Describe a float matrix, unless no kernel can read it."""
    weight = weights[number]
    if not _is_supported(weight):
        return None
    rows, width = weight.shape
    stride = weight.stride(0) * weight.element_size()
    return PackedTable(number, 0, _DTYPE_CODES[weight.dtype], rows, width, stride, checks_ids=True)


def _fitted(table: PackedTable, weights: Sequence[Tensor]) -> PackedTable | None:
    """Return the table with its number of rows, unless no kernel can read it."""
    vector = weights[table.tensor]
    if table.rows == ALL_ROWS:
        table = table._replace(rows=vector.numel() // table.stride)
    return table if _is_supported_in(table, vector) else None


def _jobs(tables: Sequence[PackedTable], lookups: Sequence[int]) -> tuple[np.ndarray, int]:
    """Return a ``LOOKUP_JOB`` for each lookup, and the sum of their widths."""
    jobs, column = [], 0
    for number, (key, table, mode) in enumerate(geometry.triples(lookups)):
        tensor, offset, dtype, rows, width, stride, checks_ids = tables[table]
        place = (number, 0) if mode == UNPOOLED else (0, column)
        jobs.append((key, tensor, mode, dtype, rows, width, stride, *place, offset, checks_ids))
        column += width
    return np.array(jobs, LOOKUP_JOB), column


def _is_supported_in(table: PackedTable, vector: Tensor) -> bool:
    if vector.is_cpu and not _is_modern_x86():  # FBGEMM has other kernels there
        return False
    if vector.dtype != torch.uint8 or vector.dim() != 1 or not vector.is_contiguous():
        return False
    return table.offset + table.rows * table.stride <= vector.numel()


def _is_addressable(tensor: Tensor, device: torch.device) -> bool:
    """Tell whether a kernel on ``device`` can read the tensor's values at its address."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.device != device:
        return False
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_neg()


def _is_index(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and tensor.dtype in (torch.int64, torch.int32)


def _is_supported(weight: Tensor) -> bool:
    if weight.dtype not in _DTYPE_CODES or weight.dim() != 2:
        return False
    if weight.is_cpu and weight.dtype != torch.float32 and not _is_modern_x86():
        return False
    return weight.shape[1] == 1 or (weight.shape[1] > 1 and weight.stride(1) == 1)


def _is_modern_x86() -> bool:
    """Tell whether the CPU has AVX2. On others, torch rounds 16-bit sums differently."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
