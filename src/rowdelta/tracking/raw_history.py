"""The raw ids and evictions of one managed-collision table, for each consumer."""

import numpy as np
import torch
from torch import Tensor

from rowdelta.model.id_maps import IdMap
from rowdelta.ops import raw_ids
from rowdelta.tracking.marks import RawIdPairs
from rowdelta.types import RawIds


class Traffic:
    """The (raw id, row) pairs that one consumer has yet to read.

    It holds at most ``capacity`` lookups and as many evictions, and counts the rest as dropped.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.clear()

    @property
    def nbytes(self) -> int:
        return self._seen.nbytes + sum(pairs.nbytes for pairs in self._evictions)

    def clear(self) -> None:
        self._seen = np.empty((0, 2), np.int64)
        self._evictions = [np.empty((0, 2), np.int64)]
        self._num_evictions = 0
        self._dropped = 0

    def add_lookups(self, pairs: np.ndarray, dropped: int) -> None:
        self._dropped += dropped
        if len(pairs):
            seen = np.unique(np.concatenate([self._seen, pairs]), axis=0)
            self._dropped += max(0, len(seen) - self._capacity)
            self._seen = seen[: self._capacity].copy()

    def add_evictions(self, pairs: np.ndarray) -> None:
        kept = pairs[: self._capacity - self._num_evictions]
        self._dropped += len(pairs) - len(kept)
        self._num_evictions += len(kept)
        if len(kept):
            self._evictions.append(kept)

    def read(self) -> RawIds:
        seen = torch.tensor(self._seen)
        evicted = torch.tensor(np.concatenate(self._evictions))
        return RawIds(seen[:, 0], seen[:, 1], evicted[:, 0], evicted[:, 1], self._dropped)


class RawIdHistory:
    """Feeds each consumer's Traffic from a table's id map. The caller holds the tracker's lock.

    Changes of owner are found by comparing the map with a copy, so none is missed whoever made it.
    """

    def __init__(self, id_map: IdMap, buffers: RawIdPairs, rows: int) -> None:
        self.buffers = buffers
        self._id_map = id_map
        self._capacity = raw_ids.num_slots(rows)
        self._traffic: list[Traffic] = []
        owners = id_map.owners()
        self._owners = torch.full((rows,), id_map.UNOWNED) if owners.is_meta else owners.clone()

    @property
    def nbytes(self) -> int:
        unread = sum(traffic.nbytes for traffic in self._traffic)
        return unread + self._owners.nbytes + self.buffers.pairs.nbytes

    def add_traffic(self) -> Traffic:
        """Start keeping raw ids for one more consumer."""
        traffic = Traffic(self._capacity)
        self._traffic.append(traffic)
        return traffic

    def reassigned_rows(self, among: Tensor | None = None) -> np.ndarray:
        """The local rows whose owner has changed since the last call. Notes their evictions."""
        owners = self._id_map.owners()
        if owners.is_meta:
            return np.empty(0, np.int64)
        known = self._owners.to(owners.device)
        if among is None:
            rows = (owners != known).nonzero().view(-1)
        else:
            rows = among[owners[among] != known[among]]
        before = known[rows]
        with torch.inference_mode():
            self._owners = known.index_copy_(0, rows, owners[rows])
        lost = torch.stack([before, rows + self._id_map.row_offset], dim=1)
        evictions = lost[before != self._id_map.UNOWNED].cpu().numpy()
        for traffic in self._traffic:
            traffic.add_evictions(evictions)
        return rows.cpu().numpy()

    def drain(self) -> None:
        """Move the captured lookups into every consumer's traffic."""
        if self.buffers.pairs.is_meta:
            return
        pairs, dropped = raw_ids.drain(self.buffers.pairs, self.buffers.dropped)
        for traffic in self._traffic:
            traffic.add_lookups(pairs, dropped)
