"""The control file, which says what a host serves. All of its processes map it, and lock it.

ir/shared.md specifies its words and its *notes*, which are slots for checksummed text. The *turn*
word works like a sequence lock: it holds the *version*, which counts writes, and a ``WritePhase``.
"""

import enum
import mmap
import os
import struct
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import xxhash

from rowdelta import kernels
from rowdelta.errors import ArgumentError, StreamError, VersionError
from rowdelta.log.format.records import ProgramFile
from rowdelta.metrics import NUM_COUNTERS, Counters
from rowdelta.model.storage.packing import Quantize
from rowdelta.replica.shared.byte_locks import LockFile
from rowdelta.replica.shared.files import DeletedError, DirectoryFiles
from rowdelta.types import Position

_T = TypeVar("_T")

SHARED_FORMAT = 1
_NAME = "rowdelta.control"
_MAGIC = int.from_bytes(b"rowdelta", "little")

# The offsets of the byte locks. A lock has nothing to do with what the file holds at its offset.
JOINING, PRESENT, WRITER, LEADER, SIDES = range(5)  # SIDES is two bytes
PREPARED = 1024  # plus the number of a generation

# The indices of the 64-bit words in the first page. The four notes follow that page.
_MAGIC_WORD, _FORMAT, TURN, SIDE, GOAL, BEAT, UPCOMING, GENERATIONS, BOOT = range(9)
_COUNTERS_AT, _NOTES_AT, _NOTE_BYTES = 1024, 4096, 256 << 10
_STATES, _IDENTITY, _HEALTH = 0, 2, 3  # the states are two notes
_SIZE = _NOTES_AT + 4 * _NOTE_BYTES
_NOTE_HEADER = struct.Struct("<Qq")  # the hash of the note's text, and its length
_STATE = struct.Struct("<qqqq")  # version, generation, seq, and the length of the run id


class WritePhase(enum.IntEnum):
    """How far a write has got. It is the low two bits of the turn word."""

    OPEN = 0
    CLOSING = 1  # the writer waits for the readers to leave
    WRITING = 2


def phase_of(turn: int) -> int:
    return turn & 3


@dataclass(frozen=True)
class DirectoryIdentity:
    """What a directory follows, and how it holds the tables. Any secret in the URL is masked."""

    url: str
    channel: str | None
    program: str | None
    quantize: Quantize | None = None


@dataclass(frozen=True)
class CommitInfo:
    """The JSON about the served commit. ``layout`` is the checksum of the generation's layout."""

    program: ProgramFile
    time: float
    metadata: dict[str, Any] | None
    layout: str | None = None


class SharedState(NamedTuple):
    """One version of a directory: the generation in service, and the commit that it holds."""

    generation: int
    position: Position
    commit: CommitInfo


@dataclass(frozen=True)
class HealthReport:
    """The outcome of the last sync, and that of the last audit of a generation."""

    error: str | None = None  # the name of its class
    message: str = ""
    generation: int = 0
    damaged: list[str] = field(default_factory=list)


class ControlFile:
    """Maps the control file, and creates it if need be.

    Any process may add to the counters. Only the holder of ``WRITER`` changes anything else.
    """

    def __init__(self, files: DirectoryFiles) -> None:
        self._files = files
        self._path = files.path / _NAME
        try:
            descriptor = files.open(self._path)
        except OSError as error:
            raise ArgumentError(f"cannot use {files}: {error.strerror}") from error
        self.locks = LockFile(descriptor)
        with files.writing(_SIZE):
            self._inode = os.fstat(descriptor)
            os.posix_fallocate(descriptor, 0, _SIZE)  # it keeps what is there
            self._bytes = mmap.mmap(descriptor, _SIZE)
        self.words = memoryview(self._bytes)[:_COUNTERS_AT].cast("q")  # each access is atomic
        counters = np.frombuffer(self._bytes, np.int64, NUM_COUNTERS, _COUNTERS_AT)
        self.counters = _SharedCounters(counters)
        self._cached_state: tuple[int, SharedState | None] = -1, None

    def identity(self) -> DirectoryIdentity | None:
        """Return what the directory follows, or None if the file is new or damaged."""
        if self.words[_MAGIC_WORD] != _MAGIC:
            return None
        if self.words[_FORMAT] > SHARED_FORMAT:
            raise VersionError(
                f"{self._files} has format {self.words[_FORMAT]}, and this release reads "
                f"{SHARED_FORMAT}; upgrade rowdelta, or delete the directory"
            )
        return self._decode(_IDENTITY, DirectoryIdentity)

    def set_identity(self, identity: DirectoryIdentity) -> None:
        """Store the identity, and erase every byte of the old one, which may hold a password."""
        start = _NOTES_AT + _IDENTITY * _NOTE_BYTES
        self._bytes[start : start + _NOTE_BYTES] = bytes(_NOTE_BYTES)
        self._write(_IDENTITY, msgspec.json.encode(identity))

    def reset(self, identity: DirectoryIdentity) -> None:
        """Clear the file, but reuse no generation number: a forked child may still map one."""
        highest = self._highest_generation()
        self._bytes[:] = bytes(_SIZE)
        self.words[GENERATIONS] = highest
        self.set_identity(identity)
        self.words[_FORMAT] = SHARED_FORMAT
        self.words[_MAGIC_WORD] = _MAGIC

    def reset_unchecked_words(self, goal: int) -> None:
        """Give sane values to the words that no checksum covers, at a cold start."""
        self.words[SIDE], self.words[UPCOMING], self.words[GOAL] = 0, 0, goal
        self.words[GENERATIONS] = self._highest_generation()
        if min(self.counters.read()) < 0:
            self._bytes[_COUNTERS_AT:_NOTES_AT] = bytes(_NOTES_AT - _COUNTERS_AT)

    def check_not_deleted(self) -> None:
        """Raise if the file is gone. A new one would have other locks, and so a second writer."""
        if not self._path.exists() or not os.path.samestat(self._path.stat(), self._inode):
            raise DeletedError(
                f"{self._files} was deleted. What is mapped goes on serving, and gets no more "
                "commits; open the replica again."
            )

    @property
    def version(self) -> int:
        return self.words[TURN] >> 2

    def set_turn(self, version: int, phase: WritePhase) -> None:
        self.words[TURN] = version << 2 | phase

    def state(self) -> SharedState | None:
        """Return the served state, if any. No lock is needed: a write changes the other note."""
        while True:
            version, (last_version, state) = self.version, self._cached_state
            if version == last_version and state is not None:
                return state
            state = self.state_at(version)
            if self.version == version:
                self._cached_state = version, state
                return state

    def state_at(self, version: int) -> SharedState | None:
        text = self._read(_STATES + version % 2)
        if not text:
            return None
        its_version, generation, seq, length = _STATE.unpack_from(text)
        if its_version != version:
            return None
        run_id, commit = text[_STATE.size :][:length], text[_STATE.size + length :]
        position = Position(run_id.decode(), seq)
        return SharedState(generation, position, msgspec.json.decode(commit, type=CommitInfo))

    def set_state_at(self, version: int, state: SharedState | None) -> None:
        text = b""
        if state is not None:
            run_id = state.position.run_id.encode()
            header = _STATE.pack(version, state.generation, state.position.seq, len(run_id))
            text = header + run_id + msgspec.json.encode(state.commit)
        self._write(_STATES + version % 2, text)

    def drop_cached_state(self) -> None:
        """Forget the cached state. Versions may have been reused while this process was away."""
        self._cached_state = -1, None

    def health(self) -> HealthReport:
        return self._decode(_HEALTH, HealthReport) or HealthReport()

    def update_health(self, **changes: Any) -> None:
        old = self.health()
        if (new := replace(old, **changes)) != old:
            self._write(_HEALTH, msgspec.json.encode(new))

    def _highest_generation(self) -> int:
        stored = self.words[GENERATIONS]
        is_plausible = 0 <= stored < 1 << 32
        return max([stored if is_plausible else 0, *self._files.generation_numbers()])

    def _decode(self, note: int, kind: type[_T]) -> _T | None:
        text = self._read(note)
        return msgspec.json.decode(text, type=kind) if text else None

    def _read(self, note: int) -> bytes | None:
        """Return a note's text, or None if it is damaged or half written."""
        start = _NOTES_AT + note * _NOTE_BYTES + _NOTE_HEADER.size
        checksum, length = _NOTE_HEADER.unpack(self._bytes[start - _NOTE_HEADER.size : start])
        text = self._bytes[start : start + length]
        return text if xxhash.xxh3_64_intdigest(text) == checksum else None

    def _write(self, note: int, text: bytes) -> None:
        framed = _NOTE_HEADER.pack(xxhash.xxh3_64_intdigest(text), len(text)) + text
        if len(framed) > _NOTE_BYTES:
            raise StreamError(
                f"{self._files} holds at most {_NOTE_BYTES:,} bytes about a commit, and this one "
                f"has {len(framed):,}"
            )
        start = _NOTES_AT + note * _NOTE_BYTES
        self._bytes[start : start + len(framed)] = framed


class _SharedCounters(Counters):
    """Counters in the control file, which any process may add to atomically."""

    def __init__(self, counters: np.ndarray) -> None:
        self._shared = counters
        self.add((0, 0, 0, 0), (0, 0, 0, 0))  # or else the first request would load the kernel

    def read(self) -> list[int]:
        return self._shared.tolist()

    def add(self, indices: tuple[int, ...], amounts: tuple[int, ...]) -> None:
        kernels.cpu.counters.add(self._shared, indices, amounts)
