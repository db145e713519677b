"""Numbers a writer's commits, and makes each visible once every rank's files are durable."""

import collections
import uuid
import warnings
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import tenacity

from rowdelta.errors import FencedError, FormatError, RowDeltaWarning, StreamError
from rowdelta.log.log import Log
from rowdelta.log.records import Commit, DataFile, Kind
from rowdelta.log.upkeep import prune
from rowdelta.ranks import Ranks
from rowdelta.specs import Schema
from rowdelta.tracking.consumer import Claim
from rowdelta.types import Position

# This rank's files of a delta, of a snapshot, or of a delta and the checkpoint beside it.
Parts = Mapping[Kind, Future[list[DataFile]]]

_MAX_IN_FLIGHT = 16


class _InFlight(NamedTuple):
    """A commit that may yet fail, and the rows to give back if it does."""

    committed: Future[None]
    claim: Claim


class Committer:
    """Commits run in order on a background thread, and have the same outcome on every rank.

    Once one fails, ``failure`` says why, and all later ones fail too until ``settle``.

    Args:
        ranks: For the background thread alone. It closes them.
    """

    def __init__(
        self,
        log: Log,
        schema: Schema,
        ranks: Ranks,
        retry: tenacity.Retrying,
        keep_snapshots: int | None,
    ) -> None:
        self.failure: Exception | None = None
        self.rows = 0  # durable, over all ranks
        self.nbytes = 0
        self._log = log
        self._schema = schema
        self._ranks = ranks
        self._retry = retry
        self._keep_snapshots = keep_snapshots
        self._thread = ThreadPoolExecutor(1, "rowdelta-commit")
        self._in_flight: collections.deque[_InFlight] = collections.deque()
        self._queued: Position | None = None  # of the last commit submitted in this run
        self._durable: Position | None = None  # of the last one known to have landed
        self._highest_seq = 0  # over all of this writer's runs
        self._in_doubt = False  # the commit after the durable one failed, but may have landed

    @property
    def needs_snapshot(self) -> bool:
        """Whether the next commit begins a run."""
        return self._queued is None

    @property
    def is_idle(self) -> bool:
        return not self._in_flight

    def next_position(self, ranks: Ranks) -> Position:
        """``ranks`` are those of the calling thread."""
        if self._queued is None:
            return ranks.from_first(self._start_of_run)
        if self._in_doubt:
            # The rows of a failed commit are pending again, so a delta after it is still right.
            doubtful = _after(self._queued)
            if ranks.from_first(lambda: self._has_landed(doubtful)):
                self._queued = self._durable = doubtful
            self._in_doubt = False
        return _after(self._queued)

    def submit(self, position: Position, parts: Parts, claim: Claim) -> None:
        """Commit ``parts``. If that fails, ``settle`` gives ``claim`` back."""
        committed = self._thread.submit(self._commit, position, parts)
        self._in_flight.append(_InFlight(committed, claim))
        self._queued = position

    def wait(self, timeout: float | None) -> None:
        """Wait until every commit has landed or failed."""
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
            if not oldest.done() and len(self._in_flight) < _MAX_IN_FLIGHT:
                return
            if oldest.exception() is not None:
                return
            self._in_flight.popleft()

    def settle(self) -> Exception | None:
        """Wait for all that is in flight, undo what failed, and return why it did."""
        while self._in_flight:
            committed, claim = self._in_flight.pop()
            if committed.exception() is not None:
                claim.give_back()
        failure = self.failure
        if failure is not None:
            self._in_doubt = True
        if isinstance(failure, FormatError):  # the chain is broken: start a new one
            self._durable = None
        if not isinstance(failure, FencedError):  # a fenced writer stays failed
            self.failure = None
        self._queued = self._durable
        return failure

    def close(self) -> None:
        self._thread.shutdown()
        self._ranks.close()

    def _start_of_run(self) -> Position:
        head = max(self._log.listing().head, self._highest_seq)
        return Position(uuid.uuid4().hex, head + 1)

    def _has_landed(self, position: Position) -> bool:
        try:
            return self._log.record(position.seq).position == position
        except FormatError:
            return False

    def _commit(self, position: Position, parts: Parts) -> None:
        if self.failure is not None:
            raise self.failure
        try:
            records = self._records(position, parts)
            self._ranks.from_first(lambda: self._write(records))
        except Exception as error:
            self.failure = error
            raise
        self._durable = position
        self._highest_seq = position.seq
        for record in records.values():
            self.rows += sum(file.rows for file in record.files)
            self.nbytes += sum(file.size for file in record.files)

    def _records(self, position: Position, parts: Parts) -> dict[Kind, Commit]:
        """A record for each part, naming all ranks' files. Waits until those are durable."""
        by_rank = self._ranks.run(lambda: {kind: part.result() for kind, part in parts.items()})
        records = {}
        for kind in parts:
            files = [file for theirs in by_rank for file in theirs[kind]]
            model = self._schema if kind == "snapshot" else None
            records[kind] = Commit(kind, *position, self._schema.fingerprint, files, model)
        return records

    def _write(self, records: Mapping[Kind, Commit]) -> None:
        """A snapshot that comes with a delta becomes its checkpoint."""
        url = self._log.url
        commit = records["delta"] if "delta" in records else records["snapshot"]
        try:
            self._retry(self._log.append, commit)
        except OSError as error:
            raise StreamError(f"cannot commit seq {commit.seq} to {url!r}: {error}") from error
        if "snapshot" not in records:
            return
        try:
            if "delta" in records:
                self._retry(self._log.add_checkpoint, records["snapshot"])
            if self._keep_snapshots is not None:
                prune(self._log, self._keep_snapshots)
        except (OSError, StreamError) as error:  # the commit itself stands
            warnings.warn(f"upkeep of {url!r} failed: {error}", RowDeltaWarning, stacklevel=1)


def _after(position: Position) -> Position:
    return Position(position.run_id, position.seq + 1)
