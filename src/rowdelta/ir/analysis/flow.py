"""Follows the values of a program's inputs through its graph.

Where an op is not understood, its result is taken to depend on all its arguments. So an input may
be said to reach more than it does, but never less.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from rowdelta._compat import torch_export
from rowdelta.ir.analysis import flow_keys
from rowdelta.ir.analysis.sources import Flow, Sources, sources_in, tables_in
from rowdelta.ops import calls, lookup

# These read no more than the size, dtype or device of this argument.
_READ_NO_VALUES = {
    **dict.fromkeys(("sym_size", "sym_numel", "sym_stride", "sym_storage_offset"), "self"),
    **dict.fromkeys(("zeros_like", "ones_like", "empty_like", "full_like"), "self"),
    **dict.fromkeys(("rand_like", "randn_like", "randint_like"), "self"),
    **dict.fromkeys(("new_zeros", "new_ones", "new_empty", "new_full"), "self"),
    **dict.fromkeys(("expand_as", "view_as", "reshape_as", "type_as"), "other"),
}
_KEEP_ORDER = {
    *("to", "to_copy", "clone", "contiguous", "detach", "detach_", "alias", "lift_fresh_copy"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze"),
}
_INDEXING = {
    f"aten::{name}" for name in ("embedding", "index", "index_select", "gather", "take_along_dim")
}
_PERMUTES = ("fbgemm::permute_2D_sparse_data", "fbgemm::permute_2D_sparse_data_input1D")
_RUN_ONCE = {"wrap_with_autocast", "wrap_with_set_grad_enabled", "cond"}


def is_lookup(node: fx.Node) -> bool:
    """Whether the node's op picks rows of its first argument."""
    return torch_export.op_name(node) in _INDEXING or torch_export.is_embedding_bag(node)


# Called for each op, with a flow in place of each node among its arguments.
Visitor = Callable[[fx.Node, dict[str, Any]], None]


def follow(
    graph: fx.Graph, module: fx.GraphModule, inputs: Sequence[Flow], visit: Visitor
) -> list[Flow]:
    """The flows of a graph's outputs, given those of its inputs. ``module`` has its subgraphs."""
    flows = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        if node.op == "get_attr":
            flows[node] = Flow()
        elif node.op not in ("placeholder", "output"):
            flows[node] = _flow_of(node, module, flows, visit)
    outputs: Any = graph.output_node().args[0]
    if not isinstance(outputs, list | tuple):
        outputs = [outputs]
    return [flows[value] if isinstance(value, fx.Node) else Flow() for value in outputs]


def _flow_of(
    node: fx.Node, module: fx.GraphModule, flows: dict[fx.Node, Flow], visit: Visitor
) -> Flow:
    def resolved(arguments: Any) -> Any:
        flow_of: Any = flows.__getitem__
        return fx.node.map_arg(arguments, flow_of)

    if node.target is operator.getitem:
        whole, index = resolved(node.args)
        if isinstance(whole, Flow) and whole.items is not None:
            return replace(whole.items[index], tables=whole.tables | whole.items[index].tables)
    if any(argument.op == "get_attr" for argument in node.all_input_nodes):
        return _through_subgraphs(node, module, flows, visit)
    name = torch_export.op_name(node)
    if name is None:
        given = resolved([node.args, node.kwargs])
        return Flow(sources_in(given), tables=tables_in(given))

    arguments = dict(resolved(torch_export.named_arguments(node)))
    visit(node, arguments)
    flow = _of_op(node, name.removeprefix("aten::").lstrip("_"), arguments)
    reads_rows = is_lookup(node) or node.target is lookup.op or node.target in calls.CAPTURE_OPS
    if not reads_rows and not isinstance(node.meta.get("val"), torch.SymInt):
        flow = replace(flow, tables=tables_in(arguments))
    for target in resolved(torch_export.written_arguments(node)):
        for written in target if isinstance(target, list | tuple) else [target]:
            if isinstance(written, Flow):
                written.written.update(flow.sources)
    first = next(iter(arguments.values()), None)
    if torch_export.returns_a_view(node) and isinstance(first, Flow):
        return _in_memory_of(first, flow)
    return flow


def _in_memory_of(owner: Flow, view: Flow) -> Flow:
    items = None if view.items is None else tuple(_in_memory_of(owner, item) for item in view.items)
    return replace(view, items=items, written=owner.written)


def _of_op(node: fx.Node, name: str, arguments: dict[str, Any]) -> Flow:
    if node.target is lookup.op:
        return flow_keys.pooled(arguments)
    unread = _READ_NO_VALUES.get(name)
    if unread is not None and not _has_size_from_values(node, unread):
        return Flow(sources_in([value for key, value in arguments.items() if key != unread]))
    if name in ("cat", "concat", "concatenate", "stack"):
        return flow_keys.joined(node, arguments["tensors"], arguments.get("dim", 0))
    if name in _PERMUTES and (permuted := flow_keys.permuted(arguments)):
        return permuted
    whole = arguments.get("self")
    if isinstance(whole, Flow) and name in _KEEP_ORDER:
        sizes = sources_in([value for value in arguments.values() if isinstance(value, list)])
        if not sizes:
            parts = whole.parts and tuple(part | whole.written for part in whole.parts)
            return replace(whole, sources=whole.all(), parts=parts, written=set())
    if isinstance(whole, Flow) and whole.parts and not whole.written:
        by_key = flow_keys.taken_apart(node, name, whole, arguments)
        if by_key is not None:
            return by_key
    return Flow(sources_in(arguments))


def _has_size_from_values(node: fx.Node, argument: str) -> bool:
    example = torch_export.named_arguments(node)[argument].meta.get("val")
    return not isinstance(example, Tensor) or bool(free_unbacked_symbols(example))


def _through_subgraphs(
    node: fx.Node, module: fx.GraphModule, flows: dict[fx.Node, Flow], visit: Visitor
) -> Flow:
    """A region or a branch takes the node's last arguments. A loop may mix all that it is given."""
    arguments: list[Any] = []
    fx.node.map_aggregate(node.args, arguments.append)
    nodes = [argument for argument in arguments if isinstance(argument, fx.Node)]
    attributes = [operator.attrgetter(str(n.target))(module) for n in nodes if n.op == "get_attr"]
    given = [flows[value] if isinstance(value, fx.Node) else Flow() for value in arguments]
    everything = sources_in(given)
    runs_once = getattr(node.target, "__name__", None) in _RUN_ONCE

    results = []
    condition: Sources = frozenset()
    for inner in attributes:
        if not isinstance(inner, fx.GraphModule):
            continue
        first = len(given) - len(inner.graph.find_nodes(op="placeholder"))
        if first < 0:
            return Flow(everything)
        condition, operands = sources_in(given[:first]), given[first:]
        if not runs_once:
            operands = [
                Flow(everything, state=operand.state, tables=operand.tables) for operand in operands
            ]
        results.append(follow(inner.graph, inner, operands, visit))
    if not runs_once or not results:
        return Flow(everything, tables=tables_in(results))
    if len(results) == 1:
        return Flow(sources_in(results), items=tuple(results[0]))
    branches = zip(*results, strict=True)
    items = tuple(
        Flow(condition | sources_in(values), tables=tables_in(values)) for values in branches
    )
    return Flow(sources_in(items), items=items)
