"""Marks the rows that an optimizer step moves, for every optimizer in the process.

Lookups alone miss updates: a read may fall between forward and step, gradients may be accumulated
or all-reduced, and momentum moves rows long after their lookup. So the rows are worked out from the
gradient and the optimizer's state just before the step, and marked just after it.
"""

import bisect
import functools
import inspect
import warnings
import weakref
from typing import Any, NamedTuple

from torch import Tensor, optim
from torchrec.optim import RowWiseAdagrad

from rowdelta.errors import RowDeltaWarning
from rowdelta.kernels import nonzero
from rowdelta.model.storage.tables import Shard
from rowdelta.tracking.pending.tracked_table import TrackedTable
from rowdelta.tracking.writes import changes, steps
from rowdelta.tracking.writes.changes import Change
from rowdelta.tracking.writes.excess import ExcessWatch
from rowdelta.tracking.writes.versions import TableVersion
from rowdelta.tracking.writes.watch import Write, WriteWatch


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


class _Contents(NamedTuple):
    """What a parameter holds of the tables, and the seals that a write to it may break."""

    slices: list[_Slice]
    seals: frozenset[TableVersion]


_Owned = tuple[dict[str, Any], Tensor, _Contents]  # a parameter, after its group
_STEP = inspect.getfile(optim.Optimizer)


class OptimizerWatch:
    """Follows the optimizers that own any table of ``writes``, until it is closed or collected."""

    def __init__(self, writes: WriteWatch, excess: ExcessWatch) -> None:
        self._writes = writes
        self._excess = excess
        # By the id of the parameter. It is emptied whenever a table is found to have been replaced.
        self._contents: weakref.WeakKeyDictionary[optim.Optimizer, dict[int, _Contents]]
        self._contents = weakref.WeakKeyDictionary()
        self._replacements = writes.replacements
        self._steps: weakref.WeakKeyDictionary[optim.Optimizer, Write] = weakref.WeakKeyDictionary()
        self._warned: set[str] = set()
        steps.watch(self)

    def close(self) -> None:
        steps.unwatch(self)

    def before(self, optimizer: optim.Optimizer) -> None:
        owned = self._owned(optimizer)
        if not owned:
            return
        moving: list[Change] = []
        mark = functools.partial(changes.mark, moving)
        by_storage = {contents.seals for _, _, contents in owned}
        seals = {seal for neighbours in by_storage for seal in neighbours}
        self._steps[optimizer] = write = Write(seals, mark, _STEP)
        self._writes.begin(write)
        if self._replacements != self._writes.replacements:  # found just now: ``owned`` is stale
            self._writes.end(write)
            self.before(optimizer)
        else:
            moving += self._moving(optimizer, owned)
            changes.announce(moving)

    def after(self, optimizer: optim.Optimizer) -> None:
        write = self._steps.pop(optimizer, None)
        if write is not None:
            self._writes.end(write)

    def _moving(self, optimizer: optim.Optimizer, owned: list[_Owned]) -> list[Change]:
        """The rows that the step is about to move."""
        whole: list[Change] = []
        tables: list[TrackedTable] = []
        matrices: list[Tensor] = []
        dense_gradients: dict[TrackedTable, int] = {}  # their positions in ``matrices``
        class_rule = _RULES.get(inspect.unwrap(type(optimizer).step))
        for group, parameter, contents in owned:
            if class_rule is not None and parameter.grad is None:
                continue
            rule = _MOMENTUM if class_rule is not None and group.get("momentum") else class_rule
            for piece in contents.slices:
                _follow_state(optimizer, rule, parameter, piece)
                causes = self._causes(optimizer, rule, group, parameter, piece)
                if causes is None:
                    whole.append((piece.tracked, None))
                    continue
                if not causes[0].is_sparse:
                    dense_gradients[piece.tracked] = len(matrices)
                tables += [piece.tracked] * len(causes)
                matrices += causes
        found = nonzero.rows(matrices)
        self._excess.note_step({tracked: found[at] for tracked, at in dense_gradients.items()})
        return [*whole, *zip(tables, found, strict=True)]

    def _owned(self, optimizer: optim.Optimizer) -> list[_Owned]:
        if self._replacements != self._writes.replacements:
            self._contents.clear()
            self._replacements = self._writes.replacements
        known = self._contents.setdefault(optimizer, {})
        owned = []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) not in known:
                    self._learn_parameters(optimizer, known)
                contents = known[id(parameter)]
                if contents.seals:
                    owned.append((group, parameter, contents))
        return owned

    def _learn_parameters(self, optimizer: optim.Optimizer, known: dict[int, _Contents]) -> None:
        """Add all that ``known`` lacks at once, so that the tables are searched only once."""
        parameters = [
            parameter for group in optimizer.param_groups for parameter in group["params"]
        ]
        new = [parameter for parameter in parameters if id(parameter) not in known]
        all_seals = self._writes.seals_on(new)
        in_order = {seals: sorted(seals, key=_address) for seals in set(all_seals)}
        for parameter, seals in zip(new, all_seals, strict=True):
            known[id(parameter)] = _Contents(_slices_of(parameter, in_order[seals]), seals)

    def _causes(
        self,
        optimizer: optim.Optimizer,
        rule: _Rule | None,
        group: dict[str, Any],
        parameter: Tensor,
        piece: _Slice,
    ) -> list[Tensor] | None:
        """Matrices in which each row that moves is not all zero, or None if any row may move.

        The gradient comes first.
        """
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
        return [matrix for matrix in parts if matrix is not None]

    def _warn(self, cause: str, cost: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(
                f"{cause}, so each delta holds {cost}. For small deltas, train the tables with "
                "SGD without momentum, Adagrad, RowWiseAdagrad or SparseAdam, and no weight decay.",
                RowDeltaWarning,
                stacklevel=2,
            )


def _slices_of(parameter: Tensor, seals: list[TableVersion]) -> list[_Slice]:
    """Matches by address, as a sharded dense kernel hands out views of one flat parameter.

    ``seals`` are those on the parameter's storage, in the order of their addresses.
    """
    if not seals:
        return []
    start, end = parameter.data_ptr(), parameter.data_ptr() + parameter.nbytes
    first = bisect.bisect_left(seals, start, key=_address)
    last = bisect.bisect_right(seals, end, key=_address)
    slices = []
    for seal in seals[first:last]:
        weight = seal.shard.weight()
        is_inside = weight.data_ptr() + weight.nbytes <= end
        if is_inside and seal.shard.fused_optimizer is None:
            offset = (weight.data_ptr() - start) // weight.element_size()
            slices.append(_Slice(seal.tracked, seal.shard, offset))
    return slices


def _address(seal: TableVersion) -> int:
    return seal.shard.weight().data_ptr()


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
