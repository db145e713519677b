"""One reader of a tracker: what it has yet to read, and reads that can be undone."""

import threading
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rowdelta.errors import ArgumentError
from rowdelta.model.view import ModelView
from rowdelta.ranks import Ranks
from rowdelta.tracking.modes import Mode
from rowdelta.tracking.pending import PendingRows
from rowdelta.tracking.raw_history import Traffic
from rowdelta.tracking.selection import Candidates, Selection
from rowdelta.tracking.tracked_table import TrackedTable
from rowdelta.types import Position, RawIds


@dataclass(frozen=True)
class Claim:
    """The rows that one read has consumed. ``give_back`` undoes it if they never arrive.

    Attributes:
        rows: By fqn, what was pending here and no longer is.
        ids: By fqn, the local rows to read. They include those of ``rows``, and those that are
            pending only on a rank that holds other columns of the table.
    """

    consumer: "Consumer"
    rows: Mapping[str, PendingRows]
    ids: Mapping[str, np.ndarray]

    def give_back(self) -> None:
        """Make the rows pending again. Give several claims back newest first."""
        self.consumer.put_back(self.rows)


class Consumer:
    """The pending rows of one reader, over all tracked tables. It starts with none.

    Args:
        view: The model, for readers that go on to read its rows.
        tables: The tracked tables, by fqn.
        lock: The tracker's. Every method takes it.
        drain: Brings all consumers up to date, under the lock. It raises if tracking has ended.
        keeps_raw_ids: Whether to keep raw ids and evictions too.
    """

    def __init__(
        self,
        view: ModelView,
        tables: Mapping[str, TrackedTable],
        lock: threading.RLock,
        drain: Callable[[], None],
        keeps_raw_ids: bool,
    ) -> None:
        self.view = view
        self.position = Position(uuid.uuid4().hex, 0)  # of its last Delta
        self._tables = tables
        self._lock = lock
        self._drain = drain
        self._traffic: dict[str, Traffic] = {}
        with lock:
            drain()
            self._pending = {fqn: tracked.add_pending() for fqn, tracked in tables.items()}
            for fqn, tracked in tables.items():
                if keeps_raw_ids and tracked.raw_ids is not None:
                    self._traffic[fqn] = tracked.raw_ids.add_traffic()

    @property
    def fqns(self) -> list[str]:
        """The tracked tables. ``view`` has the skipped ones too."""
        return list(self._tables)

    def read_ids(self, peek: bool) -> dict[str, Tensor]:
        """The global ids of all pending rows."""
        with self._lock:
            self._drain()
            result = {}
            for fqn, pending in self._pending.items():
                ids = pending.rows.ids() if peek else pending.clear()
                result[fqn] = self._tables[fqn].global_ids(ids)
            return result

    def read_raw_ids(self, peek: bool) -> dict[str, RawIds]:
        with self._lock:
            self._drain()
            result = {}
            for fqn, traffic in self._traffic.items():
                result[fqn] = traffic.read()
                if not peek:
                    traffic.clear()
            return result

    def clear(self) -> None:
        with self._lock:
            self._drain()
            for pending in self._pending.values():
                pending.clear()
            for traffic in self._traffic.values():
                traffic.clear()

    def check(self, selection: Selection) -> None:
        """Raise unless ``claim`` can select like this."""
        unknown = [fqn for fqn in selection.per_table_percentage if fqn not in self._tables]
        if unknown:
            raise ArgumentError(
                f"per_table_percentage names {unknown}; the tracked tables are {self.fqns}"
            )
        if not selection.is_limited:
            return
        if any(tracked.meter.mode is Mode.ID_ONLY for tracked in self._tables.values()):
            raise ArgumentError(
                "mode 'id_only' cannot rank rows, as a top_percentage below 1 or a byte budget "
                "needs; track with mode 'embedding'"
            )

    def claim(self, selection: Selection, ranks: Ranks, peek: bool = False) -> Claim:
        """Consume the selected rows, which ``ranks`` select together. If it raises, none are.

        The rows left out stay pending. They grow older by one read, unless this is a ``peek``.
        """
        self.check(selection)
        taken: dict[str, PendingRows] = {}
        try:
            with self._lock:
                self._drain()
                self.view.flush_caches()
                for fqn, pending in self._pending.items():
                    taken[fqn] = pending.take()

            claimed, left_out = dict(taken), {}
            ids = {fqn: rows.ids for fqn, rows in taken.items()}
            for fqn, chosen in self._choose(taken, selection, ranks).items():
                ids[fqn] = chosen
                claimed[fqn], rest = taken[fqn].split(chosen)
                left_out[fqn] = rest if peek else replace(rest, ages=rest.ages + 1)
            self.put_back(left_out)
        except BaseException:
            self.put_back(taken)
            raise
        return Claim(self, claimed, ids)

    def put_back(self, rows: Mapping[str, PendingRows]) -> None:
        """Make rows pending, unless the consumer has been closed."""
        with self._lock:
            for fqn, some in rows.items():
                if fqn in self._pending:
                    self._pending[fqn].put_back(some)

    def close(self) -> None:
        """Stop keeping rows, and free those that are pending."""
        with self._lock:
            for fqn, pending in self._pending.items():
                self._tables[fqn].pending.remove(pending)
            self._pending = {}

    def _choose(
        self, taken: Mapping[str, PendingRows], selection: Selection, ranks: Ranks
    ) -> dict[str, np.ndarray]:
        """The local ids to read, for each table where that is not simply what was taken."""
        ours = {}
        for fqn, rows in taken.items():
            # Ranks that share the columns of a row must agree on it even when nothing is left out.
            must_agree = self._tables[fqn].table.split_columns and ranks.size > 1
            if selection.is_limited or must_agree:
                ours[fqn] = self._candidates(fqn, rows, selection, ranks.rank)
        if not ours:
            return {}

        by_rank = ranks.gather(ours)
        merged = {fqn: Candidates.merge([theirs[fqn] for theirs in by_rank]) for fqn in ours}
        chosen = {}
        for fqn, global_ids in selection.choose(merged).items():
            table = self._tables[fqn].table
            ids = global_ids - table.row_offset
            chosen[fqn] = ids[(ids >= 0) & (ids < table.local_rows)]
        return chosen

    def _candidates(
        self, fqn: str, rows: PendingRows, selection: Selection, rank: int
    ) -> Candidates:
        tracked = self._tables[fqn]
        scores = np.zeros(len(rows.ids), np.float32)
        counts_here = rank == 0 or tracked.table.sharded  # a replicated row is scored once
        if selection.is_limited and counts_here:
            scores = tracked.meter.scores(torch.from_numpy(rows.ids), rows.earlier).cpu().numpy()
        urgent = np.isin(rows.ids, rows.reassigned, assume_unique=True)
        if selection.max_age is not None:
            urgent |= rows.ages >= selection.max_age
        return Candidates(rows.ids + tracked.table.row_offset, scores, urgent)
