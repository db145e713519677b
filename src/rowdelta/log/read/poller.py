"""Finds the seq that a reader should go to, at a cost that does not grow with the log.

No file names the head, since GCS and R2 take only one write a second to a name. A reader looks for
the records after its own, until one is missing. That is the head, unless the log has a gap there:

1. A takeover that has skipped seqs ends the old run with an empty delta that has no writer.
2. Retention raises the log's floor before it leaves a gap.
3. Lost records leave no such sign, so each poll also looks at one seq beyond the missing one.
"""

import functools
import itertools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from rowdelta._utils.worker import prefetched
from rowdelta.log.format.records import (
    CHECKPOINTS,
    COMMITS,
    Commit,
    Listing,
    record_name,
    record_seqs,
)
from rowdelta.log.read import channels
from rowdelta.log.read.plan import Records
from rowdelta.log.storage.log import SHORT_LOG_SEQS, Log
from rowdelta.types import Position

_MAX_LAG = 256  # further behind than this, a listing is a small part of the work
_SHORT_LAG = 4  # up to here, a search reads one record at a time
_READS_AT_ONCE = 16
_LOOKAHEADS = [2**power for power in range(1, 11)]  # seqs beyond the head; polls take turns
_RELIST_SECONDS = 300  # for a gap that no poll has noticed


class PollResult(NamedTuple):
    """What a LogPoller has found in a log."""

    listing: Listing  # after ``poll``, only the seqs from the reader's on, assumed to exist
    goal: int  # the head, or the channel's seq; 0 if there is none yet
    records: Records  # those that were read on the way
    pointer: Position | None = None  # the channel's position
    channel_error: str | None = None  # the error message, if the channel does not exist


class LogPoller:
    """Watches the head of a log, or one of its channels.

    ``poll`` assumes that the records between those it has read exist. Each is checked as it is
    used, so a gap leads to an error and never to a wrong state. After an error, call ``list_all``.
    """

    def __init__(self, log: Log, channel: str | None) -> None:
        self._log = log
        self._channel = channel
        self._last_listed = time.monotonic()
        self._floor = 0  # as of the last poll
        self._false_floor = 0  # one that a listing has shown to lie beyond the head
        self._head = 0  # as of the last poll
        self._lookaheads = itertools.cycle(_LOOKAHEADS)

    def list_all(self) -> PollResult:
        """Find the commit to sync to by listing the whole log."""
        pointer = channel_error = None
        if self._channel is not None:  # before the listing, which then has the channel's seq
            pointer = channels.position_of(self._log, self._channel)
            if pointer is None:
                channel_error = channels.missing(self._log, self._channel)
        listing = self._log.listing()
        self._last_listed = time.monotonic()
        if self._floor > listing.head:
            self._false_floor = self._floor
        goal = listing.head
        if self._channel is not None:
            goal = 0 if pointer is None else pointer.seq
        return PollResult(listing, goal, {}, pointer, channel_error)

    def poll(self, position: Position | None) -> PollResult | None:
        """Find the commit to sync to without listing the log.

        Returns:
            None if ``list_all`` is needed.
        """
        if position is None or time.monotonic() - self._last_listed > _RELIST_SECONDS:
            return None
        if self._channel is not None:
            pointer = channels.position_of(self._log, self._channel)
            return None if pointer is None else self._up_to(pointer.seq, position, {}, pointer)
        if position.seq <= SHORT_LOG_SEQS:
            return None

        found: Records = {}
        last = self._last_record(position.seq, found)
        if last is None or self._has_gap_after(last):
            return None
        return self._up_to(last.seq, position, found, None)

    def _last_record(self, start: int, found: Records) -> Commit | None:
        """Return a record from ``start`` on that has no next one. All it reads go into ``found``.

        Returns None if the reader is far behind, or if its own record has gone.
        """
        last: Commit | None = None
        present, missing = start, None
        while missing != present + 1:
            if present - start > _MAX_LAG:
                return None
            seqs = _seqs_to_try(start, present, missing)
            for seq, record in zip(seqs, self._records_if_present(seqs), strict=True):
                if record is None:
                    missing = seq
                    break
                present, last = seq, record
                found[seq, COMMITS] = record
        # The reader's own record is read last, since retention deletes the oldest first.
        if last is None and (last := self._log.record_if_present(start)) is not None:
            found[start, COMMITS] = last
        return last

    def _records_if_present(self, seqs: Sequence[int]) -> list[Commit | None]:
        if len(seqs) == 1:  # as in most polls, which need no thread
            return [self._log.record_if_present(seqs[0])]
        reads = [(functools.partial(self._log.record_if_present, seq), 0) for seq in seqs]
        return list(prefetched(reads, _READS_AT_ONCE))

    def _has_gap_after(self, last: Commit) -> bool:
        """Return whether there is a sign of later commits, though the next one was missing."""
        if last.resumes is not None and last.writer is None:
            return True
        self._floor = self._log.floor()
        if self._floor > last.seq and self._floor != self._false_floor:
            return True
        if last.seq != self._head:
            self._head, self._lookaheads = last.seq, itertools.cycle(_LOOKAHEADS)
        # A writer may have got that far just now, but then the next record is there too.
        return self._exists(last.seq + next(self._lookaheads)) and not self._exists(last.seq + 1)

    def _exists(self, seq: int) -> bool:
        return self._log.read_if_present(record_name(COMMITS, seq), 1) is not None

    def _up_to(
        self, goal: int, position: Position, records: Records, pointer: Position | None
    ) -> PollResult | None:
        lag = goal - position.seq
        if not 0 <= lag <= _MAX_LAG:
            return None
        checkpoints = record_seqs(self._log.names(CHECKPOINTS)) if lag > 1 else []
        ahead = [seq for seq in checkpoints if position.seq < seq <= goal]
        listing = Listing(list(range(position.seq, goal + 1)), ahead)
        return PollResult(listing, goal, records, pointer)


def _seqs_to_try(start: int, present: int, missing: int | None) -> Sequence[int]:
    """Return the seqs that a search for the head reads next, all at once.

    Their distance from ``start`` doubles until one is ``missing``. Then they divide the range that
    is left, between that one and the highest that is ``present``.
    """
    if missing is not None:
        step = math.ceil((missing - present) / _READS_AT_ONCE)
        return range(present + step, missing, step)
    doubling = [start + 2**power for power in range(_MAX_LAG.bit_length() + 1)]
    ahead = [seq for seq in doubling if seq > present]
    return ahead[:1] if present - start < _SHORT_LAG else ahead
