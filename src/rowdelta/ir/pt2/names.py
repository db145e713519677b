"""Rewrites the names in a graph that torch would save, but could not load again.

- Module paths: torch joins those of each node with commas and semicolons, unescaped.
- Nodes called ``getitem``: for an op that returns a list inside a tuple, torch's loader adds such a
  node under the next free name, and fails once it comes to a saved node of that name.
"""

import copy
import functools
import itertools
import re
from dataclasses import replace

from torch import fx
from torch.export import ExportGraphSignature, ModuleCallEntry
from torch.export.graph_signature import ArgumentSpec

from rowdelta.ir.pt2.manifest import CallArgument, ModuleCall

Renames = dict[str, str]  # the new name of a node, by its old one

_STACK = "nn_module_stack"
_BRACKETED = re.compile(r"[(\[][^()\[\];]*[)\]]")  # torch leaves the commas inside these alone
_SYNTAX = re.compile(r"[,;()\[\]]")


def make_loadable(graph: fx.Graph) -> None:
    """Rename the nodes, and escape their module paths. A node's old ``meta`` is left unchanged."""
    renames = safe_names(graph)
    for node in graph.nodes:
        node.name = renames.get(node.name, node.name)
        if stack := node.meta.get(_STACK):
            escaped = {_escaped(key): (_escaped(path), cls) for key, (path, cls) in stack.items()}
            node.meta = node.meta | {_STACK: escaped}


@functools.lru_cache(maxsize=4096)
def _escaped(path: str) -> str:
    """Escape ``path`` if torch could not read it back."""
    rest, removed = path, 1
    while removed:
        rest, removed = _BRACKETED.subn("", rest)
    if not _SYNTAX.search(rest):
        return path
    return _SYNTAX.sub(lambda match: f"%{ord(match[0]):02X}", path)


def innermost(node: fx.Node) -> str:
    """Return the path of the module that made the node."""
    paths = _module_paths(node)
    return paths[-1] if paths else ""


def was_traced_inside(node: fx.Node, paths: list[str]) -> bool:
    """Return whether one of the modules at ``paths`` made the node, be it fresh or loaded."""
    if node.op != "call_function":
        return False
    return not set(map(_escaped, _module_paths(node))).isdisjoint(map(_escaped, paths))


def _module_paths(node: fx.Node) -> list[str]:
    stack = node.meta.get(_STACK, {}).values()
    return [path.partition("@")[0] for path, _ in stack]  # a second call is named path@1


def safe_names(graph: fx.Graph) -> Renames:
    """Return a new name for each node whose name torch's loader might make up."""
    taken = {node.name for node in graph.nodes}
    candidates = (f"part_{number}" for number in itertools.count())
    free = (name for name in candidates if name not in taken)
    names = (node.name for node in graph.nodes if node.op != "placeholder")
    return {name: next(free) for name in names if name.startswith("getitem")}


def in_signature(signature: ExportGraphSignature, renames: Renames) -> ExportGraphSignature:
    outputs = [replace(spec, arg=_renamed(spec.arg, renames)) for spec in signature.output_specs]
    return ExportGraphSignature(signature.input_specs, outputs)


def in_call_graph(entries: list[ModuleCallEntry], renames: Renames) -> list[ModuleCallEntry]:
    renamed = [replace(entry, signature=copy.copy(entry.signature)) for entry in entries]
    for signature in filter(None, (entry.signature for entry in renamed)):
        signature.inputs = [_renamed(argument, renames) for argument in signature.inputs]
        signature.outputs = [_renamed(argument, renames) for argument in signature.outputs]
    return renamed


def in_calls(calls: list[ModuleCall], renames: Renames) -> list[ModuleCall]:
    def renamed(leaves: list[CallArgument]) -> list[CallArgument]:
        return [
            CallArgument(renames[leaf.node]) if leaf.node in renames else leaf for leaf in leaves
        ]

    return [replace(c, inputs=renamed(c.inputs), outputs=renamed(c.outputs)) for c in calls]


def _renamed(argument: ArgumentSpec, renames: Renames) -> ArgumentSpec:
    return replace(argument, name=renames.get(argument.name, argument.name))
