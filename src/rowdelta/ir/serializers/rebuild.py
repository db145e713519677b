"""Turns the recorded modules of a program back into real ones, and makes its graph call them."""

import itertools
import operator
from collections.abc import MutableMapping
from typing import Any

from torch import fx, nn
from torchrec import EmbeddingBagCollection

from rowdelta._compat import torch_export, torch_nn, torchrec_modules
from rowdelta.errors import ExportError, RowDeltaError
from rowdelta.ir.inputs.signature import Slot
from rowdelta.ir.passes import rebuilt_calls
from rowdelta.ir.pt2 import names
from rowdelta.ir.pt2.boundaries import Leaf, ModuleCall, graph_digest
from rowdelta.ir.pt2.manifest import Manifest, outermost
from rowdelta.ir.runtime.graph import STATE
from rowdelta.ir.runtime.program import container
from rowdelta.ir.serializers import registry, request_hooks
from rowdelta.model.storage.scratch import is_scratch
from rowdelta.ops.calls import capture_calls
from rowdelta.specs import is_within, join


def rebuild_modules(state: nn.Module, manifest: Manifest) -> dict[str, nn.Module]:
    """The outermost recorded modules, by path, holding the very tensors of ``state``."""
    roots = outermost(list(manifest.modules))
    for path, spec in manifest.collections.items():
        if spec.keyed and not any(is_within(path, root) for root in roots):
            raise ExportError(
                f"{path or 'the model'!r} ({spec.qualname}) cannot be rebuilt: only "
                "rowdelta.export of a float eager model's forward records its modules. "
                "Load with rebuild=False."
            )
    built: dict[str, nn.Module] = {}
    modules = {path: _build(path, state, manifest, built) for path in roots}
    for path, module in modules.items():
        _check_requests(path, module, manifest)
    return modules


def _check_requests(path: str, module: nn.Module, manifest: Manifest) -> None:
    """Make the checks that went with the graph's nodes, or with the whole graph."""
    if not path:
        module.register_forward_pre_hook(request_hooks.check_jagged, with_kwargs=True)
    for inner_path, inner in module.named_modules(prefix=path):
        if isinstance(inner, nn.EmbeddingBag) and inner_path in manifest.collections:
            inner.register_forward_pre_hook(request_hooks.check_offsets, with_kwargs=True)
        has_hook = request_hooks.fit_batch_sizes in torch_nn.forward_hooks(inner)  # if it is shared
        if isinstance(inner, EmbeddingBagCollection) and not has_hook:
            inner.register_forward_pre_hook(request_hooks.fit_batch_sizes, with_kwargs=True)


def _build(
    path: str, state: nn.Module, manifest: Manifest, built: dict[str, nn.Module]
) -> nn.Module:
    record = manifest.modules[path]
    if record.same_as is not None:
        return built[record.same_as]
    serializer = registry.resolve(record.qualname)
    name = f"{path or 'the model'!r} ({record.qualname})"
    if record.problem is not None:
        raise ExportError(
            f"{name} cannot be rebuilt: {record.problem}. Export it with a serializer of your "
            "own (rowdelta.register_serializer), or load with rebuild=False."
        )
    below = [other for other in manifest.modules if other != path and is_within(other, path)]
    children = {
        other.removeprefix(f"{path}."): _build(other, state, manifest, built)
        for other in outermost(below)
    }
    try:
        module = serializer.deserialize(serializer.cls, record.settings, children)
    except RowDeltaError:
        raise
    except Exception as error:
        raise ExportError(
            f"{name} cannot be rebuilt: {error!r}. Each module inside it needs a serializer "
            f"(rowdelta.register_serializer) or must be made by its deserializer, which "
            f"was given {list(children)}."
        ) from error
    training = {inner: inner.training for child in children.values() for inner in child.modules()}
    for inner_path, inner in module.named_modules(remove_duplicate=False):
        _fill(inner, container(state, join(path, inner_path)), join(path, inner_path))
        inner.training = training.get(inner, record.training)
    device = next(itertools.chain(state.parameters(), state.buffers())).device
    for inner in module.modules():
        torchrec_modules.refresh_after_fill(inner, device)
    _check_complete(module, container(state, path), name)
    built[path] = module
    return module


def _fill(module: nn.Module, saved: nn.Module, path: str) -> None:
    """Put the tensors of ``saved`` in place of the module's own blank ones."""
    tensors = torch_nn.tensors(saved)
    slots: list[MutableMapping[str, Any]] = [torch_nn.parameters(module), torch_nn.buffers(module)]
    for store in slots:
        for name, blank in store.items():
            tensor = tensors.get(name)
            transient = name in torch_nn.transient_buffers(module)
            if blank is None or (transient and tensor is None):
                continue
            if tensor is None or (not transient and tensor.shape != blank.shape):
                raise ExportError(
                    f"the file has no {join(path, name)!r} of shape {tuple(blank.shape)}, "
                    "which the rebuilt module needs"
                )
            store[name] = tensor


def _check_complete(module: nn.Module, saved: nn.Module, name: str) -> None:
    if lost := sorted(saved.state_dict().keys() - module.state_dict().keys()):
        raise ExportError(f"{name} was rebuilt without {lost}; check its serializer")


def call_modules(graph: fx.Graph, manifest: Manifest) -> None:
    """Replace the traced body of each outermost recorded module with a call of it."""
    if graph_digest(graph) != manifest.graph_digest:
        raise ExportError(
            "the graph was transformed after rowdelta.export (by run_decompositions, say), and "
            "its modules can no longer be found. Rebuild from the program as it was exported."
        )
    roots = outermost(list(manifest.modules))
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
    """Add a call of the module, and have it supply what its traced body did. Updates ``nodes``."""

    def resolve(leaf: Leaf) -> Any:
        return leaf.constant if leaf.node is None else nodes.get(leaf.node)

    inputs = [resolve(leaf) for leaf in recorded.inputs]
    outputs = [resolve(leaf) for leaf in recorded.outputs]
    produced = [node for node in outputs if isinstance(node, fx.Node) and node not in inputs]
    slots = [
        Slot.of(node.meta["val"], {}) if node in produced else Slot(symbolic=True)
        for node in outputs
    ]
    with graph.inserting_before(next(iter(graph.nodes))):
        module = graph.placeholder(f"rebuilt_{len(graph.nodes)}")
        module.meta[STATE] = recorded.path
    computed = [node for node in produced if node.op != "placeholder"]
    with graph.inserting_before(min(computed, default=graph.output_node())):
        description = rebuilt_calls.describe(recorded, slots)
        call = graph.call_function(rebuilt_calls.call_rebuilt, (module, inputs, description))
        for index, (leaf, old) in enumerate(zip(recorded.outputs, outputs, strict=True)):
            if leaf.node is not None and old in produced:
                new = nodes[leaf.node] = graph.call_function(operator.getitem, (call, index))
                new.meta["val"] = old.meta["val"]
                old.replace_all_uses_with(new)
    return call
