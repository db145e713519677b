"""The target that a replica serves from, and what the log says of the state that it holds."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

from rowdelta._utils.locks import ReadWriteLock
from rowdelta.delta.apply import Target
from rowdelta.delta.update import Update
from rowdelta.ir.deploy import handover
from rowdelta.ir.deploy.builder import Builder
from rowdelta.ir.runtime.program import Program
from rowdelta.log.format.projection import Projection
from rowdelta.log.format.records import Commit, Digests, digests_after
from rowdelta.metrics import Counters
from rowdelta.types import Position

_P = ParamSpec("_P")
_T = TypeVar("_T")

NewsTest = Callable[[], bool]


class Lock(Protocol):
    """For any number of requests, or one write. ``ReadWriteLock`` says what each method does."""

    @property
    def is_reader(self) -> bool: ...

    def read(self, action: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T: ...

    def reading(self) -> contextlib.AbstractContextManager[None]: ...

    def write(self, action: Callable[_P, None], /, *args: _P.args, **kwargs: _P.kwargs) -> None: ...


class Served(NamedTuple):
    """The state that requests see. Its time is None until its record has been read."""

    position: Position
    time: float | None
    metadata: dict[str, Any] | None


class _State(NamedTuple):
    """What the log says of one position."""

    commit: Commit
    digests: Digests | None  # of all of it, where the records that were read tell


class ServedModel:
    """Requests read ``target`` under ``lock``. One thread at a time may change anything here.

    This one has its target to itself. ``SharedSeat`` has other processes beside it, and the methods
    that do nothing here are where it deals with them.

    Attributes:
        is_split: The ranks of a sharded target may be at different positions.
    """

    def __init__(self, target: Target, timeout: float) -> None:
        self.target = target
        self.timeout = timeout
        self.lock: Lock = ReadWriteLock(timeout)
        self.counters = Counters()
        self.is_split = False
        self._states: dict[Position | None, _State] = {}  # the present one, and the next
        self._goal = 0
        self._outcome: Exception | None = None

    # What is served

    @property
    def served(self) -> Served | None:
        target = self.target
        position = target.position
        if position is None or target.is_torn:
            return None
        commit = self.commit_at(position)
        if commit is None:
            return Served(position, None, None)
        return Served(position, commit.time, commit.metadata)

    @property
    def position(self) -> Position | None:
        served = self.served
        return None if served is None else served.position

    @property
    def goal(self) -> int:
        """The log's highest seq, or the channel's, as of the last look."""
        return self._goal

    def aim_at(self, goal: int) -> None:
        self._goal = goal

    def ready_target(self) -> Target:
        """For a request, which holds the lock."""
        return self.target

    def latest_target(self) -> Target:
        """For a caller that may not hold the lock."""
        return self.target

    def commit_at(self, position: Position | None) -> Commit | None:
        state = self._states.get(position)
        return None if state is None else state.commit

    def digests_at(self, position: Position) -> Digests | None:
        state = self._states.get(position)
        return None if state is None else state.digests

    def rejoin(self) -> None:
        """Call it in a forked child, before anything else."""

    # Trouble

    @property
    def outcome(self) -> Exception | None:
        """What was wrong at the last sync."""
        return self._outcome

    def note_outcome(self, error: Exception | None) -> None:
        self._outcome = error

    @property
    def damaged(self) -> frozenset[str]:
        """The names that an audit has found to differ, and that the next sync restores."""
        return self.target.damaged

    def note_damage(self, names: Iterable[str]) -> None:
        self.target.damaged = frozenset(names)

    # Writing

    def exclusively(self, action: Callable[[], _T], on_wait: Callable[[], None]) -> _T:
        """Call ``action`` while no other process writes. All that changes the seat runs in one."""
        return action()

    def note_progress(self) -> None:
        """Call it now and then during long work."""

    def begin_sync(self, to: int | None) -> None:
        """Afterwards, the target's position is the one to go on from."""

    def expect(self, commits: Sequence[Commit]) -> None:
        """Call it before the target gets to the last of them, so that ``status`` never lags."""
        last, present = commits[-1], self.target.position
        digests = digests_after(commits, self.digests_at(commits[0].base))
        states = {present: self._states[present]} if present in self._states else {}
        self._states = states | {last.position: _State(last, digests)}

    def write(self, update: Update, position: Position, projection: Projection) -> None:
        """Between two requests."""
        self.lock.write(self.target.write, update, position, projection)

    def swap(self, target: Target) -> None:
        """Between two requests."""
        self.lock.write(setattr, self, "target", target)

    def furnish(self, builder: Builder) -> Program:
        """A blank program, which is to ``replace`` the target once it is filled."""
        return builder.build()

    def replace(self, new: Target) -> None:
        """Swap one program of the log for another, which takes over its tracking."""
        old = self.target
        self.swap(new)
        retire(old, new)

    def discard(self, unused: Target) -> None:
        """Free a program that has not come to replace the target."""
        if unused is not self.target:
            handover.release(program_of(unused))

    # Following

    def leads(self, interval: float) -> bool:
        """Whether a follower is to sync now, or else to ``stand_by``."""
        return True

    def stand_by(self) -> None:
        """Keep up with what another process writes."""

    def step_down(self) -> None:
        """Let another process lead."""

    def stop_following(self) -> None:
        """Call it last on a follower's thread."""

    def news_test(self, of_the_log: NewsTest | None) -> NewsTest | None:
        """What ends a follower's interval early."""
        return of_the_log


def program_of(target: Target) -> Program:
    assert isinstance(target.module, Program)
    return target.module


def retire(old: Target, new: Target) -> None:
    """Once no request runs on ``old`` any more."""
    handover.hand_over_tracking(program_of(old), program_of(new))
    handover.release(program_of(old))
