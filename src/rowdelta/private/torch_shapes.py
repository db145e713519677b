"""The private parts of the tracer's reasoning about sizes: what it assumed, and who asked."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from traceback import FrameSummary
from typing import Any, NamedTuple

import sympy
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export import ExportedProgram, exported_program

from rowdelta.private import require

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
    """Of a program that has just been traced."""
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
    shape_env.guards = [own[0]._replace(expr=condition) for condition in conditions]
    try:
        with unset_fake_temporarily():
            code = require(exported_program, "_convert_guards_to_code")(program.graph_module)
    finally:
        shape_env.guards = own
    require(program, "_guards_code")[:] = dict.fromkeys(code)


@contextlib.contextmanager
def branches() -> Iterator[list[sympy.Basic]]:
    """Collects the conditions that held where Python code outside the ops tested a size.

    The tracer's own list leaves out a test whose answer it had assumed already.
    """
    taken: list[sympy.Basic] = []
    to_bool = torch.SymBool.__bool__

    def note(test: torch.SymBool) -> Callable[[], bool]:
        caller = sys._getframe(1).f_code.co_filename
        if test.node.hint is not None and not _is_below_an_op(caller):
            taken.append(test.node.expr if test.node.hint else sympy.Not(test.node.expr))
        return functools.partial(to_bool, test)

    # A property has returned by the time of the test, so the tracer still sees who made that.
    torch.SymBool.__bool__ = property(note)  # type: ignore[method-assign, assignment]
    try:
        yield taken
    finally:
        torch.SymBool.__bool__ = to_bool  # type: ignore[method-assign]


def unreplaced(size: torch.SymInt) -> sympy.Basic:
    """The size as guards name it. ``size.node.expr`` is a number once the size is frozen."""
    return require(size.node, "_expr")


def is_in_torch(filename: str) -> bool:
    return Path(filename).is_relative_to(_TORCH)


def _shape_env(program: ExportedProgram) -> Any:
    with unset_fake_temporarily():  # the caller's fake mode would clash with the trace's
        return require(exported_program, "_get_shape_env")(program.graph_module)


@functools.lru_cache(maxsize=1024)
def _is_below_an_op(filename: str) -> bool:
    return any(Path(filename).is_relative_to(_TORCH / part) for part in _BELOW_OPS)
