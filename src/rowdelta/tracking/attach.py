"""Adds marks and patched methods to a model, and takes them away again."""

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import fx, nn

from rowdelta.errors import TrackingError
from rowdelta.model.collection import Site
from rowdelta.model.scratch import CHILD, scratch_child
from rowdelta.model.tables import Table
from rowdelta.model.view import ModelView
from rowdelta.specs import AccessedFeatures, CollectionSpec, join
from rowdelta.tracking import patches, wrappers
from rowdelta.tracking.marks import Marks, Owner, RawIdPairs, Scratch


class MarkedSite(NamedTuple):
    """A site with its marks, and the path of its collection."""

    path: str
    site: Site
    marks: Marks

    def fqns(self) -> list[str]:
        """Of the tables, in the order of the marks."""
        return [join(self.path, table.key) for table in self.marks.spec.tables]


def attach(view: ModelView, skipped: Container[str] | None) -> list[MarkedSite]:
    """Make every site capture, except for the ``skipped`` fqns.

    With ``skipped=None``, a site that captures already keeps its marks, whatever they leave out.
    """
    for path, collection in view.collections.items():
        if not collection.sees_rows:
            raise TrackingError(
                f"{path!r} is quantized, has managed collision and overrides forward; it can "
                "receive deltas, but cannot be tracked or exported"
            )
    declared = view.declared_features()
    attached: dict[nn.Module, Marks] = {}  # a module that stands at two paths is attached once
    marked = []
    for path, collection in view.collections.items():
        for site in collection.sites:
            if site.module not in attached:
                if collection.description is not None:
                    attached[site.module] = _adopt(site, collection.description)
                else:
                    attached[site.module] = _patch(site, path, declared, skipped)
            marked.append(MarkedSite(path, site, attached[site.module]))
    for fqn, table in view.tables.items():
        if skipped is None or fqn not in skipped:
            _attach_raw_ids(table)
    return marked


def detach(module: nn.Module) -> None:
    """Restore one module. An exported graph keeps its capture ops, and so their buffers."""
    scratch = scratch_child(module)
    if not isinstance(scratch, Scratch) or scratch.in_graph:
        return
    methods = ["forward"] if isinstance(scratch, Marks) else ["remap", "evict"]
    if patches.is_installed(module, "input_dist"):
        methods = ["input_dist"]
    removed = [patches.remove(module, name) for name in methods]
    if all(removed):
        delattr(module, CHILD)


def patch_once(module: nn.Module, name: str, patch: patches.Method) -> None:
    """A copy of a tracked model has it already, and a GraphModule could not be pickled with it."""
    if not isinstance(module, fx.GraphModule) and not patches.is_installed(module, name):
        patches.install(module, name, patch)


def hide_buffers(model: nn.Module) -> None:
    """Leave the marks out of ``buffers()``, which code like AveragedModel zips with a copy's."""
    for module in model.modules():
        below = (part for part in module.modules() if part is not module)
        if any(isinstance(part, Scratch) and not part.in_graph for part in below):
            patch_once(module, "buffers", patches.own_buffers)
    wrappers.watch_new()


def show_buffers(model: nn.Module) -> None:
    for module in model.modules():
        patches.remove(module, "buffers")
    wrappers.restore()


def capturing_modules(view: ModelView) -> Iterator[nn.Module]:
    """Every module that holds, or would hold, marks or raw-id pairs."""
    for collection in view.collections.values():
        for site in collection.sites:
            yield site.module
    for table in view.tables.values():
        if table.id_map is not None:
            yield table.id_map.module


def owners(view: ModelView) -> Iterator[tuple[str, Owner]]:
    """The trackers that read the model's marks, each with the path at which it knows them."""
    for module in capturing_modules(view):
        marks = scratch_child(module)
        if isinstance(marks, Marks) and marks.owner.value is not None:
            yield marks.spec.path, marks.owner.value


def _adopt(site: Site, description: CollectionSpec) -> Marks:
    """The graph captures already, but into buffers that all modules of its program share."""
    child = site.module.get_submodule(CHILD)
    if isinstance(child, Marks):
        return child
    marks = Marks(description, child.get_buffer("marks").device, in_graph=True)
    site.module.add_module(CHILD, marks)
    return marks


def _patch(
    site: Site,
    path: str,
    declared: dict[str, list[AccessedFeatures]],
    skipped: Container[str] | None,
) -> Marks:
    tables = []
    for table in site.spec.tables:
        is_skipped = skipped is not None and join(path, table.key) in skipped
        tables.append(replace(table, tracked=not is_skipped))
    spec = replace(site.spec, tables=tuple(tables), path=path, declared=declared)

    marks = scratch_child(site.module)
    if not isinstance(marks, Marks):
        patches.install(site.module, site.kind.method, patches.FORWARDS[site.kind])
    elif skipped is None or marks.spec == spec:
        return marks
    elif marks.loan.is_borrowed:
        raise TrackingError(
            f"{path or 'the model'!r} is in shared memory, and another process tracks it with "
            "another skip list; pass the same one, or do not call track here"
        )
    marks = Marks(spec, site.shards[0].weight().device)
    site.module.add_module(CHILD, marks)
    return marks


def _attach_raw_ids(table: Table) -> None:
    id_map = table.id_map
    if id_map is None or isinstance(scratch_child(id_map.module), RawIdPairs):
        return
    pairs = RawIdPairs(table.local_rows, table.row_offset, table.device, id_map.in_graph)
    id_map.module.add_module(CHILD, pairs)
    if not id_map.in_graph:
        patches.install(id_map.module, "remap", patches.collision_remap)
        patches.install(id_map.module, "evict", patches.collision_evict)
