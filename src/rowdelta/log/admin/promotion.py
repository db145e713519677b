"""``promote``: moves a channel, but only to a commit that its replicas can open."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rowdelta._utils.arguments import check_flag, checked_count
from rowdelta.errors import ArgumentError, FormatError, StreamError
from rowdelta.log.format.records import PROGRAMS, Commit, ProgramFile, program_name
from rowdelta.log.read import channels
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage import data_files, programs
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import StorageOptions, Url
from rowdelta.specs import Position

logger = logging.getLogger(__name__)


class Promotion(NamedTuple):
    """How a channel has moved. ``before`` is None if it is new, or if its file was damaged."""

    before: int | None
    after: int
    is_new: bool

    def describe(self, channel: str) -> str:
        if self.is_new:
            return f"channel {channel!r} is created at seq {self.after}"
        if self.before is None:
            return f"channel {channel!r} was damaged, and now points at seq {self.after}"
        if self.before == self.after:
            return f"channel {channel!r} stays at seq {self.after}"
        return f"channel {channel!r} has moved from seq {self.before} to seq {self.after}"


def promote(
    url: Url,
    seq: int | None = None,
    channel: str = "stable",
    storage_options: StorageOptions = None,
    *,
    back: bool = False,
    force: bool = False,
) -> int:
    """Point a channel at ``seq``, which may lie before its present one, and return that seq.

    The channel's replicas go to that seq and no further. Retention keeps what leads up to it, and
    up to the channel's three previous positions. To find damage, this reads the files that lead to
    ``seq`` and not to the channel's present commit.

    Args:
        url: The log's directory or fsspec URL.
        seq: A commit that the log still holds.
        channel: Any text of up to 64 bytes. A channel is made by its first promotion.
        storage_options: Passed to fsspec.
        back: In place of ``seq``, undo the channel's last promotion. A second call undoes the one
            before that.
        force: Promote even if the commit lacks one of the present programs, newly needs
            ``allow_native`` or the like, or has another model and no program.

    Raises:
        ArgumentError: The log does not hold ``seq``, the channel has no previous position to go
            ``back`` to, or the commit needs ``force``.
        FormatError: A file that a new replica would need is missing or damaged.
    """
    check_flag("back", back)
    check_flag("force", force)
    if bool(back) == (seq is not None):
        raise ArgumentError("pass either seq or back=True")
    seq = None if back else checked_count("seq", seq)
    return move_channel(Log.at(url, storage_options), channel, seq, force).after


def move_channel(log: Log, channel: str, seq: int | None, force: bool) -> Promotion:
    """Do what ``promote`` does. A ``seq`` of None stands for the channel's previous position."""
    channels.check_name(channel)
    try:
        positions = channels.positions_of(log, channel)  # first, so that the listing has their seqs
        is_new = not positions
    except FormatError:  # a promotion to a seq is how a broken channel is mended
        if seq is None:
            raise
        positions, is_new = [], False
    planner = Planner(log, log.nonempty_listing())
    if seq is None:
        commit = _previous_commit(planner, channel, positions)
        seq, moved = commit.seq, positions[1:]
    else:
        commit = _find_commit(planner, seq)
        moved = positions if positions[:1] == [commit.position] else [commit.position, *positions]
    present = _path_to_channel(planner, positions[0]) if positions else ()
    if present and not force:
        for obstacle in _new_requirements(present[-1], commit):
            raise ArgumentError(
                f"the replicas of channel {channel!r}, which is at seq {present[-1].seq}, could "
                f"not open seq {seq}: {obstacle}. If they are ready for that, pass force=True."
            )
    _check_intact(planner, seq, present)
    with log.writing():
        undo = channels.point(log, channel, moved)
        try:
            _find_commit(Planner(log, log.nonempty_listing()), seq)
        except (ArgumentError, FormatError) as error:
            undo()
            raise StreamError(f"retention deleted seq {seq} as it was being promoted") from error
    promotion = Promotion(positions[0].seq if positions else None, seq, is_new)
    logger.info("%r: %s", log.url, promotion.describe(channel))
    return promotion


def _previous_commit(planner: Planner, channel: str, positions: Sequence[Position]) -> Commit:
    if not positions:
        raise ArgumentError(channels.missing(planner.log, channel))
    present, *previous = positions
    if not previous:
        raise ArgumentError(
            f"channel {channel!r} is at seq {present.seq}, and remembers no position before that; "
            "name a seq instead"
        )
    commit = _find_commit(planner, previous[0].seq)
    if commit.position != previous[0]:
        raise ArgumentError(
            f"channel {channel!r} was at seq {commit.seq} of run {previous[0].run_id}, and the log "
            "now has another run there; name a seq instead"
        )
    return commit


def _find_commit(planner: Planner, seq: int) -> Commit:
    """Return the commit at ``seq``. Raise unless every file that a new replica reads is there."""
    planner.listing.check_holds(seq)
    log, commits = planner.log, planner.way_to(seq)
    missing = set(log.missing_data_files(file for commit in commits for file in commit.files))
    stored = {f"{PROGRAMS}/{name}" for name in log.names(PROGRAMS)}
    missing |= set(map(program_name, commits[-1].programs.values())) - stored
    if missing:
        raise FormatError(f"{log.describe(min(missing))} is missing, and seq {seq} needs it")
    return commits[-1]


def _path_to_channel(planner: Planner, pointer: Position) -> Sequence[Commit]:
    """Return the commits that lead to a channel's position, or none if the way is broken."""
    with contextlib.suppress(FormatError):
        if (commits := planner.way_to(pointer.seq))[-1].position == pointer:
            return commits
    return ()


def _new_requirements(present: Commit, commit: Commit) -> Iterator[str]:
    """Yield each reason why a replica that serves ``present`` may refuse ``commit``."""
    if not present.programs and commit.fingerprint != present.fingerprint:
        yield "it has another model, which does not fit the targets that they have brought"
    has_more_programs = len(present.programs) == 1 < len(commit.programs)
    if has_more_programs and programs.DEFAULT not in commit.programs:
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


def _check_intact(planner: Planner, seq: int, proven: Sequence[Commit]) -> None:
    """Raise unless a new replica finds an intact way to ``seq``. ``proven`` is not read again."""
    intact, read = list(proven), functools.partial(data_files.read, planner.log)
    while unread := [commit for commit in planner.way_to(seq) if commit not in intact]:
        downloads = data_files.fetch_all([commit.files for commit in unread], read)
        for commit, files in zip(unread, downloads, strict=True):
            try:
                for _ in files:  # reading a file checks its checksum
                    pass
            except FormatError as error:  # an earlier snapshot may lead around it
                planner.reject(commit, error)
                break
            intact.append(commit)
    for file in planner.way_to(seq)[-1].programs.values():
        programs.read(planner.log, file)
