"""Warns when a consumer that is not read holds the earlier values of much of a table."""

import warnings
from collections.abc import Iterable

from rowdelta.errors import RowDeltaWarning
from rowdelta.model.storage.tables import Table

_MIN_SAVED_SHARE = 1 / 4  # of a table's rows
_MAX_WRITES = 10  # without a read; most writes are optimizer steps
_MAX_WRITES_IF_IGNORED = 2  # for a consumer that has never been read, although another has

# Every model has small tables that a few steps go through entirely, and that cost little.
_MIN_ROWS = 2048
_SHARE_OF_LARGEST = 1 / 10
_ALWAYS_LARGE = 1 << 24  # values


class UnreadWarner:
    """Warns at most once for one consumer. It never syncs with a device.

    Args:
        name: The consumer's name, or None for the consumer of a Publisher.
        tables: All tracked tables.

    Attributes:
        is_read: Whether a read has ever consumed the consumer's rows.
    """

    def __init__(self, name: str | None, tables: Iterable[Table]) -> None:
        self.is_read = False
        self._name = name
        largest = max(map(_size, tables), default=0)
        self._min_size = min(_SHARE_OF_LARGEST * largest, _ALWAYS_LARGE)
        self._has_warned = False

    def check(self, table: Table, saved_rows: int, writes: int, any_is_read: bool) -> None:
        """Warn if ``writes`` to a table since the last read have saved too many rows.

        ``any_is_read`` says whether some consumer of the tracker has ever been read.
        """
        is_ignored = any_is_read and not self.is_read
        max_writes = _MAX_WRITES_IF_IGNORED if is_ignored else _MAX_WRITES
        if self._has_warned or writes <= max_writes:
            return
        is_large = table.local_rows >= _MIN_ROWS and _size(table) >= self._min_size
        if not is_large or saved_rows < _MIN_SAVED_SHARE * table.local_rows:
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
