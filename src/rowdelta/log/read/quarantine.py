"""Remembers unusable commits, so that a stuck reader does not fetch them again at each poll."""

import contextlib
import time
from typing import NamedTuple

from rowdelta.errors import DeltaError, FormatError, RowDeltaError
from rowdelta.log.format.records import CHECKPOINTS, COMMITS, Commit, data_name, record_name
from rowdelta.log.read.downloads import BadFileError
from rowdelta.log.read.plan import Records
from rowdelta.log.storage.log import Log

_RETRY_SECONDS = 600  # the damage may have happened on the way, and not in the store
_MAX_ENTRIES = 64


class _QuarantinedCommit(NamedTuple):
    """An unusable commit and why. It keeps no exception, whose frames would keep rows alive."""

    commit: Commit
    kind: type[RowDeltaError]
    message: str
    file: str | None  # the one at fault; None if the files were intact and their contents wrong
    stamp: str | None
    time: float


class Quarantine:
    """Holds each unusable commit until the file at fault changes, or for ten minutes at most."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._entries: list[_QuarantinedCommit] = []
        self._records: Records = {}
        self._stamps: dict[str, str] = {}  # of the damaged records, by name
        self._records_time = 0.0

    def add(self, commit: Commit, error: FormatError | DeltaError) -> None:
        file = stamp = None
        if isinstance(error, BadFileError) and error.file is not None:
            file = data_name(error.file)
            stamp = self._log.stamp(file)
        entry = _QuarantinedCommit(commit, type(error), str(error), file, stamp, time.monotonic())
        self._entries = [entry, *self._entries][:_MAX_ENTRIES]

    def release_all(self) -> None:
        """Let every commit be tried again. A new target may fit one that the last did not."""
        self._entries = []

    def __contains__(self, commit: Commit) -> bool:
        """Return whether the commit has been found unusable. It may have been mended since."""
        return any(entry.commit == commit for entry in self._entries)

    def check(self, commit: Commit) -> None:
        """Raise the commit's earlier error, unless it is worth reading again."""
        entry = next((entry for entry in self._entries if entry.commit == commit), None)
        if entry is None or time.monotonic() - entry.time > _RETRY_SECONDS:
            return
        if entry.file is None or self._log.stamp(entry.file) == entry.stamp:
            raise entry.kind(entry.message)

    def keep_records(self, records: Records) -> None:
        """Cache the records that a reader has read before it got stuck."""
        if not self._records:
            self._records_time = time.monotonic()
        for (seq, folder), record in records.items():
            name = record_name(folder, seq)
            if isinstance(record, Commit) and folder == CHECKPOINTS:  # it may be written again
                continue
            if isinstance(record, FormatError) and name not in self._stamps:
                stamp = self._log.stamp(name)
                if stamp is None:  # it is missing, and may come yet
                    continue
                self._stamps[name] = stamp
            self._records[seq, folder] = record

    def forget_records(self) -> None:
        self._records, self._stamps = {}, {}

    def known_records(self, head: int) -> Records:
        """Return the cached records, unless a damaged one has changed or a new run has begun."""
        is_fresh = time.monotonic() - self._records_time <= _RETRY_SECONDS
        is_same = all(self._log.stamp(name) == stamp for name, stamp in self._stamps.items())
        if not (is_fresh and is_same):
            self.forget_records()
        if self._records and record_name(COMMITS, head) not in self._stamps:
            self._check_run(head)
        known: Records = {}
        for key, record in self._records.items():
            if isinstance(record, FormatError):  # raising it again would lengthen its traceback
                record = type(record)(str(record))
            known[key] = record
        return known

    def _check_run(self, head: int) -> None:
        """Drop the cache if the head is of an unknown run: the log may have been started anew."""
        runs = {record.run_id for record in self._records.values() if isinstance(record, Commit)}
        with contextlib.suppress(FormatError):
            newest = self._log.record(head)
            if newest.run_id in runs:
                self._records[head, COMMITS] = newest
                return
        self.forget_records()
