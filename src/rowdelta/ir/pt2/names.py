"""Lets any module name through the text in which torch saves the modules around each node.

torch joins those paths with commas and semicolons, unescaped, and cannot load what they break.
"""

import copy
import functools
import itertools
import re
from dataclasses import replace
from typing import Any

from torch import fx
from torch.export import ExportGraphSignature, ModuleCallEntry
from torch.export.graph_signature import ArgumentSpec

from rowdelta.ir.pt2.boundaries import Leaf, ModuleCall

_STACK = "nn_module_stack"
_BRACKETED = re.compile(r"[(\[][^()\[\];]*[)\]]")  # torch leaves the commas inside these alone
_SYNTAX = re.compile(r"[,;()\[\]]")


@functools.lru_cache(maxsize=4096)
def saved_form(path: str) -> str:
    """``path``, escaped if torch could not read it back."""
    rest, removed = path, 1
    while removed:
        rest, removed = _BRACKETED.subn("", rest)
    if not _SYNTAX.search(rest):
        return path
    return _SYNTAX.sub(lambda match: f"%{ord(match[0]):02X}", path)


def escaped(meta: dict[str, Any]) -> dict[str, Any]:
    """A copy of a node's meta, whose stack has its saved form."""
    if not meta.get(_STACK):
        return dict(meta)
    stack = meta[_STACK].items()
    return meta | {_STACK: {saved_form(key): (saved_form(path), cls) for key, (path, cls) in stack}}


def innermost(node: fx.Node) -> str:
    """The path of the module that made the node."""
    paths = [path for path, _ in node.meta.get(_STACK, {}).values()]
    return paths[-1].partition("@")[0] if paths else ""


def was_traced_inside(node: fx.Node, paths: list[str]) -> bool:
    """Whether one of the modules at ``paths`` made the node, saved since or not."""
    if node.op != "call_function":
        return False
    stack = node.meta.get(_STACK, {}).values()
    callers = {saved_form(path.partition("@")[0]) for path, _ in stack}  # a second call is path@1
    return not callers.isdisjoint(map(saved_form, paths))


# MERGED: Keeps a graph's nodes clear of the names that torch makes up while it loads the graph.
#
# MERGED: For an op that returns a list inside a tuple, the loader adds a ``getitem`` node
# MERGED: under the next free
# MERGED: name of that kind, and fails once it comes to a saved node that has the same name.

Renames = dict[str, str]


def safe_names(graph: fx.Graph) -> Renames:
    """A new name for each node that is in the way."""
    taken = {node.name for node in graph.nodes}
    candidates = (f"part_{number}" for number in itertools.count())
    free = (name for name in candidates if name not in taken)
    return {node.name: next(free) for node in graph.nodes if _is_in_the_way(node)}


def _is_in_the_way(node: fx.Node) -> bool:
    return node.op != "placeholder" and node.name.startswith("getitem")


def in_signature(signature: ExportGraphSignature, renames: Renames) -> ExportGraphSignature:
    outputs = [replace(spec, arg=_renamed(spec.arg, renames)) for spec in signature.output_specs]
    return ExportGraphSignature(signature.input_specs, outputs)


def in_call_graph(entries: list[ModuleCallEntry], renames: Renames) -> list[ModuleCallEntry]:
    renamed = []
    for entry in entries:
        if entry.signature is not None:
            signature = copy.copy(entry.signature)
            signature.inputs = [_renamed(argument, renames) for argument in signature.inputs]
            signature.outputs = [_renamed(argument, renames) for argument in signature.outputs]
            entry = replace(entry, signature=signature)
        renamed.append(entry)
    return renamed


def in_calls(calls: list[ModuleCall], renames: Renames) -> list[ModuleCall]:
    def renamed(leaves: list[Leaf]) -> list[Leaf]:
        return [Leaf(renames[leaf.node]) if leaf.node in renames else leaf for leaf in leaves]

    return [replace(c, inputs=renamed(c.inputs), outputs=renamed(c.outputs)) for c in calls]


def _renamed(argument: ArgumentSpec, renames: Renames) -> ArgumentSpec:
    return replace(argument, name=renames.get(argument.name, argument.name))
