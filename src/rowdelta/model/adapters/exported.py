"""The bare modules of an exported program, which only a capture op's description explains."""

from collections.abc import Iterable, Iterator

import torch
from torch import fx, nn

from rowdelta.model.adapters import eager, quantized
from rowdelta.model.collection import Collection, Site, SiteKind
from rowdelta.model.scratch import ScratchModule, collection_path, scratch_child
from rowdelta.model.tables import attribute
from rowdelta.ops import calls
from rowdelta.specs import CollectionSpec


def described_by_graph(module: nn.Module) -> Iterator[tuple[nn.Module, CollectionSpec]]:
    """The collections that the module's own graph captures, as in ``ExportedProgram.module()``."""
    graph = getattr(module, "graph", None)
    if not isinstance(graph, fx.Graph):
        return
    for marks, spec in calls.described_marks(graph):
        if marks.op == "get_attr":
            yield module.get_submodule(collection_path(str(marks.target))), spec


def rescales_rows(modules: Iterable[nn.Module]) -> bool:
    """Whether a graph that one of the modules runs applies a table's ``max_norm``."""
    ops = (torch.ops.aten.embedding_renorm_.default, torch.ops.aten.embedding_renorm.default)
    for module in modules:
        traced = getattr(module, "traced_module", module)  # a Program keeps its graph aside
        if isinstance(traced, fx.GraphModule):
            graphs = [part.graph for part in traced.modules() if isinstance(part, fx.GraphModule)]
            if any(node.target in ops for graph in graphs for node in graph.nodes):
                return True
    return False


def collection(module: nn.Module, from_graph: CollectionSpec | None) -> Collection | None:
    """None unless the module's scratch child, or else a graph further out, describes it."""
    child = scratch_child(module)
    spec = child.exported_spec if isinstance(child, ScratchModule) else from_graph
    if spec is None:
        return None
    shards = []
    for table in spec.tables:
        if table.packed is None:
            shards.append(eager.whole_shard(module, table))
        else:
            buffer = attribute(module, table.packed.buffer)
            shards.append(quantized.packed_shard(buffer, table, table.packed))
    site = Site(module, SiteKind.GRAPH, spec, tuple(shards))
    table_state = tuple(table.tensor_name for table in spec.tables)
    return Collection(spec, (site,), table_state, description=spec)
