"""The first target of ``Replica.open``: from a commit that names a program, or from a directory."""

import os
from time import monotonic, sleep

import torch

from rowdelta._utils.arguments import check_path
from rowdelta.delta.apply import Target
from rowdelta.errors import ArgumentError, FormatError, RowDeltaError, StreamError
from rowdelta.ir import arguments
from rowdelta.log.format.records import Commit
from rowdelta.log.read.plan import Planner
from rowdelta.log.read.poller import Lookout
from rowdelta.log.storage.log import Log
from rowdelta.replica.shared.control import Identity
from rowdelta.replica.shared.host import Host
from rowdelta.replica.shared.served_model import SharedSeat
from rowdelta.replica.sync.program_loader import Workshop
from rowdelta.replica.sync.served_model import Seat
from rowdelta.types import PathLike, Position

_POLL_SECONDS = 0.2
_WAIT_FOR_A_SYNC = 5.0  # seconds. A restarted worker serves while another fetches a snapshot.


def private_seat(log: Log, workshop: Workshop, channel: str | None, timeout: float) -> Seat:
    return Seat(_blank_target(log, workshop, channel, timeout), timeout)


def check_shareable(shared: PathLike, device: torch.device | str | None) -> None:
    check_path("shared", shared)
    if not os.fspath(shared):
        raise ArgumentError("shared must not be empty")
    names_a_gpu = str(device).startswith("cuda")  # so that this is said also where there is none
    if names_a_gpu or (device is not None and arguments.usable_device(device).type != "cpu"):
        raise ArgumentError(
            f"shared is for tables in host memory, and device is {str(device)!r}. On a GPU, open "
            "one replica for each device, without shared, and call it from several threads."
        )


def shared_seat(
    log: Log, workshop: Workshop, shared: PathLike, identity: Identity, timeout: float
) -> tuple[Seat, bool]:
    """Also returns whether to sync before serving."""

    def placeholder() -> Target:
        blank = _blank_target(log, workshop, identity.channel, timeout)
        blank.program = None  # so that a rollout does not fill it: its memory is private
        return blank

    seat = SharedSeat(Host(shared, identity, timeout), workshop, timeout, placeholder)
    position = seat.position
    if position is None or not seat.is_attached:
        return seat, True
    if _contradicts(log, position):
        seat.distrust(position)
        return seat, True
    return seat, seat.wait_for_writer(_WAIT_FOR_A_SYNC)


def _contradicts(log: Log, position: Position) -> bool:
    """Whether another log has taken the URL. One that is empty or out of reach proves nothing."""
    try:
        record = log.record_if_present(position.seq)
        if record is None:
            return 0 < log.listing().head < position.seq
    except RowDeltaError:
        return False
    return record.position != position


def _blank_target(log: Log, workshop: Workshop, channel: str | None, timeout: float) -> Target:
    return workshop.build(workshop.required_by(_first_commit(log, channel, timeout)))


def _first_commit(log: Log, channel: str | None, timeout: float) -> Commit:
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
