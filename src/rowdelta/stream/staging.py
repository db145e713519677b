"""Reads and checks a whole commit before any of it touches a model."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from torch import Tensor

from rowdelta.errors import DeltaError, StreamError
from rowdelta.specs import Schema
from rowdelta.stream import codec
from rowdelta.stream.apply import check_rows
from rowdelta.stream.log import Commit, Log, checksum
from rowdelta.stream.store import Url
from rowdelta.types import TableRows

IN_MEMORY_BYTES = 128 << 20


class Staged:
    """A commit that is intact and fits ``schema``, and that no longer depends on the store.

    Beyond ``IN_MEMORY_BYTES`` it waits in a temporary file, so a snapshot needs no second copy of
    the tables in memory. With ``keep=False`` it is only checked.
    """

    def __init__(
        self, log: Log, commit: Commit, schema: Schema, folder: Url | None = None, keep: bool = True
    ) -> None:
        self.commit = commit
        self.dense: dict[str, Tensor] = {}
        self._schema, self._folder = schema, folder
        self._spool: IO[bytes] | None = None
        self._held = 0
        # Pieces with the same table and ids are the column shards of the same rows.
        self._pieces: dict[tuple[str, Any], list[TableRows | tuple[int, int]]] = {}
        try:
            self._read(log, keep)
        except BaseException:
            self.close()
            raise

    def _read(self, log: Log, keep: bool) -> None:
        cells = dict.fromkeys(self._schema.tables, 0)
        columns: dict[tuple[str, Any], list[int]] = {}
        for contents in log.contents(self.commit):
            self.dense |= contents.dense
            for fqn, rows in contents.tables.items():
                check_rows(fqn, rows, self._schema)
                cells[fqn] += rows.values.numel()
                key: tuple[str, Any] = (fqn, len(self._pieces))
                if rows.columns is not None:
                    key = (fqn, checksum(rows.ids.numpy().tobytes()))
                    columns.setdefault(key, []).extend(rows.columns.tolist())
                if keep:
                    self._pieces.setdefault(key, []).append(self._hold(rows))
        for (fqn, _), found in columns.items():
            if sorted(found) != list(range(self._schema.tables[fqn][1])):
                raise DeltaError(f"table {fqn!r}: some rows come with only some of their columns")
        for fqn, (size, dim) in self._schema.tables.items():
            if self.commit.kind == "snapshot" and cells[fqn] != size * dim:
                raise DeltaError(f"table {fqn!r}: the snapshot does not hold each row once")

    def _hold(self, rows: TableRows) -> TableRows | tuple[int, int]:
        self._held += rows.nbytes
        if self._held <= IN_MEMORY_BYTES:
            return rows
        try:
            self._spool = self._spool or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            start = self._spool.tell()
            size = self._spool.write(codec.encode(codec.FileHeader("", "", 0), {"": rows}, {}))
            self._spool.flush()
        except OSError as error:
            raise StreamError(
                f"cannot stage seq {self.commit.seq} in staging_dir: {error}"
            ) from error
        return start, size

    def _fetch(self, piece: TableRows | tuple[int, int]) -> TableRows:
        if isinstance(piece, TableRows):
            return piece
        assert self._spool is not None
        self._spool.seek(piece[0])
        return codec.decode(self._spool.read(piece[1]), "the staging file").tables[""]

    def rows(self) -> Iterator[tuple[str, TableRows]]:
        """Chunks of whole rows."""
        for (fqn, _), pieces in self._pieces.items():
            parts = [self._fetch(piece) for piece in pieces]
            if parts[0].columns is None:
                yield fqn, parts[0]
            else:
                yield fqn, TableRows.join_columns(fqn, parts, self._schema.tables[fqn][1])

    def close(self) -> None:
        self._pieces = {}
        if self._spool is not None:
            with contextlib.suppress(OSError):
                self._spool.close()
