"""Lets a program take the sizes on the other side of a branch, if that side computes the same.

A graph holds one side of an ``if`` on a size, and a guard refuses the sizes of the other side.
Often the model only skips some work there, as GPT-2 skips an ``expand`` for one example. So the
model is traced again at a refused size. If the graphs are equivalent, the guard is widened to all
sizes that the second trace holds for. Otherwise ``export`` warns. A model without such a guard is
not traced again.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram, ShapesCollection

from rowdelta._compat import torch_shapes
from rowdelta._compat.torch_export import pytree
from rowdelta._compat.torch_shapes import Guard
from rowdelta.ir.inputs.input_sizes import InputSize
from rowdelta.ir.inputs.signature import Signature
from rowdelta.ir.pt2 import constants
from rowdelta.ir.sizes import equivalence, frozen_sizes, size_guards
from rowdelta.ir.sizes.size_guards import Trace
from rowdelta.ir.trace import failures
from rowdelta.ir.trace.example import CallArgs

Tracer = Callable[[CallArgs, ShapesCollection], Trace]
_Point = dict[sympy.Symbol, int]  # sizes that differ from the example's

_MOST_TRACES = 6
_LARGEST_BATCH = 1 << 16  # of an example that is made for a trace


class _Dim(NamedTuple):
    """A dynamic dimension of the flat input at ``position``."""

    position: int
    size: InputSize
    traced: torch.SymInt
    is_reported: bool  # as for frozen sizes: a first dimension, or any in a tensor of ids


class _Axis(NamedTuple):
    """Dimensions that seem to count the same thing, such as the batch of each input."""

    dims: dict[sympy.Symbol, _Dim]

    def at(self, count: int) -> _Point:
        return {symbol: dim.size.size(count) for symbol, dim in self.dims.items()}


class Refusal(NamedTuple):
    """Sizes that the model may take, but that the program refuses for a branch at ``line``."""

    position: int  # of the flat input
    dim: int
    counts: list[int]  # the first few
    line: str | None
    reason: str

    def warning(self, program: ExportedProgram) -> str:
        size = Signature.of(program, []).input_leaves()[self.position].size(self.dim)
        counts = " or ".join(map(str, self.counts[:2]))
        if len(self.counts) > 2:
            counts = f"{', '.join(map(str, self.counts))} and so on"
        place = f" at {self.line}" if self.line else ""
        return (
            f"the program will refuse a request in which {size.owner} has {size.amount(counts)}. "
            f"The model tests that size{place} and {self.reason}, but a graph holds one side of a "
            "branch. Compute every size in the same way, and give squeeze() a dimension; or "
            "export a second program with such an example. If the size is meant to be refused, "
            "say so with dynamic_shapes."
        )


def set_guards(trace: Trace, tracer: Tracer) -> list[Refusal]:
    """Set the program's guards, widened where that is proved right, and return what they refuse.

    Args:
        tracer: Traces the same model on another example.
    """
    search = _Search(trace, tracer)
    refusals = search.run()
    conditions = [guard.condition for guard in search.guards]
    if conditions != [guard.condition for guard in torch_shapes.guards(trace.program)]:
        torch_shapes.replace_guards(trace.program, conditions)
    return refusals


class _Search:
    """Traces the sizes that the guards refuse. ``guards`` widens with each proof."""

    def __init__(self, trace: Trace, tracer: Tracer) -> None:
        self._program = trace.program
        self._tracer = tracer
        self._dims = list(_dynamic_dims(trace.program))
        self._example: _Point = {}
        for dim in self._dims:
            for symbol in (torch_shapes.unreplaced(dim.traced), dim.traced.node.expr):
                if symbol.is_Symbol:
                    self._example[symbol] = dim.traced.node.hint
        self._recorded = torch_shapes.guards(trace.program)
        self._num_traces = 0
        self.guards = size_guards.needed_guards(trace)

    def run(self) -> list[Refusal]:
        if not any(map(_is_a_branch, self.guards)):
            return []
        refusals, proved = [], []
        for axis in itertools.filterfalse(self._is_frozen, _axes(self._dims)):
            for count in self._counts_to_try(axis):
                if not self._refusing(axis.at(count), count):
                    continue
                problem = self._widen(axis.at(count))
                if problem is None and count == 1:
                    proved.append(axis.at(count))
                if problem and any(dim.is_reported for dim in axis.dims.values()):
                    refusals.append(self._refusal(axis, count, problem))
                if problem is not None:
                    break
        for number in range(2, len(proved) + 1):  # such as one example of one id
            for points in itertools.combinations(proved, number):
                point = functools.reduce(dict.__or__, points)
                if self._refusing(point, 1):
                    self._widen(point)
        return refusals

    def _is_frozen(self, axis: _Axis) -> bool:
        """Return whether an equality keeps the axis near its size, which is reported elsewhere."""
        larger = {symbol: self._example[symbol] * frozen_sizes.FAR_LARGER for symbol in axis.dims}
        return any(
            isinstance(guard.condition, sympy.Eq)
            and guard.condition.free_symbols <= larger.keys()
            and not self._holds(guard, larger)
            for guard in self.guards
        )

    def _counts_to_try(self, axis: _Axis) -> list[int]:
        """Return 1, and for a first dimension the sizes around each number in a guard on it."""
        counts = {1}
        first = {symbol for symbol, dim in axis.dims.items() if dim.size.kind != "dimension"}
        for guard in filter(_is_a_branch, self.guards):
            for symbol in guard.condition.free_symbols & first:
                numbers = [int(number) for number in guard.condition.atoms(sympy.Integer)]
                numbers += map(axis.dims[symbol].size.count, list(numbers))
                counts |= {number + step for number in numbers for step in (-1, 0, 1)}
        return sorted(count for count in counts if 1 <= count <= _LARGEST_BATCH)

    def _refusing(self, point: _Point, count: int) -> list[Guard]:
        """Return the branches that refuse these sizes. Over 1, only the model's own count."""
        if all(self._holds(guard, point) for guard in self._recorded):
            return []  # if they are refused, it is because dynamic_shapes has ruled them out
        branches = [g for g in self.guards if _is_a_branch(g) and (count == 1 or g.line)]
        return [guard for guard in branches if not self._holds(guard, point)]

    def _holds(self, guard: Guard, point: _Point) -> bool:
        try:
            return guard.condition.xreplace(self._example | point).doit() is not sympy.false
        except ZeroDivisionError:
            return False

    def _widen(self, point: _Point) -> str | None:
        """Try to make the guards hold at ``point``.

        Returns:
            None if they now do. Otherwise why not, which is empty if the model itself raises there.
        """
        self._num_traces += 1
        if self._num_traces > _MOST_TRACES:
            return "has more branches on sizes than export tries"
        call, shapes, fixed = _example_at(self._program, self._dims, self._example | point)
        try:
            other = self._tracer(call, shapes)
        except Exception as error:
            return "" if failures.is_raised_by_the_model(error) else "cannot be traced for it"
        if not equivalence.are_equivalent(self._program, other.program):
            return "runs other ops for it"
        theirs = [guard.condition for guard in size_guards.needed_guards(other)]
        theirs = torch_shapes.translated(theirs, other.program, self._program)
        if theirs is None:
            return "runs other ops for it"

        kept = {guard.condition for guard in self.guards if self._holds(guard, point)}
        region = sympy.And(*fixed, *(condition for condition in theirs if condition not in kept))
        widened = []
        for guard in self.guards:
            if guard.condition not in kept:
                guard = Guard(sympy.Or(guard.condition, region), line=guard.line)
            if guard.condition is not sympy.true:
                widened.append(guard)
        self.guards = widened
        torch_shapes.extend_ranges(self._program, point)
        return None

    def _refusal(self, axis: _Axis, count: int, reason: str) -> Refusal:
        guard = self._refusing(axis.at(count), count)[0]
        tested = (
            dim for symbol, dim in axis.dims.items() if symbol in guard.condition.free_symbols
        )
        dim = next(tested, next(iter(axis.dims.values())))
        counts = [n for n in range(count, count + 4) if not self._holds(guard, axis.at(n))]
        return Refusal(dim.position, dim.size.dim, counts[:3], guard.line, reason)


def _is_a_branch(guard: Guard) -> bool:
    """Tell a test of a size from an op's need for sizes that go together."""
    if not isinstance(guard.condition, sympy.Eq):
        return True
    return guard.line is not None and len(guard.condition.free_symbols) == 1


def _dynamic_dims(program: ExportedProgram) -> Iterator[_Dim]:
    leaves = Signature.of(program, []).input_leaves()
    for position, node in enumerate(constants.user_inputs(program)):
        fake: Any = node.meta.get("val")
        for index, traced in enumerate(fake.shape if isinstance(fake, Tensor) else ()):
            if isinstance(traced, torch.SymInt) and not traced.node.expr.is_number:
                size = leaves[position].size(index)
                yield _Dim(position, size, traced, index == 0 or not fake.is_floating_point())


def _axes(dims: list[_Dim]) -> list[_Axis]:
    """Group the dimensions that count the same kind of thing, and as many in the example."""
    groups: dict[tuple[str, int], dict[sympy.Symbol, _Dim]] = {}
    for dim in dims:
        group = groups.setdefault((dim.size.kind, dim.size.count(dim.traced.node.hint)), {})
        for symbol in (torch_shapes.unreplaced(dim.traced), dim.traced.node.expr):
            if symbol.is_Symbol:
                group.setdefault(symbol, dim)

    # Sizes that the trace has found equal belong together, as in [length, batch] and [batch].
    for first, second in itertools.combinations(list(groups), 2):
        if first in groups and second in groups and groups[first].keys() & groups[second].keys():
            groups[first] = groups.pop(second) | groups[first]
    return [_Axis(group) for group in groups.values() if group]


def _example_at(
    program: ExportedProgram, dims: list[_Dim], sizes: _Point
) -> tuple[CallArgs, ShapesCollection, list[sympy.Basic]]:
    """Make an example with these sizes. A size that has become 1 is fixed, and the others vary.

    Returns:
        The example, its dynamic shapes, and the conditions that say what is fixed in it.
    """
    leaves, spec = pytree.tree_flatten(program.example_inputs)
    shapes = {at: list(leaf.shape) for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    varying: dict[int, dict[int, Any]] = {position: {} for position in shapes}
    fakes = (node.meta.get("val") for node in constants.user_inputs(program))
    fixed = [sympy.Eq(n.node.expr, n.node.hint) for n in fakes if isinstance(n, torch.SymInt)]
    for position, described, traced, _ in dims:
        size = shapes[position][described.dim] = int(traced.node.expr.xreplace(sizes))
        if size != traced.node.hint and described.count(size) == 1:
            fixed.append(sympy.Eq(traced.node.expr, size))
        else:
            varying[position][described.dim] = Dim.AUTO

    dynamic_shapes = ShapesCollection()
    for position, shape in shapes.items():
        leaves[position] = leaves[position].new_zeros(shape)  # a trace reads no values
        dynamic_shapes[leaves[position]] = varying[position]
    return pytree.tree_unflatten(leaves, spec), dynamic_shapes, fixed
