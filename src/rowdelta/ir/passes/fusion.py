"""Finds a collection's capture and lookups in a graph, and puts one call in their place.

Files keep the capture and the lookups separate, so the files of every release are fused alike.
Lookups that match no pattern here stay as they are, which is only slower.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from rowdelta._compat.torch_export import OpOverload, named_arguments, op_name, writes_data
from rowdelta.ir.passes import peepholes
from rowdelta.ops import capture, lookup, native_lookup, tracked_lookup

_aten = torch.ops.aten
METADATA_CHECK = "aten::_assert_tensor_metadata"
_BATCH = ("values", "lengths", "num_keys")
_REPEATED = ("aten::diff", "aten::view", "rowdelta::pad_bags")  # export repeats these for each op


def fuse_pooled(graph: fx.Graph) -> None:
    """Replace each capture and its pooled lookup with one op, which can still be traced."""
    for node in graph.find_nodes(op="call_function", target=capture.op):
        _fuse_pooled(node)


def bind_float_sequences(
    routes: Sequence[int], pairs: Sequence[int], num_keys: int, weights: list[fx.Node]
) -> Callable[..., Any]:
    return tracked_lookup.TrackedSequences(routes, pairs, num_keys, len(weights)).call


def fuse_sequences(graph: fx.Graph, bind: Callable[..., Any] = bind_float_sequences) -> None:
    """Replace each capture and its sequence lookups with one Python call, which ``bind`` makes."""
    for node in graph.find_nodes(op="call_function", target=capture.op):
        _fuse_sequences(node, bind)


def bypass_dispatcher(graph: fx.Graph) -> None:
    """Replace each op from ``fuse_pooled`` with a Python call that holds its constant arguments."""
    for node in list(graph.nodes):
        if node.target is tracked_lookup.pooling_op:
            arguments: Any = node.args
            *tensors, routes, lookups, num_keys = arguments
            pooling = tracked_lookup.TrackedPooling(routes, lookups, num_keys, len(tensors[2]))
            node.target, node.args = pooling.call, tuple(tensors)


def compile_kernels(graph: fx.Graph) -> None:
    """Compile the kernels that the graph's lookups need on a CPU."""
    for node in graph.nodes:
        if node.target is lookup.op:
            given = named_arguments(node)
            for table in given["weights"]:
                _compile_for(table, given["values"], given["per_sample_weights"] is not None)
        elif sequence := _match_sequence(node):
            _compile_for(sequence.weight, sequence.split.all_input_nodes[0], is_weighted=False)


def _compile_for(table: fx.Node, ids: fx.Node, is_weighted: bool) -> None:
    weight, values = table.meta.get("val"), ids.meta.get("val")
    if weight is not None and values is not None:
        native_lookup.compile_for(int(weight.shape[1]), weight.dtype, values.dtype, is_weighted)


def _fuse_pooled(capturing: fx.Node) -> None:
    graph, captured = capturing.graph, named_arguments(capturing)
    for node in _calls_before_next_write(capturing):
        if node.target is not lookup.op:
            continue
        given = named_arguments(node)
        if not all(are_equal(given[name], captured[name]) for name in _BATCH):
            continue
        tensors = [given[name] for name in ("weights", "values", "lengths", "per_sample_weights")]
        constants = [captured["routes"], given["routes"], given["num_keys"]]
        arguments = (captured["marks"], captured["counts"], *tensors, *constants)
        with graph.inserting_before(node):
            fused = graph.call_function(tracked_lookup.pooling_op, arguments)
        node.replace_all_uses_with(fused)
        graph.erase_node(node)
        graph.erase_node(capturing)
        peepholes.skip_regrouping(fused)
        return


class _SequenceLookup(NamedTuple):
    """One key's lookup: ``result`` is the float32 rows of ``weight`` for its part of ``split``."""

    embedding: fx.Node
    result: fx.Node
    weight: fx.Node
    split: fx.Node
    key: int


def _fuse_sequences(capturing: fx.Node, bind: Callable[..., Any]) -> None:
    graph, captured = capturing.graph, named_arguments(capturing)
    candidates = map(_match_sequence, _calls_before_next_write(capturing))
    sequences = [sequence for sequence in candidates if sequence is not None]
    if not sequences:
        return
    split = sequences[0].split
    sizes = _sizes_by_key(split, captured)
    if sizes is None:
        return
    sequences = [sequence for sequence in sequences if sequence.split is split]
    weights = list(dict.fromkeys(sequence.weight for sequence in sequences))
    tables = {weight: number for number, weight in enumerate(weights)}
    lookups = [n for sequence in sequences for n in (sequence.key, tables[sequence.weight])]
    target = bind(captured["routes"], lookups, captured["num_keys"], weights)
    arguments = (captured["marks"], captured["counts"], weights, captured["values"], sizes)
    with graph.inserting_before(sequences[0].embedding):
        fused = graph.call_function(target, arguments)
        results = [graph.call_function(operator.getitem, (fused, n)) for n in range(len(sequences))]
    for sequence, result in zip(sequences, results, strict=True):
        for check in list(sequence.embedding.users):
            if op_name(check) == METADATA_CHECK:
                graph.erase_node(check)
        sequence.result.replace_all_uses_with(result)
        peepholes.erase_with_inputs(sequence.result)
    graph.erase_node(capturing)


def _match_sequence(node: fx.Node) -> _SequenceLookup | None:
    if node.target is not _aten.embedding.default or len(node.args) != 2 or node.kwargs:
        return None
    weight, ids = node.all_input_nodes
    if weight.op != "placeholder" or ids.target is not operator.getitem:
        return None
    part: Any = ids.args
    split, key = part
    if split.target is not _aten.split_with_sizes.default:
        return None
    users = [user for user in node.users if op_name(user) != METADATA_CHECK]
    if len(users) == 1 and _is_cast_to_float32(users[0]):
        return _SequenceLookup(node, users[0], weight, split, key)
    if getattr(node.meta.get("val"), "dtype", None) == torch.float32:
        return _SequenceLookup(node, node, weight, split, key)
    return None


def _is_cast_to_float32(node: fx.Node) -> bool:
    if op_name(node) not in ("aten::to", "aten::_to_copy"):
        return False
    given = named_arguments(node)
    return given.keys() == {"self", "dtype"} and given["dtype"] == torch.float32


def _sizes_by_key(split: fx.Node, captured: dict[str, Any]) -> fx.Node | None:
    """Find the list of each key's number of ids, if ``split`` cuts the captured ids by it."""
    values, parts = split.args[:2]
    if values is not captured["values"] or not isinstance(parts, list):
        return None
    sizes = peepholes.source_of_items(parts)
    if sizes is None or sizes.target != "tolist" or len(parts) != captured["num_keys"]:
        return None
    matrix = peepholes.summed_matrix(sizes.all_input_nodes[0])
    if matrix is None or not peepholes.is_matrix_view(matrix):
        return None
    viewed: Any = matrix.args
    lengths, shape = viewed
    is_by_key = shape[0] == captured["num_keys"]
    return sizes if is_by_key and are_equal(lengths, captured["lengths"]) else None


def _calls_before_next_write(node: fx.Node) -> list[fx.Node]:
    """Return the calls that follow ``node``, up to the first that may write to a tensor."""
    following = []
    while only_reads(node := node.next):
        following.append(node)
    return following


def only_reads(node: fx.Node) -> bool:
    """Return whether the node is a call that is known to write to no tensor."""
    is_plain = isinstance(node.target, OpOverload) or node.target in peepholes.ARITHMETIC
    is_list = node.op == "call_method" and node.target == "tolist"
    return is_list or (is_plain and not writes_data(node))


def are_equal(left: Any, right: Any) -> bool:
    """Return whether two arguments are the same, or come from the same ops on the same inputs."""
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(are_equal, left, right))
    if not isinstance(left, fx.Node) or not isinstance(right, fx.Node) or left is right:
        return bool(left == right)
    if left.target is not right.target or op_name(left) not in _REPEATED:
        return False
    return left.kwargs == right.kwargs and are_equal(left.args, right.args)
