"""Makes a graph's assertions speak of the user's inputs, and not of symbols such as ``u0``.

The tracer adds one for each thing that it assumed of a number that depends on a tensor's values.
"""

from collections.abc import Mapping
from typing import Any

from torch import fx

from rowdelta._compat.torch_export import op_name
from rowdelta.ir.inputs.guard_errors import COMPARISONS
from rowdelta.ir.inputs.input_sizes import InputLeaf

_Sources = Mapping[fx.Node, frozenset[str]]


def reword(inputs: Mapping[fx.Node, InputLeaf], graph: fx.Graph) -> None:
    """Give each assertion a message that names the ``inputs`` that its numbers come from."""
    checks = [node for node in graph.nodes if op_name(node) == "aten::_assert_scalar"]
    if not checks:
        return
    sources: dict[fx.Node, frozenset[str]] = {}
    for node in graph.nodes:
        own = frozenset([inputs[node].owner] if node in inputs else [])
        sources[node] = own.union(*(sources[other] for other in node.all_input_nodes))
    for check in checks:
        words = _condition_in_words(check.args[0], inputs, sources)
        check.update_arg(1, f"the program was exported for inputs where {words}")


def _condition_in_words(node: Any, inputs: Mapping[fx.Node, InputLeaf], sources: _Sources) -> str:
    name = _function_name(node)
    if name == "sym_not" and _function_name(node.args[0]) == "eq":
        name, node = "ne", node.args[0]
    if name not in COMPARISONS:
        return f"a condition on {_names(sources.get(node, frozenset()))} holds"
    left, right = (_number_in_words(side, inputs, sources) for side in node.args)
    return f"{left} {COMPARISONS[name]} {right}"


def _function_name(node: Any) -> str:
    return getattr(node.target, "__name__", "") if isinstance(node, fx.Node) else ""


def _number_in_words(node: Any, inputs: Mapping[fx.Node, InputLeaf], sources: _Sources) -> str:
    if not isinstance(node, fx.Node):
        return str(node)
    arguments: Any = node.args
    if op_name(node) == "aten::sym_size" and arguments[0] in inputs:
        size = inputs[arguments[0]].size(arguments[1])
        if size.size(1) == 1:
            return size.noun()
    return f"a number that the model computes from {_names(sources[node])}"


def _names(names: frozenset[str]) -> str:
    return " and ".join(sorted(names)) or "its inputs and weights"
