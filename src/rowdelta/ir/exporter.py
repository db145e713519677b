"""``rowdelta.export``."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection

from rowdelta import specs
from rowdelta.arguments import check_type
from rowdelta.errors import ExportError, RowDeltaError
from rowdelta.ir import (
    arguments,
    boundaries,
    constants,
    registry,
    request_hooks,
    serializers,  # noqa: F401  (registers them)
    tracing,
)
from rowdelta.ir.example import Example
from rowdelta.ir.manifest import META_KEY, Manifest, ModuleRecord, outermost
from rowdelta.model.view import ModelView
from rowdelta.model.walk import view_of
from rowdelta.private import torch_export, torch_nn


def export(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """Export ``model`` with its capture ops, and with the metadata that ``load`` needs.

    An untracked model is tracked for the export only. The model is left as it was, but must not be
    used meanwhile. The program shares the model's weights, and has marks of its own.

    Args:
        model: An unsharded model: eager, quantized, or itself a loaded program.
        args: An example of its positional arguments.
        kwargs: An example of its keyword arguments.
        dynamic_shapes: As for ``torch.export.export``. By default, batch size and id count vary.
    """
    check_type("model", model, nn.Module, "an nn.Module")
    arguments.check_example(args, kwargs)
    shape_types = dict | tuple | list | ShapesCollection | AdditionalInputs | None
    check_type("dynamic_shapes", dynamic_shapes, shape_types, "as torch.export takes it")
    view = view_of(model)
    _check_exportable(view)
    example = Example(tuple(args), dict(kwargs or {}), dynamic=dynamic_shapes is None)
    if dynamic_shapes is None:
        dynamic_shapes = example.shapes
    with tracing.ready_for_export(view) as collections:
        records = _describe_modules(view)
        rebuildable = tuple(path for path in outermost(list(records)) if path)
        try:
            program = torch.export.export(
                view.root,
                example.args,
                example.kwargs,
                dynamic_shapes=dynamic_shapes,
                strict=False,
                preserve_module_call_signature=rebuildable,
            )
        except RowDeltaError:
            raise
        except Exception as error:
            raise ExportError(
                f"torch.export could not trace {type(view.root).__name__}: {error}"
            ) from error
    constants.rebind_aliases(program)
    manifest = Manifest(
        collections,
        view.declared_features(),
        records,
        boundaries.extract(program),
        boundaries.graph_digest(program.graph),
        torch_export.guard_expressions(program),
    )
    meta = program.graph_module.meta
    meta["custom"] = {**meta.get("custom", {}), META_KEY: specs.encode(manifest)}
    program.constants.update(constants.blank_marks(program))
    return program


def _check_exportable(view: ModelView) -> None:
    if not view.tables:
        raise ExportError(f"{type(view.root).__name__} has no embedding table to track")
    for path, collection in view.collections.items():
        if collection.runs_training_kernels:
            raise ExportError(
                f"{path or 'the model'!r} is sharded or runs a training kernel, and cannot be "
                "exported. Publish it, fill an unsharded model with Replica(model, url).sync(), "
                "and export that."
            )
    for fqn, table in view.tables.items():
        if table.device.type == "meta":
            raise ExportError(f"table {fqn!r} is on the meta device and has no weights to export")


def _describe_modules(view: ModelView) -> dict[str, ModuleRecord]:
    """A record for each module that has a serializer, by path."""
    records: dict[str, ModuleRecord] = {}
    first_paths: dict[nn.Module, str] = {}
    for path, module in view.modules.items():
        serializer = registry.nearest(type(module))
        if serializer is None:
            continue
        record = ModuleRecord(specs.qualname(type(module)), training=module.training)
        if module in first_paths:
            records[path] = replace(record, same_as=first_paths[module])
        else:
            first_paths[module] = path
            records[path] = _with_settings(record, module, serializer)
    return records


def _with_settings(
    record: ModuleRecord, module: nn.Module, serializer: registry.Serializer
) -> ModuleRecord:
    """A module whose settings cannot be stored still runs in the program; only a rebuild fails."""
    hooks = [hook for inner in module.modules() for hook in torch_nn.forward_hooks(inner)]
    if any(hook not in request_hooks.HOOKS for hook in hooks):
        return replace(record, problem="it has forward hooks, which a file cannot hold")
    try:
        settings = serializer.serialize(module)
    except ExportError as problem:
        return replace(record, problem=str(problem))
    try:
        return replace(record, settings=json.loads(json.dumps(settings)))
    except (TypeError, ValueError) as error:
        raise ExportError(
            f"the serializer of {record.qualname} returned data that is not JSON: {error}"
        ) from error
