"""When a publisher adds a snapshot, and of which kind."""

import enum


class Due(enum.IntEnum):
    """What a publish has to add. Among ranks, the greatest counts."""

    NOTHING = 0
    CHECKPOINT = 1  # folded from the log
    SNAPSHOT = 2  # copied from the model, since the log cannot be folded


class Schedule:
    """One is due ``every`` seqs after the last snapshot.

    One that has failed is due again at once. The wait doubles with each further failure, so that
    deltas still get through to a store that has no room for a snapshot.
    """

    def __init__(self, every: int | None) -> None:
        self._every = every
        self.start_at(0)

    def start_at(self, seq: int) -> None:
        """Count from a snapshot that the log has already."""
        self._last = seq  # of the last one begun
        self._intact = seq  # of the last one that has landed
        self._damaged = 0  # of the last one that could not be folded
        self._wait = self._every
        self._failures = 0

    def due_at(self, seq: int) -> Due:
        if self._wait is None or seq < self._last + self._wait:
            return Due.NOTHING
        return Due.SNAPSHOT if self._damaged > self._intact else Due.CHECKPOINT

    def begun(self, seq: int) -> None:
        self._last, self._wait = seq, self._every

    def landed(self, seq: int) -> None:
        self._last = max(self._last, seq)
        self._intact = max(self._intact, seq)
        self._failures = 0

    def failed(self, seq: int) -> None:
        if self._every is not None and seq >= self._last:
            self._wait = min(2**self._failures - 1, self._every)
            self._failures += 1

    def found_damage(self, seq: int) -> None:
        self._damaged = max(self._damaged, seq)
        if seq >= self._last:
            self._wait = 0
