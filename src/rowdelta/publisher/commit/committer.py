"""Makes each of a writer's commits visible, once every rank's files are durable."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rowdelta._utils.ranks import Ranks
from rowdelta._utils.worker import Progress, Worker
from rowdelta.errors import FencedError, FormatError, StreamError
from rowdelta.log.admin.resumption import Resumption
from rowdelta.log.format import digests
from rowdelta.log.format.records import Commit, DataFile, Digests
from rowdelta.publisher.commit.checkpointer import Checkpointer
from rowdelta.publisher.commit.pending import Part, PendingCommit
from rowdelta.publisher.commit.runs import Runs, Start
from rowdelta.specs import Schema
from rowdelta.types import Position

logger = logging.getLogger(__name__)


class Committer:
    """Commits run in order on a background thread, and have the same outcome on every rank.

    Once one fails, ``failure`` says why, and later ones are dropped until ``resume``.

    Args:
        ranks: For the background thread alone, as ``runs`` is.
    """

    def __init__(
        self, url: str, runs: Runs, ranks: Ranks, checkpointer: Checkpointer, progress: Progress
    ) -> None:
        self.durable: Position | None = None  # of the last commit known to have landed in this run
        self.failure: Exception | None = None
        self.rows = 0  # durable, over all ranks
        self.nbytes = 0
        self.commits = 0
        self.failures = 0
        self.newest: Commit | None = None  # of all of this writer's runs
        self._url = url
        self._runs = runs
        self._ranks = ranks
        self._checkpointer = checkpointer
        self._highest_seq = 0  # over all of this writer's runs
        self._digests: Digests | None = None  # on rank 0, of the state at ``durable`` if known
        self._worker = Worker("rowdelta-commit", f"committing to {url!r}", progress)

    @property
    def has_committed(self) -> bool:
        return self._highest_seq > 0

    @property
    def newest_extra_state(self) -> dict[str, Any] | None:
        return None if self.newest is None else self.newest.extra_state

    def start_of_run(self, schema: Schema, wants_snapshot: bool) -> Start:
        """For rank 0."""
        return self._worker.run(lambda: self._runs.start(schema, self._highest_seq, wants_snapshot))

    def check_still_head(self, resumption: Resumption) -> None:
        """For rank 0."""
        self._worker.run(lambda: self._runs.check_still_head(resumption))

    def submit(self, pending_commit: PendingCommit) -> None:
        self._worker.submit(lambda: self._commit(pending_commit))

    def wait(self, timeout: float | None = None) -> None:
        """Wait until every commit has landed or failed."""
        if not self._worker.drain(timeout):
            raise StreamError(f"a publish is still being written after {timeout} s")

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait until ``condition`` holds, or a commit has failed."""
        self._worker.wait_until(lambda: self.failure is not None or condition())

    def find_durable(self) -> Position | None:
        """For rank 0, after ``wait``: where the run stands, or None if a new one must begin."""
        is_broken = isinstance(self.failure, FormatError)
        if is_broken or self.durable is None:
            return None
        return self._worker.run(self._runs.landed_after_all) or self.durable

    def resume(self, durable: Position | None) -> None:
        """Go on from the result of ``find_durable``."""
        self._digests = None
        self.durable = durable
        self._runs.in_doubt = None
        self.failure = None

    def close(self) -> None:
        self._worker.stop()

    def _commit(self, pending_commit: PendingCommit) -> None:
        part = pending_commit.part
        if self.failure is not None or part is None:
            return
        try:
            commit, cautions = self._ranks.call(lambda: self._land(pending_commit, part))
        except Exception as error:
            level = logging.ERROR if isinstance(error, FencedError) else logging.WARNING
            logger.log(
                level, "%r: seq %d failed: %s", self._url, pending_commit.position.seq, error
            )
            self.failures += 1
            self.failure = error
            return
        rows, nbytes = commit.rows, commit.size
        self.rows += rows
        self.nbytes += nbytes
        self.commits += 1
        self.newest = commit
        facts = (self._url, commit.seq, commit.kind, rows, nbytes)
        logger.info("%r: committed seq %d, a %s of %d rows in %d bytes", *facts)
        if pending_commit.leads_to_snapshot:
            self._checkpointer.submit(commit, pending_commit.schema, part.table_subset)
        pending_commit.position = commit.position
        pending_commit.has_upkeep = True
        pending_commit.cautions += cautions
        self._highest_seq = commit.seq
        self.durable = commit.position  # last, since it tells other threads that all is done

    def _land(self, pending_commit: PendingCommit, part: Part) -> tuple[Commit, list[str]]:
        by_rank = self._ranks.run(lambda: (part.files(), part.digests))
        return self._ranks.from_first(lambda: self._write(pending_commit, part, by_rank))

    def _write(
        self,
        pending_commit: PendingCommit,
        part: Part,
        by_rank: list[tuple[list[DataFile], Digests]],
    ) -> tuple[Commit, list[str]]:
        """The record names all ranks' files. A delta's has the digests that have changed."""
        combined = digests.combine(share for _, share in by_rank)
        of_state = recorded = replace(combined, attributes=pending_commit.attributes)
        if (
            pending_commit.kind == "delta"
            and not pending_commit.begins_run
            and self._digests is not None
        ):
            recorded = of_state.changed_since(self._digests)
        commit = Commit(
            pending_commit.kind,
            *pending_commit.position,
            pending_commit.schema.fingerprint,
            files=[file for files, _ in by_rank for file in files],
            model=pending_commit.schema if pending_commit.kind == "snapshot" else None,
            digests=recorded,
            wire=part.wire,
            resumes=pending_commit.way_in.head.run_id
            if isinstance(pending_commit.way_in, Resumption)
            else None,
            metadata=pending_commit.metadata,
            extra_state=pending_commit.extra_state,
        )
        landed = self._runs.append(commit, pending_commit.way_in)
        self._digests = of_state
        return landed
