"""Marks the rows that an optimizer step moves, for every optimizer in the process.

Lookups alone miss updates: a read may fall between forward and step, gradients may be accumulated
or all-reduced, and momentum moves rows long after their lookup. So the rows are worked out from the
gradient and the optimizer's state just before the step, and marked just after it.

One pair of global hooks calls the watchers. They run after the closure and all other pre-hooks,
which may edit gradients, and before all other post-hooks. So whatever those write to a table is not
taken for a part of the step.
"""

import bisect
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, optim
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torchrec.optim import KeyedOptimizer, RowWiseAdagrad

from rowdelta._compat import torch_nn
from rowdelta.errors import RowDeltaWarning
from rowdelta.model.storage.tables import Shard
from rowdelta.tracking.pending.tracked_table import TrackedTable, WrittenRows, mark, save_earlier
from rowdelta.tracking.writes import gradients
from rowdelta.tracking.writes.detector import KnownWrite, WriteDetector
from rowdelta.tracking.writes.large_deltas import LargeDeltaWarner
from rowdelta.tracking.writes.versions import TableVersion


class _StateKeys(NamedTuple):
    """The keys under which an optimizer keeps the state that tracking reads."""

    accumulator: str | None  # what the momentum modes read
    momentum: str | None = None  # what keeps moving a row that has no gradient


_MOMENTUM = _StateKeys("momentum_buffer", "momentum_buffer")
_ADAM = _StateKeys("exp_avg", "exp_avg")
# Keyed by the step function, so that a subclass with its own step counts as unknown.
_STATE_KEYS = {
    inspect.unwrap(optim.SGD.step): _StateKeys(None),
    inspect.unwrap(optim.Adagrad.step): _StateKeys("sum"),
    inspect.unwrap(RowWiseAdagrad.step): _StateKeys("sum"),
    inspect.unwrap(optim.RMSprop.step): _StateKeys("square_avg"),
    inspect.unwrap(optim.Adadelta.step): _StateKeys("square_avg"),
    inspect.unwrap(optim.SparseAdam.step): _StateKeys("exp_avg"),
    inspect.unwrap(optim.Adam.step): _ADAM,
    inspect.unwrap(optim.AdamW.step): _ADAM,
    inspect.unwrap(optim.Adamax.step): _ADAM,
    inspect.unwrap(optim.NAdam.step): _ADAM,
    inspect.unwrap(optim.RAdam.step): _ADAM,
}


class _ShardSlice(NamedTuple):
    """A shard that lies ``start`` elements into a parameter."""

    tracked: TrackedTable
    shard: Shard
    start: int

    def of(self, tensor: Tensor | None, parameter: Tensor) -> Tensor | None:
        """Return the shard's part of a gradient or a state tensor."""
        rows, cols = self.shard.rows, self.shard.cols
        if tensor is None or parameter.shape == (rows, cols):
            return tensor
        if tensor.numel() == parameter.numel():
            start, width = self.start, cols
        else:  # one value for each row
            start, width = self.start // cols, 1
        return tensor.reshape(-1)[start : start + rows * width].view(rows, width)

    def state(self, optimizer: Optimizer, parameter: Tensor, key: str) -> Tensor | None:
        return self.of(optimizer.state.get(parameter, {}).get(key), parameter)


class _ParameterTables(NamedTuple):
    """The shards that lie in a parameter, and the table versions that a write to it may change."""

    slices: list[_ShardSlice]
    versions: frozenset[TableVersion]


_Owned = tuple[dict[str, Any], Tensor, _ParameterTables]  # the dict is the parameter's group
_STEP = inspect.getfile(Optimizer)  # for ``KnownWrite.caller``


class OptimizerHooks:
    """Makes each step on the tables of ``detector`` a known write, until ``unwatch`` is called."""

    def __init__(self, detector: WriteDetector, warner: LargeDeltaWarner) -> None:
        self._detector = detector
        self._warner = warner
        # By the id of the parameter. It is emptied whenever a table is found to have been replaced.
        self._tables_in: weakref.WeakKeyDictionary[Optimizer, dict[int, _ParameterTables]]
        self._tables_in = weakref.WeakKeyDictionary()
        self._replacements = detector.replacements
        self._steps: weakref.WeakKeyDictionary[Optimizer, KnownWrite] = weakref.WeakKeyDictionary()
        self._warned: set[str] = set()
        watch(self)

    def before(self, optimizer: Optimizer) -> None:
        owned = self._owned(optimizer)
        if not owned:
            return
        moving: list[WrittenRows] = []
        by_storage = {held.versions for _, _, held in owned}
        versions = {version for neighbours in by_storage for version in neighbours}
        write = self._detector.begin(versions, functools.partial(mark, moving), _STEP)
        self._steps[optimizer] = write
        if self._replacements != self._detector.replacements:  # found just now: ``owned`` is stale
            self._detector.end(write)
            self.before(optimizer)
        else:
            moving += self._moving(optimizer, owned)
            save_earlier(moving)

    def after(self, optimizer: Optimizer) -> None:
        write = self._steps.pop(optimizer, None)
        if write is not None:
            self._detector.end(write)

    def _moving(self, optimizer: Optimizer, owned: list[_Owned]) -> list[WrittenRows]:
        """Find the rows that the step is about to move."""
        whole: list[WrittenRows] = []
        tables: list[TrackedTable] = []
        matrices: list[Tensor] = []
        dense_gradients: dict[TrackedTable, int] = {}  # their positions in ``matrices``
        class_keys = _STATE_KEYS.get(inspect.unwrap(type(optimizer).step))
        for group, parameter, held in owned:
            if class_keys is not None and parameter.grad is None:
                continue
            keys = _MOMENTUM if class_keys is not None and group.get("momentum") else class_keys
            for piece in held.slices:
                _follow_state(optimizer, keys, parameter, piece)
                sources = self._update_sources(optimizer, keys, group, parameter, piece)
                if sources is None:
                    whole.append((piece.tracked, None))
                    continue
                if not sources[0].is_sparse:
                    dense_gradients[piece.tracked] = len(matrices)
                tables += [piece.tracked] * len(sources)
                matrices += sources
        found = gradients.nonzero_rows(matrices)
        self._warner.note_step({tracked: found[at] for tracked, at in dense_gradients.items()})
        return [*whole, *zip(tables, found, strict=True)]

    def _owned(self, optimizer: Optimizer) -> list[_Owned]:
        """List the optimizer's parameters that share a storage with a tracked table."""
        if self._replacements != self._detector.replacements:
            self._tables_in.clear()
            self._replacements = self._detector.replacements
        known = self._tables_in.setdefault(optimizer, {})
        owned = []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) not in known:
                    self._learn_parameters(optimizer, known)
                held = known[id(parameter)]
                if held.versions:
                    owned.append((group, parameter, held))
        return owned

    def _learn_parameters(self, optimizer: Optimizer, known: dict[int, _ParameterTables]) -> None:
        """Add all that ``known`` lacks at once, so that the tables are searched only once."""
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        new = [parameter for parameter in parameters if id(parameter) not in known]
        all_versions = self._detector.versions_of_tensors(new)
        in_order = {versions: sorted(versions, key=_address) for versions in set(all_versions)}
        for parameter, versions in zip(new, all_versions, strict=True):
            slices = _slices_of(parameter, in_order[versions])
            known[id(parameter)] = _ParameterTables(slices, versions)

    def _update_sources(
        self,
        optimizer: Optimizer,
        keys: _StateKeys | None,
        group: dict[str, Any],
        parameter: Tensor,
        piece: _ShardSlice,
    ) -> list[Tensor] | None:
        """Return the shard's gradient and any momentum. A row moves if either is not zero in it.

        Returns None, with a warning, if any row may move.
        """
        name = type(optimizer).__name__
        if keys is None:
            self._warn(f"{name} is unknown to rowdelta and may move any row", "whole tables")
            return None
        if group.get("weight_decay") or group.get("eps") == 0:
            setting = "weight_decay" if group.get("weight_decay") else "eps=0"
            self._warn(f"{name} with {setting} moves every row at each step", "whole tables")
            return None
        sources = [piece.of(parameter.grad, parameter)]
        if keys.momentum:
            self._warn(f"{name}'s momentum moves rows that nobody looked up", "all trained rows")
            sources.append(piece.state(optimizer, parameter, keys.momentum))
        return [matrix for matrix in sources if matrix is not None]

    def _warn(self, cause: str, cost: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(
                f"{cause}, so each delta holds {cost}. For small deltas, train the tables with "
                "SGD without momentum, Adagrad, RowWiseAdagrad or SparseAdam, and no weight decay.",
                RowDeltaWarning,
                stacklevel=2,
            )


def _slices_of(parameter: Tensor, versions: list[TableVersion]) -> list[_ShardSlice]:
    """Find the shards in a parameter by address: a sharded dense kernel has one flat parameter.

    ``versions`` are those on the parameter's storage, in the order of their addresses.
    """
    if not versions:
        return []
    start, end = parameter.data_ptr(), parameter.data_ptr() + parameter.nbytes
    first = bisect.bisect_left(versions, start, key=_address)
    last = bisect.bisect_right(versions, end, key=_address)
    slices = []
    for version in versions[first:last]:
        weight = version.shard.weight()
        is_inside = weight.data_ptr() + weight.nbytes <= end
        if is_inside and version.shard.fused_optimizer is None:
            offset = (weight.data_ptr() - start) // weight.element_size()
            slices.append(_ShardSlice(version.tracked, version.shard, offset))
    return slices


def _address(version: TableVersion) -> int:
    return version.shard.weight().data_ptr()


def _follow_state(
    optimizer: Optimizer, keys: _StateKeys | None, parameter: Tensor, piece: _ShardSlice
) -> None:
    """Tell the table's state reader where the optimizer keeps the state of this shard."""
    accumulator = None
    if keys is not None and keys.accumulator is not None:
        accumulator = functools.partial(piece.state, optimizer, parameter, keys.accumulator)
    piece.tracked.state_reader.follow(piece.shard, type(optimizer).__name__, accumulator)


class StepWatcher(Protocol):
    """Hooks around a step. ``before`` may run twice, and ``after`` not at all if it raises."""

    def before(self, optimizer: Optimizer) -> None: ...

    def after(self, optimizer: Optimizer) -> None: ...


_watchers: weakref.WeakSet[StepWatcher] = weakref.WeakSet()


def watch(watcher: StepWatcher) -> None:
    """Call ``watcher`` around every step, until ``unwatch`` or until it is collected."""
    _install_hooks()
    _watchers.add(watcher)


def unwatch(watcher: StepWatcher) -> None:
    _watchers.discard(watcher)


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_first_pre_hook)
    register_optimizer_step_post_hook(_last_post_hook)


@torch.compiler.disable
def _first_pre_hook(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Schedule the watchers for this step. A result replaces the arguments of ``step``."""
    if not _watchers or _only_delegates(optimizer):
        return None
    torch_nn.forget_step_calls(optimizer)  # those of a step that raised
    torch_nn.call_before_post_hooks(optimizer, _after)

    closure: Callable[[], object] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        torch_nn.call_after_pre_hooks(optimizer, _before)
        return None

    def watched_closure() -> object:  # the gradients only exist once the closure has run
        loss = closure()
        _before(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], watched_closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": watched_closure}


@torch.compiler.disable
def _before(optimizer: Optimizer, *_: object) -> None:
    for watcher in list(_watchers):
        watcher.before(optimizer)


@torch.compiler.disable
def _after(optimizer: Optimizer, *_: object) -> None:
    for watcher in list(_watchers):
        watcher.after(optimizer)


@torch.compiler.disable
def _last_post_hook(optimizer: Optimizer, *_: object) -> None:
    torch_nn.forget_step_calls(optimizer)


def _only_delegates(optimizer: Optimizer) -> bool:
    """Tell whether this is a TorchRec wrapper, which leaves the arithmetic to other optimizers."""
    has_torchrecs_step = type(optimizer).step.__module__.startswith("torchrec.")
    return has_torchrecs_step and isinstance(optimizer, KeyedOptimizer)
