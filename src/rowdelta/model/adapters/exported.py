"""The bare modules of an exported program, which only a capture op's description explains."""

from collections.abc import Iterable

import torch
from torch import fx, nn

from rowdelta.model.adapters import eager, quantized
from rowdelta.model.adapters.collection import Collection, LookupSite, SiteKind
from rowdelta.model.storage.tables import attribute
from rowdelta.ops import calls
from rowdelta.specs import CollectionSpec


def rescales_rows(modules: Iterable[nn.Module]) -> bool:
    """Whether a graph that one of the modules runs applies a table's ``max_norm``."""
    ops = (torch.ops.aten.embedding_renorm_.default, torch.ops.aten.embedding_renorm.default)
    for module in modules:
        traced = getattr(module, "traced_module", module)  # a Program keeps its graph aside
        if isinstance(traced, fx.GraphModule):
            graphs = [part.graph for part in calls.graph_modules(traced)]
            if any(node.target in ops for graph in graphs for node in graph.nodes):
                return True
    return False


def collection(module: nn.Module, spec: CollectionSpec) -> Collection:
    shards = []
    for table in spec.tables:
        if table.packed is None:
            shards.append(eager.whole_shard(module, table))
        else:
            buffer = attribute(module, table.packed.buffer)
            shards.append(quantized.packed_shard(buffer, table, table.packed))
    site = LookupSite(module, SiteKind.GRAPH, spec, tuple(shards))
    table_state = tuple(table.tensor_name for table in spec.tables)
    return Collection(spec, (site,), table_state, description=spec)
