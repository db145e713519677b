"""Marks the rows that an optimizer step moves, for every optimizer in the process.

Lookups alone miss updates: a read may fall between forward and step, gradients may be accumulated
or all-reduced, and momentum moves rows long after their lookup. So the rows are worked out from the
gradient and the optimizer's state just before the step, and marked just after it.
"""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torchrec.optim import KeyedOptimizer, RowWiseAdagrad

from rowdelta.errors import RowDeltaWarning
from rowdelta.ops.rowset import nonzero_rows
from rowdelta.tracking.tables import Shard
from rowdelta.tracking.watched import Watched


class _Rule(NamedTuple):
    """The keys of an optimizer's state that matter here."""

    accumulator: str | None  # what the momentum modes read
    carry: str | None = None  # what keeps moving a row that has no gradient


_MOMENTUM = _Rule("momentum_buffer", "momentum_buffer")
# Keyed by the step function, so that a subclass with its own step counts as unknown.
_RULES = {
    inspect.unwrap(cls.step): rule
    for classes, rule in [
        ((optim.SGD,), _Rule(None)),
        ((optim.Adagrad, RowWiseAdagrad), _Rule("sum")),
        ((optim.RMSprop, optim.Adadelta), _Rule("square_avg")),
        ((optim.SparseAdam,), _Rule("exp_avg")),
        ((optim.Adam, optim.AdamW, optim.Adamax), _Rule("exp_avg", "exp_avg")),
        ((optim.NAdam, optim.RAdam), _Rule("exp_avg", "exp_avg")),
    ]
    for cls in classes
}


class _Part(NamedTuple):
    """A shard that lies ``start`` elements into a parameter."""

    watched: Watched
    shard: Shard
    start: int

    def of(self, tensor: Tensor | None, parameter: Tensor) -> Tensor | None:
        """The shard's part of a gradient or a state tensor."""
        rows, cols = self.shard.rows, self.shard.cols
        if tensor is None or parameter.shape == (rows, cols):
            return tensor
        width = cols if tensor.numel() == parameter.numel() else 1
        start = self.start if width == cols else self.start // cols
        return tensor.reshape(-1)[start : start + rows * width].view(rows, width)


class OptimizerWatch:
    """Follows the optimizers that own any of ``tables``, until it is closed or collected."""

    def __init__(self, tables: Sequence[Watched]) -> None:
        self._tables = tables
        self._parts: weakref.WeakKeyDictionary[Any, dict[int, list[_Part]]]
        self._parts = weakref.WeakKeyDictionary()
        self._moving: weakref.WeakKeyDictionary[Any, list[tuple[Watched, Tensor | None]]]
        self._moving = weakref.WeakKeyDictionary()
        self._warned: set[str] = set()
        _install_hooks()
        _watches.add(self)

    def close(self) -> None:
        _watches.discard(self)

    def before(self, optimizer: optim.Optimizer) -> None:
        moving = self._moving.setdefault(optimizer, [])
        for group, parameter, part in self._owned(optimizer):
            rule = _RULES.get(inspect.unwrap(type(optimizer).step))
            if rule is not None and parameter.grad is None:
                continue
            if rule is not None and group.get("momentum"):
                rule = _MOMENTUM
            self._bind_state(optimizer, rule, parameter, part)
            ids = self._rows_that_move(optimizer, rule, group, parameter, part)
            part.watched.will_change(ids)
            moving.append((part.watched, ids))

    def after(self, optimizer: optim.Optimizer) -> None:
        for watched, ids in self._moving.pop(optimizer, ()):
            watched.changed(ids)

    def _owned(self, optimizer: optim.Optimizer) -> Iterator[tuple[dict[str, Any], Tensor, _Part]]:
        known = self._parts.setdefault(optimizer, {})
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) not in known:
                    known[id(parameter)] = list(self._parts_in(parameter))
                for part in known[id(parameter)]:
                    yield group, parameter, part

    def _parts_in(self, parameter: Tensor) -> Iterator[_Part]:
        """Matches by address, as a sharded dense kernel hands out views of one flat parameter."""
        plain = isinstance(parameter, torch.nn.Parameter) or type(parameter) is Tensor
        if not plain or parameter.layout != torch.strided:
            return
        for watched in self._tables:
            for shard in watched.table.shards:
                weight = shard.weight()
                if shard.fused_optimizer is None and weight.device == parameter.device:
                    offset = weight.data_ptr() - parameter.data_ptr()
                    if 0 <= offset <= parameter.nbytes - weight.nbytes:
                        yield _Part(watched, shard, offset // weight.element_size())

    def _bind_state(
        self, optimizer: optim.Optimizer, rule: _Rule | None, parameter: Tensor, part: _Part
    ) -> None:
        mode = part.watched.mode
        if not mode.needs_optimizer:
            return
        part.shard.accumulator = None
        if rule is not None and (key := rule.accumulator):
            part.shard.accumulator = lambda: part.of(_state(optimizer, parameter, key), parameter)
        mode.check(part.watched.table.fqn, type(optimizer).__name__, part.shard)

    def _rows_that_move(
        self,
        optimizer: optim.Optimizer,
        rule: _Rule | None,
        group: dict[str, Any],
        parameter: Tensor,
        part: _Part,
    ) -> Tensor | None:
        name = type(optimizer).__name__
        if rule is None:
            self._warn(f"{name} is unknown to rowdelta and may move any row", "whole tables")
            return None
        if group.get("weight_decay") or group.get("eps") == 0:
            setting = "weight_decay" if group.get("weight_decay") else "eps=0"
            self._warn(f"{name} with {setting} moves every row at each step", "whole tables")
            return None
        sources = [parameter.grad]
        if rule.carry:
            self._warn(f"{name}'s momentum moves rows that nobody looked up", "all trained rows")
            sources.append(_state(optimizer, parameter, rule.carry))
        parts = (part.of(source, parameter) for source in sources)
        return torch.cat([nonzero_rows(tensor) for tensor in parts if tensor is not None])

    def _warn(self, cause: str, cost: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(
                f"{cause}, so each delta holds {cost}. For small deltas, train the tables with "
                "SGD without momentum, Adagrad, RowWiseAdagrad or SparseAdam, and no weight decay.",
                RowDeltaWarning,
                stacklevel=2,
            )


def _state(optimizer: optim.Optimizer, parameter: Tensor, key: str) -> Tensor | None:
    return optimizer.state.get(parameter, {}).get(key)


_LAST_HOOK = -1  # a key that torch never gives to a hook
_watches: weakref.WeakSet[OptimizerWatch] = weakref.WeakSet()


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _watches:
        return None
    if isinstance(optimizer, KeyedOptimizer) and type(optimizer).step.__module__.startswith(
        "torchrec."
    ):
        return None  # TorchRec's wrappers delegate to real optimizers

    def plan(*_: Any) -> None:
        for watch in list(_watches):
            watch.before(optimizer)

    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if callable(closure):  # the gradients only exist once it has run

        def run_then_plan() -> Any:
            loss = closure()
            plan()
            return loss

        if len(args) > 1:
            return (args[0], run_then_plan, *args[2:]), kwargs
        return args, {**kwargs, "closure": run_then_plan}

    if hooks := optimizer._optimizer_step_pre_hooks:
        hooks[_LAST_HOOK] = plan  # its own hooks run after this one, and may edit gradients
    else:
        plan()
    return None


def _after_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    optimizer._optimizer_step_pre_hooks.pop(_LAST_HOOK, None)
    for watch in list(_watches):
        watch.after(optimizer)
