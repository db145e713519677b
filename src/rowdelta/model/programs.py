"""Finds the collections of an exported program, and which of its modules stand for the same one.

A program's modules are bare: only the descriptions in its capture ops say what they were. And one
module of the model can come back as several, which are called *twins* here:

- ``unflatten`` makes a module for each call: ``items``, ``items@1``. Where the call signature is
  preserved, it hides them in a dispatcher.
- A module that the model holds under two names comes back under both. Strict export may leave its
  weights under one and its marks under the other, or drop one of the names.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from torch import Tensor, fx, nn
from torch.export.unflatten import InterpreterModule, InterpreterModuleDispatcher

from rowdelta._compat import torch_export, torch_nn
from rowdelta.model.storage.scratch import (
    CHILD,
    ScratchModule,
    collection_path,
    is_scratch,
    scratch_child,
)
from rowdelta.ops import calls
from rowdelta.specs import CollectionSpec, is_within, join

_LATER_CALL = re.compile(r"(.+)@\d+")


class Survey:
    """What a model's graphs say about its modules. For an eager model, that is nothing.

    Args:
        unwrap: Takes the wrappers off a module.

    Attributes:
        descriptions: Of each collection that a graph looks up.
        twins: For a module that the walk visits, the others that stand for it.
        dropped_names: The second names of collections, which strict export has left out.
    """

    def __init__(self, root: nn.Module, unwrap: Callable[[nn.Module], nn.Module]) -> None:
        self.descriptions: dict[nn.Module, CollectionSpec] = {}
        self.twins: dict[nn.Module, list[nn.Module]] = {}
        self.dropped_names: dict[str, nn.Module] = {}
        self._unwrap = unwrap
        self._at: dict[str, list[nn.Module]] = defaultdict(list)  # paths have no call numbers
        self._paths: dict[nn.Module, str] = {}  # the first of each
        self._visited_for: dict[nn.Module, nn.Module] = {}
        self._from_graphs: dict[str, CollectionSpec] = {}
        self._strays: list[CollectionSpec] = []  # of the capture ops that lead to no tables

        self._index(root, "")
        for modules in self._at.values():
            self._join(modules[0], modules)
            self._visited_for.update(dict.fromkeys(modules, modules[0]))
        self._read_graphs()
        self._described = self._from_graphs | dict(self._from_marks())
        for path, spec in self._described.items():
            self._describe(path, spec)

    def visited_for(self, module: nn.Module) -> nn.Module:
        """Of the module and its twins, the one that holds their state."""
        first = self._visited_for.get(module, module)
        return self._visited_for.get(first, first)

    def omissions(self, tables: Collection[str], dense: Collection[str]) -> Iterator[str]:
        """Name what was tracked before the export, and is not among the ``tables`` now."""
        lost = set()
        for path, spec in self._described.items():
            for fqn in relocated(spec, path, spec.neighbours):
                # A loaded program lists its own tables, and may be meant to hold only some.
                if path in self._from_graphs or join(fqn, "weight") in dense:
                    lost.add(fqn)
        lost.difference_update(tables)
        if lost:
            yield (
                f"the program records no lookups of {sorted(lost)}, so those tables are not "
                "tracked. Export leaves out the capture op of a module that forward never calls. "
                "rowdelta.export and rowdelta.load keep every table."
            )
        for path in self._with_idle_marks():
            if not any(is_within(fqn, path) for fqn in lost):
                yield (
                    f"{path or 'the model'!r} was tracked before the export, but no capture op "
                    "describes it, so its tables are not tracked"
                )
        found = {spec.tables for spec in self.descriptions.values()}
        strays = [spec for spec in self._strays if spec.tables not in found]
        if strays:
            names = {join(spec.path, table.key) for spec in strays for table in spec.tables}
            yield (
                f"the program has capture ops for {sorted(names)}, but not the weights and marks "
                "that go with them, so those tables are not tracked"
            )

    def _index(self, module: nn.Module, path: str) -> None:
        modules = [module]
        if isinstance(module, InterpreterModuleDispatcher):
            modules = [*module.call_modules(), module]
        for each in modules:
            if each in self._at[path]:
                continue
            self._at[path].append(each)
            self._paths.setdefault(each, path)
            later_calls = []
            for name, child in torch_nn.children(each).items():
                if child is None or name == CHILD:
                    continue
                first_name = first_call(each, name)
                if first_name is None:
                    self._index(self._unwrap(child), join(path, name))
                else:
                    later_calls.append((child, join(path, first_name)))
            for child, child_path in later_calls:
                self._index(child, child_path)

    def _join(self, visited: nn.Module, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if module is not visited and module not in self.twins.get(visited, ()):
                self.twins.setdefault(visited, []).append(module)

    def _read_graphs(self) -> None:
        for module, path in self._paths.items():
            graph = getattr(module, "graph", None)
            if not isinstance(graph, fx.Graph):
                continue
            for marks, spec in calls.described_marks(graph):
                if marks.op == "get_attr" and is_scratch(str(marks.target)):
                    holder = module.get_submodule(collection_path(str(marks.target)))
                    self._from_graphs[self._paths[holder]] = spec
                elif isinstance(module, InterpreterModule) and _has_weights(module, spec):
                    self._from_graphs[path] = spec  # its caller passes the marks in
                else:
                    self._strays.append(spec)

    def _from_marks(self) -> Iterator[tuple[str, CollectionSpec]]:
        for module, path in self._paths.items():
            child = scratch_child(module)
            if isinstance(child, ScratchModule) and child.exported_spec is not None:
                yield path, child.exported_spec

    def _describe(self, path: str, spec: CollectionSpec) -> None:
        all_names = relocated(spec, path, spec.paths)
        present = [name for name in all_names if name in self._at]
        names = [name for name in present if self._is_same_module(path, name, spec)] or [path]
        modules = [module for name in names for module in self._at[name]]
        holding = [name for name in names if _has_weights(self._at[name][0], spec)]
        if not holding or all(scratch_child(module) is None for module in modules):
            self._strays.append(spec)
            return
        visited = self._at[holding[0]][0]
        self.descriptions[visited] = spec
        for name in names:
            self._visited_for[self._at[name][0]] = visited
            if name != holding[0]:
                self._join_trees(holding[0], name)
        if path in self._from_graphs:
            self.dropped_names |= {name: visited for name in all_names if name not in present}

    def _is_same_module(self, first: str, second: str, spec: CollectionSpec) -> bool:
        """The description says so, but either may have been replaced after tracking began."""
        ours, theirs = self._at[first][0], self._at[second][0]
        our_marks, their_marks = scratch_child(ours), scratch_child(theirs)
        if isinstance(our_marks, ScratchModule) and isinstance(their_marks, ScratchModule):
            return our_marks is their_marks
        name = spec.tables[0].tensor_name
        our_weight, their_weight = _tensor(ours, name), _tensor(theirs, name)
        return our_weight is None or their_weight is None or _is_same(our_weight, their_weight)

    def _join_trees(self, visited: str, other: str) -> None:
        for path, modules in self._at.items():
            if is_within(path, other):
                counterparts = self._at.get(visited + path.removeprefix(other))
                if counterparts:
                    self._join(counterparts[0], modules)

    def _with_idle_marks(self) -> Iterator[str]:
        for path, modules in self._at.items():
            child = scratch_child(modules[0])
            if child is None or isinstance(child, ScratchModule) or not hasattr(child, "marks"):
                continue
            if self.visited_for(modules[0]) not in self.descriptions:
                yield path


def first_call(parent: nn.Module, name: str) -> str | None:
    """``items``, if the child ``items@1`` is a later call of that sibling."""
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
    # An unflattened module was exported again, or else this is a name that a user chose.
    for key, tensor in later.state_dict(keep_vars=True).items():
        counterpart = _tensor(first, key)
        if counterpart is not None and not _is_same(tensor, counterpart):
            return None
    return match[1]


def relocated(spec: CollectionSpec, path: str, names: Sequence[str]) -> list[str]:
    """``names`` from the tracked model, for a model in which the collection stands at ``path``.

    What was exported may be a part of the tracked model, or have it as a part. Names outside the
    part that the two have in common are left out.
    """
    if not spec.paths:
        return []
    prefixes = [_without_common_end(own, path) for own in spec.paths]
    there, here = min(prefixes, key=lambda pair: len(pair[0]) + len(pair[1]))
    inside = [name for name in names if is_within(name, there)]
    return [join(here, name.removeprefix(there).removeprefix(".")) for name in inside]


def retie(twins: Mapping[nn.Module, Sequence[nn.Module]]) -> None:
    """Give the twins their module's tensors again. ``to`` leaves each with a copy of its own."""
    for module, others in twins.items():
        for name, tensor in torch_nn.tensors(module).items():
            for twin in others:
                theirs = torch_nn.tensors(twin).get(name)
                if tensor is not None and theirs is not None and not _is_same(tensor, theirs):
                    setattr(twin, name, tensor)


def _without_common_end(first: str, second: str) -> tuple[str, str]:
    ours, theirs = first.split("."), second.split(".")
    while ours and theirs and ours[-1] == theirs[-1]:
        ours.pop()
        theirs.pop()
    return ".".join(ours), ".".join(theirs)


def _has_weights(module: nn.Module, spec: CollectionSpec) -> bool:
    return all(_tensor(module, table.tensor_name) is not None for table in spec.tables)


def _tensor(module: nn.Module, name: str) -> Tensor | None:
    path = name.split(".")
    try:
        found = torch_nn.fetch(module, path)
    except KeyError:  # unflatten keeps some as plain attributes
        found = module
        for part in path:
            found = getattr(found, part, None)  # type: ignore[assignment]
    return found if isinstance(found, Tensor) else None


def _is_same(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if torch_export.storage_identity(first) != torch_export.storage_identity(second):
        return False
    return (first.storage_offset(), first.shape) == (second.storage_offset(), second.shape)
