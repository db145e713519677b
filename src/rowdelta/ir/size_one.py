"""Lets a program take a batch of one, where only the tracer's bookkeeping stood against that.

To work out the strides of a result, ops such as ``reshape``, ``matmul`` and ``gru`` ask whether a
size is 1, and the answer becomes a guard. Any model with attention or a recurrent layer gets one.
The graph holds the whole op, though, and so does not depend on the answer.
"""

import sympy
from torch.export import ExportedProgram

from rowdelta.private import torch_shapes


def admit(program: ExportedProgram, branches: list[sympy.Basic]) -> None:
    """Drop those guards. ``branches`` are the model's own tests of sizes, which must still hold."""
    guards = torch_shapes.guards(program)
    kept = [guard.condition for guard in guards if not _is_about_strides(guard)]
    if len(kept) < len(guards):
        kept += [condition for condition in branches if not _only_excludes_zero(condition)]
        torch_shapes.replace_guards(program, kept)


def _is_about_strides(guard: torch_shapes.Guard) -> bool:
    condition = guard.condition
    if not guard.is_below_an_op or not isinstance(condition, sympy.Ne):
        return False
    return any(side.is_number for side in condition.args)


def _only_excludes_zero(condition: sympy.Basic) -> bool:
    """torch takes a size not to be 0, and has no guard for that."""
    positive = {size: sympy.Dummy(positive=True, integer=True) for size in condition.free_symbols}
    compares_with_zero = isinstance(condition, sympy.Ne | sympy.Gt) and condition.rhs == 0
    return compares_with_zero or condition.xreplace(positive) is sympy.true
