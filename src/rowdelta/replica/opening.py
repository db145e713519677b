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
from rowdelta.log.read.poller import LogPoller
from rowdelta.log.storage.log import Log
from rowdelta.replica.shared.control import Identity
from rowdelta.replica.shared.host import Host
from rowdelta.replica.shared.served_model import SharedServedModel
from rowdelta.replica.sync.program_loader import ProgramLoader
from rowdelta.replica.sync.served_model import ServedModel
from rowdelta.types import PathLike, Position

_POLL_SECONDS = 0.2
_WAIT_FOR_A_SYNC = 5.0  # seconds. A restarted worker serves while another fetches a snapshot.


def private_served_model(
    log: Log, program_loader: ProgramLoader, channel: str | None, timeout: float
) -> ServedModel:
    return ServedModel(_blank_target(log, program_loader, channel, timeout), timeout)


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


def shared_served_model(
    log: Log, program_loader: ProgramLoader, shared: PathLike, identity: Identity, timeout: float
) -> tuple[ServedModel, bool]:
    """Also returns whether to sync before serving."""

    def placeholder() -> Target:
        blank = _blank_target(log, program_loader, identity.channel, timeout)
        blank.program = None  # so that a rollout does not fill it: its memory is private
        return blank

    served_model = SharedServedModel(
        Host(shared, identity, timeout), program_loader, timeout, placeholder
    )
    position = served_model.position
    if position is None or not served_model.is_attached:
        return served_model, True
    if _contradicts(log, position):
        served_model.distrust(position)
        return served_model, True
    return served_model, served_model.wait_for_writer(_WAIT_FOR_A_SYNC)


def _contradicts(log: Log, position: Position) -> bool:
    """Whether another log has taken the URL. One that is empty or out of reach proves nothing."""
    try:
        record = log.record_if_present(position.seq)
        if record is None:
            return 0 < log.listing().head < position.seq
    except RowDeltaError:
        return False
    return record.position != position


def _blank_target(
    log: Log, program_loader: ProgramLoader, channel: str | None, timeout: float
) -> Target:
    return program_loader.build(program_loader.required_by(_first_commit(log, channel, timeout)))


def _first_commit(log: Log, channel: str | None, timeout: float) -> Commit:
    """The newest that can be reached. It waits for a trainer to start, or for a promotion."""
    poller, deadline = LogPoller(log, channel), monotonic() + timeout
    while not (sighting := poller.survey()).goal:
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
