"""Where each serializable module begins and ends in a graph, so that a rebuild can call it.

torch records this as preserved call signatures, but those make ``unflatten`` permute every
KeyedTensor, and break ``run_decompositions`` on an unused output. So they move to the manifest.
"""

import json
from dataclasses import dataclass
from typing import Any

import xxhash
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ArgumentSpec, ConstantArgument

from rowdelta._compat.torch_export import OpOverload, pytree
from rowdelta.errors import ExportError


@dataclass(frozen=True)
class Leaf:
    """A graph node, by name, or else a constant."""

    node: str | None = None
    constant: Any = None


@dataclass(frozen=True)
class ModuleCall:
    """One call of the module at ``path``: its flat inputs and outputs, and how they nest."""

    path: str
    in_spec: str
    out_spec: str
    inputs: list[Leaf]
    outputs: list[Leaf]


def extract(program: ExportedProgram) -> list[ModuleCall]:
    """Take the submodules' call signatures out of ``program``."""
    calls = []
    for entry in program.module_call_graph[1:]:
        signature = entry.signature
        if signature is None:
            continue
        entry.signature = None
        path = entry.fqn.partition("@")[0]  # a second call is named path@1
        try:
            in_spec = pytree.treespec_dumps(signature.in_spec)
            out_spec = pytree.treespec_dumps(signature.out_spec)
        except NotImplementedError as error:
            raise ExportError(
                f"{path!r} takes or returns a type that cannot be saved: {error}"
            ) from error
        inputs = [_leaf(argument) for argument in signature.inputs]
        outputs = [_leaf(argument) for argument in signature.outputs]
        calls.append(ModuleCall(path, in_spec, out_spec, inputs, outputs))
    return calls


def _leaf(argument: ArgumentSpec) -> Leaf:
    if isinstance(argument, ConstantArgument):
        return Leaf(constant=argument.value)
    return Leaf(node=argument.name)


def graph_digest(graph: fx.Graph) -> str:
    """Survives saving and loading, but no pass that could change what a node's name means."""
    ops = [
        (node.name, str(node.target))
        for node in graph.nodes
        if isinstance(node.target, OpOverload) and node.users
    ]
    return xxhash.xxh3_64_hexdigest(json.dumps(ops).encode())
