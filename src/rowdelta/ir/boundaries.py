"""Where each serializable module begins and ends in a graph, so that a rebuild can call it.

torch records this as preserved call signatures, but those make ``unflatten`` permute every
KeyedTensor, and break ``run_decompositions`` on an unused output. So they move to the manifest.
"""

import json
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils._pytree as pytree
import xxhash
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument

from rowdelta.errors import ExportError


@dataclass(frozen=True)
class Leaf:
    """A graph node, by name, or else a constant."""

    node: str | None = None
    constant: Any = None


@dataclass(frozen=True)
class ModuleCall:
    path: str
    in_spec: str
    out_spec: str
    inputs: list[Leaf]
    outputs: list[Leaf]


def extract(program: ExportedProgram) -> list[ModuleCall]:
    """Take the submodules' call signatures out of ``program``."""

    def leaves(arguments: list[Any]) -> list[Leaf]:
        return [
            Leaf(constant=a.value) if isinstance(a, ConstantArgument) else Leaf(a.name)
            for a in arguments
        ]

    calls = []
    for entry in program.module_call_graph[1:]:
        signature, entry.signature = entry.signature, None
        if signature is None:
            continue
        path = entry.fqn.partition("@")[0]  # a second call is named path@1
        try:
            trees = (
                pytree.treespec_dumps(signature.in_spec),
                pytree.treespec_dumps(signature.out_spec),
            )
        except NotImplementedError as error:
            raise ExportError(
                f"{path!r} takes or returns a type that cannot be saved: {error}"
            ) from error
        calls.append(ModuleCall(path, *trees, leaves(signature.inputs), leaves(signature.outputs)))
    return calls


def graph_digest(graph: fx.Graph) -> str:
    """Survives saving and loading, but no pass that could change what a node's name means."""
    ops = [
        (node.name, str(node.target))
        for node in graph.nodes
        if isinstance(node.target, torch._ops.OpOverload) and node.users
    ]
    return xxhash.xxh3_64_hexdigest(json.dumps(ops).encode())
