"""Puts one call in place of a quantized collection's capture and FBGEMM kernels.

The nodes that the call replaces become a graph of their own, which the call runs whenever the
native kernel declines a batch. So such a batch gets the answer, or the error, of the saved graph.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from rowdelta._compat.torch_export import named_arguments, op_name
from rowdelta.ir.inputs import graph_checks
from rowdelta.ir.passes import fusion, peepholes, quantized_kernels
from rowdelta.ir.passes.quantized_kernels import (
    BOUNDS_CHECK,
    CASTS,
    BatchNodes,
    Constants,
    KernelNodes,
)
from rowdelta.kernels.lookup_plan import UNPOOLED
from rowdelta.ops import capture
from rowdelta.ops.tracked_lookup import QuantizedLookup

_aten = torch.ops.aten

# The ops between a batch and a kernel's results. None has an effect, so each can be moved.
_MOVABLE = frozenset(
    (
        *(quantized_kernels.LOOKUP, quantized_kernels.LENGTHS_TO_OFFSETS),
        *(*quantized_kernels.LITERALS, *CASTS, "fbgemm::permute_2D_sparse_data"),
        *("aten::view", "aten::sum", "aten::sym_size", "aten::new_zeros", "aten::full"),
        *("aten::cat", "aten::split_with_sizes"),
    )
)
_CHECKS = (graph_checks.check_lengths, graph_checks.check_offsets)


class _Group(NamedTuple):
    """The kernels that one call replaces.

    Attributes:
        features: The kernel, and the feature within it, of each of the call's lookups.
        results: One node for all pooled lookups, or one for each that is not pooled.
        sizes: If they are not pooled, the list of each key's number of ids.
    """

    kernels: Sequence[KernelNodes]
    features: list[tuple[KernelNodes, int]]
    results: list[fx.Node]
    sizes: fx.Node | None = None


def fuse(constants: Constants, graph: fx.Graph) -> None:
    """Replace the kernels that look up the batch of each capture with one Python call.

    Under managed collision the capture follows the kernels, and sees the ids that their bounds
    check has replaced. There it stays a node of its own.
    """
    for capturing in graph.find_nodes(op="call_function", target=capture.op):
        following = _neighbours(capturing, operator.attrgetter("next"))
        if group := _group_among(following, capturing, constants):
            _replace(group, capturing)
            continue
        preceding = _neighbours(capturing, operator.attrgetter("prev"))[::-1]
        if group := _group_among(preceding, capturing, constants):
            _replace(group, None)


def compile_kernels(graph: fx.Graph) -> None:
    """Compile the CPU kernels that the calls from ``fuse`` need."""
    for node in graph.nodes:
        lookup = getattr(node.target, "__self__", None)
        if isinstance(lookup, QuantizedLookup):
            arguments: Any = node.args
            _, _, values, _, scales, _ = arguments
            is_weighted = node.target == lookup.call_pooled and scales is not None
            if (example := values.meta.get("val")) is not None:
                lookup.compile_for(example.dtype, is_weighted)


def _neighbours(node: fx.Node, step: Callable[[fx.Node], fx.Node]) -> list[fx.Node]:
    """Return the calls on one side of ``node``, up to one that writes and is not a check."""
    found: list[fx.Node] = []
    while True:
        node = step(node)
        if not (fusion.only_reads(node) or node.target in _CHECKS or op_name(node) == BOUNDS_CHECK):
            return found
        found.append(node)


def _group_among(nodes: list[fx.Node], capturing: fx.Node, constants: Constants) -> _Group | None:
    """Find the first kernels among ``nodes``, as long as each looks up the captured batch."""
    kernels: list[KernelNodes] = []
    for check in (node for node in nodes if op_name(node) == BOUNDS_CHECK):
        kernel = quantized_kernels.match(check, constants)
        if kernel is None or not set(kernel.steps) <= set(nodes):
            break
        if not _is_captured(kernel.batch, capturing, nodes):
            break
        if kernels and not _go_together(kernel, kernels[0]):
            break
        kernels.append(kernel)
    if not kernels:
        return None
    return _sequences(kernels) if kernels[0].mode == UNPOOLED else _pooled(kernels)


def _is_captured(batch: BatchNodes, capturing: fx.Node, between: list[fx.Node]) -> bool:
    """Return whether the capture has this batch. For a GPU, a kernel gets the ids as int32."""
    captured, values = named_arguments(capturing), batch.values
    if values is not captured["values"] and op_name(values) in CASTS and values in between:
        is_int32 = named_arguments(values).get("dtype") == torch.int32
        values = values.all_input_nodes[0] if is_int32 else values
    if values is not captured["values"] or batch.num_keys != captured["num_keys"]:
        return False
    return fusion.are_equal(_unchecked(batch.lengths), _unchecked(captured["lengths"]))


def _unchecked(lengths: Any) -> Any:
    while getattr(lengths, "target", None) is graph_checks.check_lengths:
        lengths = lengths.args[1]
    return lengths


def _go_together(kernel: KernelNodes, first: KernelNodes) -> bool:
    def shared(of: KernelNodes) -> tuple[object, ...]:
        return of.batch.values, of.batch.scales, of.output_dtype, of.mode == UNPOOLED

    return shared(kernel) == shared(first)


def _pooled(kernels: list[KernelNodes]) -> _Group:
    """Group all the kernels if their results are only joined, or else the first alone."""
    lookups = [kernel.lookup for kernel in kernels]
    result, *others = {user for lookup in lookups for user in lookup.users} or lookups
    if others or result.target is not _aten.cat.default or result.args != (lookups, 1):
        kernels, result = kernels[:1], lookups[0]
    features = [(kernel, feature) for kernel in kernels for feature in range(len(kernel.keys))]
    return _Group(kernels, features, [result])


def _sequences(kernels: list[KernelNodes]) -> _Group | None:
    """Group the kernels if the rows of each are only split by feature."""
    features, results, lists = [], [], []
    for kernel in kernels:
        _look_past_permute(kernel)
        split, *others = list(kernel.lookup.users) or [kernel.lookup]
        if others or split.target is not _aten.split_with_sizes.default or len(split.args) != 2:
            return None
        sizes: Any = split.args[1]
        if [_key_of(size, kernel.batch) for size in sizes] != kernel.keys:
            return None
        lists.append(sizes[0].args[0])
        for part in split.users:
            if part.target is not operator.getitem:
                return None
            feature: Any = part.args[1]
            features.append((kernel, feature))
            results.append(part)
    return _Group(kernels, features, results, min(lists)) if results else None


def _key_of(size: Any, batch: BatchNodes) -> int | None:
    """Return the key of ``batch`` whose number of ids this is."""
    matrix, key = quantized_kernels.key_of_size(size) or (None, None)
    if matrix is None or not peepholes.is_matrix_view(matrix):
        return None
    viewed: Any = matrix.args
    lengths, (num_keys, _) = viewed
    return key if lengths is batch.lengths and num_keys == batch.num_keys else None


def _look_past_permute(kernel: KernelNodes) -> None:
    """Read each feature's lengths and size from the batch, so that they need no permute."""
    permute, graph = kernel.steps[0], kernel.check.graph
    permuted = [node for node in permute.users if peepholes.permute_of(node, 0)]
    if not permuted:
        return
    by_key = named_arguments(permute)["lengths"]
    summed = {node: quantized_kernels.key_of_size(node) for node in graph.nodes}
    items = {node: found for node, found in summed.items() if found is not None}
    lists = [node.args[0] for node, (matrix, _) in items.items() if matrix is by_key]
    for node, (matrix, feature) in items.items():
        if matrix in permuted and lists and lists[0] < node:
            own_list = node.all_input_nodes[0]
            node.args = (lists[0], kernel.keys[feature])
            _erase_unused([own_list.all_input_nodes[0], own_list])
    for node in [user for matrix in permuted for user in matrix.users]:
        row: Any = node.args[1:]
        if node.target is _aten.select.int and row[0] == 0 and isinstance(row[1], int):
            node.args = (by_key, 0, kernel.keys[row[1]])


def _replace(group: _Group, capturing: fx.Node | None) -> None:
    first = group.kernels[0]
    graph, batch = first.check.graph, first.batch
    checks = [kernel.check for kernel in group.kernels]
    operands = {node for kernel in group.kernels for node in (kernel.weights, *kernel.batch[:3])}
    moved, inputs = _ancestors([*checks, *group.results], operands)
    if not all(node < first.check for node in (*inputs, *filter(None, [group.sizes]))):
        return

    weights = list(dict.fromkeys(kernel.weights for kernel in group.kernels))
    lookups, tables = [], []
    for number, (kernel, feature) in enumerate(group.features):
        lookups += [kernel.keys[feature], number, kernel.mode]
        tables.append(kernel.tables[feature]._replace(tensor=weights.index(kernel.weights)))
    captured = {} if capturing is None else named_arguments(capturing)
    buffers = tuple(captured[name] for name in ("marks", "counts") if captured)
    fallback = _as_function(moved, inputs, group.results)
    constants = (captured.get("routes", ()), lookups, batch.num_keys, len(weights))
    lookup = QuantizedLookup(*constants, tables, fallback)

    shared = (buffers, tuple(weights), batch.values, batch.lengths)
    with graph.inserting_before(first.check):
        if group.sizes is None:
            results = [graph.call_function(lookup.call_pooled, (*shared, batch.scales, inputs))]
        else:
            rows = graph.call_function(lookup.call_sequences, (*shared, group.sizes, inputs))
            results = [graph.call_function(operator.getitem, (rows, n)) for n in range(len(tables))]
        if first.output_dtype != torch.float32:
            results = [graph.call_method("to", (node, first.output_dtype)) for node in results]
    for old, new in zip(group.results, results, strict=True):
        old.replace_all_uses_with(new)
    if capturing is not None:
        graph.erase_node(capturing)
    readers = [node for check in checks for node in named_arguments(check)["indices"].users]
    splits = [node for node in readers if node.target is _aten.split_with_sizes.default]
    _erase_unused({*moved, *splits})  # export splits the ids even if the model returns none
    if group.sizes is None:
        peepholes.skip_regrouping(results[0])


def _ancestors(
    nodes: Sequence[fx.Node], operands: set[Any]
) -> tuple[list[fx.Node], tuple[fx.Node, ...]]:
    """Return the nodes with the movable ones that lead to them, and the inputs of all those."""
    moved, inputs, pending = set(nodes), set(), list(nodes)
    while pending:
        node = pending.pop()
        for source in node.all_input_nodes:
            if source in operands or not _is_movable(source) or op_name(node) == "aten::sym_size":
                inputs.add(source)
            elif source not in moved:
                moved.add(source)
                pending.append(source)
    return sorted(moved), tuple(sorted(inputs - moved))


def _is_movable(node: fx.Node) -> bool:
    if node.op == "call_method":
        return node.target == "tolist"
    is_python = node.target in peepholes.ARITHMETIC or node.target is graph_checks.check_offsets
    return is_python or op_name(node) in _MOVABLE


def _as_function(
    nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], results: Sequence[fx.Node]
) -> Callable[..., Any]:
    """Return a function that takes the values of ``inputs``, and runs ``nodes`` for ``results``."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in results])
    return fx.GraphModule(nn.Module(), graph).forward


def _erase_unused(nodes: Iterable[fx.Node]) -> None:
    """Erase those of the nodes that nothing needs any more."""
    for node in sorted(nodes, reverse=True):
        if op_name(node) == BOUNDS_CHECK and _are_its_ids_needed(node):
            continue
        if _is_only_checked(node):
            _erase_with_users(node)


def _are_its_ids_needed(check: fx.Node) -> bool:
    """Return whether the ids that a bounds check has replaced are read by more than its lookup.

    The fallback replaces them as well, but in its own copy if it permutes them, and only on a CPU.
    """
    ids = named_arguments(check)["indices"]
    readers = [node for node in ids.users if node > check]
    if peepholes.permute_of(ids, 1) is not None:
        return bool(readers)
    return any(node.target is _aten.split_with_sizes.default for node in readers)


def _is_only_checked(node: fx.Node) -> bool:
    """Return whether the node leads only to assertions that hold for any well-formed batch."""
    for user in node.users:
        if user.target is operator.ge and user.args[1] == 0:  # a size is never negative
            is_check = all(op_name(reader) == "aten::_assert_scalar" for reader in user.users)
        elif user.target is operator.getitem:
            is_check = _is_only_checked(user)
        else:
            is_check = op_name(user) == fusion.METADATA_CHECK
        if not is_check:
            return False
    return True


def _erase_with_users(node: fx.Node) -> None:
    for user in list(node.users):
        _erase_with_users(user)
    node.graph.erase_node(node)
