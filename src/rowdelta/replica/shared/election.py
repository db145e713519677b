"""Leader election among the processes that follow one shared directory."""

import functools

from rowdelta.replica.shared.control import LEADER, UPCOMING, WRITER
from rowdelta.replica.shared.served_model import SharedServedModel
from rowdelta.replica.sync.follower import Condition

# The leader is overdue once no writer has had a heartbeat for so many intervals, plus seconds.
_OVERDUE_INTERVALS, _OVERDUE_SECONDS = 5, 1.0


class SharedElection:
    """The ``LeaderElection`` of a shared directory: the follower with the ``LEADER`` lock syncs.

    The others try for that lock in each interval, and sync without it while a frozen or slower
    leader is overdue.
    """

    def __init__(self, served: SharedServedModel) -> None:
        self._served = served
        self._directory = served.directory
        self._control = served.directory.control
        self._is_leader = False
        self._last_seen = 0, 0  # the version and the upcoming generation, at the last try_lead

    def try_lead(self, interval: float) -> bool:
        directory = self._directory
        self._last_seen = self._control.version, self._control.words[UPCOMING]
        directory.prepared.hold(self._served.generation_number)
        self._is_leader = directory.owner.try_take(LEADER)
        if self._is_leader:
            return True
        is_overdue = directory.lock.heartbeat_age > _OVERDUE_INTERVALS * interval + _OVERDUE_SECONDS
        return is_overdue and not directory.owner.others_hold(WRITER)

    def track_leader(self) -> None:
        self._served.preload()
        self._served.current_target()

    def step_down(self) -> None:
        self._is_leader = False
        self._directory.owner.release(LEADER)

    def leave(self) -> None:
        self.step_down()
        self._directory.prepared.release()

    def rejoin(self) -> None:
        self._directory.join()
        self._is_leader = False

    def heartbeat(self) -> None:
        if self._directory.lock.is_writer:
            self._directory.lock.heartbeat()

    def wake_condition(self, has_new_commit: Condition | None) -> Condition:
        return functools.partial(self._should_wake, has_new_commit)

    def _should_wake(self, has_new_commit: Condition | None) -> bool:
        version, upcoming = self._last_seen
        if self._control.words[UPCOMING] not in (0, upcoming):
            return True
        if self._is_leader:
            return has_new_commit is not None and has_new_commit()
        return self._control.version != version
