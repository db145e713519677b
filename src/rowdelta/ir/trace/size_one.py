"""Fits a program's guards to sizes 0 and 1: it takes them unless the model has branched on them.

To work out the strides of a result, ops such as ``reshape``, ``matmul`` and ``gru`` ask whether a
size is 1, and the answer becomes a guard. Any model with attention or a recurrent layer gets one.
The graph holds the whole op, though, and so does not depend on the answer.
"""

import sympy
from torch.export import ExportedProgram

from rowdelta._compat import torch_shapes
from rowdelta.model import attributes


def admit(program: ExportedProgram, branches: list[torch_shapes.SizeBranch]) -> None:
    """Drop those guards, and add one for each test of a size that the model's own code has made.

    torch and TorchRec test for size 0 only to save work, so their tests keep no such size out.
    """
    guards = torch_shapes.guards(program)
    kept = [guard.condition for guard in guards if not _is_about_strides(guard)]
    has_dropped_some = len(kept) < len(guards)
    added = []
    for condition, caller in branches:
        is_the_models = not attributes.is_from_a_library(caller)
        if is_the_models or (has_dropped_some and not _only_excludes_zero(condition)):
            added.append(condition)
    added = [condition for condition in added if condition.free_symbols]
    if has_dropped_some or added:
        torch_shapes.replace_guards(program, kept + added)


def _is_about_strides(guard: torch_shapes.Guard) -> bool:
    condition = guard.condition
    if not guard.is_below_an_op or not isinstance(condition, sympy.Ne):
        return False
    return any(side.is_number for side in condition.args)


def _only_excludes_zero(condition: sympy.Basic) -> bool:
    """torch takes a size not to be 0, and has no guard for that."""
    positive = {size: sympy.Dummy(positive=True, integer=True) for size in condition.free_symbols}
    compares_with_zero = isinstance(condition, sympy.Ne | sympy.Gt) and condition.rhs == 0
    return compares_with_zero or condition.xreplace(positive).doit() is sympy.true
