"""A shared directory as one process sees it. It deals in versions and files, and knows no model."""

import logging
import uuid
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from rowdelta._utils.redaction import redacted
from rowdelta.errors import ArgumentError, StreamError
from rowdelta.ir.deploy.placement import Outline
from rowdelta.model.storage.id_maps import Footprint
from rowdelta.replica.shared import byte_locks
from rowdelta.replica.shared.byte_locks import poll
from rowdelta.replica.shared.control import (
    BOOT,
    GENERATIONS,
    JOINING,
    PRESENT,
    UPCOMING,
    Control,
    Identity,
    Phase,
    State,
)
from rowdelta.replica.shared.folder import DamageError, Folder
from rowdelta.replica.shared.generation import Generation
from rowdelta.replica.shared.host_lock import HostLock
from rowdelta.replica.shared.journal import Journal
from rowdelta.types import PathLike

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


class Host:
    """Joins the directory, and stays present for as long as it lives.

    Attributes:
        holder: For the locks that belong to the process, and not to one of its threads.
    """

    def __init__(self, path: PathLike, identity: Identity, timeout: float) -> None:
        if not byte_locks.IS_SUPPORTED:
            raise ArgumentError("shared needs Linux")
        self.folder = Folder(path)
        self.control = Control(self.folder)
        self._identity = identity
        self._timeout = timeout
        self._files = _Files(self.folder, self.control)
        self.lock = HostLock(self.control, timeout, self._files.undo)
        self.join()

    def join(self) -> None:
        """Whoever finds nobody present checks the directory first. A forked child joins again."""
        holder = self.control.locks.holder()
        try:
            if not poll(lambda: holder.try_take(JOINING), self._timeout, longest_sleep=0.01):
                raise StreamError(f"{self.folder} is still being checked after {self._timeout:g} s")
            self.control.forget_reads()
            if holder.others_hold(PRESENT):
                self._check_host()
                self._check_identity()
            else:
                self._start_cold()
                self.control.words[BOOT] = _boot_id()
            holder.share(PRESENT)
            holder.release(JOINING)
            self.holder = holder
        except BaseException:
            holder.close()
            raise

    def generation(self, number: int) -> Generation:
        return self._files.generation(number)

    def as_writer(self, action: Callable[[], _T], on_wait: Callable[[], None]) -> _T:
        """The methods below are for ``action`` alone."""

        def between_sweeps() -> _T:
            self.control.check_still_there()
            self._sweep()  # what a killed writer has left
            try:
                return action()
            finally:
                self._sweep()

        return action() if self.lock.is_writer else self.lock.as_writer(between_sweeps, on_wait)

    def settle(self) -> None:
        """Finish what the last write has left to do. Raises DamageError."""
        state = self.control.state()
        if state is not None:
            Journal(self.generation(state.generation)).settle(self.control.version)

    def write(
        self, state: State, footprints: Iterable[Footprint], write: Callable[[], None]
    ) -> None:
        """Bring the present generation to ``state``, whole or not at all."""
        version = self.control.version
        Journal(self.generation(state.generation)).save(version, footprints)
        self.control.set_state_at(version + 1, state)
        self.lock.write(write)

    def new_generation(self, program: bytes, outline: Outline) -> Generation:
        number = 1 + max([self.control.words[GENERATIONS], *self.folder.generations()])
        self.control.words[GENERATIONS] = number
        self._sweep()  # an earlier attempt of this sync
        return self._files.add(Generation.create(self.folder, number, program, outline))

    def announce(self, state: State) -> None:
        """Say that a generation is filled, so that other processes can load its program."""
        journal, version = Journal(self.generation(state.generation)), self.control.version + 1
        journal.begin(version, journal.checksum())
        self.control.set_state_at(version, state)
        self.control.words[UPCOMING] = state.generation

    def upcoming(self) -> State | None:
        """What has been announced, and is not in service yet. Any process may ask."""
        number = self.control.words[UPCOMING]
        state = self.control.state_at(self.control.version + 1) if number else None
        return state if state is not None and state.generation == number else None

    def _sweep(self) -> None:
        state = self.control.state()
        self.control.words[UPCOMING] = 0
        self.folder.sweep(None if state is None else state.generation)

    def _check_host(self) -> None:
        """A network file system shares locks between hosts, but not mapped pages."""
        if self.control.words[BOOT] != _boot_id():
            raise ArgumentError(f"another host is using {self.folder}; give each its own")

    def _check_identity(self) -> None:
        found, wanted = self.control.identity(), self._identity
        if found is None:
            raise self.folder.damage("its control file is garbled; stop all processes that use it")
        if redacted(found.url) != wanted.url:
            why = f"another log, {redacted(found.url)!r}, and not {wanted.url!r}"
        elif found.channel != wanted.channel:
            why = f"channel={found.channel!r}, and not channel={wanted.channel!r}"
        elif found.program != wanted.program:
            why = f"program={found.program!r}, and not program={wanted.program!r}"
        else:
            return
        raise ArgumentError(
            f"{self.folder} follows {why}; name another directory, or delete this one"
        )

    def _start_cold(self) -> None:
        if self.control.identity() is not None and self.control.state() is not None:
            self._check_identity()
            self.control.set_identity(self._identity)  # format 1 allowed a password in its URL
            try:
                self._restore()
                self.lock.beat()  # the clock may have started again
                return
            except DamageError as error:
                logger.warning("%s; it is built again from the log", error)
        elif self.control.version:
            logger.warning("%s has lost its state; it is built again from the log", self.folder)
        self.control.start_over(self._identity)

    def _restore(self) -> None:
        """Go back to the version that the journal vouches for, and check all of its files."""
        state = self.control.state()
        assert state is not None
        generation = self.generation(state.generation)
        generation.program(state.details.program)  # raises unless it is intact
        if state.details.layout not in (None, generation.layout_checksum):
            raise self.folder.damage("its layout fails its checksum")
        journal = Journal(generation)
        version, checksum, _ = journal.head()
        vouched = self.control.state_at(version)
        if version > self.control.version or vouched is None:
            raise self.folder.damage("its journal is of another version than its control file")
        if vouched.generation != state.generation:
            raise self.folder.damage("its journal is of another generation")
        self.control.set_turn(version, Phase.WRITING)
        journal.undo()
        if journal.checksum() != checksum:
            raise self.folder.damage("its weights fail their checksum")
        self.control.reset_unchecked_words(goal=vouched.position.seq)
        self.control.set_turn(version, Phase.OPEN)
        self.control.set_report(replace(self.control.report(), error=None, message=""))


def _boot_id() -> int:
    """The same in all containers of a host."""
    return uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip()).int % 2**63


class _Files:
    """Maps each generation once."""

    def __init__(self, folder: Folder, control: Control) -> None:
        self._folder = folder
        self._control = control
        self._mapped: weakref.WeakValueDictionary[int, Generation] = weakref.WeakValueDictionary()

    def add(self, generation: Generation) -> Generation:
        self._mapped[generation.number] = generation
        return generation

    def generation(self, number: int) -> Generation:
        return self._mapped.get(number) or self.add(Generation(self._folder, number))

    def undo(self) -> None:
        """Put back what an unfinished write has overwritten. Failing that, serve nothing."""
        state, version = self._control.state(), self._control.version
        if state is None:
            return
        try:
            journal = Journal(self.generation(state.generation))
            if journal.head().version == version:  # an older one is of a write that was finished
                journal.undo()
            logger.warning("%s: undid a write that was cut short", self._folder)
        except DamageError as error:
            logger.error("%s; nothing is served until a sync has built it again", error)
            self._control.set_state_at(version + 1, None)
            self._control.set_turn(version + 1, Phase.WRITING)
