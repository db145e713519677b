"""Announces the writes that torch and TorchRec make to tables, other than an optimizer's."""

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
from rowdelta.tracking.pending.tracked_table import TrackedTable
from rowdelta.tracking.writes import changes
from rowdelta.tracking.writes.watch import Write, WriteWatch

_T = TypeVar("_T")

_BACKWARD = inspect.getfile(torch.autograd.graph)
_LOAD = inspect.getfile(nn.Module)


class TableWriter:
    """Lets a patched method announce its writes to some tables. It is a ``marks.Writer``."""

    def __init__(self, watch: WriteWatch, tables: Sequence[TrackedTable | None]) -> None:
        self._watch = watch
        self._by_index = tables  # None for one that is skipped
        self._tables = tuple(filter(None, tables))

    def run(self, mark: Callable[[], None], action: Callable[[], _T]) -> _T:
        return self._watch.run(self._tables, mark, action)

    def convert(self, action: Callable[[], _T]) -> _T:
        return self._watch.convert(self._tables, action)

    def note_applied(self, table: int, ids: np.ndarray) -> None:
        if (tracked := self._by_index[table]) is not None:
            tracked.lock.run(tracked.note_applied, ids)

    def begin_in_backward(self, mark: Callable[[], None]) -> Callable[[], None]:
        write = Write(self._watch.seals_around(self._tables), mark, _BACKWARD)
        self._watch.begin(write)
        return functools.partial(self._watch.end, write)


class LoadWatch:
    """Marks whole tables around the ``load_state_dict`` of the module that holds them.

    Args:
        tables: Each with its key in the module's state, or None if the module loads them as one.
    """

    def __init__(self, watch: WriteWatch, tables: list[tuple[str | None, TrackedTable]]) -> None:
        self._watch = watch
        self._tables = tables
        self._write: Write | None = None

    def before(
        self, module: nn.Module, state: Mapping[str, object], prefix: str, *_: object
    ) -> None:
        loading = [tracked for key, tracked in self._tables if key is None or prefix + key in state]

        def mark() -> None:
            for tracked in loading:
                tracked.changed(None)

        for tracked in loading:
            tracked.loads += 1
        changes.announce((tracked, None) for tracked in loading)
        mark()  # a load that fails halfway runs no post hook
        seals = self._watch.seals_around(tuple(tracked for _, tracked in self._tables))
        self._write = Write(seals, mark, _LOAD)
        self._watch.begin(self._write)

    def after(self, *_: object) -> None:
        if self._write is not None:
            self._watch.end(self._write)
            self._write = None


def note_applied(view: ModelView, rows: Iterable[tuple[str, np.ndarray]]) -> None:
    """Tell the model's tracker, if it has one, of the local rows that a replica has written.

    The tracker may know the tables under other names, so this goes by their marks.
    """
    places = {}
    for path, collection in view.collections.items():
        for site in collection.sites:
            marks = scratch_child(site.module)
            if isinstance(marks, Marks) and (writer := marks.writer.value) is not None:
                for index, table in enumerate(marks.spec.tables):
                    places[join(path, table.key)] = writer, index
    for fqn, ids in rows:
        if fqn in places:
            writer, index = places[fqn]
            writer.note_applied(index, ids)


def begin_broadcast(watch: WriteWatch, parameters: Sequence[Tensor]) -> Callable[[], None]:
    """Call before DistributedDataParallel overwrites ``parameters``, and the result afterwards.

    It writes every row, but on rank 0, and on ranks that were seeded alike, it changes none.
    """
    seals = {seal for neighbours in set(watch.seals_on(parameters)) for seal in neighbours}
    copies = {seal: seal.shard.weight().detach().clone() for seal in seals}

    def mark() -> None:
        for seal, before in copies.items():
            differs = (seal.shard.weight().detach().to(before.device) != before).any(dim=1)
            seal.tracked.changed(differs.nonzero().view(-1))

    write = Write(seals, mark, inspect.getfile(nn.parallel.DistributedDataParallel))
    watch.begin(write)
    return functools.partial(watch.end, write)
