"""Puts a model in the state that ``export`` traces. ``for_export`` lists every change."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.modules.mc_modules import ManagedCollisionCollection
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.quant import embedding_modules as quant

from rowdelta._compat import messages, patches, torch_export, torch_nn, torchrec_modules
from rowdelta.errors import ExportError
from rowdelta.ir.inputs import inverse_indices, jagged
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.ir.runtime import unfilled
from rowdelta.ir.serializers import rebuild, registry, request_hooks
from rowdelta.ir.trace import example, export_forwards, quantized, unfuse, unwrapping
from rowdelta.ir.trace.overrides import Method, find_method, override
from rowdelta.model import eval_mode
from rowdelta.model.adapters.collection import SiteKind
from rowdelta.model.storage.scratch import SCRATCH_CHILD, scratch_child
from rowdelta.model.view import ModelView
from rowdelta.model.walk import view_of
from rowdelta.specs import CollectionSpec, join
from rowdelta.tracking.hooks import attach
from rowdelta.tracking.pending.marks import CaptureBuffers


class PreparedModel(NamedTuple):
    """A model that is ready to be traced."""

    view: ModelView
    method: Method | None  # what to trace, if not the model's own call
    device: torch.device  # where tensors on the meta device are traced
    manifest: Manifest  # with the fields that are known before the trace
    end_trace: Callable[[], None]  # undoes the changes that only the trace needs


@contextlib.contextmanager
def for_export(
    model: nn.Module, call: example.CallArgs, method_name: str, training: bool
) -> Iterator[PreparedModel]:
    """Prepare ``model`` for the trace, and restore it when the block ends."""
    with ExitStack() as undo, ExitStack() as undo_after_trace:
        # These hold for the whole block, since the manifest describes the model in this state.
        view = view_of(unfuse.replace_fused(undo, model, call))
        _check_exportable(view)
        unwrapping.remove_wrappers(undo, model)
        if not training:
            undo.enter_context(eval_mode.entered(view))
        method = find_method(view.root, method_name)
        device = example.trace_device(view.root, call)

        collections = _track_collections(undo_after_trace, view)
        quantized.make_traceable(undo_after_trace, view, device)
        _avoid_cached_tensors(undo_after_trace, view)
        _freeze_id_maps(undo_after_trace, view)
        _add_batch_size_hooks(undo_after_trace, view)
        undo_after_trace.enter_context(torch_export.size_oblivious())
        assigning = messages.about_assigning(_recomputed_weights(view))
        undo_after_trace.enter_context(messages.hidden(*messages.EXPORTING, assigning))

        modules = rebuild.record_modules(view, (*request_hooks.HOOKS, *BATCH_SIZE_HOOKS))
        if method is not None:  # a rebuilt model would run its forward instead
            modules.pop("", None)
        described = Manifest(collections, {}, modules, method=method_name, training=training)
        yield PreparedModel(view, method, device, described, undo_after_trace.close)


def _check_exportable(view: ModelView) -> None:
    if not view.tables:
        name = type(view.root).__name__
        raise ExportError(f"{name} has no embedding table to track. {view.why_no_table()}")
    if (waiting := view.unfilled_program()) is not None:
        unfilled.check(view.modules[waiting])
    for path, collection in view.collections.items():
        if collection.runs_training_kernels:
            raise ExportError(
                f"{path or 'the model'!r} is sharded or runs a training kernel, and cannot be "
                "exported. Export an unsharded model with plain tables, on the meta device if they "
                "are large. Then publish this one, and fill the loaded model with "
                "Replica(model, url).sync()."
            )


def _track_collections(undo: ExitStack, view: ModelView) -> dict[str, CollectionSpec]:
    """Give each collection marks, and a float one its export forward. Return the specs by path."""
    for module in attach.capturing_modules(view):
        child = scratch_child(module)
        if child is None:
            undo.callback(attach.detach, module)
        elif not isinstance(child, CaptureBuffers):  # a graph's own buffers, which attach replaces
            undo.callback(module.add_module, SCRATCH_CHILD, child)

    collections = {}
    for path, site, marks in attach.attach(view, skipped=None):
        # The spec on the marks is as old as they are, and a table's pooling can have changed since.
        pairs = zip(marks.spec.tables, site.spec.tables, strict=True)
        tables = tuple(replace(old, pooling=new.pooling) for old, new in pairs)
        spec = collections[path] = replace(marks.spec, tables=tables, path=path, declared={})
        if site.kind is SiteKind.COLLECTION and export_forwards.can_bypass(site.module, spec):
            forward = functools.partial(export_forwards.float_collection, site.module, spec)
            override(undo, marks, "export_forward", forward)
    return collections


def _avoid_cached_tensors(undo: ExitStack, view: ModelView) -> None:
    """Keep TorchRec's modules from using an earlier batch's tensors, or keeping traced ones."""
    for module in view.modules.values():
        if torch_nn.class_forward(module) is KTRegroupAsDict.forward:
            override(undo, module, "forward", functools.partial(export_forwards.regroup, module))
        if isinstance(module, ManagedCollisionCollection):
            for name, value in torchrec_modules.before_first_batch(module).items():
                override(undo, module, name, value)


def _recomputed_weights(view: ModelView) -> Iterator[str]:
    """Yield the attributes that pruning, ``weight_norm`` or ``spectral_norm`` sets in each call."""
    for path, module in view.modules.items():
        for name in torch_nn.parameters(module):
            attribute, _, suffix = name.rpartition("_")
            if suffix in ("orig", "v") and attribute in vars(module):
                yield join(path, attribute)


def _freeze_id_maps(undo: ExitStack, view: ModelView) -> None:
    """Make the id maps read-only: a program looks ids up, and never admits new ones."""
    for table in view.tables.values():
        if table.id_map is not None:
            for name, value in torchrec_modules.read_only_attributes(table.id_map.module).items():
                override(undo, table.id_map.module, name, value)
            undo.enter_context(torch.no_grad())


def _add_batch_size_hooks(undo: ExitStack, view: ModelView) -> None:
    """Keep per-feature batch sizes from being traced wrongly.

    torch flattens each batch that enters or leaves the model, or a module with a serializer. That
    drops the keys of its inverse indices, so the hooks put those in the order of the batch's keys.
    """
    undo.enter_context(patches.accepting_traced_strides(KeyedJaggedTensor))
    for module in set(view.modules.values()):
        if module is view.root or registry.nearest(type(module)) is not None:
            undo.enter_context(module.register_forward_pre_hook(_order_inputs, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(_order_output))
        if isinstance(module, quant.EmbeddingBagCollection):
            undo.enter_context(module.register_forward_pre_hook(_refuse, with_kwargs=True))


def _order_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return inverse_indices.ordered((args, kwargs))


def _order_output(module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    return inverse_indices.ordered(output)


def _refuse(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if any(map(jagged.has_batch_sizes, [*args, *kwargs.values()])):
        raise ExportError(
            "TorchRec's quantized EmbeddingBagCollection ignores per-feature batch sizes. Export "
            "the float model, load it with rebuild=True, and quantize that."
        )


BATCH_SIZE_HOOKS = (_order_inputs, _order_output, _refuse)
