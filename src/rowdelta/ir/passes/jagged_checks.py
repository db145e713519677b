"""Puts checks into a graph for the lengths and offsets that no check of the request covers."""

import operator
from collections.abc import Iterator
from typing import Any

from torch import fx

from rowdelta._compat import torch_export
from rowdelta._compat.torch_export import pytree
from rowdelta.ir.inputs import inverse_indices, lengths, offsets
from rowdelta.ir.passes import jagged_uses
from rowdelta.ir.passes.jagged_uses import VIEWS, Use
from rowdelta.ops import calls, capture, strides

_COPIES = ("aten::to", "aten::_to_copy", "aten::contiguous")
_LENGTHS_TO_OFFSETS = "fbgemm::asynchronous_complete_cumsum"


def needs_checks(graph: fx.Graph, in_spec: pytree.TreeSpec | None) -> bool:
    """``in_spec`` describes the graph's last inputs, if those are a request that was checked."""
    return any(True for _ in _unchecked(graph, in_spec)) or bool(_uncounted(graph, in_spec))


def insert_checks(graph: fx.Graph, in_spec: pytree.TreeSpec | None) -> None:
    """Check each jagged tensor once, and make all that follows read what the check returns."""
    for node, use in _unchecked(graph, in_spec):
        if use.lengths is not None:
            _check_lengths(node, use, use.lengths)
        if use.offsets is not None:
            _check_offsets(node, use, use.offsets)
    for node, counts in _uncounted(graph, in_spec):
        _count_clamped(node, counts)


def _requested(graph: fx.Graph, in_spec: pytree.TreeSpec | None) -> list[Use]:
    if in_spec is None:
        return []
    inputs = list(graph.find_nodes(op="placeholder"))
    return list(jagged_uses.among(inputs[len(inputs) - in_spec.num_leaves :], in_spec))


def _unchecked(graph: fx.Graph, in_spec: pytree.TreeSpec | None) -> Iterator[tuple[fx.Node, Use]]:
    """Uses that have either lengths or offsets. Each is judged on the graph as it is by then."""
    requested = _requested(graph, in_spec)
    for node in list(graph.nodes):
        for index in range(len(jagged_uses.of_node(node))):
            use = jagged_uses.of_node(node)[index]
            if use.lengths is not None and not _is_safe(use, use.lengths, requested):
                yield node, use._replace(offsets=None)
            use = jagged_uses.of_node(node)[index]
            if use.offsets is not None and not _is_safe(use, use.offsets, requested):
                yield node, use._replace(lengths=None)


def _is_safe(use: Use, bounds: fx.Node, requested: list[Use]) -> bool:
    """Whether ``bounds``, the lengths or the offsets of the use, are known to fit its values."""
    source, are_offsets = _source(bounds), bounds is use.offsets
    if are_offsets and torch_export.op_name(source) == _LENGTHS_TO_OFFSETS:
        source, are_offsets = _source(source.all_input_nodes[0]), False
    for known in [*requested, *_vouched_for_by(source)]:
        has_bounds = source is (known.offsets if are_offsets else known.lengths)
        has_weights = use.weights is None or _have_one_size(use.weights, known.weights)
        if has_bounds and has_weights and _have_one_size(use.values, known.values):
            return True
    return False


def _vouched_for_by(node: fx.Node) -> list[Use]:
    """The jagged tensor of a node that is a check, or a result of a permute, which has one."""
    args: Any = node.args
    if node.target is lengths.checked:
        return [Use(args[0], args[2], lengths=node)]
    if node.target is offsets.checked and args[3]:
        return [Use(args[0], args[2], offsets=node)]
    if node.target is operator.getitem and torch_export.op_name(args[0]) in jagged_uses.PERMUTES:
        results = {result.args[1]: result for result in args[0].users}
        if 1 in results:
            return [Use(results[1], results.get(2), lengths=results.get(0))]
    return []


def _source(node: fx.Node, through: tuple[str, ...] = VIEWS + _COPIES) -> fx.Node:
    while torch_export.op_name(node) in through:
        node = node.all_input_nodes[0]
    return node


def _have_one_size(node: fx.Node, other: fx.Node | None) -> bool:
    return other is not None and _source(node, _COPIES) is _source(other, _COPIES)


def _check_lengths(node: fx.Node, use: Use, given: fx.Node) -> None:
    """As early as can be: TorchRec sums the lengths first, and FBGEMM allocates by those sums."""
    graph = node.graph
    needed = [other for other in graph.nodes if other < node and _must_precede(other, use)]
    ready = max(needed)
    while torch_export.op_name(given) in VIEWS and given > ready:
        given = given.all_input_nodes[0]
    arguments = (use.values, given, use.weights, use.num_keys, _counts_after(node))
    with graph.inserting_after(max(ready, given)):
        check = graph.call_function(lengths.checked, arguments)
    given.replace_all_uses_with(check, lambda user: user > check)


def _check_offsets(node: fx.Node, use: Use, given: fx.Node) -> None:
    arguments = (use.values, given, use.weights, True, _counts_after(node), lengths.NAME)
    with node.graph.inserting_before(node):
        check = node.graph.call_function(offsets.checked, arguments)
    given.replace_all_uses_with(check, lambda user: user > check)


def _uncounted(graph: fx.Graph, in_spec: pytree.TreeSpec | None) -> list[tuple[fx.Node, fx.Node]]:
    """Calls of ``example_bags`` that may clamp unseen, each with its collection's counts."""
    requested = [(use.lengths, use.inverse_indices) for use in _requested(graph, in_spec)]
    found, counts = [], None
    for node in graph.nodes:
        if node.target is capture.op:
            counts = torch_export.named_arguments(node)["counts"]
        if node.target is not strides.example_op or counts is None or counts.op != "placeholder":
            continue
        given = torch_export.named_arguments(node)
        is_requested = (given["lengths"], given["inverse_indices"]) in requested
        is_counted = any(user.target is inverse_indices.counted for user in node.users)
        if given["inverse_indices"] is not None and not is_requested and not is_counted:
            found.append((node, counts))
    return found


def _count_clamped(node: fx.Node, counts: fx.Node) -> None:
    given = torch_export.named_arguments(node)
    arguments = (node, given["inverse_indices"], given["keys"], counts)
    with node.graph.inserting_after(node):
        count = node.graph.call_function(inverse_indices.counted, arguments)
    node.replace_all_uses_with(count, lambda user: user is not count)


def _must_precede(node: fx.Node, use: Use) -> bool:
    """Whether a check reads this node, or the node could still be filling the lengths in."""
    if node.op == "placeholder" or node in (use.values, use.weights):
        return True
    runs_a_graph = any(argument.op == "get_attr" for argument in node.all_input_nodes)
    return runs_a_graph or (torch_export.writes_data(node) and node.target not in calls.CAPTURE_OPS)


def _counts_after(node: fx.Node) -> fx.Node | None:
    """The counts of the first capture that is this node, or that reads what it computes."""
    downstream = {node}
    for other in node.graph.nodes:
        if not downstream.isdisjoint(other.all_input_nodes):
            downstream.add(other)
        if other in downstream and other.target is capture.op:
            counts = torch_export.named_arguments(other)["counts"]
            return counts if counts.op == "placeholder" else None
    return None
