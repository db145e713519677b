"""What rowdelta adds to an AOTInductor package: how to call it, and the state to bind to it."""

import shutil
import tempfile
import zipfile
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import safetensors.torch
import torch
from torch import Tensor, nn

from rowdelta import specs
from rowdelta.errors import FormatError
from rowdelta.ir import archive, constants, input_types, layouts
from rowdelta.ir.manifest import Manifest
from rowdelta.ir.program import build_state
from rowdelta.ir.signature import Slot
from rowdelta.model.scratch import is_scratch
from rowdelta.private import torch_export
from rowdelta.types import PathLike

_STATE = "data/rowdelta/state.safetensors"  # not under extra/, which torch reads as text


@dataclass(frozen=True)
class CompiledSpec:
    """How to call a package, which takes and returns the tensors among these leaves."""

    lowering: Literal["aten", "ops"]
    device: str
    names: list[str]
    in_spec: str
    out_spec: str
    inputs: list[Slot]
    outputs: list[Slot]
    guards: list[str]
    persistent: list[str]
    tied: dict[str, str]  # name -> the name that its tensor is stored under
    format_version: int = specs.PROGRAM_FORMAT


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return {**parameters, **dict(module.named_buffers(remove_duplicate=False))}


def stored_state(state: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor under its first name, and for each further name of a tensor, that first one."""
    tensors, tied = {}, {}
    first_names: dict[Hashable, str] = {}
    storages: set[Hashable] = set()
    for name, tensor in named_tensors(state).items():
        if is_scratch(name):
            continue
        identity, storage = constants.identity(tensor), torch_export.storage_identity(tensor)
        if identity in first_names:
            tied[name] = first_names[identity]
            continue
        first_names[identity] = name
        tensors[name] = tensor.detach().contiguous()
        if storage in storages:  # safetensors refuses tensors that overlap
            tensors[name] = tensors[name].clone()
        storages.add(storage)
    return tensors, tied


def complete(
    path: Path, described: Manifest, spec: CompiledSpec, tensors: dict[str, Tensor]
) -> None:
    """Add rowdelta's entries to the package that torch wrote, which has a folder to itself."""
    safetensors.torch.save_file(tensors, path.with_name("state"))
    with zipfile.ZipFile(path, "a") as file:
        top = file.namelist()[0].partition("/")[0]
        file.writestr(f"{top}/extra/{archive.MANIFEST}", specs.encode(described))
        file.writestr(f"{top}/{archive.COMPILED}", specs.encode(spec))
        file.write(path.with_name("state"), f"{top}/{_STATE}")


def read(path: PathLike) -> tuple[CompiledSpec, nn.Module]:
    """All of a package but its code: how to call it, and its state, laid out as the code needs."""
    with archive.open_archive(path) as file, tempfile.TemporaryDirectory() as folder:
        described = file.manifest()
        if archive.COMPILED not in file.entries:
            raise FormatError(f"{file.source} is not compiled; open it with rowdelta.load")
        file.verify()
        input_types.register_known(file.container_types())
        spec = specs.decode(file.read(archive.COMPILED), CompiledSpec, file.source)
        with file.file.open(file.entries[_STATE]) as old, Path(folder, "state").open("wb") as new:
            shutil.copyfileobj(old, new)
        stored = safetensors.torch.load_file(Path(folder, "state"))
        strides = _compiled_strides(file, spec, stored)
    with archive.blamed_on(path), torch.inference_mode(False):
        tensors = {
            name: layouts.copy_with_strides(tensor, strides[name], spec.device)
            for name, tensor in stored.items()
        }
        tensors |= {name: tensors[first] for name, first in spec.tied.items()}
        persistent = {name: tensors.pop(name) for name in spec.persistent}
        return spec, build_state(persistent, tensors, described)


def _compiled_strides(
    file: archive.Archive, spec: CompiledSpec, stored: Mapping[str, Tensor]
) -> dict[str, Sequence[int]]:
    """The strides to give each stored tensor. Raises for layouts that cannot be given."""
    names = [name for name in file.entries if name.endswith(torch_export.WRAPPER_SOURCE)]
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
