"""``TrainerState``: the objects of ``training_state``, and what the model keeps for training."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchrec.optim.fused import FusedOptimizer

from rowdelta._compat import torchrec_optim
from rowdelta._utils.arguments import check_type
from rowdelta.errors import ArgumentError
from rowdelta.model.adapters.wrappers import unwrap
from rowdelta.model.view import ModelView
from rowdelta.specs import Position
from rowdelta.trainer_state.adapters.base import StateAdapter, path
from rowdelta.trainer_state.adapters.fused import KernelAdapter
from rowdelta.trainer_state.adapters.id_maps import IdMapAdapter
from rowdelta.trainer_state.adapters.objects import ObjectAdapter, SchedulerAdapter, accessors_of
from rowdelta.trainer_state.adapters.optimizers import OptimizerAdapter
from rowdelta.trainer_state.adapters.parameters import ParameterIndex, has_stock_state, leaves_of

MAX_OBJECTS = 256
MAX_NAME_LENGTH = 100
MODEL = "(model)"  # the name of the state that the model holds, and that no given object covers


class NamedAdapter(NamedTuple):
    """An adapter for the object ``name``. The names of its entries and tables follow ``prefix``."""

    name: str
    prefix: str
    adapter: StateAdapter


class Origin(NamedTuple):
    """The commit that a model has last been restored from, or has published with its state."""

    position: Position
    has_training_state: bool


origins: weakref.WeakKeyDictionary[nn.Module, Origin] = weakref.WeakKeyDictionary()  # by root


class TrainerState:
    """A checked ``training_state``. It holds the objects, and reads nothing from them itself.

    Raises:
        ArgumentError: A name or an object is not acceptable.
    """

    def __init__(self, objects: Mapping[str, Any], view: ModelView) -> None:
        check_type("training_state", objects, Mapping, "a dict of optimizers and other objects")
        if len(objects) > MAX_OBJECTS:
            raise ArgumentError(f"training_state takes at most {MAX_OBJECTS} objects")
        self.view = view
        self._objects = {}
        for name, value in objects.items():
            _check_object(name, value)
            is_the_model = isinstance(value, nn.Module) and unwrap(value) is view.root
            if not is_the_model:  # which every commit holds anyway
                self._objects[name] = value

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._objects)

    def may_differ_by_rank(self) -> list[str]:
        """Return the names of the objects that data-parallel ranks need not have alike."""
        alike = Optimizer | LRScheduler
        return [name for name, value in self._objects.items() if not isinstance(value, alike)]

    def adapters(self) -> list[NamedAdapter]:
        """Return adapters for the objects as they are now: an optimizer may have gained a group."""
        index = ParameterIndex(self.view)
        covered: set[int] = set()  # the ids of the optimizers and kernels that have an adapter
        adapters = []
        for name, value in self._objects.items():
            for adapter in _adapters_for(value, index, covered):
                adapters.append(NamedAdapter(name, f"{path(name)}/", adapter))
        for place, adapter in self._model_adapters(index, covered):
            adapters.append(NamedAdapter(MODEL, f"{path(MODEL, *place)}/", adapter))
        return adapters

    def _model_adapters(
        self, index: ParameterIndex, covered: set[int]
    ) -> Iterator[tuple[list[str], StateAdapter]]:
        """Yield adapters for fused and in-backward optimizers, and for managed collision."""
        for kernel, shards in index.kernels.items():
            if id(kernel) not in covered:
                yield [], KernelAdapter(kernel, shards)
        for name, parameter in self.view.root.named_parameters():
            for number, optimizer in enumerate(torchrec_optim.in_backward_optimizers(parameter)):
                if id(optimizer) not in covered and not isinstance(optimizer, FusedOptimizer):
                    for adapter in _adapters_for(optimizer, index, covered):
                        yield [f"{name} in backward {number}"], adapter
        tables = [table for table in self.view.tables.values() if table.shards]
        by_map = {table.id_map.module: table for table in reversed(tables) if table.id_map}
        for table in by_map.values():
            yield [], IdMapAdapter(table)


def group_of(view: ModelView, process_group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """Return the ranks that publish or restore a model together, if there are several."""
    check_type("process_group", process_group, dist.ProcessGroup | None, "a process group")
    if view.group is None or process_group is None:
        return view.group or process_group
    if dist.get_process_group_ranks(process_group) != dist.get_process_group_ranks(view.group):
        raise ArgumentError("process_group must be the one that the model is sharded over")
    return view.group


def _check_object(name: str, value: object) -> None:
    check_type("each key of training_state", name, str, "a string")
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()) or name == MODEL:
        raise ArgumentError(
            f"a key of training_state must be 1 to {MAX_NAME_LENGTH} printable characters other "
            f"than {MODEL!r}, not {name[: MAX_NAME_LENGTH + 1]!r}"
        )
    if isinstance(value, type) or accessors_of(value) is None:
        raise ArgumentError(
            f"training_state[{name!r}] must be a random generator, or have state_dict() and "
            f"load_state_dict(), and is a {type(value).__name__}. Pass the object, and not its "
            "state; a step count belongs in publish(metadata=)."
        )


def _adapters_for(value: Any, index: ParameterIndex, covered: set[int]) -> Iterator[StateAdapter]:
    if isinstance(value, LRScheduler):
        yield SchedulerAdapter(value, index.groups_of(value.optimizer))
    elif isinstance(value, Optimizer) and has_stock_state(value):
        yield from _optimizer_adapters(value, index, covered)
    else:
        accessors = accessors_of(value)
        assert accessors is not None
        yield ObjectAdapter(accessors)


def _optimizer_adapters(
    optimizer: Optimizer, index: ParameterIndex, covered: set[int]
) -> Iterator[StateAdapter]:
    groups = index.groups_of(optimizer)
    yield OptimizerAdapter(optimizer, [g for g in groups if has_stock_state(g.optimizer)])
    leaves = leaves_of(optimizer)
    covered.update(map(id, leaves))
    for number, leaf in enumerate(leaf for leaf in leaves if not has_stock_state(leaf)):
        yield ObjectAdapter((leaf.state_dict, leaf.load_state_dict), path("optimizer", str(number)))
    for kernel in filter(None, map(index.kernel_of, leaves)):
        if id(kernel) not in covered:
            covered.add(id(kernel))
            yield KernelAdapter(kernel, index.kernels[kernel])
