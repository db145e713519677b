"""AOTInductor packages that keep capturing, and whose rows can be patched in place."""

import functools
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from rowdelta import atomic
from rowdelta.arguments import check_path, check_type
from rowdelta.errors import ArgumentError, ExportError, RowDeltaError
from rowdelta.ir import archive, arguments, constants, layouts, lengths, manifest, offsets, package
from rowdelta.ir.compiled import CompiledRunner, with_constants
from rowdelta.ir.exporter import export
from rowdelta.ir.graph import GraphRunner, editable_graph
from rowdelta.ir.guards import Guards
from rowdelta.ir.package import CompiledSpec
from rowdelta.ir.program import Program, TrackingOptions, adopt_state, build_state
from rowdelta.ir.runners import RunnerPool
from rowdelta.ir.signature import Signature, Slot
from rowdelta.ops import capture, lookup, raw_ids
from rowdelta.private import torch_export
from rowdelta.private.torch_export import OpOverload, pytree
from rowdelta.tracking.modes import ModeName
from rowdelta.tracking.tracker import DEFAULT_CONSUMER
from rowdelta.types import PathLike

_LOWERINGS: dict[OpOverload, Callable[..., object]] = {
    capture.op: capture.lower,
    lookup.op: lookup.lower,
    raw_ids.op: raw_ids.lower,
}
_CHECKS: dict[Any, Callable[..., object]] = {
    lengths.checked: lengths.lower,
    offsets.checked: offsets.lower,
}
_CONFIGS = {
    # Inductor would otherwise bake small tensors, such as biases, into the code.
    "always_keep_tensor_constants": True,
    # A failed bounds check throws, and inside an OpenMP loop that aborts the process.
    "cpp.threads": 1,
}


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
    check_type("model", model, nn.Module | ExportedProgram, "a module or an ExportedProgram")
    arguments.check_example(args, kwargs)
    check_path("path", path)
    arguments.check_keywords("inductor_configs", inductor_configs)
    if not isinstance(lowering, str) or lowering not in ("aten", "ops"):
        raise ArgumentError(f"lowering must be 'aten' or 'ops', not {lowering!r}")
    exported = model if isinstance(model, ExportedProgram) else export(model, args, kwargs)
    described = manifest.of_program(exported)
    constants.rebind_aliases(exported)
    _refuse_views(exported)
    persistent, transient = exported.state_dict, constants.tensor_constants(exported)
    state = build_state(_unfolded(persistent), _unfolded(transient), described)
    signature = Signature.of(exported, described.guards)
    runner = GraphRunner(exported.graph_module, editable_graph(exported), signature)
    op_lowerings = _LOWERINGS if lowering == "aten" else {}
    runner = runner.lowered({**_CHECKS, **op_lowerings})
    inputs = tuple(
        leaf.clone(memory_format=torch.contiguous_format)
        for leaf in signature.flatten(args, kwargs or {}).leaves
        if isinstance(leaf, Tensor)
    )

    with atomic.output_file(path, archive.FILE_NAME) as file:
        outputs, guards = _compile(state, runner, inputs, file, inductor_configs or {})
        tensors, tied = package.stored_state(state)
        spec = CompiledSpec(
            lowering,
            str(inputs[0].device),
            signature.names,
            pytree.treespec_dumps(signature.in_spec),
            pytree.treespec_dumps(signature.out_spec),
            signature.slots,
            outputs,
            Guards(signature.guards.expressions + guards).expressions,
            list(state.state_dict()),
            tied,
        )
        package.complete(file, described, spec, tensors)


def _compile(
    state: nn.Module,
    runner: GraphRunner,
    inputs: tuple[Tensor, ...],
    file: Path,
    configs: Mapping[str, Any],
) -> tuple[list[Slot], list[str]]:
    """Write torch's part of the package. Returns the slots of its outputs, and its guards."""
    outputs = _Outputs([])
    flat = _FlatProgram(state, runner, outputs)
    shapes = tuple(
        {dim: Dim.AUTO for dim, (least, most) in enumerate(slot.sizes) if least != most}
        for slot in runner.signature.slots
        if slot.dtype is not None
    )
    try:
        with torch_export.size_oblivious(), torch.no_grad():
            lowered = torch.export.export(flat, inputs, dynamic_shapes=(shapes,), strict=False)
            torch_export.compile_package(lowered, str(file), {**_CONFIGS, **configs})
    except RowDeltaError:
        raise
    except Exception as error:
        raise ExportError(f"AOTInductor could not compile the program: {error}") from error
    return outputs.slots, _guards_of(lowered, runner.signature.slots)


def _guards_of(lowered: ExportedProgram, slots: Sequence[Slot]) -> list[str]:
    """What the code assumes about the sizes of its tensors, in terms of the program's leaves.

    A graph raises for sizes that do not go together. Compiled code reads past the end instead.
    """
    leaves = [index for index, slot in enumerate(slots) if slot.dtype is not None]
    return [
        re.sub(r"L\['tensors'\]\[(\d+)\]", lambda m: f"L['flat_args'][{leaves[int(m[1])]}]", guard)
        for guard in torch_export.guard_expressions(lowered)
        if " != " not in guard  # those keep out sizes 0 and 1, which the code does handle
    ]


def _refuse_views(exported: ExportedProgram) -> None:
    """A package stores each tensor apart, so no delta would reach such a view."""
    for name, view in constants.constants_read(exported).items():
        for owner, tensor in exported.state_dict.items():
            is_same = constants.identity(view) == constants.identity(tensor)
            if not is_same and layouts.share_memory(view, tensor):
                raise ExportError(
                    f"{name!r} is a view of {owner!r}, and would not follow it once compiled; "
                    "take the view inside forward"
                )


def _unfolded(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies in place of the tensors whose elements share memory, which cannot be patched."""
    return {
        name: tensor.detach().contiguous() if layouts.overlaps_itself(tensor) else tensor
        for name, tensor in tensors.items()
    }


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
        outputs = self._runner(self, with_constants(tensors, inputs))
        self._outputs.slots = [Slot.of(output, {}) for output in outputs]
        if any(slot.symbolic for slot in (*inputs, *self._outputs.slots)):
            raise ExportError("a compiled program can only take and return tensors and constants")
        return tuple(output for output in outputs if isinstance(output, Tensor))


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
    check_path("path", path)
    if not isinstance(num_runners, numbers.Integral) or num_runners < 1:
        raise ArgumentError(f"num_runners must be an integer of 1 or more, not {num_runners!r}")
    spec, state = package.read(path)
    with archive.blamed_on(path):
        load = functools.partial(torch_export.load_package, os.fspath(path))
        runner = CompiledRunner(RunnerPool(load, int(num_runners)), spec, state)
        return Program(runner, state, TrackingOptions(mode=mode, consumers=consumers))
