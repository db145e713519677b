"""Lets a program take the sizes on the other side of a branch, if that side computes the same.

A graph holds one side of an ``if`` on a size, and a guard refuses the sizes of the other side.
Often the model only skips some work there, as GPT-2 skips an ``expand`` for one example. So the
model is traced again at a refused size. If the graphs are equivalent, the guard is widened to all
sizes that the second trace holds for. Otherwise ``export`` warns. A model without such a guard is
not traced again.
"""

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
from rowdelta.ir.sizes.size_guards import TracedProgram
from rowdelta.ir.trace import failures
from rowdelta.ir.trace.example import CallArgs

Tracer = Callable[[CallArgs, ShapesCollection], TracedProgram]
_Point = dict[sympy.Symbol, int]  # sizes that differ from the example's

_MOST_TRACES = 6
_LARGEST_BATCH = 1 << 16  # of an example that is made for a trace


class _Dim(NamedTuple):
    """A dynamic dimension of the flat input at ``position``."""

    position: int
    size: InputSize
    traced: torch.SymInt
    is_reported: bool  # as for frozen sizes: a first dimension, or any in a tensor of ids


# Dimensions that seem to count the same thing, such as the batch of each input.
_Axis = dict[sympy.Symbol, _Dim]


class RefusedSizes(NamedTuple):
    """Sizes that the model may take, but that the program refuses for a branch at ``line``."""

    sizes: list[tuple[_Dim, str]]  # with words such as "1 to 3"; all of them at once are refused
    line: str | None
    reason: str

    def warning(self, program: ExportedProgram) -> str:
        leaves, facts = Signature.of(program, []).input_leaves(), []
        for dim, counts in self.sizes:
            size = leaves[dim.position].size(dim.size.dim)  # by the name that a request uses
            facts.append(f"{size.owner} has {size.amount(counts)}")
        place = f" at {self.line}" if self.line else ""
        return (
            f"the program will refuse a request in which {' and '.join(facts)}. "
            f"The model tests that size{place} and {self.reason}, but a graph holds one side of a "
            "branch. Compute every size in the same way, and give squeeze() a dimension; or "
            "export a second program with such an example. If the size is meant to be refused, "
            "say so with dynamic_shapes."
        )


def set_guards(trace: TracedProgram, tracer: Tracer) -> list[RefusedSizes]:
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

    def __init__(self, trace: TracedProgram, tracer: Tracer) -> None:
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

    def run(self) -> list[RefusedSizes]:
        if not any(map(_is_a_branch, self.guards)):
            return []
        axes = list(itertools.filterfalse(self._is_frozen, _axes(self._dims)))
        refusals = [refusal for axis in axes if (refusal := self._try_axis(axis))]
        # A branch may need both sizes to be 1, as for one example of one id.
        taking_one = [axis for axis in axes if not self._refusing(self._point(axis, 1), 1)]
        pairs = itertools.combinations(taking_one, 2)
        return refusals + [refusal for pair in pairs if (refusal := self._try_ones(pair))][:1]

    def _try_axis(self, axis: _Axis) -> RefusedSizes | None:
        """Widen the guards along one axis, up to the first size for which that fails."""
        tried: set[int] = set()
        while untried := set(self._counts_to_try(axis)) - tried:  # a proof may bring new guards
            count = min(untried)
            tried.add(count)
            point = self._point(axis, count)
            refusing = self._refusing(point, count)
            if refusing and (reason := self._widen(point)):
                guard, dim = refusing[0], _tested(axis, refusing[0])
                counts = self._counts_in_words(axis, count, guard)
                return (
                    RefusedSizes([(dim, counts)], guard.line, reason) if dim.is_reported else None
                )
        return None

    def _try_ones(self, axes: tuple[_Axis, _Axis]) -> RefusedSizes | None:
        """Widen the guards to where both axes have size 1."""
        point = self._point(axes[0], 1) | self._point(axes[1], 1)
        refusing = self._refusing(point, 1)
        if refusing and (reason := self._widen(point)):
            dims = [_tested(axis, refusing[0]) for axis in axes]
            if all(dim.is_reported for dim in dims):
                return RefusedSizes([(dim, "1") for dim in dims], refusing[0].line, reason)
        return None

    def _is_frozen(self, axis: _Axis) -> bool:
        """Return whether an equality keeps the axis near its size, which is reported elsewhere."""
        larger = {symbol: self._example[symbol] * frozen_sizes.FAR_LARGER for symbol in axis}
        smaller = self._point(axis, 1)
        is_smallest = smaller.items() <= self._example.items()
        for guard in self.guards:
            is_equality = isinstance(guard.condition, sympy.Eq)
            if not is_equality or not guard.condition.free_symbols <= axis.keys():
                continue
            if not self._holds(guard, larger) and (is_smallest or not self._holds(guard, smaller)):
                return True
        return False

    def _counts_to_try(self, axis: _Axis) -> list[int]:
        """Return 1, and for a first dimension the sizes around each number in a guard on it."""
        counts = {1}
        first = {symbol for symbol, dim in axis.items() if dim.size.kind != "dimension"}
        for guard in filter(_is_a_branch, self.guards):
            for symbol in guard.condition.free_symbols & first:
                numbers = [int(number) for number in guard.condition.atoms(sympy.Integer)]
                numbers += map(axis[symbol].size.count, list(numbers))
                counts |= {number + step for number in numbers for step in (-1, 0, 1)}
        return sorted(count for count in counts if 1 <= count <= _LARGEST_BATCH)

    def _point(self, axis: _Axis, count: int) -> _Point:
        """Set the axis to ``count``, with the sizes that are tied to it, such as flat offsets."""
        point = {symbol: dim.size.size(count) for symbol, dim in axis.items()}
        dim = next(iter(axis.values()))
        before = dim.size.count(dim.traced.node.hint)
        ties = list(itertools.filterfalse(_is_a_branch, self.guards))
        for guard in ties * 2:  # a size may be tied to the axis through another one
            for symbol in (guard.condition.free_symbols & self._example.keys()) - point.keys():
                old = self._example[symbol]
                for size in (old * count // max(before, 1), old + count - before):
                    if not self._holds(guard, point) and self._holds(guard, point | {symbol: size}):
                        point[symbol] = size
        return point

    def _refusing(self, point: _Point, count: int) -> list[Guard]:
        """Return the branches that refuse these sizes. Over 1, only the model's own count."""
        if all(self._holds(guard, point) for guard in self._recorded):
            return []  # if they are refused, it is because dynamic_shapes has ruled them out
        for guard in itertools.filterfalse(_is_a_branch, self.guards):
            if guard.condition.free_symbols <= point.keys() and not self._holds(guard, point):
                return []  # an op cannot take them, in the model either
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
            Why that failed, for a warning. None if it worked, or if the model itself raises there.
        """
        self._num_traces += 1
        if self._num_traces > _MOST_TRACES:
            return "has more branches on sizes than export tries"
        call, shapes, fixed = _example_at(self._program, self._dims, self._example | point)
        try:
            other = self._tracer(call, shapes)
        except Exception as error:
            # If only ops have asked, as ids[:, 1] does, then one of them cannot take these sizes.
            is_tested = any(guard.line and not self._holds(guard, point) for guard in self.guards)
            has_failed = is_tested and not failures.is_raised_by_the_model(error)
            return "cannot be traced for it" if has_failed else None
        if not equivalence.are_equivalent(self._program, other.program):
            return "runs other ops for it"
        needed = [guard.condition for guard in size_guards.needed_guards(other)]
        theirs = torch_shapes.translated(needed, other.program, self._program)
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

    def _counts_in_words(self, axis: _Axis, least: int, guard: Guard) -> str:
        """Say which sizes of the axis the guard refuses, from ``least`` on."""
        nearby = {*range(least, least + 4), *self._counts_to_try(axis)}
        later = sorted(count for count in nearby if count > least)
        taken = [count for count in later if self._holds(guard, self._point(axis, count))]
        if not taken:
            return f"{least} or more"
        words = str(least) if taken[0] == least + 1 else f"{least} to {taken[0] - 1}"
        has_gaps = taken != later[later.index(taken[0]) :]
        return f"{words} (or some larger sizes)" if has_gaps else words


def _tested(axis: _Axis, guard: Guard) -> _Dim:
    """Return a dimension of the axis, if possible one that the guard is about."""
    tested = [dim for symbol, dim in axis.items() if symbol in guard.condition.free_symbols]
    return (tested or list(axis.values()))[0]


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
    groups: dict[tuple[str, int], _Axis] = {}
    for dim in dims:
        group = groups.setdefault((dim.size.kind, dim.size.count(dim.traced.node.hint)), {})
        for symbol in (torch_shapes.unreplaced(dim.traced), dim.traced.node.expr):
            if symbol.is_Symbol:
                group.setdefault(symbol, dim)

    # Sizes that the trace has found equal belong together, as in [length, batch] and [batch].
    for first, second in itertools.combinations(list(groups), 2):
        if first in groups and second in groups and groups[first].keys() & groups[second].keys():
            groups[first] = groups.pop(second) | groups[first]
    return [group for group in groups.values() if group]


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
