"""Adapts the modules of an exported program, from the descriptions in its capture ops."""

import functools
from collections.abc import Iterable

import torch
from torch import fx, nn

from rowdelta.model.adapters import eager, inference
from rowdelta.model.adapters.collection import Collection, LookupSite, SiteKind
from rowdelta.model.storage.remote import RemoteShard, RemoteSpec
from rowdelta.model.storage.tables import QuantizedShard, attribute
from rowdelta.ops import calls
from rowdelta.specs import CollectionSpec


def collection(module: nn.Module, spec: CollectionSpec) -> Collection:
    shards = []
    for table in spec.tables:
        if table.packed is None:
            shards.append(eager.whole_shard(module, table))
            continue
        buffer = attribute(module, table.packed.buffer)
        weight = functools.partial(inference.packed_rows, buffer, table.rows, table.packed)
        if isinstance(table.packed, RemoteSpec):
            shards.append(RemoteShard.of(module, weight, table.rows, table.dim, table.packed))
        else:
            shards.append(QuantizedShard(weight, table.rows, table.dim))
    site = LookupSite(module, SiteKind.GRAPH, spec, tuple(shards))
    table_state = tuple(table.tensor_name for table in spec.tables)
    return Collection(spec, (site,), table_state, description=spec)


def rescales_rows(modules: Iterable[nn.Module]) -> bool:
    """Return whether a graph that one of the modules runs applies a table's ``max_norm``."""
    ops = (torch.ops.aten.embedding_renorm_.default, torch.ops.aten.embedding_renorm.default)
    for module in modules:
        traced = getattr(module, "traced_module", module)  # a Program keeps its graph aside
        if isinstance(traced, fx.GraphModule):
            graphs = [part.graph for part in calls.graph_modules(traced)]
            if any(node.target in ops for graph in graphs for node in graph.nodes):
                return True
    return False
