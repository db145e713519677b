"""Makes a publisher's commits visible, by writing each record once all data files are durable."""

import contextlib
import logging
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import tenacity

from rowdelta._utils.ranks import Ranks
from rowdelta._utils.worker import Progress, Worker
from rowdelta.errors import ArgumentError, FencedError, FormatError, StreamError
from rowdelta.log.admin.resumption import OutrunError, Resumption
from rowdelta.log.admin.takeover import Takeover
from rowdelta.log.format.records import Commit, Digests, Wire, data_name, new_run_id
from rowdelta.log.storage import fencing, programs
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import Store
from rowdelta.publisher.commit.checkpointer import Checkpointer, CheckpointShares
from rowdelta.publisher.commit.pending import PendingCommit, Restart, WrittenFiles
from rowdelta.publisher.commit.program_files import StoredProgram
from rowdelta.specs import Schema
from rowdelta.types import Position

logger = logging.getLogger(__name__)


class RunStart(NamedTuple):
    """The ways in which a new run can begin."""

    position: Position  # of its first commit, if that is a snapshot
    takeover: Takeover | None  # for that snapshot, if another writer may be using the log
    resumption: Resumption | None  # set if a delta will do instead


class Committer:
    """Commits publishes in order, on a background thread, with the same outcome on every rank.

    Once one fails, ``failure`` says why, and later ones are dropped until ``continue_from``.
    ``record_writer`` and ``ranks`` are for the background thread alone.
    """

    def __init__(
        self,
        record_writer: "RecordWriter",
        ranks: Ranks,
        checkpointer: Checkpointer,
        progress: Progress,
    ) -> None:
        self.durable: Position | None = None  # of the last commit of this run known to be visible
        self.failure: Exception | None = None
        self.rows = 0  # durable, over all ranks
        self.nbytes = 0
        self.commits = 0
        self.failures = 0
        self.newest: Commit | None = None  # of all of this writer's runs
        self._url = record_writer.log.url
        self._record_writer = record_writer
        self._ranks = ranks
        self.checkpointer = checkpointer
        self._digests: Digests | None = None  # on rank 0, of the state at ``durable`` if known
        self._worker = Worker("rowdelta-commit", f"committing to {self._url!r}", progress)

    def submit(self, pending: PendingCommit) -> None:
        self._worker.submit(lambda: self._commit(pending))

    def plan_run(self, schema: Schema, wants_snapshot: bool) -> RunStart:
        """Run ``RecordWriter.plan_run`` on the background thread. Only rank 0 may call this."""
        plan_run = self._record_writer.plan_run
        return self._worker.run(lambda: plan_run(schema, self.newest, wants_snapshot))

    def check_still_head(self, resumption: Resumption) -> None:
        """Raise if the head that is being resumed has moved. Only rank 0 may call this."""
        self._worker.run(lambda: self._record_writer.check_still_head(resumption))

    def wait(self, timeout: float | None = None) -> None:
        """Wait until every submitted commit is visible or has failed."""
        if not self._worker.drain(timeout):
            raise StreamError(f"a publish is still being written after {timeout} s")

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait until ``condition`` holds, or a commit has failed."""
        self._worker.wait_until(lambda: self.failure is not None or condition())

    def find_durable(self) -> Position | None:
        """Return the run's last position in the log, or None if a new run must begin.

        Call it on rank 0, after ``wait``.
        """
        if isinstance(self.failure, FormatError) or self.durable is None:
            return None
        return self._worker.run(self._record_writer.resolve_doubt) or self.durable

    def continue_from(self, durable: Position | None) -> None:
        """Clear the failure, and go on from the result of ``find_durable``."""
        self._digests = None
        self.durable = durable
        self._record_writer.in_doubt = None
        self.failure = None

    def close(self) -> None:
        self._worker.stop()

    def _commit(self, pending: PendingCommit) -> None:
        part = pending.part
        if self.failure is not None or part is None:
            return

        parts = [part] if pending.state_part is None else [part, pending.state_part]

        def gather_files_and_write() -> tuple[Commit, list[str]]:
            by_rank = self._ranks.run(lambda: [WrittenFiles(p.files(), p.digests) for p in parts])
            written = [WrittenFiles.joined(shares) for shares in zip(*by_rank, strict=True)]
            return self._ranks.on_rank0(lambda: self._write_record(pending, part.wire, *written))

        try:
            commit, warnings = self._ranks.call(gather_files_and_write)
        except Exception as error:
            level = logging.ERROR if isinstance(error, FencedError) else logging.WARNING
            logger.log(level, "%r: seq %d failed: %s", self._url, pending.position.seq, error)
            self.failures += 1
            self.failure = error
            return
        rows, nbytes = commit.rows, commit.total_size
        self.rows += rows
        self.nbytes += nbytes
        self.commits += 1
        self.newest = commit
        facts = (self._url, commit.seq, commit.kind, rows, nbytes)
        logger.info("%r: committed seq %d, a %s of %d rows in %d bytes", *facts)
        if pending.leads_to_snapshot:
            shares = CheckpointShares(*(each.checkpoint_share for each in parts))
            self.checkpointer.submit(commit, pending.schema, shares)
        pending.position = commit.position
        pending.is_confirmed = True
        pending.warnings += warnings
        self.durable = commit.position  # last, since it tells other threads that all is done

    def _write_record(
        self,
        pending: PendingCommit,
        wire: Wire,
        model: WrittenFiles,
        state: WrittenFiles | None = None,
    ) -> tuple[Commit, list[str]]:
        """Write the record that names all ranks' files. A delta's omits unchanged digests."""
        training_state = pending.training_state
        if training_state is not None and state is not None:
            training_state = replace(training_state, files=state.files, digests=state.digests)
        of_state = recorded = replace(model.digests, attributes=pending.attributes)
        if pending.kind == "delta" and not pending.begins_run and self._digests is not None:
            recorded = of_state.changed_since(self._digests)
        restart = pending.restart
        commit = Commit(
            pending.kind,
            *pending.position,
            pending.schema.fingerprint,
            files=model.files,
            model=pending.schema if pending.kind == "snapshot" else None,
            digests=recorded,
            wire=wire,
            resumes=restart.head.run_id if isinstance(restart, Resumption) else None,
            metadata=pending.metadata,
            extra_state=pending.extra_state,
            training_state=training_state,
        )
        written = self._record_writer.append(commit, restart)
        self._digests = of_state
        return written


class RecordWriter:
    """Begins a publisher's runs and writes their records. Only one thread of rank 0 may use it.

    Only the first run takes the log over from another writer. A later one is fenced by it.

    Args:
        resume: Whether the first run continues the log, if it can.
        own_programs: The user's programs by name, or None if ``program`` was not passed.
        inherit: Returns the programs of the head, if the user has asked to keep those.
        allow_unfenced: Whether to write to a server that ignores conditional writes.
    """

    def __init__(
        self,
        log: Log,
        retry: tenacity.Retrying,
        resume: bool,
        own_programs: Mapping[str, StoredProgram] | None,
        inherit: Callable[[Log, Commit], Mapping[str, StoredProgram]] | None,
        allow_unfenced: bool,
    ) -> None:
        self.in_doubt: Commit | None = None  # its write has reported a failure, but may have worked
        self.log = log
        self._retry = retry
        self._resumes = resume
        self._has_own_programs = own_programs is not None
        self._inherit = inherit
        self._is_fencing_checked = allow_unfenced
        self._programs = own_programs or {}
        self._writer = uuid.uuid4().hex
        self._known_runs: set[str] = set()  # this writer's, and the one that it has replaced
        self._rival: str | None = None  # the run whose new commit has spoilt the last resume

    def check_fencing(self, store: Store) -> None:
        """Run ``fencing.check_server``. Once it has passed, do nothing."""
        if not self._is_fencing_checked:
            fencing.check_server(store)
            self._is_fencing_checked = True

    def plan_run(self, schema: Schema, newest: Commit | None, wants_snapshot: bool) -> RunStart:
        """Decide how a new run can begin. ``newest`` is this writer's last commit, if any."""
        is_first = newest is None
        highest_seq = 0 if newest is None else newest.seq
        with self.log.writing():
            self._retry(self.check_fencing, self.log.store)
        resumption = self._find_resumption() if is_first and self._resumes else None
        takeover = Takeover.begin(self.log)
        position = Position(new_run_id(), max(takeover.head, highest_seq) + 1)
        if is_first:
            self._known_runs.add(takeover.old_run)
        elif takeover.old_run and takeover.old_run not in self._known_runs:
            raise self.log.fenced_error(min(highest_seq + 1, takeover.head))
        if not is_first or not takeover.head:
            return RunStart(position, None, None)

        head = self._record_if_intact(takeover.head) if resumption is None else resumption.head
        self._choose_programs(head)
        if resumption is not None and not resumption.fits(schema):
            logger.info("%r holds another model, so the run begins with a snapshot", self.log.url)
            resumption = None
        if wants_snapshot or (resumption is not None and resumption.head.run_id == self._rival):
            resumption = None
        return RunStart(position, takeover, resumption)

    def check_still_head(self, resumption: Resumption) -> None:
        """Raise if the head has moved. The next ``plan_run`` then fences its writer first."""
        try:
            resumption.check_still_head(self.log)
        except OutrunError:
            self._rival = resumption.head.run_id
            raise

    def append(self, commit: Commit, restart: Restart) -> tuple[Commit, list[str]]:
        """Write a record. Return it as it stands in the log, with warnings about later steps."""
        files = {name: program.file for name, program in self._programs.items()}
        commit = replace(commit, writer=self._writer, programs=files)
        begins_run = commit.run_id not in self._known_runs
        stores_programs = begins_run or commit.kind == "snapshot"
        self._known_runs.add(commit.run_id)
        self.in_doubt = commit
        try:
            if stores_programs:
                self._store_programs()
            commit = self._create_record(commit, restart)
        except OSError as error:
            url = self.log.url
            raise StreamError(f"cannot commit seq {commit.seq} to {url!r}: {error}") from error
        self.in_doubt = None
        warnings = []
        if stores_programs:
            try:
                self._store_programs()  # retention may have deleted them before the record
            except OSError as error:
                warnings.append(f"cannot check the programs in {self.log.url!r}: {error}")
        return commit, warnings

    def resolve_doubt(self) -> Position | None:
        """Return the position of ``in_doubt`` if it is in the log after all, and otherwise None."""
        doubtful = self.in_doubt
        if doubtful is not None and self._record_if_intact(doubtful.seq) == doubtful:
            return doubtful.position
        return None

    def _find_resumption(self) -> Resumption | None:
        resumption = Resumption.begin(self.log)
        if resumption is None or resumption.head.run_id != self._rival:
            return resumption
        with self.log.writing():
            is_fenced = resumption.fence(self.log, self._writer)
        return Resumption.begin(self.log) if is_fenced else resumption

    def _choose_programs(self, head: Commit | None) -> None:
        """Inherit the head's programs if asked to, or else object to a run that drops them."""
        if self._has_own_programs or head is None:
            return
        if self._inherit is not None:
            self._programs = self._inherit(self.log, head)
        elif head.programs and self._resumes:
            raise ArgumentError(
                f"{self.log.url!r} has the programs {sorted(head.programs)}, and this Publisher "
                "has none, so nothing is published. Pass program=; or inherit_programs=True if the "
                "model's code is as it was; or program={} to go on without any."
            )
        elif head.programs:
            logger.warning(
                "%r: this run has no program, so replicas from Replica.open stay at seq %d",
                *(self.log.url, head.seq),
            )

    def _store_programs(self) -> None:
        for file, data, _ in self._programs.values():
            self._retry(programs.ensure, self.log, file, data)

    def _create_record(self, commit: Commit, restart: Restart) -> Commit:
        if restart is None:
            self._retry(self.log.append, commit, self._known_runs)
            return commit
        try:
            return self._retry(restart.commit, self.log, commit)
        except OutrunError:
            self._rival = commit.resumes
            with contextlib.suppress(OSError):  # retention deletes whatever stays
                for file in commit.all_files:
                    self.log.store.remove(data_name(file))
            raise

    def _record_if_intact(self, seq: int) -> Commit | None:
        try:
            return self.log.record(seq)
        except FormatError:
            return None
