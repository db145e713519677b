"""Reads commits, and checks that they are intact and fit their model."""

import collections
import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Self

from torch import Tensor

from rowdelta.errors import DeltaError, StreamError
from rowdelta.log.format import codec
from rowdelta.log.format.records import Commit, checksum
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.log.read.downloads import Files, download
from rowdelta.log.storage.log import Log
from rowdelta.specs import Schema
from rowdelta.types import PathLike, TableRows, check_all_dense, check_dense, check_rows

IN_MEMORY_BYTES = 128 << 20

_KeptRows = Callable[[], TableRows]  # returns rows that are waiting in memory or in a file


class StreamedCommit:
    """Reads a commit once, checking each file as it arrives, so damage can show after some rows.

    ``dense`` is complete only once ``rows`` is exhausted.
    """

    def __init__(
        self, log: Log, commit: Commit, schema: Schema, only: TableSubset | None, files: Files
    ) -> None:
        self.commit = commit
        self.dense: dict[str, Tensor] = {}
        self._files = join_column_shards(checked_files(log, commit, schema, only, files), schema)

    def rows(self) -> Iterator[tuple[str, TableRows]]:
        """Yield chunks of whole rows, each with its table's fqn."""
        for file in self._files:
            self.dense |= file.dense
            yield from file.tables.items()


def stream_commits(
    log: Log, commits: Sequence[Commit], schema: Schema, only: TableSubset | None
) -> Iterator[StreamedCommit]:
    """Yield a reader for each commit, downloading ahead. Exhaust each before taking the next."""
    for commit, files in zip(commits, download(log, commits, only), strict=True):
        yield StreamedCommit(log, commit, schema, only, files)


class StagedCommit:
    """Reads and checks a whole commit up front, so that using it cannot fail halfway.

    ``rows`` can be iterated many times. Rows beyond ``IN_MEMORY_BYTES`` wait in a temporary file in
    ``folder``, so a snapshot needs no second copy of the tables in memory. Use it in a ``with``.
    """

    def __init__(
        self,
        log: Log,
        commit: Commit,
        schema: Schema,
        folder: PathLike | None = None,
        only: TableSubset | None = None,
        files: Files | None = None,
    ) -> None:
        self.dense: dict[str, Tensor] = {}
        self._seq = commit.seq
        self._schema = schema
        self._folder = folder
        self._spill_file: IO[bytes] | None = None
        self._nbytes = 0
        self._chunks: list[tuple[str, list[_KeptRows]]] = []  # whole rows, or their column shards
        try:
            self._read(checked_files(log, commit, schema, only, files))
        except BaseException:
            self.close()
            raise

    def rows(self) -> Iterator[tuple[str, TableRows]]:
        """Yield chunks of whole rows, each with its table's fqn."""
        for fqn, kept in self._chunks:
            parts = [get_rows() for get_rows in kept]
            if parts[0].columns is None:
                yield fqn, parts[0]
            else:
                _, dim = self._schema.tables[fqn]
                yield fqn, TableRows.join_columns(fqn, parts, dim)

    def close(self) -> None:
        self._chunks = []
        if self._spill_file is not None:
            with contextlib.suppress(OSError):
                self._spill_file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self, files: Files) -> None:
        shards: dict[tuple[str, str], list[_KeptRows]] = {}
        for file in files:
            self.dense |= file.dense
            for fqn, rows in file.tables.items():
                if rows.columns is None:
                    self._chunks.append((fqn, [self._keep(rows)]))
                else:
                    shards.setdefault(chunk_key(fqn, rows), []).append(self._keep(rows))
        self._chunks += [(fqn, kept) for (fqn, _), kept in shards.items()]

    def _keep(self, rows: TableRows) -> _KeptRows:
        self._nbytes += rows.nbytes
        if self._nbytes <= IN_MEMORY_BYTES:
            return lambda: rows
        data = b"".join(codec.encode(codec.FileHeader("", "", 0), {"": rows}, {}))
        try:
            if self._spill_file is None:
                self._spill_file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            start = self._spill_file.tell()
            self._spill_file.write(data)
            self._spill_file.flush()
        except OSError as error:
            raise StreamError(f"cannot stage seq {self._seq} in staging_dir: {error}") from error
        return functools.partial(self._read_back, start, len(data))

    def _read_back(self, start: int, size: int) -> TableRows:
        assert self._spill_file is not None
        self._spill_file.seek(start)
        return codec.decode(self._spill_file.read(size), "the staging file").tables[""]


def checked_files(
    log: Log,
    commit: Commit,
    schema: Schema,
    only: TableSubset | None = None,
    files: Files | None = None,
) -> Files:
    """Yield a commit's decoded files, checking each against ``schema``.

    Args:
        only: The part of the commit to read. By default, all of it.
        files: The commit's files from ``download``, if that has been started already.

    Raises:
        FormatError: A file is missing or damaged.
        DeltaError: The commit does not fit ``schema``. Missing rows show only after the last file.
    """
    if commit.fingerprint != schema.fingerprint:
        raise DeltaError("it was made for another model than the snapshot before it")
    if files is None:
        (files,) = download(log, [commit], only)
    cells: collections.Counter[str] = collections.Counter()
    columns: dict[tuple[str, str], list[int]] = {}
    dense: set[str] = set()
    for file in files:
        check_dense(file.dense, schema)
        for fqn, rows in file.tables.items():
            check_rows(fqn, rows, schema)
        if only is not None:
            file = _trimmed(file, only, schema)
        dense.update(file.dense)
        for fqn, rows in file.tables.items():
            cells[fqn] += rows.values.numel()
            if rows.columns is not None:
                columns.setdefault(chunk_key(fqn, rows), []).extend(rows.columns.tolist())
        yield file

    for (fqn, _), found in columns.items():
        _, dim = schema.tables[fqn]
        if sorted(found) != list(range(dim)):
            raise DeltaError(f"table {fqn!r}: some rows come with only some of their columns")
    if commit.kind == "snapshot" or commit.format_version == 1:  # both hold all dense state
        wanted = only or TableSubset.of(schema)
        for fqn, span in wanted.tables.items():
            _, dim = schema.tables[fqn]
            if commit.kind == "snapshot" and cells[fqn] != (span.stop - span.start) * dim:
                raise DeltaError(f"table {fqn!r}: the snapshot does not hold each row once")
        check_all_dense(dense | (schema.dense.keys() - wanted.dense), schema)


def _trimmed(file: codec.DecodedFile, only: TableSubset, schema: Schema) -> codec.DecodedFile:
    """Drop the rows and dense tensors that lie outside ``only``."""
    tables = {}
    for fqn, rows in file.tables.items():
        if fqn not in only.tables:
            continue
        size, _ = schema.tables[fqn]
        if (wanted := only.tables[fqn]) != range(size):
            rows = rows.select((rows.ids >= wanted.start) & (rows.ids < wanted.stop))
        if len(rows.ids):
            tables[fqn] = rows
    dense = {name: tensor for name, tensor in file.dense.items() if name in only.dense}
    return codec.DecodedFile(file.header, tables, dense)


def join_column_shards(files: Files, schema: Schema) -> Files:
    """Join column shards into whole rows, which come with the file that has their last shard."""
    waiting: dict[tuple[str, str], list[TableRows]] = {}
    for file in files:
        tables = {}
        for fqn, rows in file.tables.items():
            if rows.columns is None:
                tables[fqn] = rows
                continue
            key, (_, dim) = chunk_key(fqn, rows), schema.tables[fqn]
            waiting.setdefault(key, []).append(rows)
            if sum(shard.values.shape[1] for shard in waiting[key]) == dim:
                tables[fqn] = TableRows.join_columns(fqn, waiting.pop(key), dim)
        yield codec.DecodedFile(file.header, tables, file.dense)


def chunk_key(fqn: str, rows: TableRows) -> tuple[str, str]:
    """Return a key that the column shards of the same rows have in common."""
    return fqn, checksum(rows.ids.numpy().tobytes())


def check_row_counts(snapshot: Commit, schema: Schema) -> None:
    """Raise DeltaError if a table has more rows than the snapshot has bytes.

    Call it before allocating memory for each row, so that a damaged record cannot exhaust memory.
    """
    nbytes = snapshot.size
    for fqn, (rows, _) in schema.tables.items():
        if rows > nbytes:
            raise DeltaError(f"table {fqn!r}: the snapshot does not hold each row once")
