"""Says why a request fails a guard, in terms of the user's inputs and not of torch's expression."""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
from torch import Tensor

from rowdelta.ir.inputs import guards, naming
from rowdelta.ir.inputs.input_sizes import InputLeaf

# How each comparison reads, by the name that it has in ``operator``.
COMPARISONS = {
    "eq": "is",
    "ne": "is not",
    "lt": "is less than",
    "le": "is at most",
    "gt": "is more than",
    "ge": "is at least",
}
_COMPARISON_NAMES = {
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt"},
    **{ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}


def explain(
    guard: str, arguments: Mapping[str, Any], leaves: Sequence[InputLeaf], names: Sequence[str]
) -> str:
    """Return the message for a guard that does not hold.

    Args:
        arguments: What the guard reads. No tensor may stand twice among its ``flat_args``.
        leaves: What each of those flat arguments is.
        names: The name of each.
    """
    reader = _GuardReader(arguments, leaves, names)
    condition = ast.parse(guard, mode="eval").body
    words = reader.in_words(condition)
    if len(reader.facts) == 2 and reader.asks_for_equal_sizes(condition):
        return " but ".join(f"{subject} {amount}" for subject, amount in reader.facts.values())
    amounts: dict[str, list[str]] = {}
    for subject, amount in reader.facts.values():
        amounts.setdefault(subject, []).append(amount)
    facts = ", and ".join(f"{subject} {' and '.join(of_it)}" for subject, of_it in amounts.items())
    return f"{facts}, but the program was exported for inputs where {words}"


class _GuardReader:
    """Turns a guard into words. ``facts`` collects what the request has for each size in it."""

    def __init__(
        self, arguments: Mapping[str, Any], leaves: Sequence[InputLeaf], names: Sequence[str]
    ) -> None:
        self.facts: dict[sympy.Symbol, tuple[str, str]] = {}  # as ("seq has", "a batch of 3")
        self._arguments = arguments
        self._names = names
        pairs = zip(arguments["flat_args"], leaves, strict=True)
        self._leaves = {value: leaf for value, leaf in pairs if isinstance(value, Tensor)}

    def in_words(self, condition: ast.expr) -> str:
        if isinstance(condition, ast.BoolOp):
            word = " and " if isinstance(condition.op, ast.And) else ", or "
            return word.join(map(self.in_words, condition.values))
        if isinstance(condition, ast.UnaryOp) and isinstance(condition.op, ast.Not):
            return f"it is false that {self.in_words(condition.operand)}"
        if not isinstance(condition, ast.Compare):
            return str(self._formula(condition))
        left, right = self._formula(condition.left), self._formula(condition.comparators[0])
        name = _COMPARISON_NAMES.get(type(condition.ops[0]), "eq")
        _, remainder = left.as_coeff_Mul()
        if isinstance(remainder, sympy.Mod) and right == 0 and name in ("eq", "ne"):
            dividend, divisor = _without_common_factor(*remainder.args)
            return f"{dividend} {COMPARISONS[name]} a multiple of {divisor}"
        for size, other in ((left, right), (right, left)):  # as a slice of a fixed table gives
            if name == "eq" and other.func == sympy.Function("min") and size in other.args:
                return f"{size} is at most {sum(other.args) - size}"
        left, right = _without_common_factor(left, right)
        return f"{left} {COMPARISONS[name]} {sympy.sstr(right, full_prec=False)}"

    def asks_for_equal_sizes(self, condition: ast.expr) -> bool:
        if not isinstance(condition, ast.Compare) or not isinstance(condition.ops[0], ast.Eq):
            return False
        first, second = self.facts
        difference = self._formula(condition.left) - self._formula(condition.comparators[0])
        return sympy.cancel(difference / (first - second)).is_number

    def _formula(self, node: ast.expr) -> sympy.Expr:
        """Convert arithmetic to sympy, which cancels a number of keys, as in ``6 * batch // 6``."""
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            return sympy.sympify(node.value)
        if isinstance(node, ast.Subscript | ast.Attribute):
            return self._input(node)
        operands = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        if isinstance(node, ast.BinOp | ast.UnaryOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](*map(self._formula, operands))
        if isinstance(node, ast.Call):
            function = ast.unparse(node.func).removeprefix("math.")
            return sympy.Function(function)(*map(self._formula, node.args))
        return sympy.Symbol(f"a function of ({', '.join(map(self.in_words, operands))})")

    def _input(self, node: ast.Subscript | ast.Attribute) -> sympy.Expr:
        """Convert a size, which guards write as ``tensor.size()[dim]``, or a number."""
        value = guards.evaluate(node, self._arguments)
        if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Call):
            method: Any = node.value.func
            tensor = guards.evaluate(method.value, self._arguments)
            size = self._leaves[tensor].size(ast.literal_eval(node.slice))
            symbol = sympy.Symbol(size.noun(), integer=True)
            self.facts[symbol] = f"{size.owner} has", size.amount(size.count(int(value)))
            return size.size(symbol)
        symbol = sympy.Symbol(naming.in_guard(ast.unparse(node), self._names))
        self.facts[symbol] = f"{symbol} is", str(value)
        return symbol


def _without_common_factor(left: sympy.Expr, right: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    factor = sympy.gcd(left.as_content_primitive()[0], right.as_content_primitive()[0])
    return left / factor, right / factor
