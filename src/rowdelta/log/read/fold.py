"""Folds a snapshot and the deltas after it into the state that they lead to."""

import contextlib
import operator
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from torch import Tensor

from rowdelta.log.format.digests import DigestBuilder, dense_digest
from rowdelta.log.format.records import Commit, DataFile, Digest, Digests, Wire, schema_of
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.log.read import staging
from rowdelta.log.read.downloads import buffer_bytes, download_sparingly, newest_dense
from rowdelta.log.read.overlay import RowOverlay
from rowdelta.log.read.staging import StagedCommit, StreamedCommit
from rowdelta.log.read.training_state import state_commits, table_histories
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.writer import DataFileWriter
from rowdelta.specs import Schema
from rowdelta.types import TableRows, dtype_named

_OVERLAY_SHARE = 1 / 64  # of a snapshot's size: the changed rows that a fold may hold in memory


class FoldedState:
    """The state after a snapshot and its deltas, read like one snapshot. It is a context manager.

    The newest value of each row in the deltas is laid over the snapshot's chunks as they go by. So
    memory grows only with the rows that the deltas change. ``rows`` can be iterated many times.
    """

    def __init__(self, commits: Sequence[Commit], stage: Callable[[Commit], StagedCommit]) -> None:
        snapshot, *deltas = commits
        self._overlay = RowOverlay()
        for delta in reversed(deltas):
            with stage(delta) as staged:
                self._overlay.add_older_delta(staged)
        self._snapshot = stage(snapshot)
        self.dense = self._snapshot.dense | self._overlay.dense

    def rows(self) -> Iterator[tuple[str, TableRows]]:
        for fqn, rows in self._snapshot.rows():
            yield fqn, self._overlay.overwrite(fqn, rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._snapshot.close()


def stream_fold(
    log: Log, commits: Sequence[Commit], only: TableSubset | None = None
) -> Generator[tuple[dict[str, TableRows], dict[str, Tensor]], None, None]:
    """Yield the state after a snapshot and its deltas: the rows and dense tensors of each file.

    Each file is read once, and few are in memory at a time.

    Args:
        only: The part of the state to read. By default, all of it.
    """
    snapshot, *deltas = commits
    schema = schema_of(snapshot)
    staging.check_row_counts(snapshot, schema)
    max_bytes = max(buffer_bytes(commits), _OVERLAY_SHARE * snapshot.size)
    with contextlib.closing(RowOverlay(min(max_bytes, staging.IN_MEMORY_BYTES))) as overlay:
        downloads = download_sparingly(log, commits[::-1], only)
        for delta in reversed(deltas):
            overlay.add_older_delta(StreamedCommit(log, delta, schema, only, next(downloads)))
        files = staging.checked_files(log, snapshot, schema, only, next(downloads))
        for file in staging.join_column_shards(files, schema):
            tables = {fqn: overlay.overwrite(fqn, rows) for fqn, rows in file.tables.items()}
            yield tables, {name: overlay.dense.get(name, old) for name, old in file.dense.items()}


def write_fold(
    log: Log,
    commits: Sequence[Commit],
    writer: DataFileWriter,
    only: TableSubset | None = None,
    cast_like: Digests | None = None,
    retry: Callable[..., Any] = operator.call,
) -> Digests:
    """Give ``writer`` the state after a snapshot and its deltas, and return that state's digests.

    The caller finishes the writer.

    Args:
        only: The part of the state to write. By default, all of it.
        cast_like: Digests whose dtypes the tables are cast to.
        retry: Is given each of the writer's methods and its arguments, to call.
    """
    builder = DigestBuilder(schema_of(commits[0]).tables if only is None else only.tables)
    with contextlib.closing(stream_fold(log, commits, only)) as parts:
        for tables, dense in parts:
            for fqn, rows in tables.items():
                if cast_like is not None:
                    dtype = dtype_named(cast_like.tables[fqn].dtype)
                    rows = replace(rows, values=rows.values.to(dtype))
                builder.add_rows(fqn, rows)
                retry(writer.write, fqn, rows)
            builder.add_dense(dense)
            for name, tensor in dense.items():
                retry(writer.write_dense, name, tensor)
    return builder.digests()


def write_training_state_fold(
    log: Log,
    commits: Sequence[Commit],
    writer: DataFileWriter,
    only: TableSubset | None = None,
    retry: Callable[..., Any] = operator.call,
) -> Digests:
    """Do as ``write_fold`` does, for the training state. There may be none."""
    state = commits[-1].training_state
    if state is None:
        return Digests({}, {})
    if only is None:
        rows = {name: range(size) for name, (size, _) in state.tables.items()}
        only = TableSubset(rows, state.digests.dense.keys())
    tables: dict[str, Digest] = {}
    dense = {}
    for history in table_histories(commits):
        subset = only.within(schema_of(history[0]))
        tables |= write_fold(log, history, writer, subset, retry=retry).tables
    for name, tensor in newest_dense(log, state_commits(commits), only.dense):
        dense[name] = dense_digest(tensor)
        retry(writer.write_dense, name, tensor)
    return Digests(tables, dense)


def as_snapshot(
    commits: Sequence[Commit],
    schema: Schema,
    files: list[DataFile],
    state_files: list[DataFile],
    digests: Digests,
    wire: Wire,
) -> Commit:
    """Return the record for files with the whole model and training state after ``commits``."""
    commit, state = commits[-1], commits[-1].training_state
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
        training_state=state and replace(state, files=state_files, whole_tables=(*state.tables,)),
    )
