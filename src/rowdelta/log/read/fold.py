"""Folds a snapshot and the deltas after it into the state that they lead to."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from torch import Tensor

from rowdelta.log.format.digests import DigestBuilder
from rowdelta.log.format.records import Commit, DataFile, Digests, Wire, schema_of
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.log.read import staging
from rowdelta.log.read.overlay import RowOverlay
from rowdelta.log.read.staging import StreamedCommit
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.writer import DataFileWriter
from rowdelta.specs import Schema
from rowdelta.types import TableRows, dtype_named


class FoldedState:
    """The state after a snapshot and its deltas, read like one snapshot. It is a context manager.

    The deltas are read at once, and the newest value of each row is laid over the snapshot's chunks
    as they go by. So memory grows only with the rows that the deltas change.

    Args:
        open_commit: Called once for each commit, newest first. If it stages the snapshot, ``rows``
            can be iterated many times. If it streams it, ``dense`` is complete only after ``rows``.
        max_bytes: Changed rows beyond this size wait in a temporary file.
    """

    def __init__(
        self,
        commits: Sequence[Commit],
        open_commit: Callable[[Commit], StreamedCommit],
        max_bytes: float = math.inf,
    ) -> None:
        snapshot, *deltas = commits
        self._overlay = RowOverlay(max_bytes)
        self._changed_dense: dict[str, Tensor] = {}
        try:
            for delta in reversed(deltas):
                with open_commit(delta) as reader:
                    for fqn, rows in reader.rows():
                        self._overlay.add_older(fqn, rows)
                    self._changed_dense = reader.dense | self._changed_dense
            self._snapshot = open_commit(snapshot)
        except BaseException:
            self._overlay.close()
            raise

    @property
    def dense(self) -> dict[str, Tensor]:
        return self._snapshot.dense | self._changed_dense

    def rows(self) -> Iterator[tuple[str, TableRows]]:
        for fqn, rows in self._snapshot.rows():
            yield fqn, self._overlay.overwrite(fqn, rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._snapshot.close()
        self._overlay.close()


def write_fold(
    log: Log,
    commits: Sequence[Commit],
    writer: DataFileWriter,
    only: TableSubset | None = None,
    cast_like: Digests | None = None,
    retry: Callable[..., Any] = operator.call,
) -> Digests:
    """Give ``writer`` the state after a snapshot and its deltas, and return that state's digests.

    Each file is read once, and few are in memory at a time. The caller finishes the writer.

    Args:
        only: The part of the state to write. By default, all of it.
        cast_like: Digests whose dtypes the tables are cast to.
        retry: Makes each call of the writer.
    """
    schema = schema_of(commits[0])
    staging.check_row_counts(commits[0], schema)
    readers = staging.stream_commits(log, commits[::-1], schema, only)
    builder = DigestBuilder(schema.tables if only is None else only.tables)
    with FoldedState(commits, lambda _: next(readers), staging.IN_MEMORY_BYTES) as state:
        for fqn, rows in state.rows():
            if cast_like is not None:
                dtype = dtype_named(cast_like.tables[fqn].dtype)
                rows = replace(rows, values=rows.values.to(dtype))
            builder.add_rows(fqn, rows)
            retry(writer.write, fqn, rows)
        builder.add_dense(state.dense)
        for name, tensor in state.dense.items():
            retry(writer.write_dense, name, tensor)
    return builder.digests()


def as_snapshot(
    commits: Sequence[Commit], schema: Schema, files: list[DataFile], digests: Digests, wire: Wire
) -> Commit:
    """Return the record for ``files``, which hold the whole state after ``commits``."""
    commit = commits[-1]
    is_unchanged = not any(delta.files for delta in commits[1:])
    return Commit(
        "snapshot",
        *commit.position,
        schema.fingerprint,
        files,
        schema,
        digests,
        wire,
        rolls_back_to=commits[0].rolls_back_to if is_unchanged else None,
        programs=commit.programs,
        metadata=commit.metadata,
        extra_state=commit.extra_state,
        time=commit.time,
    )
