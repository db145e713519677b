"""Reads and checks a whole commit before any of it is used."""

import collections
import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, NamedTuple, Self

from torch import Tensor

from rowdelta.errors import DeltaError, StreamError
from rowdelta.log.format import codec
from rowdelta.log.format.records import Commit, Wire, checksum, lossiest
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.log.read.downloads import Files, download
from rowdelta.log.storage.log import Log
from rowdelta.specs import Schema
from rowdelta.types import PathLike, TableRows, check_all_dense, check_dense, check_rows

IN_MEMORY_BYTES = 128 << 20


def checked_contents(
    log: Log,
    commit: Commit,
    schema: Schema,
    only: TableSubset | None = None,
    files: Files | None = None,
) -> Files:
    """The commit's files, one at a time. Raises unless they are intact and fit ``schema``.

    What is missing from all of them raises only after the last.

    Args:
        only: Leave out all else.
        files: The commit's, from ``download``, if they are on their way already.
    """
    if commit.fingerprint != schema.fingerprint:
        raise DeltaError("it was made for another model than the snapshot before it")
    if files is None:
        (files,) = download(log, [commit], only)
    cells: collections.Counter[str] = collections.Counter()
    columns: dict[tuple[str, str], list[int]] = {}
    dense: set[str] = set()
    for contents in files:
        check_dense(contents.dense, schema)
        for fqn, rows in contents.tables.items():
            check_rows(fqn, rows, schema)
        if only is not None:
            contents = _trimmed(contents, only, schema)
        dense.update(contents.dense)
        for fqn, rows in contents.tables.items():
            cells[fqn] += rows.values.numel()
            if rows.columns is not None:
                columns.setdefault(same_rows(fqn, rows), []).extend(rows.columns.tolist())
        yield contents

    for (fqn, _), found in columns.items():
        _, dim = schema.tables[fqn]
        if sorted(found) != list(range(dim)):
            raise DeltaError(f"table {fqn!r}: some rows come with only some of their columns")
    if commit.kind == "snapshot" or commit.format_version == 1:
        wanted = only or TableSubset.of(schema)
        if commit.kind == "snapshot":
            _check_all_rows(cells, wanted, schema)
        check_all_dense(dense | (schema.dense.keys() - wanted.dense), schema)


def _check_all_rows(cells: Mapping[str, int], wanted: TableSubset, schema: Schema) -> None:
    for fqn, rows in wanted.tables.items():
        _, dim = schema.tables[fqn]
        if cells[fqn] != (rows.stop - rows.start) * dim:
            raise DeltaError(f"table {fqn!r}: the snapshot does not hold each row once")


def _trimmed(contents: codec.Contents, only: TableSubset, schema: Schema) -> codec.Contents:
    tables = {}
    for fqn, rows in contents.tables.items():
        if fqn not in only.tables:
            continue
        size, _ = schema.tables[fqn]
        if only.tables[fqn] != range(size):
            rows = only.trimmed(fqn, rows)
        if len(rows.ids):
            tables[fqn] = rows
    dense = {name: tensor for name, tensor in contents.dense.items() if name in only.dense}
    return codec.Contents(contents.header, tables, dense)


def joined(files: Files, schema: Schema) -> Files:
    """Checked files, with whole rows. Column shards wait for the file that has the last of them."""
    waiting: dict[tuple[str, str], list[TableRows]] = {}
    for contents in files:
        tables = {}
        for fqn, rows in contents.tables.items():
            if rows.columns is None:
                tables[fqn] = rows
                continue
            key, (_, dim) = same_rows(fqn, rows), schema.tables[fqn]
            waiting.setdefault(key, []).append(rows)
            if sum(shard.values.shape[1] for shard in waiting[key]) == dim:
                tables[fqn] = TableRows.join_columns(fqn, waiting.pop(key), dim)
        yield codec.Contents(contents.header, tables, contents.dense)


def same_rows(fqn: str, rows: TableRows) -> tuple[str, str]:
    """A key that the column shards of the same rows have in common."""
    return fqn, checksum(rows.ids.numpy().tobytes())


class StreamedCommit:
    """A commit that is read once, as its files come. Damage may show only after some rows.

    The arguments are those of ``checked_contents``.
    """

    def __init__(
        self, log: Log, commit: Commit, schema: Schema, only: TableSubset | None, files: Files
    ) -> None:
        self.dense: dict[str, Tensor] = {}  # complete once all rows are through
        self._files = joined(checked_contents(log, commit, schema, only, files), schema)

    def rows(self) -> Iterator[tuple[str, TableRows]]:
        for contents in self._files:
            self.dense |= contents.dense
            yield from contents.tables.items()


class _Spooled(NamedTuple):
    """Where some rows wait in the temporary file."""

    start: int
    size: int


class StagedCommit:
    """A commit that is intact and fits ``schema``, and that no longer depends on the store.

    Beyond ``IN_MEMORY_BYTES`` it waits in a temporary file in ``folder``, so a snapshot needs no
    second copy of the tables in memory. Use it as a context manager. ``only`` and ``files``
    are as for ``checked_contents``.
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
        self.wire: Wire = "exact"  # the lossiest of its files'
        self._seq = commit.seq
        self._schema = schema
        self._folder = folder
        self._spool: IO[bytes] | None = None
        self._nbytes = 0
        # For each chunk of rows, its table and its column shards. Whole rows are one shard.
        self._chunks: list[tuple[str, list[TableRows | _Spooled]]] = []
        try:
            self._read(checked_contents(log, commit, schema, only, files))
        except BaseException:
            self.close()
            raise

    def rows(self) -> Iterator[tuple[str, TableRows]]:
        """Chunks of whole rows, each with its table's fqn. They can be gone through again."""
        for fqn, shards in self._chunks:
            parts = [self._fetch(shard) for shard in shards]
            if parts[0].columns is None:
                yield fqn, parts[0]
            else:
                _, dim = self._schema.tables[fqn]
                yield fqn, TableRows.join_columns(fqn, parts, dim)

    def close(self) -> None:
        self._chunks = []
        if self._spool is not None:
            with contextlib.suppress(OSError):
                self._spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self, files: Files) -> None:
        shards: dict[tuple[str, str], list[TableRows | _Spooled]] = {}
        for contents in files:
            self.dense |= contents.dense
            self.wire = lossiest([self.wire, contents.header.wire])
            for fqn, rows in contents.tables.items():
                held = self._hold(rows)
                if rows.columns is None:
                    self._chunks.append((fqn, [held]))
                else:
                    shards.setdefault(same_rows(fqn, rows), []).append(held)
        self._chunks += [(fqn, group) for (fqn, _), group in shards.items()]

    def _hold(self, rows: TableRows) -> TableRows | _Spooled:
        self._nbytes += rows.nbytes
        if self._nbytes <= IN_MEMORY_BYTES:
            return rows
        data = codec.encode(codec.FileHeader("", "", 0), {"": rows}, {})
        try:
            if self._spool is None:
                self._spool = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            start = self._spool.tell()
            self._spool.write(data)
            self._spool.flush()
        except OSError as error:
            raise StreamError(f"cannot stage seq {self._seq} in staging_dir: {error}") from error
        return _Spooled(start, len(data))

    def _fetch(self, shard: TableRows | _Spooled) -> TableRows:
        if isinstance(shard, TableRows):
            return shard
        assert self._spool is not None
        self._spool.seek(shard.start)
        return codec.decode(self._spool.read(shard.size), "the staging file").tables[""]
