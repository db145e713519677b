"""``Log``: reads a store's files as records, and appends records to it."""

import contextlib
from collections.abc import Container, Iterable, Iterator

from rowdelta.errors import FencedError, FormatError, StreamError, VersionError
from rowdelta.log.format import records
from rowdelta.log.format.records import (
    CHECKPOINTS,
    COMMITS,
    FLOOR,
    Buffer,
    Commit,
    DataFile,
    Listing,
    record_name,
)
from rowdelta.log.storage.buffers import Allocate
from rowdelta.log.storage.store import LARGE_BYTES, StorageOptions, Store, Url, open_store

# Up to this seq, listing the commits costs no more than reading one, so nothing avoids a listing.
SHORT_LOG_SEQS = 16


class Log:
    """The records and data files in one store. It keeps no state of its own.

    Reads raise FormatError for a damaged or missing file, and StreamError for a store that is down.
    Writes raise OSError, so that a caller can retry them.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.url = store.url

    @classmethod
    def at(cls, url: Url, storage_options: StorageOptions = None) -> "Log":
        return cls(open_store(url, storage_options))

    def describe(self, name: str) -> str:
        """Return a file's full name, quoted for a message."""
        return repr(f"{self.url.rstrip('/')}/{name}")

    def exists(self) -> bool:
        with self._reading(""):
            return self.store.exists()

    def names(self, folder: str) -> list[str]:
        with self._reading(folder):
            return self.store.list(folder)

    def read(self, name: str, limit: int) -> bytes:
        with self._reading(name):
            return self.store.read(name, limit)

    def read_data(self, name: str, limit: int, allocate: Allocate) -> Buffer:
        """Read a data file. If the result is writable, it is the caller's own."""
        with self._reading(name):
            if limit < LARGE_BYTES:
                return self.store.read(name, limit)
            return self.store.read_large(name, limit, allocate)

    def read_at(self, name: str, start: int, limit: int) -> bytes:
        with self._reading(name):
            return self.store.read_at(name, start, limit)

    def read_if_present(self, name: str, limit: int) -> bytes | None:
        with self._reading(name), contextlib.suppress(FileNotFoundError):
            return self.store.read(name, limit)
        return None

    def stamp(self, name: str) -> str | None:
        """Return text that changes when the file does, like an ETag, or None if it is missing."""
        with self._reading(name), contextlib.suppress(FileNotFoundError):
            return self.store.stamp(name)
        return None

    def listing(self) -> Listing:
        commits, checkpoints = self.names(COMMITS), self.names(CHECKPOINTS)
        return Listing(records.record_seqs(commits), records.record_seqs(checkpoints))

    def nonempty_listing(self) -> Listing:
        listing = self.listing()
        if not listing.head:
            raise FormatError(f"{self.url!r} is not a rowdelta log, or has no commit yet")
        return listing

    def record(self, seq: int, folder: str = COMMITS) -> Commit:
        name = record_name(folder, seq)
        return self._decode(self.read(name, records.MAX_RECORD_BYTES), seq, name)

    def record_if_present(self, seq: int) -> Commit | None:
        name = record_name(COMMITS, seq)
        data = self.read_if_present(name, records.MAX_RECORD_BYTES)
        return None if data is None else self._decode(data, seq, name)

    def missing_data_files(self, files: Iterable[DataFile]) -> list[str]:
        """Return the names of those data files that the store does not list."""
        present = set(self.names(records.DATA))
        return [records.data_name(file) for file in files if file.name not in present]

    def floor(self) -> int:
        """Return the seq below which retention may have left gaps, or 0 if the log does not say."""
        text = (self.read_if_present(FLOOR, 21) or b"").strip()
        return int(text) if text.isdigit() else 0

    def raise_floor(self, seq: int) -> None:
        if seq > self.floor():
            self.store.write(FLOOR, b"%020d\n" % seq)

    def append(self, commit: Commit, known_runs: Container[str] | None = None) -> None:
        """Make a commit visible, unless another writer got there first. Safe to repeat.

        Raises:
            FencedError: Another writer has this seq or a later one, or the head is of none of the
                ``known_runs``, as after the log was started anew.
            FormatError: The commit cannot follow what the log holds, so a new run must begin.
        """
        if not self._append_without_listing(commit):
            self._append_after_listing(commit, known_runs)

    def try_create(self, commit: Commit) -> bool:
        """Create a commit's record, with no further check. Return False if another has its seq.

        If the answer to a write is lost, the call fails though the record is there, or the client
        repeats the write and is refused because of its own record. So after any failure, the record
        in the store decides. No other writer's is equal to this one: each run has a random id.
        """
        name, data = record_name(COMMITS, commit.seq), records.encode_record(commit)
        try:
            self.store.create(name, data)
        except FileExistsError:
            with contextlib.suppress(FileNotFoundError):  # retention may have deleted it since
                return self.store.read(name, len(data) + 1) == data
            return False
        except OSError:
            with contextlib.suppress(OSError):
                return self.store.read(name, len(data) + 1) == data
            raise
        return True

    def add_checkpoint(self, snapshot: Commit) -> None:
        """Put a snapshot beside the commit that has its seq."""
        self.store.write(record_name(CHECKPOINTS, snapshot.seq), records.encode_record(snapshot))

    def fenced_error(self, seq: int) -> FencedError:
        """Return the error for a writer that has lost the log at ``seq``, with the cause."""
        with contextlib.suppress(OSError):
            seqs = records.record_seqs(self.store.list(COMMITS))
            # A takeover that skips seqs comes second, after the empty delta that ends the old run.
            for later in [other for other in seqs if other >= seq][:2]:
                commit = self._record_if_intact(later)
                if commit is not None and commit.rolls_back_to is not None:
                    return FencedError(
                        f"a rollback to seq {commit.rolls_back_to} has taken over {self.url!r} at "
                        f"seq {later}, so this trainer can publish no more. Restart it with "
                        "rowdelta.restore, which loads the state of the rollback."
                    )
        return FencedError(
            f"another writer has taken over {self.url!r} at seq {seq}; a log has one writer"
        )

    def _append_without_listing(self, commit: Commit) -> bool:
        """Append a delta that follows a delta of its run. Return False if a listing is needed.

        Retention never keeps the last delta of a run without the commit after it. So while the
        previous delta is there, this seq is free only if no other writer has ever had it.
        """
        if commit.kind != "delta" or commit.seq <= SHORT_LOG_SEQS:
            return False
        base = self._record_if_intact(commit.seq - 1)
        if base is None or base.kind != "delta" or base.run_id != commit.base.run_id:
            return False
        return self.try_create(commit)

    def _append_after_listing(self, commit: Commit, known_runs: Container[str] | None) -> None:
        head = max(records.record_seqs(self.store.list(COMMITS)), default=0)
        if known_runs is not None and 0 < head < commit.seq:
            newest = self._record_if_intact(head)
            if newest is not None and newest.run_id not in known_runs:
                raise self.fenced_error(head)
        if commit.kind == "delta" and head < commit.seq - 1:
            missing = self.describe(record_name(COMMITS, commit.seq - 1))
            raise FormatError(f"{missing} is missing, so no delta can follow it")
        if head < commit.seq and self.try_create(commit):
            return
        competing = self._competing_commit(commit.seq, head)
        if competing == commit:
            return  # an earlier attempt went through, though it reported a failure
        its_writer = None if competing is None else competing.writer
        if its_writer is not None and its_writer == commit.writer:
            raise FormatError(
                f"a write to seq {commit.seq} of {self.url!r} that had failed has landed late, "
                "so the next commit begins a new run"
            )
        raise self.fenced_error(commit.seq)

    def _record_if_intact(self, seq: int) -> Commit | None:
        """Return a commit's record, or None if it is damaged or gone. Raises OSError."""
        name = record_name(COMMITS, seq)
        try:
            return records.decode_record(self.store.read(name, records.MAX_RECORD_BYTES), name)
        except (FileNotFoundError, FormatError):
            return None

    def _competing_commit(self, seq: int, head: int) -> Commit | None:
        """Return the commit at ``seq`` if it is readable. Raise if the head is unreadable too."""
        try:
            return self.record(seq)
        except VersionError:
            return None  # a newer release wrote it
        except FormatError:
            self.record(max(head, seq))
            return None

    def _decode(self, data: bytes, seq: int, name: str) -> Commit:
        commit = records.decode_record(data, self.describe(name))
        if commit.seq != seq:
            raise FormatError(f"{self.describe(name)} is a duplicate of seq {commit.seq}")
        return commit

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turn the block's OSErrors into StreamErrors, for a caller that does not retry."""
        try:
            yield
        except OSError as error:
            raise StreamError(f"cannot write to {self.url!r}: {error}") from error

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise FormatError(f"{self.describe(name)} is missing") from error
        except OSError as error:
            raise StreamError(f"cannot read {self.describe(name)}: {error}") from error
