"""A publish, from its first step until it has landed or has been undone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rowdelta.log.records import DataFile, Digests, Kind, Wire
from rowdelta.log.takeover import Takeover
from rowdelta.specs import Schema
from rowdelta.stream.ledger import Backup
from rowdelta.stream.recheck import Ids
from rowdelta.tracking.consumer import Claim
from rowdelta.types import Position


class Part(NamedTuple):
    """One rank's share of a commit."""

    files: Callable[[], list[DataFile]]  # waits until they are durable
    digests: Digests
    wire: Wire


@dataclass(eq=False)
class Draft:
    """A publish notes each step here before it takes it, so it can be undone from any point.

    Attributes:
        position: A takeover may land at a later seq, and then changes it.
        begins_run: Whether it is the snapshot that a run starts with.
        takeover: Set if another writer may be using the log.
        wants_checkpoint: Whether it is a delta with a snapshot beside it.
        wants_snapshot: Whether it holds a snapshot, with a delta or without.
        claim: The rows that it has consumed.
        audited: The rows from an audit that it has consumed.
        unseen: The rows that it has found to have been written unseen.
        backups: The hashes that it has changed.
        parts: A delta, a snapshot, or both.
        is_complete: Whether ``publish`` got to its end. If not, it may still have been submitted.
        has_snapshot: Whether a snapshot of it has landed.
        upkeep_error: What went wrong after its commit had landed.
    """

    position: Position
    schema: Schema
    claim: Claim
    begins_run: bool = False
    takeover: Takeover | None = None
    wants_checkpoint: bool = False
    wants_snapshot: bool = False
    audited: Ids = field(default_factory=dict)
    unseen: Ids = field(default_factory=dict)
    backups: list[Backup] = field(default_factory=list)
    parts: dict[Kind, Part] = field(default_factory=dict)
    is_complete: bool = False
    has_snapshot: bool = False
    upkeep_error: str | None = None

    def is_covered_by(self, durable: Position | None) -> bool:
        """Whether it has landed, given the last position of its writer that has."""
        run_id, seq = self.position
        return durable is not None and run_id == durable.run_id and seq <= durable.seq

    def undo(self) -> None:
        """Safe to repeat. Undo several drafts newest first."""
        for backup in reversed(self.backups):
            backup.restore()
        self.claim.give_back()
