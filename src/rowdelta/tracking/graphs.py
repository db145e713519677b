"""Finds the capture ops in an exported graph, which makes that graph's module trackable."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from rowdelta import specs
from rowdelta.ops import capture, raw_ids
from rowdelta.tracking.marks import CHILD, Marks, Scratch

CAPTURE_OPS = (capture.op, raw_ids.op)


class Call(NamedTuple):
    """A call of a capture op, with its arguments by name."""

    node: fx.Node
    op: Any
    arguments: dict[str, Any]


def capture_calls(graph: fx.Graph) -> Iterator[Call]:
    """Direct calls, and those that ``run_decompositions`` wrapped to make them functional."""
    wrappers = (
        torch.ops.higher_order.auto_functionalized,
        torch.ops.higher_order.auto_functionalized_v2,
    )
    for node in graph.nodes:
        op = node.args[0] if node.target in wrappers else node.target
        if op in CAPTURE_OPS:
            yield _call_at(node, op)


def _call_at(node: fx.Node, op: Any) -> Call:
    names = [argument.name for argument in op._schema.arguments]
    given: dict[str, Any] = dict(zip(names, node.args if node.target is op else (), strict=False))
    given |= node.kwargs
    for name in names:
        if f"_{name}_base_index" in given:
            given[name] = given["_all_bases"][given[f"_{name}_base_index"]]
    return Call(node, op, {name: given[name] for name in names})


def origin(buffer: fx.Node) -> fx.Node:
    """The graph input behind a buffer that earlier functional capture calls have passed on."""
    while buffer.target is operator.getitem:
        args: Any = buffer.args
        buffer = mutated_by(args[0])[args[1] - 1]
    return buffer


def mutated_by(wrapper: fx.Node) -> list[Any]:
    """The inputs whose new values a functional wrapper returns, after the op's own result."""
    if "_all_bases" in wrapper.kwargs:
        return list(wrapper.kwargs["_all_bases"])  # type: ignore[arg-type]
    op: Any = wrapper.args[0]
    return [wrapper.kwargs[argument.name] for argument in op._schema.arguments[:2]]


def make_in_place(graph: fx.Graph) -> None:
    """Undo the functionalization of capture ops, which clones the marks on every call."""
    for node, op, _ in list(capture_calls(graph)):
        if node.target is op:
            continue
        arguments = _call_at(node, op).arguments  # earlier rounds may have replaced them
        with graph.inserting_before(node):
            graph.call_function(op, tuple(arguments.values())).meta = {**node.meta, "val": None}
        for user in list(node.users):
            index: Any = user.args[1]
            user.replace_all_uses_with(mutated_by(node)[index - 1])
            graph.erase_node(user)
        graph.erase_node(node)


def description_of(call: Call) -> specs.CollectionSpec:
    return specs.decode(call.arguments["description"], specs.CollectionSpec, "a capture op")


def collection_path(marks_name: str) -> str:
    """``sparse.ebc`` for ``sparse.ebc._rowdelta.marks``."""
    return ".".join(marks_name.split(".")[:-2])


def adopt(module: nn.Module) -> None:
    """Give each collection that ``module``'s own graph captures a ``Marks`` of its own."""
    graph = getattr(module, "graph", None)
    if not isinstance(graph, fx.Graph):
        return
    for call in capture_calls(graph):
        source = call.arguments.get("marks")
        if source is None or source.op != "get_attr":
            continue
        collection = module.get_submodule(collection_path(source.target))
        holder = collection.get_submodule(CHILD)
        if not isinstance(holder, Scratch):
            device = holder.marks.device
            setattr(collection, CHILD, Marks(description_of(call), device, in_graph=True))
