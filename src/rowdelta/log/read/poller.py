"""Finds the seq that a reader should go to, at a cost that does not grow with the log."""

import time
from typing import NamedTuple

from rowdelta.log.format.records import CHECKPOINTS, COMMITS, HINT, Listing, record_seqs
from rowdelta.log.read import channels
from rowdelta.log.read.plan import Records
from rowdelta.log.storage.log import SHORT_LOG_SEQS, Log
from rowdelta.types import Position

_MAX_LAG = 256  # further behind than this, a listing is a small part of the work
_MAX_PROBES = 8  # beyond the hint
_RELIST_SECONDS = 300  # a takeover that has skipped seqs may have died before it wrote the hint


class PollResult(NamedTuple):
    """What a LogPoller has found in a log."""

    listing: Listing  # after ``poll``, only the seqs from the reader's on, assumed to exist
    goal: int  # the head, or the channel's seq; 0 if there is none yet
    records: Records  # those that were read on the way
    pointer: Position | None = None  # the channel's position
    channel_error: str | None = None  # the error message, if the channel does not exist


class LogPoller:
    """Watches the head of a log, or one of its channels.

    ``poll`` trusts the hint about what the log holds. Every record is still checked as it is used,
    so a wrong hint leads to an error and never to a wrong state. After an error, call ``list_all``.
    """

    def __init__(self, log: Log, channel: str | None) -> None:
        self._log = log
        self._channel = channel
        self._last_listed = time.monotonic()
        self._hint: int | None = None  # as of the last poll
        self._false_hint: int | None = None  # one that a listing has shown to be wrong

    def list_all(self) -> PollResult:
        """Find the commit to sync to by listing the whole log."""
        pointer = channel_error = None
        if self._channel is not None:  # before the listing, which then has the channel's seq
            pointer = channels.position_of(self._log, self._channel)
            if pointer is None:
                channel_error = channels.missing(self._log, self._channel)
        listing = self._log.listing()
        self._last_listed = time.monotonic()
        if self._hint is not None and self._hint > listing.head:
            self._false_hint = self._hint
        goal = listing.head
        if self._channel is not None:
            goal = 0 if pointer is None else pointer.seq
        return PollResult(listing, goal, {}, pointer, channel_error)

    def poll(self, position: Position | None) -> PollResult | None:
        """Find the commit to sync to without listing the log, in two calls if nothing is new.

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

        self._hint = self._log.read_seq(HINT)
        head = position.seq
        if self._hint is not None and self._hint != self._false_hint:
            head = max(head, self._hint)
        found: Records = {}
        for _ in range(_MAX_PROBES):  # the hint is written after the record, or not at all
            following = self._log.record_if_present(head + 1)
            if following is None:
                return self._up_to(head, position, found, None)
            head += 1
            found[head, COMMITS] = following
        return None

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
