"""Traces the entry points of a package, and has AOTInductor compile them."""

import contextlib
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from rowdelta._compat import torch_export, torch_nn, torch_shapes
from rowdelta._compat.torch_export import Compiled
from rowdelta.errors import ExportError, RowDeltaError, RowDeltaWarning
from rowdelta.ir.aoti import stacked_lookup
from rowdelta.ir.aoti.constant_map import ConstantMap
from rowdelta.ir.aoti.entry_points import EXAMPLE_ROWS, DeltaEntryPoint, PatchEntryPoint
from rowdelta.ir.aoti.groups import TableGroups
from rowdelta.ir.aoti.package import Lowering
from rowdelta.ir.aoti.runner import with_constants
from rowdelta.ir.aoti.stacked_lookup import TableSlice
from rowdelta.ir.inputs import malformed
from rowdelta.ir.inputs.guards import Guards
from rowdelta.ir.inputs.signature import Slot
from rowdelta.ir.passes import pipelines
from rowdelta.ir.runtime.graph import GraphRunner
from rowdelta.ir.runtime.program import container
from rowdelta.ir.sizes import size_guards

_CONFIGS = {
    # Inductor would otherwise bake small tensors, such as biases, into the code.
    "always_keep_tensor_constants": True,
    # A failed bounds check throws, and inside an OpenMP loop that aborts the process.
    "cpp.threads": 1,
}
# Each makes the code serve from values computed from the weights, which no delta would reach.
FOLDING_CONFIGS = ("freezing", "aot_inductor.use_runtime_constant_folding")
WEIGHTS_IN_CODE = "aot_inductor.package_constants_in_so"
_SQUEEZES = (
    "the model squeezes a size that may vary, and computes with the result. Compiled code cannot "
    "change a tensor's rank, so the package will refuse a request in which that size is 1. Give "
    "squeeze() a dimension whose size is always 1."
)


class CompiledModel(NamedTuple):
    """The ``model`` entry point, with its example, its outputs, and what it assumes of sizes."""

    code: Compiled
    lowering: Lowering
    inputs: Sequence[Tensor]
    outputs: list[Slot]
    guards: list[str]
    squeezed: list[list[int]]


def compile_model(
    mapping: ConstantMap,
    runner: GraphRunner,
    inputs: Sequence[Tensor],
    lowering: Lowering,
    configs: Mapping[str, Any],
) -> CompiledModel:
    trace = _TraceResults()
    on_gpu = all(mapping.constants[name].is_cuda for name in mapping.scratch)
    passes = pipelines.for_compile(lowering, stacked_lookup.lowering(trace.slices), on_gpu)
    flat = _FlatProgram(mapping, runner.rewritten(passes), trace)
    shapes = [
        {dim: Dim.AUTO for dim, (least, most) in enumerate(slot.sizes) if least != most}
        for slot in runner.signature.slots
        if slot.dtype is not None
    ]
    with _compiling("the program"):
        lowered = _export(flat, inputs, shapes)
        if against_squeezes := _guards_against_squeezes(lowered, runner.signature.slots):
            warnings.warn(_SQUEEZES, RowDeltaWarning, stacklevel=3)  # the caller of aot_compile
            flat.guards = Guards(flat.guards.expressions + against_squeezes)
            lowered = _export(flat, inputs, shapes)
        code = _compile(lowered, configs)
    guards = _guards_of(lowered, runner.signature.slots) + against_squeezes
    squeezed = size_guards.squeezed_outputs(lowered)
    return CompiledModel(code, lowering, inputs, trace.outputs, guards, squeezed)


def compile_entry_points(
    layout: TableGroups, mapping: ConstantMap, configs: Mapping[str, Any]
) -> dict[str, list[str]]:
    """Compile ``delta`` and ``patch``, and return the files of each."""
    own = {
        WEIGHTS_IN_CODE: True,  # their only constants are a few numbers for each table
        "aot_inductor.model_name_for_generated_files": None,  # or they would overwrite the model
        # Tuning runs a GPU's kernels, with this for each count that depends on data.
        "unbacked_symint_fallback": EXAMPLE_ROWS,
    }
    files, state = {}, [mapping.constants[name] for name in layout.state]
    for name, cls in (("delta", DeltaEntryPoint), ("patch", PatchEntryPoint)):
        module = cls(layout)
        inputs, shapes = module.example(state)
        with _compiling(f"the entry point {name!r}"):
            files[name] = _compile(_export(module, inputs, shapes), {**configs, **own}).files
    return files


@contextlib.contextmanager
def _compiling(what: str) -> Iterator[None]:
    """Set the modes that ``_export`` and ``_compile`` need, and name ``what`` if either fails."""
    try:
        with torch_export.size_oblivious(), torch.no_grad():
            yield
    except (RowDeltaError, RowDeltaWarning):
        raise
    except Exception as error:
        raise ExportError(f"AOTInductor could not compile {what}: {error}") from error


def _export(
    module: nn.Module, inputs: Sequence[Tensor], shapes: Sequence[object]
) -> ExportedProgram:
    return torch.export.export(module, tuple(inputs), dynamic_shapes=(tuple(shapes),), strict=False)


def _compile(traced: ExportedProgram, configs: Mapping[str, Any]) -> Compiled:
    configs = {**_CONFIGS, **dict.fromkeys(FOLDING_CONFIGS, False), **configs}
    return torch_export.compile_entry_point(traced, configs)


def with_metadata(files: Sequence[str], metadata: Mapping[str, object], folder: Path) -> list[str]:
    """Add metadata to an entry point's files. The file that changes is copied to ``folder``."""
    result, added = [], {f"rowdelta.{key}": str(value) for key, value in metadata.items()}
    for file in map(Path, files):
        if file.name.endswith(torch_export.METADATA_FILE):
            text = json.dumps({**json.loads(file.read_text()), **added})
            file = folder / file.name
            file.write_text(text)
        result.append(str(file))
    return result


def _guards_of(lowered: ExportedProgram, slots: Sequence[Slot]) -> list[str]:
    """Return what the code assumes about its tensors' sizes, in terms of the program's leaves.

    A graph raises for sizes that do not go together. Compiled code reads past the end instead.
    """
    # Guards with != keep out sizes 0 and 1, which the code does handle, except in a squeeze.
    guards = [guard for guard in torch_export.guard_expressions(lowered) if " != " not in guard]
    return _on_flat_args(guards, slots)


def _guards_against_squeezes(lowered: ExportedProgram, slots: Sequence[Slot]) -> list[str]:
    """Return guards for the sizes that must not be 1. If any, they replace those of ``lowered``."""
    conditions = size_guards.for_compiled_code(lowered)
    if not conditions:
        return []
    torch_shapes.replace_guards(lowered, conditions)
    return _on_flat_args(torch_export.guard_expressions(lowered), slots)


def _on_flat_args(guards: Sequence[str], slots: Sequence[Slot]) -> list[str]:
    """Restate guards on the tensors of a ``_FlatProgram`` as guards on all of its slots."""
    leaves = [index for index, slot in enumerate(slots) if slot.dtype is not None]
    return [
        re.sub(r"L\['tensors'\]\[(\d+)\]", lambda m: f"L['flat_args'][{leaves[int(m[1])]}]", guard)
        for guard in guards
    ]


@dataclass
class _TraceResults:
    """What ``_FlatProgram`` records while it is traced. Export undoes assignments to a module."""

    slices: dict[int, TableSlice] = field(default_factory=dict)
    outputs: list[Slot] = field(default_factory=list)


class _FlatProgram(nn.Module):
    """The program as a function from tensors to tensors, which any runtime can call.

    It asserts its ``guards`` itself, since a C++ host does not test them as ``aot_load`` does.
    """

    def __init__(self, mapping: ConstantMap, runner: GraphRunner, trace: _TraceResults) -> None:
        super().__init__()
        self._places = [mapping.places[name] for name in runner.state_names]
        for name in dict.fromkeys(place.constant for place in self._places):
            path, _, leaf = name.rpartition(".")
            torch_nn.buffers(container(self, path))[leaf] = mapping.constants[name]
        self._runner = runner
        self._trace = trace
        self.guards = runner.signature.guards

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        state = []
        for place in self._places:
            constant: Any = torch_nn.fetch(self, place.constant.split("."))
            tensor = place.view(constant)
            if place.rows is not None:
                self._trace.slices[id(tensor)] = TableSlice(tensor, constant, place.first_row)
            state.append(tensor)
        inputs = self._runner.signature.slots
        leaves = with_constants(tensors, inputs)
        for condition in self.guards.traced(self._runner.signature.for_guards(leaves)):
            if isinstance(condition, torch.SymBool):
                torch_export.assert_when_run(condition)
        arguments = (*state, *leaves)
        out_spec = self._runner.signature.out_spec
        outputs = malformed.run(out_spec, self._runner.module.forward, *arguments)
        self._trace.outputs = [Slot.of(output, {}) for output in outputs]
        if any(slot.symbolic for slot in (*inputs, *self._trace.outputs)):
            raise ExportError("a compiled program can only take and return tensors and constants")
        return tuple(output for output in outputs if isinstance(output, Tensor))
