"""Splits each ``embedding_bag`` of a converted table into a lookup of rows, and their pooling."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, fx

from rowdelta._compat import torch_export
from rowdelta.ir.tables.uses import EMBEDDING


def split_bags(tables: Container[fx.Node], graph: fx.Graph) -> None:
    """Make the graph read these tables only through ``embedding`` and ``pooled_lookup``."""
    for node in list(filter(torch_export.is_embedding_bag, graph.nodes)):
        given = torch_export.named_arguments(node)
        weight = given.pop("weight")
        if weight not in tables:
            continue
        with graph.inserting_before(node):
            rows = graph.call_function(EMBEDDING, (weight, given["indices"]))
            rows.meta["val"] = weight.meta["val"]  # for its dtype
            pooled = graph.call_function(_Pooling(node.target).call, (rows,), given)
        node.replace_all_uses_with(pooled)
        graph.erase_node(node)


class _Pooling:
    """A variant of ``embedding_bag`` that is given the row of each id, and not the whole table."""

    def __init__(self, op: Any) -> None:
        self._op = op

    def call(self, rows: Tensor, indices: Tensor, **options: Any) -> Any:
        count, padding_idx = len(rows), options.get("padding_idx")
        positions = torch.arange(count, dtype=indices.dtype, device=indices.device)
        if padding_idx is not None and padding_idx >= 0:
            positions = torch.where(indices == padding_idx, count, positions)
            options["padding_idx"] = count
        if options.get("padding_idx") == count or not count:
            rows = torch.nn.functional.pad(rows, (0, 0, 0, 1))
        return self._op(rows, positions, **options)
