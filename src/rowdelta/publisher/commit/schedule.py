"""Decides when a publisher adds a snapshot, and of which kind."""

import enum


class SnapshotDue(enum.IntEnum):
    """What a publish has to add to the log. If ranks disagree, the greatest value wins."""

    NOTHING = 0
    CHECKPOINT = 1  # folded from the log
    SNAPSHOT = 2  # copied from the model, since the log cannot be folded


class SnapshotStatus(enum.Enum):
    """How an attempt at a snapshot or a checkpoint has ended."""

    WRITTEN = enum.auto()
    SKIPPED = enum.auto()  # no checkpoint is needed: the commit is a snapshot, or a later one comes
    FAILED = enum.auto()
    DAMAGED = enum.auto()  # the history cannot be folded


class SnapshotSchedule:
    """Makes a snapshot or a checkpoint due ``every`` seqs after the last one.

    One that has failed is due again at once. The wait doubles with each further failure, so that
    deltas still get through to a store that has no room for a snapshot.
    """

    def __init__(self, every: int | None) -> None:
        self._every = every
        self.start_at(0)

    def start_at(self, seq: int) -> None:
        """Count from a snapshot that the log has already."""
        self._last_begun = seq
        self._last_written = seq
        self._last_damaged = 0
        self._wait = self._every
        self._failures = 0

    def due_at(self, seq: int) -> SnapshotDue:
        if self._wait is None or seq < self._last_begun + self._wait:
            return SnapshotDue.NOTHING
        is_damaged = self._last_damaged > self._last_written
        return SnapshotDue.SNAPSHOT if is_damaged else SnapshotDue.CHECKPOINT

    def begin(self, seq: int) -> None:
        self._last_begun, self._wait = seq, self._every

    def record(self, seq: int, status: SnapshotStatus) -> None:
        """Take note of how the attempt at ``seq`` has ended."""
        if status is SnapshotStatus.WRITTEN:
            self._last_begun = max(self._last_begun, seq)
            self._last_written = max(self._last_written, seq)
            self._failures = 0
        elif status is SnapshotStatus.DAMAGED:
            self._last_damaged = max(self._last_damaged, seq)
            if seq >= self._last_begun:
                self._wait = 0
        elif status is SnapshotStatus.FAILED and self._every and seq >= self._last_begun:
            self._wait = min(2**self._failures - 1, self._every)
            self._failures += 1
