"""The ``ServedModel`` whose tensors lie in a shared directory, where any process may write them."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from rowdelta import errors
from rowdelta._utils.locks import Mutex
from rowdelta.delta.apply import Target
from rowdelta.delta.update import Update
from rowdelta.errors import ArgumentError, FormatError, RowDeltaError, StreamError
from rowdelta.ir.deploy import external_memory
from rowdelta.ir.deploy.builder import ProgramBuilder
from rowdelta.ir.deploy.external_memory import ExternalTensors
from rowdelta.ir.runtime.program import Program
from rowdelta.log.format.projection import Projection
from rowdelta.log.format.records import ProgramFile
from rowdelta.ops import rows
from rowdelta.replica.shared.control import GOAL, LEADER, WRITER, CommitInfo, SharedState
from rowdelta.replica.shared.directory import SharedDirectory
from rowdelta.replica.shared.generation import Generation
from rowdelta.replica.sync.program_loader import ProgramLoader, target_of
from rowdelta.replica.sync.served_model import ServedModel, ServedState, program_of, retire
from rowdelta.types import Position

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

_MAX_MESSAGE = 4096
_MAX_DAMAGED = 100  # names in the control file. One is enough to make the next sync start over.


class _MappedTarget(NamedTuple):
    """A target, and the generation whose files hold its tensors."""

    generation: Generation
    target: Target


class SharedServedModel(ServedModel):
    """This process's own target, built around tensors that all processes of the host map.

    The control file says what is served. Before each request, a process catches up with that file
    under the read lock: a new version only moves the target's position, and a new generation gets
    a new target. So all processes always serve one position.

    Args:
        placeholder: Makes an empty target, for as long as the directory has no usable state.
    """

    def __init__(
        self, directory: SharedDirectory, loader: ProgramLoader, placeholder: Callable[[], Target]
    ) -> None:
        self.directory = directory
        self.distrusted: Position | None = None  # the log lacks it, so the next sync replaces it
        self._control = directory.control
        self._loader = loader
        self._mapping = Mutex("the shared tables", StreamError, directory.timeout)
        self._seen: SharedState | None = None  # what ``target`` has caught up with
        self._filling: Generation | None = None  # from ``build_program`` until the sync ends
        self._next: _MappedTarget | None = None  # built ahead of a swap

        first = None
        with contextlib.suppress(FormatError):  # the first sync reports it, and may replace it
            first = directory.lock.read(self._map_first)
        target = placeholder() if first is None else first.target
        super().__init__(target, directory.lock, directory.control.counters)
        self._generation = None if first is None else first.generation

    # What the control file says

    @property
    def state(self) -> ServedState | None:
        state = self._control.state()
        if state is None or state.position == self.distrusted:
            return None
        return ServedState(state.position, state.commit.time, state.commit.metadata)

    @property
    def latest_seq(self) -> int:
        return self._control.words[GOAL]

    @latest_seq.setter
    def latest_seq(self, seq: int) -> None:
        self._control.words[GOAL] = seq

    @property
    def sync_error(self) -> Exception | None:
        directory, timeout = self.directory, self.directory.timeout
        if directory.lock.heartbeat_age > timeout and directory.owner.others_hold(WRITER):
            return StreamError(f"a sync on this host has made no progress for {timeout:g} s")
        health = self._control.health()
        if health.error is None:
            return None
        return getattr(errors, health.error, StreamError)(health.message)

    @sync_error.setter
    def sync_error(self, error: Exception | None) -> None:
        kind, message = (None, "") if error is None else _describe(error)
        self._control.update_health(error=kind, message=message)

    @property
    def damaged(self) -> frozenset[str]:
        state, health = self._control.state(), self._control.health()
        is_current = state is not None and state.generation == health.generation
        return frozenset(health.damaged if is_current else ())

    @damaged.setter
    def damaged(self, names: frozenset[str]) -> None:
        some = sorted(names)[:_MAX_DAMAGED]
        self._control.update_health(generation=self.generation_number, damaged=some)

    @property
    def may_block(self) -> bool:
        return self._control.state() is not self._seen

    def locked_target(self) -> Target:
        state = self._control.state()
        if state is None:
            raise StreamError(f"{self.directory.files} holds no state, until a sync has succeeded")
        if state is not self._seen:
            self._mapping.run(self._catch_up_with, state)
        return self.target

    def current_target(self, preload: bool = False) -> Target:
        if preload:
            self._mapping.run(self._preload)
        return self.lock.read(self.locked_target)

    def rejoin(self) -> None:
        self.directory.join()

    # Writing

    def run_as_writer(self, action: Callable[[], _T], on_wait: Callable[[], None]) -> _T:
        def while_waiting() -> None:
            on_wait()
            self._mapping.run(self._preload)

        try:
            return self.directory.run_as_writer(action, while_waiting)
        finally:
            self._filling = None
            self._seen = None  # ``begin_sync`` may have taken the target's position away

    def heartbeat(self) -> None:
        if self.directory.lock.is_writer:
            self.directory.lock.heartbeat()

    def begin_sync(self, to: int | None) -> None:
        """Give the target the directory's position, or none, so that it gets a new generation."""
        # This thread's lock owner also sees a leader in this very process.
        if to is not None and self.directory.lock.owner.others_hold(LEADER):
            raise ArgumentError(
                f"a process follows {self.directory.files}, which would not stay at seq {to}; stop "
                "it first, or use a channel"
            )
        self._mapping.run(self._preload)
        position = None
        if self._control.state() is not None:
            try:
                self.current_target()
                self.directory.clear_journal()
                position = None if self.damaged else self.position
            except FormatError as error:  # damage, or a program that this process may not load
                logger.warning("%s; it is built again from the log", error)
        self.target.set_position(position)

    def write(self, update: Update, position: Position, projection: Projection) -> None:
        assert self._generation is not None
        state = self._state_at(position, self._generation, self.target)
        _load_patch_kernel()
        self.directory.write(state, update.write_regions(), update.write)
        self.target.record_write(update.view, position, projection)
        self.directory.clear_journal()

    def build_program(self, builder: ProgramBuilder) -> Program:
        required = builder.required_tensors()
        self._filling = self.directory.new_generation(builder.data, required)
        return builder.build(ExternalTensors(self._filling.tensors(required), is_new=True))

    def replace(self, new: Target) -> None:
        assert self._filling is not None and new.position is not None
        generation, current = self._filling, self._control.state()
        program_of(new).tracker.forget_owners()
        self.directory.announce(self._state_at(new.position, generation, new))
        self._mapping.run(self._set_next, _MappedTarget(generation, new))
        self.directory.wait_for_followers(generation.number)

        def copy_marks() -> None:
            if current is not None and current.generation == self.generation_number:
                external_memory.copy_scratch(self.target.view, new.view)

        copy_marks()  # this faults the pages in, so that the copy under the lock is quicker
        self.lock.write(copy_marks)
        self.distrusted = None
        self.current_target()

    def discard(self, unused: Target) -> None:
        announced = self._next
        if announced is None or unused is not announced.target:  # which may be served by now
            super().discard(unused)

    def _state_at(self, position: Position, generation: Generation, target: Target) -> SharedState:
        (commit, _), file = self.record_at(position), target.program
        assert commit is not None and isinstance(file, ProgramFile)
        info = CommitInfo(file, commit.time, commit.metadata, generation.layout_checksum)
        return SharedState(generation.number, position, info)

    # Mapping generations

    @property
    def generation_number(self) -> int:
        """The generation that holds the target's tensors, or 0 for a placeholder."""
        return 0 if self._generation is None else self._generation.number

    def _preload(self) -> None:
        """Build the target of an announced generation, so that no request has to."""
        upcoming, current = self.directory.upcoming(), self._control.state()
        wanted = {state.generation for state in (upcoming, current) if state is not None}
        if self._next is not None and self._next.generation.number not in wanted:
            self._set_next(None)
        if upcoming is None or self.directory.prepared.generation >= upcoming.generation:
            return
        try:
            if self._next is None and upcoming.generation != self.generation_number:
                self._set_next(self._map(upcoming))
        except RowDeltaError as error:  # once it is served, requests raise it too
            logger.warning("cannot prepare for seq %d: %s", upcoming.position.seq, error)
        self.directory.prepared.advance(upcoming.generation)

    def _map_first(self) -> _MappedTarget | None:
        state = self._control.state()
        if state is None:
            return None
        mapped, files = self._map(state), self.directory.files
        if external_memory.clear_damaged_scratch(program_of(mapped.target)):
            logger.warning("%s had damaged marks or counts, which start again", files)
        return mapped

    def _map(self, state: SharedState) -> _MappedTarget:
        generation, file = self.directory.generations.get(state.generation), state.commit.program
        data = generation.read_program(file)  # check it even if loaded: the next process needs it
        builder = self._loader.load(file, lambda: data, generation.program_name)
        memory = ExternalTensors(generation.tensors(builder.required_tensors()), is_new=False)
        return _MappedTarget(generation, target_of(builder.build(memory), file))

    def _catch_up_with(self, state: SharedState) -> None:
        """Move the target to ``state``, or switch to a target of its generation.

        The caller holds the read lock. The old target can be freed at once, because the writer
        has waited for all requests on it.
        """
        if state is self._seen:
            return
        if self.generation_number == state.generation:
            self.target.set_position(state.position)
            self._seen = state
            return
        if self._next is None or self._next.generation.number != state.generation:
            self._set_next(self._map(state))
        assert self._next is not None
        old, (generation, new) = self.target, self._next
        last_reference = [self._generation]
        new.set_position(state.position)
        self.target, self._generation, self._next, self._seen = new, generation, None, state
        external_memory.unshare_scratch(program_of(old))  # the writer has copied the marks
        retire(old, new)
        # Whoever unmaps a deleted file last frees its pages, which takes 0.3 s for a gigabyte.
        threading.Thread(target=last_reference.clear, name="rowdelta-unmap", daemon=True).start()

    def _set_next(self, mapped: _MappedTarget | None) -> None:
        unused, self._next = self._next, mapped
        if unused is not None:
            super().discard(unused.target)


@functools.cache
def _load_patch_kernel() -> None:
    """Run the patch op once, so that a process's first write does not compile it under the lock."""
    row, first = torch.zeros(1, 1, device="cpu"), torch.zeros(1, dtype=torch.int64, device="cpu")
    rows.patch_op([row.clone()], [first], [row])


def _describe(error: Exception) -> tuple[str, str]:
    """Return the name of the error's nearest rowdelta class, and a message that can be stored."""
    ours = [cls.__name__ for cls in type(error).__mro__ if cls.__module__ == errors.__name__]
    message = str(error) if ours else repr(error)
    storable = message[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()
    return ours[0] if ours else StreamError.__name__, storable
