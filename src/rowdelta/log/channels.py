"""Channels: named pointers into a log, and ``promote``, which moves them."""

import logging
import urllib.parse
from dataclasses import dataclass

from rowdelta import specs
from rowdelta.arguments import check_type, checked_count
from rowdelta.errors import ArgumentError, FormatError, StreamError
from rowdelta.log.log import Log
from rowdelta.log.plan import Planner
from rowdelta.log.records import (
    CHANNELS,
    DATA,
    LOG_FORMAT,
    PROGRAMS,
    checksum,
    data_name,
    program_name,
)
from rowdelta.log.store import StorageOptions, Url
from rowdelta.specs import Count
from rowdelta.types import Position

logger = logging.getLogger(__name__)

MAX_NAME_BYTES = 64

_SUFFIX = ".json"
_MAX_FILE_BYTES = 4096


@dataclass(frozen=True)
class Pointer:
    """A channel's file. ``checksum`` is the XXH3-128 of ``<run_id>/<seq>``."""

    run_id: str
    seq: Count
    checksum: str
    format_version: int = LOG_FORMAT


def promote(
    url: Url, seq: int, channel: str = "stable", storage_options: StorageOptions = None
) -> int:
    """Point a channel at ``seq``, which may lie before its present one. Returns ``seq``.

    The channel's replicas go to that seq and no further. Retention keeps what leads up to it.

    Args:
        url: The log's directory or fsspec URL.
        seq: A commit that the log still holds.
        channel: Any text of up to 64 bytes. A channel is made by its first promotion.
        storage_options: Passed to fsspec.
    """
    seq = checked_count("seq", seq)
    check_name(channel)
    log = Log.at(url, storage_options)
    position = _reachable(log, seq)
    pointer = Pointer(*position, _checksum_of(position))
    name = _file_name(channel)
    before = log.read_if_present(name, _MAX_FILE_BYTES)
    with log.writing():
        log.store.write(name, specs.encode(pointer).encode())
        try:
            _reachable(log, seq)
        except (ArgumentError, FormatError) as error:
            if before is None:
                log.store.remove(name)
            else:
                log.store.write(name, before)
            raise StreamError(f"retention deleted seq {seq} as it was being promoted") from error
    logger.info("%r: channel %r points at seq %d", log.url, channel, seq)
    return seq


def drop_channel(url: Url, channel: str, storage_options: StorageOptions = None) -> None:
    """Delete a channel, so that retention can free what it has kept. Its replicas then say so."""
    check_name(channel)
    log = Log.at(url, storage_options)
    if channel not in names(log):
        raise ArgumentError(missing(log, channel))
    with log.writing():
        log.store.remove(_file_name(channel))


def check_name(channel: str) -> None:
    check_type("channel", channel, str, "a string")
    if not 0 < len(channel.encode(errors="replace")) <= MAX_NAME_BYTES or not channel.isprintable():
        raise ArgumentError(
            f"channel must be 1 to {MAX_NAME_BYTES} bytes of printable text, not {channel!r}"
        )


def names(log: Log) -> list[str]:
    found = []
    for file in log.names(CHANNELS):
        channel = urllib.parse.unquote(file.removesuffix(_SUFFIX))
        if _file_name(channel) == f"{CHANNELS}/{file}":
            found.append(channel)
    return found


def position_of(log: Log, channel: str) -> Position | None:
    """None if the log has no such channel."""
    name = _file_name(channel)
    data = log.read_if_present(name, _MAX_FILE_BYTES)
    if data is None:
        return None
    pointer = specs.decode(data, Pointer, log.describe(name))
    position = Position(pointer.run_id, pointer.seq)
    if pointer.checksum != _checksum_of(position):
        raise FormatError(f"{log.describe(name)} is damaged: it fails its checksum")
    return position


def missing(log: Log, channel: str) -> str:
    """Words for a channel that does not exist."""
    others = names(log)
    hint = f"it has {others}" if others else "rowdelta promote makes one"
    return f"{log.url!r} has no channel {channel!r}; {hint}"


def _file_name(channel: str) -> str:
    return f"{CHANNELS}/{urllib.parse.quote(channel, safe='')}{_SUFFIX}"


def _checksum_of(position: Position) -> str:
    return checksum(f"{position.run_id}/{position.seq}".encode())


def _reachable(log: Log, seq: int) -> Position:
    """Raises unless all files are there that a new replica would need."""
    listing = log.nonempty_listing()
    listing.check_holds(seq)
    commits = Planner(log, listing).way_to(seq)
    needed = {data_name(file) for commit in commits for file in commit.files}
    needed.update(map(program_name, commits[-1].programs.values()))
    for folder in (DATA, PROGRAMS):
        needed.difference_update(f"{folder}/{name}" for name in log.names(folder))
    if needed:
        raise FormatError(f"{log.describe(min(needed))} is missing, and seq {seq} needs it")
    return commits[-1].position
