"""Puts a model in the state that ``export`` traces. ``for_export`` lists every change."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn
from torchrec.modules.mc_modules import ManagedCollisionCollection
from torchrec.modules.regroup import KTRegroupAsDict

from rowdelta._compat import torch_export, torchrec_modules
from rowdelta.errors import ExportError
from rowdelta.ir.pt2.manifest import ModuleRecord
from rowdelta.ir.runtime import unfilled
from rowdelta.ir.serializers import module_records, request_hooks
from rowdelta.ir.trace import batch_size_hooks, example, export_forwards, quantized, unfuse
from rowdelta.ir.trace.overrides import Method, find_method, override
from rowdelta.model import eval_mode
from rowdelta.model.adapters.collection import SiteKind
from rowdelta.model.storage.scratch import SCRATCH_CHILD, scratch_child
from rowdelta.model.view import ModelView
from rowdelta.model.walk import view_of
from rowdelta.specs import CollectionSpec
from rowdelta.tracking.hooks import attach
from rowdelta.tracking.pending.marks import CaptureBuffers

# The forward hooks that rowdelta adds, and that are no part of the model.
_OWN_HOOKS = (*request_hooks.HOOKS, *batch_size_hooks.HOOKS)


class PreparedModel(NamedTuple):
    """A model that is ready to be traced, and what its manifest will say of its modules."""

    view: ModelView
    method: Method | None  # what to trace, if not the model's own call
    device: torch.device  # where tensors on the meta device are traced
    collections: dict[str, CollectionSpec]
    modules: dict[str, ModuleRecord]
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
        if not training:
            undo.enter_context(eval_mode.entered(view))
        method = find_method(view.root, method_name)
        device = example.trace_device(view.root, call)

        collections = _track_collections(undo_after_trace, view)
        quantized.make_traceable(undo_after_trace, view, device)
        _avoid_cached_tensors(undo_after_trace, view)
        _freeze_id_maps(undo_after_trace, view)
        batch_size_hooks.install(undo_after_trace, view)
        undo_after_trace.enter_context(torch_export.size_oblivious())

        modules = module_records.of_model(view, ignored_hooks=_OWN_HOOKS)
        if method is not None:  # a rebuilt model would run its forward instead
            modules.pop("", None)
        yield PreparedModel(view, method, device, collections, modules, undo_after_trace.close)


def _check_exportable(view: ModelView) -> None:
    if not view.tables:
        raise ExportError(f"{type(view.root).__name__} has no embedding table to track")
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
        if type(module).forward is KTRegroupAsDict.forward:
            override(undo, module, "forward", functools.partial(export_forwards.regroup, module))
        if isinstance(module, ManagedCollisionCollection):
            for name, value in torchrec_modules.before_first_batch(module).items():
                override(undo, module, name, value)


def _freeze_id_maps(undo: ExitStack, view: ModelView) -> None:
    """Make the id maps read-only: a program looks ids up, and never admits new ones."""
    for table in view.tables.values():
        if table.id_map is not None:
            for name, value in torchrec_modules.read_only_attributes(table.id_map.module).items():
                override(undo, table.id_map.module, name, value)
            undo.enter_context(torch.no_grad())
