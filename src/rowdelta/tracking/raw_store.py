"""The raw ids and evictions of one managed-collision table, for each consumer."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rowdelta.ops import raw_ids
from rowdelta.tracking.id_maps import IdMap
from rowdelta.tracking.marks import RawIdPairs
from rowdelta.types import RawIds


def _no_pairs() -> np.ndarray:
    return np.empty((0, 2), np.int64)


@dataclass
class _Traffic:
    seen: np.ndarray = field(default_factory=_no_pairs)
    evictions: list[np.ndarray] = field(default_factory=lambda: [_no_pairs()])
    num_evictions: int = 0
    dropped: int = 0


class RawIdStore:
    """Holds at most ``capacity`` pairs and as many evictions for each consumer.

    Changes of owner are found by comparing the map with a copy, so none is missed whoever made it.
    """

    def __init__(self, id_map: IdMap, buffers: RawIdPairs, rows: int) -> None:
        self.buffers = buffers
        self.capacity = raw_ids.num_slots(rows)
        self.traffic: dict[str, _Traffic] = {}
        self._id_map = id_map
        owners = id_map.owners()
        self._owners = torch.full((rows,), id_map.UNOWNED) if owners.is_meta else owners.clone()

    @property
    def nbytes(self) -> int:
        held = sum(t.seen.nbytes + 16 * t.num_evictions for t in self.traffic.values())
        return held + self._owners.nbytes + self.buffers.pairs.nbytes

    def reset(self, consumer: str) -> None:
        self.traffic[consumer] = _Traffic()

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
        for traffic in self.traffic.values():
            kept = evictions[: self.capacity - traffic.num_evictions]
            traffic.dropped += len(evictions) - len(kept)
            traffic.num_evictions += len(kept)
            if len(kept):
                traffic.evictions.append(kept)
        return rows.cpu().numpy()

    def drain(self) -> None:
        if self.buffers.pairs.is_meta:
            return
        pairs, dropped = raw_ids.drain(self.buffers.pairs, self.buffers.dropped)
        for traffic in self.traffic.values():
            traffic.dropped += dropped
            if len(pairs):
                seen = np.unique(np.concatenate([traffic.seen, pairs]), axis=0)
                traffic.dropped += max(0, len(seen) - self.capacity)
                traffic.seen = seen[: self.capacity].copy()

    def read(self, consumer: str, peek: bool) -> RawIds:
        traffic = self.traffic[consumer]
        if not peek:
            self.reset(consumer)
        seen, evicted = torch.tensor(traffic.seen), torch.tensor(np.concatenate(traffic.evictions))
        return RawIds(seen[:, 0], seen[:, 1], evicted[:, 0], evicted[:, 1], traffic.dropped)
