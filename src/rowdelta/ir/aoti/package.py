"""What rowdelta adds to an AOTInductor package: how to call it, and where its state is."""

import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from rowdelta import specs
from rowdelta.errors import FormatError
from rowdelta.ir.analysis import unread
from rowdelta.ir.aoti.constant_map import Place
from rowdelta.ir.inputs.signature import Slot
from rowdelta.ir.pt2 import archive, input_types
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.specs import Count
from rowdelta.types import dtype_name

# Version 1 stored all of the state in _STORED as well as in the code, and had no arenas.
PACKAGE_FORMAT = 2

_STORED = "data/rowdelta/state.safetensors"  # not under extra/, which torch reads as text

Source = Literal["code", "file", "zeros", "host"]


@dataclass(frozen=True)
class Constant:
    """A tensor of a package. ``source`` says where its values come from; see ir/package.md."""

    dtype: str
    shape: tuple[Count, ...]
    strides: tuple[Count, ...]
    device: str  # its type, with no index
    source: Source

    @staticmethod
    def of(tensor: Tensor, source: Source) -> "Constant":
        shape, strides = tuple(tensor.shape), tensor.stride()
        return Constant(dtype_name(tensor), shape, strides, tensor.device.type, source)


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
    constants: dict[str, Constant] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)  # of each tensor of the state
    input_devices: list[str] = field(default_factory=list)  # the type, for each tensor
    entry_points: list[str] = field(default_factory=lambda: ["model"])
    unread: list[str] = field(default_factory=list)  # those of ``persistent`` that no request needs
    # In version 1 only: name -> the name that its tensor is stored under.
    tied: dict[str, str] = field(default_factory=dict)
    format_version: int = PACKAGE_FORMAT

    def constants_from(self, source: Source) -> list[str]:
        return [name for name, constant in self.constants.items() if constant.source == source]


def complete(
    path: Path, described: Manifest, spec: CompiledSpec, tensors: Mapping[str, Tensor]
) -> None:
    """Add rowdelta's entries to the package that torch wrote, which has a folder to itself."""
    stored = {
        name: tensors[name].detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name in spec.constants_from("file")
    }
    safetensors.torch.save_file(stored, path.with_name("stored"))
    with zipfile.ZipFile(path, "a") as file:
        top = file.namelist()[0].partition("/")[0]
        file.writestr(f"{top}/extra/{archive.MANIFEST}", specs.encode(described))
        file.writestr(f"{top}/{archive.COMPILED}", specs.encode(spec))
        file.write(path.with_name("stored"), f"{top}/{_STORED}")


class Contents(NamedTuple):
    """All of a package but its code."""

    manifest: Manifest
    spec: CompiledSpec
    stored: dict[str, Tensor]

    def without_unread(self) -> "Contents":
        """For a program that lacks the state which no request needs."""
        keys = set(self.spec.unread)
        spec = replace(
            self.spec,
            persistent=[name for name in self.spec.persistent if name not in keys],
            places={name: place for name, place in self.spec.places.items() if name not in keys},
        )
        return Contents(unread.manifest_without(self.manifest, keys), spec, self.stored)


def read_spec(file: archive.Archive) -> CompiledSpec:
    if archive.COMPILED not in file.entries:
        raise FormatError(f"{file.source} is not compiled; open it with rowdelta.load")
    return specs.decode(file.read(archive.COMPILED), CompiledSpec, file.source)


def read(file: archive.Archive) -> Contents:
    described, spec = file.manifest(), read_spec(file)
    file.verify()
    input_types.register_known(file.container_types())
    with tempfile.TemporaryDirectory() as folder:
        with file.file.open(file.entries[_STORED]) as old, Path(folder, "stored").open("wb") as new:
            shutil.copyfileobj(old, new)
        return Contents(described, spec, safetensors.torch.load_file(Path(folder, "stored")))
