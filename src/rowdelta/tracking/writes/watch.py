"""Tells the writes whose rows are known from all others, which make a whole table pending.

A known write, such as an optimizer's step, is announced with ``begin`` and ``end``. Its seals are
checked before it and renewed after it, so a hidden write on either side of it is still found.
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
class Write:
    """A known write that is under way.

    Attributes:
        seals: Those that it may break.
        mark: Marks the rows that it writes. It may be called more than once.
        caller: The source file of a function that is on the stack for as long as it lasts.
    """

    seals: Collection[TableVersion]
    mark: Callable[[], None]
    caller: str
    thread: int = field(default_factory=threading.get_ident)

    def is_running_elsewhere(self) -> bool:
        """Whether another thread is at it. No code that asks runs inside a write of its own."""
        if self.thread == threading.get_ident():
            return False
        return any(code.co_filename == self.caller for code in _stack_of(self.thread))


def _stack_of(thread: int) -> list[CodeType]:
    """The functions that another thread is in, innermost first.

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


class WriteWatch:
    """The seals of a tracker's tables, and the known writes that are under way.

    Args:
        parameters: Lists those of the model.

    Attributes:
        replacements: Goes up whenever a table is found in another tensor or storage.
    """

    def __init__(self, tables: Iterable[TrackedTable], parameters: Parameters) -> None:
        self.replacements = 0
        self._refusal: str | None = None
        self._seals: dict[TrackedTable, list[TableVersion]] = {}
        for tracked in tables:
            shards = [s for s in tracked.table.shards if not isinstance(s, QuantizedShard)]
            self._seals[tracked] = [TableVersion(tracked, shard) for shard in shards]
        self._all = [seal for seals in self._seals.values() for seal in seals]
        self._index = VersionIndex(self._all, parameters)
        self._neighbours: dict[tuple[TrackedTable, ...], set[TableVersion]] = {}
        self._under_way: list[Write] = []
        # Not the tracker's lock, which would make each step wait for a read to copy its rows.
        self._lock = Mutex("the tracker's record of writes", TrackingError)

    def seals_on(self, tensors: Sequence[Tensor]) -> list[frozenset[TableVersion]]:
        """For each tensor, those that a write to it may break."""
        return self._lock.run(self._index.on, tensors)

    def seals_around(self, tables: tuple[TrackedTable, ...]) -> Collection[TableVersion]:
        """Those that a write to ``tables`` may break."""
        seals = self._neighbours.get(tables)
        if seals is None:
            own = [seal for tracked in tables for seal in self._seals[tracked]]
            seals = self._neighbours[tables] = self._lock.run(self._index.around, own)
        return seals

    def check(self) -> None:
        """Mark all that was written and is not yet marked."""
        self._lock.run(self._check_all)

    def begin(self, write: Write) -> None:
        self._lock.run(self._begin, write)

    def end(self, write: Write) -> None:
        write.mark()
        self._lock.run(self._end, write)

    def run(
        self, tables: tuple[TrackedTable, ...], mark: Callable[[], None], action: Callable[[], _T]
    ) -> _T:
        """Call ``action``, which writes to ``tables`` the rows that ``mark`` marks."""
        write = Write(self.seals_around(tables), mark, caller=__file__)
        self.begin(write)
        try:
            return action()
        finally:
            self.end(write)

    def convert(self, tables: tuple[TrackedTable, ...], action: Callable[[], _T]) -> _T:
        """Call ``action``, which may move or cast ``tables``."""
        seals = self.seals_around(tables)
        self._lock.run(self._check, seals)
        samples = {seal: seal.sample() for seal in seals}
        result = action()
        self._lock.run(self._carry_over, samples)
        return result

    def _check_all(self) -> None:
        self._check(self._all)
        if self._refusal is not None:
            raise TrackingError(self._refusal)
        for seal in self._all:
            if seal.dtype != seal.place.dtype:  # cast to a wider type, and not back
                seal.tracked.rewritten()
                seal.dtype = seal.place.dtype

    def _check(self, seals: Collection[TableVersion]) -> None:
        if self._under_way:
            self._give_up_abandoned()
            busy = {seal for write in self._under_way for seal in write.seals}
            seals = [seal for seal in seals if seal not in busy]
        for seal in seals:
            weight = seal.shard.weight()
            if not seal.place.holds(weight):
                self._follow(seal, weight)
            elif (version := torch_nn.version(weight)) != seal.version:
                if seal.version_tells:
                    seal.tracked.rewritten()
                seal.version = version

    def _follow(self, seal: TableVersion, weight: Tensor) -> None:
        if self._refusal is None:  # the next read raises it: a step or a load is not at fault
            self._refusal = fsdp.refusal_of(seal.tracked.table)
        self._note_replacement([seal])
        seal.tracked.rewritten()
        seal.renew(weight)

    def _carry_over(self, samples: dict[TableVersion, Tensor | None]) -> None:
        self._note_replacement(samples)
        for seal, sample in samples.items():
            seal.carry_over(sample)

    def _note_replacement(self, seals: Iterable[TableVersion]) -> None:
        for seal in seals:
            self._index.file(seal)
        self._neighbours = {}
        self.replacements += 1

    def _give_up_abandoned(self) -> None:
        """Their seals are not renewed: anything may have been written since the exception."""
        for write in list(self._under_way):
            if not write.is_running_elsewhere():
                write.mark()
                self._under_way.remove(write)

    def _begin(self, write: Write) -> None:
        self._check(write.seals)
        self._under_way.append(write)

    def _end(self, write: Write) -> None:
        if write in self._under_way:
            for seal in write.seals:
                seal.renew_version()
            self._under_way.remove(write)
