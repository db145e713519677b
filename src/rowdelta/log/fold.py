"""Folds a snapshot and the deltas after it into the state that they lead to."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from rowdelta.errors import FormatError
from rowdelta.log.codec import FileHeader
from rowdelta.log.digests import Tally, wider
from rowdelta.log.log import Log
from rowdelta.log.records import Commit, Digests, Wire, digests_after, lossiest
from rowdelta.log.staging import StagedCommit
from rowdelta.log.writer import PartWriter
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
        changes: dict[str, list[TableRows]] = {}
        dense: dict[str, Tensor] = {}
        wires: set[Wire] = set()
        for delta in deltas:
            with stage(delta) as staged:
                dense |= staged.dense
                wires.add(staged.wire)
                for fqn, rows in staged.rows():
                    if len(rows.ids):
                        _add_change(changes.setdefault(fqn, []), rows)
        self._latest = {fqn: TableRows.stack(parts) for fqn, parts in changes.items()}
        self._snapshot = stage(snapshot)
        self.dense = self._snapshot.dense | dense
        self.wire = lossiest([self._snapshot.wire, *wires])

    def rows(self) -> Iterator[tuple[str, TableRows]]:
        for fqn, rows in self._snapshot.rows():
            if fqn in self._latest:
                rows = _overwritten(rows, self._latest[fqn])
            yield fqn, rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._snapshot.close()


def fold(log: Log, commits: Sequence[Commit], position: Position, label: str = "") -> Commit:
    """Write the state after a plan's ``commits`` to data files, and return their snapshot record.

    The record is not in the log yet. Raises unless the state has the last commit's digests.
    """
    schema = schema_of(commits[0])
    tally = Tally(schema.tables)
    with Folded(commits, lambda commit: StagedCommit(log, commit, schema)) as state:
        header = FileHeader(schema.fingerprint, *position, state.wire)
        writer = PartWriter(log.store, header, label=label)
        for fqn, rows in state.rows():
            tally.add_rows(fqn, rows)
            writer.write(fqn, rows)
        tally.add_dense(state.dense)
        for name, tensor in state.dense.items():
            writer.write_dense(name, tensor)
    last, recorded = commits[-1], digests_after(commits)
    check_digests(last.seq, recorded, tally.digests())
    return Commit(
        "snapshot",
        *position,
        schema.fingerprint,
        writer.finish(),
        schema,
        recorded or tally.digests(),
        state.wire,
        rolls_back_to=last.rolls_back_to,
        programs=last.programs,
        metadata=last.metadata,
        time=last.time,
    )


def check_digests(seq: int, recorded: Digests | None, found: Digests) -> None:
    """Raise unless ``found``, worked out from the data files, is what the records say."""
    if recorded is None:
        return
    names = recorded.differing(found)
    if names:
        raise FormatError(f"the values of {names} at seq {seq} do not match their digests")


def _add_change(parts: list[TableRows], rows: TableRows) -> None:
    """Append ``rows``, and drop superseded ones each time that the list has doubled."""
    parts.append(rows)
    if sum(len(part.ids) for part in parts[1:]) > len(parts[0].ids):
        parts[:] = [TableRows.stack(parts)]


def _overwritten(rows: TableRows, newer: TableRows) -> TableRows:
    """``rows``, changed in place where the sorted ``newer`` has the same ids."""
    dtype = wider(rows.values.dtype, newer.values.dtype)  # the trainer may have been cast
    rows = replace(rows, values=rows.values.to(dtype))
    place = torch.searchsorted(newer.ids, rows.ids).clamp_(max=len(newer.ids) - 1)
    found = newer.ids[place] == rows.ids
    rows.values[found] = newer.values[place[found]].to(dtype)
    if rows.raw_ids is not None and newer.raw_ids is not None:
        rows.raw_ids[found] = newer.raw_ids[place[found]]
    return rows
