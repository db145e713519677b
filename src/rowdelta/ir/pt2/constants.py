"""Checks and repairs a program's constants: the tensors that are not in its ``state_dict``."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from rowdelta._compat import torch_export
from rowdelta.errors import ExportError
from rowdelta.kernels import transfer
from rowdelta.kernels.addresses import share_memory
from rowdelta.model import attributes
from rowdelta.model.storage.scratch import is_scratch


def tensor_constants(program: ExportedProgram) -> dict[str, Tensor]:
    return {name: value for name, value in program.constants.items() if isinstance(value, Tensor)}


def constants_read(program: ExportedProgram) -> dict[str, Tensor]:
    """Return the tensor constants that the graph uses."""
    used = {spec.target for node, spec in graph_inputs(program) if node.users}
    return {name: tensor for name, tensor in tensor_constants(program).items() if name in used}


def graph_inputs(program: ExportedProgram) -> list[tuple[fx.Node, InputSpec]]:
    """Return each placeholder with its spec, whose ``target`` names any tensor of the program's."""
    placeholders = program.graph.find_nodes(op="placeholder")
    return list(zip(placeholders, program.graph_signature.input_specs, strict=True))


def user_inputs(program: ExportedProgram) -> list[fx.Node]:
    """Return the placeholder of each leaf of a request."""
    return [node for node, spec in graph_inputs(program) if spec.kind == InputKind.USER_INPUT]


@torch.inference_mode(False)
def zeroed_marks(program: ExportedProgram) -> dict[str, Tensor]:
    """Return new zeros for each of the program's capture buffers."""
    buffers = tensor_constants(program).items()
    return {name: torch.zeros_like(buffer) for name, buffer in buffers if is_scratch(name)}


def lacks_values(tensor: Tensor) -> bool:
    return tensor.is_meta or torch_export.is_fake(tensor)


def empty_like(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Return an uninitialized tensor with the same strides, and a parameter for a parameter."""
    empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def has_weights(program: ExportedProgram) -> bool:
    return not any(map(lacks_values, program.state_dict.values()))


def ties(identities: Mapping[str, Hashable]) -> dict[str, str]:
    """Map each name that repeats an identity to the first name with that identity."""
    first: dict[Hashable, str] = {}
    originals = {name: first.setdefault(key, name) for name, key in identities.items()}
    return {name: original for name, original in originals.items() if original != name}


def check_supplied(program: ExportedProgram) -> None:
    """Raise for a constant that has no values, since no log can supply them."""
    for name, tensor in constants_read(program).items():
        if lacks_values(tensor) and not is_scratch(name):
            raise ExportError(
                f"{name!r} is on the meta device, and no log can supply it, as it is not in the "
                "state_dict; make it on the CPU, or make it a persistent buffer"
            )


def check_no_views(program: ExportedProgram) -> None:
    """Raise for a constant that is a part, or another shape, of a tensor of the ``state_dict``.

    Once stored or moved it would be a copy, which no delta reaches.
    """
    for name, view in constants_read(program).items():
        if lacks_values(view):  # and so has no address
            continue
        for owner, tensor in program.state_dict.items():
            if identity(view) != identity(tensor) and share_memory(view, tensor):
                raise ExportError(
                    f"{name!r} is a view of {owner!r}, and would not follow it once the program "
                    "is stored or moved; take the view inside forward"
                )


def digests_of(constants: Mapping[str, Tensor]) -> dict[str, str]:
    """Return the digest of each constant that has values, other than the capture buffers."""
    kept = {
        name: tensor
        for name, tensor in constants.items()
        if not is_scratch(name) and attributes.has_values(tensor)
    }
    return transfer.run(attributes.digests_of(kept))


def rebind_aliases(program: ExportedProgram) -> None:
    """Make the graph read state where it reads a constant that is only another name for it.

    A module that also keeps its parameters in a plain dict, as PositionWeightedModuleCollection
    does, gets them lifted twice. Once saved, the constant would no longer follow the parameter.
    """
    weights, constants = program.state_dict, tensor_constants(program)
    for name, tensor in (weights | constants).items():
        if tensor.layout != torch.strided:
            raise ExportError(f"{name!r} is a sparse tensor, which a program cannot hold")
    inputs = [(node, spec.target) for node, spec in graph_inputs(program) if spec.target]
    state = {identity(weights[target]): node for node, target in inputs if target in weights}
    for node, target in inputs:
        if target not in constants or not node.users:
            continue
        original = state.get(identity(constants[target]))
        if original is not None:
            node.replace_all_uses_with(original)
            program.graph_module.recompile()


def identity(tensor: Tensor) -> Hashable:
    """Return a key that is equal for tensors that are the same memory in the same order."""
    storage = torch_export.storage_identity(tensor)
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
