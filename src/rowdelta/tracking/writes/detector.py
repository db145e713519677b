"""Tells known writes, whose rows are marked, from all others, which make a whole table pending.

A known write, such as an optimizer step, runs between ``begin`` and ``end``. The table versions are
checked before it and renewed after it, so an unknown write on either side of it is still found.
If an exception keeps ``end`` from being called, the next read marks the rows instead.
"""

import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import TypeVar

from torch import Tensor

from rowdelta._compat import torch_nn
from rowdelta._utils.locks import Mutex
from rowdelta.errors import TrackingError
from rowdelta.model.storage.tables import QuantizedShard
from rowdelta.tracking.pending.tracked_table import TrackedTable
from rowdelta.tracking.writes import fsdp
from rowdelta.tracking.writes.versions import Parameters, TableVersion, VersionIndex

_T = TypeVar("_T")

_CAN_YIELD = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(eq=False)
class KnownWrite:
    """A write whose rows are known, while it is under way.

    Attributes:
        versions: The table versions that it may change.
        mark: Marks the rows that it writes. It may be called more than once.
        caller: The source file of a function that is on the stack for as long as it lasts.
    """

    versions: Collection[TableVersion]
    mark: Callable[[], None]
    caller: str
    thread: int = field(default_factory=threading.get_ident)

    def is_running_elsewhere(self) -> bool:
        """Tell whether another thread is making it. The caller is never inside a write itself."""
        if self.thread == threading.get_ident():
            return False
        return any(code.co_filename == self.caller for code in _stack_of(self.thread))


def _stack_of(thread: int) -> list[CodeType]:
    """List the functions that another thread is in, innermost first.

    The thread runs on while its stack is read, and a generator forgets its caller when it yields.
    A stack that ends in one was cut short, and is read again.
    """
    while True:
        top = sys._current_frames().get(thread)  # noqa: SLF001
        if top is None:
            return []
        stack = [frame.f_code for frame, _ in traceback.walk_stack(top)]
        if not stack[-1].co_flags & _CAN_YIELD:
            return stack


class WriteDetector:
    """Holds the versions of a tracker's tables, and the known writes that are under way.

    Attributes:
        replacements: Goes up whenever a table is found in another tensor or storage.
    """

    def __init__(self, tables: Iterable[TrackedTable], parameters: Parameters) -> None:
        self.replacements = 0
        self._refusal: str | None = None
        self._versions: dict[TrackedTable, list[TableVersion]] = {}
        for tracked in tables:
            shards = [s for s in tracked.table.shards if not isinstance(s, QuantizedShard)]
            self._versions[tracked] = [TableVersion(tracked, shard) for shard in shards]
        self._all = [version for versions in self._versions.values() for version in versions]
        self._index = VersionIndex(self._all, parameters)
        self._neighbours: dict[tuple[TrackedTable, ...], set[TableVersion]] = {}
        self._under_way: list[KnownWrite] = []
        # Not the tracker's lock, which would make each step wait for a read to copy its rows.
        self._lock = Mutex("the tracker's record of writes", TrackingError)

    def versions_of_tensors(self, tensors: Sequence[Tensor]) -> list[frozenset[TableVersion]]:
        """Return, for each tensor, the versions that a write to it may change."""
        return self._lock.run(self._index.of_tensors, tensors)

    def versions_of_tables(self, tables: tuple[TrackedTable, ...]) -> Collection[TableVersion]:
        """Return the versions that a write to ``tables`` may change."""
        versions = self._neighbours.get(tables)
        if versions is None:
            own = [version for tracked in tables for version in self._versions[tracked]]
            versions = self._neighbours[tables] = self._lock.run(self._index.with_neighbours, own)
        return versions

    def check(self) -> None:
        """Mark the tables that unknown writes have changed, and the rows of abandoned writes."""
        self._lock.run(self._check_all)

    def begin(
        self, versions: Collection[TableVersion], mark: Callable[[], None], caller: str
    ) -> KnownWrite:
        write = KnownWrite(versions, mark, caller)
        self._lock.run(self._begin, write)
        return write

    def end(self, write: KnownWrite) -> None:
        write.mark()
        self._lock.run(self._end, write)

    def convert(self, tables: tuple[TrackedTable, ...], action: Callable[[], _T]) -> _T:
        """Call ``action``, which may move or cast ``tables``."""
        versions = self.versions_of_tables(tables)
        self._lock.run(self._check, versions)
        samples = {version: version.sample() for version in versions}
        result = action()
        self._lock.run(self._carry_over, samples)
        return result

    def _check_all(self) -> None:
        self._check(self._all)
        if self._refusal is not None:
            raise TrackingError(self._refusal)
        for version in self._all:
            if version.dtype != version.identity.dtype:  # cast to a wider type, and not back
                version.tracked.mark_rewritten()
                version.dtype = version.identity.dtype

    def _check(self, versions: Collection[TableVersion]) -> None:
        if self._under_way:
            self._finish_abandoned()
            busy = {version for write in self._under_way for version in write.versions}
            versions = [version for version in versions if version not in busy]
        for version in versions:
            weight = version.shard.weight()
            if not version.identity.matches(weight):
                self._follow_replacement(version, weight)
            elif (counter := torch_nn.version(weight)) != version.counter:
                if version.counter_shows_writes:
                    version.tracked.mark_rewritten()
                version.counter = counter

    def _follow_replacement(self, version: TableVersion, weight: Tensor) -> None:
        if self._refusal is None:  # the next read raises it: a step or a load is not at fault
            self._refusal = fsdp.refusal_of(version.tracked.table)
        self._note_replacement([version])
        version.tracked.mark_rewritten()
        version.renew(weight)

    def _carry_over(self, samples: dict[TableVersion, Tensor | None]) -> None:
        self._note_replacement(samples)
        for version, sample in samples.items():
            version.carry_over(sample)

    def _note_replacement(self, versions: Iterable[TableVersion]) -> None:
        for version in versions:
            self._index.regroup(version)
        self._neighbours = {}
        self.replacements += 1

    def _finish_abandoned(self) -> None:
        """Mark the rows of writes that an exception has ended.

        Their versions are not renewed, since anything may have been written after the exception.
        """
        for write in list(self._under_way):
            if not write.is_running_elsewhere():
                write.mark()
                self._under_way.remove(write)

    def _begin(self, write: KnownWrite) -> None:
        self._check(write.versions)
        self._under_way.append(write)

    def _end(self, write: KnownWrite) -> None:
        if write in self._under_way:
            for version in write.versions:
                version.renew_counter()
            self._under_way.remove(write)
