"""Finds an op in a program's graph through which one example of a batch can reach another.

It goes by symbolic shapes, so it also finds mixing that today's weights or inputs would hide. It
proves nothing by finding none: it leaves out integers, whose sums and offsets across a batch are
how jagged tensors work, and a compiled program has no graph to read.
"""

from collections.abc import Iterator, Set
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from rowdelta._compat import torch_export
from rowdelta.ir.analysis.dataflow import READ_NO_VALUES
from rowdelta.ir.passes import in_place
from rowdelta.ir.runtime.program import Program, signature_of
from rowdelta.model.storage.scratch import is_scratch
from rowdelta.ops import calls


def find_example_mixing(program: Program) -> str | None:
    """Return how the graph mixes the examples of a batch, or None if it shows no sign of that."""
    module = program.traced_module
    if not isinstance(module, fx.GraphModule):
        return None
    if (written := _written_state(module)) is not None:
        return f"it writes to {written!r}"
    batch, values = _size_symbols(program, module)
    for part in calls.graph_modules(module):
        for node in _nodes_behind_outputs(part.graph):
            if (how := _mixing_in(node, batch, values)) is not None:
                return f"{torch_export.op_name(node)} {how}"
    return None


def _written_state(module: fx.GraphModule) -> str | None:
    """Return the name of a buffer that calls write to, other than those of the tracker."""
    inputs = module.graph.find_nodes(op="placeholder")
    names = {node: node.meta[in_place.STATE] for node in inputs if in_place.STATE in node.meta}
    names = calls.with_subgraph_inputs(module.graph, names)
    for part in calls.graph_modules(module):
        for node in part.graph.nodes:
            for target in in_place.written_by(node):
                is_data = isinstance(target, fx.Node) and _holds_data(target.meta.get("val"))
                if is_data and target in names and not is_scratch(names[target]):
                    return names[target]
    return None


def _size_symbols(program: Program, module: fx.GraphModule) -> tuple[set[Any], set[Any]]:
    """Return the symbols of the sizes that count examples, and of those that count their ids."""
    leaves = signature_of(program)[0].input_leaves()
    inputs = module.graph.find_nodes(op="placeholder")
    symbols: dict[str, set[Any]] = {
        kind: set() for kind in ("batch", "bags", "values", "dimension")
    }
    for node, leaf in zip(inputs[len(inputs) - len(leaves) :], leaves, strict=True):
        for dim, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            symbols[leaf.size(dim).kind].update(free_symbols(size))
    return symbols["batch"], symbols["bags"] | symbols["values"]


def _nodes_behind_outputs(graph: fx.Graph) -> list[fx.Node]:
    """Return the calls that a result depends on, which leaves out assertions."""
    needed = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in needed or torch_export.writes_data(node):
            needed.update([node, *node.all_input_nodes])
    return [node for node in graph.nodes if node in needed and torch_export.op_name(node)]


def _mixing_in(node: fx.Node, batch: Set[Any], values: Set[Any]) -> str | None:
    def dims_in(tensor: Tensor, symbols: Set[Any]) -> list[int]:
        sizes = enumerate(tensor.shape)
        return [dim for dim, size in sizes if not symbols.isdisjoint(free_symbols(size))]

    def grows(tensor: Tensor) -> bool:
        return bool(dims_in(tensor, batch | values) or free_unbacked_symbols(tensor.shape))

    given, results = list(_tensors_read_by(node)), torch_export.tensors_in(node.meta.get("val"))
    data = [tensor for tensor in given if _holds_data(tensor) and dims_in(tensor, batch | values)]
    if not data or not results:
        return None
    if not any(map(grows, results)):
        return "reduces over the batch"
    if any(len(dims_in(result, batch)) > 1 for result in results):
        return "pairs each example with the others"
    if len(given) == 1 and not torch_export.returns_a_view(node):  # such as softmax or sort
        arguments = torch_export.named_arguments(node)
        dims = arguments.get("dim", arguments.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims or []
        along = {dim % data[0].dim() for dim in dims}.intersection(dims_in(data[0], batch | values))
        if along and str(results[0].shape) == str(data[0].shape) and "self" in arguments:
            return "works along the batch"
    return None


def _tensors_read_by(node: fx.Node) -> Iterator[Tensor]:
    name = str(torch_export.op_name(node)).removeprefix("aten::")
    unread = torch_export.named_arguments(node).get(READ_NO_VALUES.get(name, ""))
    for source in node.all_input_nodes:
        if source is not unread and isinstance(value := source.meta.get("val"), Tensor):
            yield value


def _holds_data(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.dtype == torch.bool)
