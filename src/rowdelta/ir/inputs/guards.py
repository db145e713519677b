"""The conditions on input sizes that export relied on, such as the branch that an ``if`` took."""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import sym_float, sym_max, sym_min, sym_not

from rowdelta.errors import FormatError

_FUNCTIONS = {"math": math, "max": max, "min": min, "abs": abs, "round": round, "float": sym_float}
_TORCH_FUNCTION = re.compile(r"\btorch\.sym_(max|min|float)\(")  # as some releases write those
_METHODS = ("size", "floor", "ceil", "trunc")
_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.Subscript, ast.Load, ast.IfExp, ast.Compare, ast.cmpop),
    *(ast.BinOp, ast.operator, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.unaryop),
)


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id == "L" or node.id in _FUNCTIONS
    if isinstance(node, ast.Attribute):
        return not node.attr.startswith("__")
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) or getattr(node.func, "attr", None) in _METHODS
    return isinstance(node, _SYNTAX)


class _Arguments(dict[str, Any]):
    """A call's arguments, by the names that guards use."""

    def __missing__(self, name: str) -> Any:
        """Return ``*name``, whose items export calls ``name_0`` and so on, or else ``**name``."""
        pattern = re.compile(rf"{re.escape(name)}_\d+")
        return [value for key, value in self.items() if pattern.fullmatch(key)] or self


def _as_function(
    guard: ast.Expression, functions: Mapping[str, object] = _FUNCTIONS
) -> Callable[[_Arguments], object]:
    """Compile a guard to a function of ``L``, which is quicker to call than ``eval``."""
    function: Any = ast.parse("lambda L: None", mode="eval")
    function.body.body = guard.body
    return eval(compile(function, "<guard>", "eval"), {"__builtins__": {}, **functions})


def evaluate(part: ast.expr, arguments: Mapping[str, Any]) -> Any:
    """Return the value of a part of one of the expressions of a ``Guards``."""
    return _as_function(ast.Expression(part))(_Arguments(arguments))


def _traced_value(guard: ast.expr, arguments: _Arguments) -> Any:
    """Evaluate a guard on traced sizes, without asking for the truth of any part of it."""
    if isinstance(guard, ast.BoolOp):
        combine = operator.and_ if isinstance(guard.op, ast.And) else operator.or_
        return functools.reduce(combine, (_traced_value(part, arguments) for part in guard.values))
    if isinstance(guard, ast.UnaryOp) and isinstance(guard.op, ast.Not):
        return sym_not(_traced_value(guard.operand, arguments))
    functions = _FUNCTIONS | {
        "max": lambda *sizes: functools.reduce(sym_max, sizes),
        "min": lambda *sizes: functools.reduce(sym_min, sizes),
    }
    return _as_function(ast.Expression(guard), functions)(arguments)


def _divides_by_a_size(node: ast.AST) -> bool:
    if not isinstance(node, ast.BinOp) or isinstance(node.right, ast.Constant):
        return False
    return isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mod)


class Guards:
    """torch's guard expressions, which read a mapping ``L`` of the arguments."""

    def __init__(self, expressions: Sequence[str]) -> None:
        # The graph calls ordinary ops, which take any memory layout.
        on_sizes = [e for e in expressions if ".stride()" not in e and "_offset()" not in e]
        self.expressions = [_TORCH_FUNCTION.sub(r"\1(", expression) for expression in on_sizes]
        self._tests: list[tuple[str, Callable[[_Arguments], object]]] = []
        for expression in self.expressions:
            try:
                tree = ast.parse(expression, mode="eval")
            except SyntaxError:
                tree = None
            if tree is None or not all(map(_is_arithmetic, ast.walk(tree))):
                raise FormatError(f"the program's guard {expression!r} is not arithmetic on sizes")
            self._tests.append((expression, _as_function(tree)))

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return Guards, (self.expressions,)  # lambdas cannot be pickled

    def failing(self, arguments: Mapping[str, Any]) -> list[str]:
        """Return the expressions that do not hold for these arguments."""
        named, failing = _Arguments(arguments), []
        for expression, test in self._tests:
            try:
                holds = test(named)
            except ZeroDivisionError:  # by a size
                holds = False
            if not holds:
                failing.append(expression)
        return failing

    def traced(self, arguments: Mapping[str, Any]) -> list[Any]:
        """Return the condition of each expression, for arguments whose sizes are being traced.

        It leaves out those that divide by a size, since a size of 0 would kill native code.
        """
        guards = [ast.parse(expression, mode="eval").body for expression in self.expressions]
        safe = [guard for guard in guards if not any(map(_divides_by_a_size, ast.walk(guard)))]
        return [_traced_value(guard, _Arguments(arguments)) for guard in safe]
