"""Finds out how a graph uses its tables. One that it only looks up can be stored in any form."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import fx

from rowdelta._compat import torch_export
from rowdelta.ops import calls, lookup

_T = TypeVar("_T")

EMBEDDING = torch.ops.aten.embedding.default


def inputs_with(
    module: fx.GraphModule, state_names: list[str], by_name: Mapping[str, _T]
) -> dict[fx.Node, _T]:
    """Return the inputs of all graphs that take one of the named tensors, with its value."""
    inputs = zip(module.graph.find_nodes(op="placeholder"), state_names, strict=False)
    named = {node: by_name[name] for node, name in inputs if name in by_name}
    return calls.with_subgraph_inputs(module.graph, named)


def other_use(table: fx.Node) -> str | None:
    """Return the name of an op that reads or writes the table, and does not just look up rows."""
    for user in table.users:
        is_subgraph = torch_export.is_region(user) or user.target is torch.ops.higher_order.cond
        if not is_subgraph and table not in weights_of(user):
            return torch_export.op_name(user) or str(user.target)
    return None


def weights_of(node: fx.Node) -> list[fx.Node]:
    """Return the tables that the node looks up, if it is a lookup."""
    if node.target is lookup.op:
        return list(torch_export.named_arguments(node)["weights"])
    if node.target is EMBEDDING or torch_export.is_embedding_bag(node):
        return [torch_export.named_arguments(node)["weight"]]
    return []
