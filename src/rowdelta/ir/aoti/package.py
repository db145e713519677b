"""What rowdelta adds to an AOTInductor package: how to call it, and where its state is."""

import shutil
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from rowdelta import specs
from rowdelta._compat import torch_export
from rowdelta.errors import FormatError
from rowdelta.ir.analysis import unread
from rowdelta.ir.aoti import layouts
from rowdelta.ir.aoti.constant_map import TensorPlace
from rowdelta.ir.inputs.signature import Slot
from rowdelta.ir.pt2 import archive, input_types
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.ir.runtime import memory
from rowdelta.specs import Count
from rowdelta.types import dtype_name, dtype_named

# Version 1 stored all of the state in _STORED as well as in the code, and did not stack tables.
PACKAGE_FORMAT = 2

_STORED = "data/rowdelta/state.safetensors"  # not under extra/, which torch reads as text

Lowering = Literal["aten", "ops"]
ConstantSource = Literal["code", "file", "zeros", "host"]


@dataclass(frozen=True)
class ConstantSpec:
    """A tensor of a package. ``source`` says where its values come from; see ir/package.md."""

    dtype: str
    shape: tuple[Count, ...]
    strides: tuple[Count, ...]
    device: str  # its type, with no index
    source: ConstantSource

    @staticmethod
    def of(tensor: Tensor, source: ConstantSource) -> "ConstantSpec":
        shape, strides = tuple(tensor.shape), tensor.stride()
        return ConstantSpec(dtype_name(tensor), shape, strides, tensor.device.type, source)

    def empty(self, device: torch.device) -> Tensor:
        return memory.empty_strided(self.shape, self.strides, dtype_named(self.dtype), device)


@dataclass(frozen=True)
class CompiledSpec:
    """How to call a package. Its code takes and returns only the slots that are tensors."""

    lowering: Lowering
    device: str
    names: list[str]
    in_spec: str
    out_spec: str
    inputs: list[Slot]
    outputs: list[Slot]
    guards: list[str]
    persistent: list[str]
    constants: dict[str, ConstantSpec] = field(default_factory=dict)
    places: dict[str, TensorPlace] = field(default_factory=dict)  # of each tensor of the state
    input_devices: list[str] = field(default_factory=list)  # each tensor's device type
    entry_points: list[str] = field(default_factory=lambda: ["model"])
    unread: list[str] = field(default_factory=list)  # those of ``persistent`` that nothing reads
    positional: list[str] | None = None  # as in the manifest
    # For each output tensor, the dimensions to remove where their size is 1.
    squeezed: list[list[int]] = field(default_factory=list)
    # In version 1 only: name -> the name that its tensor is stored under.
    tied: dict[str, str] = field(default_factory=dict)
    format_version: int = PACKAGE_FORMAT

    def constants_from(self, source: ConstantSource) -> list[str]:
        return [name for name, constant in self.constants.items() if constant.source == source]


def complete(
    path: Path, described: Manifest, spec: CompiledSpec, tensors: Mapping[str, Tensor]
) -> None:
    """Add rowdelta's entries to the package that torch wrote, using its folder for a temp file."""
    stored = {
        name: tensors[name].detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name in spec.constants_from("file")
    }
    safetensors.torch.save_file(stored, path.with_name("stored"))
    with zipfile.ZipFile(path, "a") as file:
        top = file.namelist()[0].partition("/")[0]
        file.writestr(f"{top}/{archive.MANIFEST_ENTRY}", specs.encode(described))
        file.writestr(f"{top}/{archive.COMPILED}", specs.encode(spec))
        file.write(path.with_name("stored"), f"{top}/{_STORED}")


class PackageData(NamedTuple):
    """Everything in a package except its code."""

    manifest: Manifest
    spec: CompiledSpec
    stored: dict[str, Tensor]

    def without_unread(self) -> "PackageData":
        """Return a copy without the state that no request needs."""
        keys = set(self.spec.unread)
        spec = replace(
            self.spec,
            persistent=[name for name in self.spec.persistent if name not in keys],
            places={name: place for name, place in self.spec.places.items() if name not in keys},
        )
        return PackageData(unread.manifest_without(self.manifest, keys), spec, self.stored)


def read_spec(file: archive.Archive) -> CompiledSpec:
    if archive.COMPILED not in file.entries:
        raise FormatError(f"{file.source} is not compiled; open it with rowdelta.load")
    return specs.decode(file.read(archive.COMPILED), CompiledSpec, file.source)


def read(file: archive.Archive) -> PackageData:
    described, spec = file.manifest(), read_spec(file)
    file.verify()
    input_types.register_known(file.container_types())
    with tempfile.TemporaryDirectory() as folder:
        with file.file.open(file.entries[_STORED]) as old, Path(folder, "stored").open("wb") as new:
            shutil.copyfileobj(old, new)
        return PackageData(described, spec, safetensors.torch.load_file(Path(folder, "stored")))


def version_1_state(
    file: archive.Archive, data: PackageData, device: torch.device
) -> dict[str, Tensor]:
    """Return a version 1 package's tensors, laid out as its code expects. Raise if it is unsafe."""
    spec, stored = data.spec, data.stored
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
    return {name: layouts.copy_with_strides(stored[name], strides[name], device) for name in stored}
