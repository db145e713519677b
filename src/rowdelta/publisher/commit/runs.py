"""How a publisher's runs begin, and how each record gets into the log. Only rank 0 does this."""

import contextlib
import logging
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import tenacity

from rowdelta.errors import ArgumentError, FencedError, FormatError, StreamError
from rowdelta.log.admin.resumption import OutrunError, Resumption
from rowdelta.log.admin.takeover import Takeover
from rowdelta.log.format.records import Commit, data_name, new_run_id
from rowdelta.log.storage import fencing, programs
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import Store
from rowdelta.publisher.commit.program_files import StoredProgram
from rowdelta.specs import Schema
from rowdelta.types import Position

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    """The ways to begin a run.

    Attributes:
        position: Of a snapshot.
        takeover: What that snapshot needs, if another writer may be using the log.
        resumption: Set if a delta may do instead.
    """

    position: Position
    takeover: Takeover | None
    resumption: Resumption | None


class Runs:
    """Only a writer's first run takes the log over from whoever has it. One thread may use this.

    Args:
        resume: Whether that run continues the log, if it can.
        own_programs: By name, or None if the user has said nothing of programs.
        inherit: Takes over the programs of the head, if the user has asked for that.
        allow_unfenced: Whether to write to a server that ignores conditional writes.

    Attributes:
        in_doubt: The record whose write has failed, but may have landed.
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
        self.in_doubt: Commit | None = None
        self._log = log
        self._retry = retry
        self._resumes = resume
        self._has_own_programs = own_programs is not None
        self._inherit = inherit
        self._is_fencing_settled = allow_unfenced
        self._programs = own_programs or {}
        self._writer = uuid.uuid4().hex
        self._known_runs: set[str] = set()  # its own, and the one that it has replaced
        self._rival: str | None = None  # the run that has outrun its last attempt to resume

    def check_fencing(self, store: Store) -> None:
        """Raise ArgumentError if the server cannot fence. It is asked until it has answered."""
        if not self._is_fencing_settled:
            fencing.check_server(store)
            self._is_fencing_settled = True

    def start(self, schema: Schema, highest_seq: int, wants_snapshot: bool) -> Start:
        """``highest_seq`` is that of this writer's last commit, or 0 before the first."""
        is_first = not highest_seq
        with self._log.writing():
            self._retry(self.check_fencing, self._log.store)
        resumption = self._resumption() if is_first and self._resumes else None
        takeover = Takeover.begin(self._log)
        position = Position(new_run_id(), max(takeover.head, highest_seq) + 1)
        if is_first:
            self._known_runs.add(takeover.old_run)
        elif takeover.old_run and takeover.old_run not in self._known_runs:
            raise FencedError(f"another writer has taken over {self._log.url!r}")
        if not is_first or not takeover.head:
            return Start(position, None, None)

        head = self._readable(takeover.head) if resumption is None else resumption.head
        self._choose_programs(head)
        if resumption is not None and not resumption.fits(schema):
            logger.info("%r holds another model, so the run begins with a snapshot", self._log.url)
            resumption = None
        if wants_snapshot or (resumption is not None and resumption.head.run_id == self._rival):
            resumption = None
        return Start(position, takeover, resumption)

    def check_still_head(self, resumption: Resumption) -> None:
        """After an OutrunError, the next ``start`` fences the other writer first."""
        try:
            resumption.check_still_head(self._log)
        except OutrunError:
            self._rival = resumption.head.run_id
            raise

    def append(
        self, commit: Commit, way_in: Takeover | Resumption | None
    ) -> tuple[Commit, list[str]]:
        """Returns the record as it has landed, and what has gone wrong after that."""
        files = {name: program.file for name, program in self._programs.items()}
        commit = replace(commit, writer=self._writer, programs=files)
        begins_run = commit.run_id not in self._known_runs
        stores_programs = begins_run or commit.kind == "snapshot"
        self._known_runs.add(commit.run_id)
        self.in_doubt = commit
        try:
            if stores_programs:
                self._store_programs()
            commit = self._place(commit, way_in)
        except OSError as error:
            url = self._log.url
            raise StreamError(f"cannot commit seq {commit.seq} to {url!r}: {error}") from error
        self.in_doubt = None
        cautions = []
        if stores_programs:
            try:
                self._store_programs()  # until now, retention saw no use for them
            except OSError as error:
                cautions.append(f"cannot check the programs in {self._log.url!r}: {error}")
        return commit, cautions

    def landed_after_all(self) -> Position | None:
        """That of ``in_doubt``, if it is in the log."""
        doubtful = self.in_doubt
        if doubtful is not None and self._readable(doubtful.seq) == doubtful:
            return doubtful.position
        return None

    def _resumption(self) -> Resumption | None:
        resumption = Resumption.begin(self._log)
        if resumption is None or resumption.head.run_id != self._rival:
            return resumption
        with self._log.writing():
            is_claimed = resumption.claim(self._log, self._writer)
        return Resumption.begin(self._log) if is_claimed else resumption

    def _choose_programs(self, head: Commit | None) -> None:
        """Without programs of its own, a writer takes the head's only if it was asked to."""
        if self._has_own_programs or head is None:
            return
        if self._inherit is not None:
            self._programs = self._inherit(self._log, head)
        elif head.programs and self._resumes:
            raise ArgumentError(
                f"{self._log.url!r} has the programs {sorted(head.programs)}, and this Publisher "
                "has none, so nothing is published. Pass program=; or inherit_programs=True if the "
                "model's code is as it was; or program={} to go on without any."
            )
        elif head.programs:
            logger.warning(
                "%r: this run has no program, so replicas from Replica.open stay at seq %d",
                *(self._log.url, head.seq),
            )

    def _store_programs(self) -> None:
        for file, data, _ in self._programs.values():
            self._retry(programs.ensure, self._log, file, data)

    def _place(self, commit: Commit, way_in: Takeover | Resumption | None) -> Commit:
        if way_in is None:
            self._retry(self._log.append, commit, self._known_runs)
            return commit
        try:
            return self._retry(way_in.commit, self._log, commit)
        except OutrunError:
            self._rival = commit.resumes
            with contextlib.suppress(OSError):  # retention deletes whatever stays
                for file in commit.files:
                    self._log.store.remove(data_name(file))
            raise

    def _readable(self, seq: int) -> Commit | None:
        try:
            return self._log.record(seq)
        except FormatError:
            return None
