"""``Log``: reads a store's files as records and rows, and appends records to it."""

import contextlib
from collections.abc import Container, Iterator

from rowdelta.errors import FencedError, FormatError, StreamError, VersionError
from rowdelta.log import codec, records
from rowdelta.log.records import CHECKPOINTS, COMMITS, Commit, DataFile, Listing, record_name
from rowdelta.log.store import StorageOptions, Store, Url, open_store


class BadFileError(FormatError):
    """A data file is missing or damaged. ``file`` says which."""

    file: DataFile | None = None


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
        """A file's full name, quoted for a message."""
        return repr(f"{self.url.rstrip('/')}/{name}")

    def names(self, folder: str) -> list[str]:
        with self._reading(folder):
            return self.store.list(folder)

    def read(self, name: str, limit: int) -> bytes:
        with self._reading(name):
            return self.store.read(name, limit)

    def stamp(self, name: str) -> str | None:
        """Text that changes when the file does, or None if it is missing."""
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
        commit = records.unseal(self.read(name, records.MAX_RECORD_BYTES), self.describe(name))
        if commit.seq != seq:
            raise FormatError(f"{self.describe(name)} is a duplicate of seq {commit.seq}")
        return commit

    def contents(self, commit: Commit) -> Iterator[codec.Contents]:
        """The commit's files, verified and decoded one at a time."""
        for file in commit.files:
            try:
                contents = self._decoded(file)
            except VersionError:
                raise
            except FormatError as error:
                bad_file = BadFileError(str(error))
                bad_file.file = file
                raise bad_file from error
            yield contents

    def append(self, commit: Commit, known_runs: Container[str] | None = None) -> None:
        """Make a seq visible, unless another writer got there first. Safe to repeat.

        A head that is of none of the ``known_runs`` is another writer's too, whatever its seq: the
        log may have been started anew.
        """
        head = max(records.record_seqs(self.store.list(COMMITS)), default=0)
        if known_runs is not None and 0 < head < commit.seq:
            run = self._run_at(head)
            if run is not None and run not in known_runs:
                raise self._fenced(head)
        if commit.kind == "delta" and head < commit.seq - 1:
            missing = self.describe(record_name(COMMITS, commit.seq - 1))
            raise FormatError(f"{missing} is missing, so no delta can follow it")
        if head < commit.seq:
            with contextlib.suppress(FileExistsError):
                self.store.create(record_name(COMMITS, commit.seq), records.seal(commit))
                return
        rival = self._rival(commit.seq, head)
        if rival == commit:
            return  # an earlier attempt went through, though it reported a failure
        if rival is not None and rival.writer is not None and rival.writer == commit.writer:
            raise FormatError(
                f"a write to seq {commit.seq} of {self.url!r} that had failed has landed late, "
                "so the next commit begins a new run"
            )
        raise self._fenced(commit.seq)

    def add_checkpoint(self, snapshot: Commit) -> None:
        """Put a snapshot beside the commit that has its seq."""
        self.store.write(record_name(CHECKPOINTS, snapshot.seq), records.seal(snapshot))

    def _fenced(self, seq: int) -> FencedError:
        return FencedError(
            f"another writer has taken over {self.url!r} at seq {seq}; a log has one writer"
        )

    def _run_at(self, seq: int) -> str | None:
        """None if the commit's record is damaged, or gone."""
        name = record_name(COMMITS, seq)
        try:
            return records.unseal(self.store.read(name, records.MAX_RECORD_BYTES), name).run_id
        except (FileNotFoundError, FormatError):
            return None

    def _rival(self, seq: int, head: int) -> Commit | None:
        """The commit that stands at ``seq``, if it can be read. Raises if only debris is there."""
        try:
            return self.record(seq)
        except VersionError:
            return None  # a newer release wrote it
        except FormatError:
            self.record(max(head, seq))
            return None

    def _decoded(self, file: DataFile) -> codec.Contents:
        name = records.data_name(file)
        source = self.describe(name)
        data = self.read(name, file.size + 1)  # the extra byte shows a file that is too long
        if len(data) != file.size:
            raise FormatError(f"{source} is damaged: it is not {file.size} bytes")
        if records.checksum(data) != file.checksum:
            raise FormatError(f"{source} is damaged: it fails its checksum")
        return codec.decode(data, source)

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise FormatError(f"{self.describe(name)} is missing") from error
        except OSError as error:
            raise StreamError(f"cannot read {self.describe(name)}: {error}") from error
