"""The target that a replica serves from, and what the log says of the state that it holds."""

from collections.abc import Sequence
from typing import NamedTuple

from rowdelta.locks import ReadWriteLock
from rowdelta.log.records import Commit, Digests, digests_after
from rowdelta.stream.apply import Target
from rowdelta.types import Position


class _State(NamedTuple):
    """What the log says of one position."""

    commit: Commit
    digests: Digests | None  # of all of it, where the records that were read tell


class Seat:
    """Requests read ``target`` under ``lock``. One thread at a time may change anything here.

    Attributes:
        is_split: The ranks of a sharded target may be at different positions.
    """

    def __init__(self, target: Target, timeout: float) -> None:
        self.target = target
        self.lock = ReadWriteLock(timeout)
        self.is_split = False
        self._states: dict[Position | None, _State] = {}  # the present one, and the next

    def swap(self, target: Target) -> None:
        """Between two requests."""
        self.lock.write(setattr, self, "target", target)

    def expect(self, commits: Sequence[Commit]) -> None:
        """Call it before the target gets to the last of them, so that ``status`` never lags."""
        last, present = commits[-1], self.target.position
        digests = digests_after(commits, self.digests_at(commits[0].base))
        states = {present: self._states[present]} if present in self._states else {}
        self._states = states | {last.position: _State(last, digests)}

    def commit_at(self, position: Position | None) -> Commit | None:
        state = self._states.get(position)
        return None if state is None else state.commit

    def digests_at(self, position: Position) -> Digests | None:
        state = self._states.get(position)
        return None if state is None else state.digests
