"""Exports a fused collection as the plain one that has the same rows.

FBGEMM's training kernel cannot be part of a program, which has no use for its optimizer either.
"""

import contextlib
from dataclasses import replace

import torch
from torch import Tensor, nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingCollection
from torchrec.modules.fused_embedding_modules import (
    FusedEmbeddingBagCollection,
    FusedEmbeddingCollection,
)

from rowdelta._compat import torch_nn, torchrec_modules
from rowdelta._compat.torch_export import pytree
from rowdelta.errors import ExportError
from rowdelta.ir.inputs import jagged
from rowdelta.model.adapters import configs, training
from rowdelta.model.adapters.wrappers import unwrap
from rowdelta.model.storage.scratch import scratch_child
from rowdelta.model.view import ModelView
from rowdelta.model.walk import view_of
from rowdelta.specs import join
from rowdelta.tracking.hooks import attach
from rowdelta.tracking.pending.marks import Marks


def replace_fused(undo: contextlib.ExitStack, model: nn.Module, example: object) -> nn.Module:
    """Replace each fused collection with a plain one on the same memory, until ``undo`` closes.

    Returns:
        ``model``, or its replacement if it is a fused collection itself.
    """
    view = view_of(model)
    plain: dict[nn.Module, nn.Module] = {}
    for path in view.collections:
        module = view.modules[path]
        if isinstance(module, training.FusedCollection) and module not in plain:
            _check(module, path)
            plain[module] = _plain_collection(view, path)
    if plain:
        if any(map(jagged.has_batch_sizes, pytree.tree_leaves(example, jagged.is_jagged))):
            raise ExportError(
                "a fused collection ignores per-feature batch sizes, and a program would not; "
                "export a model that has plain collections"
            )
        view.flush_caches()

    for _, parent, children in view.module_children:
        for name, child in children.items():
            if child is not None and unwrap(child) in plain:
                undo.callback(torch_nn.children(parent).__setitem__, name, child)
                torch_nn.children(parent)[name] = plain[unwrap(child)]
    return plain.get(view.root, model)


def _check(module: training.FusedCollection, path: str) -> None:
    forwards = (FusedEmbeddingBagCollection.forward, FusedEmbeddingCollection.forward)
    has_own_forward = type(module).forward not in forwards or "forward" in vars(module)
    if has_own_forward or torch_nn.forward_hooks(module):
        why = "has forward hooks or a forward of its own"
    elif training.mislabels_outputs(module):
        why = "lists tables with the same pooling and data_type apart, which mixes up its outputs"
    else:
        return
    raise ExportError(
        f"{path or 'the model'!r} is a fused collection that {why}, so no plain collection can "
        "stand in for it. Export a model that has plain collections, which may be on the "
        "meta device, and fill the loaded program from a log with a Replica."
    )


def _plain_collection(view: ModelView, path: str) -> nn.Module:
    fused: training.FusedCollection = view.modules[path]
    meta = torch.device("meta")
    # The kernels hold float32, whatever the configs ask for.
    tables = [replace(config, data_type=DataType.FP32) for config in configs.table_configs(fused)]
    if isinstance(fused, FusedEmbeddingBagCollection):
        plain = EmbeddingBagCollection(tables, fused.is_weighted(), device=meta)
    else:
        plain = EmbeddingCollection(tables, device=meta, need_indices=fused.need_indices())
    plain.train(fused.training)

    for spec in view.collections[path].spec.tables:
        (shard,) = view.tables[join(path, spec.key)].shards
        plain.get_submodule(spec.key).weight = nn.Parameter(_as_whole_storage(shard.weight()))
        torchrec_modules.refresh_after_fill(plain, shard.weight().device)
    if skipped := _skipped_keys(view, path):
        attach.attach(view_of(plain), skipped)
    return plain


def _as_whole_storage(rows: Tensor) -> Tensor:
    """Give ``rows`` a storage of their own, uncopied. torch does not save slices reliably."""
    return rows if rows.is_meta else torch.from_dlpack(rows)


def _skipped_keys(view: ModelView, path: str) -> set[str]:
    """Return the keys of the tables that the model's tracker skips, as the program's will too."""
    children = (scratch_child(site.module) for site in view.collections[path].sites)
    specs = [marks.spec for marks in children if isinstance(marks, Marks)]
    return {table.key for spec in specs for table in spec.tables if not table.tracked}
