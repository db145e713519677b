"""``aot_load``: a Program whose tensors are the ones that a package's code reads and writes."""

import functools
import numbers
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from rowdelta._utils import urls
from rowdelta._utils.arguments import check_path
from rowdelta.errors import ArgumentError, FormatError
from rowdelta.ir import arguments
from rowdelta.ir.aoti import constant_map, package, package_v1, unfilled_constants
from rowdelta.ir.aoti.native import NativeCode
from rowdelta.ir.aoti.package import CompiledSpec, Contents
from rowdelta.ir.aoti.runner import CompiledRunner
from rowdelta.ir.aoti.runner_pool import RunnerPool
from rowdelta.ir.pt2 import archive, layouts, manifest
from rowdelta.ir.runtime import memory
from rowdelta.ir.runtime.program import Program, TrackingOptions, build_state
from rowdelta.model.storage.scratch import is_scratch
from rowdelta.tracking.pending.modes import ModeName
from rowdelta.tracking.tracker import DEFAULT_CONSUMER
from rowdelta.types import PathLike, dtype_named


def aot_load(
    path: PathLike,
    *,
    device: torch.device | str | None = None,
    mode: ModeName = "id_only",
    consumers: Sequence[str] = (DEFAULT_CONSUMER,),
    num_runners: int = 1,
    storage_options: urls.StorageOptions = None,
) -> Program:
    """Load a package from ``aot_compile``. It is native code: load only what you trust.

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
    """
    check_path("path", path)
    check_num_runners(num_runners)
    if device is not None:
        device = arguments.usable_device(device)
    source = urls.File(path, storage_options)
    with source.fetched() as local, archive.open_archive(local) as file:
        device = device_for(package.read_spec(file), device, file.source)
        contents = package.read(file)
        with archive.blamed_on(source):
            runners, state = start(file, contents, device, int(num_runners))
    with archive.blamed_on(source):
        runner = CompiledRunner(runners, contents.spec, _blanks(contents.spec, state, runners.code))
        program = Program(runner, state, TrackingOptions(mode=mode, consumers=consumers))
    manifest.remember(program, contents.manifest)
    return program


def check_num_runners(num_runners: object) -> None:
    if not isinstance(num_runners, numbers.Integral) or num_runners < 1:
        raise ArgumentError(f"num_runners must be an integer of 1 or more, not {num_runners!r}")


def start(
    file: archive.Archive,
    contents: Contents,
    device: torch.device,
    num_runners: int,
    blank_out: bool = True,
) -> tuple[RunnerPool, nn.Module]:
    """Load the code, and bind it to a new state. Without ``blank_out``, weights may be garbage."""
    with torch.inference_mode(False):
        runners = RunnerPool(functools.partial(NativeCode, file, device), num_runners)
        if contents.spec.format_version > 1:
            return runners, _bound_state(contents, runners.code, file.source, blank_out)
        state = _state_of(contents, package_v1.tensors(file, contents, device))
        runners.code.bind(constant_map.named_tensors(state))
        return runners, state


def device_for(spec: CompiledSpec, wanted: torch.device | None, source: str) -> torch.device:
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


def check_described(code: NativeCode, spec: CompiledSpec, source: str) -> None:
    """torch crashes on a constant that is left unbound."""
    if unknown := set(code.constant_names()) - set(spec.constants):
        raise FormatError(f"{source} is damaged: it does not describe {sorted(unknown)}")


def _bound_state(contents: Contents, code: NativeCode, source: str, blank_out: bool) -> nn.Module:
    spec = contents.spec
    check_described(code, spec, source)
    from_code = code.take_constants(spec.constants_from("code"))
    held = constants_of(contents, from_code, code.device, blank_out)
    state = state_in(contents, held)
    for name, tensor in constant_map.named_tensors(state).items():
        if is_scratch(name):
            held[spec.places[name].constant] = tensor
    code.bind(held)
    return state


def constants_of(
    contents: Contents,
    from_code: Mapping[str, Tensor],
    device: torch.device,
    blank_out: bool = True,
) -> dict[str, Tensor]:
    """All constants but the capture buffers, laid out as the code needs."""
    held = {}
    for name, constant in contents.spec.constants.items():
        its_device = torch.device("cpu") if constant.device == "cpu" else device
        if constant.source == "code" and constant.device == "cpu":
            held[name] = from_code[name]
        elif constant.source == "code":
            held[name] = layouts.copy_with_strides(from_code[name], constant.strides, its_device)
        elif constant.source == "file":
            stored = contents.stored[name]
            held[name] = layouts.copy_with_strides(stored, constant.strides, its_device)
        elif constant.source == "host":
            dtype = dtype_named(constant.dtype)
            held[name] = memory.empty_strided(constant.shape, constant.strides, dtype, its_device)
            if blank_out:
                unfilled_constants.blank_out(held[name])
    return held


def state_in(contents: Contents, held: Mapping[str, Tensor]) -> nn.Module:
    """The program's state, in the memory of these constants, and with blank marks."""
    places = {name: place for name, place in contents.spec.places.items() if not is_scratch(name)}
    return _state_of(contents, constant_map.tensors_at(places, held))


def outline(contents: Contents) -> nn.Module:
    """The program's state on the meta device. It takes none of the package's code."""
    spec = contents.spec
    if spec.format_version == 1:
        tensors = {name: tensor.to("meta") for name, tensor in contents.stored.items()}
        tensors |= {name: tensors[first] for name, first in spec.tied.items()}
        return _state_of(contents, tensors)
    tensors = {}
    for name, place in spec.places.items():
        constant = spec.constants[place.constant]
        dtype = dtype_named(constant.dtype)
        tensors[name] = place.view(torch.empty(constant.shape, dtype=dtype, device="meta"))
    return _state_of(contents, tensors)


def _state_of(contents: Contents, tensors: dict[str, Tensor]) -> nn.Module:
    persistent = {name: tensors.pop(name) for name in contents.spec.persistent}
    return build_state(persistent, tensors, contents.manifest)


def _blanks(
    spec: CompiledSpec, state: nn.Module, code: NativeCode
) -> unfilled_constants.UnfilledConstants | None:
    blank = set(spec.constants_from("host")).intersection(code.constant_names())
    return unfilled_constants.UnfilledConstants(state, spec.places, blank) if blank else None
