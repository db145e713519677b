"""AOTInductor packages that keep capturing, and whose rows can be patched in place."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from rowdelta import atomic, specs
from rowdelta.errors import ArgumentError, ExportError, FormatError, RowDeltaError
from rowdelta.ir import archive, constants, input_types, manifest
from rowdelta.ir.exporter import export
from rowdelta.ir.graph import GraphRunner, editable_graph
from rowdelta.ir.guards import Guards
from rowdelta.ir.program import Program, TrackingOptions, adopt_state, build_state
from rowdelta.ir.signature import Signature, Slot
from rowdelta.model.scratch import is_scratch
from rowdelta.ops import capture, lookup, raw_ids
from rowdelta.private import torch_export
from rowdelta.private.torch_export import OpOverload, pytree
from rowdelta.tracking.modes import ModeName
from rowdelta.tracking.tracker import DEFAULT_CONSUMER
from rowdelta.types import PathLike

_STATE = "data/rowdelta/state.safetensors"  # not under extra/, which torch reads as text
_LOWERINGS: dict[OpOverload, Callable[..., object]] = {
    capture.op: capture.lower,
    lookup.op: lookup.lower,
    raw_ids.op: raw_ids.lower,
}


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


def aot_compile(
    model: nn.Module | ExportedProgram,
    args: Sequence[Any],
    path: PathLike,
    kwargs: Mapping[str, Any] | None = None,
    *,
    lowering: Literal["aten", "ops"] = "aten",
    inductor_configs: Mapping[str, Any] | None = None,
) -> None:
    """Compile a model, loaded program or ExportedProgram to an AOTInductor package at ``path``.

    With ``lowering="aten"`` the package runs, and captures, without rowdelta, TorchRec or Python.
    With ``"ops"`` it calls back into rowdelta's kernels, and its tracker can be paused.
    """
    if lowering not in ("aten", "ops"):
        raise ArgumentError(f"lowering must be 'aten' or 'ops', not {lowering!r}")
    exported = model if isinstance(model, ExportedProgram) else export(model, args, kwargs)
    described = manifest.of_program(exported)
    constants.rebind_aliases(exported)
    state = build_state(exported.state_dict, constants.tensor_constants(exported), described)
    signature = Signature.of(exported, described.guards)
    runner = GraphRunner(exported.graph_module, editable_graph(exported), signature)
    if lowering == "aten":
        runner = runner.lowered(_LOWERINGS)
    leaves = signature.flatten(args, kwargs or {})
    inputs = tuple(leaf.clone() for leaf in leaves if isinstance(leaf, Tensor))

    with atomic.output_file(path, archive.FILE_NAME) as package:
        outputs = _compile(state, runner, inputs, package, inductor_configs or {})
        tensors, tied = _stored_state(state)
        spec = CompiledSpec(
            lowering,
            str(inputs[0].device),
            signature.names,
            pytree.treespec_dumps(signature.in_spec),
            pytree.treespec_dumps(signature.out_spec),
            signature.slots,
            outputs,
            signature.guards.expressions,
            list(state.state_dict()),
            tied,
        )
        safetensors.torch.save_file(tensors, package.with_name("state"))
        with zipfile.ZipFile(package, "a") as file:
            top = file.namelist()[0].partition("/")[0]
            file.writestr(f"{top}/extra/{archive.MANIFEST}", specs.encode(described))
            file.writestr(f"{top}/{archive.COMPILED}", specs.encode(spec))
            file.write(package.with_name("state"), f"{top}/{_STATE}")


def _compile(
    state: nn.Module,
    runner: GraphRunner,
    inputs: tuple[Tensor, ...],
    package: Path,
    configs: Mapping[str, Any],
) -> list[Slot]:
    """Write torch's part of the package, and return the slots of the program's outputs."""
    outputs = _Outputs([])
    flat = _FlatProgram(state, runner, outputs)
    shapes = tuple(
        {dim: Dim.AUTO for dim, (least, most) in enumerate(slot.sizes) if least != most}
        for slot in runner.signature.slots
        if slot.dtype is not None
    )
    # Inductor would otherwise bake small tensors, such as biases, into the code.
    configs = {"always_keep_tensor_constants": True, **configs}
    try:
        with torch_export.size_oblivious(), torch.no_grad():
            lowered = torch.export.export(flat, inputs, dynamic_shapes=(shapes,), strict=False)
            torch_export.compile_package(lowered, str(package), configs)
    except RowDeltaError:
        raise
    except Exception as error:
        raise ExportError(f"AOTInductor could not compile the program: {error}") from error
    return outputs.slots


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return {**parameters, **dict(module.named_buffers(remove_duplicate=False))}


def _stored_state(state: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor under its first name, and for each further name of a tensor, that first one."""
    tensors, tied = {}, {}
    first_names: dict[int, str] = {}
    for name, tensor in _named_tensors(state).items():
        if id(tensor) in first_names:
            tied[name] = first_names[id(tensor)]
            continue
        first_names[id(tensor)] = name
        if not is_scratch(name):
            tensors[name] = tensor.detach().contiguous()
    return tensors, tied


@dataclass
class _Outputs:
    """What a trace found to be returned. Export undoes assignments to the module itself."""

    slots: list[Slot]


class _FlatProgram(nn.Module):
    """The program as a function from tensors to tensors, which any runtime can call."""

    def __init__(self, state: nn.Module, runner: GraphRunner, outputs: _Outputs) -> None:
        super().__init__()
        adopt_state(self, state)
        self._runner = runner
        self._outputs = outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = self._runner.signature.slots
        outputs = self._runner(self, _with_constants(tensors, inputs))
        self._outputs.slots = [Slot.of(output, {}) for output in outputs]
        if any(slot.symbolic for slot in (*inputs, *self._outputs.slots)):
            raise ExportError("a compiled program can only take and return tensors and constants")
        return tuple(output for output in outputs if isinstance(output, Tensor))


def _with_constants(tensors: Sequence[Tensor], slots: Sequence[Slot]) -> list[Any]:
    """One value for each slot: the next of ``tensors``, or the slot's constant."""
    remaining = iter(tensors)
    return [next(remaining) if slot.dtype else slot.constant for slot in slots]


class _CompiledRunner:
    """Compiled code that is bound to the addresses of one program's tensors."""

    def __init__(self, package: torch_export.Package, spec: CompiledSpec, state: nn.Module) -> None:
        in_spec = pytree.treespec_loads(spec.in_spec)
        out_spec = pytree.treespec_loads(spec.out_spec)
        self.signature = Signature(spec.names, in_spec, out_spec, spec.inputs, Guards(spec.guards))
        self.can_pause = spec.lowering == "ops"
        self._package = package
        self._outputs = spec.outputs
        named = _named_tensors(state)
        bound = {name: named[name] for name in package.get_constant_fqns() if name in named}
        package.load_constants(bound, False, False, True)  # user-managed: shared, not copied
        self._bound = [tensor.detach() for tensor in bound.values()]  # keeps the memory alive

    def __call__(self, root: nn.Module, inputs: list[Any]) -> Sequence[Any]:
        tensors = [leaf.contiguous() for leaf in inputs if isinstance(leaf, Tensor)]
        return _with_constants(self._package.run(tensors), self._outputs)

    def on(self, device: torch.device) -> "_CompiledRunner":
        raise ExportError(f"a compiled program cannot move; compile it on {device}")

    def __deepcopy__(self, memo: dict[int, Any]) -> "_CompiledRunner":
        raise ExportError("a compiled program cannot be copied; call aot_load again")


def aot_load(
    path: PathLike,
    *,
    mode: ModeName = "id_only",
    consumers: Sequence[str] = (DEFAULT_CONSUMER,),
    num_runners: int = 1,
) -> Program:
    """Load a package from ``aot_compile``. It is native code: load only what you trust.

    Args:
        path: The package.
        mode: The tracking mode of ``program.tracker``.
        consumers: The consumers of ``program.tracker``.
        num_runners: The number of requests that can run at once.
    """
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
        with torch.inference_mode(False):
            tensors = {name: tensor.to(spec.device, copy=True) for name, tensor in stored.items()}
    tensors |= {name: tensors[first] for name, first in spec.tied.items()}
    persistent = {name: tensors.pop(name) for name in spec.persistent}
    state = build_state(persistent, tensors, described)

    try:
        package = torch_export.load_package(str(path), num_runners)
    except RuntimeError as error:
        raise FormatError(f"torch cannot load the code in {file.source}: {error}") from error
    options = TrackingOptions(mode=mode, consumers=consumers)
    return Program(_CompiledRunner(package, spec, state), state, options)
