"""AOTInductor packages that keep capturing, and whose rows can be patched in place."""

import shutil
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
import torch.utils._pytree as pytree
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from rowdelta import specs
from rowdelta.errors import ArgumentError, ExportError, FormatError, RowDeltaError
from rowdelta.ir import archive, input_types, manifest
from rowdelta.ir.archive import PathLike
from rowdelta.ir.exporter import export, size_oblivious
from rowdelta.ir.files import load
from rowdelta.ir.guards import Guards
from rowdelta.ir.program import Program, adopt_state, build_state
from rowdelta.ir.signature import Signature, Slot
from rowdelta.ops import capture, lookup, raw_ids
from rowdelta.tracking.marks import is_scratch
from rowdelta.tracking.tracker import DEFAULT_CONSUMER

_STATE = "data/rowdelta/state.safetensors"  # not under extra/, which torch reads as text
_LOWERINGS = {capture.op: capture.lower, lookup.op: lookup.lower, raw_ids.op: raw_ids.lower}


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
    format_version: int = specs.FORMAT_VERSION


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
    program: Any = load(exported)
    runner = program._runner.lowered(_LOWERINGS if lowering == "aten" else {})
    signature, flat = runner.signature, _Flat(program, runner)
    leaves = signature.flatten(args, kwargs or {})
    inputs = tuple(leaf.clone() for leaf in leaves if isinstance(leaf, Tensor))
    shapes = tuple(
        {dim: Dim.AUTO for dim, (least, most) in enumerate(slot.sizes) if least != most}
        for slot in signature.slots
        if slot.dtype
    )
    # Inductor would otherwise bake small tensors, such as biases, into the code.
    configs = {"always_keep_tensor_constants": True, **(inductor_configs or {})}

    with archive.replacing(path) as package:
        try:
            with size_oblivious(), torch.no_grad():
                lowered = torch.export.export(flat, inputs, dynamic_shapes=(shapes,), strict=False)
                torch._inductor.aoti_compile_and_package(
                    lowered, package_path=str(package), inductor_configs=configs
                )
        except RowDeltaError:
            raise
        except Exception as error:
            raise ExportError(f"AOTInductor could not compile the program: {error}") from error
        state, tied = _stored_state(program)
        spec = CompiledSpec(
            lowering,
            str(inputs[0].device),
            signature.names,
            pytree.treespec_dumps(signature.in_spec),
            pytree.treespec_dumps(signature.out_spec),
            signature.slots,
            flat.outputs.slots,
            signature.guards.expressions,
            list(program.state_dict()),
            tied,
        )
        safetensors.torch.save_file(state, package.with_name("state"))
        with zipfile.ZipFile(package, "a") as file:
            top = file.namelist()[0].partition("/")[0]
            described = specs.encode(manifest.of_program(exported))
            file.writestr(f"{top}/extra/{archive.MANIFEST}", described)
            file.writestr(f"{top}/{archive.COMPILED}", specs.encode(spec))
            file.write(package.with_name("state"), f"{top}/{_STATE}")


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return {**parameters, **dict(module.named_buffers(remove_duplicate=False))}


def _stored_state(program: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    state, tied, first = {}, {}, dict[int, str]()
    for name, tensor in _named_tensors(program).items():
        if first.setdefault(id(tensor), name) != name:
            tied[name] = first[id(tensor)]
        elif not is_scratch(name):
            state[name] = tensor.detach().contiguous()
    return state, tied


class _Outputs:
    slots: list[Slot]


class _Flat(nn.Module):
    """The program as a function from tensors to tensors, which any runtime can call."""

    def __init__(self, program: nn.Module, runner: Any) -> None:
        super().__init__()
        adopt_state(self, program)
        self.outputs = _Outputs()
        self._runner = runner

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = self._runner(self, _with_constants(tensors, self._runner.signature.slots))
        self.outputs.slots = [Slot.of(output, {}) for output in outputs]
        if any(slot.symbolic for slot in (*self.outputs.slots, *self._runner.signature.slots)):
            raise ExportError("a compiled program can only take and return tensors and constants")
        return tuple(output for output in outputs if isinstance(output, Tensor))


def _with_constants(tensors: Sequence[Tensor], slots: Sequence[Slot]) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if slot.dtype else slot.constant for slot in slots]


class _CompiledRunner:
    """Compiled code that is bound to the addresses of one program's tensors."""

    def __init__(self, loader: Any, spec: CompiledSpec, bound: Mapping[str, Tensor]) -> None:
        trees = pytree.treespec_loads(spec.in_spec), pytree.treespec_loads(spec.out_spec)
        self.signature = Signature(spec.names, *trees, spec.inputs, Guards(spec.guards))
        self.can_pause = spec.lowering == "ops"
        self._loader, self._outputs = loader, spec.outputs
        self._bound = [tensor.detach() for tensor in bound.values()]  # keeps the memory alive

    def __call__(self, root: nn.Module, inputs: list[Any]) -> Sequence[Any]:
        tensors = [leaf.contiguous() for leaf in inputs if isinstance(leaf, Tensor)]
        return _with_constants(self._loader.run(tensors), self._outputs)

    def on(self, device: torch.device) -> "_CompiledRunner":
        raise ExportError(f"a compiled program cannot move; compile it on {device}")

    def __deepcopy__(self, memo: dict[int, Any]) -> "_CompiledRunner":
        raise ExportError("a compiled program cannot be copied; call aot_load again")


def aot_load(
    path: PathLike,
    *,
    mode: Any = "id_only",
    consumers: Sequence[str] = (DEFAULT_CONSUMER,),
    num_runners: int = 1,
) -> Program:
    """Load a package from ``aot_compile``. It is native code: load only what you trust.

    ``num_runners`` is the number of requests that can run at once.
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
        loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, num_runners, -1)
    except RuntimeError as error:
        raise FormatError(f"torch cannot load the code in {file.source}: {error}") from error
    named = _named_tensors(state)
    bound = {name: named[name] for name in loader.get_constant_fqns() if name in named}
    loader.load_constants(bound, False, False, True)  # user-managed: shared, not copied
    program = Program(
        _CompiledRunner(loader, spec, bound), state, {"mode": mode, "consumers": consumers}
    )
    _ = program.tracker
    return program
