"""``ReplicaStatus``: how fresh a replica is."""

from typing import Any, NamedTuple

from rowdelta.types import Position


class _Fields(NamedTuple):
    """What a status unpacks to."""

    position: Position | None
    lag: int
    age: float | None
    last_error: Exception | None


class ReplicaStatus(_Fields):
    """How fresh a replica is. It is a named tuple of the first four attributes.

    Attributes:
        position: That of the served state, or None before the first commit is applied.
        lag: The commits not yet applied, up to the head or the channel, as of the last look.
        age: The seconds since the served state was committed.
        last_error: What the last sync raised, or None if it succeeded. A sync that hangs, a missing
            channel, and an audit that has found damage show here too.
        metadata: What the trainer passed to ``publish`` with the served state, or None.
    """

    metadata: dict[str, Any] | None = None

    @property
    def ready(self) -> bool:
        """Whether the target holds a state that was published."""
        return self.position is not None

    def __repr__(self) -> str:
        return f"{super().__repr__().removesuffix(')')}, metadata={self.metadata!r})"
