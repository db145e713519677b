"""Remembers the commits whose data was unusable, so that a stuck reader does not fetch it again."""

import time
from typing import NamedTuple

from rowdelta.errors import DeltaError, FormatError, RowDeltaError
from rowdelta.log.log import BadFileError, Log
from rowdelta.log.records import Commit, data_name

_RETRY_SECONDS = 600  # the damage may have happened on the way, and not in the store
_MAX_ENTRIES = 64


class _Entry(NamedTuple):
    """Why a commit was unusable. It holds no exception, whose frames would hold rows."""

    commit: Commit
    kind: type[RowDeltaError]
    message: str
    file: str | None  # the one at fault; None if the files were intact and their contents wrong
    stamp: str | None
    time: float


class Quarantine:
    """A commit stays in it until the file at fault changes, and for ten minutes at most."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._entries: list[_Entry] = []

    def add(self, commit: Commit, error: FormatError | DeltaError) -> None:
        file = stamp = None
        if isinstance(error, BadFileError) and error.file is not None:
            file = data_name(error.file)
            stamp = self._log.stamp(file)
        entry = _Entry(commit, type(error), str(error), file, stamp, time.monotonic())
        self._entries = [entry, *self._entries][:_MAX_ENTRIES]

    def check(self, commit: Commit) -> None:
        """Raise what reading the commit would raise again."""
        entry = next((entry for entry in self._entries if entry.commit == commit), None)
        if entry is None or time.monotonic() - entry.time > _RETRY_SECONDS:
            return
        if entry.file is None or self._log.stamp(entry.file) == entry.stamp:
            raise entry.kind(entry.message)
