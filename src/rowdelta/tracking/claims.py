"""A read that can be undone: it takes the selected rows, and leaves the others pending."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from rowdelta.tracking.ledger import Ledger
from rowdelta.tracking.peers import Peers
from rowdelta.tracking.pending import Taken
from rowdelta.tracking.selection import Candidates, Selection


@dataclass
class Claim:
    """Rows that a read has consumed, and can give back if they never reach their destination."""

    ledger: Ledger
    consumer: str
    ids: dict[str, np.ndarray] = field(default_factory=dict)  # the local rows to return
    taken: dict[str, Taken] = field(default_factory=dict)

    def give_back(self) -> None:
        """Make the rows pending again. Give several claims back newest first."""
        with self.ledger.lock:
            for fqn, taken in self.taken.items():
                if (pending := self.ledger.tables[fqn].pending.get(self.consumer)) is not None:
                    pending.put_back(taken)


def claim_rows(
    ledger: Ledger,
    consumer: str,
    selection: Selection,
    peers: Peers | None = None,
    row_bytes: Mapping[str, int] | None = None,
    peek: bool = False,
) -> Claim:
    """Consume the selected rows. With ``peers``, the ranks select together.

    The rows left out grow older by one read, unless this is a ``peek``.
    """
    ledger.check_selection(selection)
    claim, left_out = Claim(ledger, consumer), Claim(ledger, consumer)
    try:
        with ledger.lock:
            ledger.drain()
            ledger.layout.flush()
            for fqn, watched in ledger.tables.items():
                claim.taken[fqn] = watched.pending[consumer].take()
                claim.ids[fqn] = claim.taken[fqn].ids
        for fqn, ids in _choose(claim, selection, peers or Peers(), row_bytes or {}).items():
            table, taken = ledger.tables[fqn].table, claim.taken[fqn]
            ids = ids - table.row_offset
            claim.ids[fqn] = ids[(ids >= 0) & (ids < table.local_rows)]
            chosen = np.isin(taken.ids, claim.ids[fqn], assume_unique=True)
            claim.taken[fqn], left_out.taken[fqn] = taken.select(chosen), taken.select(~chosen)
            left_out.taken[fqn].ages += not peek
    except BaseException:
        claim.give_back()
        raise
    finally:
        left_out.give_back()
    return claim


def _choose(
    claim: Claim, selection: Selection, peers: Peers, row_bytes: Mapping[str, int]
) -> dict[str, np.ndarray]:
    """The global ids to return, for each table where that is not simply what was taken."""
    # Ranks that share the columns of a row must agree on it even when nothing is left out.
    fqns = [
        fqn
        for fqn, watched in claim.ledger.tables.items()
        if selection.is_limited or (watched.table.split_columns and peers.size > 1)
    ]
    if not fqns:
        return {}
    ranks = peers.gather({fqn: _candidates(claim, fqn, selection, peers.rank) for fqn in fqns})
    merged = {fqn: Candidates.merge([rank[fqn] for rank in ranks]) for fqn in fqns}
    return selection.choose(merged, row_bytes)


def _candidates(claim: Claim, fqn: str, selection: Selection, rank: int) -> Candidates:
    ledger, taken = claim.ledger, claim.taken[fqn]
    table = ledger.tables[fqn].table
    scores = np.zeros(len(taken.ids), np.float32)
    if selection.is_limited and (rank == 0 or table.sharded):
        scores = ledger.mode.scores(table, torch.from_numpy(taken.ids), taken.earlier).cpu().numpy()
    urgent = np.isin(taken.ids, taken.reassigned, assume_unique=True)
    if selection.max_age is not None:
        urgent |= taken.ages >= selection.max_age
    return Candidates(taken.ids + table.row_offset, scores, urgent)
