"""The model that a replica serves from: the interface, and its implementation for one process."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

from rowdelta._utils.locks import ReadWriteLock
from rowdelta.delta.apply import Target
from rowdelta.delta.update import Update
from rowdelta.ir.deploy import swap
from rowdelta.ir.deploy.builder import ProgramBuilder
from rowdelta.ir.runtime.program import Program
from rowdelta.log.format.projection import Projection
from rowdelta.log.format.records import Commit, Digests, digests_after
from rowdelta.metrics import Counters, RowStoreMetrics
from rowdelta.types import Position

_P = ParamSpec("_P")
_T = TypeVar("_T")


class RequestLock(Protocol):
    """A lock for any number of requests, or one write. ``ReadWriteLock`` documents the methods."""

    @property
    def is_reader(self) -> bool: ...

    def read(self, action: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T: ...

    def reading(self, wait: bool = True) -> contextlib.AbstractContextManager[None]: ...

    def write(self, action: Callable[_P, None], /, *args: _P.args, **kwargs: _P.kwargs) -> None: ...


class ServedState(NamedTuple):
    """The commit that requests see. Its time and metadata are None until its record is read."""

    position: Position
    time: float | None
    metadata: dict[str, Any] | None


class ServedModel(abc.ABC):
    """The target that requests read under ``lock``, and what is known about its state.

    One thread at a time may change it, inside ``run_as_writer``.

    Attributes:
        latest_seq: The log's highest seq, or the channel's, as of the last poll.
        sync_error: What went wrong in the last sync, if anything.
        damaged: The tables and tensors that failed an audit. The next sync restores them.
    """

    latest_seq: int = 0
    sync_error: Exception | None = None
    damaged: frozenset[str]

    def __init__(self, target: Target, lock: RequestLock, counters: Counters) -> None:
        self.target = target
        self.lock = lock
        self.counters = counters
        # For the current position and the next: its record, and all of its digests if known.
        self._records: dict[Position | None, tuple[Commit, Digests | None]] = {}

    @property
    @abc.abstractmethod
    def state(self) -> ServedState | None:
        """The served commit, or None if the target holds no published state."""

    @abc.abstractmethod
    def write(self, update: Update, position: Position, projection: Projection) -> None:
        """Write ``update`` into the target, between two requests."""

    @abc.abstractmethod
    def build_program(self, builder: ProgramBuilder) -> Program:
        """Allocate an empty program, to be filled and then passed to ``replace``."""

    @abc.abstractmethod
    def replace(self, new: Target) -> None:
        """Swap in a filled program between two requests. It takes over the old one's tracking."""

    def discard(self, unused: Target) -> None:
        """Free a program from ``build_program``, unless it has become the target."""
        if unused is not self.target:
            swap.release(program_of(unused))

    @property
    def position(self) -> Position | None:
        state = self.state
        return None if state is None else state.position

    def remember(self, commits: Sequence[Commit]) -> None:
        """Keep the last commit's record. Call this before applying it, so ``state`` never lags."""
        last, current = commits[-1], self.target.position
        digests = digests_after(commits, self.record_at(commits[0].base)[1])
        kept = {current: self._records[current]} if current in self._records else {}
        self._records = kept | {last.position: (last, digests)}

    def record_at(self, position: Position | None) -> tuple[Commit | None, Digests | None]:
        """Return the remembered commit at ``position``, and the digests of its whole state."""
        return self._records.get(position, (None, None))

    # For a shared directory or a row store. The defaults are those of a lone process.

    @property
    def may_block(self) -> bool:
        """Whether a request is likely to wait for something besides the lock."""
        return False

    def row_store_metrics(self) -> RowStoreMetrics | None:
        return None

    def locked_target(self) -> Target:
        """Return the up-to-date target, to a caller that holds the read lock."""
        return self.target

    def current_target(self, preload: bool = False) -> Target:
        """Return the up-to-date target. With ``preload``, first build the next one, if any."""
        return self.target

    def run_as_writer(self, action: Callable[[], _T], on_wait: Callable[[], None]) -> _T:
        """Call ``action`` while no other process writes. Call ``on_wait`` while one still does."""
        return action()

    def begin_sync(self, to: int | None) -> None:  # noqa: B027
        """Give the target the position that a sync to ``to`` must start from."""

    def heartbeat(self) -> None:  # noqa: B027
        """Show other processes that this one is alive, and that a long write is going on."""

    def rejoin(self) -> None:  # noqa: B027
        """Join the other processes in a forked child, which holds none of its parent's locks."""


class PrivateServedModel(ServedModel):
    """A target in this process's own memory, which no other process reads or writes."""

    def __init__(self, target: Target, timeout: float) -> None:
        super().__init__(target, ReadWriteLock(timeout), Counters())

    @property
    def state(self) -> ServedState | None:
        target = self.target
        position = target.position
        if position is None or target.is_torn:
            return None
        commit, _ = self.record_at(position)
        if commit is None:
            return ServedState(position, None, None)
        return ServedState(position, commit.time, commit.metadata)

    @property
    def damaged(self) -> frozenset[str]:
        return self.target.damaged

    @damaged.setter
    def damaged(self, names: frozenset[str]) -> None:
        self.target.damaged = names

    def write(self, update: Update, position: Position, projection: Projection) -> None:
        self.lock.write(self.target.write, update, position, projection)

    def build_program(self, builder: ProgramBuilder) -> Program:
        return builder.build()

    def replace(self, new: Target) -> None:
        old = self.target
        self.lock.write(setattr, self, "target", new)
        retire(old, new)


def program_of(target: Target) -> Program:
    assert isinstance(target.module, Program)
    return target.module


def retire(old: Target, new: Target) -> None:
    """Move the tracking of ``old`` to ``new``, and free ``old``. No request may still run on it."""
    swap.transfer_tracking(program_of(old), program_of(new))
    swap.release(program_of(old))
