"""``rowdelta.export``."""

import contextlib
import functools
import json
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection

from rowdelta import specs
from rowdelta._compat import torch_export, torch_nn, torch_shapes
from rowdelta._utils.arguments import check_flag, check_type
from rowdelta.errors import ExportError, RowDeltaError, RowDeltaWarning
from rowdelta.ir import arguments
from rowdelta.ir.analysis import reach
from rowdelta.ir.pt2 import boundaries, constants
from rowdelta.ir.pt2.manifest import META_KEY, Manifest, ModuleRecord, outermost
from rowdelta.ir.runtime import unfilled
from rowdelta.ir.serializers import (
    builtin,  # noqa: F401  (registers them)
    registry,
    request_hooks,
)
from rowdelta.ir.trace import (
    batch_size_hooks,
    example,
    frozen_sizes,
    meta_tracing,
    methods,
    size_one,
    squeezes,
    tracing,
    unfuse,
)
from rowdelta.ir.trace.attribute_reads import AttributeReads
from rowdelta.ir.trace.example import Example, Freedom
from rowdelta.model import eval_mode
from rowdelta.model.view import ModelView
from rowdelta.model.walk import view_of

# The forward hooks that rowdelta adds, and that are no part of the model.
_OWN_HOOKS = (*request_hooks.HOOKS, *batch_size_hooks.HOOKS)


def export(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    method: str = "forward",
    training: bool = False,
) -> ExportedProgram:
    """Export ``model`` with its capture ops, and with the metadata that ``load`` needs.

    It traces in eval mode, and tracks an untracked model for the export only. The model is left as
    it was, but must not be used meanwhile. The program shares the model's weights, and has marks of
    its own. Weights on the meta device give a program without them, to be filled from a log.

    It warns of a size that should vary but was frozen.

    Args:
        model: An unsharded model: eager, quantized, or itself a loaded program.
        args: An example of its positional arguments.
        kwargs: An example of its keyword arguments.
        dynamic_shapes: As for ``torch.export.export``. By default, batch size and id count vary.
        method: What to trace: the name of a method, or a dotted path to a submodule or its method.
        training: Trace each module in the mode that it is in, and so keep dropout on, for example.
    """
    check_flag("training", training)
    check_type("model", model, nn.Module, "an nn.Module")
    arguments.check_example(args, kwargs)
    shape_types = dict | tuple | list | ShapesCollection | AdditionalInputs | None
    check_type("dynamic_shapes", dynamic_shapes, shape_types, "as torch.export takes it")
    with unfuse.as_plain(model, (args, kwargs)) as plain:
        view = view_of(plain)
        _check_exportable(view)
        given = tuple(args), dict(kwargs or {})
        with contextlib.nullcontext() if training else eval_mode.entered(view):
            program, freedom = _export(view, method, given, dynamic_shapes, training)
    for omission in view.omissions:
        warnings.warn(omission, RowDeltaWarning, stacklevel=2)
    if dynamic_shapes is None:
        frozen_sizes.warn_of_frozen_sizes(program, only_batch_was_free=freedom is Freedom.BATCH)
    return program


def _export(
    view: ModelView,
    method: str,
    given: tuple[tuple[Any, ...], dict[str, Any]],
    dynamic_shapes: Any,
    training: bool,
) -> tuple[ExportedProgram, Freedom | None]:
    called = methods.find(view.root, method)
    example.register_types(given)
    device = meta_tracing.device_for(view.root, given)
    real_args, real_kwargs = meta_tracing.real_example(given, device)
    freedoms = list(Freedom) if dynamic_shapes is None else [None]
    examples = (Example(real_args, real_kwargs, freedom, dynamic_shapes) for freedom in freedoms)
    with tracing.ready_for_export(view, device) as collections:
        records = _describe_modules(view)
        if called is not None:  # the model's own class would run its forward
            records.pop("", None)
        rebuildable = tuple(path for path in outermost(list(records)) if path)
        trace = functools.partial(_trace, view.root, called, device, rebuildable)
        reads = AttributeReads(view, training)
        with reads.watching():
            program, freedom = _first_that_traces(trace, examples, type(view.root).__name__)
    constants.rebind_aliases(program)
    constants.check_supplied(program)
    manifest = Manifest(
        collections,
        view.declared_features(),
        records,
        boundaries.extract(program),
        boundaries.graph_digest(program.graph),
        torch_export.guard_expressions(program),
        method,
        has_weights=constants.has_weights(program),
        tied=constants.ties_without_values(program),
        training=training,
        attributes=reads.digests(),
    )
    manifest = reach.completed(manifest, program)
    meta = program.graph_module.meta
    meta["custom"] = {**meta.get("custom", {}), META_KEY: specs.encode(manifest)}
    program.constants.update(constants.blank_marks(program))
    return program, freedom


def _first_that_traces(
    trace: Callable[[Example], ExportedProgram], examples: Iterable[Example], name: str
) -> tuple[ExportedProgram, Freedom | None]:
    failures: dict[int, Exception] = {}  # by the number of sizes that could vary
    for attempt in examples:
        if attempt.num_dynamic in failures:
            continue
        try:
            return trace(attempt), attempt.freedom
        except RowDeltaError:
            raise
        except Exception as error:
            failures[attempt.num_dynamic] = error
    last = failures[min(failures)]  # it has the fewest causes
    raise ExportError(f"torch.export could not trace {name}: {last}") from last


def _trace(
    model: nn.Module,
    method: methods.Method | None,
    device: torch.device,
    rebuildable: tuple[str, ...],
    inputs: Example,
) -> ExportedProgram:
    fakes = meta_tracing.Fakes(device)
    trace = functools.partial(
        torch.export.export,
        model,
        inputs.args,
        inputs.kwargs,
        dynamic_shapes=inputs.shapes,
        strict=False,
        preserve_module_call_signature=rebuildable,
    )
    with fakes.lent_to(model), methods.as_forward(model, method), torch_shapes.branches() as taken:
        program = trace()
        if squeezes.has_dynamic(program.graph_module):  # watching is slow, and seldom needed
            taken.clear()
            with squeezes.Watch():
                program = trace()
    fakes.take_back(program)
    size_one.admit(program, taken)
    return program


def _check_exportable(view: ModelView) -> None:
    if not view.tables:
        raise ExportError(f"{type(view.root).__name__} has no embedding table to track")
    if (waiting := view.unfilled_program()) is not None:
        unfilled.check(view.modules[waiting])
    for path, collection in view.collections.items():
        if collection.runs_training_kernels:
            raise ExportError(
                f"{path or 'the model'!r} is sharded or runs a training kernel, and cannot be "
                "exported. Export an unsharded model with plain tables, on the meta device if they "
                "are large. Then publish this one, and fill the loaded model with "
                "Replica(model, url).sync()."
            )


def _describe_modules(view: ModelView) -> dict[str, ModuleRecord]:
    """A record for each module that has a serializer, by path."""
    records: dict[str, ModuleRecord] = {}
    first_paths: dict[nn.Module, str] = {}
    # Nothing in these can be rebuilt, and the paths inside them are those of the float model.
    quantized = [path for path, collection in view.collections.items() if collection.is_quantized]
    for path, module in view.modules.items():
        serializer = registry.nearest(type(module))
        if serializer is None or any(specs.is_within(path, outer) for outer in quantized):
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
    if any(hook not in _OWN_HOOKS for hook in hooks):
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
