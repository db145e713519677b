"""The thread that keeps a replica in sync, and the election of the follower that polls the log."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Protocol

from rowdelta._utils.locks import LONGEST_TIMEOUT, Signal

logger = logging.getLogger(__name__)

Condition = Callable[[], bool]

_MAX_BACKOFF = 25  # the longest wait after errors, in intervals
_WAKE_CHECK_SECONDS = 0.01


class LeaderElection(Protocol):
    """Picks the one process, of those that serve the same tables, that syncs with the log."""

    def try_lead(self, interval: float) -> bool:
        """Return whether this process is to sync now. A follower asks once in each interval."""

    def track_leader(self) -> None:
        """Catch up with what the leader has written, in place of a sync."""

    def step_down(self) -> None:
        """Let another process lead, since it might not meet the error that this one has met."""

    def leave(self) -> None:
        """Stop taking part. A follower's thread calls this last."""

    def rejoin(self) -> None:
        """Take part again in a forked child, which holds none of its parent's locks."""

    def heartbeat(self) -> None:
        """Show the other processes that a long write is making progress."""

    def wake_condition(self, has_new_commit: Condition | None) -> Condition | None:
        """Return the test that ends a follower's interval early, given the log's own test."""


class PrivateElection:
    """The ``LeaderElection`` of a replica that shares nothing, and so always leads."""

    def try_lead(self, interval: float) -> bool:
        return True

    def wake_condition(self, has_new_commit: Condition | None) -> Condition | None:
        return has_new_commit

    def _do_nothing(self) -> None:
        pass

    track_leader = step_down = leave = rejoin = heartbeat = _do_nothing


class Follower:
    """A thread that syncs a replica every ``interval`` seconds, and backs off after errors.

    Args:
        stand_by: Called in place of ``sync`` while another process leads.
        has_new_commit: A cheap test of the log, which ends an interval early.
    """

    def __init__(
        self,
        sync: Callable[[], object],
        stand_by: Callable[[], object],
        election: LeaderElection,
        interval: float,
        url: str,
        has_new_commit: Condition | None,
    ) -> None:
        self.interval = interval
        self.is_stopping = False
        self._sync = sync
        self._stand_by = stand_by
        self._election = election
        self._url = url
        self._should_wake = election.wake_condition(has_new_commit)
        self._changed = Signal()
        self._thread = threading.Thread(target=self._run, name="rowdelta-replica", daemon=True)
        self._thread.start()

    def stop(self, timeout: float) -> None:
        """Stop the thread, and wait at most ``timeout`` seconds for a sync that is under way."""
        self.is_stopping = True
        self._changed.notify()
        if threading.current_thread() is not self._thread:  # on_commit runs on that thread
            self._thread.join(min(timeout, LONGEST_TIMEOUT))

    def _run(self) -> None:
        try:
            self._follow()
        finally:
            self._election.leave()

    def _follow(self) -> None:
        wait, last_error = 0.0, None
        while not self._sleep(wait, may_wake_early=last_error is None):
            try:
                self._sync_or_stand_by()
            except Exception as error:  # the replica keeps it, for its status
                if repr(error) != last_error:
                    logger.warning("%r: cannot follow: %r", self._url, error)
                last_error = repr(error)
                wait = min(max(2 * wait, self.interval), _MAX_BACKOFF * self.interval)
                continue
            if last_error is not None:
                logger.info("%r: following again", self._url)
            wait, last_error = self.interval, None

    def _sync_or_stand_by(self) -> None:
        if not self._election.try_lead(self.interval):
            self._stand_by()
            return
        try:
            self._sync()
        except Exception:
            self._election.step_down()
            raise

    def _sleep(self, seconds: float, may_wake_early: bool) -> bool:
        """Wait until the next sync is due, and return whether to stop instead."""
        deadline, should_wake = time.monotonic() + seconds, self._should_wake
        while may_wake_early and should_wake is not None and seconds > _WAKE_CHECK_SECONDS:
            if self._changed.wait(lambda: self.is_stopping, _WAKE_CHECK_SECONDS) or should_wake():
                return self.is_stopping
            seconds = max(0.0, deadline - time.monotonic())
        return self._changed.wait(lambda: self.is_stopping, seconds)
