"""``StateAdapter``: how one kind of object is saved and loaded, and the tables that it saves."""

import abc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from rowdelta.model.storage.tables import Shard, Table
from rowdelta.specs import TableSpec
from rowdelta.types import dtype_name

Entries = dict[str, Any]  # by a name from ``path``


class RowState(NamedTuple):
    """One shard's part of a tensor that has a value, or several, for each row of ``table``.

    Attributes:
        values: A view of the tensor, from ``as_matrix``.
        is_per_column: Whether it has a value for each weight, and so is sharded as the weights are.
        follows_gradient: Whether a step changes it only in the rows that have a gradient.
        optimizer: The optimizer whose ``step`` writes to it, unless a fused kernel does.
    """

    key: str
    table: Table
    shard: Shard
    values: Tensor
    is_per_column: bool = False
    follows_gradient: bool = False
    optimizer: Optimizer | None = None

    @property
    def name(self) -> str:
        """The name of its table. Each column shard has its own row-wise state, and so a table."""
        name, shard = path(self.table.fqn, self.key), self.shard
        if self.is_per_column or shard.cols == self.table.spec.dim:
            return name
        return f"{name}/columns {shard.col_offset}:{shard.col_offset + shard.cols}"


class PendingLoad(NamedTuple):
    """A load that has been checked. Fill ``rows``, and then call ``finish``."""

    rows: list[RowState]
    finish: Callable[[], object]


class StateAdapter(abc.ABC):
    """Saves and loads one object, or one part of it."""

    # Whether the state comes from the object's own ``state_dict``. Only loading it shows whether
    # it fits, so it is loaded before anything else, and put back if any such load fails.
    is_opaque = False

    @abc.abstractmethod
    def entry_names(self) -> list[str]:
        """Return the names of the entries that this rank saves, and needs for a load."""

    @abc.abstractmethod
    def save(self) -> tuple[Entries, list[RowState]]:
        """Return the present state. Its tensors may be the object's own."""

    @abc.abstractmethod
    def prepare_load(self, saved: Mapping[str, Any]) -> PendingLoad:
        """Check the saved entries against the object, and change nothing.

        Raises:
            DeltaError: They do not fit.
        """


def path(*parts: str) -> str:
    """Join names with slashes. A slash in a name is escaped, so no two paths are alike."""
    return "/".join(part.replace("%", "%25").replace("/", "%2F") for part in parts)


def as_matrix(tensor: Tensor) -> Tensor | None:
    """Return a view of a tensor as rows of floats, or None if it has no such view.

    A log's tables hold floats, so wide integers are viewed as their bits.
    """
    is_plain = tensor.layout == torch.strided and not tensor.is_meta and not tensor.is_quantized
    if not (is_plain and tensor.dim() and tensor.numel() and tensor.is_contiguous()):
        return None
    matrix = tensor.detach().view(len(tensor), -1)
    if tensor.is_floating_point():
        return matrix if tensor.itemsize > 1 else None
    return matrix.view(torch.float32) if tensor.itemsize >= torch.float32.itemsize else None


def empty_table(name: str, shape: tuple[int, int], dtype: str) -> Table:
    """Return a table of state of which this rank holds nothing."""
    rows, dim = shape
    return Table(name, TableSpec(name, name, rows, dim, dtype, "none", ()), (), sharded=True)


def whole_table(name: str, matrix: Tensor) -> Table:
    """Return a table of state that is all in one matrix of this rank."""
    rows, dim = matrix.shape
    table = empty_table(name, (rows, dim), dtype_name(matrix))
    return replace(table, shards=(Shard(lambda: matrix, rows, dim),))


def table_of(name: str, parts: Iterable[RowState]) -> Table:
    """Return the table that this rank's column shards of one state make up."""
    parts = sorted(parts, key=lambda part: part.shard.col_offset)
    first = parts[0]
    dim = first.table.spec.dim if first.is_per_column else first.values.shape[1]
    return replace(
        empty_table(name, (first.table.spec.rows, dim), dtype_name(first.values)),
        shards=tuple(map(_shard_of, parts)),
        sharded=first.table.sharded,
        split_columns=first.is_per_column and first.table.split_columns,
    )


def _shard_of(part: RowState) -> Shard:
    rows, cols = part.values.shape
    col_offset = part.shard.col_offset if part.is_per_column else 0
    return Shard(lambda: part.values, rows, cols, part.shard.row_offset, col_offset)
