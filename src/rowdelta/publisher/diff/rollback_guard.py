"""Keeps a restarted trainer from bringing back the weights that a rollback took out of service."""

from collections.abc import Callable

from rowdelta._utils.ranks import Ranks
from rowdelta.errors import FencedError
from rowdelta.log.format.records import COMMITS, Commit, Digests
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage.log import Log
from rowdelta.tracking.consumer import Consumer
from rowdelta.types import Position


class RollbackGuard:
    """Lets a run begin on top of a rollback only from the weights that the rollback restored.

    The model must have them when the Publisher is made, or else at its first publish. In between it
    may be trained, but not loaded. ``check`` is collective, and must run inside ``ranks.call``.

    Args:
        hash_model: Returns the digests of the whole model. It is collective too.
    """

    def __init__(
        self, log: Log, consumer: Consumer, ranks: Ranks, hash_model: Callable[[], Digests]
    ) -> None:
        self._log = log
        self._consumer = consumer
        self._ranks = ranks
        self._hash_model = hash_model
        self._cleared: tuple[Position, int] | None = None  # a passed rollback, and the load count

    def check(self) -> None:
        """Raise FencedError if the log's state is a rollback's, and the model has another."""
        rollback = self._ranks.on_rank0(self._rollback_at_head)
        if rollback is None:
            return
        loads = sum(tracked.loads for tracked in self._consumer.tables.values())
        state = rollback.position, sum(self._ranks.gather(loads))
        if state == self._cleared:
            return
        assert rollback.digests is not None
        if names := rollback.digests.differing(self._hash_model()):
            raise FencedError(
                f"{self._log.url!r} was rolled back to seq {rollback.rolls_back_to}, and the "
                f"model has other values of {names[0]!r}, which may be what was rolled back. So "
                "nothing is published. Restore the model with Replica(model, url).sync() and "
                "publish before training it, or pass override_rollback=True if its weights are "
                "known to be good."
            )
        self._cleared = state

    def _rollback_at_head(self) -> Commit | None:
        """Return the rollback at the head, if any, looking past deltas that change nothing."""
        listing = self._log.listing()
        planner = Planner(self._log, listing)
        for seq, folder in reversed(listing.as_written()):
            commit = planner.record(seq, folder)
            if not isinstance(commit, Commit):
                continue
            if commit.rolls_back_to is not None and commit.digests is not None:
                return commit
            if folder == COMMITS and (commit.kind == "snapshot" or commit.files):
                return None
        return None
