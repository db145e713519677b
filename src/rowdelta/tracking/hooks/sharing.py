"""Tables in shared memory, which other processes train: Hogwild.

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
from rowdelta.tracking.pending.marks import Loan, Marks
from rowdelta.tracking.pending.modes import Mode
from rowdelta.tracking.pending.tracked_table import Region, TrackedTable
from rowdelta.tracking.writes import steps
from rowdelta.tracking.writes.excess import ExcessWatch
from rowdelta.tracking.writes.optimizers import OptimizerWatch
from rowdelta.tracking.writes.watch import WriteWatch


class Sharing:
    """Puts a tracker's marks into shared memory once their tables are there.

    Nothing announces ``weight.share_memory_()``, so it looks again before each fork. A model that
    is sent to a spawned process needs no such help: torch shares every tensor that it sends.
    """

    def __init__(
        self, sites: Sequence[MarkedSite], tables: Sequence[TrackedTable], lock: Mutex
    ) -> None:
        self._sites = sites
        self._tables = tables
        self._lock = lock
        for marked in sites:
            marked.marks.loan = _Lender(marked.site.module, marked.marks.loan.is_borrowed)
        self.follow_tables()
        _live.add(self)

    @property
    def is_borrower(self) -> bool:
        """Whether a tracker in another process reads some of the marks."""
        return any(marked.marks.loan.is_borrowed for marked in self._sites)

    def close(self) -> None:
        _live.discard(self)
        for marked in self._sites:
            if not marked.marks.loan.is_borrowed:
                marked.marks.loan = Loan()

    def follow_tables(self) -> None:
        for tracked in self._tables:
            if not any(_is_shared(shard.weight()) for shard in tracked.table.shards):
                continue
            buffers = [buffer for marks, _ in tracked.regions for buffer in marks.buffers()]
            if tracked.raw_ids is not None:
                buffers += tracked.raw_ids.buffers.buffers()
            for buffer in buffers:
                if not _is_shared(buffer):
                    self._lock.run(buffer.share_memory_)  # not under a drain's feet

    def borrow(self) -> None:
        """In a forked child, whose tracker is a copy of the parent's."""
        for marked in self._sites:
            if _is_shared(marked.marks.marks):
                marked.marks.loan.is_borrowed = True
        if self.is_borrower:
            for tracked in self._tables:
                tracked.pending.clear()  # nobody will read the earlier values that it would save


def _is_shared(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_shared()  # a CUDA tensor always says that it is


_live: weakref.WeakSet[Sharing] = weakref.WeakSet()


def _before_fork() -> None:
    for sharing in list(_live):
        sharing.follow_tables()


def _in_child() -> None:
    for sharing in list(_live):
        sharing.borrow()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)


class _Lender(Loan):
    """Arrives as a ``_Borrower`` when multiprocessing sends the model. Other copies drop it."""

    def __init__(self, module: nn.Module, is_borrowed: bool = False) -> None:
        self.module = module
        self.is_borrowed = is_borrowed


class _Borrower(_Lender):
    """Marks the rows that optimizers move in a spawned process, where the model has no tracker.

    It is made while its module is still being unpickled, so it waits for the first step. All that
    wait then share one watch, as each watch goes through all parameters at every step.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, is_borrowed=True)
        self.optimizers: OptimizerWatch | None = None  # keeps it alive
        _waiting.add(self)
        steps.watch(self)

    def before(self, optimizer: optim.Optimizer) -> None:
        if self in _waiting:
            _watch_for_all_that_wait().before(optimizer)

    def after(self, optimizer: optim.Optimizer) -> None:
        """Nothing is left to do: ``before`` has handed over."""


_waiting: weakref.WeakSet[_Borrower] = weakref.WeakSet()


def _watch_for_all_that_wait() -> OptimizerWatch:
    borrowers, tables = list(_waiting), []
    for borrower in borrowers:
        marks = scratch_child(borrower.module)
        if isinstance(marks, Marks) and marks.loan is borrower:
            tables += _tables_of(borrower.module, marks)
    modules = nn.ModuleList(borrower.module for borrower in borrowers)
    watch = OptimizerWatch(WriteWatch(tables, modules.parameters), ExcessWatch([]))
    for borrower in borrowers:
        borrower.optimizers = watch
        _waiting.discard(borrower)
        steps.unwatch(borrower)
    return watch


def _tables_of(module: nn.Module, marks: Marks) -> list[TrackedTable]:
    """With no consumers, they do nothing but set the marks."""
    view, lock = view_of(module), Mutex("the tracker's pending rows", TrackingError)
    tables = []
    for index, spec in enumerate(marks.spec.tables):
        if spec.tracked and spec.key in view.tables:
            tracked = TrackedTable(view.tables[spec.key], Mode.ID_ONLY, lock)
            tracked.regions.append(Region(marks, index))
            tables.append(tracked)
    return tables


def _send(lender: _Lender) -> tuple[type, tuple[nn.Module]]:
    return _Borrower, (lender.module,)


ForkingPickler.register(_Lender, _send)
ForkingPickler.register(_Borrower, _send)
