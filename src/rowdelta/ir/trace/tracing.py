"""The state that a model is in while ``rowdelta.export`` traces it."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn
from torchrec.modules.mc_modules import ManagedCollisionCollection
from torchrec.modules.regroup import KTRegroupAsDict

from rowdelta import specs
from rowdelta._compat import torch_export, torchrec_modules
from rowdelta.ir.trace import batch_size_hooks, forwards, quantized
from rowdelta.model.adapters.collection import SiteKind
from rowdelta.model.storage.scratch import CHILD, scratch_child
from rowdelta.model.view import ModelView
from rowdelta.tracking.hooks import attach
from rowdelta.tracking.pending.marks import Scratch


@contextlib.contextmanager
def ready_for_export(
    view: ModelView, device: torch.device
) -> Iterator[dict[str, specs.CollectionSpec]]:
    """Put the model in the state that traces best, and yield its collections' descriptions.

    ``device`` is where weights on the meta device are traced.
    """
    with contextlib.ExitStack() as undo:
        for module in attach.capturing_modules(view):
            child = scratch_child(module)
            if child is None:
                undo.callback(attach.detach, module)
            elif not isinstance(child, Scratch):  # a graph's own buffers, which attach replaces
                undo.callback(module.add_module, CHILD, child)

        collections = {}
        for path, site, marks in attach.attach(view, skipped=None):
            spec = collections[path] = _as_it_pools_now(marks.spec, site.spec, path)
            if site.kind is not SiteKind.COLLECTION:
                continue
            if forwards.can_bypass_tables(site.module, spec):
                forward = functools.partial(forwards.collection_forward, site.module, spec)
                shadow(undo, marks, "stand_in", forward)
        undo.enter_context(quantized.traceable(view, device, functools.partial(shadow, undo)))

        for module in view.modules.values():
            if type(module).forward is KTRegroupAsDict.forward:
                forward = functools.partial(forwards.regroup_forward, module)
                shadow(undo, module, "forward", forward)
            if isinstance(module, ManagedCollisionCollection):
                for name, value in torchrec_modules.before_first_batch(module).items():
                    shadow(undo, module, name, value)
        for table in view.tables.values():
            if table.id_map is not None:  # a program looks ids up, and never admits new ones
                module = table.id_map.module
                for name, value in torchrec_modules.read_only_attributes(module).items():
                    shadow(undo, module, name, value)
                undo.enter_context(torch.no_grad())
        undo.enter_context(batch_size_hooks.installed(view))
        undo.enter_context(torch_export.size_oblivious())
        yield collections


def _as_it_pools_now(
    tracked: specs.CollectionSpec, now: specs.CollectionSpec, path: str
) -> specs.CollectionSpec:
    """A tracked collection's description is as old as its marks, and a table's mode can change."""
    pairs = zip(tracked.tables, now.tables, strict=True)
    tables = tuple(replace(old, pooling=new.pooling) for old, new in pairs)
    return replace(tracked, tables=tables, path=path, declared={})


def shadow(undo: contextlib.ExitStack, module: nn.Module, name: str, value: object) -> None:
    """Hide an attribute, method or child behind ``value``, until ``undo`` closes."""
    attributes = vars(module)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = value
