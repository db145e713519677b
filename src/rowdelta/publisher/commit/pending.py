"""The state of one publish, from its first step until it is committed or undone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rowdelta.log.admin.resumption import Resumption
from rowdelta.log.admin.takeover import Takeover
from rowdelta.log.format.codec import FileHeader
from rowdelta.log.format.digests import combine
from rowdelta.log.format.records import DataFile, Digests, Kind, TrainingState, Wire, format_for
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.log.storage.store import Store
from rowdelta.log.storage.writer import DataFileWriter
from rowdelta.publisher.diff.published_hashes import UndoSteps
from rowdelta.publisher.diff.row_ids import RowIds
from rowdelta.specs import Schema
from rowdelta.tracking.consumer import ReadTransaction
from rowdelta.tracking.top_k import Selection
from rowdelta.types import Position

Metadata = dict[str, Any] | None
Restart = Takeover | Resumption | None  # how a run enters a log that another writer may be using


class RankPart(NamedTuple):
    """What one rank has queued for a commit."""

    files: Callable[[], list[DataFile]]  # waits until they are durable
    digests: Digests
    wire: Wire
    checkpoint_share: TableSubset  # what this rank folds if a checkpoint follows


class WrittenFiles(NamedTuple):
    """Durable data files, and the digests of the state that they lead to."""

    files: list[DataFile]
    digests: Digests

    @staticmethod
    def joined(by_rank: Sequence["WrittenFiles"]) -> "WrittenFiles":
        files = [file for share in by_rank for file in share.files]
        return WrittenFiles(files, combine(share.digests for share in by_rank))


@dataclass(eq=False)
class PendingCommit:
    """A publish in progress. Each step is noted here before it is taken, so it can be undone."""

    kind: Kind
    position: Position  # updated if a takeover ends up at a later seq
    schema: Schema
    transaction: ReadTransaction  # the pending rows that it has consumed
    selection: Selection  # the limits on those rows
    metadata: Metadata  # the user's, checked and copied
    begins_run: bool = False
    restart: Restart = None  # set for the first commit to a log that has commits already
    wants_checkpoint: bool = False  # it is an exact delta, which a checkpoint is to follow
    extra_state: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, str] = field(default_factory=dict)  # digests, from AttributeCheck
    stale: RowIds = field(default_factory=dict)  # rows that differ from the head that it resumes
    audited: RowIds = field(default_factory=dict)  # rows that it has taken over from an audit
    untracked: RowIds = field(default_factory=dict)  # rows in which it has found untracked writes
    undo_hashes: UndoSteps = field(default_factory=list)
    writers: list[DataFileWriter] = field(default_factory=list)
    part: RankPart | None = None
    state_part: RankPart | None = None
    training_state: TrainingState | None = None  # without the files and digests of all ranks
    has_training_state: bool = False
    is_at_close: bool = False
    is_complete: bool = False  # ``publish`` got to its end; if not, it may still be submitted
    # The Committer saw it succeed, and so has told the Checkpointer. A write that reported a
    # failure can turn out later to have succeeded.
    is_confirmed: bool = False
    warnings: list[str] = field(default_factory=list)  # to issue once it is committed

    @property
    def leads_to_snapshot(self) -> bool:
        return self.kind == "snapshot" or self.wants_checkpoint

    @property
    def undo_for_hashes(self) -> UndoSteps | None:
        """Where to note how to restore the hashes. If a run's first commit fails, all are reset."""
        return None if self.begins_run else self.undo_hashes

    def new_writer(self, store: Store, wire: Wire, file_bytes: int) -> DataFileWriter:
        """Return a writer for more of this commit's data files."""
        label = self.restart.label if isinstance(self.restart, Takeover) else ""
        version = format_for(self.has_training_state)
        header = FileHeader(self.schema.fingerprint, *self.position, wire, format_version=version)
        self.writers.append(DataFileWriter(store, header, file_bytes, label))
        return self.writers[-1]

    def take_pending_rows(self) -> None:
        """Consume all of the tracker's pending rows. The limits are applied by the next step."""
        self.transaction.take_rows(self.selection)

    def is_covered_by(self, durable: Position | None) -> bool:
        """Return whether this is committed, given its writer's last committed position."""
        run_id, seq = self.position
        return durable is not None and run_id == durable.run_id and seq <= durable.seq

    def undo(self) -> None:
        """Restore the hashes and the pending rows. Safe to repeat. Undo newer commits first."""
        for step in reversed(self.undo_hashes):
            step()
        self.transaction.give_back()
