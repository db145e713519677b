"""Which of the processes that follow a shared directory does the work, and what the others do."""

import logging
import time

from rowdelta.replica.shared.byte_locks import poll
from rowdelta.replica.shared.control import LEADER, PREPARED, WRITER
from rowdelta.replica.shared.generation import Generation
from rowdelta.replica.shared.host import Host

logger = logging.getLogger(__name__)

_OVERDUE_INTERVALS, _OVERDUE_SECONDS = 5, 1.0
_MAX_PREPARING_SECONDS = 30.0


class Roles:
    """One follower is the *leader*, and syncs. The others stand by, and try for its lock.

    Every follower also locks a byte for the newest generation that it is ready to serve. So a
    writer can hold a swap back until none is left on an earlier one.
    """

    def __init__(self, host: Host) -> None:
        self.is_leader = False
        self._lock = host.lock
        self._holder = host.holder
        self._is_following = False
        self._prepared = 0

    @property
    def has_leader(self) -> bool:
        return self.is_leader or self._holder.others_hold(LEADER)

    def follow(self, interval: float, attached: Generation | None) -> bool:
        """Whether this process is to sync now. It steps in for a frozen or slower leader."""
        self._is_following = True
        self.note_prepared(0 if attached is None else attached.number)
        self.is_leader = self._holder.try_take(LEADER)
        if self.is_leader:
            return True
        is_overdue = self._lock.silence > _OVERDUE_INTERVALS * interval + _OVERDUE_SECONDS
        return is_overdue and not self._holder.others_hold(WRITER)

    def step_down(self) -> None:
        """After an error, which another process might not have."""
        self.is_leader = False
        self._holder.release(LEADER)

    def stop_following(self) -> None:
        self._is_following = False
        self.step_down()
        self._holder.release(PREPARED, self._prepared + 1)

    def is_prepared_for(self, generation: int) -> bool:
        return self._prepared >= generation

    def note_prepared(self, generation: int) -> None:
        newest = self._prepared = max(self._prepared, generation)
        if self._is_following:
            self._holder.share(PREPARED + newest)
        if newest:
            self._holder.release(PREPARED, newest)

    def wait_until_prepared(self, generation: int, timeout: float) -> None:
        """For the writer. A follower that is too late loads the program in its next request."""

        def are_prepared() -> bool:
            self._lock.beat()
            return not self._holder.others_hold(PREPARED, generation)

        self.note_prepared(generation)
        started = time.monotonic()
        if not poll(are_prepared, min(timeout, _MAX_PREPARING_SECONDS), longest_sleep=0.01):
            waited = time.monotonic() - started
            logger.warning("a follower has not loaded the new program after %.0f s", waited)
