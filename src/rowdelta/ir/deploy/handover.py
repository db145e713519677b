"""Passes the weights and the tracking of a served program on to the one that replaces it."""

from collections.abc import Hashable
from typing import NoReturn

import numpy as np
import torch

from rowdelta._compat import torch_nn
from rowdelta.errors import RowDeltaError
from rowdelta.ir.aoti import constant_map
from rowdelta.ir.aoti.runner import CompiledRunner
from rowdelta.ir.deploy import placement
from rowdelta.ir.pt2 import layouts
from rowdelta.ir.runtime import unfilled
from rowdelta.ir.runtime.program import Program
from rowdelta.kernels import transfer
from rowdelta.model.view import ModelView
from rowdelta.model.walk import view_of
from rowdelta.specs import TableSpec, join
from rowdelta.tracking.consumer import Consumer, ReadTransaction
from rowdelta.tracking.tracker import Tracker


def copy_state(old: Program, new: Program) -> bool:
    """Fill ``new``, which has served nothing, if ``old`` has all of its state in the same form.

    Otherwise it changes nothing, and returns False. Requests may run on ``old`` meanwhile.
    """
    old_view, new_view = view_of(old), view_of(new)
    if unfilled.of(old) is not None or not _has_state_of(old_view, new_view):
        return False
    unfilled.allocate(new)
    sources = old.state_dict()
    targets = constant_map.named_tensors(new)
    devices = set()
    with torch.no_grad():
        for key in new.state_dict():
            target = targets[key]
            layouts.overwrite(target.data, sources[key])  # no tracker sees a write to data
            devices.add(target.device)
    transfer.wait_for(devices)
    unfilled.mark_filled(new)
    if new_view.schema.id_maps:  # rows that gain an owner become pending
        for name in new.tracker.consumers:
            new.tracker.clear(name)
    return True


def _has_state_of(old: ModelView, new: ModelView) -> bool:
    for fqn, table in new.tables.items():
        if fqn not in old.tables or _storage(old.tables[fqn].spec) != _storage(table.spec):
            return False
    sources = old.root.state_dict()
    for key, tensor in new.root.state_dict().items():
        source = sources.get(key)
        if source is None or (source.shape, source.dtype) != (tensor.shape, tensor.dtype):
            return False
    return True


def _storage(spec: TableSpec) -> Hashable:
    """Two buffers of quantized rows may have one size, and yet hold them in different ways."""
    return spec.rows, spec.dim, spec.dtype, spec.packed, spec.id_map


def hand_over_tracking(old: Program, new: Program) -> None:
    """Make all that ``old`` has recorded pending in ``new``, for the tables that both have.

    Call it once, when no request runs on ``old`` any more. Requests may run on ``new``, and do
    not wait for it. ``old`` loses nothing.
    """
    ours, theirs = new.tracker, old.tracker
    witness = next(iter(_consumers(ours).values()), None)
    for name in theirs.consumers:
        if name not in ours.consumers:
            ours.add_consumer(name)
            if witness is not None:  # the newcomer has missed the first requests to ``new``
                _add_unread(witness, _consumers(ours)[name])
    for name, consumer in _consumers(theirs).items():
        _add_unread(consumer, _consumers(ours)[name])
    _continue_counts(old, new)
    ours.steps += theirs.steps


def release(old: Program) -> None:
    """Free the memory of a program that ``Builder`` made, once no request runs on it.

    It refuses requests from then on, and its tracker is detached. Otherwise the two, which refer to
    each other, would keep the tables until a full garbage collection, which is rare.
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
    """``source`` keeps what it has yet to read."""
    claim = ReadTransaction(source, peek=True, for_delta=False)
    source.lock.run(claim.take_ids)
    traffic = {fqn: inbox.traffic for fqn, inbox in source.inboxes.items()}

    def add() -> None:
        for fqn in claim.ids.keys() & target.pending.keys():
            ids = claim.ids[fqn]
            target.pending[fqn].rows.add(ids[ids < target.tables[fqn].table.local_rows])
        for fqn in traffic.keys() & target.inboxes.keys():
            if source.tables[fqn].table.local_rows <= target.tables[fqn].table.local_rows:
                inbox = target.inboxes[fqn]
                inbox.traffic = traffic[fqn].followed_by(inbox.traffic)

    target.lock.run(add)


def _continue_counts(old: Program, new: Program) -> None:
    """Requests are adding to the counters, so the old counts go into what is taken off them."""
    stats = old.tracker.feature_stats()
    view = view_of(new)
    for path, marks in placement.marks_by_path(view).items():
        counts = np.zeros(marks.counts.shape, np.int64)
        for row, source in enumerate(marks.inputs):
            fqn = join(path, view.collections[path].spec.tables[source.table].key)
            counts[row] = stats.get(fqn, {}).get(source.feature, 0)
        at_reset = 0 if marks.counts_at_reset is None else marks.counts_at_reset
        marks.counts_at_reset = at_reset - counts
