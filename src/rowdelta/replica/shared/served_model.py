"""A replica's seat whose target lies in a shared directory, and which any process may write to."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from rowdelta import errors
from rowdelta._utils.locks import Mutex
from rowdelta.delta.apply import Target
from rowdelta.delta.update import Update
from rowdelta.errors import ArgumentError, FormatError, RowDeltaError, StreamError
from rowdelta.ir.deploy import placement
from rowdelta.ir.deploy.builder import Builder
from rowdelta.ir.deploy.placement import Memory
from rowdelta.ir.runtime.program import Program
from rowdelta.log.format.projection import Projection
from rowdelta.log.format.records import ProgramFile
from rowdelta.ops import rows
from rowdelta.replica.shared.byte_locks import poll
from rowdelta.replica.shared.control import GOAL, UPCOMING, WRITER, Details, State
from rowdelta.replica.shared.generation import Generation
from rowdelta.replica.shared.host import Host
from rowdelta.replica.shared.roles import Roles
from rowdelta.replica.sync.program_loader import ProgramLoader, target_of
from rowdelta.replica.sync.served_model import NewsTest, Served, ServedModel, program_of, retire
from rowdelta.types import Position

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

_MAX_MESSAGE = 4096
_MAX_DAMAGED = 100  # names that are passed on. Any one of them brings a whole snapshot.


class _Attached(NamedTuple):
    """A target, and the files that it lies in."""

    generation: Generation
    target: Target


class SharedServedModel(ServedModel):
    """Each process has a target of its own around the same memory.

    What is served is whatever the control file says. A process catches up with that under the lock,
    before a request: a new version only moves its target's position, and a new generation gets a
    new target. So all processes are always at one position.

    Args:
        placeholder: Makes a blank target, for as long as the directory has no usable state.
    """

    def __init__(
        self,
        host: Host,
        program_loader: ProgramLoader,
        timeout: float,
        placeholder: Callable[[], Target],
    ) -> None:
        self._host = host
        self._control = host.control
        self._program_loader = program_loader
        self._roles = Roles(host)
        self._attaching = Mutex("the shared tables", StreamError, timeout)
        self._generation: Generation | None = None  # that of ``target``
        self._seen: State | None = None  # what ``target`` has caught up with
        self._filling: Generation | None = None
        self._next: _Attached | None = None
        self._distrusted: Position | None = None
        self._looked_at = 0, 0

        first = None
        with contextlib.suppress(FormatError):  # the first sync reports it, and may replace it
            first = host.lock.read(self._attach_present)
        super().__init__(placeholder() if first is None else first.target, timeout)
        self._generation = None if first is None else first.generation
        self.lock = host.lock
        self.counters = host.control.counters

    # What is served

    @property
    def served(self) -> Served | None:
        state = self._control.state()
        if state is None or state.position == self._distrusted:
            return None
        return Served(state.position, state.details.time, state.details.metadata)

    @property
    def goal(self) -> int:
        return self._control.words[GOAL]

    def aim_at(self, goal: int) -> None:
        self._control.words[GOAL] = goal

    def ready_target(self) -> Target:
        state = self._control.state()
        if state is None:
            raise StreamError(f"{self._host.folder} holds no state, until a sync has succeeded")
        if state is not self._seen:
            self._attaching.run(self._catch_up_with, state)
        return self.target

    def latest_target(self) -> Target:
        return self.lock.read(self.ready_target)

    def distrust(self, position: Position) -> None:
        """Have the next sync replace this state, which the log does not hold."""
        self._distrusted = position

    @property
    def is_attached(self) -> bool:
        """Whether the target lies in the directory, and is no placeholder."""
        return self._generation is not None

    def wait_for_writer(self, seconds: float) -> bool:
        """Whether the sync that is under way on the host, if any, ends in time."""
        return poll(lambda: not self._host.holder.others_hold(WRITER), seconds, longest_sleep=0.01)

    def rejoin(self) -> None:
        self._host.join()
        self._roles = Roles(self._host)

    # Trouble

    def note_outcome(self, error: Exception | None) -> None:
        kind, message = (None, "") if error is None else _describe(error)
        self._control.set_report(replace(self._control.report(), error=kind, message=message))

    def note_damage(self, names: Iterable[str]) -> None:
        assert self._generation is not None
        number, some = self._generation.number, sorted(names)[:_MAX_DAMAGED]
        self._control.set_report(replace(self._control.report(), generation=number, damaged=some))

    @property
    def damaged(self) -> frozenset[str]:
        state, report = self._control.state(), self._control.report()
        is_current = state is not None and state.generation == report.generation
        return frozenset(report.damaged if is_current else ())

    @property
    def outcome(self) -> Exception | None:
        is_silent = self._host.lock.silence > self.timeout
        if is_silent and self._host.holder.others_hold(WRITER):
            return StreamError(f"a sync on this host has made no progress for {self.timeout:g} s")
        report = self._control.report()
        if report.error is None:
            return None
        return getattr(errors, report.error, StreamError)(report.message)

    # Writing

    def exclusively(self, action: Callable[[], _T], on_wait: Callable[[], None]) -> _T:
        def while_waiting() -> None:
            on_wait()
            self._prepare()

        try:
            return self._host.as_writer(action, while_waiting)
        finally:
            self._filling = None
            self._seen = None  # ``begin_sync`` may have taken the target's position away

    def note_progress(self) -> None:
        if self._host.lock.is_writer:
            self._host.lock.beat()

    def begin_sync(self, to: int | None) -> None:
        """A target without a position gets a snapshot, and so a new generation."""
        if to is not None and self._roles.has_leader:
            raise ArgumentError(
                f"a process follows {self._host.folder}, which would not stay at seq {to}; stop it "
                "first, or use a channel"
            )
        self._prepare()
        position = None
        if self._control.state() is not None:
            try:
                self.latest_target()
                self._host.settle()
                position = None if self.damaged else self.position
            except FormatError as error:  # damage, or a program that this process may not load
                logger.warning("%s; it is built again from the log", error)
        self.target.stand_at(position)

    def furnish(self, builder: Builder) -> Program:
        outline = builder.outline()
        self._filling = self._host.new_generation(builder.data, outline)
        return builder.build(Memory(self._filling.tensors(outline), is_blank=True))

    def write(self, update: Update, position: Position, projection: Projection) -> None:
        assert self._generation is not None
        state = self._state_at(position, self._generation, self.target)
        _load_patch_kernel()
        self._host.write(state, update.footprints(), update.write)
        self.target.arrive(update.view, position, projection)
        self._host.settle()

    def replace(self, new: Target) -> None:
        assert self._filling is not None and new.position is not None
        generation, present = self._filling, self._control.state()
        program_of(new).tracker.forget_owners()
        self._host.announce(self._state_at(new.position, generation, new))
        self._attaching.run(self._set_next, _Attached(generation, new))
        self._roles.wait_until_prepared(generation.number, self.timeout)

        def carry_marks() -> None:
            if present is not None and self._is_attached_to(present):
                placement.copy_scratch(self.target.view, new.view)

        carry_marks()  # so that the pages are there, and requests wait for less
        self.lock.write(carry_marks)
        self._distrusted = None
        self.latest_target()

    def discard(self, unused: Target) -> None:
        announced = self._next
        if announced is None or unused is not announced.target:  # which may be served by now
            super().discard(unused)

    # Following

    def leads(self, interval: float) -> bool:
        self._looked_at = self._control.version, self._control.words[UPCOMING]
        return self._roles.follow(interval, self._generation)

    def stand_by(self) -> None:
        self._prepare()
        self.latest_target()

    def step_down(self) -> None:
        self._roles.step_down()

    def stop_following(self) -> None:
        self._roles.stop_following()

    def news_test(self, of_the_log: NewsTest | None) -> NewsTest:
        return functools.partial(self._has_news, of_the_log)

    def _has_news(self, of_the_log: NewsTest | None) -> bool:
        version, upcoming = self._looked_at
        if self._control.words[UPCOMING] not in (0, upcoming):
            return True
        if self._roles.is_leader:
            return of_the_log is not None and of_the_log()
        return self._control.version != version

    # Attaching

    def _is_attached_to(self, state: State) -> bool:
        return self._generation is not None and self._generation.number == state.generation

    def _attach_present(self) -> _Attached | None:
        state = self._control.state()
        if state is None:
            return None
        attached = self._attach(state)
        if placement.clear_damaged_scratch(program_of(attached.target)):
            logger.warning("%s had damaged marks or counts, which start again", self._host.folder)
        return attached

    def _attach(self, state: State) -> _Attached:
        generation, file = self._host.generation(state.generation), state.details.program
        data = generation.program(file)  # even if it is loaded, since the next process needs it
        builder = self._program_loader.builder(file, lambda: data, generation.program_name)
        memory = Memory(generation.tensors(builder.outline()), is_blank=False)
        return _Attached(generation, target_of(builder.build(memory), file))

    def _catch_up_with(self, state: State) -> None:
        """Under the lock. No request runs on an earlier generation: the swap has waited for all."""
        if state is self._seen:
            return
        if self._is_attached_to(state):
            self.target.stand_at(state.position)
            self._seen = state
            return
        if self._next is None or self._next.generation.number != state.generation:
            self._set_next(self._attach(state))
        assert self._next is not None
        old, (generation, new) = self.target, self._next
        last_reference = [self._generation]
        new.stand_at(state.position)
        self.target, self._generation, self._next, self._seen = new, generation, None, state
        placement.leave_scratch(program_of(old))  # the writer has carried over what it holds
        retire(old, new)
        # Whoever unmaps a deleted file last frees its pages, which takes 0.3 s for a gigabyte.
        threading.Thread(target=last_reference.clear, name="rowdelta-unmap", daemon=True).start()

    def _set_next(self, attached: _Attached | None) -> None:
        unused, self._next = self._next, attached
        if unused is not None:
            super().discard(unused.target)

    def _prepare(self) -> None:
        self._attaching.run(self._load_upcoming)

    def _load_upcoming(self) -> None:
        """Build the target of an announced generation, so that no request has to."""
        upcoming, present = self._host.upcoming(), self._control.state()
        wanted = {state.generation for state in (upcoming, present) if state is not None}
        if self._next is not None and self._next.generation.number not in wanted:
            self._set_next(None)
        if upcoming is None or self._roles.is_prepared_for(upcoming.generation):
            return
        try:
            if self._next is None and not self._is_attached_to(upcoming):
                self._set_next(self._attach(upcoming))
        except RowDeltaError as error:  # once it is served, requests raise it too
            logger.warning("cannot prepare for seq %d: %s", upcoming.position.seq, error)
        self._roles.note_prepared(upcoming.generation)

    def _state_at(self, position: Position, generation: Generation, target: Target) -> State:
        commit, file = self.commit_at(position), target.program
        assert commit is not None and isinstance(file, ProgramFile)
        details = Details(file, commit.time, commit.metadata, generation.layout_checksum)
        return State(generation.number, position, details)


@functools.cache
def _load_patch_kernel() -> None:
    """A process that has only attached would compile it in its first write, under the lock."""
    row, first = torch.zeros(1, 1, device="cpu"), torch.zeros(1, dtype=torch.int64, device="cpu")
    rows.patch_op([row.clone()], [first], [row])


def _describe(error: Exception) -> tuple[str, str]:
    """The name of the nearest of rowdelta's classes, and a message that can be stored."""
    ours = [cls.__name__ for cls in type(error).__mro__ if cls.__module__ == errors.__name__]
    message = str(error) if ours else repr(error)
    storable = message[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()
    return ours[0] if ours else StreamError.__name__, storable
