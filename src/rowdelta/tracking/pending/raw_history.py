"""The raw ids and evictions of one managed-collision table, for each consumer."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowdelta._utils.locks import complete
from rowdelta.kernels import nonzero, transfer
from rowdelta.kernels.sorted_pairs import Pairs
from rowdelta.kernels.transfer import Task
from rowdelta.model.storage.id_maps import IdMap, OwnersCopy
from rowdelta.ops import raw_ids
from rowdelta.tracking.pending.marks import RawIdPairs
from rowdelta.tracking.pending.pair_runs import PairRuns
from rowdelta.types import Evictions, RawIds

_MAX_CHUNKS = 256
NO_RUNS = PairRuns()


@dataclass(frozen=True, eq=False)
class RawIdEvents:
    """Unread lookups and evictions, as (raw id, row) pairs.

    It holds the first ``capacity`` lookups and as many evictions, and counts the rest as dropped.
    It is immutable, so that no exception can leave it half updated.
    """

    capacity: int
    seen: PairRuns = NO_RUNS
    evictions: PairRuns = NO_RUNS
    dropped: int = 0

    @property
    def nbytes(self) -> int:
        return self.seen.nbytes + self.evictions.nbytes

    def with_lookups(self, pairs: Pairs, dropped: int) -> "RawIdEvents":
        """Return these events and the lookups ``pairs``, which are sorted and distinct."""
        new = self.seen.unknown(pairs)
        seen = self.seen.merged(new, self.capacity)
        dropped += self.seen.size + new.size - seen.size
        return replace(self, seen=seen, dropped=self.dropped + dropped)

    def with_evictions(self, pairs: Pairs) -> "RawIdEvents":
        evictions = self.evictions.appended(pairs, self.capacity)
        dropped = self.evictions.size + pairs.size - evictions.size
        return replace(self, evictions=evictions, dropped=self.dropped + dropped)

    def followed_by(self, later: "RawIdEvents") -> "RawIdEvents":
        with_lookups = self.with_lookups(later.seen.in_order(), later.dropped)
        return with_lookups.with_evictions(later.evictions.oldest_first())

    def raw_ids(self) -> RawIds:
        raw_ids, rows = map(torch.from_numpy, self.seen.in_order())
        evicted_raw_ids, evicted_rows = map(torch.from_numpy, self.evictions.oldest_first())
        return RawIds(raw_ids, rows, evicted_raw_ids, evicted_rows, self.dropped)


@dataclass(eq=False)
class PendingRawIds:
    """What one consumer has yet to read of one table's id map.

    Attributes:
        events: What ``get_raw_ids`` returns.
        former_owners: The evictions for the next Delta, as pairs of a local row and the raw id that
            owned it at the last one. Each row comes at most once, so nothing is ever dropped.
    """

    events: RawIdEvents
    former_owners: PairRuns = NO_RUNS


class _RowOwners(NamedTuple):
    """Local rows, with their raw ids before and after, on the map's device. They may be equal."""

    rows: Tensor
    before: Tensor
    after: Tensor


class OwnerChange(NamedTuple):
    """Local rows that have passed from one raw id to another, oldest first. Rows may repeat."""

    rows: np.ndarray
    before: np.ndarray


class RawIdHistory:
    """Delivers a table's raw ids and evictions to its consumers, under the tracker's lock.

    Changes of owner are found by comparing the map with a copy, so none is missed whoever made it.
    The comparison is left out while the copy is current, which ``OwnersCopy`` explains.
    """

    def __init__(self, id_map: IdMap, buffers: RawIdPairs, rows: int) -> None:
        self.buffers = buffers
        self.pending: list[PendingRawIds] = []
        self.capacity = raw_ids.num_slots(rows)
        self._id_map = id_map
        self._undelivered: raw_ids.Drained | None = None
        self._queued: tuple[_RowOwners, ...] = ()
        version, owners = id_map.version(), id_map.owners()
        if owners.is_meta:
            owners = torch.full((rows,), id_map.UNOWNED, device=transfer.HOST)
        self._copy = OwnersCopy(id_map, _writable_copy(owners, owners.device), version)

    @property
    def owners(self) -> Tensor:
        """The copy of ``IdMap.owners``, as of the last drain or eviction."""
        return self._copy.owners

    @property
    def nbytes(self) -> int:
        unread = sum(each.events.nbytes + each.former_owners.nbytes for each in self.pending)
        queued = sum(part.nbytes for entry in self._queued for part in entry)
        return unread + queued + self.owners.nbytes + self.buffers.pairs.nbytes

    def forget_owners(self) -> None:
        """Free the copy of the map. Changes of owner count from the next drain on."""
        self._copy.version = None
        self._copy.owners = self.owners.to("meta")

    @property
    def is_queue_full(self) -> bool:
        rows = sum(len(entry.rows) for entry in self._queued)
        return rows > len(self.owners) or len(self._queued) > _MAX_CHUNKS

    def queue_eviction(self, rows: Tensor) -> None:
        """Remember who had these rows, in case they change hands again. It takes no sync."""
        if not self._copy.is_current():  # else ``queue_update`` has seen them
            owners, known = self._present_and_known_owners()
            self._queue(_RowOwners(rows, known[rows], owners[rows]), None)

    def current_version(self) -> Hashable | None:
        """Return the map's version if the copy is current, and else None. It needs no lock."""
        version = self._copy.version
        return version if self._copy.is_current() else None

    def queue_update(self, version_before: Hashable, candidates: Tensor) -> None:
        """Keep the copy current, after the module has given rows to some of ``candidates``."""
        # A scan on another thread may have seen half of the update. It has left another object.
        if version_before is not self._copy.version:
            return
        version, found = self._id_map.version(), self._copy.new_owners(candidates)
        if found is not None:
            rows, after = found
            self._queue(_RowOwners(rows, self.owners[rows], after), version)

    def change_of_owners(self) -> Task[OwnerChange | None]:
        """Find the rows that have changed hands since the last ``accept``. It takes two syncs."""
        self._copy.check()
        if not self._copy.is_current():
            yield from self._queue_differences()
        if not self._queued:
            return None
        on_host = yield [part for entry in self._queued for part in entry]
        rows, before, after = (torch.cat(on_host[field::3]).numpy() for field in range(3))
        return OwnerChange(rows[before != after], before[before != after])

    def accept(self, change: OwnerChange) -> None:
        """Report the former owners as evicted, and empty the queue: all of that, or none."""
        lost = Pairs(change.before, change.rows + self._id_map.row_offset)
        evictions = lost.select(change.before != self._id_map.UNOWNED)
        updated = [each.events.with_evictions(evictions) for each in self.pending]
        rows, first = np.unique(change.rows, return_index=True)
        new_entries = Pairs(rows, change.before[first])
        former = [self._with_new_rows(each.former_owners, new_entries) for each in self.pending]

        def store() -> None:
            for pending, events, former_owners in zip(self.pending, updated, former, strict=True):
                pending.events, pending.former_owners = events, former_owners
            self._queued = ()

        complete(store)

    def evictions(self, former_owners: PairRuns) -> Evictions:
        """Turn a consumer's former owners into the evictions of a Delta. It takes no sync."""
        pairs = former_owners.in_order()
        rows, raw_ids = pairs.select(pairs.values != self._id_map.UNOWNED)
        rows += self._id_map.row_offset
        return Evictions(torch.from_numpy(raw_ids), torch.from_numpy(rows), self._id_map.UNOWNED)

    def put_back(self, pending: PendingRawIds, former_owners: PairRuns) -> None:
        """Put back owners that a read took, in place of any noted since. It is safe to repeat."""
        pending.former_owners = self._with_new_rows(former_owners, pending.former_owners.in_order())

    def drain(self) -> Task[None]:
        """Move the captured lookups into every consumer's events."""
        if self.buffers.pairs.is_meta:
            return
        self._deliver()  # what an exception has left behind
        buffers = self.buffers  # a compiled graph may insert pairs without calling the op
        yield from raw_ids.drain(buffers.pairs, buffers.dropped, self._keep, not buffers.in_graph)
        self._deliver()

    def _with_new_rows(self, former_owners: PairRuns, later: Pairs) -> PairRuns:
        """Add the sorted (row, raw id) pairs ``later``, except for rows that have an entry."""
        return former_owners.merged(former_owners.with_unknown_keys(later), len(self.owners))

    def _queue_differences(self) -> Task[None]:
        """Compare the whole map with the copy."""
        self._copy.version = None
        version = self._id_map.version()  # first, so that a write beside the scan outdates it
        owners, known = self._present_and_known_owners()
        self._copy.is_stale = False
        if not owners.is_meta:
            rows = yield from nonzero.positions(owners != known)
            self._queue(_RowOwners(rows, known[rows], owners[rows]), version)

    def _queue(self, entry: _RowOwners, version: Hashable | None) -> None:
        """Queue changes and make them in the copy, which then equals the map at ``version``."""
        queued = (*self._queued, entry)

        def store() -> None:
            if len(entry.rows):
                self._queued = queued
                self.owners.index_copy_(0, entry.rows, entry.after)
            self._copy.version = version

        complete(store)

    def _present_and_known_owners(self) -> tuple[Tensor, Tensor]:
        owners = self._id_map.owners()
        if not owners.is_meta and self.owners.device != owners.device:
            known = owners if self.owners.is_meta else self.owners
            self._copy.owners = _writable_copy(known, owners.device)
        return owners, self.owners

    def _keep(self, drained: raw_ids.Drained) -> None:
        self._undelivered = drained

    def _deliver(self) -> None:
        if self._undelivered is None:
            return
        drained, dropped = self._undelivered
        pairs = Pairs(drained[:, 0], drained[:, 1])
        if self.pending:
            pairs = pairs.distinct()
        updated = [each.events.with_lookups(pairs, dropped) for each in self.pending]

        def store() -> None:
            for pending, events in zip(self.pending, updated, strict=True):
                pending.events = events
            self._undelivered = None

        complete(store)


def _writable_copy(tensor: Tensor, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # an inference tensor could not be updated later
        return tensor.to(device, copy=True)
