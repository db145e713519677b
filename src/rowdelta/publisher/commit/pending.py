"""A publish, from its first step until it has landed or has been undone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rowdelta.log.admin.resumption import Resumption
from rowdelta.log.admin.takeover import Takeover
from rowdelta.log.format.records import DataFile, Digests, Kind, Wire
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.publisher.diff.published_hashes import Undo
from rowdelta.publisher.diff.untracked_writes import Ids
from rowdelta.specs import Schema
from rowdelta.tracking.consumer import ReadTransaction
from rowdelta.types import Position


class Part(NamedTuple):
    """One rank's share of a commit."""

    files: Callable[[], list[DataFile]]  # waits until they are durable
    digests: Digests
    wire: Wire
    table_subset: TableSubset  # its share of a checkpoint


@dataclass(eq=False)
class PendingCommit:
    """A publish notes each step here before it takes it, so it can be undone from any point.

    Attributes:
        position: A takeover may land at a later seq, and then changes it.
        claim: The rows that it has consumed.
        metadata: The user's, checked and copied.
        begins_run: Whether it is the first commit of a run.
        way_in: Set if another writer may be using the log.
        wants_checkpoint: Whether it is an exact delta, to be folded once it has landed.
        extra_state: The model's, encoded.
        attributes: Digests of the model's settings outside its ``state_dict``.
        audited: The rows from an audit that it has consumed.
        unseen: The rows that it has found to have been written unseen.
        undo_ledger: The way back from the hashes that it has changed.
        part: What this rank has queued.
        is_complete: Whether ``publish`` got to its end. If not, it may still have been submitted.
        has_upkeep: Whether it was known to land at the time, so that upkeep has heard of it.
        cautions: What to warn of once it has landed.
    """

    kind: Kind
    position: Position
    schema: Schema
    transaction: ReadTransaction
    metadata: dict[str, Any] | None
    begins_run: bool = False
    way_in: Takeover | Resumption | None = None
    wants_checkpoint: bool = False
    extra_state: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, str] = field(default_factory=dict)
    audited: Ids = field(default_factory=dict)
    unseen: Ids = field(default_factory=dict)
    undo_hashes: Undo = field(default_factory=list)
    part: Part | None = None
    is_complete: bool = False
    has_upkeep: bool = False
    cautions: list[str] = field(default_factory=list)

    @property
    def leads_to_snapshot(self) -> bool:
        return self.kind == "snapshot" or self.wants_checkpoint

    def is_covered_by(self, durable: Position | None) -> bool:
        """Whether it has landed, given the last position of its writer that has."""
        run_id, seq = self.position
        return durable is not None and run_id == durable.run_id and seq <= durable.seq

    def undo(self) -> None:
        """Safe to repeat. Undo several drafts newest first."""
        for step in reversed(self.undo_hashes):
            step()
        self.transaction.give_back()
