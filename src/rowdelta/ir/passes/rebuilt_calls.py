"""Makes a graph call rebuilt modules in place of their traced bodies.

A graph is pickled as source code, so each such call describes its inputs and outputs in a string.
"""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from torch import fx, nn
from torchrec.distributed.quant_embeddingbag import ShardedQuantEmbeddingBagCollection
from torchrec.quant import embedding_modules as quant

from rowdelta import specs
from rowdelta._compat import torch_export
from rowdelta._compat.torch_export import pytree
from rowdelta.errors import ExportError
from rowdelta.ir.inputs.batch_sizes import fit_batch_sizes
from rowdelta.ir.inputs.signature import Flattener, Slot
from rowdelta.ir.passes.in_place import STATE
from rowdelta.ir.pt2 import names
from rowdelta.ir.pt2.manifest import CallArgument, Manifest, ModuleCall, graph_digest, outermost
from rowdelta.model.storage.scratch import is_scratch
from rowdelta.ops.calls import capture_calls

_QUANTIZED = quant.EmbeddingBagCollection | ShardedQuantEmbeddingBagCollection


@dataclass(frozen=True)
class _Description:
    """The string argument of ``call_rebuilt``, which is JSON."""

    path: str
    in_spec: str
    out_spec: str
    outputs: list[Slot]


class CallStructure(NamedTuple):
    """How a call's flat inputs and outputs nest, and what each output must be."""

    name: str
    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec
    outputs: list[Slot]


# By description. torch.compile can read a dict, but would trace the parser behind an lru_cache.
_structures: dict[str, CallStructure] = {}


def structure_of(description: str) -> CallStructure:
    if description not in _structures:
        call = msgspec.json.decode(description, type=_Description)
        in_spec, out_spec = map(pytree.treespec_loads, (call.in_spec, call.out_spec))
        name = f"the output of {call.path!r}"
        _structures[description] = CallStructure(name, in_spec, out_spec, call.outputs)
    return _structures[description]


def call_rebuilt(module: nn.Module, inputs: list[Any], description: str) -> list[Any]:
    """Call a module on flat inputs, and flatten its output as the traced module's was."""
    if isinstance(module, fx.Proxy):  # unpickling traces the graph again
        arguments = (module, inputs, description)
        return module.tracer.create_proxy("call_function", call_rebuilt, arguments, {})
    structure = structure_of(description)
    args, kwargs = pytree.tree_unflatten(list(inputs), structure.in_spec)
    if isinstance(module, _QUANTIZED) and not args and "features" in kwargs:
        args = (kwargs.pop("features"),)  # its pre-hooks, which quantizing moved, see no keywords
    if isinstance(module, ShardedQuantEmbeddingBagCollection):  # sharding has dropped the hook
        args = fit_batch_sizes(module, args) or args
    flat = Flattener(structure.outputs, trusted=True)
    flat.add(module(*args, **kwargs), structure.out_spec, structure.name)
    return flat.leaves


def call_modules(graph: fx.Graph, manifest: Manifest) -> None:
    """Replace the traced body of each outermost recorded module with a call of it."""
    if graph_digest(graph) != manifest.graph_digest:
        raise ExportError(
            "the graph was transformed after rowdelta.export (by run_decompositions, say), and "
            "its modules can no longer be found. Rebuild from the program as it was exported."
        )
    roots = outermost(manifest.modules)
    nodes = {node.name: node for node in graph.nodes}
    inner = {node for node in graph.nodes if names.was_traced_inside(node, roots)}
    calls = {_insert_call(graph, call, nodes) for call in manifest.calls}
    _erase_unused(graph, inner, calls)

    still_traced = {call.node for call in capture_calls(graph)} | inner
    for node in graph.find_nodes(op="placeholder"):
        called = [root for root in roots if node.meta.get(STATE, "").startswith(f"{root}.")]
        if called and not still_traced.isdisjoint(node.users):
            raise ExportError(
                f"{called[0]!r} cannot be rebuilt: the model runs it, or a part of it, other than "
                "by calling the module (for example through .forward). Load with rebuild=False."
            )
        if called and node.users and is_scratch(node.meta[STATE]):
            raise ExportError(
                f"{called[0]!r} cannot be rebuilt: the model calls it inside a no_grad or autocast "
                "region, which is a graph of its own. Load with rebuild=False."
            )


def _erase_unused(graph: fx.Graph, inner: set[fx.Node], calls: set[fx.Node]) -> None:
    """Erase the traced bodies ``inner``, and what only existed to check their results."""
    downstream = set(inner)
    for node in graph.nodes:
        if node not in calls and not downstream.isdisjoint(node.all_input_nodes):
            downstream.add(node)
    for node in reversed(graph.nodes):
        if node.op != "call_function" or node.users or node not in downstream:
            continue
        is_check = any(check in str(node.target) for check in torch_export.RUNTIME_CHECKS)
        if node in inner or is_check or not node.is_impure():
            graph.erase_node(node)


def _insert_call(graph: fx.Graph, recorded: ModuleCall, nodes: dict[str, fx.Node]) -> fx.Node:
    """Add a call of the module that supplies what its traced body did, and update ``nodes``."""

    def resolve(leaf: CallArgument) -> Any:
        return leaf.constant if leaf.node is None else nodes.get(leaf.node)

    inputs = [resolve(leaf) for leaf in recorded.inputs]
    outputs = [resolve(leaf) for leaf in recorded.outputs]
    produced = [node for node in outputs if isinstance(node, fx.Node) and node not in inputs]
    slots = [
        Slot.of(node.meta["val"], {}) if node in produced else Slot(symbolic=True)
        for node in outputs
    ]
    description = _Description(recorded.path, recorded.in_spec, recorded.out_spec, slots)
    with graph.inserting_before(next(iter(graph.nodes))):
        module = graph.placeholder(f"rebuilt_{len(graph.nodes)}")
        module.meta[STATE] = recorded.path
    computed = [node for node in produced if node.op != "placeholder"]
    with graph.inserting_before(min(computed, default=graph.output_node())):
        call = graph.call_function(call_rebuilt, (module, inputs, specs.encode(description)))
        for index, (leaf, old) in enumerate(zip(recorded.outputs, outputs, strict=True)):
            if leaf.node is not None and old in produced:
                new = nodes[leaf.node] = graph.call_function(operator.getitem, (call, index))
                new.meta["val"] = old.meta["val"]
                old.replace_all_uses_with(new)
    return call
