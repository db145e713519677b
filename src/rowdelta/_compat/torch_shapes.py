"""The private parts of the tracer's reasoning about sizes: what it assumed, and who asked."""

import contextlib
import functools
import re
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import sympy
import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    unset_fake_temporarily,
)
from torch.export import ExportedProgram, exported_program
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.numbers import int_oo

from rowdelta._compat import is_from_a_library, patches, require

_TORCH = Path(torch.__file__).parent
# The parts of torch that work out an op's result. They run below the node that records the op.
_BELOW_OPS = (
    "_ops.py",
    "_decomp",
    "_refs",
    "_prims_common",
    "_subclasses",
    "_meta_registrations.py",
    "_export/non_strict_utils.py",  # these two call the ops that are written in C++
    "fx/experimental/proxy_tensor.py",
)

# What the tracer raises when Python code needs a tensor's values.
DATA_DEPENDENT_ERRORS = (
    symbolic_shapes.GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)
DETECTS_CAUSAL_MASK = "_detect_is_causal_mask"  # the function in torch's transformers


class Guard(NamedTuple):
    """A condition on sizes, and the code that relied on it.

    Attributes:
        is_below_an_op: Whether that was an op's own code.
        line: Its file and line, if it is outside torch.
    """

    condition: sympy.Basic
    is_below_an_op: bool = False
    line: str | None = None


def guards(program: ExportedProgram) -> list[Guard]:
    """Return the guards of a program that has just been traced."""
    shape_env = _shape_env(program)
    found = []
    for guard in [] if shape_env is None else shape_env.guards:
        frame = guard.sloc.framework_loc
        if not isinstance(frame, traceback.FrameSummary):
            found.append(Guard(guard.expr))
        elif is_in_torch(frame.filename):
            found.append(Guard(guard.expr, _is_below_an_op(frame.filename)))
        else:
            found.append(Guard(guard.expr, line=f"{frame.filename}:{frame.lineno}"))
    return found


def replace_guards(program: ExportedProgram, conditions: list[sympy.Basic]) -> None:
    """Make these the conditions that calls of the program are held to."""
    shape_env = _shape_env(program)
    own = shape_env.guards
    shape_env.guards = [SimpleNamespace(expr=condition) for condition in conditions]
    try:
        with unset_fake_temporarily():
            code = require(exported_program, "_convert_guards_to_code")(program.graph_module)
    finally:
        shape_env.guards = own
    require(program, "_guards_code")[:] = dict.fromkeys(code)


class SizeBranch(NamedTuple):
    """A condition that held where Python code tested a size.

    Attributes:
        caller: The Python module of that code.
        line: The file and line of the nearest code outside torch, TorchRec and rowdelta.
    """

    condition: sympy.Basic
    caller: str
    line: str | None


@contextlib.contextmanager
def branches() -> Iterator[list[SizeBranch]]:
    """Collect the tests of sizes that Python code outside the ops makes.

    The tracer's own list leaves out a test whose answer it had assumed already. It takes each size
    to be positive, so it answers a comparison with 0 before that even becomes a condition.
    """
    taken: list[SizeBranch] = []

    def record(condition: sympy.Basic, frame: FrameType) -> None:
        while frame.f_globals.get("__name__") == "torch" and frame.f_back:  # as in SymInt.__bool__
            frame = frame.f_back
        if not _is_below_an_op(frame.f_code.co_filename):
            caller = frame.f_globals.get("__name__", "")
            taken.append(SizeBranch(condition, caller, _line_of_the_model(frame)))

    with patches.reporting_size_tests(record):
        yield taken


def _line_of_the_model(frame: FrameType) -> str | None:
    for outer, line in traceback.walk_stack(frame):
        if not is_from_a_library(outer.f_globals.get("__name__", "torch")):
            return f"{outer.f_code.co_filename}:{line}"
    return None


def translated(
    conditions: list[sympy.Basic], source: ExportedProgram, target: ExportedProgram
) -> list[sympy.Basic] | None:
    """Restate conditions on one trace's sizes in the symbols of another trace of the same call.

    Those on data are left out, as they are from guards. Returns None if a condition is about a size
    that has no symbol there.
    """
    by_name = {name: symbol for symbol, name in _input_symbols(target)}
    symbols = {symbol: by_name[name] for symbol, name in _input_symbols(source) if name in by_name}
    conditions = [c for c in conditions if not symbolic_shapes.free_unbacked_symbols(c)]
    if not all(condition.free_symbols <= symbols.keys() for condition in conditions):
        return None
    return [condition.xreplace(symbols) for condition in conditions]


def _input_symbols(program: ExportedProgram) -> Iterator[tuple[sympy.Symbol, str]]:
    """Yield each symbol of a trace, with each name that guards have for it."""
    shape_env = _shape_env(program)
    for symbol, sources in () if shape_env is None else shape_env.var_to_sources.items():
        for source in sources:
            yield symbol, source.name


def extend_ranges(program: ExportedProgram, sizes: Mapping[sympy.Symbol, int]) -> None:
    """Make the program's ranges include these sizes, and any larger one past an upper bound."""
    ranges = program.range_constraints
    for expression, bounds in ranges.items():
        size = expression.xreplace(sizes)
        if isinstance(size, int | sympy.Integer):
            largest = 1 if bounds.upper == 2 else bounds.upper  # torch records a bound of 1 as 2
            upper = bounds.upper if size <= largest else int_oo
            ranges[expression] = type(bounds)(min(bounds.lower, size), upper)


def fake_mode_of(program: ExportedProgram) -> contextlib.AbstractContextManager[object]:
    """Return the mode that a program was traced in. Ops in it add to the program's guards."""
    fakes = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    return next(fake.fake_mode for fake in reversed(fakes) if isinstance(fake, FakeTensor))


def is_always(condition: bool | torch.SymBool) -> bool:
    """Return whether a condition is known to hold for all sizes, without adding a guard."""
    return symbolic_shapes.statically_known_true(condition)


def depends_on_data(*values: Any) -> bool:
    """Return whether a traced number, or a fake tensor's size, depends on a tensor's values."""
    traced = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    return any(isinstance(v, traced) and symbolic_shapes.free_unbacked_symbols(v) for v in values)


def is_about_a_dim_of_one(error: Exception) -> bool:
    """Return whether export raised since a named ``Dim`` includes 1, and a guard rules that out."""
    return (
        re.search(r"Constraints violated.*generated guard .* != 1\b", str(error), re.S) is not None
    )


def unreplaced(size: torch.SymInt) -> sympy.Basic:
    """Return the size's symbol as guards name it, even if the size has become a constant."""
    return require(size.node, "_expr")


def is_in_torch(filename: str) -> bool:
    return Path(filename).is_relative_to(_TORCH)


def _shape_env(program: ExportedProgram) -> Any:
    with unset_fake_temporarily():  # the caller's fake mode would clash with the trace's
        return require(exported_program, "_get_shape_env")(program.graph_module)


@functools.lru_cache(maxsize=1024)
def _is_below_an_op(filename: str) -> bool:
    return any(Path(filename).is_relative_to(_TORCH / part) for part in _BELOW_OPS)
