"""Gives a model that was rebuilt whole, and each copy of it, the tracker that a Program has.

The model is an instance of its own class, so the methods that copying and pickling call are set on
the instance.
"""

import functools
from typing import Any, cast

from torch import nn

from rowdelta.ir.runtime.program import Program, TrackingOptions
from rowdelta.tracking.tracker import track, tracker_of


def as_program(root: nn.Module, options: TrackingOptions) -> Program:
    """Give ``root`` a ``tracker`` that records from its next call, and return it."""
    tracker = tracker_of(root)  # a shallow copy shares its original's
    if tracker is None or tracker.is_stale:
        tracker = track(root, **options)
    vars(root).update(tracker=tracker, __reduce_ex__=functools.partial(_reduce, root, options))
    return cast(Program, root)


def _reduce(root: nn.Module, options: TrackingOptions, protocol: int) -> tuple[Any, ...]:
    state = dict(root.__getstate__())
    del state["__reduce_ex__"]
    tracker = state.pop("tracker")
    if not tracker.is_stale and tracker_of(root) is not tracker:  # it was detached
        return _new_root, (type(root), None), state
    return _new_root, (type(root), options | {"consumers": tracker.consumers}), state


def _new_root(cls: type[nn.Module], options: TrackingOptions | None) -> nn.Module:
    """Make an empty model for unpickling. Its state refers to it, and so is set afterwards."""
    root = cls.__new__(cls)
    if options is not None:
        vars(root)["__setstate__"] = functools.partial(_restore, root, options)
    return root


def _restore(root: nn.Module, options: TrackingOptions, state: dict[str, Any]) -> None:
    del vars(root)["__setstate__"]
    root.__setstate__(state)
    as_program(root, options)
