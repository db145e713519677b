"""Builds a Program from a compiled package, for ``aot_load`` and for a replica.

The program's tensors are the very ones that the package's code reads and writes.
"""

import numbers
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rowdelta.errors import ArgumentError, FormatError
from rowdelta.ir import arguments
from rowdelta.ir.aoti import constant_map, layouts, package
from rowdelta.ir.aoti.package import CompiledSpec, PackageData
from rowdelta.ir.aoti.runner import CompiledRunner, NativeCode, RunnerPool
from rowdelta.ir.pt2 import archive, manifest
from rowdelta.ir.runtime import unfilled
from rowdelta.ir.runtime.program import Program, TrackingOptions, build_state
from rowdelta.model.storage.scratch import is_scratch


class PackageRecipe:
    """Builds programs of one package. Code is bound to its tensors, so each loads its own copy.

    Call ``load_code``, then ``bind_new_state`` or ``bind_constants``, and then ``build``.
    """

    def __init__(
        self, file: archive.Archive, device: torch.device | None, num_runners: int
    ) -> None:
        self.device = _device_for(package.read_spec(file), device, file.source)
        self.data = package.read(file)
        self._num_runners = int(num_runners)

    def load_code(self, file: archive.Archive) -> RunnerPool:
        with torch.inference_mode(False):
            runners = RunnerPool(file, self.device, self._num_runners)
        unknown = set(runners.code.constant_names()) - set(self.data.spec.constants)
        if unknown and self.data.spec.format_version > 1:  # torch crashes on an unbound constant
            raise FormatError(f"{file.source} is damaged: it does not describe {sorted(unknown)}")
        return runners

    @torch.inference_mode(False)
    def bind_new_state(self, file: archive.Archive, code: NativeCode, *, poison: bool) -> nn.Module:
        """Allocate a state, and bind the code to it. ``poison`` is as for ``new_constants``."""
        spec = self.data.spec
        if spec.format_version <= 1:
            state = _state_of(self.data, package.version_1_state(file, self.data, self.device))
            code.bind(constant_map.named_tensors(state))
            return state
        from_code = code.take_constants(spec.constants_from("code"))
        constants = new_constants(self.data, from_code, self.device, poison)
        state = state_in(self.data, constants)
        for name, tensor in constant_map.named_tensors(state).items():
            if is_scratch(name):
                constants[spec.places[name].constant] = tensor
        code.bind(constants)
        return state

    def bind_constants(
        self, code: NativeCode, constants: Mapping[str, Tensor], *, initialize: bool
    ) -> nn.Module:
        """Bind the code to the caller's tensors. ``initialize`` gives them the package's values."""
        from_code = code.take_constants(self.data.spec.constants_from("code") if initialize else ())
        if initialize:
            for name, values in (from_code | self.data.stored).items():
                layouts.overwrite(constants[name], values)
        code.bind(constants)
        return state_in(self.data, constants)

    def build(self, runners: RunnerPool, state: nn.Module, options: TrackingOptions) -> Program:
        program = Program(CompiledRunner(runners, self.data.spec), state, options)
        manifest.remember(program, self.data.manifest)
        return program

    def poisoned_names(self, code: NativeCode) -> set[str]:
        """Return the names of the tensors that the code reads, and that the package lacks."""
        spec = self.data.spec
        lacking = set(spec.constants_from("host")).intersection(code.constant_names())
        return {name for name, place in spec.places.items() if place.constant in lacking}


def check_num_runners(num_runners: object) -> None:
    if not isinstance(num_runners, numbers.Integral) or num_runners < 1:
        raise ArgumentError(f"num_runners must be an integer of 1 or more, not {num_runners!r}")


def new_constants(
    data: PackageData, from_code: Mapping[str, Tensor], device: torch.device, poison: bool = True
) -> dict[str, Tensor]:
    """Allocate all constants but the capture buffers, laid out as the code needs.

    Those that the package has no values for are poisoned, or else left uninitialized.
    """
    constants = {}
    for name, spec in data.spec.constants.items():
        its_device = torch.device("cpu") if spec.device == "cpu" else device
        if spec.source == "code" and spec.device == "cpu":
            constants[name] = from_code[name]
        elif spec.source in ("code", "file"):
            values = from_code[name] if spec.source == "code" else data.stored[name]
            constants[name] = layouts.copy_with_strides(values, spec.strides, its_device)
        elif spec.source == "host":
            constants[name] = spec.empty(its_device)
            if poison:
                unfilled.poison(constants[name])
    return constants


def state_in(data: PackageData, constants: Mapping[str, Tensor]) -> nn.Module:
    """Build the program's state in the memory of these constants, with new capture buffers."""
    places = {name: place for name, place in data.spec.places.items() if not is_scratch(name)}
    views = {place: place.as_own_storage(constants[place.constant]) for place in places.values()}
    return _state_of(data, {name: views[place] for name, place in places.items()})


def meta_state(data: PackageData) -> nn.Module:
    """Build the program's state on the meta device, without loading the package's code."""
    spec = data.spec
    if spec.format_version == 1:
        tensors = {name: tensor.to("meta") for name, tensor in data.stored.items()}
        tensors |= {name: tensors[first] for name, first in spec.tied.items()}
        return _state_of(data, tensors)
    tensors = {}
    for name, place in spec.places.items():
        tensors[name] = place.view(spec.constants[place.constant].empty(torch.device("meta")))
    return _state_of(data, tensors)


def _state_of(data: PackageData, tensors: dict[str, Tensor]) -> nn.Module:
    persistent = {name: tensors.pop(name) for name in data.spec.persistent}
    return build_state(persistent, tensors, data.manifest)


def _device_for(spec: CompiledSpec, wanted: torch.device | None, source: str) -> torch.device:
    compiled_on = torch.device(spec.device)
    if wanted is None:
        try:
            return arguments.usable_device(compiled_on)
        except ArgumentError as error:
            raise ArgumentError(f"{source} was compiled on {compiled_on}, but {error}") from error
    if wanted.type != compiled_on.type:
        raise ArgumentError(
            f"device is {wanted}, but {source} holds code for {compiled_on.type}; "
            f"compile the model on {wanted.type}, or pass device={compiled_on.type!r}"
        )
    return wanted
