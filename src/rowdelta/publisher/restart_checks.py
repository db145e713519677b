"""Refuses a trainer's first commit if that would undo a rollback, or wipe out training state."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from rowdelta._utils.ranks import Ranks
from rowdelta.errors import ArgumentError, FencedError
from rowdelta.log.admin.maintenance import rollback_at_head
from rowdelta.log.format.records import Commit, Digests, digests_after, lineage_of
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage.log import Log
from rowdelta.publisher.state_copier import TrainingStateCopier
from rowdelta.tracking.consumer import Consumer
from rowdelta.trainer_state.origins import origins
from rowdelta.types import Position

_WAY_OUT = "or pass overwrite_training_state=True to replace it"


@dataclass(eq=False)
class RestartChecks:
    """Compares a trainer with the head of its log. Its methods are collective.

    A trainer is judged as it was when its Publisher was made, since it may be trained before it
    first publishes.

    Attributes:
        hash_model: Returns the digests of the whole model, and keeps its rows' hashes.
    """

    log: Log
    consumer: Consumer
    ranks: Ranks
    hash_model: Callable[[], Digests]
    state_copier: TrainingStateCopier | None
    override_rollback: bool
    overwrite_training_state: bool
    _cleared: tuple[Position, int] | None = None  # a checked rollback, and the count of loads
    _initial: tuple[Digests, Digests] | None = None  # of the model and of its training state

    def note_start(self, resumes: bool) -> None:
        """Hash a trainer that may have a state of the log, before it is trained.

        A resume then finds that state by its digests, and need not download the tables.
        """
        is_restored = any(self.ranks.gather(self.consumer.view.root in origins))
        hash_once = functools.cache(self.hash_model)
        if self.state_copier is not None and self._head_with_state() is not None:
            self._initial = hash_once(), self.state_copier.hash_state()
        elif resumes and is_restored:
            hash_once()
        self._check_rollback(hash_once)

    def check(self) -> None:
        self._check_rollback(self.hash_model)
        self._check_training_state()

    def _check_rollback(self, hash_model: Callable[[], Digests]) -> None:
        """Raise FencedError if the first commit would bring back weights that were rolled back.

        The model must have the restored weights when the Publisher is made, or else at its first
        publish. In between it may be trained, but not loaded.
        """
        if self.override_rollback:
            return
        rollback = self.ranks.on_rank0(lambda: rollback_at_head(self.log))
        if rollback is None:
            return
        loads = sum(tracked.loads for tracked in self.consumer.tables.values())
        state = rollback.position, sum(self.ranks.gather(loads))
        if state == self._cleared:
            return
        assert rollback.digests is not None
        if names := rollback.digests.differing(hash_model()):
            arguments = "" if rollback.training_state is None else ", training_state=..."
            raise FencedError(
                f"{self.log.url!r} was rolled back to seq {rollback.rolls_back_to}, and the "
                f"model has other values of {names[0]!r}, which may be what was rolled back. So "
                f"nothing is published. Call rowdelta.restore(model, url{arguments}) before making "
                "the Publisher, or pass override_rollback=True if the weights are known to be good."
            )
        self._cleared = state

    def _check_training_state(self) -> None:
        """Raise ArgumentError if the first commit would replace a state that nobody has loaded."""
        head = None if self.overwrite_training_state else self._head_with_state()
        if head is None:
            return
        assert head.training_state is not None
        has = f"{self.log.url!r} has the training state {list(head.training_state.names)}"
        if self.state_copier is None:
            raise ArgumentError(
                f"{has}, and this Publisher has none, so nothing is published. Pass "
                f"training_state= to it and to rowdelta.restore, {_WAY_OUT}."
            )
        if not self.ranks.on_rank0(lambda: self._is_restored(head) or self._began_as(head)):
            raise ArgumentError(
                f"{has}, which this trainer has not restored, so nothing is published. Call "
                f"rowdelta.restore(model, url, training_state=...) first, {_WAY_OUT}."
            )
        if dropped := sorted(set(head.training_state.names) - set(self.state_copier.state.names)):
            raise ArgumentError(
                f"{has}, and this Publisher's lacks {dropped}, so nothing is published. Add what "
                f"is missing to training_state, {_WAY_OUT}."
            )

    def _head_with_state(self) -> Commit | None:
        """Return the newest commit that can be read, if it has training state."""

        def read() -> Commit | None:
            head = Planner(self.log, self.log.listing()).newest_commit()
            return None if head is None or head.training_state is None else head

        return self.ranks.on_rank0(read)

    def _is_restored(self, head: Commit) -> bool:
        """Return whether the trainer's state comes from some commit of this log."""
        origin = origins.get(self.consumer.view.root)
        assert self.state_copier is not None
        if origin is None or not origin.covers(self.state_copier.state.objects):
            return False
        if lineage_of(origin.position.run_id) == lineage_of(head.run_id):
            return True
        commit = Planner(self.log, self.log.listing()).record(origin.position.seq)
        return isinstance(commit, Commit) and commit.position == origin.position

    def _began_as(self, head: Commit) -> bool:
        """Return whether the trainer has got the head's very state by some other way."""
        recorded = digests_after(Planner(self.log, self.log.listing()).plan(head.seq).commits)
        if self._initial is None or recorded is None or head.training_state is None:
            return False
        model, state = self._initial
        return not recorded.differing(model) and not head.training_state.digests.differing(state)
