"""``rowdelta.aot_compile``: writes AOTInductor packages that keep tracking, and take deltas."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from rowdelta._compat import torch_export
from rowdelta._compat.torch_export import pytree
from rowdelta._utils import urls
from rowdelta._utils.arguments import check_flag, check_path, check_type
from rowdelta.errors import ArgumentError, ExportError, RowDeltaWarning
from rowdelta.ir import arguments
from rowdelta.ir.analysis import unread
from rowdelta.ir.aoti import compiler, constant_map, groups, package
from rowdelta.ir.aoti.compiler import WEIGHTS_IN_CODE, CompiledModel
from rowdelta.ir.aoti.package import CompiledSpec, ConstantSource, ConstantSpec
from rowdelta.ir.export import export
from rowdelta.ir.inputs.guards import Guards
from rowdelta.ir.pt2 import archive, constants, wrapper_names
from rowdelta.ir.runtime import unfilled
from rowdelta.ir.runtime.graph import GraphRunner, traced_device
from rowdelta.ir.runtime.program import build_state
from rowdelta.ir.save import check_storable
from rowdelta.model.walk import view_of
from rowdelta.types import PathLike


def aot_compile(
    model: nn.Module | ExportedProgram,
    args: Sequence[Any],
    path: PathLike,
    kwargs: Mapping[str, Any] | None = None,
    *,
    lowering: Literal["aten", "ops"] = "aten",
    inductor_configs: Mapping[str, Any] | None = None,
    weights: bool = True,
    entry_points: bool = True,
    method: str = "forward",
    storage_options: urls.StorageOptions = None,
) -> None:
    """Compile a model, loaded program or ExportedProgram to an AOTInductor package at ``path``.

    Args:
        model: What to compile. The code is for the kind of device that it is on.
        args: An example of its positional arguments.
        path: The package to write: a path or an fsspec URL.
        kwargs: An example of its keyword arguments.
        lowering: With ``"aten"`` the package runs, and captures, without rowdelta, TorchRec or
            Python. With ``"ops"`` it calls back into rowdelta's kernels, and can be paused.
        inductor_configs: Settings of Inductor, by name.
        weights: Whether to store the ``state_dict``. Otherwise the package must be filled
            before it serves.
        entry_points: Whether to compile ``delta`` and ``patch``, which are for other runtimes.
            ``aot_load`` does not need them.
        method: As for ``export``.
        storage_options: Passed to fsspec.

    Raises:
        ExportError: The model cannot be exported, or AOTInductor cannot compile it.
    """
    check_type("model", model, nn.Module | ExportedProgram, "a module or an ExportedProgram")
    arguments.check_example(args, kwargs)
    check_path("path", path)
    if not isinstance(lowering, str) or lowering not in ("aten", "ops"):
        raise ArgumentError(f"lowering must be 'aten' or 'ops', not {lowering!r}")
    check_flag("weights", weights)
    check_flag("entry_points", entry_points)
    configs = _checked_configs(inductor_configs)
    configs[WEIGHTS_IN_CODE] = bool(weights) and configs.get(WEIGHTS_IN_CODE, True)
    destination = urls.File(path, storage_options)

    if not isinstance(model, ExportedProgram):
        model = export(model, args, kwargs, method=method)
    elif method != "forward":
        raise ArgumentError("method applies to a module, and an ExportedProgram is traced already")
    writer = _PackageWriter(model, weights, configs)
    inputs = writer.example_tensors(args, kwargs or {})
    with destination.staged(archive.FILE_NAME) as file:
        compiled = compiler.compile_model(writer.mapping, writer.runner, inputs, lowering, configs)
        entry_point_names = writer.write_code(file, compiled, entry_points)
        writer.write_description(file, compiled, entry_point_names)


class _PackageWriter:
    """The steps of writing a package, and the state and the graph that they share."""

    def __init__(self, exported: ExportedProgram, weights: bool, configs: dict[str, Any]) -> None:
        exported = wrapper_names.removed(exported)
        described = check_storable(exported)
        if weights and not constants.has_weights(exported):
            raise ExportError("the model has weights on the meta device; pass weights=False")
        digests = constants.digests_of(constants.constants_read(exported))
        self._described = replace(described, constants=digests)
        self._stores_weights = weights
        self._configs = configs
        state = build_state(exported.state_dict, constants.tensor_constants(exported), described)
        # The compiler needs real memory, even for a model without weights.
        unfilled.MissingWeights(set(), traced_device(exported)).allocate(state)
        self._state = state
        self.mapping = constant_map.arrange(state, described)
        self.runner = GraphRunner(exported, described)

    def example_tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        leaves = self.runner.signature.flatten(args, kwargs).leaves
        tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor))
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]

    def write_code(self, file: Path, model: CompiledModel, entry_points: bool) -> list[str]:
        """Write the model with ``delta`` and ``patch``, and return the entry points' names."""
        metadata: dict[str, object] = {
            "format": package.PACKAGE_FORMAT,
            "inputs": len(model.inputs),
            "weights": 1 if self._configs[WEIGHTS_IN_CODE] else 0,
        }
        files: dict[str, list[str]] = {}
        layout = groups.lay_out(self._state, self._described, self.mapping, model.code.constants)
        if entry_points and _can_have_entry_points(layout):
            metadata.update(layout.metadata())
            files = compiler.compile_entry_points(layout, self.mapping, self._configs)
        files = {"model": compiler.with_metadata(model.code.files, metadata, file.parent), **files}
        torch_export.write_package(file, files)
        return list(files)

    def write_description(self, file: Path, model: CompiledModel, entry_points: list[str]) -> None:
        """Add the manifest, the ``CompiledSpec``, and the tensors that are not in the code."""
        signature, tensors = self.runner.signature, model.code.constants | self.mapping.constants
        sources: dict[str, ConstantSource] = dict.fromkeys(tensors, "file")
        if self._configs[WEIGHTS_IN_CODE]:
            sources |= dict.fromkeys(model.code.constants, "code")
        if not self._stores_weights:
            sources |= dict.fromkeys(self._weight_constants(), "host")
        sources |= dict.fromkeys(self.mapping.scratch, "zeros")
        spec = CompiledSpec(
            lowering=model.lowering,
            device=str(_main_device([*model.inputs, *model.code.constants.values()])),
            names=signature.names,
            positional=signature.positional,
            in_spec=pytree.treespec_dumps(signature.in_spec),
            out_spec=pytree.treespec_dumps(signature.out_spec),
            inputs=signature.slots,
            outputs=model.outputs,
            squeezed=model.squeezed,
            guards=Guards(signature.guards.expressions + model.guards).expressions,
            persistent=list(self._state.state_dict()),
            constants={name: ConstantSpec.of(t, sources[name]) for name, t in tensors.items()},
            places=self.mapping.places,
            input_devices=[tensor.device.type for tensor in model.inputs],
            entry_points=entry_points,
            unread=sorted(unread.keys_of(view_of(self._state), self.runner.state_names)),
        )
        package.complete(file, self._described, spec, tensors)

    def _weight_constants(self) -> list[str]:
        """Name the ``state_dict``'s constants, less the id maps, which must start valid."""
        tables = view_of(self._state).tables.values()
        maps = [table.id_map.module for table in tables if table.id_map]
        kept = {id(t) for module in maps for t in constant_map.named_tensors(module).values()}
        persistent = self._state.state_dict(keep_vars=True).items()
        return [self.mapping.places[name].constant for name, t in persistent if id(t) not in kept]


def _checked_configs(configs: Mapping[str, Any] | None) -> dict[str, Any]:
    arguments.check_keywords("inductor_configs", configs)
    checked = dict(configs or {})
    for name in compiler.FOLDING_CONFIGS:
        if checked.get(name):
            raise ArgumentError(
                f"inductor_configs cannot set {name!r}: deltas would not reach folded weights"
            )
    if checked.get("aot_inductor.output_path"):
        raise ArgumentError("inductor_configs cannot set 'aot_inductor.output_path'; pass path")
    return checked


def _can_have_entry_points(layout: groups.TableGroups) -> bool:
    if len(layout.devices) == 1:
        return True
    why = "its tables are on several devices" if layout.devices else "no output reads a table"
    warnings.warn(
        f"the package will hold no delta and no patch, as {why}; pass entry_points=False",
        RowDeltaWarning,
        stacklevel=4,  # the caller of aot_compile
    )
    return False


def _main_device(tensors: Sequence[Tensor]) -> torch.device:
    """Return the first device other than the CPU: a model on a GPU may keep tensors on the host."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
