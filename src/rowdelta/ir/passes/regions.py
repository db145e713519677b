"""Makes a ``no_grad`` or ``autocast`` region that returns nothing storable.

torch saves such a region, but cannot load it again. A model has one wherever later code uses none
of a block's results, and after each call of a reentrant ``checkpoint``.
"""

import torch
from torch import Tensor, fx

from rowdelta._compat import torch_export
from rowdelta.ops import calls


def give_results(module: fx.GraphModule) -> None:
    """Let each such region return one of its values, in place. Remove it if it has none."""
    for part in reversed(list(calls.graph_modules(module))):  # inner regions first
        regions = [node for node in part.graph.nodes if torch_export.is_region(node)]
        without_results = [node for node in regions if not node.meta.get("val")]
        for region in without_results:
            _give_result(part, region)
        if without_results:
            part.recompile()


def _give_result(module: fx.GraphModule, region: fx.Node) -> None:
    (source,) = (node for node in region.all_input_nodes if node.op == "get_attr")
    body = module.get_submodule(str(source.target))
    assert isinstance(body, fx.GraphModule)
    values = [n for n in body.graph.nodes if isinstance(n.meta.get("val"), Tensor | torch.SymInt)]
    if values:  # it stays, since it may write to a tensor or record ids
        body.graph.output_node().args = ((values[-1],),)
        body.recompile()
        region.meta["val"] = (values[-1].meta["val"],)
    else:
        module.graph.erase_node(region)
        module.graph.erase_node(source)
        module.delete_submodule(str(source.target))
