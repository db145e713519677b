"""``StatefulObjects``: those of ``training_state``, and what the model keeps for training."""

from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchrec.optim import KeyedOptimizer
from torchrec.optim.fused import FusedOptimizer

from rowdelta._compat import torchrec_optim
from rowdelta._utils.arguments import check_type
from rowdelta.errors import ArgumentError
from rowdelta.model.adapters.wrappers import unwrap
from rowdelta.model.view import ModelView
from rowdelta.trainer_state.adapters.base import StateAdapter, path
from rowdelta.trainer_state.adapters.fused import FusedOptimizerAdapter
from rowdelta.trainer_state.adapters.id_maps import IdMapAdapter
from rowdelta.trainer_state.adapters.objects import (
    ObjectAdapter,
    SchedulerAdapter,
    accessors_of,
    is_generator,
)
from rowdelta.trainer_state.adapters.optimizers import OptimizerAdapter, counters_of
from rowdelta.trainer_state.adapters.parameters import ParameterIndex, has_stock_state, leaves_of

MAX_OBJECTS = 256
MAX_NAME_LENGTH = 100
MODEL = "(model)"  # the name of the state that the model holds itself


class NamedAdapter(NamedTuple):
    """An adapter for the object ``name``. The names of its entries and tables follow ``prefix``."""

    name: str
    prefix: str
    adapter: StateAdapter


class StatefulObjects:
    """A checked ``training_state``, and the optimizers and id maps that the model holds itself.

    Those are saved under ``MODEL`` whether they are passed or not, so passing one changes nothing.

    Raises:
        ArgumentError: A name or an object is not acceptable.
    """

    def __init__(self, objects: Mapping[str, Any], view: ModelView) -> None:
        check_type("training_state", objects, Mapping, "a dict of optimizers and other objects")
        if len(objects) > MAX_OBJECTS:
            raise ArgumentError(f"training_state takes at most {MAX_OBJECTS} objects")
        for name, value in objects.items():
            _check_object(name, value)
        self.view = view
        # Generators are saved and loaded last, since another object may draw from one meanwhile.
        self.objects = dict(sorted(objects.items(), key=lambda item: is_generator(item[1])))
        held = set(_held_optimizers(view))
        # The names of the objects that have any state apart from the model's.
        self.names = tuple(n for n, value in objects.items() if not self._is_in_model(value, held))

    def may_differ_by_rank(self) -> list[str]:
        """Return the names of the objects that data-parallel ranks need not have alike."""
        alike = Optimizer | LRScheduler
        return [name for name in self.names if not isinstance(self.objects[name], alike)]

    def adapters(self) -> list[NamedAdapter]:
        """Return adapters for the objects as they are now: an optimizer may have gained a group."""
        index, held = ParameterIndex(self.view), _held_optimizers(self.view)
        adapters = list(self._model_adapters(index, held))
        for name, value in self.objects.items():
            if name in self.names:
                for adapter in _adapters_for(value, index, held):
                    adapters.append(NamedAdapter(name, f"{path(name)}/", adapter))
        return adapters

    def _model_adapters(
        self, index: ParameterIndex, held: Mapping[Optimizer, str]
    ) -> Iterator[NamedAdapter]:
        """Yield adapters for what the model holds, each named after any object that covers it."""
        owners: dict[Any, str] = {}  # by optimizer and by kernel
        for name, value in self.objects.items():
            for leaf in leaves_of(value) if isinstance(value, Optimizer) else ():
                owners[leaf] = owners[index.kernel_of(leaf)] = name
        for optimizer, prefix in held.items():
            for adapter in _adapters_for(optimizer, index, held=()):
                yield NamedAdapter(owners.get(optimizer, MODEL), prefix, adapter)
        for kernel, shards in index.kernels.items():
            yield NamedAdapter(
                owners.get(kernel, MODEL), f"{MODEL}/", FusedOptimizerAdapter(kernel, shards)
            )
        tables = [table for table in self.view.tables.values() if table.shards]
        by_map = {table.id_map.module: table for table in reversed(tables) if table.id_map}
        for table in by_map.values():
            yield NamedAdapter(MODEL, f"{MODEL}/", IdMapAdapter(table))

    def _is_in_model(self, value: Any, held: Container[Optimizer]) -> bool:
        if isinstance(value, nn.Module):
            return unwrap(value) is self.view.root
        if not isinstance(value, Optimizer) or counters_of(value):
            return False
        return all(leaf in held or not leaf.param_groups for leaf in leaves_of(value))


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


def _held_optimizers(view: ModelView) -> dict[Optimizer, str]:
    """Return the model's fused and in-backward optimizers, each with the prefix of its entries."""
    held: dict[Optimizer, str] = {}
    for where in view.collections:
        fused = getattr(view.modules[where], "fused_optimizer", None)
        fused = fused() if callable(fused) else fused  # a method, unless the module is sharded
        if isinstance(fused, Optimizer):
            held |= {leaf: f"{MODEL}/" for leaf in leaves_of(fused) if leaf.param_groups}
    for name, parameter in view.root.named_parameters():
        for number, optimizer in enumerate(torchrec_optim.in_backward_optimizers(parameter)):
            if not isinstance(optimizer, FusedOptimizer):  # that is only a view of the kernel's
                held[optimizer] = f"{path(MODEL, f'{name} in backward {number}')}/"
    return held


def _adapters_for(
    value: Any, index: ParameterIndex, held: Container[Optimizer]
) -> Iterator[StateAdapter]:
    """Yield an object's adapters. They leave out the optimizers that are ``held`` by the model."""
    if isinstance(value, LRScheduler):
        yield SchedulerAdapter(value, index.groups_of(value.optimizer))
        return
    if not isinstance(value, Optimizer):
        yield ObjectAdapter(accessors_of(value))
        return
    groups = []
    for group in index.groups_of(value):
        if group.optimizer in held:
            continue
        if has_stock_state(group.optimizer):
            groups.append(group)
        elif isinstance(group.optimizer, KeyedOptimizer):  # its state_dict lacks the groups
            groups.append(group._replace(parameters=[]))
    opaque = [leaf for leaf in leaves_of(value) if leaf not in held and not has_stock_state(leaf)]
    for number, leaf in enumerate(opaque, start=1):
        yield ObjectAdapter(accessors_of(leaf), path("optimizer", str(number)))
    yield OptimizerAdapter(value, groups)
