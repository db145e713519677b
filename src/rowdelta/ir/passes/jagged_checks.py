"""Inserts ``inputs.graph_checks`` for the lengths and offsets that no check of the request covers.

Each pass yields a node just before it inserts a check for it. So a caller that stops at the first
learns that a check is missing, and leaves the graph as it was. ``in_spec`` describes a graph's last
inputs if those are a checked request. It is None for a subgraph.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torchrec import KeyedJaggedTensor

from rowdelta._compat import torch_export
from rowdelta._compat.torch_export import pytree
from rowdelta.ir.inputs import graph_checks, naming
from rowdelta.ir.inputs.graph_checks import JAGGED_NAME
from rowdelta.ir.passes import rebuilt_calls
from rowdelta.ops import calls, capture, strides

_VIEWS = ("aten::view", "aten::reshape")
_PERMUTES = (
    "fbgemm::permute_1D_sparse_data",
    "fbgemm::permute_2D_sparse_data",
    "fbgemm::permute_2D_sparse_data_input1D",
    "fbgemm::permute_sparse_data",
)
_QUANTIZED_LOOKUPS = (
    "fbgemm::bounds_check_indices",  # comes first, and would quietly repair the offsets
    "fbgemm::int_nbit_split_embedding_codegen_lookup_function",
    "fbgemm::int_nbit_split_embedding_uvm_caching_codegen_lookup_function",
)
_TO_DENSE = ("fbgemm::jagged_1d_to_dense", "fbgemm::jagged_2d_to_dense")
_NESTED_TO_DENSE = ("fbgemm::jagged_to_padded_dense", "fbgemm::jagged_to_padded_dense_forward")

_COPIES = ("aten::to", "aten::_to_copy", "aten::contiguous")
_LENGTHS_TO_OFFSETS = "fbgemm::asynchronous_complete_cumsum"


class JaggedUse(NamedTuple):
    """The nodes that are read together as one jagged tensor."""

    values: fx.Node
    weights: fx.Node | None = None
    lengths: fx.Node | None = None
    offsets: fx.Node | None = None
    num_keys: int = 1
    inverse_indices: fx.Node | None = None


def check_bag_offsets(graph: fx.Graph, _: pytree.TreeSpec | None) -> Iterator[fx.Node]:
    """Check the offsets of each ``embedding_bag``, unless they are known to be sound."""
    for node in filter(torch_export.is_embedding_bag, graph.nodes):
        given = torch_export.named_arguments(node)
        ids, offsets = given["indices"], given["offsets"]
        made_for_rows_of_a_matrix = offsets.target is torch.ops.aten.arange.start_step
        if offsets.target is graph_checks.check_offsets or made_for_rows_of_a_matrix:
            continue
        yield node
        weights, closed = given.get("per_sample_weights"), given.get("include_last_offset", False)
        arguments = (ids, offsets, weights, closed, _counts_of(ids))
        with graph.inserting_before(node):
            node.update_arg(2, graph.call_function(graph_checks.check_offsets, arguments))


def check_jagged_uses(graph: fx.Graph, in_spec: pytree.TreeSpec | None) -> Iterator[fx.Node]:
    """Check each jagged tensor once, and make all later nodes read what the check returns."""
    requested = _requested(graph, in_spec)
    for node in list(graph.nodes):
        for index in range(len(_uses_in(node))):
            use = _uses_in(node)[index]
            if use.lengths is not None and not _is_safe(use, use.lengths, requested):
                yield node
                _insert_lengths_check(node, use, use.lengths)
            use = _uses_in(node)[index]  # a new check may have replaced its nodes
            if use.offsets is not None and not _is_safe(use, use.offsets, requested):
                yield node
                _insert_offsets_check(node, use, use.offsets)


def check_inverse_indices(graph: fx.Graph, in_spec: pytree.TreeSpec | None) -> Iterator[fx.Node]:
    """Make each ``example_bags`` that could clamp unnoticed report that to its collection."""
    requested = [(use.lengths, use.inverse_indices) for use in _requested(graph, in_spec)]
    counts = None
    for node in list(graph.nodes):
        if node.target is capture.op:
            counts = torch_export.named_arguments(node)["counts"]
        if node.target is not strides.example_op or counts is None or counts.op != "placeholder":
            continue
        given = torch_export.named_arguments(node)
        is_requested = (given["lengths"], given["inverse_indices"]) in requested
        is_checked = any(user.target is graph_checks.check_inverse for user in node.users)
        if given["inverse_indices"] is not None and not is_requested and not is_checked:
            yield node
            arguments = (node, given["inverse_indices"], given["keys"], counts)
            with graph.inserting_after(node):
                check = graph.call_function(graph_checks.check_inverse, arguments)
            node.replace_all_uses_with(check, functools.partial(operator.is_not, check))


def _requested(graph: fx.Graph, in_spec: pytree.TreeSpec | None) -> list[JaggedUse]:
    """Return the jagged tensors of the request, which are checked before the graph runs."""
    if in_spec is None:
        return []
    inputs = list(graph.find_nodes(op="placeholder"))
    return list(_uses_among(inputs[len(inputs) - in_spec.num_leaves :], in_spec))


def _is_safe(use: JaggedUse, bounds: fx.Node, requested: list[JaggedUse]) -> bool:
    """Return whether ``bounds``, the use's lengths or offsets, are known to fit its values."""
    source, are_offsets = _source(bounds), bounds is use.offsets
    if are_offsets and torch_export.op_name(source) == _LENGTHS_TO_OFFSETS:
        source, are_offsets = _source(source.all_input_nodes[0]), False
    for known in [*requested, *_made_safe_by(source)]:
        has_bounds = source is (known.offsets if are_offsets else known.lengths)
        has_weights = use.weights is None or _have_one_size(use.weights, known.weights)
        if has_bounds and has_weights and _have_one_size(use.values, known.values):
            return True
    return False


def _made_safe_by(node: fx.Node) -> list[JaggedUse]:
    """Return the jagged tensor of a check, or of a permute's result, whose input is checked."""
    args: Any = node.args
    if node.target is graph_checks.check_lengths:
        return [JaggedUse(args[0], args[2], lengths=node)]
    if node.target is graph_checks.check_offsets and args[3]:
        return [JaggedUse(args[0], args[2], offsets=node)]
    if node.target is operator.getitem and torch_export.op_name(args[0]) in _PERMUTES:
        results = {result.args[1]: result for result in args[0].users}
        if 1 in results:
            return [JaggedUse(results[1], results.get(2), lengths=results.get(0))]
    return []


def _source(node: fx.Node, through: tuple[str, ...] = _VIEWS + _COPIES) -> fx.Node:
    while torch_export.op_name(node) in through:
        node = node.all_input_nodes[0]
    return node


def _have_one_size(node: fx.Node, other: fx.Node | None) -> bool:
    return other is not None and _source(node, _COPIES) is _source(other, _COPIES)


def _insert_lengths_check(node: fx.Node, use: JaggedUse, given: fx.Node) -> None:
    """Check as early as possible: TorchRec sums the lengths, and FBGEMM allocates by the sums."""
    graph = node.graph
    needed = [other for other in graph.nodes if other < node and _must_precede(other, use)]
    ready = max(needed)
    while torch_export.op_name(given) in _VIEWS and given > ready:
        given = given.all_input_nodes[0]
    arguments = (use.values, given, use.weights, use.num_keys, _counts_after(node))
    with graph.inserting_after(max(ready, given)):
        check = graph.call_function(graph_checks.check_lengths, arguments)
    given.replace_all_uses_with(check, lambda user: user > check)


def _insert_offsets_check(node: fx.Node, use: JaggedUse, given: fx.Node) -> None:
    arguments = (use.values, given, use.weights, True, _counts_after(node), JAGGED_NAME)
    with node.graph.inserting_before(node):
        check = node.graph.call_function(graph_checks.check_offsets, arguments)
    given.replace_all_uses_with(check, lambda user: user > check)


def _must_precede(node: fx.Node, use: JaggedUse) -> bool:
    """Return whether the check reads this node, or the node could still be writing the lengths."""
    if node.op == "placeholder" or node in (use.values, use.weights):
        return True
    runs_a_graph = any(argument.op == "get_attr" for argument in node.all_input_nodes)
    return runs_a_graph or (torch_export.writes_data(node) and node.target not in calls.CAPTURE_OPS)


def _counts_of(ids: fx.Node) -> fx.Node | None:
    """Find the counters of the capture that records these ids."""
    for call in calls.capture_calls(ids.graph):
        if call.op is capture.op and call.arguments["values"] is ids:
            return call.arguments["counts"]
    return None


def _counts_after(node: fx.Node) -> fx.Node | None:
    """Find the counters of the first capture that is this node, or that reads its result."""
    downstream = {node}
    for other in node.graph.nodes:
        if not downstream.isdisjoint(other.all_input_nodes):
            downstream.add(other)
        if other in downstream and other.target is capture.op:
            counts = torch_export.named_arguments(other)["counts"]
            return counts if counts.op == "placeholder" else None
    return None


def _uses_in(node: fx.Node) -> list[JaggedUse]:
    """Return the jagged tensors that the node indexes."""
    if node.target is rebuilt_calls.call_rebuilt:
        args: Any = node.args
        return list(_uses_among(args[1], rebuilt_calls.structure_of(args[2]).in_spec))
    name = torch_export.op_name(node)
    if name is None:
        return []
    given = torch_export.named_arguments(node)
    if node.target is capture.op:
        return [_captured(given["values"], given["lengths"], given["num_keys"])]
    if name in _PERMUTES:
        return [JaggedUse(given["values"], given.get("weights"), lengths=given["lengths"])]
    if name in _QUANTIZED_LOOKUPS:
        weights = given.get("indice_weights", given.get("weights"))
        return [JaggedUse(given["indices"], weights, offsets=given["offsets"])]
    if name in _TO_DENSE:
        return [JaggedUse(given["values"], offsets=given["offsets"])]
    if name in _NESTED_TO_DENSE and len(given["offsets"]) == 1:
        return [JaggedUse(given["values"], offsets=given["offsets"][0])]
    return []


def _captured(values: fx.Node, lengths: fx.Node | None, num_keys: int) -> JaggedUse:
    """Return a capture's jagged tensor, with the lengths as they were before any padding."""
    if lengths is not None and torch_export.op_name(lengths) in _VIEWS:
        source = lengths.all_input_nodes[0]
        if source.target is strides.pad_op:
            return JaggedUse(values, lengths=source.all_input_nodes[0])
    return JaggedUse(values, lengths=lengths, num_keys=num_keys)


def _uses_among(leaves: Sequence[Any], spec: pytree.TreeSpec) -> Iterator[JaggedUse]:
    """Yield the jagged tensors in a flattened tree of nodes."""
    if fields := naming.jagged_fields(spec):
        given = dict(zip(fields, leaves, strict=False))
        is_keyed = spec.type is KeyedJaggedTensor
        has_one_batch_size = is_keyed and given.get("stride_per_key_per_rank") is None
        num_keys = len(spec.context) if has_one_batch_size else 1
        tensors = given["values"], given["weights"], given["lengths"], given["offsets"]
        yield JaggedUse(*tensors, num_keys, given.get("inverse_indices"))
        return
    start = 0
    for child in spec.children():
        yield from _uses_among(leaves[start : start + child.num_leaves], child)
        start += child.num_leaves
