"""Finds the collections of an exported program, and the modules that are duplicates of another.

Export erases the classes of modules, so only the description (a ``CollectionSpec``) in a capture op
says that a module was a collection. And one module of the model can come back as several:

- ``unflatten`` makes a module for each call: ``items``, ``items@1``. Where the call signature is
  preserved, it hides them in a dispatcher.
- A module that the model holds under two names comes back under both. Strict export may leave its
  weights under one and its marks under the other, or drop one of the names.

The one that holds the weights is *canonical*. The walk visits it in place of its *duplicates*.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from torch import Tensor, fx, nn
from torch.export.unflatten import InterpreterModule, InterpreterModuleDispatcher

from rowdelta._compat import torch_export, torch_nn
from rowdelta.model.adapters.wrappers import unwrap
from rowdelta.model.storage.scratch import (
    SCRATCH_CHILD,
    ScratchModule,
    collection_path,
    is_scratch,
    scratch_child,
)
from rowdelta.model.storage.tables import attribute
from rowdelta.ops import calls
from rowdelta.specs import CollectionSpec, is_within, join

_LATER_CALL = re.compile(r"(.+)@\d+")


class ProgramIndex:
    """What the exported graphs in a model say about its modules. For an eager model it is empty.

    Attributes:
        descriptions: The spec of each canonical module that is a collection.
        duplicates: The duplicates of each canonical module.
        dropped_names: The collections whose second name strict export has left out, by that name.
    """

    def __init__(self, root: nn.Module) -> None:
        self.descriptions: dict[nn.Module, CollectionSpec] = {}
        self.duplicates: dict[nn.Module, list[nn.Module]] = {}
        self.dropped_names: dict[str, nn.Module] = {}
        self._modules_at: dict[str, list[nn.Module]] = defaultdict(list)  # paths without @1
        self._paths: dict[nn.Module, str] = {}  # each module's first path
        self._canonical: dict[nn.Module, nn.Module] = {}
        self._from_graphs: dict[str, CollectionSpec] = {}
        self._unmatched: list[CollectionSpec] = []  # descriptions whose tensors are missing

        self._add_paths(root, "")
        for modules in self._modules_at.values():
            self._add_duplicates(modules[0], modules)
            self._canonical.update(dict.fromkeys(modules, modules[0]))
        self._read_graphs()
        self._described = dict(self._from_graphs)
        for module, path in self._paths.items():
            child = scratch_child(module)
            if isinstance(child, ScratchModule) and child.exported_spec is not None:
                self._described[path] = child.exported_spec
        for path, spec in self._described.items():
            self._match(path, spec)

    def canonical(self, module: nn.Module) -> nn.Module:
        """Return the module that holds this module's state: itself, unless it is a duplicate."""
        first = self._canonical.get(module, module)
        return self._canonical.get(first, first)

    def omissions(self, tables: Collection[str], dense: Collection[str]) -> Iterator[str]:
        """Yield warnings about tables that were tracked before the export, and are lost now."""
        lost = set()
        for path, spec in self._described.items():
            for fqn in _relocated(spec, path, spec.neighbours):
                # A loaded program lists its own tables, and may be meant to hold only some.
                if path in self._from_graphs or join(fqn, "weight") in dense or fqn in dense:
                    lost.add(fqn)
        lost.difference_update(tables)
        if lost:
            yield (
                f"the program records no lookups of {sorted(lost)}, so those tables are not "
                "tracked. Export leaves out the capture op of a module that forward never calls. "
                "rowdelta.export and rowdelta.load keep every table."
            )
        for path in self._with_undescribed_marks():
            if not any(is_within(fqn, path) for fqn in lost):
                yield (
                    f"{path or 'the model'!r} was tracked before the export, but no capture op "
                    "describes it, so its tables are not tracked"
                )
        found = {spec.tables for spec in self.descriptions.values()}
        unmatched = [spec for spec in self._unmatched if spec.tables not in found]
        if unmatched:
            names = {join(spec.path, table.key) for spec in unmatched for table in spec.tables}
            yield (
                f"the program has capture ops for {sorted(names)}, but not the weights and marks "
                "that go with them, so those tables are not tracked"
            )

    def _add_paths(self, module: nn.Module, path: str) -> None:
        modules = [module]
        if isinstance(module, InterpreterModuleDispatcher):
            modules = [*module.call_modules(), module]
        for each in modules:
            if each in self._modules_at[path]:
                continue
            self._modules_at[path].append(each)
            self._paths.setdefault(each, path)
            later_calls = []
            for name, child in torch_nn.children(each).items():
                if child is None or name == SCRATCH_CHILD:
                    continue
                first_name = first_call(each, name)
                if first_name is None:
                    self._add_paths(unwrap(child), join(path, name))
                else:
                    later_calls.append((child, join(path, first_name)))
            for child, child_path in later_calls:
                self._add_paths(child, child_path)

    def _add_duplicates(self, canonical: nn.Module, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if module is not canonical and module not in self.duplicates.get(canonical, ()):
                self.duplicates.setdefault(canonical, []).append(module)

    def _read_graphs(self) -> None:
        for module, path in self._paths.items():
            graph = getattr(module, "graph", None)
            if not isinstance(graph, fx.Graph):
                continue
            for marks, spec in calls.described_marks(graph):
                if marks.op == "get_attr" and is_scratch(str(marks.target)):
                    collection = module.get_submodule(collection_path(str(marks.target)))
                    self._from_graphs[self._paths[collection]] = spec
                elif isinstance(module, InterpreterModule) and _has_weights(module, spec):
                    self._from_graphs[path] = spec  # its caller passes the marks in
                else:
                    self._unmatched.append(spec)

    def _match(self, path: str, spec: CollectionSpec) -> None:
        """Find the modules that a description is of, and choose the canonical one."""
        all_names = _relocated(spec, path, spec.paths)
        present = [name for name in all_names if name in self._modules_at]
        names = [name for name in present if self._is_same_module(path, name, spec)] or [path]
        modules = [module for name in names for module in self._modules_at[name]]
        holding = [name for name in names if _has_weights(self._modules_at[name][0], spec)]
        if not holding or all(scratch_child(module) is None for module in modules):
            self._unmatched.append(spec)
            return
        canonical = self._modules_at[holding[0]][0]
        self.descriptions[canonical] = spec
        for name in names:
            self._canonical[self._modules_at[name][0]] = canonical
            if name != holding[0]:
                self._add_duplicate_tree(holding[0], name)
        if path in self._from_graphs:
            self.dropped_names |= {name: canonical for name in all_names if name not in present}

    def _is_same_module(self, first: str, second: str, spec: CollectionSpec) -> bool:
        """Check that two of ``spec.paths`` are still one module: a user may have replaced one."""
        ours, theirs = self._modules_at[first][0], self._modules_at[second][0]
        our_marks, their_marks = scratch_child(ours), scratch_child(theirs)
        if isinstance(our_marks, ScratchModule) and isinstance(their_marks, ScratchModule):
            return our_marks is their_marks
        name = spec.tables[0].tensor_name
        our_weight, their_weight = _tensor(ours, name), _tensor(theirs, name)
        return our_weight is None or their_weight is None or _is_same(our_weight, their_weight)

    def _add_duplicate_tree(self, canonical: str, other: str) -> None:
        for path, modules in self._modules_at.items():
            if is_within(path, other):
                counterparts = self._modules_at.get(canonical + path.removeprefix(other))
                if counterparts:
                    self._add_duplicates(counterparts[0], modules)

    def _with_undescribed_marks(self) -> Iterator[str]:
        for path, modules in self._modules_at.items():
            child = scratch_child(modules[0])
            if child is None or isinstance(child, ScratchModule) or not hasattr(child, "marks"):
                continue
            if self.canonical(modules[0]) not in self.descriptions:
                yield path


def first_call(parent: nn.Module, name: str) -> str | None:
    """Return ``items`` if the child ``items@1`` is a later call of that sibling, or else None."""
    match = _LATER_CALL.fullmatch(name)
    if match is None:
        return None
    children = torch_nn.children(parent)
    first, later = children.get(match[1]), children[name]
    if first is None or later is None:
        return None
    if isinstance(later, InterpreterModule):
        return match[1]
    if type(later) is not nn.Module:
        return None
    # Either an unflattened module was exported again, and the two share their tensors, or a user
    # chose the name.
    for key, tensor in later.state_dict(keep_vars=True).items():
        counterpart = _tensor(first, key)
        if counterpart is not None and not _is_same(tensor, counterpart):
            return None
    return match[1]


def _relocated(spec: CollectionSpec, path: str, names: Sequence[str]) -> list[str]:
    """Translate ``names`` from the tracked model to one that has the collection at ``path``.

    What was exported may be a part of the tracked model, or have it as a part. Names outside the
    part that the two have in common are left out.
    """
    if not spec.paths:
        return []
    prefixes = [_without_common_end(own, path) for own in spec.paths]
    there, here = min(prefixes, key=lambda pair: len(pair[0]) + len(pair[1]))
    inside = [name for name in names if is_within(name, there)]
    return [join(here, name.removeprefix(there).removeprefix(".")) for name in inside]


def retie(duplicates: Mapping[nn.Module, Sequence[nn.Module]]) -> None:
    """Make duplicates share their canonical module's tensors again, which ``to`` undoes."""
    for module, others in duplicates.items():
        for name, tensor in torch_nn.tensors(module).items():
            for duplicate in others:
                theirs = torch_nn.tensors(duplicate).get(name)
                if tensor is not None and theirs is not None and not _is_same(tensor, theirs):
                    setattr(duplicate, name, tensor)


def _without_common_end(first: str, second: str) -> tuple[str, str]:
    ours, theirs = first.split("."), second.split(".")
    while ours and theirs and ours[-1] == theirs[-1]:
        ours.pop()
        theirs.pop()
    return ".".join(ours), ".".join(theirs)


def _has_weights(module: nn.Module, spec: CollectionSpec) -> bool:
    return all(_tensor(module, table.tensor_name) is not None for table in spec.tables)


def _tensor(module: nn.Module, name: str) -> Tensor | None:
    try:
        found = attribute(module, name)()
    except AttributeError:
        return None
    return found if isinstance(found, Tensor) else None


def _is_same(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if torch_export.storage_identity(first) != torch_export.storage_identity(second):
        return False
    return (first.storage_offset(), first.shape) == (second.storage_offset(), second.shape)
