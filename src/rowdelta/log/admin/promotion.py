"""``promote``: moves a channel, but only to a commit that its replicas can open."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from rowdelta._utils.arguments import check_flag, checked_count
from rowdelta._utils.urls import StorageOptions
from rowdelta.errors import ArgumentError, FormatError, StreamError
from rowdelta.log.format.records import DATA, PROGRAMS, Commit, ProgramFile, data_name, program_name
from rowdelta.log.read import channels
from rowdelta.log.read.downloads import BadFileError, download
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage import programs
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import Url

logger = logging.getLogger(__name__)


def promote(
    url: Url,
    seq: int,
    channel: str = "stable",
    storage_options: StorageOptions = None,
    *,
    force: bool = False,
) -> int:
    """Point a channel at ``seq``, which may lie before its present one. Returns ``seq``.

    The channel's replicas go to that seq and no further. Retention keeps what leads up to it.

    It refuses a commit that they could not open: one with a missing or damaged file, or one that
    asks more of them than the channel's present commit does. To find damage, it reads the files
    that lead to ``seq`` and not to the present commit.

    Args:
        url: The log's directory or fsspec URL.
        seq: A commit that the log still holds.
        channel: Any text of up to 64 bytes. A channel is made by its first promotion.
        storage_options: Passed to fsspec.
        force: The replicas are ready for a commit that lacks one of the present programs, needs
            ``allow_native`` or the like, or has another model and no program.
    """
    seq = checked_count("seq", seq)
    channels.check_name(channel)
    check_flag("force", force)
    log = Log.at(url, storage_options)
    commit = _way_to(log, seq)[-1]
    present = _way_to_channel(log, channel)
    if present and not force:
        for obstacle in _new_demands(present[-1], commit):
            raise ArgumentError(
                f"the replicas of channel {channel!r}, which is at seq {present[-1].seq}, could "
                f"not open seq {seq}: {obstacle}. If they are ready for that, pass force=True."
            )
    _check_intact(log, seq, present)
    with log.writing():
        undo = channels.point(log, channel, commit.position)
        try:
            _way_to(log, seq)
        except (ArgumentError, FormatError) as error:
            undo()
            raise StreamError(f"retention deleted seq {seq} as it was being promoted") from error
    logger.info("%r: channel %r points at seq %d", log.url, channel, seq)
    return seq


def _way_to(log: Log, seq: int) -> Sequence[Commit]:
    """The commits that a new replica reads. Raises unless all of their files are there."""
    listing = log.nonempty_listing()
    listing.check_holds(seq)
    commits = Planner(log, listing).way_to(seq)
    needed = {data_name(file) for commit in commits for file in commit.files}
    needed.update(map(program_name, commits[-1].programs.values()))
    for folder in (DATA, PROGRAMS):
        needed.difference_update(f"{folder}/{name}" for name in log.names(folder))
    if needed:
        raise FormatError(f"{log.describe(min(needed))} is missing, and seq {seq} needs it")
    return commits


def _way_to_channel(log: Log, channel: str) -> Sequence[Commit]:
    """Empty if the channel is new or broken. A promotion is how a broken one is mended."""
    with contextlib.suppress(FormatError):
        if position := channels.position_of(log, channel):
            commits = Planner(log, log.listing()).way_to(position.seq)
            if commits[-1].position == position:
                return commits
    return ()


def _new_demands(present: Commit, commit: Commit) -> Iterator[str]:
    """Words for each reason why a replica that serves ``present`` may refuse ``commit``."""
    if not present.programs and commit.fingerprint != present.fingerprint:
        yield "it has another model, which does not fit the targets that they have brought"
    if (
        len(present.programs) == 1 < len(commit.programs)
        and programs.DEFAULT not in commit.programs
    ):
        yield f"it has the programs {sorted(commit.programs)}, so they must pick one"
    for name, old in present.programs.items():
        if name not in commit.programs:
            yield f"it has no program {name!r}"
        elif permission := _new_permission(old, commit.programs[name]):
            yield f"its program {name!r} needs {permission}"


def _new_permission(old: ProgramFile, new: ProgramFile) -> str | None:
    if new.compiled and not old.compiled:
        return "allow_native"
    if new.pickled and not old.pickled:
        return "allow_pickle"
    ops = sorted(set(new.custom_ops) - set(old.custom_ops))
    return f"allow_ops={ops}" if ops and not (old.compiled or old.pickled) else None


def _check_intact(log: Log, seq: int, proven: Sequence[Commit]) -> None:
    """Raise unless a new replica finds an intact way to ``seq``. It does not read ``proven``."""
    planner, intact = Planner(log, log.listing()), list(proven)
    while unread := [commit for commit in planner.way_to(seq) if commit not in intact]:
        for commit, files in zip(unread, download(log, unread), strict=True):
            try:
                for _ in files:  # a download checks the checksums
                    pass
            except BadFileError as error:  # an earlier snapshot may lead around it
                planner.reject(commit, error)
                break
            intact.append(commit)
    for file in planner.way_to(seq)[-1].programs.values():
        programs.read(log, file)
