"""Finds the state that a program's graph never reads, as after ``export(method=...)``."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from rowdelta.ir.pt2.manifest import Manifest, ModuleRecord, outermost
from rowdelta.model.storage import id_maps
from rowdelta.model.storage.scratch import collection_path, is_scratch
from rowdelta.model.view import ModelView
from rowdelta.specs import is_within, join


def keys_of(view: ModelView, read: Iterable[str]) -> set[str]:
    """Return the keys of a program's ``state_dict`` that it can do without.

    A table stays or goes with all of its id map. A collection whose lookups are captured stays
    whole, since the graph has the layout of its marks built in.

    Args:
        view: A view of the program, or of its state.
        read: The names of the tensors that its graph takes, capture buffers included.
    """
    read = set(read)
    captured = {collection_path(name) for name in read if is_scratch(name)}
    keys = set(view.root.state_dict(keep_vars=True))
    needed = keys & read
    for path, collection in view.collections.items():
        for spec in collection.spec.tables:
            table = view.tables[join(path, spec.key)]
            its_keys = {join(path, spec.tensor_name)}
            if table.id_map is not None:
                prefix = f"{id_maps.locate(table.fqn)}."
                its_keys.update(table.id_map.module.state_dict(prefix=prefix, keep_vars=True))
            if path in captured or its_keys & needed:
                needed |= its_keys
    return keys - needed


def manifest_without(described: Manifest, keys: Collection[str]) -> Manifest:
    """Return the manifest that the program has once these keys are dropped from its state."""
    collections = {}
    for path, spec in described.collections.items():
        tables = tuple(table for table in spec.tables if join(path, table.tensor_name) not in keys)
        if tables:
            collections[path] = replace(spec, tables=tables)
    first_kept: dict[str, str] = {}
    tied = {}
    for name, first in described.tied.items():
        if name in keys:
            continue
        if first in keys:
            first = first_kept.setdefault(first, name)
        if first != name:
            tied[name] = first
    described = replace(described, collections=collections, tied=tied)
    described = replace(described, modules=_modules_in_use(described))
    if described.inputs is None:
        return described
    kept = {join(path, table.key) for path, table in described.tables()}
    inputs = {fqn: names for fqn, names in described.inputs.tables.items() if fqn in kept}
    return replace(described, inputs=replace(described.inputs, tables=inputs))


def _modules_in_use(described: Manifest) -> dict[str, ModuleRecord]:
    """Return the records of the outermost modules that the graph runs, and of all inside them."""
    records = described.modules
    used = [*described.collections, *(call.path for call in described.calls)]
    kept: set[str] = set()
    for root in reversed(outermost(records)):  # a module's later paths refer to its first
        if not root or any(is_within(path, root) for path in used):
            inside = [path for path in records if is_within(path, root)]
            kept.update(inside)
            used += filter(None, (records[path].same_as for path in inside))
    return {path: record for path, record in records.items() if path in kept}
