"""What ``Replica.open`` waits for: a commit that names the program to build."""

from time import monotonic, sleep

from rowdelta.errors import FormatError, StreamError
from rowdelta.log.log import Log
from rowdelta.log.lookout import Lookout
from rowdelta.log.plan import Planner
from rowdelta.log.records import Commit

_POLL_SECONDS = 0.2


def first_commit(log: Log, channel: str | None, timeout: float) -> Commit:
    """The newest that can be reached. It waits for a trainer to start, or for a promotion."""
    lookout, deadline = Lookout(log, channel), monotonic() + timeout
    while not (sighting := lookout.survey()).goal:
        remaining = deadline - monotonic()
        if remaining <= 0:
            absence = sighting.complaint or f"{log.url!r} has no commit"
            raise StreamError(f"after {timeout:g} s, {absence}")
        sleep(min(_POLL_SECONDS, remaining))

    planner = Planner(log, sighting.listing)
    record = planner.record(sighting.goal)
    if not isinstance(record, FormatError):
        return record
    commits = planner.plan(sighting.goal).commits
    if not commits:
        raise record
    return commits[-1]
