"""Turns the programs in a log into empty targets, for a replica from ``Replica.open``."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

from rowdelta.delta.apply import Target
from rowdelta.delta.name_mapping import NameMapping
from rowdelta.errors import ArgumentError, FormatError, RowDeltaError, StreamError
from rowdelta.ir.deploy import swap
from rowdelta.ir.deploy.builder import ProgramBuilder
from rowdelta.ir.runtime.program import Program
from rowdelta.log.format.records import Commit, ProgramFile, program_name
from rowdelta.log.storage import programs
from rowdelta.log.storage.log import Log

_RETRY_SECONDS = 60  # the cause may have been a lack of memory


class _LoadFailure(NamedTuple):
    """Why a program did not load. It holds no exception, whose frames would hold tables."""

    file: ProgramFile
    stamp: str | None
    time: float
    kind: type[Exception]
    message: str


class ProgramLoader:
    """Builds empty targets from a log's programs, and keeps the last program loaded.

    A program that failed to load is retried after 60 seconds, or when its file changes.

    Args:
        name: The program to serve. None means the only one, or the default.
        parse: Makes a ``ProgramBuilder`` from a file's bytes, and a description of it for errors.
        check: Raises for a program that the replica's owner cannot serve.
    """

    def __init__(
        self,
        log: Log,
        name: str | None,
        parse: Callable[[bytes, str], ProgramBuilder],
        check: Callable[[Program], object] | None = None,
    ) -> None:
        self._check = check
        self._log = log
        self._name = name
        self._parse = parse
        self._picked: str | None = None  # the name from the last commit that left no doubt
        self._loaded: tuple[ProgramFile, ProgramBuilder] | None = None
        self._failure: _LoadFailure | None = None

    def named_by(self, commit: Commit) -> ProgramFile | None:
        """Return the program to serve a commit with, or None if it names no suitable one."""
        if self._name is not None:
            return commit.programs.get(self._name)
        if len(commit.programs) == 1:
            (self._picked,) = commit.programs
        elif self._picked not in commit.programs and programs.DEFAULT in commit.programs:
            self._picked = programs.DEFAULT
        return None if self._picked is None else commit.programs.get(self._picked)

    def required_by(self, commit: Commit) -> ProgramFile:
        """Return the program to serve a commit with, or raise if it names no suitable one."""
        file = self.named_by(commit)
        if file is not None:
            return file
        where = f"seq {commit.seq} of {self._log.url!r}"
        if not commit.programs:
            raise FormatError(
                f"{where} has no program. Pass program= to the Publisher, or bring a target to "
                "Replica(target, url)."
            )
        names = sorted(commit.programs)
        if self._name is None:
            raise ArgumentError(f"{where} has the programs {names}; pick one with program=")
        raise ArgumentError(f"{where} has no program {self._name!r}; it has {names}")

    def build(
        self,
        file: ProgramFile,
        allocate: Callable[[ProgramBuilder], Program] = ProgramBuilder.build,
    ) -> Target:
        """Build a target in memory from ``allocate``. It refuses requests until it is filled."""
        self._check_failure(file)
        stamp = self._log.stamp(program_name(file))
        try:
            read = functools.partial(programs.read, self._log, file)
            builder = self.load(file, read, self._log.describe(program_name(file)))
            return target_of(self._checked(allocate(builder)), file)
        except StreamError:
            raise
        except Exception as error:
            kind, message = type(error), str(error)
            if not issubclass(kind, RowDeltaError):
                kind, message = FormatError, f"{kind.__name__}: {error}"
            self._failure = _LoadFailure(file, stamp, time.monotonic(), kind, message)
            raise kind(message) from error

    def load(self, file: ProgramFile, read: Callable[[], bytes], source: str) -> ProgramBuilder:
        """Return a program's builder. ``read`` is called unless that program was loaded last."""
        loaded = self._loaded
        if loaded is None or loaded[0] != file:
            loaded = self._loaded = file, self._parse(read(), source)
        return loaded[1]

    @property
    def last_loaded(self) -> ProgramBuilder:
        assert self._loaded is not None
        return self._loaded[1]

    def _checked(self, program: Program) -> Program:
        try:
            if self._check is not None:
                self._check(program)
        except Exception:
            swap.release(program)
            raise
        return program

    def _check_failure(self, file: ProgramFile) -> None:
        failure = self._failure
        if failure is None or failure.file != file:
            return
        is_recent = time.monotonic() - failure.time < _RETRY_SECONDS
        if is_recent and self._log.stamp(program_name(file)) == failure.stamp:
            raise failure.kind(failure.message)


def target_of(program: Program, file: ProgramFile) -> Target:
    prefix = f"{file.prefix.rstrip('.')}."
    rename = {prefix: ""} if file.prefix else None
    return Target(program, NameMapping.of(rename, subset=True), file)
