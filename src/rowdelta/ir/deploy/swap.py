"""Passes the weights and the tracking of a served program on to the one that replaces it."""

from collections.abc import Hashable
from typing import NoReturn

import numpy as np
import torch

from rowdelta._compat import torch_nn
from rowdelta.errors import RowDeltaError
from rowdelta.ir.aoti import constant_map, layouts
from rowdelta.ir.aoti.runner import CompiledRunner
from rowdelta.ir.deploy import external_memory
from rowdelta.ir.runtime import unfilled
from rowdelta.ir.runtime.program import Program
from rowdelta.kernels import transfer
from rowdelta.model.view import ModelView
from rowdelta.model.walk import view_of
from rowdelta.specs import TableSpec, join
from rowdelta.tracking.consumer import Consumer, ReadTransaction
from rowdelta.tracking.tracker import Tracker


def copy_state(old: Program, new: Program) -> bool:
    """Copy the weights of ``old``, which may be serving, into ``new``, which has served nothing.

    Returns:
        False, with nothing changed, unless ``old`` has all the state of ``new`` in the same form.
    """
    old_view, new_view = view_of(old), view_of(new)
    if unfilled.of(old) is not None or not _has_state_of(old_view, new_view):
        return False
    unfilled.allocate(new)
    sources = old.state_dict()
    targets = constant_map.named_tensors(new)
    keys = new.state_dict().keys()

    @torch.no_grad()
    def copy() -> None:
        for key in keys:
            layouts.overwrite(targets[key].data, sources[key])  # no tracker sees a write to .data

    transfer.on_upload_streams({targets[key].device for key in keys}, copy)
    unfilled.mark_filled(new)
    if new_view.schema.id_maps:  # rows that gain an owner become pending
        for name in new.tracker.consumers:
            new.tracker.clear(name)
    return True


def _has_state_of(old: ModelView, new: ModelView) -> bool:
    for fqn, table in new.tables.items():
        if fqn not in old.tables or _row_format(old.tables[fqn].spec) != _row_format(table.spec):
            return False
    sources = old.root.state_dict()
    for key, tensor in new.root.state_dict().items():
        source = sources.get(key)
        if source is None or (source.shape, source.dtype) != (tensor.shape, tensor.dtype):
            return False
    return True


def _row_format(spec: TableSpec) -> Hashable:
    """Return how a table stores its rows. Quantized buffers of one size may differ in that."""
    return spec.rows, spec.dim, spec.dtype, spec.packed, spec.id_map


def transfer_tracking(old: Program, new: Program) -> None:
    """Make all that ``old`` has recorded pending in ``new``, for the tables that both have.

    Call this once, when no request runs on ``old`` any more. Requests may run on ``new`` meanwhile,
    and do not wait. The tracker of ``old`` loses nothing.
    """
    new_tracker, old_tracker = new.tracker, old.tracker
    existing = next(iter(_consumers(new_tracker).values()), None)
    for name in old_tracker.consumers:
        if name not in new_tracker.consumers:
            new_tracker.add_consumer(name)
            if existing is not None:  # the added consumer missed the first requests to ``new``
                _add_unread(existing, _consumers(new_tracker)[name])
    for name, consumer in _consumers(old_tracker).items():
        _add_unread(consumer, _consumers(new_tracker)[name])
    _continue_counts(old, new)
    new_tracker.steps += old_tracker.steps


def release(old: Program) -> None:
    """Free the memory of a program that a replica built, once no request runs on it.

    The program refuses requests from then on, and its tracker is detached. The two refer to each
    other, and would otherwise keep the tables until a full garbage collection, which is rare.
    """
    old.tracker.detach()
    runner = old._runner  # noqa: SLF001
    vars(old).update(_runner=_Released())
    if isinstance(runner, CompiledRunner):
        runner.release()
    for module in old.modules():  # whoever still uses one of the tensors keeps it alive
        torch_nn.parameters(module).clear()
        torch_nn.buffers(module).clear()


class _Released:
    """The runner of a program that has given up its memory."""

    def __getattr__(self, name: str) -> NoReturn:
        raise RowDeltaError("this program has been replaced by a newer one; call the Replica")


def _consumers(tracker: Tracker) -> dict[str, Consumer]:
    return dict(tracker._consumers)  # noqa: SLF001


def _add_unread(source: Consumer, target: Consumer) -> None:
    """Add the unread rows and traffic of ``source`` to ``target``, without consuming them."""
    read = ReadTransaction(source, peek=True, for_delta=False)
    source.lock.run(read.take_ids)
    events = {fqn: pending_raw.events for fqn, pending_raw in source.pending_raw_ids.items()}

    def add() -> None:
        for fqn in read.ids.keys() & target.pending.keys():
            ids = read.ids[fqn]
            target.pending[fqn].rows.add(ids[ids < target.tables[fqn].table.local_rows])
        for fqn in events.keys() & target.pending_raw_ids.keys():
            if source.tables[fqn].table.local_rows <= target.tables[fqn].table.local_rows:
                pending_raw = target.pending_raw_ids[fqn]
                pending_raw.events = events[fqn].followed_by(pending_raw.events)

    target.lock.run(add)


def _continue_counts(old: Program, new: Program) -> None:
    """Carry the counts over by lowering the baseline, since requests are writing the counters."""
    stats = old.tracker.feature_stats()
    view = view_of(new)
    for path, marks in external_memory.marks_by_path(view).items():
        counts = np.zeros(marks.counts.shape, np.int64)
        for row, source in enumerate(marks.inputs):
            fqn = join(path, view.collections[path].spec.tables[source.table].key)
            counts[row] = stats.get(fqn, {}).get(source.feature, 0)
        at_reset = 0 if marks.counts_at_reset is None else marks.counts_at_reset
        marks.counts_at_reset = at_reset - counts
