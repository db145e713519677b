"""Folds a snapshot and the deltas after it into the state that they lead to."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Self

from torch import Tensor

from rowdelta.errors import DeltaError, FormatError
from rowdelta.log.format.codec import Contents, FileHeader
from rowdelta.log.format.digests import Tally
from rowdelta.log.format.records import Commit, DataFile, Digests, Wire, digests_after, lossiest
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.log.read import staging
from rowdelta.log.read.changes import Changes
from rowdelta.log.read.downloads import Files, download
from rowdelta.log.read.staging import StagedCommit, checked_contents, joined
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.writer import PartWriter
from rowdelta.specs import Schema
from rowdelta.types import Position, TableRows


def schema_of(snapshot: Commit) -> Schema:
    if snapshot.model is None:
        raise FormatError(f"the snapshot at seq {snapshot.seq} does not describe its model")
    return snapshot.model


class Folded:
    """The state after a plan's ``commits``, to be read as a StagedCommit is.

    Memory follows the number of rows that the deltas change. Use it as a context manager.
    """

    def __init__(self, commits: Sequence[Commit], stage: Callable[[Commit], StagedCommit]) -> None:
        snapshot, *deltas = commits
        self._changes = Changes()
        dense: dict[str, Tensor] = {}
        wires: set[Wire] = set()
        for delta in reversed(deltas):
            with stage(delta) as staged:
                dense = staged.dense | dense
                wires.add(staged.wire)
                for fqn, rows in staged.rows():
                    self._changes.add_older(fqn, rows)
        self._snapshot = stage(snapshot)
        self.dense = self._snapshot.dense | dense
        self.wire = lossiest([self._snapshot.wire, *wires])

    def rows(self) -> Iterator[tuple[str, TableRows]]:
        for fqn, rows in self._snapshot.rows():
            yield fqn, self._changes.overwrite(fqn, rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._snapshot.close()


def whole_rows(
    log: Log, commits: Sequence[Commit], schema: Schema, only: TableSubset | None = None
) -> Files:
    """The checked files of one commit after another, with their column shards joined."""
    for commit, files in zip(commits, download(log, commits, only), strict=True):
        yield from joined(checked_contents(log, commit, schema, only, files), schema)


def folded_files(log: Log, commits: Sequence[Commit], only: TableSubset | None = None) -> Files:
    """The files of a plan's snapshot, with the values that they have after its deltas.

    Each file is read once, and few are in memory at a time. Damage may show only at the end.
    """
    snapshot, *deltas = commits
    schema = schema_of(snapshot)
    check_room(snapshot, schema)
    dense: dict[str, Tensor] = {}
    with contextlib.closing(Changes(staging.IN_MEMORY_BYTES)) as changes:
        for file in whole_rows(log, deltas[::-1], schema, only):
            dense = file.dense | dense
            for fqn, rows in file.tables.items():
                changes.add_older(fqn, rows)
        for file in whole_rows(log, [snapshot], schema, only):
            tables = {fqn: changes.overwrite(fqn, rows) for fqn, rows in file.tables.items()}
            its_dense = {name: dense.get(name, tensor) for name, tensor in file.dense.items()}
            yield Contents(file.header, tables, its_dense)


def fold(log: Log, commits: Sequence[Commit], position: Position, label: str = "") -> Commit:
    """Write the state after a plan's ``commits`` to data files, and return their snapshot record.

    The record is not in the log yet. Raises unless the state has the last commit's digests.
    """
    schema = schema_of(commits[0])
    tally = Tally(schema.tables)
    wire = lossiest(_wire_of(log, commit) for commit in commits)
    writer = PartWriter(log.store, FileHeader(schema.fingerprint, *position, wire), label=label)
    try:
        for file in folded_files(log, commits):
            tally.add(file.tables, file.dense)
            for fqn, rows in file.tables.items():
                writer.write(fqn, rows)
            for name, tensor in file.dense.items():
                writer.write_dense(name, tensor)
        recorded = digests_after(commits)
        check_digests(commits[-1].seq, recorded, tally.digests())
    except Exception:
        writer.discard()
        raise
    snapshot = as_snapshot(commits, schema, writer.finish(), recorded or tally.digests(), wire)
    return replace(snapshot, run_id=position.run_id, seq=position.seq)


def as_snapshot(
    commits: Sequence[Commit], schema: Schema, files: list[DataFile], digests: Digests, wire: Wire
) -> Commit:
    """The record of ``files``, which hold the whole state that a plan's ``commits`` lead to."""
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


def check_digests(seq: int, recorded: Digests | None, found: Digests) -> None:
    """Raise unless ``found``, worked out from the data files, is what the records say."""
    if recorded is None:
        return
    names = recorded.differing(found)
    if names:
        raise FormatError(f"the values of {names} at seq {seq} do not match their digests")


def check_room(snapshot: Commit, schema: Schema) -> None:
    """A damaged record must not decide how much is allocated for each row of a table."""
    room = snapshot.size
    for fqn, (rows, _) in schema.tables.items():
        if rows > room:
            raise DeltaError(f"table {fqn!r}: the snapshot does not hold each row once")


def _wire_of(log: Log, commit: Commit) -> Wire:
    if commit.wire is not None:
        return commit.wire
    (files,) = download(log, [replace(commit, files=commit.files[:1])])  # format 1 says it there
    return lossiest(file.header.wire for file in files)
