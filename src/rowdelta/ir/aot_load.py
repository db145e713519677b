"""``rowdelta.aot_load``: builds a Program from a compiled package.

The program's tensors are the very ones that the package's code reads and writes.
"""

import numbers
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from rowdelta._utils import urls
from rowdelta._utils.arguments import check_path
from rowdelta.errors import ArgumentError, FormatError
from rowdelta.ir import arguments
from rowdelta.ir.aoti import constant_map, layouts, package
from rowdelta.ir.aoti.package import CompiledSpec, PackageData
from rowdelta.ir.aoti.runner import CompiledRunner, NativeCode, RunnerPool
from rowdelta.ir.pt2 import archive, manifest
from rowdelta.ir.runtime import unfilled
from rowdelta.ir.runtime.program import Program, TrackingOptions, build_state
from rowdelta.model.storage.scratch import is_scratch
from rowdelta.tracking.pending.modes import ModeName
from rowdelta.tracking.tracker import DEFAULT_CONSUMER
from rowdelta.types import PathLike


def aot_load(
    path: PathLike,
    *,
    device: torch.device | str | None = None,
    mode: ModeName = "id_only",
    consumers: Sequence[str] = (DEFAULT_CONSUMER,),
    num_runners: int = 1,
    storage_options: urls.StorageOptions = None,
) -> Program:
    """Load a package from ``aot_compile`` as a Program. It is native code, so you must trust it.

    A package without weights refuses requests until ``load_state_dict`` or a ``Replica`` has
    filled it.

    Args:
        path: The package's path or fsspec URL.
        device: Where to run it, among devices of the type that it was compiled for. By default,
            where it was compiled.
        mode: The tracking mode of ``program.tracker``.
        consumers: The consumers of ``program.tracker``.
        num_runners: The number of requests that can run at once.
        storage_options: Passed to fsspec.

    Raises:
        FormatError: The file is unreadable or damaged, or is not a compiled package.
        ArgumentError: The package cannot run on ``device``.
    """
    check_path("path", path)
    check_num_runners(num_runners)
    if device is not None:
        device = arguments.usable_device(device)
    source = urls.File(path, storage_options)
    options = TrackingOptions(mode=mode, consumers=consumers)
    with source.fetched() as local, archive.open_archive(local) as file:
        recipe = PackageRecipe(file, device, num_runners)
        with archive.blamed_on(source):
            return recipe.build(file, options, poison=True)


class PackageRecipe:
    """Builds programs of one package. Code is bound to its tensors, so each loads its own copy."""

    def __init__(
        self, file: archive.Archive, device: torch.device | None, num_runners: int
    ) -> None:
        self.device = _device_for(package.read_spec(file), device, file.source)
        self.data = package.read(file)
        self._num_runners = int(num_runners)

    def build(self, file: archive.Archive, options: TrackingOptions, *, poison: bool) -> Program:
        """Build a program on new tensors. ``poison`` is as for ``new_constants``."""
        runners, spec = self.load_code(file), self.data.spec
        state = self._bind_new_state(file, runners.code, poison)
        program = self.assemble(runners, state, options)
        lacking = set(spec.constants_from("host")).intersection(runners.code.constant_names())
        if poison and lacking:
            poisoned = {name for name, place in spec.places.items() if place.constant in lacking}
            unfilled.expect_overwrite(program, state, poisoned)
        return program

    def assemble(self, runners: RunnerPool, state: nn.Module, options: TrackingOptions) -> Program:
        """Make a program of loaded code, and of the state that it is bound to."""
        program = Program(CompiledRunner(runners, self.data.spec), state, options)
        manifest.remember(program, self.data.manifest)
        return program

    def load_code(self, file: archive.Archive) -> RunnerPool:
        with torch.inference_mode(False):
            runners = RunnerPool(file, self.device, self._num_runners)
        unknown = set(runners.code.constant_names()) - set(self.data.spec.constants)
        if unknown and self.data.spec.format_version > 1:  # torch crashes on an unbound constant
            raise FormatError(f"{file.source} is damaged: it does not describe {sorted(unknown)}")
        return runners

    @torch.inference_mode(False)
    def _bind_new_state(self, file: archive.Archive, code: NativeCode, poison: bool) -> nn.Module:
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
        return _state_of(data, {name: tensor.to("meta") for name, tensor in data.stored.items()})
    tensors = {}
    for name, place in spec.places.items():
        tensors[name] = place.view(spec.constants[place.constant].empty(torch.device("meta")))
    return _state_of(data, tensors)


def _state_of(data: PackageData, tensors: dict[str, Tensor]) -> nn.Module:
    tensors |= {name: tensors[first] for name, first in data.spec.tied.items()}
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
