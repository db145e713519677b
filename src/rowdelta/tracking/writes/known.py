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

_T = TypeVar("_T")

# For ``KnownWrite.caller``.
_BACKWARD = inspect.getfile(torch.autograd.graph)
_LOAD = inspect.getfile(nn.Module)
_DDP = inspect.getfile(nn.parallel.DistributedDataParallel)


class TrackedWriter:
    """Implements ``marks.TableWriter`` for ``tables``, which has None for each skipped one."""

    def __init__(self, detector: WriteDetector, tables: Sequence[TrackedTable | None]) -> None:
        self._detector = detector
        self._by_index = {index: tracked for index, tracked in enumerate(tables) if tracked}
        self._tables = tuple(self._by_index.values())
        self.needs_earlier = any(tracked.mode.needs_earlier for tracked in self._tables)

    def save_earlier(self, ids_by_table: Iterable[tuple[int, np.ndarray]]) -> None:
        save_earlier_by_host_ids([(self._by_index[table], ids) for table, ids in ids_by_table])

    def run(self, mark: Callable[[], None], action: Callable[[], _T]) -> _T:
        versions = self._detector.versions_of_tables(self._tables)
        write = self._detector.begin(versions, mark, __file__)
        try:
            return action()
        finally:
            self._detector.end(write)

    def convert(self, action: Callable[[], _T]) -> _T:
        return self._detector.convert(self._tables, action)

    def begin_in_backward(self, mark: Callable[[], None]) -> Callable[[], None]:
        versions = self._detector.versions_of_tables(self._tables)
        write = self._detector.begin(versions, mark, _BACKWARD)
        return functools.partial(self._detector.end, write)

    def note_applied(self, table: int, ids: np.ndarray) -> None:
        if (tracked := self._by_index.get(table)) is not None:
            tracked.lock.run(tracked.deliver_applied, ids)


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
    writers = {}
    for path, collection in view.collections.items():
        for site in collection.sites:
            marks = scratch_child(site.module)
            if isinstance(marks, Marks) and (writer := marks.writer.value) is not None:
                for index, table in enumerate(marks.spec.tables):
                    writers[join(path, table.key)] = writer, index
    for fqn, ids in rows:
        if fqn in writers:
            writer, index = writers[fqn]
            writer.note_applied(index, ids)


def begin_broadcast(detector: WriteDetector, parameters: Sequence[Tensor]) -> Callable[[], None]:
    """Begin DistributedDataParallel's broadcast of ``parameters``, and return what ends it.

    The broadcast writes every row, but changes none on rank 0 or on ranks that were seeded alike.
    So only the rows that differ afterwards are marked.
    """
    versions = {
        version
        for neighbours in set(detector.versions_of_tensors(parameters))
        for version in neighbours
    }
    copies = {version: version.shard.weight().detach().clone() for version in versions}

    def mark() -> None:
        for version, before in copies.items():
            differs = (version.shard.weight().detach().to(before.device) != before).any(dim=1)
            version.tracked.mark(differs.nonzero().view(-1))

    return functools.partial(detector.end, detector.begin(versions, mark, _DDP))
