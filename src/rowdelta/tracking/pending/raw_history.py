"""The raw ids and evictions of one managed-collision table, for each consumer."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowdelta._utils.locks import complete
from rowdelta.kernels import nonzero, transfer
from rowdelta.kernels.sorted_pairs import Pairs
from rowdelta.kernels.transfer import Task
from rowdelta.model.storage.id_maps import IdMap
from rowdelta.ops import raw_ids
from rowdelta.tracking.pending.marks import RawIdPairs
from rowdelta.tracking.pending.pair_runs import PairRuns
from rowdelta.types import Evictions, RawIds

_MAX_CHUNKS = 256
_NO_RUNS = PairRuns()


@dataclass(frozen=True, eq=False)
class Traffic:
    """Unread (raw id, row) pairs. It never changes, so no exception leaves one half updated.

    It holds the first ``capacity`` lookups and as many evictions, and counts the rest as dropped.
    """

    capacity: int
    seen: PairRuns = _NO_RUNS
    evictions: PairRuns = _NO_RUNS
    dropped: int = 0

    @property
    def nbytes(self) -> int:
        return self.seen.nbytes + self.evictions.nbytes

    def with_lookups(self, pairs: Pairs, dropped: int) -> "Traffic":
        """``pairs`` are distinct, and in order."""
        new = self.seen.unknown(pairs)
        seen = self.seen.merged(new, self.capacity)
        dropped += self.seen.size + new.size - seen.size
        return replace(self, seen=seen, dropped=self.dropped + dropped)

    def with_evictions(self, pairs: Pairs) -> "Traffic":
        evictions = self.evictions.appended(pairs, self.capacity)
        dropped = self.evictions.size + pairs.size - evictions.size
        return replace(self, evictions=evictions, dropped=self.dropped + dropped)

    def followed_by(self, later: "Traffic") -> "Traffic":
        with_lookups = self.with_lookups(later.seen.in_order(), later.dropped)
        return with_lookups.with_evictions(later.evictions.oldest_first())

    def raw_ids(self) -> RawIds:
        raw_ids, rows = map(torch.from_numpy, self.seen.in_order())
        evicted_raw_ids, evicted_rows = map(torch.from_numpy, self.evictions.oldest_first())
        return RawIds(raw_ids, rows, evicted_raw_ids, evicted_rows, self.dropped)


@dataclass(frozen=True, eq=False)
class FormerOwners:
    """Who had each row when a consumer last read its rows, for those that have changed hands since.

    It never changes. Unlike ``Traffic`` it drops nothing, since it holds a row only once.
    """

    by_row: PairRuns = _NO_RUNS  # (local row, raw id)

    def with_losers(self, losers: Pairs, table_rows: int) -> "FormerOwners":
        """``losers`` are (row, raw id) pairs, with each row once, and in order."""
        return FormerOwners(self.by_row.merged(self.by_row.with_unknown_keys(losers), table_rows))


NO_FORMER_OWNERS = FormerOwners()


@dataclass(eq=False)
class Inbox:
    """What one consumer has yet to read: its traffic, and what its next Delta evicts."""

    traffic: Traffic
    former_owners: FormerOwners = NO_FORMER_OWNERS


class _Handover(NamedTuple):
    """Local rows, with their raw ids before and after, on the map's device. They may be equal."""

    rows: Tensor
    before: Tensor
    after: Tensor


class OwnerChange(NamedTuple):
    """Local rows that have passed from one raw id to another, oldest first. Rows may repeat."""

    rows: np.ndarray
    before: np.ndarray
    latest: _Handover  # those that the copy of the map does not have yet


class RawIdHistory:
    """Feeds each consumer's Inbox from a table's id map. The caller holds the tracker's lock.

    Changes of owner are found by comparing the map with a copy, so none is missed whoever made it.
    """

    def __init__(self, id_map: IdMap, buffers: RawIdPairs, rows: int) -> None:
        self.buffers = buffers
        self.inboxes: list[Inbox] = []
        self._id_map = id_map
        self._capacity = raw_ids.num_slots(rows)
        self._undelivered: raw_ids.Drained | None = None
        self._queued: tuple[_Handover, ...] = ()
        owners = id_map.owners()
        if owners.is_meta:
            owners = torch.full((rows,), id_map.UNOWNED, device=transfer.HOST)
        self._owners = _writable_copy(owners, owners.device)

    @property
    def nbytes(self) -> int:
        unread = sum(box.traffic.nbytes + box.former_owners.by_row.nbytes for box in self.inboxes)
        queued = sum(part.nbytes for handover in self._queued for part in handover)
        return unread + queued + self._owners.nbytes + self.buffers.pairs.nbytes

    def forget_owners(self) -> None:
        """Free the copy of the map. Changes of owner count from the next drain on."""
        self._owners = self._owners.to("meta")

    def new_inbox(self) -> Inbox:
        """For one more consumer, which adds it to ``inboxes``."""
        return Inbox(Traffic(self._capacity))

    @property
    def is_queue_full(self) -> bool:
        rows = sum(len(handover.rows) for handover in self._queued)
        return rows > len(self._owners) or len(self._queued) > _MAX_CHUNKS

    def queue_eviction(self, rows: Tensor) -> None:
        """Remember who had these rows, in case they change hands again. It takes no sync."""
        owners, known = self._present_and_known_owners()
        handover = _Handover(rows, known[rows], owners[rows])
        queued = (*self._queued, handover)

        def store() -> None:
            self._queued = queued
            known.index_copy_(0, rows, handover.after)

        complete(store)

    def change_of_owners(self) -> Task[OwnerChange | None]:
        """What has changed since the last ``accept``, if anything. It takes two syncs."""
        owners, known = self._present_and_known_owners()
        if owners.is_meta:
            return None
        changed = yield from nonzero.positions(owners != known)
        if not len(changed) and not self._queued:
            return None
        latest = _Handover(changed, known[changed], owners[changed])
        on_host = yield [part for handover in (*self._queued, latest) for part in handover]
        rows, before, after = (torch.cat(on_host[field::3]).numpy() for field in range(3))
        return OwnerChange(rows[before != after], before[before != after], latest)

    def accept(self, change: OwnerChange) -> None:
        """Note the new owners, and report the old ones as evicted: all of that, or none."""
        lost = Pairs(change.before, change.rows + self._id_map.row_offset)
        evictions = lost.select(change.before != self._id_map.UNOWNED)
        updated = [inbox.traffic.with_evictions(evictions) for inbox in self.inboxes]
        rows, first = np.unique(change.rows, return_index=True)
        losers = Pairs(rows, change.before[first])
        former = [box.former_owners.with_losers(losers, len(self._owners)) for box in self.inboxes]

        def store() -> None:
            self._fill_inboxes(updated)
            for inbox, former_owners in zip(self.inboxes, former, strict=True):
                inbox.former_owners = former_owners
            self._owners.index_copy_(0, change.latest.rows, change.latest.after)
            self._queued = ()

        complete(store)

    @property
    def owners(self) -> Tensor:
        """``IdMap.owners`` as of the last drain, which is what the inboxes go with."""
        return self._owners

    def evictions(self, former: FormerOwners) -> Evictions:
        """For a Delta. It takes no sync."""
        losers = former.by_row.in_order()
        rows, raw_ids = losers.select(losers.values != self._id_map.UNOWNED)
        rows += self._id_map.row_offset
        return Evictions(torch.from_numpy(raw_ids), torch.from_numpy(rows), self._id_map.UNOWNED)

    def put_back(self, inbox: Inbox, former: FormerOwners) -> None:
        """Undo a read of rows. Those owners outrank any noted since. It is safe to repeat."""
        since = inbox.former_owners.by_row.in_order()
        inbox.former_owners = former.with_losers(since, len(self._owners))

    def drain(self) -> Task[None]:
        """Move the captured lookups into every consumer's traffic."""
        if self.buffers.pairs.is_meta:
            return
        self._deliver()  # what an exception has left behind
        yield from raw_ids.drain(self.buffers.pairs, self.buffers.dropped, self._keep)
        self._deliver()

    def _present_and_known_owners(self) -> tuple[Tensor, Tensor]:
        owners = self._id_map.owners()
        if not owners.is_meta and self._owners.device != owners.device:
            known = owners if self._owners.is_meta else self._owners
            self._owners = _writable_copy(known, owners.device)
        return owners, self._owners

    def _keep(self, drained: raw_ids.Drained) -> None:
        self._undelivered = drained

    def _deliver(self) -> None:
        if self._undelivered is None:
            return
        drained, dropped = self._undelivered
        pairs = Pairs(drained[:, 0], drained[:, 1])
        if self.inboxes:
            pairs = pairs.distinct()
        updated = [inbox.traffic.with_lookups(pairs, dropped) for inbox in self.inboxes]

        def store() -> None:
            self._fill_inboxes(updated)
            self._undelivered = None

        complete(store)

    def _fill_inboxes(self, updated: list[Traffic]) -> None:
        for inbox, traffic in zip(self.inboxes, updated, strict=True):
            inbox.traffic = traffic


def _writable_copy(tensor: Tensor, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # an inference tensor could not be updated later
        return tensor.to(device, copy=True)
