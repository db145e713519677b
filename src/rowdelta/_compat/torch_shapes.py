"""The private parts of the tracer's reasoning about sizes: what it assumed, and who asked."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from traceback import FrameSummary
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import sympy
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export import ExportedProgram, exported_program

from rowdelta._compat import patches, require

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
        if not isinstance(frame, FrameSummary):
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
    """A condition that held where Python code tested a size, and the Python module of that code."""

    condition: sympy.Basic
    caller: str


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
            taken.append(SizeBranch(condition, frame.f_globals.get("__name__", "")))

    with patches.reporting_size_tests(record):
        yield taken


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
