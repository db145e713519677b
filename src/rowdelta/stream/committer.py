"""Numbers a writer's commits, and makes each visible once every rank's files are durable."""

import collections
import functools
import itertools
import uuid
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import tenacity

from rowdelta.errors import FencedError, FormatError, RowDeltaWarning, StreamError
from rowdelta.specs import Schema
from rowdelta.stream.log import Commit, DataFile, Log
from rowdelta.tracking.peers import Peers
from rowdelta.types import Position

Part = Future[list[DataFile]]

_MAX_IN_FLIGHT = 16


class _InFlight(NamedTuple):
    committed: Future[None]
    undo: Callable[[], None]


class Committer:
    """Commits run in order on a background thread, and have the same outcome on every rank.

    Once one fails, ``failure`` says why, and all later ones fail too until ``settle``.
    """

    def __init__(
        self,
        log: Log,
        schema: Schema,
        peers: Peers,
        retry: tenacity.Retrying,
        keep_snapshots: int | None,
    ) -> None:
        self.failure: Exception | None = None
        self.rows = self.nbytes = 0  # durable, over all ranks
        self._log, self._schema, self._peers = log, schema, peers
        self._retry, self._keep_snapshots = retry, keep_snapshots
        self._thread = ThreadPoolExecutor(1, "rowdelta-commit")
        self._in_flight: collections.deque[_InFlight] = collections.deque()
        self._queued: Position | None = None
        self._durable: Position | None = None
        self._highest_seq = 0
        self._in_doubt = False

    @property
    def needs_snapshot(self) -> bool:
        """Whether the next commit begins a run."""
        return self._queued is None

    @property
    def is_idle(self) -> bool:
        return not self._in_flight

    def next_position(self, peers: Peers) -> Position:
        """``peers`` are those of the calling thread."""
        if self._queued is None:
            run_id, head = peers.run(lambda: (uuid.uuid4().hex, self._log.listing().head))[0]
            return Position(run_id, max(head, self._highest_seq) + 1)
        run_id, seq = self._queued
        if self._in_doubt:
            # A commit that reported a failure may have landed. Its rows are pending again, so a
            # delta after it is still right.
            seq += peers.run(lambda: self._has_landed(Position(run_id, seq + 1)))[0]
            self._queued = self._durable = Position(run_id, seq)
            self._in_doubt = False
        return Position(run_id, seq + 1)

    def submit(self, position: Position, parts: dict[str, Part], undo: Callable[[], None]) -> None:
        """Commit this rank's ``"delta"``, ``"snapshot"``, or both. ``settle`` may call ``undo``."""
        self._in_flight.append(_InFlight(self._thread.submit(self._commit, position, parts), undo))
        self._queued = position

    def wait(self, timeout: float | None) -> None:
        try:
            if self._in_flight:
                self._in_flight[-1].committed.exception(timeout)
        except TimeoutError:
            raise StreamError(f"a publish is still being written after {timeout} s") from None
        self.forget_committed()

    def forget_committed(self) -> None:
        """Release what has landed. Waits for the oldest commit if too many are in flight."""
        while self._in_flight:
            oldest = self._in_flight[0].committed
            if not (oldest.done() or len(self._in_flight) >= _MAX_IN_FLIGHT) or oldest.exception():
                return
            self._in_flight.popleft()

    def settle(self) -> Exception | None:
        """Wait for all that is in flight, undo what failed, and return why it did."""
        while self._in_flight:
            committed, undo = self._in_flight.pop()
            if committed.exception() is not None:
                undo()
        failure = self.failure
        if isinstance(failure, FormatError):  # the chain is broken: start a new one
            self._durable = None
        if not isinstance(failure, FencedError):  # a fenced writer stays failed
            self.failure = None
        self._queued = self._durable
        self._in_doubt |= failure is not None
        return failure

    def close(self) -> None:
        self._thread.shutdown()
        self._peers.close()

    def _has_landed(self, position: Position) -> bool:
        try:
            return self._log.record(position.seq).position == position
        except FormatError:
            return False

    def _commit(self, position: Position, parts: dict[str, Part]) -> None:
        if self.failure is not None:
            raise self.failure
        try:
            ranks = self._peers.run(lambda: {kind: part.result() for kind, part in parts.items()})
            files = {kind: [*itertools.chain(*(rank[kind] for rank in ranks))] for kind in parts}
            self._peers.run(functools.partial(self._write_records, position, files))
        except Exception as error:
            self.failure = error
            raise
        self._durable, self._highest_seq = position, position.seq
        for file in itertools.chain(*files.values()):
            self.rows += file.rows
            self.nbytes += file.size

    def _write_records(self, position: Position, files: dict[str, list[DataFile]]) -> None:
        if self._peers.rank != 0:
            return
        url = self._log.store.url
        delta = Commit("delta", *position, self._schema.fingerprint, files.get("delta", []))
        whole = replace(delta, kind="snapshot", files=files.get("snapshot", []), model=self._schema)
        try:
            self._retry(self._log.append, delta if "delta" in files else whole)
        except OSError as error:
            raise StreamError(f"cannot commit seq {position.seq} to {url!r}: {error}") from error
        if "snapshot" not in files:
            return
        try:
            if "delta" in files:
                self._retry(self._log.add_checkpoint, whole)
            if self._keep_snapshots:
                self._log.prune(self._keep_snapshots)
        except (OSError, StreamError) as error:  # the commit itself stands
            warnings.warn(f"upkeep of {url!r} failed: {error}", RowDeltaWarning, stacklevel=1)
