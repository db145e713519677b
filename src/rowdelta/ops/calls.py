"""Finds the calls of the capture ops in an exported graph."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import fx

from rowdelta import specs
from rowdelta.ops import capture, raw_ids
from rowdelta.private import torch_export
from rowdelta.private.torch_export import OpOverload

CAPTURE_OPS = (capture.op, raw_ids.op)


class Call(NamedTuple):
    """A call of a capture op, with its arguments by name."""

    node: fx.Node
    op: OpOverload
    arguments: dict[str, Any]


def capture_calls(graph: fx.Graph) -> Iterator[Call]:
    """Direct calls, and those that ``run_decompositions`` wrapped to make them functional."""
    for node in graph.nodes:
        op = node.args[0] if torch_export.is_functional_wrapper(node) else node.target
        if op in CAPTURE_OPS:
            yield Call(node, op, _arguments(node, op))


def described_marks(graph: fx.Graph) -> Iterator[tuple[fx.Node, specs.CollectionSpec]]:
    """For each call of ``capture``: the node that brings its marks in, and its description."""
    for call in capture_calls(graph):
        if call.op is capture.op:
            spec = specs.decode(call.arguments["description"], specs.CollectionSpec, "a capture op")
            yield _origin(call.arguments["marks"]), spec


def make_in_place(graph: fx.Graph) -> None:
    """Undo the functionalization of capture ops, which clones the marks on every call."""
    for node, op, _ in list(capture_calls(graph)):
        if node.target is op:
            continue
        arguments = _arguments(node, op)  # earlier rounds may have replaced them
        with graph.inserting_before(node):
            direct = graph.call_function(op, tuple(arguments.values()))
        direct.meta = {**node.meta, "val": None}
        for result in list(node.users):
            result.replace_all_uses_with(_before_mutation(result))
            graph.erase_node(result)
        graph.erase_node(node)


def _arguments(node: fx.Node, op: OpOverload) -> dict[str, Any]:
    names = torch_export.argument_names(op)
    given: dict[str, Any] = dict(node.kwargs)
    if node.target is op:
        given.update(zip(names, node.args, strict=False))
    for name in names:
        index = given.get(torch_export.base_index_keyword(name))
        if index is not None:
            given[name] = given[torch_export.BASES][index]
    return {name: given[name] for name in names}


def _origin(buffer: fx.Node) -> fx.Node:
    """The node behind a buffer that earlier functional capture calls have passed on."""
    while buffer.target is operator.getitem:
        buffer = _before_mutation(buffer)
    return buffer


def _before_mutation(result: fx.Node) -> fx.Node:
    """The input of a functional wrapper whose new value is this item of the wrapper's results."""
    item: Any = result.args
    wrapper, index = item
    if torch_export.BASES in wrapper.kwargs:
        mutated = wrapper.kwargs[torch_export.BASES]
    else:  # both capture ops mutate their first two arguments
        names = torch_export.argument_names(wrapper.args[0])
        mutated = [wrapper.kwargs[name] for name in names[:2]]
    return mutated[index - 1]  # the op's own result comes first
