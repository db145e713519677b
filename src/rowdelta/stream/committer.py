"""Makes each of a writer's commits visible, once every rank's files are durable."""

import contextlib
import logging
import uuid
from collections.abc import Callable, Mapping

import tenacity

from rowdelta.errors import FencedError, FormatError, StreamError
from rowdelta.log import digests
from rowdelta.log.log import Log
from rowdelta.log.records import COMMITS, Commit, Kind
from rowdelta.log.retention import Retention, prune
from rowdelta.log.takeover import Takeover
from rowdelta.ranks import Ranks
from rowdelta.stream.draft import Draft
from rowdelta.types import Position
from rowdelta.worker import Progress, Worker

logger = logging.getLogger(__name__)

FENCING_IS_OFF = (
    "{!r} cannot create a file exclusively, so fencing is off: two trainers that publish at once "
    "may overwrite each other's commits. Make sure that only one runs."
)


class Committer:
    """Commits run in order on a background thread, and have the same outcome on every rank.

    Once one fails, ``failure`` says why, and later ones are dropped until ``resume``.

    Args:
        ranks: For the background thread alone.
    """

    def __init__(
        self,
        log: Log,
        ranks: Ranks,
        retry: tenacity.Retrying,
        keep_snapshots: int | None,
        progress: Progress,
    ) -> None:
        self.durable: Position | None = None  # of the last commit known to have landed in this run
        self.failure: Exception | None = None
        self.rows = 0  # durable, over all ranks
        self.nbytes = 0
        self._log = log
        self._ranks = ranks
        self._retry = retry
        self._keep_snapshots = keep_snapshots
        self._writer = uuid.uuid4().hex
        self._known_runs: set[str] = set()  # its own, and the one that it has replaced
        self._highest_seq = 0  # over all of this writer's runs
        self._in_doubt: Commit | None = None  # its write has failed, but may have landed
        self._worker = Worker("rowdelta-commit", f"committing to {log.url!r}", progress)

    @property
    def has_committed(self) -> bool:
        return self._highest_seq > 0

    def start_of_run(self) -> tuple[Position, Takeover | None]:
        """For rank 0. Only a writer's first run takes the log over from whoever has it."""
        takeover = self._worker.run(lambda: Takeover.begin(self._log))
        position = Position(uuid.uuid4().hex, max(takeover.head, self._highest_seq) + 1)
        self._known_runs.add(position.run_id)
        if not self.has_committed:
            self._known_runs.add(takeover.old_run)
        elif takeover.old_run and takeover.old_run not in self._known_runs:
            raise FencedError(f"another writer has taken over {self._log.url!r}")
        if self.has_committed or not takeover.head:
            return position, None
        return position, takeover

    def submit(self, draft: Draft) -> None:
        self._worker.submit(lambda: self._commit(draft))

    def wait(self, timeout: float | None = None) -> None:
        """Wait until every commit has landed or failed."""
        if not self._worker.drain(timeout):
            raise StreamError(f"a publish is still being written after {timeout} s")

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait until ``condition`` holds, or a commit has failed."""
        self._worker.wait_until(lambda: self.failure is not None or condition())

    def find_durable(self) -> Position | None:
        """For rank 0, after ``wait``: where the run stands, or None if a new one must begin."""
        if isinstance(self.failure, FormatError):  # the chain is broken
            return None
        doubtful = self._in_doubt
        if self.durable is not None and doubtful is not None:
            with contextlib.suppress(FormatError):
                if self._worker.run(lambda: self._log.record(doubtful.seq)) == doubtful:
                    return doubtful.position
        return self.durable

    def resume(self, durable: Position | None) -> None:
        """Go on from the result of ``find_durable``."""
        self.durable = durable
        self._in_doubt = None
        self.failure = None

    def close(self) -> None:
        self._worker.stop()

    def _commit(self, draft: Draft) -> None:
        if self.failure is not None:
            return
        try:
            landed, upkeep_error = self._ranks.call(lambda: self._land(draft))
        except Exception as error:
            level = logging.ERROR if isinstance(error, FencedError) else logging.WARNING
            logger.log(level, "%r: seq %d failed: %s", self._log.url, draft.position.seq, error)
            self.failure = error
            return
        for commit in landed:
            rows, nbytes = sum(f.rows for f in commit.files), sum(f.size for f in commit.files)
            self.rows += rows
            self.nbytes += nbytes
            facts = (self._log.url, commit.seq, commit.kind, rows, nbytes)
            logger.info("%r: committed seq %d, a %s of %d rows in %d bytes", *facts)
        draft.position = landed[0].position
        draft.has_snapshot = landed[-1].kind == "snapshot"
        draft.upkeep_error = upkeep_error
        self._highest_seq = draft.position.seq
        self.durable = draft.position  # last, since it tells other threads that all is done

    def _land(self, draft: Draft) -> tuple[list[Commit], str | None]:
        commits = {kind: self._record(draft, kind) for kind in draft.parts}
        return self._ranks.from_first(lambda: self._write(draft, commits))

    def _record(self, draft: Draft, kind: Kind) -> Commit:
        """It names all ranks' files. Waits until those are durable."""
        part = draft.parts[kind]
        by_rank = self._ranks.run(lambda: (part.files(), part.digests))
        return Commit(
            kind,
            *draft.position,
            draft.schema.fingerprint,
            files=[file for files, _ in by_rank for file in files],
            model=draft.schema if kind == "snapshot" else None,
            digests=digests.combine(share for _, share in by_rank),
            wire=part.wire,
            writer=self._writer,
        )

    def _write(
        self, draft: Draft, commits: Mapping[Kind, Commit]
    ) -> tuple[list[Commit], str | None]:
        """Returns the records that have landed, and what failed after the first of them."""
        delta, snapshot = commits.get("delta"), commits.get("snapshot")
        if delta is not None and snapshot is not None and delta.digests != snapshot.digests:
            delta = None  # another thread wrote to the model between the two copies
        first = delta or snapshot
        assert first is not None
        landed = [self._append(first, draft.takeover)]
        if snapshot is None:
            return landed, None
        try:
            if delta is not None:
                self._retry(self._log.add_checkpoint, snapshot)
                landed.append(snapshot)
            prune(self._log, Retention(self._keep_snapshots))
        except (OSError, StreamError, FormatError) as error:  # the commit itself stands
            logger.warning("%r: upkeep failed: %s", self._log.url, error)
            return landed, f"upkeep of {self._log.url!r} failed: {error}"
        if draft.begins_run and self._fencing_is_faked(landed[0].seq):
            return landed, FENCING_IS_OFF.format(self._log.url)
        return landed, None

    def _append(self, commit: Commit, takeover: Takeover | None) -> Commit:
        self._in_doubt = commit
        try:
            if takeover is None:
                self._retry(self._log.append, commit, self._known_runs)
            else:
                commit = self._retry(takeover.commit, self._log, commit)
        except OSError as error:
            url = self._log.url
            raise StreamError(f"cannot commit seq {commit.seq} to {url!r}: {error}") from error
        self._in_doubt = None
        return commit

    def _fencing_is_faked(self, seq: int) -> bool:
        """Some servers ignore a client's condition. Then a file can be created a second time."""
        store, name = self._log.store, f"{COMMITS}/{seq:020d}-{self._writer}.probe"
        if not store.creates_exclusively:
            return False  # that has been said already
        created = 0
        with contextlib.suppress(OSError):
            for _ in range(2):
                store.create(name, b"probe")
                created += 1
        with contextlib.suppress(OSError):  # retention deletes whatever stays
            store.remove(name)
        return created == 2
