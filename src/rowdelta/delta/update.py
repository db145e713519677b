"""Writes rows and dense state into a model, in two phases so that requests wait only briefly."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rowdelta._compat import torch_nn
from rowdelta._utils.casts import checked_cast
from rowdelta.delta.fetch import DEVICE_BATCH_BYTES, batch_bytes
from rowdelta.errors import DeltaError
from rowdelta.kernels import transfer
from rowdelta.kernels.addresses import require_memory
from rowdelta.model.storage import access, id_maps, packing
from rowdelta.model.storage.access import ShardRows
from rowdelta.model.storage.id_maps import IdMap, RawIdAssignment, WriteRegion
from rowdelta.model.view import ModelView
from rowdelta.tracking.writes import known
from rowdelta.types import TableRows

# Yields (fqn, rows) with ids on the host. Each call starts over, and yields the same chunks.
Chunks = Callable[[], Iterable[tuple[str, TableRows]]]


class _RawIds(NamedTuple):
    """The new raw ids of some local rows of an id map."""

    id_map: IdMap
    rows: Tensor
    raw_ids: Tensor


@dataclass
class _Batch:
    """Chunks that are moved together, with one copy to each device."""

    rows: list[ShardRows] = field(default_factory=list)
    raw_ids: list[_RawIds] = field(default_factory=list)
    dense: dict[str, Tensor] = field(default_factory=dict)
    local_ids: list[tuple[str, np.ndarray]] = field(default_factory=list)  # they stay on the host
    may_overflow: bool = False
    num_chunks: int = 0
    is_full: bool = False  # it reached its size limit, so more chunks may follow


class Update:
    """A prepared write of data that has been checked against ``view``.

    Making one changes nothing in the model, so requests may run meanwhile. It casts or quantizes
    the first batch of rows, which for most deltas is all of them, and moves it to the devices with
    the dense state, on streams that requests do not use. ``write`` needs the model to itself, and
    handles further batches one by one.

    The new entries of MCH maps are prepared too, from the present ones. So write an update, or
    drop it, before making the next one for the same model.

    Raises:
        DeltaError: A value does not fit the dtype that the model holds it in.
    """

    def __init__(
        self,
        view: ModelView,
        chunks: Chunks,
        dense: Mapping[str, Tensor],
        extra_state: Mapping[str, Any] | None = None,
    ) -> None:
        self.view = view
        self._extra_state = extra_state or {}
        self._chunks = chunks
        _check_writable(view)
        self._devices = _devices_of(view)
        transfer.on_upload_streams(self._devices, lambda: self._prepare(dense))

    def _prepare(self, dense: Mapping[str, Tensor]) -> None:
        view, chunks = self.view, self._chunks
        unread = iter(chunks())
        self._first = self._next_batch(unread, DEVICE_BATCH_BYTES)
        self._unread: Iterator[tuple[str, TableRows]] | None = unread  # until a write takes it
        self._check_later_batches()
        _check_dense_fits(view, dense)
        self._first.dense.update(dense)
        has_mch = any(isinstance(t.id_map, id_maps.SortedIdMap) for t in view.tables.values())
        self._has_all_raw_ids = self._first.is_full and has_mch
        if self._has_all_raw_ids:  # read the chunks twice, so as not to sort while requests wait
            self._first.raw_ids = _raw_ids_in(view, chunks())
        self._move_to_devices(self._first)
        self._assignments = _prepare_id_maps(self._first.raw_ids)
        self._first.raw_ids = []

    def write(self, notify_tracker: bool = False) -> None:
        """Write everything into the model. It is safe to repeat after an exception.

        It syncs before and after, since requests may queue work on any stream.

        Args:
            notify_tracker: If the model is tracked, have its own next deltas include these rows.
        """
        transfer.wait_for(self._devices)
        self._write(notify_tracker)
        transfer.wait_for(self._devices)

    def write_unserved(self) -> None:
        """Write into a model that runs no requests, and so wait for none on its devices."""
        transfer.on_upload_streams(self._devices, lambda: self._write(notify_tracker=False))

    def write_regions(self) -> Iterator[WriteRegion]:
        """Yield all memory that ``write`` changes in a CPU program. It reads the chunks again."""
        for fqn, rows in self._chunks():
            table = self.view.tables[fqn]
            for shard in table.shards:
                yield shard.write_region(rows.ids)
            if isinstance(table.id_map, id_maps.HashedIdMap) and rows.raw_ids is not None:
                yield from table.id_map.prepare(rows.ids, rows.raw_ids).write_regions
        for assignment in self._assignments:  # these cover every entry that moves in an MCH map
            yield from assignment.write_regions
        for name in self._first.dense:
            yield WriteRegion(self.view.dense[name]())
        for name, getter in self.view.dense_copies:
            if name in self._first.dense:
                yield WriteRegion(getter())

    @torch.inference_mode()  # also admits tensors that were made in inference mode
    def _write(self, notify_tracker: bool) -> None:
        self.view.flush_caches()
        for assignment in self._assignments:
            assignment.write()
        for batch in self._batches():
            access.write(batch.rows)
            for assignment in _prepare_id_maps(batch.raw_ids):
                assignment.write()
            if notify_tracker:
                known.note_applied(self.view, batch.local_ids)
        self._write_dense(self._first.dense)
        for path in self._extra_state.keys() & self.view.extra_state.keys():
            self.view.extra_state[path].set_extra_state(copy.deepcopy(self._extra_state[path]))
        self.view.drop_caches()

    def _write_dense(self, dense: Mapping[str, Tensor]) -> None:
        targets, sources = [], []
        for name, values in dense.items():
            target = self.view.dense[name]().data  # it may be tied to a table: see Shard.writable
            for dim, stride in enumerate(target.stride()):
                is_expanded = stride == 0 and target.shape[dim] > 1
                if is_expanded:  # its entries share memory, and torch refuses to write to them all
                    target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
            targets.append(target)
            sources.append(values)
        torch_nn.copy_all(targets, sources)
        for name, getter in self.view.dense_copies:
            if name in dense:
                getter().data.copy_(dense[name])

    def _check_later_batches(self) -> None:
        """Encode the later chunks as a trial: an overflow in ``write`` would tear the model."""
        is_narrow = any(table.may_overflow(torch.float32) for table in self.view.tables.values())
        if self._first.is_full and (is_narrow or self._first.may_overflow):
            for fqn, rows in itertools.islice(self._chunks(), self._first.num_chunks, None):
                table = self.view.tables[fqn]
                access.encode(table, table.localize(rows))

    def _batches(self) -> Iterator[_Batch]:
        batch = self._first
        yield batch
        if not batch.is_full:
            return
        rest, self._unread = self._unread, None
        if rest is None:  # this is a second attempt
            rest = itertools.islice(self._chunks(), batch.num_chunks, None)
        limit = max(map(batch_bytes, self.view.tables.values()))
        while batch.is_full:
            batch = self._next_batch(rest, limit)
            if self._has_all_raw_ids:
                batch.raw_ids = []
            self._move_to_devices(batch)
            yield batch

    def _next_batch(self, chunks: Iterator[tuple[str, TableRows]], limit: int) -> _Batch:
        batch, nbytes = _Batch(), 0
        for fqn, rows in chunks:
            batch.num_chunks += 1
            table = self.view.tables[fqn]
            rows = table.localize(rows)
            if not len(rows.ids):
                continue
            batch.rows += access.encode(table, rows)
            batch.local_ids.append((fqn, rows.ids.numpy()))
            batch.may_overflow |= table.may_overflow(rows.values.dtype)
            if table.id_map is not None and rows.raw_ids is not None:
                batch.raw_ids.append(_RawIds(table.id_map, rows.ids, rows.raw_ids))
            nbytes += rows.nbytes
            if nbytes >= limit:
                batch.is_full = True
                break
        return batch

    def _move_to_devices(self, batch: _Batch) -> None:
        """Replace each tensor of the batch with one on the device that it is written to."""
        moves: list[tuple[Tensor, torch.device]] = []
        for shard, ids, values in batch.rows:
            device = shard.device
            moves += [(ids, device), (values, device)]
        for id_map, rows, raw_ids in batch.raw_ids:
            moves += [(rows, id_map.device), (raw_ids, id_map.device)]
        moves += [(values, self.view.dense[name]().device) for name, values in batch.dense.items()]
        sent = iter(transfer.to_devices([t for t, _ in moves], [device for _, device in moves]))
        batch.rows = [ShardRows(part.shard, next(sent), next(sent)) for part in batch.rows]
        batch.raw_ids = [_RawIds(part.id_map, next(sent), next(sent)) for part in batch.raw_ids]
        batch.dense = {name: next(sent) for name in batch.dense}


class BulkLoad:
    """Loads file after file into a model that nobody uses until ``finish``.

    Raw ids are held back until then, since each change to an MCH map takes a pass over all of it.
    """

    def __init__(self, view: ModelView) -> None:
        self._view = view
        self._raw_ids: list[_RawIds] = []

    def add(self, tables: Mapping[str, TableRows], dense: Mapping[str, Tensor]) -> None:
        self._raw_ids += _raw_ids_in(self._view, tables.items())
        without_raw_ids = {fqn: replace(rows, raw_ids=None) for fqn, rows in tables.items()}
        Update(self._view, without_raw_ids.items, dense).write_unserved()

    def finish(self) -> None:
        devices = {part.id_map.device for part in self._raw_ids}
        transfer.on_upload_streams(devices, self._write_id_maps)

    @torch.inference_mode()
    def _write_id_maps(self) -> None:
        sent = [
            _RawIds(id_map, rows.to(id_map.device), raw_ids.to(id_map.device))
            for id_map, rows, raw_ids in self._raw_ids
        ]
        for assignment in _prepare_id_maps(sent):
            assignment.write()


def _raw_ids_in(view: ModelView, chunks: Iterable[tuple[str, TableRows]]) -> list[_RawIds]:
    changes = []
    for fqn, chunk in chunks:
        table = view.tables[fqn]
        if table.id_map is None or chunk.raw_ids is None:
            continue
        rows = table.localize(replace(chunk, values=chunk.values[:, :0]))
        assert rows.raw_ids is not None
        if len(rows.ids):  # copies, or they would keep the memory of the whole chunk
            changes.append(_RawIds(table.id_map, rows.ids.clone(), rows.raw_ids.clone()))
    return changes


def _prepare_id_maps(changes: Iterable[_RawIds]) -> list[RawIdAssignment]:
    """Prepare one assignment for each id map, even if several tables share the map."""
    by_module: dict[nn.Module, list[_RawIds]] = {}
    for part in changes:
        by_module.setdefault(part.id_map.module, []).append(part)
    assignments = []
    for parts in by_module.values():
        rows = torch.cat([part.rows for part in parts])
        raw_ids = torch.cat([part.raw_ids for part in parts])
        assignments.append(parts[0].id_map.prepare(rows, raw_ids))
    return assignments


def _check_writable(view: ModelView) -> None:
    for fqn, table in view.tables.items():
        if table.is_quantized and not packing.can_pack(table.spec.dtype):
            raise DeltaError(f"table {fqn!r} is {table.spec.dtype}, which rows cannot be cast to")


def _check_dense_fits(view: ModelView, dense: Mapping[str, Tensor]) -> None:
    for name, values in dense.items():
        target, what = view.dense[name](), f"tensor {name!r}"
        require_memory(target, what)
        checked_cast(values, target.dtype, what)


def _devices_of(view: ModelView) -> set[torch.device]:
    devices = {shard.device for table in view.tables.values() for shard in table.shards}
    return devices | {getter().device for _, getter in (*view.dense.items(), *view.dense_copies)}
