"""Channels: named pointers into a log."""

import functools
import urllib.parse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rowdelta import specs
from rowdelta._utils.arguments import check_type
from rowdelta.errors import ArgumentError, FormatError
from rowdelta.log.format.records import BASE_LOG_FORMAT, CHANNELS, checksum
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import StorageOptions, Url
from rowdelta.specs import Count, Position

MAX_NAME_BYTES = 64
MAX_PREVIOUS = 3  # the earlier positions that a channel remembers, and that retention keeps

_SUFFIX = ".json"
_MAX_FILE_BYTES = 4096


@dataclass(frozen=True)
class ChannelPosition:
    """A position as stored. ``checksum`` is the XXH3-128 of ``<run_id>/<seq>``."""

    run_id: str
    seq: Count
    checksum: str


@dataclass(frozen=True)
class ChannelPointer(ChannelPosition):
    """The contents of a channel's file. ``previous`` is where it has been, the latest first."""

    previous: list[ChannelPosition] = field(default_factory=list)
    format_version: int = BASE_LOG_FORMAT


def point(log: Log, channel: str, positions: Sequence[Position]) -> Callable[[], None]:
    """Write a channel's file, and return a function that undoes that. Both raise OSError.

    Args:
        positions: As ``positions_of`` returns them. Those beyond ``MAX_PREVIOUS`` are forgotten.
    """
    name = _file_name(channel)
    present, *earlier = positions
    previous = [ChannelPosition(*old, _checksum_of(old)) for old in earlier[:MAX_PREVIOUS]]
    pointer = ChannelPointer(*present, _checksum_of(present), previous)
    before = log.read_if_present(name, _MAX_FILE_BYTES)
    log.store.write(name, specs.encode(pointer).encode())
    if before is None:
        return functools.partial(log.store.remove, name)
    return functools.partial(log.store.write, name, before)


def drop_channel(url: Url, channel: str, storage_options: StorageOptions = None) -> None:
    """Delete a channel, so that retention can free the history that it has kept.

    Replicas that follow the channel then report that it is missing.

    Raises:
        ArgumentError: The log has no such channel.
    """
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
    """Return the position that a channel points at, or None if the log has no such channel."""
    return next(iter(positions_of(log, channel)), None)


def positions_of(log: Log, channel: str) -> list[Position]:
    """Return a channel's position and then its previous ones, or none if it does not exist."""
    name = _file_name(channel)
    data = log.read_if_present(name, _MAX_FILE_BYTES)
    if data is None:
        return []
    pointer = specs.decode(data, ChannelPointer, log.describe(name))
    positions = []
    for stored in (pointer, *pointer.previous):
        position = Position(stored.run_id, stored.seq)
        if stored.checksum != _checksum_of(position):
            raise FormatError(f"{log.describe(name)} is damaged: it fails its checksum")
        positions.append(position)
    return positions


def missing(log: Log, channel: str) -> str:
    """Return the error message for a channel that does not exist."""
    others = names(log)
    hint = f"it has {others}" if others else "rowdelta promote makes one"
    return f"{log.url!r} has no channel {channel!r}; {hint}"


def _file_name(channel: str) -> str:
    return f"{CHANNELS}/{urllib.parse.quote(channel, safe='')}{_SUFFIX}"


def _checksum_of(position: Position) -> str:
    return checksum(f"{position.run_id}/{position.seq}".encode())
