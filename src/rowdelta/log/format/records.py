"""Records: the small files that say what a commit holds, and so make it visible."""

import re
import time
import uuid
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import xxhash

from rowdelta import specs
from rowdelta.errors import ArgumentError, FormatError
from rowdelta.specs import Count, Position, Schema

Buffer = bytes | memoryview

# The formats of records and data files. A .pt2 has a version of its own. Only a commit with
# training state is written in the newest: an older release would drop that state when it compacts.
LOG_FORMAT = 3
BASE_LOG_FORMAT = 2

COMMITS, CHECKPOINTS, DATA = "commits", "checkpoints", "data"
FOLDERS = (COMMITS, CHECKPOINTS, DATA)  # in the order of deletion, so no record outlives its data
PROGRAMS, CHANNELS = "programs", "channels"
FLOOR = "floor"  # a file with the seq below which retention may have left gaps
MAX_RECORD_BYTES = 64 << 20
MAX_FILE_BYTES = 4 << 30

Kind = Literal["snapshot", "delta"]
Wire = Literal["exact", "fp16", "int8"]

_LATEST_TIME = 1e11  # beyond the year 5000
_RECORD_NAME = re.compile(r"(\d{20})\.json")
# What follows the seq in the names that rowdelta gives to files, by folder. A write to a local disk
# that is cut short leaves such a name with a token and ".tmp" after it.
_AFTER_THE_SEQ = {
    COMMITS: r"\.json|-[0-9a-f]{32}\.probe",
    CHECKPOINTS: r"\.json",
    DATA: r"-(after-[0-9a-f]{8}-)?[0-9a-f]{12}-\d{5,}\.safetensors",
}
_LINEAGE_LENGTH = 16


@dataclass(frozen=True)
class Extent:
    """One table's rows in a data file. ``first`` and ``last`` are the lowest and highest id."""

    rows: Count
    size: Count
    first: Count
    last: Count


@dataclass(frozen=True)
class FileIndex:
    """The contents of a data file, so that a reader can skip the file or fetch a part of it.

    The *head* is the bytes before the first tensor. ``dense`` gives each dense tensor's size.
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
    index: FileIndex | None = None


@dataclass(frozen=True)
class ProgramFile:
    """A stored ``.pt2`` without weights, exported from the submodule at ``prefix``.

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
    """The digests of a model's tables and dense tensors, or of some of them, by name.

    ``attributes`` are the trainer's numbers and small tensors outside its ``state_dict``. No log
    holds their values, but a program that has one built in can tell when it is out of date.
    """

    tables: dict[str, Digest]
    dense: dict[str, Digest]
    attributes: dict[str, str] = field(default_factory=dict)

    def differing(self, other: "Digests") -> list[str]:
        """Return the names of the tables and dense tensors that differ, or that one side lacks."""
        names = []
        for ours, theirs in ((self.tables, other.tables), (self.dense, other.dense)):
            for name in sorted(ours.keys() | theirs.keys()):
                if name not in ours or name not in theirs or ours[name].hash != theirs[name].hash:
                    names.append(name)
        return names

    def of_tables(self, fqns: Container[str]) -> "Digests":
        """Return the digests of these tables alone."""
        return Digests({fqn: digest for fqn, digest in self.tables.items() if fqn in fqns}, {})

    def updated(self, newer: "Digests") -> "Digests":
        attributes = self.attributes | newer.attributes
        return Digests(self.tables | newer.tables, self.dense | newer.dense, attributes)

    def changed_since(self, older: "Digests") -> "Digests":
        """Return the entries that are new or different since ``older``."""
        return Digests(
            {fqn: new for fqn, new in self.tables.items() if older.tables.get(fqn) != new},
            {name: new for name, new in self.dense.items() if older.dense.get(name) != new},
            {k: new for k, new in self.attributes.items() if older.attributes.get(k) != new},
        )


@dataclass(frozen=True)
class TrainingState:
    """The optimizers and other objects that a commit holds for its trainer. No replica reads it.

    A table here has a row for each row of one of the model's. The files hold the rows and dense
    tensors that have changed.
    """

    names: tuple[str, ...]  # of the objects
    num_ranks: Count
    tables: dict[str, tuple[Count, Count]]  # all that there are, with their shapes
    whole_tables: tuple[str, ...]  # those of which the files hold every row
    digests: Digests  # of all tables and dense tensors
    files: list[DataFile]
    # Set if ``close`` has published it: the last commit whose metadata is that of its own step.
    restart_at: Position | None = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class Commit:
    """The record of a snapshot (the whole model) or a delta (the changes since ``seq - 1``).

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
    skips_seqs: bool = False  # set by a takeover that may have left the seqs before it unused
    resumes: str | None = None  # in a delta that begins a run: the run that it follows
    rolls_back_to: Count | None = None  # the seq whose state a rollback has published again
    programs: dict[str, ProgramFile] = field(default_factory=dict)  # that serve this state, by name
    metadata: dict[str, Any] | None = None  # the user's
    extra_state: dict[str, Any] = field(default_factory=dict)  # encoded, by module path
    time: Annotated[float, msgspec.Meta(ge=0, le=_LATEST_TIME)] = field(default_factory=time.time)
    training_state: TrainingState | None = None
    format_version: int = BASE_LOG_FORMAT

    def __post_init__(self) -> None:
        if self.training_state is not None:
            object.__setattr__(self, "format_version", LOG_FORMAT)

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
        """The total size of the model's data files, in bytes."""
        return sum(file.size for file in self.files)

    @property
    def all_files(self) -> list[DataFile]:
        """The data files of the model and of the training state."""
        return self.files + ([] if self.training_state is None else self.training_state.files)

    @property
    def total_size(self) -> int:
        return sum(file.size for file in self.all_files)

    def follows(self, position: Position | None) -> bool:
        return self.kind == "delta" and position == self.base


class Listing(NamedTuple):
    """The seqs that have a commit and the seqs that have a checkpoint, both ascending."""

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
        """Return the seq and folder of every record, by seq, a checkpoint before its commit."""
        folders = {CHECKPOINTS: self.checkpoints, COMMITS: self.commits}
        return sorted((seq, folder) for folder, seqs in folders.items() for seq in seqs)

    def as_written(self) -> list[tuple[int, str]]:
        """Return the seq and folder of every record, by seq, a checkpoint after its commit."""
        return sorted(self.records(), key=lambda record: (record[0], record[1] == CHECKPOINTS))


def format_for(has_training_state: bool) -> int:
    return LOG_FORMAT if has_training_state else BASE_LOG_FORMAT


def new_run_id(resumes: str | None = None) -> str:
    """Return a random run id. A run that ``resumes`` another keeps that run's lineage."""
    random = uuid.uuid4().hex
    return random if resumes is None else lineage_of(resumes) + random[_LINEAGE_LENGTH:]


def lineage_of(run_id: str) -> str:
    """Return a run's lineage: the id prefix that it shares with all runs that resume it."""
    return run_id[:_LINEAGE_LENGTH]


def digests_after(commits: Iterable[Commit], before: Digests | None = None) -> Digests | None:
    """Return the digests of the whole state after ``commits``, or None if the records lack them."""
    digests = before
    for commit in commits:
        has_all = commit.kind == "snapshot" or commit.resumes is not None
        if has_all or commit.digests is None:
            digests = commit.digests
        elif digests is not None:
            digests = digests.updated(commit.digests)
    return digests


def schema_of(snapshot: Commit) -> Schema:
    if snapshot.model is None:
        raise FormatError(f"the snapshot at seq {snapshot.seq} does not describe its model")
    return snapshot.model


def check_digests(seq: int, recorded: Digests | None, found: Digests) -> None:
    """Raise FormatError unless the digests ``found`` in the data files are the recorded ones."""
    if recorded is not None and (names := recorded.differing(found)):
        raise FormatError(f"the values of {names} at seq {seq} do not match their digests")


def check_state_digests(commit: Commit, found: Digests) -> None:
    """Do as ``check_digests`` does, for a commit's training state."""
    if commit.training_state is not None:
        check_digests(commit.seq, commit.training_state.digests, found)


def checksum(*parts: Buffer) -> str:
    """Return the checksum of the file that these parts make up."""
    state = xxhash.xxh3_128()
    for part in parts:
        state.update(part)
    return state.hexdigest()


def check_checksum(data: Buffer, expected: str, source: str) -> None:
    if checksum(data) != expected:
        raise FormatError(f"{source} is damaged: it fails its checksum")


def record_name(folder: str, seq: int) -> str:
    return f"{folder}/{seq:020d}.json"


def data_name(file: DataFile) -> str:
    return f"{DATA}/{file.name}"


def program_name(file: ProgramFile) -> str:
    return f"{PROGRAMS}/{file.checksum}.pt2"


def record_seqs(names: list[str]) -> list[int]:
    """Return the seqs of the records among a folder's file names."""
    matches = map(_RECORD_NAME.fullmatch, names)
    return [int(match[1]) for match in matches if match]


def seq_of_own_file(folder: str, name: str) -> int | None:
    """Return the seq in a file's name, or None if rowdelta would not have given that name."""
    match = re.fullmatch(rf"(\d{{20}})({_AFTER_THE_SEQ[folder]})(\.[0-9a-f]{{32}}\.tmp)?", name)
    return int(match[1]) if match else None


class _RecordEnvelope(msgspec.Struct):
    """A record as stored, with its body still in the bytes that the checksum covers."""

    checksum: str
    commit: msgspec.Raw


def encode_record(commit: Commit) -> bytes:
    body = msgspec.json.encode(commit)
    return b'{"checksum":"%s","commit":%s}\n' % (checksum(body).encode(), body)


def decode_record(data: bytes, source: str) -> Commit:
    try:
        envelope = msgspec.json.decode(data, type=_RecordEnvelope)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"{source} is damaged: {error}") from error
    body = bytes(envelope.commit)
    check_checksum(body, envelope.checksum, source)
    return specs.decode(body, Commit, source, LOG_FORMAT)
