"""Records: the small files that say what a commit holds, and so make it visible."""

import re
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import xxhash

from rowdelta import specs
from rowdelta.errors import ArgumentError, FormatError
from rowdelta.specs import Count, Schema
from rowdelta.types import Position

LOG_FORMAT = 2  # of records and data files. A .pt2 has a version of its own.

COMMITS, CHECKPOINTS, DATA = "commits", "checkpoints", "data"
FOLDERS = (COMMITS, CHECKPOINTS, DATA)  # records first: deleted in this order, none outlives data
PROGRAMS, CHANNELS = "programs", "channels"
HINT = "head"  # a file with the seq of the newest commit
FLOOR = "floor"  # a file with the seq below which retention may have left gaps
MAX_RECORD_BYTES = 64 << 20
MAX_FILE_BYTES = 4 << 30

Kind = Literal["snapshot", "delta"]
Wire = Literal["exact", "fp16", "int8"]
WIRES: tuple[Wire, ...] = ("exact", "fp16", "int8")  # each loses more than the one before

_LATEST_TIME = 1e11  # beyond the year 5000
_RECORD_NAME = re.compile(r"(\d{20})\.json")
# What follows the seq in the names that rowdelta gives to files, by folder. A write to a local disk
# that is cut short leaves such a name with a token and ".tmp" after it.
_AFTER_THE_SEQ = {
    COMMITS: r"\.json|-[0-9a-f]{32}\.probe",
    CHECKPOINTS: r"\.json",
    DATA: r"-(after-[0-9a-f]{8}-)?[0-9a-f]{12}-\d{5,}\.safetensors",
}
_LINE_LENGTH = 16


@dataclass(frozen=True)
class Extent:
    """What a data file holds of one table. ``first`` and ``last`` are its lowest and highest id."""

    rows: Count
    size: Count
    first: Count
    last: Count


@dataclass(frozen=True)
class Index:
    """What a data file holds, so that a reader can skip it, or fetch a part of it.

    The *head* is all that comes before the tensors. ``dense`` gives each tensor's size.
    """

    head_size: Annotated[int, msgspec.Meta(ge=0, le=MAX_FILE_BYTES)]
    head_checksum: str
    tables: dict[str, Extent]
    dense: dict[str, Count]


@dataclass(frozen=True)
class DataFile:
    """A file in the data folder, as a record names it."""

    name: Annotated[str, msgspec.Meta(pattern=r"^[0-9]{20}-[0-9a-z-]+\.safetensors$")]
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_FILE_BYTES)]
    checksum: str
    rows: Count
    index: Index | None = None


@dataclass(frozen=True)
class ProgramFile:
    """A ``.pt2`` without weights. It is that of the module at ``prefix`` in the log's model.

    ``compiled``, ``pickled`` and ``custom_ops`` say what a replica must allow in order to open it.
    """

    checksum: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}$")]
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_FILE_BYTES)]
    compiled: bool = False
    prefix: str = ""
    pickled: bool = False
    custom_ops: tuple[str, ...] = ()


@dataclass(frozen=True)
class Digest:
    """A hash of one table or dense tensor, and a dtype that can hold all its values."""

    dtype: str
    hash: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}$")]


@dataclass(frozen=True)
class Digests:
    """Of the state at a position, or of a part of it, by name.

    ``attributes`` are the trainer's numbers and small tensors outside its ``state_dict``. No log
    holds their values, but a program that has one built in can tell when it is out of date.
    """

    tables: dict[str, Digest]
    dense: dict[str, Digest]
    attributes: dict[str, str] = field(default_factory=dict)

    def differing(self, other: "Digests") -> list[str]:
        """The names whose values are not the same in both."""
        names = []
        for ours, theirs in ((self.tables, other.tables), (self.dense, other.dense)):
            for name in sorted(ours.keys() | theirs.keys()):
                if name not in ours or name not in theirs or ours[name].hash != theirs[name].hash:
                    names.append(name)
        return names

    def updated(self, newer: "Digests") -> "Digests":
        attributes = self.attributes | newer.attributes
        return Digests(self.tables | newer.tables, self.dense | newer.dense, attributes)

    def changed_since(self, older: "Digests") -> "Digests":
        """The entries that ``older`` has to be updated with."""
        return Digests(
            {fqn: new for fqn, new in self.tables.items() if older.tables.get(fqn) != new},
            {name: new for name, new in self.dense.items() if older.dense.get(name) != new},
            {k: new for k, new in self.attributes.items() if older.attributes.get(k) != new},
        )


@dataclass(frozen=True)
class Commit:
    """A snapshot holds the whole model, and a delta what has changed since ``seq - 1``.

    Format 1 has only the fields up to ``model``, and ``time``.
    """

    kind: Kind
    run_id: str
    seq: Count
    fingerprint: str
    files: list[DataFile]
    model: Schema | None = None  # in snapshots
    digests: Digests | None = None  # of the state after it; a delta may omit those it keeps
    wire: Wire | None = None  # the lossiest form that its rows have been through
    writer: str | None = None  # a random id, the same for all commits of one publisher
    skips_seqs: bool = False  # a takeover that has leapt ahead, so the seqs before may be unused
    resumes: str | None = None  # in a delta that begins a run: the run that it follows
    rolls_back_to: Count | None = None  # the seq whose state a rollback has published again
    programs: dict[str, ProgramFile] = field(default_factory=dict)  # that serve this state, by name
    metadata: dict[str, Any] | None = None  # the user's
    extra_state: dict[str, Any] = field(default_factory=dict)  # encoded, by module path
    time: Annotated[float, msgspec.Meta(ge=0, le=_LATEST_TIME)] = field(default_factory=time.time)
    format_version: int = LOG_FORMAT

    @property
    def position(self) -> Position:
        return Position(self.run_id, self.seq)

    @property
    def base(self) -> Position:
        """The position that a delta applies at."""
        return Position(self.resumes or self.run_id, self.seq - 1)

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    @property
    def size(self) -> int:
        """The bytes of its data files."""
        return sum(file.size for file in self.files)

    def follows(self, position: Position | None) -> bool:
        return self.kind == "delta" and position == self.base


class Listing(NamedTuple):
    """The seqs that have a commit, and those that also have a checkpoint, both ascending."""

    commits: list[int]
    checkpoints: list[int]

    @property
    def head(self) -> int:
        """The highest seq, or 0 for an empty log."""
        return max(self.commits[-1:] + self.checkpoints[-1:], default=0)

    def check_holds(self, seq: int) -> None:
        seqs = self.commits + self.checkpoints
        if seq in seqs:
            return
        holds = f"holds {min(seqs)} to {self.head}" if seqs else "is empty"
        but = ", with gaps" if min(seqs, default=seq) < seq < self.head else ""
        raise ArgumentError(f"seq {seq} is not in the log, which {holds}{but}")

    def records(self) -> list[tuple[int, str]]:
        """The seq and folder of every record, in order. A checkpoint precedes its seq's commit."""
        folders = {CHECKPOINTS: self.checkpoints, COMMITS: self.commits}
        return sorted((seq, folder) for folder, seqs in folders.items() for seq in seqs)

    def as_written(self) -> list[tuple[int, str]]:
        """The same, but a checkpoint comes after its seq's commit."""
        return sorted(self.records(), key=lambda record: (record[0], record[1] == CHECKPOINTS))


def new_run_id(resumes: str | None = None) -> str:
    """A random id. That of a resumed run begins as the one that it resumes."""
    random = uuid.uuid4().hex
    return random if resumes is None else line_of(resumes) + random[_LINE_LENGTH:]


def line_of(run_id: str) -> str:
    """What a run has in common with all those that resume it, directly or not."""
    return run_id[:_LINE_LENGTH]


def digests_after(commits: Iterable[Commit], before: Digests | None = None) -> Digests | None:
    """Those of the whole state that the commits lead to, or None if the records do not tell."""
    digests = before
    for commit in commits:
        has_all = commit.kind == "snapshot" or commit.resumes is not None
        if has_all or commit.digests is None:
            digests = commit.digests
        elif digests is not None:
            digests = digests.updated(commit.digests)
    return digests


def lossiest(wires: Iterable[Wire]) -> Wire:
    return max(wires, key=WIRES.index, default="exact")


def checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def record_name(folder: str, seq: int) -> str:
    return f"{folder}/{seq:020d}.json"


def data_name(file: DataFile) -> str:
    return f"{DATA}/{file.name}"


def program_name(file: ProgramFile) -> str:
    return f"{PROGRAMS}/{file.checksum}.pt2"


def record_seqs(names: list[str]) -> list[int]:
    """The seqs of those names in a folder that are records."""
    matches = map(_RECORD_NAME.fullmatch, names)
    return [int(match[1]) for match in matches if match]


def seq_of_own_file(folder: str, name: str) -> int | None:
    """The seq that a record, a data file or a leftover is named after. None for any other name."""
    match = re.fullmatch(rf"(\d{{20}})({_AFTER_THE_SEQ[folder]})(\.[0-9a-f]{{32}}\.tmp)?", name)
    return int(match[1]) if match else None


class _Sealed(msgspec.Struct):
    """A record as stored, with its body still in the bytes that the checksum covers."""

    checksum: str
    commit: msgspec.Raw


def encode_record(commit: Commit) -> bytes:
    body = msgspec.json.encode(commit)
    return b'{"checksum":"%s","commit":%s}\n' % (checksum(body).encode(), body)


def decode_record(data: bytes, source: str) -> Commit:
    try:
        sealed = msgspec.json.decode(data, type=_Sealed)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"{source} is damaged: {error}") from error
    body = bytes(sealed.commit)
    if checksum(body) != sealed.checksum:
        raise FormatError(f"{source} is damaged: it fails its checksum")
    return specs.decode(body, Commit, source)
