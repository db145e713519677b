"""Keeps a graph's nodes clear of the names that torch makes up while it loads the graph.

For an op that returns a list inside a tuple, the loader adds a ``getitem`` node under the next free
name of that kind, and fails once it comes to a saved node that has the same name.
"""

import copy
import itertools
from dataclasses import replace

from torch import fx
from torch.export import ExportGraphSignature, ModuleCallEntry
from torch.export.graph_signature import ArgumentSpec

from rowdelta.ir.boundaries import Leaf, ModuleCall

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
