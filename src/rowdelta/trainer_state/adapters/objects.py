"""Saves and loads an object through its own methods: a scheduler, a generator or anything else."""

import copy
import functools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torchrec.optim import KeyedOptimizer

from rowdelta._compat import torchrec_optim
from rowdelta.errors import DeltaError
from rowdelta.trainer_state.adapters.base import Entries, PendingLoad, RowState, StateAdapter, path
from rowdelta.trainer_state.adapters.parameters import ParamGroup
from rowdelta.trainer_state.format.values import agreed_value

_WHOLE = "state_dict"
_GROUP_LIST = "rowdelta: list by group"  # the key of a dict that stands for one

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]  # get and set an object's state


class ObjectAdapter(StateAdapter):
    """Saves an object's whole state in one entry."""

    is_opaque = True

    def __init__(self, accessors: Accessors | None, entry_name: str = _WHOLE) -> None:
        assert accessors is not None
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

    def __init__(self, scheduler: Any, groups: Sequence[ParamGroup]) -> None:
        self._scheduler = scheduler
        self._names = [[path("group", name) for name in group.names] for group in groups]

    def entry_names(self) -> list[str]:
        return [_WHOLE, *(name for names in self._names for name in names)]

    def save(self) -> tuple[Entries, list[RowState]]:
        shared, lists = self._split()
        entries: Entries = {_WHOLE: (torchrec_optim.scheduler_kind(self._scheduler), shared)}
        for index, names in enumerate(self._names):
            entries |= {name: [values[index] for values in lists] for name in names}
        return entries, []

    def prepare_load(self, saved: Mapping[str, Any]) -> PendingLoad:
        (kind, shared), ours = saved[_WHOLE], torchrec_optim.scheduler_kind(self._scheduler)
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
    if isinstance(value, Optimizer):
        return value.state_dict, functools.partial(_load_optimizer, value)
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


def is_generator(value: Any) -> bool:
    """Return whether a value that has ``accessors_of`` is a random generator."""
    return not hasattr(value, "load_state_dict")


def _load_optimizer(optimizer: Optimizer, saved: Any) -> None:
    """Load an optimizer that has methods or hooks of its own for that."""
    state, groups = vars(optimizer).get("state"), vars(optimizer).get("param_groups")
    if isinstance(optimizer, KeyedOptimizer) and state is not None and "state" in saved:
        # TorchRec loads only into state that exists, so give each parameter some, or none.
        for key, parameter in optimizer.params.items():
            if key not in saved["state"]:
                state.pop(parameter, None)
            elif not state.get(parameter):
                state[parameter] = copy.deepcopy(saved["state"][key])
    optimizer.load_state_dict(saved)
    # torch's method makes new containers, but a wrapper around the optimizer has the old ones.
    if state is not None and groups is not None:
        pairs = [(state, optimizer.state), *zip(groups, optimizer.param_groups, strict=True)]
        for old, new in pairs:
            if old is not new:
                old.clear()
                old.update(new)
        optimizer.state, optimizer.param_groups = state, groups


def _replaced(state: Any, replacement: Callable[[Any, Any], Any]) -> Any:
    """Copy nested dicts and lists, with each value for which ``replacement`` gives another."""
    if type(state) is list:
        return [_replaced(item, replacement) for item in state]
    if type(state) is not dict:
        return state
    result = {}
    for key, value in state.items():
        other = replacement(key, value)
        result[key] = _replaced(value, replacement) if other is None else other
    return result
