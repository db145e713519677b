"""``aot_compile``: AOTInductor packages that keep capturing, and take and apply deltas."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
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
from rowdelta.ir.analysis import reach, unread
from rowdelta.ir.aoti import compiler, constant_map, groups, package
from rowdelta.ir.aoti.constant_map import ConstantMap
from rowdelta.ir.aoti.entry_points import MODULES
from rowdelta.ir.aoti.package import CompiledSpec, Constant, Source
from rowdelta.ir.export import export
from rowdelta.ir.inputs.guards import Guards
from rowdelta.ir.inputs.signature import Signature
from rowdelta.ir.passes import training_ops
from rowdelta.ir.pt2 import archive, constants, manifest
from rowdelta.ir.runtime import unfilled
from rowdelta.ir.runtime.graph import GraphRunner, editable_graph, traced_device
from rowdelta.ir.runtime.program import build_state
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
        weights: Whether to store the ``state_dict``. Without it, the package must be filled
            before it serves.
        entry_points: Whether to compile ``delta`` and ``patch``, which are for other runtimes.
            ``aot_load`` does not need them.
        method: As for ``export``.
        storage_options: Passed to fsspec.
    """
    check_type("model", model, nn.Module | ExportedProgram, "a module or an ExportedProgram")
    arguments.check_example(args, kwargs)
    check_path("path", path)
    if not isinstance(lowering, str) or lowering not in ("aten", "ops"):
        raise ArgumentError(f"lowering must be 'aten' or 'ops', not {lowering!r}")
    check_flag("weights", weights)
    check_flag("entry_points", entry_points)
    configs = _checked_configs(inductor_configs)
    destination = urls.File(path, storage_options)

    if not isinstance(model, ExportedProgram):
        exported = export(model, args, kwargs, method=method)
    elif method == "forward":
        exported = model
    else:
        raise ArgumentError("method applies to a module, and an ExportedProgram is traced already")
    constants.rebind_aliases(exported)
    described = reach.completed(manifest.of_program(exported), exported)
    _check_compilable(exported, weights)
    training_ops.check_intended(exported, described)
    described = replace(
        described, constants=constants.digests_of(constants.constants_read(exported))
    )
    state = build_state(exported.state_dict, constants.tensor_constants(exported), described)
    unfilled.Unfilled(set(), traced_device(exported)).allocate(state)  # the compiler needs memory
    held = constant_map.arrange(state, described)
    signature = Signature.of(exported, described.guards)
    runner = GraphRunner(exported.graph_module, editable_graph(exported), signature)
    inputs = [
        leaf.clone(memory_format=torch.contiguous_format)
        for leaf in signature.flatten(args, kwargs or {}).leaves
        if isinstance(leaf, Tensor)
    ]
    in_code = bool(weights) and configs.get(compiler.WEIGHTS_IN_CODE, True)
    configs[compiler.WEIGHTS_IN_CODE] = in_code

    with destination.staged(archive.FILE_NAME) as file:
        code, outputs, guards = compiler.compile_model(held, runner, inputs, lowering, configs)
        metadata = {
            "rowdelta.format": str(package.PACKAGE_FORMAT),
            "rowdelta.inputs": str(len(inputs)),
            "rowdelta.weights": "1" if in_code else "0",
        }
        files = {}
        layout = groups.lay_out(state, described, held, code.constants)
        if entry_points and _can_have_entry_points(layout):
            metadata |= layout.metadata()
            for name, module in MODULES.items():
                files[name] = compiler.compile_entry_point(name, module(layout), held, configs)
        files = {"model": compiler.with_metadata(code.files, metadata, file.parent), **files}
        torch_export.write_package(file, files)

        tensors = code.constants | held.constants
        sources: dict[str, Source] = dict.fromkeys(tensors, "file")
        if in_code:
            sources |= dict.fromkeys(code.constants, "code")
        if not weights:
            sources |= dict.fromkeys(_weights(state, held), "host")
        sources |= dict.fromkeys(held.scratch, "zeros")
        spec = CompiledSpec(
            lowering,
            str(_main_device([*inputs, *code.constants.values()])),
            signature.names,
            pytree.treespec_dumps(signature.in_spec),
            pytree.treespec_dumps(signature.out_spec),
            signature.slots,
            outputs,
            Guards(signature.guards.expressions + guards).expressions,
            list(state.state_dict()),
            {name: Constant.of(tensor, sources[name]) for name, tensor in tensors.items()},
            held.places,
            [tensor.device.type for tensor in inputs],
            list(files),
            sorted(unread.keys_of(view_of(state), runner.state_names)),
        )
        package.complete(file, described, spec, tensors)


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
        stacklevel=3,
    )
    return False


def _main_device(tensors: Sequence[Tensor]) -> torch.device:
    """A model on a GPU may keep some tensors on the host."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def _weights(state: nn.Module, held: ConstantMap) -> list[str]:
    """The constants of the ``state_dict``, less the id maps: a delta can only amend a sound one."""
    maps = [table.id_map.module for table in view_of(state).tables.values() if table.id_map]
    kept = {id(tensor) for module in maps for tensor in constant_map.named_tensors(module).values()}
    persistent = state.state_dict(keep_vars=True).items()
    return [held.places[name].constant for name, tensor in persistent if id(tensor) not in kept]


def _check_compilable(exported: ExportedProgram, weights: bool) -> None:
    constants.check_supplied(exported)
    if weights and not constants.has_weights(exported):
        raise ExportError("the model has weights on the meta device; pass weights=False")
    constants.check_no_views(exported)
