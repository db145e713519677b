"""Takes the names of wrappers, such as ``_orig_mod``, out of a plain ``torch.export`` program.

``rowdelta.export`` takes the wrappers out before it traces, and so needs none of this.
"""

from collections.abc import Container
from dataclasses import replace

from torch import nn
from torch.export import ExportedProgram, ExportGraphSignature

from rowdelta._compat import torch_export, torch_nn
from rowdelta.ir.pt2 import manifest
from rowdelta.specs import qualname


def removed(program: ExportedProgram) -> ExportedProgram:
    """Return a program with the same graph, whose tensors are named as in the unwrapped model."""
    if manifest.META_KEY in program.graph_module.meta.get("custom", {}):
        return program
    parallel = _data_parallel_paths(program)
    names = [*program.state_dict, *program.constants]
    plain: dict[str | None, str] = {name: _plain(name, parallel) for name in names}
    if list(plain.values()) == names:
        return program

    signature = program.graph_signature
    inputs = [replace(s, target=plain.get(s.target, s.target)) for s in signature.input_specs]
    outputs = [replace(s, target=plain.get(s.target, s.target)) for s in signature.output_specs]
    return torch_export.with_parts(
        program,
        graph_signature=ExportGraphSignature(inputs, outputs),
        state_dict={plain[name]: tensor for name, tensor in program.state_dict.items()},
        constants={plain[name]: value for name, value in program.constants.items()},
    )


def has_wrapper(name: str) -> bool:
    return _plain(name, ()) != name


def _data_parallel_paths(program: ExportedProgram) -> set[str]:
    """Find the wrappers whose child is called ``module``, as one of the user's own may be too."""
    classes = (qualname(nn.DataParallel), qualname(nn.parallel.DistributedDataParallel))
    stacks = (node.meta.get("nn_module_stack", {}) for node in program.graph.nodes)
    return {path for stack in stacks for path, cls in stack.values() if cls in classes}


def _plain(name: str, parallel: Container[str]) -> str:
    parts, kept = name.split("."), []
    for position, part in enumerate(parts):
        is_in_parallel = part == "module" and ".".join(parts[:position]) in parallel
        if part not in torch_nn.WRAPPER_NAMES and not is_in_parallel:
            kept.append(part)
    return ".".join(kept)
