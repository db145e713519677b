"""Adds marks and patched methods to a model, and takes them away again."""

from collections.abc import Collection as Container
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from rowdelta.errors import ArgumentError, TrackingError
from rowdelta.specs import CollectionSpec, join
from rowdelta.tracking import patches
from rowdelta.tracking.adapters import Site
from rowdelta.tracking.layout import Layout
from rowdelta.tracking.marks import CHILD, Marks, RawIdPairs, Scratch
from rowdelta.tracking.tables import Table


def skipped_tables(layout: Layout, skip: Sequence[str]) -> set[str]:
    """The fqns that ``skip`` matches: by whole dotted components, or by a dotted prefix."""
    skipped = set()
    for entry in skip:
        matches = {fqn for fqn in layout.tables if f".{entry}." in f".{fqn}."}
        if not matches:
            raise ArgumentError(f"skip entry {entry!r} matches none of {list(layout.tables)}")
        skipped |= matches
    return skipped


def holder(module: nn.Module) -> Any:
    """The module's marks or raw-id pairs, or None."""
    child = module._modules.get(CHILD)
    return child if isinstance(child, Scratch) else None


def attach(layout: Layout, skipped: Container[str] | None) -> list[tuple[str, Site, Marks]]:
    """Make every site capture. Returns each with its collection's path and its marks.

    With ``skipped=None``, whatever captures already is left exactly as it is.
    """
    for path, collection in layout.collections.items():
        if not collection.can_capture:
            raise TrackingError(
                f"{path!r} is quantized and has managed collision; it can receive deltas, "
                "but cannot be tracked or exported"
            )
    declared = layout.declared_features()
    attached, done = [], set()
    for path, collection in layout.collections.items():
        for site in collection.sites:
            marks = holder(site.module)
            keep = site.patch is None or site.module in done or (marks and skipped is None)
            if not keep:
                assert site.patch is not None
                spec = _with_skips(replace(site.spec, path=path, declared=declared), skipped or ())
                if marks is None:
                    patches.install(site.module, "forward", site.patch)
                if marks is None or marks.spec != spec:
                    marks = Marks(spec, site.shards[0].weight().device)
                    site.module.add_module(CHILD, marks)
                done.add(site.module)
            attached.append((path, site, marks))
    for fqn, table in layout.tables.items():
        if table.id_map is not None and fqn not in (skipped or ()):
            _attach_raw_ids(table)
    return attached


def _with_skips(spec: CollectionSpec, skipped: Container[str]) -> CollectionSpec:
    tables = (replace(t, tracked=join(spec.path, t.key) not in skipped) for t in spec.tables)
    return replace(spec, tables=tuple(tables))


def _attach_raw_ids(table: Table) -> None:
    assert table.id_map is not None
    module = table.id_map.module
    if holder(module) is not None:
        return
    in_graph = not hasattr(module, "remap")
    module.add_module(CHILD, RawIdPairs(table.local_rows, table.row_offset, table.device, in_graph))
    if not in_graph:
        patches.install(module, "remap", patches.collision_remap)
        patches.install(module, "evict", patches.collision_evict)


def capturing_modules(layout: Layout) -> list[nn.Module]:
    """Every module that holds, or would hold, marks or raw-id pairs."""
    sites = [site.module for c in layout.collections.values() for site in c.sites]
    return sites + [table.id_map.module for table in layout.tables.values() if table.id_map]


def detach(module: nn.Module) -> None:
    """Restore one module. An exported graph keeps its capture ops, and so their buffers."""
    scratch = holder(module)
    if scratch is None or scratch.in_graph:
        return
    methods = ["forward"] if isinstance(scratch, Marks) else ["remap", "evict"]
    removed = [patches.remove(module, name) for name in methods]
    if all(removed):
        delattr(module, CHILD)
