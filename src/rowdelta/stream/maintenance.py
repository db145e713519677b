"""Upkeep of a log. None of it needs the model."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rowdelta.errors import ArgumentError, DeltaError, FormatError, StreamError
from rowdelta.specs import Schema
from rowdelta.stream.codec import FileHeader
from rowdelta.stream.log import CHECKPOINTS, COMMITS, DATA, Commit, Listing, Log, record_name
from rowdelta.stream.sink import LogSink
from rowdelta.stream.staging import Staged
from rowdelta.stream.store import Url
from rowdelta.types import Position, TableRows

Options = Mapping[str, Any] | None


@dataclass
class Report:
    """``strays`` are files that no record names. They are harmless, and retention deletes them."""

    head: int
    files_checked: int = 0
    problems: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)


def open_log(url: Url, storage_options: Options = None) -> tuple[Log, Listing]:
    log = Log(url, storage_options)
    listing = log.listing()
    if not listing.head:
        raise FormatError(f"{log.store.url!r} is not a rowdelta log, or has no commit yet")
    return log, listing


def verify(url: Url, storage_options: Options = None) -> Report:
    """Check every checksum, that every row fits its table, and that the chain has no gap."""
    log, listing = open_log(url, storage_options)
    report, named = Report(listing.head), set()
    reachable: Position | None = None
    schema: Schema | None = None
    records = listing.records()
    previous = records[0][0] - 1
    for seq, folder in records:
        if seq > previous + 1:
            report.problems.append(f"the commits from seq {previous + 1} to {seq - 1} are missing")
        previous, name = seq, record_name(folder, seq)
        named.add(name)
        try:
            commit = log.record(seq, folder)
            named.update(f"{DATA}/{file.name}" for file in commit.files)
            report.files_checked += 1 + len(commit.files)
            is_next = commit.follows(reachable) or commit.position == reachable
            if commit.kind == "delta" and not is_next and not report.problems:
                report.problems.append(f"no snapshot or delta leads up to {name}")
            reachable, schema = commit.position, commit.model or schema
            if schema is None:
                for _ in log.contents(commit):
                    pass
            elif commit.fingerprint != schema.fingerprint:
                raise DeltaError("it was made for another model than the snapshot before it")
            else:
                Staged(log, commit, schema, keep=False)
        except (FormatError, DeltaError) as error:
            report.problems.append(f"seq {seq}: {error}")
    with log.reading(DATA):
        present = [
            f"{d}/{name}" for d in (COMMITS, CHECKPOINTS, DATA) for name in log.store.list(d)
        ]
    report.strays = [name for name in present if name not in named]
    return report


def compact(url: Url, keep_snapshots: int = 1, storage_options: Options = None) -> int:
    """Fold the log into a snapshot of its head, delete older history, and return the head's seq.

    It takes no new seq, so a live trainer and its replicas carry on undisturbed.
    """
    if keep_snapshots < 1:
        raise ArgumentError(f"keep_snapshots must be at least 1, not {keep_snapshots}")
    log, listing = open_log(url, storage_options)
    chain = _chain(log, listing, listing.head)
    with _writing(log):
        if len(chain) > 1:
            log.add_checkpoint(_fold(log, chain, chain[-1].position))
        else:  # older history may only go if this snapshot is sound
            Staged(log, chain[0], _schema(chain[0]), keep=False)
        log.prune(keep_snapshots)
    return listing.head


def rollback(url: Url, seq: int, storage_options: Options = None) -> int:
    """Publish the state at ``seq`` again, as a new run. Returns its seq. Fences a live trainer."""
    log, listing = open_log(url, storage_options)
    if seq not in listing.commits + listing.checkpoints:
        oldest = min(listing.commits + listing.checkpoints)
        raise ArgumentError(f"seq {seq} is not in the log, which holds {oldest} to {listing.head}")
    with _writing(log):
        position = Position(uuid.uuid4().hex, listing.head + 1)
        snapshot = _fold(log, _chain(log, listing, seq), position)
        # A live trainer has moved on meanwhile, and a snapshot can stand at any seq.
        snapshot = replace(snapshot, seq=log.listing().head + 1)
        log.append(snapshot)
    return snapshot.seq


@contextlib.contextmanager
def _writing(log: Log) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StreamError(f"cannot write to {log.store.url!r}: {error}") from error


def _schema(snapshot: Commit) -> Schema:
    if snapshot.model is None:
        raise FormatError(f"the snapshot at seq {snapshot.seq} does not describe its model")
    return snapshot.model


def _chain(log: Log, listing: Listing, seq: int) -> list[Commit]:
    """The newest snapshot up to ``seq``, and the deltas from there to ``seq``."""
    earlier = Listing(*([other for other in seqs if other <= seq] for seqs in listing))
    errors: list[FormatError] = []
    snapshot = next(log.snapshots(earlier, errors), None)
    if snapshot is None:
        raise errors[0] if errors else FormatError(f"no snapshot leads up to seq {seq}")
    chain = [snapshot]
    while chain[-1].seq < seq:
        commit = log.record(chain[-1].seq + 1)
        if not commit.follows(chain[-1].position) or commit.fingerprint != snapshot.fingerprint:
            raise FormatError(f"seq {commit.seq} does not follow {chain[-1].position}")
        chain.append(commit)
    return chain


def _fold(log: Log, chain: list[Commit], position: Position) -> Commit:
    """Write the state at the end of ``chain`` as a snapshot. Memory follows the rows changed."""
    schema = _schema(chain[0])
    changes: dict[str, list[TableRows]] = {}
    dense = None
    for commit in chain[1:]:
        with contextlib.closing(Staged(log, commit, schema)) as delta:
            dense = delta.dense
            for fqn, rows in delta.rows():
                parts = changes.setdefault(fqn, [])
                parts.append(rows)
                if sum(len(part.ids) for part in parts[1:]) > len(parts[0].ids):
                    parts[:] = [TableRows.stack(parts)]
    latest = {fqn: TableRows.stack(parts) for fqn, parts in changes.items()}

    sink = LogSink(log)
    sink.begin(FileHeader(chain[0].fingerprint, *position))
    with contextlib.closing(Staged(log, chain[0], schema)) as snapshot:
        for fqn, rows in snapshot.rows():
            sink.write(fqn, _patched(rows, latest[fqn]) if fqn in latest else rows)
        for name, tensor in (snapshot.dense if dense is None else dense).items():
            sink.write_dense(name, tensor)
    return Commit("snapshot", *position, chain[0].fingerprint, sink.finish(), schema)


def _patched(rows: TableRows, newer: TableRows) -> TableRows:
    place = torch.searchsorted(newer.ids, rows.ids).clamp_(max=len(newer.ids) - 1)
    found = newer.ids[place] == rows.ids
    rows.values[found] = newer.values[place[found]].to(rows.values.dtype)
    if rows.raw_ids is not None and newer.raw_ids is not None:
        rows.raw_ids[found] = newer.raw_ids[place[found]]
    return rows
