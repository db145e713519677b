"""Adds marks and patched methods to a model, and takes them away again.

``track`` and ``export`` both use this. ``connect`` then ties the marks to a tracker.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from rowdelta._compat import torch_nn, torchrec_modules
from rowdelta.errors import TrackingError
from rowdelta.model.adapters import functional
from rowdelta.model.adapters.collection import LookupSite, SiteKind
from rowdelta.model.storage.scratch import SCRATCH_CHILD, scratch_child
from rowdelta.model.storage.tables import Table
from rowdelta.model.view import ModelView
from rowdelta.specs import CollectionSpec, join
from rowdelta.tracking.hooks import patched_methods, wrappers
from rowdelta.tracking.pending.marks import CaptureBuffers, Marks, RawIdPairs

# Each description names this many other tables, so that a program can tell when it has lost one.
# If it named them all, the descriptions would grow with the square of their number.
_NUM_NEIGHBOURS = 64


class MarkedSite(NamedTuple):
    """A module that looks ids up, with its marks and the path of its collection."""

    path: str
    site: LookupSite
    marks: Marks

    def fqns(self) -> list[str]:
        """List the fqns of the site's tables, in the order of the marks."""
        return [join(self.path, table.key) for table in self.marks.spec.tables]


def attach(view: ModelView, skipped: Container[str] | None) -> list[MarkedSite]:
    """Make every lookup site record its ids, except for the tables in ``skipped``.

    With ``skipped=None``, a site that captures already keeps its marks, whatever they leave out.
    """
    for path, collection in view.collections.items():
        if not collection.sees_rows:
            raise TrackingError(
                f"{path!r} is quantized, has managed collision and overrides forward; it can "
                "receive deltas, but cannot be tracked or exported"
            )
    declared = view.declared_features()
    neighbours = _neighbours(view, skipped or ())
    paths: dict[nn.Module, list[str]] = {}
    for path in view.collections:
        paths.setdefault(view.modules[path], []).append(path)
    attached: dict[nn.Module, Marks] = {}  # a module that stands at two paths is attached once
    marked = []
    for path, collection in view.collections.items():
        if skipped is None and path in view.dropped_names:  # an export would find nothing there
            continue
        for site in collection.sites:
            if site.module not in attached:
                if collection.description is not None:
                    modules = _with_duplicates(view, site.module)
                    attached[site.module] = _adopt(modules, collection.description)
                else:
                    spec = replace(
                        site.spec,
                        path=path,
                        declared=declared,
                        paths=tuple(paths[view.modules[path]]),
                        neighbours=neighbours[path],
                    )
                    attached[site.module] = _patch(site, spec, skipped)
            marked.append(MarkedSite(path, site, attached[site.module]))
    for fqn, table in view.tables.items():
        if skipped is None or fqn not in skipped:
            _attach_raw_ids(view, table)
    wrappers.note_new_marks()
    return marked


def detach(module: nn.Module) -> None:
    """Restore one module. An exported graph keeps its capture ops, and so their buffers."""
    scratch = scratch_child(module)
    if not isinstance(scratch, CaptureBuffers) or scratch.in_graph:
        return
    methods = ["forward"] if isinstance(scratch, Marks) else ["remap", "evict"]
    if own_methods := patched_methods.methods_under(module, patched_methods.functional_method):
        methods = own_methods
        for layer in _attention_layers(module):
            patched_methods.remove(layer, "forward")
    if patched_methods.is_installed(module, "input_dist"):
        methods = ["input_dist"]
    if patched_methods.is_installed(module, torchrec_modules.MCH_UPDATE):
        methods.append(torchrec_modules.MCH_UPDATE)
    removed = [patched_methods.remove(module, name) for name in methods]
    if all(removed):
        delattr(module, SCRATCH_CHILD)


def capturing_modules(view: ModelView) -> Iterator[nn.Module]:
    """Yield every module that holds, or would hold, marks or raw-id pairs."""
    for collection in view.collections.values():
        for site in collection.sites:
            yield from _with_duplicates(view, site.module)
    for table in view.tables.values():
        if table.id_map is not None:
            yield from _with_duplicates(view, table.id_map.module)


def _with_duplicates(view: ModelView, module: nn.Module) -> list[nn.Module]:
    return [module, *view.duplicates.get(module, ())]


def _neighbours(view: ModelView, skipped: Container[str]) -> dict[str, tuple[str, ...]]:
    """List for each collection the tracked tables that follow it, wrapping round at the end."""
    fqns: list[str] = []
    spans = {}
    for path, collection in view.collections.items():
        own = [join(path, table.key) for table in collection.spec.tables]
        start = len(fqns)
        fqns += [fqn for fqn in own if fqn not in skipped]
        spans[path] = start, len(fqns)
    twice, neighbours = fqns + fqns, {}
    for path, (start, end) in spans.items():
        stop = min(end + _NUM_NEIGHBOURS, start + len(fqns))
        neighbours[path] = tuple(twice[end:stop])
    return neighbours


def _adopt(duplicates: Sequence[nn.Module], description: CollectionSpec) -> Marks:
    """Give an exported collection marks of its own, in place of its program's shared buffers."""
    children = [child for child in map(scratch_child, duplicates) if child is not None]
    marks = next((child for child in children if isinstance(child, Marks)), None)
    if marks is None:
        marks = Marks(description, children[0].get_buffer("marks").device, in_graph=True)
    for module in duplicates:
        module.add_module(SCRATCH_CHILD, marks)
    return marks


def _patch(site: LookupSite, spec: CollectionSpec, skipped: Container[str] | None) -> Marks:
    """Patch an eager site, and give it new marks unless it has fitting ones already."""
    path, tables = spec.path, []
    for table in spec.tables:
        is_skipped = skipped is not None and join(path, table.key) in skipped
        tables.append(replace(table, tracked=not is_skipped))
    spec = replace(spec, tables=tuple(tables))

    marks = scratch_child(site.module)
    methods = _methods_to_patch(site)
    if not isinstance(marks, Marks) or methods[0] not in vars(site.module):
        torch_nn.own_children(site.module)  # a shallow copy of it needs marks of its own
        for method in methods:
            patched_methods.install(site.module, method, patched_methods.FORWARDS[site.kind])
        for layer in _attention_layers(site.module) if site.kind is SiteKind.FUNCTIONAL else ():
            if not patched_methods.is_installed(layer, "forward"):
                patched_methods.install(layer, "forward", patched_methods.layer_forward)
    elif skipped is None or marks.spec == spec:
        return marks
    elif marks.loan.is_borrowed:
        raise TrackingError(
            f"{path or 'the model'!r} is in shared memory, and another process tracks it with "
            "another skip list; pass the same one, or do not call track here"
        )
    marks = Marks(spec, site.shards[0].weight().device)
    site.module.add_module(SCRATCH_CHILD, marks)
    return marks


def _methods_to_patch(site: LookupSite) -> list[str]:
    if site.kind is SiteKind.FUNCTIONAL:
        return functional.methods_with_lookups(site.module)
    return ["input_dist" if site.kind is SiteKind.INPUT_DIST else "forward"]


def _attention_layers(module: nn.Module) -> list[nn.Module]:
    """List the layers inside a module that need ``layer_forward``."""
    kinds = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
    forwards = [kind.forward for kind in kinds]
    return [layer for layer in module.modules() if torch_nn.class_forward(layer) in forwards]


def _attach_raw_ids(view: ModelView, table: Table) -> None:
    id_map = table.id_map
    if id_map is None or isinstance(scratch_child(id_map.module), RawIdPairs):
        return
    pairs = RawIdPairs(table.local_rows, table.row_offset, table.device, id_map.in_graph)
    for module in _with_duplicates(view, id_map.module):
        module.add_module(SCRATCH_CHILD, pairs)
    if not id_map.in_graph:
        patched_methods.install(id_map.module, "remap", patched_methods.collision_remap)
        patched_methods.install(id_map.module, "evict", patched_methods.collision_evict)
    if torchrec_modules.has_stock_update(id_map.module):
        update = torchrec_modules.MCH_UPDATE
        patched_methods.install(id_map.module, update, patched_methods.collision_update)
