"""The known writes other than optimizer steps: patched methods, loads, replicas and DDP."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rowdelta.model.storage.scratch import scratch_child
from rowdelta.model.view import ModelView
from rowdelta.specs import join
from rowdelta.tracking.pending.marks import Marks
from rowdelta.tracking.pending.tracked_table import (
    TrackedTable,
    save_earlier,
    save_earlier_by_host_ids,
)
from rowdelta.tracking.writes.detector import KnownWrite, WriteDetector
from rowdelta.tracking.writes.gradients import LookupGradients

_T = TypeVar("_T")

# The source file that is on the stack during each kind of write, for ``KnownWrite.caller``.
_BACKWARD = inspect.getfile(torch.autograd.graph)
_LOAD = inspect.getfile(nn.Module)
_DDP = inspect.getfile(nn.parallel.DistributedDataParallel)


class TableWriter:
    """Lets patched methods tell the tracker of their writes to the tables of one module.

    An argument ``mark`` is a function that marks the rows that are written.

    Args:
        tables: In the order of the module's spec, with None for each skipped table.
    """

    def __init__(self, detector: WriteDetector, tables: Sequence[TrackedTable | None]) -> None:
        self._detector = detector
        self.by_index = {index: tracked for index, tracked in enumerate(tables) if tracked}
        self._tables = tuple(self.by_index.values())
        self.needs_earlier = any(tracked.mode.needs_earlier for tracked in self._tables)
        self.gradients = LookupGradients(tracked.table for tracked in self._tables)

    def save_earlier(self, ids_by_index: Iterable[tuple[int, np.ndarray]]) -> None:
        """Save the rows that are about to be written. Ids are local and in range."""
        save_earlier_by_host_ids([(self.by_index[index], ids) for index, ids in ids_by_index])

    def run(self, mark: Callable[[], None], action: Callable[[], _T]) -> _T:
        """Call ``action``, which makes the write."""
        versions = self._detector.versions_of_tables(self._tables)
        write = self._detector.begin(versions, mark, __file__)
        try:
            return action()
        finally:
            self._detector.end(write)

    def convert(self, action: Callable[[], _T]) -> _T:
        """Call ``action``, which may move or cast the tables."""
        return self._detector.convert(self._tables, action)

    def begin_in_backward(self, mark: Callable[[], None]) -> Callable[[], None]:
        """Begin a write that a backward pass makes, and return the function that ends it."""
        versions = self._detector.versions_of_tables(self._tables)
        write = self._detector.begin(versions, mark, _BACKWARD)
        return functools.partial(self._detector.end, write)


class LoadHooks:
    """Marks whole tables around the ``load_state_dict`` of the module that holds them.

    Args:
        tables: Each with its key in the module's state, or None if the module loads them as one.
    """

    def __init__(
        self, detector: WriteDetector, tables: list[tuple[str | None, TrackedTable]]
    ) -> None:
        self._detector = detector
        self._tables = tables
        self._write: KnownWrite | None = None

    def before(
        self, module: nn.Module, state: Mapping[str, object], prefix: str, *_: object
    ) -> None:
        loading = [tracked for key, tracked in self._tables if key is None or prefix + key in state]

        def mark() -> None:
            for tracked in loading:
                tracked.mark(None)

        for tracked in loading:
            tracked.loads += 1
        save_earlier((tracked, None) for tracked in loading)
        mark()  # a load that fails halfway runs no post hook
        versions = self._detector.versions_of_tables(tuple(tracked for _, tracked in self._tables))
        self._write = self._detector.begin(versions, mark, _LOAD)

    def after(self, *_: object) -> None:
        if self._write is not None:
            self._detector.end(self._write)
            self._write = None


def note_applied(view: ModelView, rows: Iterable[tuple[str, np.ndarray]]) -> None:
    """Tell the model's tracker, if it has one, of the local rows that a replica has written.

    The tracker may know the tables under other names, so this goes by their marks.
    """
    tables: dict[str, TrackedTable] = {}
    for path, collection in view.collections.items():
        for site in collection.sites:
            marks = scratch_child(site.module)
            if isinstance(marks, Marks) and marks.writer.value is not None:
                for index, tracked in marks.writer.value.by_index.items():
                    tables[join(path, marks.spec.tables[index].key)] = tracked
    for fqn, ids in rows:
        if fqn in tables:
            tables[fqn].lock.run(tables[fqn].deliver_applied, ids)


def begin_broadcast(detector: WriteDetector, parameters: Sequence[Tensor]) -> Callable[[], None]:
    """Begin DistributedDataParallel's broadcast of ``parameters``, and return what ends it.

    The broadcast writes every row, but changes none on rank 0 or on ranks that were seeded alike.
    So only the rows that differ afterwards are marked.
    """
    by_storage = set(detector.versions_of_tensors(parameters))
    versions = {version for neighbours in by_storage for version in neighbours}
    copies = {version: version.shard.weight().detach().clone() for version in versions}

    def mark() -> None:
        for version, before in copies.items():
            differs = (version.shard.weight().detach().to(before.device) != before).any(dim=1)
            version.tracked.mark(differs.nonzero().view(-1))

    return functools.partial(detector.end, detector.begin(versions, mark, _DDP))
