"""When a publisher adds a checkpoint."""


class Schedule:
    """One is due ``every`` seqs after the last snapshot.

    One that has failed is due again at once. The wait doubles with each further failure, so that
    deltas still get through to a store that has no room for a snapshot.
    """

    def __init__(self, every: int | None) -> None:
        self._every = every
        self._last = 0  # the seq of the last one begun
        self._wait = every
        self._failures = 0

    def is_due(self, seq: int) -> bool:
        return self._wait is not None and seq >= self._last + self._wait

    def begun(self, seq: int) -> None:
        self._last, self._wait = seq, self._every

    def landed(self, seq: int) -> None:
        self._last = max(self._last, seq)
        self._failures = 0

    def failed(self, seq: int) -> None:
        if self._every is not None and seq >= self._last:
            self._wait = min(2**self._failures - 1, self._every)
            self._failures += 1
