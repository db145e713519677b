"""The log: commit records, and the data files that they make visible. See ir/log.md."""

import contextlib
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import xxhash

from rowdelta import specs
from rowdelta.errors import FencedError, FormatError, StreamError, VersionError
from rowdelta.specs import Count, Schema
from rowdelta.stream import codec
from rowdelta.stream.store import Store, Url
from rowdelta.types import Position

COMMITS, CHECKPOINTS, DATA = "commits", "checkpoints", "data"
MAX_RECORD_BYTES = 64 << 20
MAX_FILE_BYTES = 4 << 30

_RECORD_NAME = re.compile(r"(\d{20})\.json")
_LEADING_SEQ = re.compile(r"\d{20}")


@dataclass(frozen=True)
class DataFile:
    name: Annotated[str, msgspec.Meta(pattern=r"^[0-9]{20}-[0-9a-z-]+\.safetensors$")]
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_FILE_BYTES)]
    checksum: str
    rows: Count


@dataclass(frozen=True)
class Commit:
    """A snapshot holds the whole model, and a delta what changed since ``seq - 1`` of its run."""

    kind: Literal["snapshot", "delta"]
    run_id: str
    seq: Count
    fingerprint: str
    files: list[DataFile]
    model: Schema | None = None  # in snapshots
    time: float = field(default_factory=time.time)
    format_version: int = specs.FORMAT_VERSION

    @property
    def position(self) -> Position:
        return Position(self.run_id, self.seq)

    def follows(self, position: Position | None) -> bool:
        return self.kind == "delta" and position == (self.run_id, self.seq - 1)


class Listing(NamedTuple):
    """The seqs that have a commit, and those that also have a checkpoint, both ascending."""

    commits: list[int]
    checkpoints: list[int]

    @property
    def head(self) -> int:
        return max(self.commits[-1:] + self.checkpoints[-1:], default=0)

    def records(self) -> list[tuple[int, str]]:
        """The seq and folder of every record, in order. A checkpoint precedes its seq's commit."""
        folders = {CHECKPOINTS: self.checkpoints, COMMITS: self.commits}
        return sorted((seq, folder) for folder, seqs in folders.items() for seq in seqs)


def checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def record_name(folder: str, seq: int) -> str:
    return f"{folder}/{seq:020d}.json"


def seal(commit: Commit) -> bytes:
    body = msgspec.json.encode(commit)
    return b'{"checksum":"%s","commit":%s}\n' % (checksum(body).encode(), body)


class _Sealed(msgspec.Struct):
    checksum: str
    commit: msgspec.Raw


def unseal(data: bytes, source: str) -> Commit:
    try:
        sealed = msgspec.json.decode(data, type=_Sealed)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FormatError(f"{source} is damaged: {error}") from error
    if checksum(body := bytes(sealed.commit)) != sealed.checksum:
        raise FormatError(f"{source} is damaged: it fails its checksum")
    return specs.decode(body, Commit, source)


class Log:
    """The records and data files under one URL.

    Reads raise FormatError for a damaged or missing file, and StreamError for a store that is down.
    Writes raise OSError, so that a caller can retry them.
    """

    def __init__(self, url: Url, storage_options: Mapping[str, Any] | None = None) -> None:
        self.store = Store(url, storage_options)

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise FormatError(f"{self.store.describe(name)} is missing") from error
        except OSError as error:
            raise StreamError(f"cannot read {self.store.describe(name)}: {error}") from error

    def listing(self) -> Listing:
        with self.reading(COMMITS):
            return Listing(self._seqs(COMMITS), self._seqs(CHECKPOINTS))

    def _seqs(self, folder: str) -> list[int]:
        matches = map(_RECORD_NAME.fullmatch, self.store.list(folder))
        return [int(match[1]) for match in matches if match]

    def record(self, seq: int, folder: str = COMMITS) -> Commit:
        name = record_name(folder, seq)
        with self.reading(name):
            commit = unseal(self.store.read(name, MAX_RECORD_BYTES), self.store.describe(name))
        if commit.seq != seq:
            raise FormatError(f"{self.store.describe(name)} is a duplicate of seq {commit.seq}")
        return commit

    def snapshots(self, listing: Listing, errors: list[FormatError]) -> Iterator[Commit]:
        """The snapshots and checkpoints, newest first. Damaged records go to ``errors``."""
        for seq, folder in reversed(listing.records()):
            try:
                commit = self.record(seq, folder)
            except FormatError as error:
                errors.append(error)
                continue
            if commit.kind == "snapshot":
                yield commit

    def read_file(self, file: DataFile) -> bytes:
        name = f"{DATA}/{file.name}"
        with self.reading(name):
            data = self.store.read(name, file.size + 1)
        if len(data) != file.size or checksum(data) != file.checksum:
            problem = (
                "fails its checksum" if len(data) == file.size else f"is not {file.size} bytes"
            )
            raise FormatError(f"{self.store.describe(name)} is damaged: it {problem}")
        return data

    def contents(self, commit: Commit) -> Iterator[codec.Contents]:
        """The commit's files, verified and decoded one at a time."""
        for file in commit.files:
            yield codec.decode(self.read_file(file), self.store.describe(f"{DATA}/{file.name}"))

    def append(self, commit: Commit) -> None:
        """Make a seq visible, unless another writer got there first. Safe to repeat."""
        head = max(self._seqs(COMMITS), default=0)
        if commit.kind == "delta" and head < commit.seq - 1:
            missing = self.store.describe(record_name(COMMITS, commit.seq - 1))
            raise FormatError(f"{missing} is missing, so no delta can follow it")
        if head < commit.seq:
            with contextlib.suppress(FileExistsError):
                self.store.write(record_name(COMMITS, commit.seq), seal(commit), exclusive=True)
                return
        try:
            if self.record(commit.seq) == commit:
                return  # an earlier attempt went through, though it reported a failure
        except VersionError:
            pass
        except FormatError:
            self.record(max(head, commit.seq))  # raises if that is debris, not a writer's work
        raise FencedError(
            f"another writer has taken over {self.store.url!r} at seq {commit.seq}; "
            "a log has one writer"
        )

    def add_checkpoint(self, snapshot: Commit) -> None:
        self.store.write(record_name(CHECKPOINTS, snapshot.seq), seal(snapshot))

    def prune(self, keep_snapshots: int) -> None:
        """Delete all that is older than the newest snapshots."""
        kept: set[int] = set()
        in_use: set[str] = set()  # a rollback's files may be named after a seq below its own
        for snapshot in self.snapshots(self.listing(), []):
            kept.add(snapshot.seq)
            in_use.update(file.name for file in snapshot.files)
            if len(kept) == keep_snapshots:
                break
        else:
            return
        for folder in (COMMITS, CHECKPOINTS, DATA):  # records first, so none outlives its data
            for name in self.store.list(folder):
                match = _LEADING_SEQ.match(name)
                if match and int(match[0]) < min(kept) and name not in in_use:
                    self.store.remove(f"{folder}/{name}")
