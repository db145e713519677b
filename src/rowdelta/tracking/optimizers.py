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
from rowdelta.model.tables import Shard
from rowdelta.ops.rowset import nonzero_rows
from rowdelta.private import torch_nn
from rowdelta.tracking.tracked_table import TrackedTable


class _Rule(NamedTuple):
    """The keys of an optimizer's state that matter here."""

    accumulator: str | None  # what the momentum modes read
    carry: str | None = None  # what keeps moving a row that has no gradient


_MOMENTUM = _Rule("momentum_buffer", "momentum_buffer")
_ADAM = _Rule("exp_avg", "exp_avg")
# Keyed by the step function, so that a subclass with its own step counts as unknown.
_RULES = {
    inspect.unwrap(optim.SGD.step): _Rule(None),
    inspect.unwrap(optim.Adagrad.step): _Rule("sum"),
    inspect.unwrap(RowWiseAdagrad.step): _Rule("sum"),
    inspect.unwrap(optim.RMSprop.step): _Rule("square_avg"),
    inspect.unwrap(optim.Adadelta.step): _Rule("square_avg"),
    inspect.unwrap(optim.SparseAdam.step): _Rule("exp_avg"),
    inspect.unwrap(optim.Adam.step): _ADAM,
    inspect.unwrap(optim.AdamW.step): _ADAM,
    inspect.unwrap(optim.Adamax.step): _ADAM,
    inspect.unwrap(optim.NAdam.step): _ADAM,
    inspect.unwrap(optim.RAdam.step): _ADAM,
}


class _Slice(NamedTuple):
    """A shard that lies ``start`` elements into a parameter."""

    tracked: TrackedTable
    shard: Shard
    start: int

    def of(self, tensor: Tensor | None, parameter: Tensor) -> Tensor | None:
        """The shard's part of a gradient or a state tensor."""
        rows, cols = self.shard.rows, self.shard.cols
        if tensor is None or parameter.shape == (rows, cols):
            return tensor
        if tensor.numel() == parameter.numel():
            start, width = self.start, cols
        else:  # one value for each row
            start, width = self.start // cols, 1
        return tensor.reshape(-1)[start : start + rows * width].view(rows, width)


_Moving = tuple[TrackedTable, Tensor | None]  # the rows that a step is about to move, or all


class OptimizerWatch:
    """Follows the optimizers that own any of ``tables``, until it is closed or collected."""

    def __init__(self, tables: Sequence[TrackedTable]) -> None:
        self._tables = tables
        self._slices: weakref.WeakKeyDictionary[optim.Optimizer, dict[int, list[_Slice]]]
        self._slices = weakref.WeakKeyDictionary()
        self._moving: weakref.WeakKeyDictionary[optim.Optimizer, list[_Moving]]
        self._moving = weakref.WeakKeyDictionary()
        self._warned: set[str] = set()
        _install_hooks()
        _watches.add(self)

    def close(self) -> None:
        _watches.discard(self)

    def before(self, optimizer: optim.Optimizer) -> None:
        moving = self._moving.setdefault(optimizer, [])
        for group, parameter, piece in self._owned(optimizer):
            rule = _RULES.get(inspect.unwrap(type(optimizer).step))
            if rule is not None and parameter.grad is None:
                continue
            if rule is not None and group.get("momentum"):
                rule = _MOMENTUM
            _follow_state(optimizer, rule, parameter, piece)
            ids = self._rows_that_move(optimizer, rule, group, parameter, piece)
            piece.tracked.will_change(ids)
            moving.append((piece.tracked, ids))

    def after(self, optimizer: optim.Optimizer) -> None:
        for tracked, ids in self._moving.pop(optimizer, ()):
            tracked.changed(ids)

    def _owned(self, optimizer: optim.Optimizer) -> Iterator[tuple[dict[str, Any], Tensor, _Slice]]:
        known = self._slices.setdefault(optimizer, {})
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) not in known:
                    known[id(parameter)] = list(self._slices_in(parameter))
                for piece in known[id(parameter)]:
                    yield group, parameter, piece

    def _slices_in(self, parameter: Tensor) -> Iterator[_Slice]:
        """Matches by address, as a sharded dense kernel hands out views of one flat parameter."""
        plain = isinstance(parameter, torch.nn.Parameter) or type(parameter) is Tensor
        if not plain or parameter.layout != torch.strided:
            return
        for tracked in self._tables:
            for shard in tracked.table.shards:
                weight = shard.weight()
                if shard.fused_optimizer is not None or weight.device != parameter.device:
                    continue
                offset = weight.data_ptr() - parameter.data_ptr()
                if 0 <= offset <= parameter.nbytes - weight.nbytes:
                    yield _Slice(tracked, shard, offset // weight.element_size())

    def _rows_that_move(
        self,
        optimizer: optim.Optimizer,
        rule: _Rule | None,
        group: dict[str, Any],
        parameter: Tensor,
        piece: _Slice,
    ) -> Tensor | None:
        """Ids that cover them, or None if any row may."""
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
        parts = (piece.of(source, parameter) for source in sources)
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


def _follow_state(
    optimizer: optim.Optimizer, rule: _Rule | None, parameter: Tensor, piece: _Slice
) -> None:
    """Tell the table's meter where the optimizer keeps the state of this shard."""
    key = None if rule is None else rule.accumulator

    def accumulator() -> Tensor | None:
        assert key is not None
        return piece.of(_state(optimizer, parameter, key), parameter)

    name = type(optimizer).__name__
    piece.tracked.meter.follow(piece.shard, name, None if key is None else accumulator)


def _state(optimizer: optim.Optimizer, parameter: Tensor, key: str) -> Tensor | None:
    return optimizer.state.get(parameter, {}).get(key)


_watches: weakref.WeakSet[OptimizerWatch] = weakref.WeakSet()


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _before_step(
    optimizer: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """``args`` and ``kwargs`` are those of ``step``, and a result replaces them."""
    if not _watches or _only_delegates(optimizer):
        return None

    def find_moving_rows(*_: object) -> None:
        for watch in list(_watches):
            watch.before(optimizer)

    closure: Callable[[], object] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        torch_nn.call_after_pre_hooks(optimizer, find_moving_rows)  # those may edit gradients
        return None

    def watched_closure() -> object:  # the gradients only exist once the closure has run
        loss = closure()
        find_moving_rows()
        return loss

    if len(args) > 1:
        return (args[0], watched_closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": watched_closure}


def _after_step(optimizer: optim.Optimizer, *_: object) -> None:
    torch_nn.forget_call_after_pre_hooks(optimizer)
    for watch in list(_watches):
        watch.after(optimizer)


def _only_delegates(optimizer: optim.Optimizer) -> bool:
    """Whether it is one of TorchRec's wrappers, which leave the arithmetic to real optimizers."""
    has_torchrecs_step = type(optimizer).step.__module__.startswith("torchrec.")
    return has_torchrecs_step and isinstance(optimizer, KeyedOptimizer)
