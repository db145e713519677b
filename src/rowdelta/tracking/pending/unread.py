"""Warns when a consumer that nobody reads has come to hold much of a table in earlier values."""

import warnings
from collections.abc import Iterable

from rowdelta.errors import RowDeltaWarning
from rowdelta.model.storage.tables import Table

_MUCH = 1 / 4  # of a table's rows
_PATIENCE = 10  # writes without a read, which mostly are steps
_PATIENCE_BESIDE_A_READER = 2  # for one that has never been read, although another has

# Every model has small tables that a few steps go through entirely, and that cost little.
_MIN_ROWS = 2048
_SHARE_OF_LARGEST = 1 / 10
_ALWAYS_LARGE = 1 << 24  # values


class UnreadWatch:
    """Warns once for one consumer. It needs only numbers that are on the host.

    Args:
        name: The consumer's, or None for that of a Publisher.
        tables: All that are tracked.

    Attributes:
        is_read: Whether a read has ever consumed its rows.
    """

    def __init__(self, name: str | None, tables: Iterable[Table]) -> None:
        self.is_read = False
        self._name = name
        largest = max(map(_size, tables), default=0)
        self._min_size = min(_SHARE_OF_LARGEST * largest, _ALWAYS_LARGE)
        self._has_warned = False

    def check(self, table: Table, saved_rows: int, writes: int, any_is_read: bool) -> None:
        """Call when ``writes`` to a table, since the last read, have saved that many rows.

        ``any_is_read`` says whether some consumer of the tracker has ever been read.
        """
        is_passed_over = any_is_read and not self.is_read
        patience = _PATIENCE_BESIDE_A_READER if is_passed_over else _PATIENCE
        if self._has_warned or writes <= patience:
            return
        is_large = table.local_rows >= _MIN_ROWS and _size(table) >= self._min_size
        if not is_large or saved_rows < _MUCH * table.local_rows:
            return
        self._has_warned = True
        if self._name is None:
            who, cure = "a Publisher", "Publish more often, or close it"
        else:
            who = f"consumer {self._name!r}"
            cure = (
                "Read or clear it more often. If nothing reads it, leave it out of track's "
                "consumers: a Publisher brings its own, so consumers=[] will do"
            )
        warnings.warn(
            f"{who} has left table {table.fqn!r} unread for {writes} updates, and so holds a copy "
            f"of the earlier values of {saved_rows:,} of its {table.local_rows:,} rows. {cure}. "
            "Mode 'id_only' keeps no such values.",
            RowDeltaWarning,
            stacklevel=2,
        )


def _size(table: Table) -> int:
    return table.local_rows * table.spec.dim
