"""Tracks tables in shared memory that other processes train, as in Hogwild.

Their marks are shared as well, so a worker's rows reach the tracker of the process that started it.
In the worker those marks are *borrowed*: it sets them, and must never drain them.
"""

import os
import weakref
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler

from torch import Tensor, nn, optim

from rowdelta._utils.locks import Mutex
from rowdelta.errors import TrackingError
from rowdelta.model.storage.scratch import scratch_child
from rowdelta.model.walk import view_of
from rowdelta.tracking.hooks.attach import MarkedSite
from rowdelta.tracking.pending.marks import BorrowFlag, Marks
from rowdelta.tracking.pending.modes import Mode
from rowdelta.tracking.pending.tracked_table import MarksRegion, TrackedTable
from rowdelta.tracking.writes import optimizers
from rowdelta.tracking.writes.detector import WriteDetector
from rowdelta.tracking.writes.large_deltas import LargeDeltaWarner


class SharedMarks:
    """Puts a tracker's marks into shared memory once their tables are there.

    Nothing reports ``weight.share_memory_()``, so it looks again before each fork. A model that
    is sent to a spawned process needs no such help: torch shares every tensor that it sends.
    """

    def __init__(
        self, sites: Sequence[MarkedSite], tables: Sequence[TrackedTable], lock: Mutex
    ) -> None:
        self._sites = sites
        self._tables = tables
        self._lock = lock
        for marked in sites:
            marked.marks.loan = _SendableFlag(marked.site.module, marked.marks.loan.is_borrowed)
        self.share_marks()
        _live.add(self)

    @property
    def is_borrower(self) -> bool:
        """Whether a tracker in another process reads some of the marks."""
        return any(marked.marks.loan.is_borrowed for marked in self._sites)

    def close(self) -> None:
        _live.discard(self)
        for marked in self._sites:
            if not marked.marks.loan.is_borrowed:
                marked.marks.loan = BorrowFlag()

    def share_marks(self) -> None:
        for tracked in self._tables:
            if not any(_is_shared(shard.weight()) for shard in tracked.table.shards):
                continue
            buffers = [buffer for marks, _ in tracked.regions for buffer in marks.buffers()]
            if tracked.raw_ids is not None:
                buffers += tracked.raw_ids.buffers.buffers()
            for buffer in buffers:
                if not _is_shared(buffer):
                    self._lock.run(buffer.share_memory_)  # not while a drain reads it

    def borrow(self) -> None:
        """Flag the shared marks as borrowed, in a forked child with a copy of the tracker."""
        for marked in self._sites:
            if _is_shared(marked.marks.marks):
                marked.marks.loan.is_borrowed = True
        if self.is_borrower:
            for tracked in self._tables:
                tracked.pending.clear()  # nobody will read the earlier values that it would save


def _is_shared(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_shared()  # a CUDA tensor always says that it is


_live: weakref.WeakSet[SharedMarks] = weakref.WeakSet()


def _before_fork() -> None:
    for sharing in list(_live):
        sharing.share_marks()


def _in_child() -> None:
    for sharing in list(_live):
        sharing.borrow()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)


class _SendableFlag(BorrowFlag):
    """The flag of tracked marks. Sent by multiprocessing, it arrives as a ``_WorkerFlag``."""

    def __init__(self, module: nn.Module, is_borrowed: bool = False) -> None:
        self.module = module
        self.is_borrowed = is_borrowed


class _WorkerFlag(_SendableFlag):
    """The flag in a spawned process, which has no tracker. It marks the rows that steps move.

    It is made while its module is still being unpickled, so it waits for the first step. All that
    wait then share one ``OptimizerHooks``, since each goes through all parameters at every step.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, is_borrowed=True)
        self.optimizers: optimizers.OptimizerHooks | None = None  # keeps it alive
        _waiting.add(self)
        optimizers.watch(self)

    def before(self, optimizer: optim.Optimizer) -> None:
        if self in _waiting:
            _hook_all_waiting().before(optimizer)

    def after(self, optimizer: optim.Optimizer) -> None:
        """Do nothing: the hooks that ``before`` has made end the step."""


_waiting: weakref.WeakSet[_WorkerFlag] = weakref.WeakSet()


def _hook_all_waiting() -> optimizers.OptimizerHooks:
    flags, tables = list(_waiting), []
    for flag in flags:
        marks = scratch_child(flag.module)
        if isinstance(marks, Marks) and marks.loan is flag:
            tables += _tables_of(flag.module, marks)
    modules = nn.ModuleList(flag.module for flag in flags)
    hooks = optimizers.OptimizerHooks(
        WriteDetector(tables, modules.parameters), LargeDeltaWarner([])
    )
    for flag in flags:
        flag.optimizers = hooks
        _waiting.discard(flag)
        optimizers.unwatch(flag)
    return hooks


def _tables_of(module: nn.Module, marks: Marks) -> list[TrackedTable]:
    """Make tracked tables without consumers, which do nothing but set the marks."""
    view, lock = view_of(module), Mutex("the tracker's pending rows", TrackingError)
    tables = []
    for index, spec in enumerate(marks.spec.tables):
        if spec.tracked and spec.key in view.tables:
            tracked = TrackedTable(view.tables[spec.key], Mode.ID_ONLY, lock)
            tracked.regions.append(MarksRegion(marks, index))
            tables.append(tracked)
    return tables


def _send(flag: _SendableFlag) -> tuple[type, tuple[nn.Module]]:
    return _WorkerFlag, (flag.module,)


ForkingPickler.register(_SendableFlag, _send)
ForkingPickler.register(_WorkerFlag, _send)
