"""Tables whose rows lie in a row store. A program reads them through a ``RowSource``."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rowdelta.kernels import transfer
from rowdelta.model.storage.packing import RowFormat
from rowdelta.model.storage.tables import QuantizedShard
from rowdelta.specs import PackedSpec

_SOURCE = "_rowdelta_row_source"  # the attribute of a program's modules


@dataclass(frozen=True)
class RemoteSpec(PackedSpec):
    """Takes the place of a ``PackedSpec``, with a buffer of no bytes.

    Attributes:
        number: The table's place in the program's list of ``RemoteTable``.
    """

    number: int


@dataclass(frozen=True)
class RemoteTable:
    """A table that a program reads through its ``RowSource``. Tied tables count as one."""

    fqn: str
    rows: int
    format: RowFormat


class RowSource(Protocol):
    """Supplies a program's remote rows, as of the commit that the program is at."""

    def gather(self, tables: np.ndarray, ids: np.ndarray) -> dict[RowFormat, np.ndarray]:
        """Return a matrix of bytes for each format, with the distinct rows that ``ids`` name.

        Args:
            tables: The number of each id's table, or -1 for an id to leave alone.
            ids: Each is replaced with the place of its row in the result.

        Raises:
            IndexError: An id is out of range.
            StreamError: A row is not to be had.
        """

    def write(self, table: int, ids: np.ndarray, rows: np.ndarray) -> None:
        """Take rows of the commit that is being applied. No request runs meanwhile."""

    def holds(self, table: int, ids: np.ndarray, rows: np.ndarray) -> bool:
        """Return whether these are the rows that it has. Have the others repaired."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RemoteShard(QuantizedShard):
    """A whole table, whose new rows are handed to a ``RowSource`` as bytes."""

    number: int
    source: Callable[[], RowSource]

    @staticmethod
    def of(
        module: nn.Module, weight: Callable[[], Tensor], rows: int, dim: int, spec: RemoteSpec
    ) -> "RemoteShard":
        source = functools.partial(source_of, module)
        return RemoteShard(weight, rows, dim, number=spec.number, source=source)

    @property
    def device(self) -> torch.device:
        return transfer.HOST

    def write(self, ids: Tensor, rows: Tensor) -> None:
        self.source().write(self.number, ids.numpy(), rows.numpy())

    def holds(self, ids: Tensor, values: Tensor) -> bool:
        return self.source().holds(self.number, ids.numpy(), values.numpy())


def attach(program: nn.Module, source: RowSource | None) -> None:
    for module in program.modules():
        vars(module)[_SOURCE] = source


def source_of(module: nn.Module) -> Any:
    """Return the ``RowSource`` of a program, or of one of its modules, or None."""
    return vars(module).get(_SOURCE)
