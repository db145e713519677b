"""The raw ids and evictions of one managed-collision table, for each consumer."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowdelta.model.id_maps import IdMap
from rowdelta.ops import nonzero, raw_ids, transfer
from rowdelta.ops.completion import complete
from rowdelta.ops.transfer import Task
from rowdelta.tracking.marks import RawIdPairs
from rowdelta.types import RawIds

_MAX_CHUNKS = 256
_NO_PAIRS = np.empty((0, 2), np.int64)


@dataclass(frozen=True, eq=False)
class Traffic:
    """Unread (raw id, row) pairs. It never changes, so no exception leaves one half updated.

    It holds at most ``capacity`` lookups and as many evictions, and counts the rest as dropped.
    """

    capacity: int
    seen: np.ndarray = field(default_factory=lambda: _NO_PAIRS)
    evictions: tuple[np.ndarray, ...] = ()
    dropped: int = 0

    @property
    def nbytes(self) -> int:
        return self.seen.nbytes + sum(pairs.nbytes for pairs in self.evictions)

    def with_lookups(self, pairs: np.ndarray, dropped: int) -> "Traffic":
        seen = self.seen
        if len(pairs):
            seen = np.unique(np.concatenate([seen, pairs]), axis=0)
            dropped += max(0, len(seen) - self.capacity)
            seen = seen[: self.capacity].copy()
        return replace(self, seen=seen, dropped=self.dropped + dropped)

    def with_evictions(self, pairs: np.ndarray) -> "Traffic":
        kept = pairs[: self.capacity - sum(map(len, self.evictions))]
        chunks = (*self.evictions, kept) if len(kept) else self.evictions
        if len(chunks) > _MAX_CHUNKS:
            chunks = (np.concatenate(chunks),)
        return replace(self, evictions=chunks, dropped=self.dropped + len(pairs) - len(kept))

    def followed_by(self, later: "Traffic") -> "Traffic":
        return self.with_lookups(later.seen, later.dropped).with_evictions(later.all_evictions())

    def all_evictions(self) -> np.ndarray:
        return np.concatenate([_NO_PAIRS, *self.evictions])

    def raw_ids(self) -> RawIds:
        seen, evicted = torch.from_numpy(self.seen.copy()), torch.from_numpy(self.all_evictions())
        return RawIds(seen[:, 0], seen[:, 1], evicted[:, 0], evicted[:, 1], self.dropped)


@dataclass(eq=False)
class Inbox:
    """Holds the traffic that one consumer has yet to read."""

    traffic: Traffic


class OwnerChange(NamedTuple):
    """Local rows that have passed from one raw id to another."""

    rows: np.ndarray
    before: np.ndarray
    rows_on_device: Tensor
    after_on_device: Tensor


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
        owners = id_map.owners()
        if owners.is_meta:
            owners = torch.full((rows,), id_map.UNOWNED, device=transfer.HOST)
        self._owners = _writable_copy(owners, owners.device)

    @property
    def nbytes(self) -> int:
        unread = sum(inbox.traffic.nbytes for inbox in self.inboxes)
        return unread + self._owners.nbytes + self.buffers.pairs.nbytes

    def new_inbox(self) -> Inbox:
        """For one more consumer, which adds it to ``inboxes``."""
        return Inbox(Traffic(self._capacity))

    def change_of_owners(self, among: Tensor | None = None) -> Task[OwnerChange | None]:
        """What has changed since the last ``accept``, if anything."""
        owners = self._id_map.owners()
        if owners.is_meta:
            return None
        if self._owners.device != owners.device:
            self._owners = _writable_copy(self._owners, owners.device)
        known = self._owners
        if among is None:
            rows = yield from nonzero.positions(owners != known)
        else:
            rows = among[(yield from nonzero.positions(owners[among] != known[among]))]
        if not len(rows):
            return None
        after = owners[rows]
        rows_on_host, before = yield [rows, known[rows]]
        return OwnerChange(rows_on_host.numpy(), before.numpy(), rows, after)

    def accept(self, change: OwnerChange) -> None:
        """Note the new owners, and report the old ones as evicted: all of that, or none."""
        lost = np.stack([change.before, change.rows + self._id_map.row_offset], axis=1)
        evictions = lost[change.before != self._id_map.UNOWNED]
        updated = [inbox.traffic.with_evictions(evictions) for inbox in self.inboxes]

        def store() -> None:
            self._fill_inboxes(updated)
            self._owners.index_copy_(0, change.rows_on_device, change.after_on_device)

        complete(store)

    def drain(self) -> Task[None]:
        """Move the captured lookups into every consumer's traffic."""
        if self.buffers.pairs.is_meta:
            return
        self._deliver()  # what an exception has left behind
        yield from raw_ids.drain(self.buffers.pairs, self.buffers.dropped, self._keep)
        self._deliver()

    def _keep(self, drained: raw_ids.Drained) -> None:
        self._undelivered = drained

    def _deliver(self) -> None:
        if self._undelivered is None:
            return
        pairs, dropped = self._undelivered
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
