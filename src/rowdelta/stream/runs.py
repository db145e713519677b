"""How a publisher's runs begin, and how each record gets into the log. Only rank 0 does this."""

import contextlib
import logging
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import tenacity

from rowdelta.errors import FencedError, FormatError, StreamError
from rowdelta.log import programs
from rowdelta.log.log import Log
from rowdelta.log.records import COMMITS, Commit, ProgramFile, data_name, new_run_id
from rowdelta.log.resumption import OutrunError, Resumption
from rowdelta.log.takeover import Takeover
from rowdelta.specs import Schema
from rowdelta.stream.program_files import StoredProgram
from rowdelta.types import Position

logger = logging.getLogger(__name__)

FENCING_IS_OFF = (
    "{!r} cannot create a file exclusively, so fencing is off: two trainers that publish at once "
    "may overwrite each other's commits. Make sure that only one runs."
)
_UNDOES_ROLLBACK = (
    "the head of {url!r} was a rollback to seq {seq}, and this Publisher has replaced that state "
    "with its model's, so replicas may serve again what was rolled back. Unless the model was "
    "restored from a checkpoint that is known to be good, stop the trainer, roll back again, and "
    "restart from such a checkpoint."
)


class Start(NamedTuple):
    """The ways to begin a run.

    Attributes:
        position: Of a snapshot.
        takeover: What that snapshot needs, if another writer may be using the log.
        resumption: Set if a delta may do instead.
        cautions: What to warn of once the run has begun.
    """

    position: Position
    takeover: Takeover | None
    resumption: Resumption | None
    cautions: list[str]


class Runs:
    """Only a writer's first run takes the log over from whoever has it. One thread may use this.

    Args:
        resume: Whether that run continues the log, if it can.
        own_programs: By name. If None, a writer that resumes keeps those of the head.

    Attributes:
        in_doubt: The record whose write has failed, but may have landed.
    """

    def __init__(
        self,
        log: Log,
        retry: tenacity.Retrying,
        resume: bool,
        own_programs: Mapping[str, StoredProgram] | None,
    ) -> None:
        self.in_doubt: Commit | None = None
        self._log = log
        self._retry = retry
        self._resumes = resume
        self._inherits_programs = resume and own_programs is None
        self._programs = own_programs or {}
        self._writer = uuid.uuid4().hex
        self._known_runs: set[str] = set()  # its own, and the one that it has replaced
        self._rival: str | None = None  # the run that has outrun its last attempt to resume
        self._rolled_back_to: int | None = None  # by the last commit before its own

    def start(self, schema: Schema, highest_seq: int, wants_snapshot: bool) -> Start:
        """``highest_seq`` is that of this writer's last commit, or 0 before the first."""
        is_first = not highest_seq
        resumption = self._resumption() if is_first and self._resumes else None
        takeover = Takeover.begin(self._log)
        position = Position(new_run_id(), max(takeover.head, highest_seq) + 1)
        if is_first:
            self._known_runs.add(takeover.old_run)
        elif takeover.old_run and takeover.old_run not in self._known_runs:
            raise FencedError(f"another writer has taken over {self._log.url!r}")
        if not is_first or not takeover.head:
            return Start(position, None, None, [])

        head = self._readable(takeover.head) if resumption is None else resumption.head
        is_same_model = head is not None and head.fingerprint == schema.fingerprint
        if resumption is not None and not resumption.fits(schema):
            logger.info("%r holds another model, so the run begins with a snapshot", self._log.url)
            resumption, is_same_model = None, False
        cautions = []
        if head is not None and head.writer != self._writer:
            self._rolled_back_to = head.rolls_back_to
        if self._rolled_back_to is not None:
            cautions.append(_UNDOES_ROLLBACK.format(url=self._log.url, seq=self._rolled_back_to))
        if self._inherits_programs:
            cautions += self._inherit(head.programs if head and is_same_model else {})
        if wants_snapshot or (resumption is not None and resumption.head.run_id == self._rival):
            resumption = None
        return Start(position, takeover, resumption, cautions)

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
        if begins_run and self._fencing_is_faked(commit.seq):
            cautions.append(FENCING_IS_OFF.format(self._log.url))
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

    def _inherit(self, files: Mapping[str, ProgramFile]) -> list[str]:
        """Returns what to warn of."""
        inherited, cautions = {}, []
        for name, file in files.items():
            try:
                inherited[name] = StoredProgram(file, programs.read(self._log, file))
            except FormatError as error:
                cautions.append(
                    f"the log no longer has the program {name!r}, since {error}. Pass program= to "
                    "the Publisher to store it again."
                )
        self._programs = inherited
        return cautions

    def _store_programs(self) -> None:
        for file, data in self._programs.values():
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
