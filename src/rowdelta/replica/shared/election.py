"""Leader election among the processes that follow one shared directory."""

from rowdelta.replica.shared.control import LEADER, UPCOMING, WRITER
from rowdelta.replica.shared.served_model import SharedServedModel
from rowdelta.replica.sync.follower import Action, Condition, LeaderElection

# The leader is overdue once no writer has had a heartbeat for so many intervals, plus seconds.
_OVERDUE_INTERVALS, _OVERDUE_SECONDS = 5, 1.0


class SharedElection(LeaderElection):
    """The election in a shared directory: the follower with the ``LEADER`` lock syncs.

    The others try for that lock in each interval, and sync without it while a frozen or slower
    leader is overdue.
    """

    def __init__(self, served: SharedServedModel) -> None:
        self._served = served
        self._directory = served.directory
        self._control = served.directory.control
        self._is_leader = False
        self._last_seen = 0, 0  # the version and the upcoming generation, in the last round

    def run_round(self, interval: float, sync: Action, stand_by: Action) -> None:
        if not self._try_lead(interval):
            stand_by()
            return
        try:
            sync()
        except Exception:
            self._step_down()  # another process might not meet this error
            raise

    def wake_condition(self, has_new_commit: Condition | None) -> Condition:
        def should_wake() -> bool:
            version, upcoming = self._last_seen
            if self._control.words[UPCOMING] not in (0, upcoming):
                return True
            if self._is_leader:
                return has_new_commit is not None and has_new_commit()
            return self._control.version != version

        return should_wake

    def leave(self) -> None:
        self._step_down()
        self._directory.prepared.release()

    def _try_lead(self, interval: float) -> bool:
        directory = self._directory
        self._last_seen = self._control.version, self._control.words[UPCOMING]
        directory.prepared.hold(self._served.generation_number)
        self._is_leader = directory.owner.try_take(LEADER)
        if self._is_leader:
            return True
        is_overdue = directory.lock.heartbeat_age > _OVERDUE_INTERVALS * interval + _OVERDUE_SECONDS
        return is_overdue and not directory.owner.others_hold(WRITER)

    def _step_down(self) -> None:
        self._is_leader = False
        self._directory.owner.release(LEADER)
