"""Remembers where each trainer in this process has its state from, for its next Publisher."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from rowdelta.specs import Position


class StateOrigin(NamedTuple):
    """The commit that a model has last been restored from, or has published with its state.

    Attributes:
        has_metadata: Whether the commit says which step it is of.
        optimizers: Those that got or gave its training state, by name. None if only the model did.
    """

    position: Position
    has_metadata: bool
    optimizers: Mapping[str, weakref.ref[Optimizer]] | None

    def covers(self, objects: Mapping[str, Any]) -> bool:
        """Return whether the training state was restored, and into these very optimizers."""
        if self.optimizers is None:
            return False
        return all(ref() is objects[n] for n, ref in self.optimizers.items() if n in objects)


origins: weakref.WeakKeyDictionary[nn.Module, StateOrigin] = weakref.WeakKeyDictionary()  # by root


def note_origin(
    root: nn.Module, position: Position, metadata: object, objects: Mapping[str, Any] | None
) -> None:
    optimizers = None
    if objects is not None:
        optimizers = {n: weakref.ref(o) for n, o in objects.items() if isinstance(o, Optimizer)}
    origins[root] = StateOrigin(position, metadata is not None, optimizers)
