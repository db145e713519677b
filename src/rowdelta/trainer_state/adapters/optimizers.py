"""Saves and loads torch's optimizers, and TorchRec's wrappers around them, by parameter name.

It reads ``state`` and ``param_groups`` and not ``state_dict``, which in TorchRec leaves out the
groups, and loads only into an optimizer that has stepped.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer
from torchrec.optim import KeyedOptimizer, RowWiseAdagrad

from rowdelta._compat import torchrec_optim
from rowdelta.errors import DeltaError
from rowdelta.trainer_state.adapters.base import (
    Entries,
    PendingLoad,
    RowState,
    StateAdapter,
    as_matrix,
    path,
)
from rowdelta.trainer_state.adapters.parameters import (
    OptimizerParam,
    ParamGroup,
    has_stock_state,
    optimizers_in,
)
from rowdelta.trainer_state.format.values import agreed_value
from rowdelta.types import dtype_name, dtype_named

# The steps that leave the state of a row without a gradient as it is. A subclass with a step of its
# own is not among them.
_SPARSE_STEPS = {
    inspect.unwrap(cls.step) for cls in (optim.Adagrad, optim.SparseAdam, RowWiseAdagrad)
}
_NOT_SETTINGS = ("params", "param_names")


class OptimizerAdapter(StateAdapter):
    """Saves an optimizer's state and the settings of its groups, by parameter name.

    Args:
        groups: Those of its groups to save.
    """

    def __init__(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        self._optimizer = optimizer
        self._groups = groups
        self._counters = counters_of(optimizer)

    def entry_names(self) -> list[str]:
        names = list(self._counters)
        for group in self._groups:
            names += [path("group", name) for name in group.names]
            names += [path("state", name) for p in group.parameters for name in p.names]
        return names

    def save(self) -> tuple[Entries, list[RowState]]:
        entries: Entries = {name: state.get(key) for name, (state, key) in self._counters.items()}
        rows: list[RowState] = []
        for group in self._groups:
            settings = {k: value for k, value in group.settings.items() if k not in _NOT_SETTINGS}
            state = group.optimizer.state  # some optimizers keep more there, under strings
            other = {key: value for key, value in state.items() if not isinstance(key, Tensor)}
            kind = type(group.optimizer).__name__
            entry = {"optimizer": kind, "settings": settings, "other": other}
            entries |= {path("group", name): entry for name in group.names}
            for parameter in group.parameters:
                entry, its_rows = _save_parameter(group.optimizer, parameter)
                entries |= {path("state", name): entry for name in parameter.names}
                rows += its_rows
        return entries, rows

    def prepare_load(self, saved: Mapping[str, Any]) -> PendingLoad:
        groups = [(group, _saved_group(group, saved)) for group in self._groups if group.names]
        states, rows = [], []
        for group in self._groups:
            for parameter in group.parameters:
                entry = agreed_value(saved, [path("state", name) for name in parameter.names])
                state, its_rows = _prepare_parameter(group, parameter, entry)
                states.append((group.optimizer, parameter, state, entry.get("value")))
                rows += its_rows

        def finish() -> None:
            for name, (own_state, key) in self._counters.items():
                own_state.pop(key, None)
                if saved[name] is not None:
                    own_state[key] = saved[name]
            for optimizer, parameter, state, value in states:
                _load_parameter(optimizer, parameter, state, value)
            for inner in optimizers_in(self._optimizer):
                torchrec_optim.run_own_post_load(inner)  # first, since it may set learning rates
            for group, entry in groups:
                for key, value in entry["other"].items():
                    group.optimizer.state[key] = value
                for key, value in entry["settings"].items():
                    group.settings[key] = _into(group.settings.get(key), value)

        return PendingLoad(rows, finish)


def counters_of(optimizer: Optimizer) -> dict[str, tuple[Any, Any]]:
    """Find where TorchRec's wrappers count steps, as under a parameter that is in no group.

    Returns:
        By the name of its entry, the dict that holds each count, and its key there.
    """
    seen = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    places: list[tuple[Any, Any]] = []
    for inner in filter(has_stock_state, optimizers_in(optimizer)):
        places += [(vars(inner), name) for name in torchrec_optim.step_counters(inner)]
        if isinstance(inner, KeyedOptimizer) and not isinstance(inner, torchrec_optim.COMBINING):
            extra = [parameter for parameter in inner.params.values() if id(parameter) not in seen]
            seen.update(map(id, extra))
            places += [(inner.state, parameter) for parameter in extra]
    return {path("counter", str(number)): place for number, place in enumerate(places, start=1)}


def _saved_group(group: ParamGroup, saved: Mapping[str, Any]) -> dict[str, Any]:
    entry = agreed_value(saved, [path("group", name) for name in group.names])
    ours = type(group.optimizer).__name__
    if entry["optimizer"] != ours:
        raise DeltaError(
            f"{group.names[0]!r} was trained by {entry['optimizer']}, and now is by {ours}"
        )
    return entry


def _save_parameter(
    optimizer: Optimizer, parameter: OptimizerParam
) -> tuple[dict[str, Any], list[RowState]]:
    """Split a parameter's state into what goes by row, and an entry that describes the whole."""
    state, by_row, rows = {}, {}, []
    for key, value in optimizer.state.get(parameter.tensor, {}).items():
        if its_rows := _rows_of(optimizer, parameter, key, value):
            shape = None if its_rows[0].is_per_column else list(value.shape[1:])
            by_row[key] = {"dtype": dtype_name(value), "row_shape": shape}
            rows += its_rows
        else:
            state[key] = value
    entry = {"dtype": dtype_name(parameter.tensor), "state": state, "by_row": by_row}
    if not parameter.is_in_model:
        entry["value"] = parameter.tensor
    return entry, rows


def _rows_of(
    optimizer: Optimizer, parameter: OptimizerParam, key: Any, value: Any
) -> list[RowState]:
    """Cut one tensor of a parameter's state into shards, if it has values for each row."""
    is_tensor = isinstance(value, Tensor) and not torchrec_optim.is_distributed(value)
    if not (parameter.shards and isinstance(key, str) and is_tensor):
        return []
    matrix, tensor = as_matrix(value), parameter.tensor
    is_per_column = value.shape == tensor.shape and value.is_floating_point()
    are_rows_alike = all(tensor.shape[1:] == (part.shard.cols,) for part in parameter.shards)
    if matrix is None or not (is_per_column or (are_rows_alike and len(value) == len(tensor))):
        return []
    is_sparse = inspect.unwrap(type(optimizer).step) in _SPARSE_STEPS
    key += parameter.names[0].removeprefix(parameter.shards[0].table.fqn)  # any number that it has
    rows = []
    for table, shard, start in parameter.shards:
        if is_per_column:
            values = matrix.view(-1)[start:][: shard.rows * shard.cols].view(shard.rows, shard.cols)
        else:
            values = matrix[start // shard.cols :][: shard.rows]
        rows.append(RowState(key, table, shard, values, is_per_column, is_sparse, optimizer))
    return rows


def _prepare_parameter(
    group: ParamGroup, parameter: OptimizerParam, entry: Mapping[str, Any]
) -> tuple[dict[str, Any], list[RowState]]:
    """Return the state that a parameter will have. Its rows go into the present tensors, if any."""
    tensor, name = parameter.tensor, parameter.names[0]
    if entry["dtype"] != dtype_name(tensor):
        raise DeltaError(f"{name!r} was {entry['dtype']}, and now is {dtype_name(tensor)}")
    if "value" in entry and entry["value"].shape != tensor.shape:
        raise DeltaError(f"its parameter {name!r}, which is not in the model, has another shape")
    present = group.optimizer.state.get(tensor, {})
    state, rows = dict(entry["state"]), []
    for key, value in state.items():
        # torch keeps step counts on the host, unless its kernels read them.
        is_on_host = key == "step" and not (
            group.settings.get("capturable") or group.settings.get("fused")
        )
        if isinstance(value, Tensor):
            state[key] = value.to("cpu" if is_on_host else tensor.device)
    for key, form in entry["by_row"].items():
        shape = tensor.shape if form["row_shape"] is None else (len(tensor), *form["row_shape"])
        dtype, value = dtype_named(form["dtype"]), present.get(key)
        if not _is_like(value, shape, dtype) or not value.is_contiguous():
            value = torch.empty(shape, dtype=dtype, device=tensor.device)
        its_rows = _rows_of(group.optimizer, parameter, key, value)
        if not its_rows:
            raise DeltaError(f"the {key!r} of {name!r} has no meaning for its present shards")
        state[key] = value
        rows += its_rows
    return state, rows


def _load_parameter(
    optimizer: Optimizer, parameter: OptimizerParam, state: dict[str, Any], value: Tensor | None
) -> None:
    present = optimizer.state.get(parameter.tensor, {})
    state = {key: _into(present.get(key), saved) for key, saved in state.items()}
    present.clear()  # the same dict stays, since a wrapper may have it too
    present.update(state)
    if state:
        optimizer.state[parameter.tensor] = present
    else:
        optimizer.state.pop(parameter.tensor, None)
    if value is not None:
        parameter.tensor.detach().copy_(value)


def _into(present: Any, saved: Any) -> Any:
    """Return the saved value, in the present tensor if it fits: a CUDA graph may hold that one."""
    is_dense = isinstance(saved, Tensor) and not saved.is_sparse
    if present is saved or not (is_dense and _is_like(present, saved.shape, saved.dtype)):
        return saved
    present.detach().copy_(saved)
    return present


def _is_like(value: Any, shape: Sequence[int], dtype: torch.dtype) -> bool:
    is_dense = isinstance(value, Tensor) and not value.is_sparse
    return is_dense and value.shape == shape and value.dtype == dtype
