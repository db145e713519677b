"""Small rewrites of a graph that runs in Python, where each call of an op takes microseconds.

None changes a result or leaves out a check.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from rowdelta._compat.torch_export import is_tracepoint, op_name, writes_data
from rowdelta.errors import ArgumentError

_aten = torch.ops.aten

# What graphs do with sizes, and with the lists that ops return.
ARITHMETIC = frozenset(
    getattr(operator, name)
    for name in ("getitem", "add", "mul", "floordiv", "mod", "eq", "ge", "le")
)

_PURE = (
    "aten::embedding",
    "aten::slice",
    "aten::split_with_sizes",
    "aten::squeeze",
    "aten::unbind",
)

# Python's own bindings, which take these ops' positional arguments in half the time.
_BINDINGS: dict[Any, Any] = {
    _aten.addmm.default: torch.addmm,
    _aten.bmm.default: torch.bmm,
    _aten.cat.default: torch.cat,
    _aten.linear.default: torch.nn.functional.linear,
    _aten.permute.default: torch.permute,
    _aten.relu.default: torch.relu,
    _aten.reshape.default: torch.reshape,
    _aten.select.int: torch.select,
    _aten.sigmoid.default: torch.sigmoid,
    _aten.transpose.int: torch.transpose,
    _aten.unsqueeze.default: torch.unsqueeze,
}


def use_bindings(graph: fx.Graph) -> None:
    """Call torch's Python bindings in place of common ops, which is faster."""
    for node in graph.nodes:
        if op_name(node) == "aten::_assert_scalar":
            node.target = _require
        elif node.op == "call_function" and node.target in _BINDINGS and not node.kwargs:
            node.target = _BINDINGS[node.target]


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ArgumentError(message)


def drop_tracepoints(graph: fx.Graph) -> None:
    """Remove export's markers of module boundaries from regions. Each returns its arguments."""
    for node in list(graph.nodes):
        if not is_tracepoint(node) or any(u.target is not operator.getitem for u in node.users):
            continue
        for item in list(node.users):
            index: Any = item.args[1]
            _replace(item, node.args[index])
        graph.erase_node(node)


def _replace(node: fx.Node, value: Any) -> None:
    """Replace a node with ``value``, even a constant, which ``replace_all_uses_with`` refuses."""
    for user in list(node.users):
        user.args = fx.map_arg(user.args, lambda given: value if given is node else given)
        user.kwargs = fx.map_arg(user.kwargs, lambda given: value if given is node else given)
    node.graph.erase_node(node)


def read_sizes_at_once(graph: fx.Graph) -> None:
    """Restore ``sums.tolist()``, which export splits into ``item`` calls that each sync a GPU."""
    lists: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if op_name(node) not in ("aten::item", "aten::_local_scalar_dense"):
            if writes_data(node) or node.op in ("get_attr", "call_module"):
                lists.clear()  # the numbers may have changed since they were read
            continue
        element = _element_of_sums(node.all_input_nodes[0])
        if element is None:
            continue
        sums, index = element
        with graph.inserting_before(node):
            if sums not in lists:
                lists[sums] = graph.call_method("tolist", (sums,))
            node.replace_all_uses_with(graph.call_function(operator.getitem, (lists[sums], index)))
        erase_with_inputs(node)


def _element_of_sums(node: fx.Node) -> tuple[fx.Node, int] | None:
    """Find the vector of sums that ``node`` is an element of, and its index there."""
    if not node.all_input_nodes:
        return None
    source = node.all_input_nodes[0]
    index: Any
    if node.target is operator.getitem and source.target is _aten.unbind.int:
        index = node.args[1]
    elif node.target is _aten.squeeze.dims and source.target is _aten.slice.Tensor:  # decomposed
        index = source.args[2] if len(source.args) == 4 else None
    else:
        return None
    sums = source.all_input_nodes[0]
    return (sums, index) if isinstance(index, int) and summed_matrix(sums) is not None else None


def summed_matrix(node: fx.Node) -> fx.Node | None:
    """Find the matrix of which the node is ``sum([1])``: a view, or the lengths of a permute."""
    if node.target is not _aten.sum.dim_IntList or node.args[1:] != ([1],) or node.kwargs:
        return None
    matrix: Any = node.args[0]
    return matrix if is_matrix_view(matrix) or permute_of(matrix, 0) is not None else None


def is_matrix_view(node: fx.Node) -> bool:
    """Return whether the node is ``x.view(rows, columns)``."""
    arguments: Any = node.args
    return node.target is _aten.view.default and len(arguments[1]) == 2


def permute_of(node: fx.Node, index: int) -> fx.Node | None:
    """Find the permute of a batch's keys whose lengths (0), ids (1) or weights (2) the node is."""
    if node.target is not operator.getitem or node.args[1] != index:
        return None
    source = node.all_input_nodes[0]
    return source if op_name(source) == "fbgemm::permute_2D_sparse_data" else None


def skip_regrouping(pooled: fx.Node) -> None:
    """Remove a split of a collection's output into its features that are only joined again."""
    if len(pooled.users) != 1:
        return
    (split,) = pooled.users
    if split.target is not _aten.split_with_sizes.default or split.args[2:] != (1,):
        return
    readers = {reader for part in split.users for reader in part.users}
    if len(readers) != 1:
        return
    (joined,) = readers
    if joined.target is not _aten.cat.default or joined.args[1:] != (1,):
        return
    arguments: Any = joined.args[0], split.args[1]
    parts, widths = arguments
    if source_of_items(parts) is split and len(parts) == len(widths):
        joined.replace_all_uses_with(pooled)
        erase_with_inputs(joined)


def source_of_items(items: Sequence[Any]) -> fx.Node | None:
    """Find the list whose first items these are, in order."""
    source: Any = None
    for index, item in enumerate(items):
        if not isinstance(item, fx.Node) or item.target is not operator.getitem:
            return None
        if index == 0:
            source = item.args[0]
        if item.args != (source, index):
            return None
    return source


def erase_with_inputs(node: fx.Node) -> None:
    """Erase a node that has no users, and the pure ones that were only there for it."""
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for source in inputs:
        is_pure = source.target is operator.getitem or op_name(source) in _PURE
        if is_pure and not source.users:
            erase_with_inputs(source)
