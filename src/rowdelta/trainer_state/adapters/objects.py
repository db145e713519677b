"""Saves and loads an object through its own methods: a scheduler, a generator or anything else."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rowdelta._compat import torchrec_optim
from rowdelta.errors import DeltaError
from rowdelta.trainer_state.adapters.base import Entries, PendingLoad, RowState, StateAdapter, path
from rowdelta.trainer_state.adapters.parameters import Group
from rowdelta.trainer_state.format.values import agreed_value

_WHOLE = "state_dict"
_GROUP_LIST = "rowdelta: list by group"  # the key of a dict that stands for one

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]  # get and set an object's state


class ObjectAdapter(StateAdapter):
    """Saves an object's whole state in one entry."""

    is_opaque = True

    def __init__(self, accessors: Accessors, entry_name: str = _WHOLE) -> None:
        self._get, self._set = accessors
        self._entry_name = entry_name

    def entry_names(self) -> list[str]:
        return [self._entry_name]

    def save(self) -> tuple[Entries, list[RowState]]:
        return {self._entry_name: self._get()}, []

    def prepare_load(self, saved: Mapping[str, Any]) -> PendingLoad:
        return PendingLoad([], lambda: self._set(saved[self._entry_name]))


class SchedulerAdapter(StateAdapter):
    """Saves a scheduler's values for each group by parameter name.

    A fused optimizer has a group for each kernel, so its groups depend on the rank and the plan.
    """

    is_opaque = True

    def __init__(self, scheduler: Any, groups: Sequence[Group]) -> None:
        self._scheduler = scheduler
        self._names = [[path("group", name) for name in group.names] for group in groups]

    def entry_names(self) -> list[str]:
        return [_WHOLE, *(name for names in self._names for name in names)]

    def save(self) -> tuple[Entries, list[RowState]]:
        shared, lists = self._split()
        entries: Entries = {_WHOLE: (type(self._scheduler).__name__, shared)}
        for index, names in enumerate(self._names):
            entries |= {name: [values[index] for values in lists] for name in names}
        return entries, []

    def prepare_load(self, saved: Mapping[str, Any]) -> PendingLoad:
        (kind, shared), ours = saved[_WHOLE], type(self._scheduler).__name__
        if kind != ours:
            raise DeltaError(f"it was a {kind}, and now is a {ours}")
        _, present = self._split()
        by_group = [  # a group that has no parameter on this rank stays as it is
            agreed_value(saved, names) if names else [values[index] for values in present]
            for index, names in enumerate(self._names)
        ]

        def joined(key: Any, value: Any) -> Any:
            is_list = isinstance(value, dict) and _GROUP_LIST in value
            return [values[value[_GROUP_LIST]] for values in by_group] if is_list else None

        return PendingLoad([], lambda: self._scheduler.load_state_dict(_replaced(shared, joined)))

    def _split(self) -> tuple[Any, list[list[Any]]]:
        """Return the scheduler's state without its lists by group, and those lists."""
        lists: list[list[Any]] = []

        def taken_out(key: Any, value: Any) -> Any:
            is_list = isinstance(value, list) and len(value) == len(self._names)
            if not (is_list and str(key).endswith(torchrec_optim.SCHEDULER_LIST_ENDINGS)):
                return None
            lists.append(value)
            return {_GROUP_LIST: len(lists) - 1}

        return _replaced(self._scheduler.state_dict(), taken_out), lists


def accessors_of(value: Any) -> Accessors | None:
    """Return the functions that get and set an object's state, or None if it has none."""
    if all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict")):
        return value.state_dict, value.load_state_dict
    if value is np.random or isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state, value.set_state
    if value is random or isinstance(value, random.Random):
        return value.getstate, value.setstate
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return None


def _replaced(state: Any, replacement: Callable[[Any, Any], Any]) -> Any:
    """Copy nested dicts and lists, with each value for which ``replacement`` gives another."""
    if type(state) is list:
        return [_replaced(item, replacement) for item in state]
    if type(state) is not dict:
        return state
    copy = {}
    for key, value in state.items():
        other = replacement(key, value)
        copy[key] = _replaced(value, replacement) if other is None else other
    return copy
