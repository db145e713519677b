"""The control file, which says what a host serves. All of its processes map it, and lock it."""

import enum
import mmap
import os
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import xxhash

from rowdelta import kernels
from rowdelta.errors import ArgumentError, StreamError, VersionError
from rowdelta.log.format.records import ProgramFile
from rowdelta.metrics import NUM_COUNTERS, Counters
from rowdelta.replica.shared.byte_locks import LockFile
from rowdelta.replica.shared.folder import DeletedError, Folder
from rowdelta.types import Position

_T = TypeVar("_T")

SHARED_FORMAT = 1
_NAME = "rowdelta.control"
_MAGIC = int.from_bytes(b"rowdelta", "little")

# The bytes that are locked. They have nothing to do with what the file holds there.
JOINING, PRESENT, WRITER, LEADER, SIDES = range(5)  # SIDES is two bytes
PREPARED = 1024  # plus the number of a generation

# The first page holds 64-bit words, and each of the others belongs to a note.
_MAGIC_WORD, _FORMAT, TURN, SIDE, GOAL, BEAT, UPCOMING, GENERATIONS, BOOT = range(9)
_COUNTERS_AT, _NOTES_AT, _NOTE_BYTES = 1024, 4096, 256 << 10
_STATES, _IDENTITY, _REPORT = 0, 2, 3  # the states are two notes
_SIZE = _NOTES_AT + 4 * _NOTE_BYTES
_SEAL = struct.Struct("<Qq")  # of a note: the hash of its text, and its length
_STATE = struct.Struct("<qqqq")  # version, generation, seq, and the length of the run id


class Phase(enum.IntEnum):
    """The low two bits of the turn. The others are the version, which counts the writes."""

    OPEN = 0
    CLOSING = 1  # the writer waits for the readers to leave
    WRITING = 2


def phase_of(turn: int) -> int:
    return turn & 3


def version_of(turn: int) -> int:
    return turn >> 2


@dataclass(frozen=True)
class Identity:
    """What a directory follows. The URL has a mask in place of any secret."""

    url: str
    channel: str | None
    program: str | None


@dataclass(frozen=True)
class Details:
    """Of the commit that is served. ``layout`` is the checksum of its generation's file."""

    program: ProgramFile
    time: float
    metadata: dict[str, Any] | None
    layout: str | None = None


class State(NamedTuple):
    """What a generation's weights hold."""

    generation: int
    position: Position
    details: Details


@dataclass(frozen=True)
class Report:
    """The outcome of the last sync, and that of the last audit of a generation."""

    error: str | None = None  # the name of its class
    message: str = ""
    generation: int = 0
    damaged: list[str] = field(default_factory=list)


class Control:
    """Makes the file if need be. Only the holder of ``WRITER`` changes more than the tallies.

    Attributes:
        words: Each is read and written in one instruction.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._path = folder.path / _NAME
        try:
            descriptor = folder.open(self._path)
        except OSError as error:
            raise ArgumentError(f"cannot use {folder}: {error.strerror}") from error
        self.locks = LockFile(descriptor)
        with folder.writing(_SIZE):
            self._inode = os.fstat(descriptor)
            os.posix_fallocate(descriptor, 0, _SIZE)  # it keeps what is there
            self._bytes = mmap.mmap(descriptor, _SIZE)
        self.words = memoryview(self._bytes)[:_COUNTERS_AT].cast("q")
        counters = np.frombuffer(self._bytes, np.int64, NUM_COUNTERS, _COUNTERS_AT)
        self.counters = _SharedTallies(counters)
        self._last_read: tuple[int, State | None] = -1, None

    def identity(self) -> Identity | None:
        """None if the file is new, or damaged."""
        if self.words[_MAGIC_WORD] != _MAGIC:
            return None
        if self.words[_FORMAT] > SHARED_FORMAT:
            raise VersionError(
                f"{self._folder} has format {self.words[_FORMAT]}, and this release reads "
                f"{SHARED_FORMAT}; upgrade rowdelta, or delete the directory"
            )
        return self._decode(_IDENTITY, Identity)

    def set_identity(self, identity: Identity) -> None:
        """Replace the note, and leave no byte of the old one behind."""
        start = _NOTES_AT + _IDENTITY * _NOTE_BYTES
        self._bytes[start : start + _NOTE_BYTES] = bytes(_NOTE_BYTES)
        self._write(_IDENTITY, msgspec.json.encode(identity))

    def start_over(self, identity: Identity) -> None:
        """No generation's number is used again, as a forked child may still map that one."""
        highest = self._highest_generation()
        self._bytes[:] = bytes(_SIZE)
        self.words[GENERATIONS] = highest
        self.set_identity(identity)
        self.words[_FORMAT] = SHARED_FORMAT
        self.words[_MAGIC_WORD] = _MAGIC

    def reset_unchecked_words(self, goal: int) -> None:
        """For a cold start: no checksum covers these, so give them values that make sense."""
        self.words[SIDE], self.words[UPCOMING], self.words[GOAL] = 0, 0, goal
        self.words[GENERATIONS] = self._highest_generation()
        if min(self.counters.read()) < 0:
            self._bytes[_COUNTERS_AT:_NOTES_AT] = bytes(_NOTES_AT - _COUNTERS_AT)

    def check_still_there(self) -> None:
        """A new file under its name would have other locks, and so another writer."""
        if not self._path.exists() or not os.path.samestat(self._path.stat(), self._inode):
            raise DeletedError(
                f"{self._folder} was deleted. What is mapped goes on serving, and gets no more "
                "commits; open the replica again."
            )

    @property
    def version(self) -> int:
        return version_of(self.words[TURN])

    def set_turn(self, version: int, phase: Phase) -> None:
        self.words[TURN] = version << 2 | phase

    def state(self) -> State | None:
        """None if there is none. It takes no lock: a write changes only the next version's note."""
        while True:
            version, (last_version, state) = self.version, self._last_read
            if version == last_version and state is not None:
                return state
            state = self.state_at(version)
            if self.version == version:
                self._last_read = version, state
                return state

    def state_at(self, version: int) -> State | None:
        text = self._read(_STATES + version % 2)
        if not text:
            return None
        its_version, generation, seq, length = _STATE.unpack_from(text)
        if its_version != version:
            return None
        run_id, details = text[_STATE.size :][:length], text[_STATE.size + length :]
        position = Position(run_id.decode(), seq)
        return State(generation, position, msgspec.json.decode(details, type=Details))

    def set_state_at(self, version: int, state: State | None) -> None:
        text = b""
        if state is not None:
            run_id = state.position.run_id.encode()
            head = _STATE.pack(version, state.generation, state.position.seq, len(run_id))
            text = head + run_id + msgspec.json.encode(state.details)
        self._write(_STATES + version % 2, text)

    def forget_reads(self) -> None:
        """Versions may have been used again while this process was not present."""
        self._last_read = -1, None

    def report(self) -> Report:
        return self._decode(_REPORT, Report) or Report()

    def set_report(self, report: Report) -> None:
        if report != self.report():
            self._write(_REPORT, msgspec.json.encode(report))

    def _highest_generation(self) -> int:
        is_believable = 0 <= self.words[GENERATIONS] < 1 << 32
        return max([self.words[GENERATIONS] if is_believable else 0, *self._folder.generations()])

    def _decode(self, note: int, kind: type[_T]) -> _T | None:
        text = self._read(note)
        return msgspec.json.decode(text, type=kind) if text else None

    def _read(self, note: int) -> bytes | None:
        """None if it is damaged, or half written."""
        start = _NOTES_AT + note * _NOTE_BYTES + _SEAL.size
        checksum, length = _SEAL.unpack(self._bytes[start - _SEAL.size : start])
        text = self._bytes[start : start + length]
        return text if xxhash.xxh3_64_intdigest(text) == checksum else None

    def _write(self, note: int, text: bytes) -> None:
        sealed = _SEAL.pack(xxhash.xxh3_64_intdigest(text), len(text)) + text
        if len(sealed) > _NOTE_BYTES:
            raise StreamError(
                f"{self._folder} holds at most {_NOTE_BYTES:,} bytes about a commit, and this one "
                f"has {len(sealed):,}"
            )
        start = _NOTES_AT + note * _NOTE_BYTES
        self._bytes[start : start + len(sealed)] = sealed


class _SharedTallies(Counters):
    """Any process may add to them."""

    def __init__(self, counters: np.ndarray) -> None:
        self._shared = counters
        self.add((0, 0, 0, 0), (0, 0, 0, 0))  # or else the first request would load the kernel

    def read(self) -> list[int]:
        return self._shared.tolist()

    def add(self, indices: tuple[int, ...], amounts: tuple[int, ...]) -> None:
        kernels.cpu.counters.add(self._shared, indices, amounts)
