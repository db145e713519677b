"""Reads the state of a package of version 1, which stored each tensor apart from the code."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rowdelta._compat import torch_export
from rowdelta.errors import FormatError
from rowdelta.ir.aoti.package import CompiledSpec, Contents
from rowdelta.ir.pt2 import archive, layouts


def tensors(file: archive.Archive, contents: Contents, device: torch.device) -> dict[str, Tensor]:
    """The state by name, laid out as the code needs. Its constants have the same names."""
    strides = _compiled_strides(file, contents.spec, contents.stored)
    state = {
        name: layouts.copy_with_strides(tensor, strides[name], device)
        for name, tensor in contents.stored.items()
    }
    return state | {name: state[first] for name, first in contents.spec.tied.items()}


def _compiled_strides(
    file: archive.Archive, spec: CompiledSpec, stored: Mapping[str, Tensor]
) -> dict[str, Sequence[int]]:
    """The strides to give each stored tensor. Raises for layouts that cannot be given."""
    code = [name for name in file.entries if name.startswith(archive.MODEL_CODE)]
    names = [name for name in code if name.endswith(torch_export.WRAPPER_SOURCE)]
    source = "".join(file.read(name).decode() for name in names)
    expected = torch_export.constant_strides(source)
    if not expected:
        raise FormatError(f"{file.source} does not say how its code lays out its weights")
    inputs = [slot for slot in spec.inputs if slot.dtype is not None]
    for position, layout in torch_export.input_layouts(source).items():
        if not layouts.is_contiguous(layout, len(inputs[position].sizes)):
            raise FormatError(
                f"{file.source} was compiled for an example whose tensor {position} was not "
                "contiguous, and would give wrong answers; compile it again"
            )
    strides: dict[str, Sequence[int]] = {name: tensor.stride() for name, tensor in stored.items()}
    for name, compiled in expected.items():
        name = spec.tied.get(name, name)
        if name not in stored:
            continue
        writable = layouts.writable_strides(stored[name].shape, compiled)
        if writable is None:
            raise FormatError(
                f"{file.source} was compiled for elements of {name!r} that share memory, and "
                "would give wrong answers; compile it again"
            )
        strides[name] = writable
    return strides
