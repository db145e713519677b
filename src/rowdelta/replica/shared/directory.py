"""A shared directory as one process sees it: versions and files, without any model."""

import logging
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from rowdelta._utils.redaction import redacted
from rowdelta.errors import ArgumentError, StreamError
from rowdelta.ir.deploy.external_memory import RequiredTensors
from rowdelta.model.storage.id_maps import WriteRegion
from rowdelta.replica.shared import byte_locks
from rowdelta.replica.shared.byte_locks import poll
from rowdelta.replica.shared.control import (
    BOOT,
    GENERATIONS,
    JOINING,
    PREPARED,
    PRESENT,
    UPCOMING,
    WRITER,
    ControlFile,
    DirectoryIdentity,
    SharedState,
    WritePhase,
)
from rowdelta.replica.shared.files import DamageError, DirectoryFiles
from rowdelta.replica.shared.generation import Generation
from rowdelta.replica.shared.host_lock import HostLock, PreparedLock
from rowdelta.replica.shared.journal import Journal
from rowdelta.types import PathLike

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

_MAX_PREPARING_SECONDS = 30.0


class SharedDirectory:
    """Joins a shared directory, and holds its ``PRESENT`` lock while this object lives."""

    def __init__(self, path: PathLike, identity: DirectoryIdentity, timeout: float) -> None:
        if not byte_locks.IS_SUPPORTED:
            raise ArgumentError("shared needs Linux")
        self.files = DirectoryFiles(path)
        self.control = ControlFile(self.files)
        self._identity = identity
        self.timeout = timeout
        self.generations = _MappedGenerations(self.files, self.control)
        self.lock = HostLock(self.control, timeout, self.generations.undo_write)
        self.join()

    def join(self) -> None:
        """Join the directory, and check it first if nobody else is present. Repeat after a fork."""
        owner = self.control.locks.new_owner()  # of the locks of the process, not of one thread
        try:
            if not poll(lambda: owner.try_take(JOINING), self.timeout, longest_sleep=0.01):
                raise StreamError(f"{self.files} is still being checked after {self.timeout:g} s")
            self.control.drop_cached_state()
            if owner.others_hold(PRESENT):
                # A network file system shares locks between hosts, but not mapped pages.
                if self.control.words[BOOT] != _boot_id():
                    raise ArgumentError(f"another host is using {self.files}; give each its own")
                self._check_identity()
            else:
                self._start_cold()
                self.control.words[BOOT] = _boot_id()
            owner.share(PRESENT)
            owner.release(JOINING)
            self.owner, self.prepared = owner, PreparedLock(owner)
        except BaseException:
            owner.close()
            raise

    def wait_for_writer(self, seconds: float) -> bool:
        """Wait for any sync that is under way on the host, and return whether it ended in time."""
        return poll(lambda: not self.owner.others_hold(WRITER), seconds, longest_sleep=0.01)

    def run_as_writer(self, action: Callable[[], _T], on_wait: Callable[[], None]) -> _T:
        """Call ``action`` as the host's only writer. Only ``action`` may change the directory."""

        def with_clean_up() -> _T:
            self.control.check_not_deleted()
            self._clean_up()  # after a killed writer
            try:
                return action()
            finally:
                self._clean_up()

        return action() if self.lock.is_writer else self.lock.run_as_writer(with_clean_up, on_wait)

    def clear_journal(self) -> None:
        """Finish the last write by emptying its journal. Raises DamageError if that is damaged."""
        state = self.control.state()
        if state is not None:
            Journal(self.generations.get(state.generation)).clear(self.control.version)

    def write(
        self, state: SharedState, write_regions: Iterable[WriteRegion], write: Callable[[], None]
    ) -> None:
        """Bring the current generation to ``state``, whole or not at all."""
        version = self.control.version
        Journal(self.generations.get(state.generation)).save(version, write_regions)
        self.control.set_state_at(version + 1, state)
        self.lock.write(write)

    def new_generation(self, program: bytes, required: RequiredTensors) -> Generation:
        number = 1 + max([self.control.words[GENERATIONS], *self.files.generation_numbers()])
        self.control.words[GENERATIONS] = number
        self._clean_up()  # after an earlier attempt of this sync
        return self.generations.add(Generation.create(self.files, number, program, required))

    def announce(self, state: SharedState) -> None:
        """Announce that a generation is filled, so that other processes can load its program."""
        version = self.control.version + 1
        Journal(self.generations.get(state.generation)).create(version)
        self.control.set_state_at(version, state)
        self.control.words[UPCOMING] = state.generation

    def wait_for_followers(self, generation: int) -> None:
        """Wait until all followers have loaded a generation. A late one loads it in a request."""

        def are_prepared() -> bool:
            self.lock.heartbeat()
            return not self.owner.others_hold(PREPARED, generation)

        self.prepared.advance(generation)
        started = time.monotonic()
        if not poll(are_prepared, min(self.timeout, _MAX_PREPARING_SECONDS), longest_sleep=0.01):
            waited = time.monotonic() - started
            logger.warning("a follower has not loaded the new program after %.0f s", waited)

    def upcoming(self) -> SharedState | None:
        """Return the state that is announced but not yet served. Any process may call this."""
        number = self.control.words[UPCOMING]
        state = self.control.state_at(self.control.version + 1) if number else None
        return state if state is not None and state.generation == number else None

    def _clean_up(self) -> None:
        """Withdraw any announcement, and delete the generations that are not served."""
        state = self.control.state()
        self.control.words[UPCOMING] = 0
        self.files.delete_generations(None if state is None else state.generation)

    def _check_identity(self) -> None:
        found, wanted = self.control.identity(), self._identity
        if found is None:
            raise self.files.damage_error(
                "its control file is garbled; stop all processes that use it"
            )
        if redacted(found.url) != wanted.url:
            why = f"another log, {redacted(found.url)!r}, and not {wanted.url!r}"
        elif found.channel != wanted.channel:
            why = f"channel={found.channel!r}, and not channel={wanted.channel!r}"
        elif found.program != wanted.program:
            why = f"program={found.program!r}, and not program={wanted.program!r}"
        elif found.quantize != wanted.quantize:
            why = f"its log with quantize={found.quantize!r}, and not quantize={wanted.quantize!r}"
        else:
            return
        raise ArgumentError(
            f"{self.files} follows {why}; name another directory, or delete this one"
        )

    def _start_cold(self) -> None:
        if self.control.identity() is not None and (state := self.control.state()) is not None:
            self._check_identity()
            self.control.set_identity(self._identity)  # an older one may show a password
            try:
                self._restore(state)
                self.lock.heartbeat()  # the clock may have started again
                return
            except DamageError as error:
                logger.warning("%s; it is built again from the log", error)
        elif self.control.version:
            logger.warning("%s has lost its state; it is built again from the log", self.files)
        self.control.reset(self._identity)

    def _restore(self, state: SharedState) -> None:
        """Roll back to the journal's version, and verify all files. Raises DamageError."""
        generation = self.generations.get(state.generation)
        generation.read_program(state.commit.program)  # raises unless it is intact
        if state.commit.layout not in (None, generation.layout_checksum):
            raise self.files.damage_error("its layout fails its checksum")
        journal = Journal(generation)
        version, checksum, _ = journal.header()
        journaled = self.control.state_at(version)
        if version > self.control.version or journaled is None:
            raise self.files.damage_error("its journal is of another version than its control file")
        if journaled.generation != state.generation:
            raise self.files.damage_error("its journal is of another generation")
        self.control.set_turn(version, WritePhase.WRITING)
        journal.undo()
        if journal.checksum() != checksum:
            raise self.files.damage_error("its weights fail their checksum")
        self.control.reset_unchecked_words(goal=journaled.position.seq)
        self.control.set_turn(version, WritePhase.OPEN)
        self.control.update_health(error=None, message="")


def _boot_id() -> int:
    """Return the kernel's boot id, which is the same in all containers of a host."""
    return uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip()).int % 2**63


class _MappedGenerations:
    """The generations that this process has mapped, so that each is mapped only once."""

    def __init__(self, files: DirectoryFiles, control: ControlFile) -> None:
        self._files = files
        self._control = control
        self._mapped: weakref.WeakValueDictionary[int, Generation] = weakref.WeakValueDictionary()

    def add(self, generation: Generation) -> Generation:
        self._mapped[generation.number] = generation
        return generation

    def get(self, number: int) -> Generation:
        return self._mapped.get(number) or self.add(Generation(self._files, number))

    def undo_write(self) -> None:
        """Put back what an unfinished write has overwritten. If that fails, serve nothing."""
        state, version = self._control.state(), self._control.version
        if state is None:
            return
        try:
            journal = Journal(self.get(state.generation))
            if journal.header().version == version:  # an older journal is of a finished write
                journal.undo()
            logger.warning("%s: undid a write that was cut short", self._files)
        except DamageError as error:
            logger.error("%s; nothing is served until a sync has built it again", error)
            self._control.set_state_at(version + 1, None)
            self._control.set_turn(version + 1, WritePhase.WRITING)
