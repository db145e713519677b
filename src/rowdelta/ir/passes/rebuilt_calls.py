"""The node of a graph that calls a rebuilt module. Pickles of programs name this module.

A graph is pickled as source code, so the node says all that it needs to know in a string.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from torch import fx, nn
from torchrec.distributed.quant_embeddingbag import ShardedQuantEmbeddingBagCollection
from torchrec.quant import embedding_modules as quant

from rowdelta import specs
from rowdelta._compat.torch_export import pytree
from rowdelta.ir.inputs.collection_inputs import fit_batch_sizes
from rowdelta.ir.inputs.signature import Flattener, Slot
from rowdelta.ir.pt2.boundaries import ModuleCall

_QUANTIZED = quant.EmbeddingBagCollection | ShardedQuantEmbeddingBagCollection


@dataclass(frozen=True)
class _Description:
    """What the string holds, as JSON."""

    path: str
    in_spec: str
    out_spec: str
    outputs: list[Slot]


class CallStructure(NamedTuple):
    """How a call's flat inputs and outputs nest, and what each output must be."""

    name: str
    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec
    outputs: list[Slot]


# By description. torch.compile can read a dict, but would trace the parser behind an lru_cache.
_structures: dict[str, CallStructure] = {}


def describe(recorded: ModuleCall, outputs: list[Slot]) -> str:
    return specs.encode(_Description(recorded.path, recorded.in_spec, recorded.out_spec, outputs))


def structure_of(description: str) -> CallStructure:
    if description not in _structures:
        call = msgspec.json.decode(description, type=_Description)
        in_spec, out_spec = map(pytree.treespec_loads, (call.in_spec, call.out_spec))
        name = f"the output of {call.path!r}"
        _structures[description] = CallStructure(name, in_spec, out_spec, call.outputs)
    return _structures[description]


def call_rebuilt(module: nn.Module, inputs: list[Any], description: str) -> list[Any]:
    """Call a module on flat inputs, and flatten its output as the traced module's was."""
    if isinstance(module, fx.Proxy):  # unpickling traces the graph again
        arguments = (module, inputs, description)
        return module.tracer.create_proxy("call_function", call_rebuilt, arguments, {})
    structure = structure_of(description)
    args, kwargs = pytree.tree_unflatten(list(inputs), structure.in_spec)
    if isinstance(module, _QUANTIZED) and not args and "features" in kwargs:
        args = (kwargs.pop("features"),)  # its pre-hooks, which quantizing moved, see no keywords
    if isinstance(module, ShardedQuantEmbeddingBagCollection):  # sharding has dropped the hook
        args = fit_batch_sizes(module, args) or args
    flat = Flattener(structure.outputs, trusted=True)
    flat.add(module(*args, **kwargs), structure.out_spec, structure.name)
    return flat.leaves
