"""``Table`` and ``Shard``: which rows this process holds, and how it stores them.

A *global* id counts from a table's first row, and a *local* id from the first row held here.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rowdelta._compat import torch_nn
from rowdelta._utils import casts
from rowdelta.errors import TrackingError
from rowdelta.kernels import transfer
from rowdelta.model.storage.caches import RowCache
from rowdelta.model.storage.id_maps import IdMap, WriteRegion
from rowdelta.specs import TableSpec
from rowdelta.types import TableRows


def attribute(module: nn.Module, name: str) -> Callable[[], Tensor]:
    """Return a getter of the tensor with this dotted name."""
    return functools.partial(_fetch, module, tuple(name.split(".")))


def _fetch(module: nn.Module, path: tuple[str, ...]) -> Tensor:
    try:
        tensor = torch_nn.fetch(module, path)  # several times faster than getattr
    except KeyError:  # a plain attribute, as unflatten makes of some tensors
        tensor = functools.reduce(getattr, path, module)
    return tensor  # type: ignore[return-value]


class FusedOptimizer(NamedTuple):
    """An optimizer that runs inside an FBGEMM kernel's backward."""

    name: str
    state: Callable[[], Tensor] | None  # gets its first state tensor for one shard, if it has any


class StateDictLoader(NamedTuple):
    """The module whose ``load_state_dict`` fills a table."""

    module: nn.Module
    key: str | None  # the table's key there, or None if the module loads its tables as one


@dataclass(frozen=True, eq=False)
class Shard:
    """A rectangle of a table, which this process holds. Its class decides how rows are stored."""

    weight: Callable[[], Tensor]  # a getter, since ``to`` and ``load_state_dict`` replace tensors
    rows: int
    cols: int
    row_offset: int = 0
    col_offset: int = 0
    fused_optimizer: FusedOptimizer | None = None
    cache: RowCache | None = None

    @property
    def device(self) -> torch.device:
        return self.weight().device

    def is_shared(self) -> bool:
        """Return whether the rows are in shared or GPU memory, which a fork does not copy."""
        return self.weight().is_shared()

    def is_resized(self) -> bool:
        return self.weight().shape != (self.rows, self.cols)

    def readable(self) -> Tensor:
        """Return the matrix to gather rows from."""
        return self.weight().detach()

    def writable(self, width: int) -> Tensor:
        """Return the matrix to write rows to, which are ``width`` wide in their stored form."""
        return self.weight().data  # it has a version counter of its own, so no tracker sees a write

    def holds(self, ids: Tensor, values: Tensor) -> bool:
        """Return whether these rows have these values, which are in the stored form."""
        matrix = self.writable(values.shape[1])
        return casts.are_equal(matrix.index_select(0, ids.to(matrix.device)).cpu(), values)

    def write_region(self, ids: Tensor) -> WriteRegion:
        """Return the memory that writing these rows changes."""
        return WriteRegion(self.weight(), ids)


@dataclass(frozen=True, eq=False)
class QuantizedShard(Shard):
    """A shard whose rows are bytes in the layout of ``packing``, followed by padding."""

    allocate: Callable[[], None] | None = None  # gives a kernel its memory, unless it has it

    def is_resized(self) -> bool:
        return len(self.weight()) != self.rows  # the matrix's columns are bytes

    def readable(self) -> Tensor:
        raise TrackingError("a quantized table can receive deltas, but cannot be read for one")

    def writable(self, width: int) -> Tensor:
        if self.allocate is not None:
            self.allocate()
        return self.weight()[:, :width]  # without the padding


@dataclass(frozen=True, eq=False)
class Table:
    """One table and this process's part of it: a range of rows, in one or more column shards.

    A quantized table may instead be cut into several ranges of rows, with no gap between them.
    """

    fqn: str
    spec: TableSpec
    shards: tuple[Shard, ...]
    loader: StateDictLoader | None = None
    id_map: IdMap | None = None
    sharded: bool = False  # ranks hold different parts of it
    split_columns: bool = False  # each row's columns are spread over several ranks

    @property
    def local_rows(self) -> int:
        if not self.shards:
            return 0
        first, last = self.shards[0], self.shards[-1]
        return last.row_offset + last.rows - first.row_offset

    @property
    def row_offset(self) -> int:
        return self.shards[0].row_offset if self.shards else 0

    @property
    def row_range(self) -> range:
        """The global ids of the rows held here."""
        return range(self.row_offset, self.row_offset + self.local_rows)

    @property
    def device(self) -> torch.device:
        return self.shards[0].weight().device if self.shards else torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return self.shards[0].weight().dtype if self.shards else getattr(torch, self.spec.dtype)

    @property
    def columns(self) -> Tensor | None:
        """The columns held here, or None if that is all or none of them."""
        side_by_side = [shard for shard in self.shards if shard.row_offset == self.row_offset]
        if sum(shard.cols for shard in side_by_side) in (0, self.spec.dim):
            return None
        ranges = [np.arange(s.col_offset, s.col_offset + s.cols) for s in side_by_side]
        return torch.from_numpy(np.concatenate(ranges))

    @property
    def is_quantized(self) -> bool:
        return bool(self.shards) and isinstance(self.shards[0], QuantizedShard)

    @property
    def is_one_matrix(self) -> bool:
        """Whether one float tensor is all that there is to the table."""
        is_whole = len(self.shards) == 1 and not self.sharded and self.id_map is None
        return is_whole and not self.is_quantized and self.shards[0].cache is None

    def may_overflow(self, dtype: torch.dtype) -> bool:
        """Return whether rows of this dtype can have a finite value that the table cannot hold."""
        return self.is_quantized or casts.may_overflow(dtype, self.dtype)

    def matrices(self) -> list[Tensor]:
        """Return the local rows, as one matrix for each column shard."""
        if not self.shards:
            return [torch.empty(0, self.spec.dim, dtype=self.dtype, device=transfer.HOST)]
        return [shard.readable() for shard in self.shards]

    def local_ids(self, global_ids: np.ndarray) -> np.ndarray:
        """Return the local ids of those of the rows that are held here."""
        ids = global_ids - self.row_offset
        return ids[(ids >= 0) & (ids < self.local_rows)]

    def localize(self, rows: TableRows) -> TableRows:
        """Return the part of ``rows`` held here, with local ids. Its ids must be on the host."""
        if self.local_rows == self.spec.rows:
            return rows
        return rows_in_range(rows, self.row_offset, self.local_rows)


def rows_in_range(rows: TableRows, start: int, count: int) -> TableRows:
    """Select the rows in a range, and number them from its start. Ids must be on the host."""
    ids = rows.ids - start
    here = ((ids >= 0) & (ids < count)).nonzero().view(-1)

    def selected(tensor: Tensor) -> Tensor:
        return tensor.index_select(0, *transfer.to_device([here], tensor.device))

    raw_ids = None if rows.raw_ids is None else selected(rows.raw_ids)
    return TableRows(ids[here], selected(rows.values), raw_ids, rows.columns)
