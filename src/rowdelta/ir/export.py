"""``rowdelta.export``: traces a model into a program that goes on tracking its rows."""

import contextlib
import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection
from torchrec.sparse import jagged_tensor

from rowdelta import specs
from rowdelta._compat import patches, torch_export, torch_shapes
from rowdelta._utils.arguments import check_flag, check_type
from rowdelta.errors import RowDeltaError, RowDeltaWarning
from rowdelta.ir import arguments
from rowdelta.ir.analysis import input_usage
from rowdelta.ir.pt2 import constants, manifest
from rowdelta.ir.sizes import frozen_sizes, other_branches, size_guards
from rowdelta.ir.sizes.other_branches import RefusedSizes
from rowdelta.ir.sizes.size_guards import TracedProgram, squeezes_a_column
from rowdelta.ir.trace import example, failures, overrides, prepare
from rowdelta.ir.trace.attribute_reads import AttributeReads
from rowdelta.ir.trace.example import CallArgs, DynamicDims, Example
from rowdelta.ir.trace.fake_weights import FakeWeights
from rowdelta.ir.trace.prepare import PreparedModel
from rowdelta.ir.trace.variadic import ForwardSignature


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

    The model is traced in eval mode, and an untracked one is tracked for the export only. It is
    left as it was, but must not be used meanwhile. The program shares the model's weights, and has
    marks of its own. Weights on the meta device give a program without them, to be filled from a
    log. A ``RowDeltaWarning`` names any size that should vary, but that the program will refuse.

    Args:
        model: An unsharded model: eager, quantized, or itself a loaded program.
        args: An example of its positional arguments.
        kwargs: An example of its keyword arguments.
        dynamic_shapes: As for ``torch.export.export``. By default, batch size and id count vary.
        method: What to trace: the name of a method, or a dotted path to a submodule or its method.
        training: Trace each module in the mode that it is in, and so keep dropout on, for example.

    Raises:
        ExportError: The model is sharded, has no embedding table, or cannot be traced.
    """
    check_flag("training", training)
    check_type("model", model, nn.Module, "an nn.Module")
    arguments.check_example(args, kwargs)
    shape_types = dict | tuple | list | ShapesCollection | AdditionalInputs | None
    check_type("dynamic_shapes", dynamic_shapes, shape_types, "as torch.export takes it")

    call = tuple(args), dict(kwargs or {})
    example.register_types(call)
    with prepare.for_export(model, call, method, training) as prepared:
        reads = AttributeReads(prepared.view, training)
        parameters = ForwardSignature(
            overrides.function_of(prepared.view.root, prepared.method), call
        )
        with reads.watching():
            trace, dynamic_dims = _trace(prepared, parameters, call, dynamic_shapes)
            tracer = functools.partial(_trace_example, prepared, parameters)
            refusals = other_branches.set_guards(trace, tracer)
        program = trace.program
        parameters.restore_keywords(program)
        prepared.end_trace()
        constants.rebind_aliases(program)
        constants.check_supplied(program)
        program.constants.update(constants.zeroed_marks(program))
        _describe(program, prepared, parameters, reads)
    _warn(program, prepared, dynamic_dims, refusals)
    return program


def _trace(
    prepared: PreparedModel, parameters: ForwardSignature, call: CallArgs, dynamic_shapes: Any
) -> tuple[TracedProgram, DynamicDims | None]:
    """Trace the model, with fewer dynamic sizes after each failure.

    Returns:
        The trace, and the sizes that were dynamic, or None if ``dynamic_shapes`` chose them.
    """
    args, kwargs = example.off_meta(call, prepared.device)
    call = args, parameters.with_aliases(kwargs)
    dynamic_shapes = parameters.flat_shapes(dynamic_shapes)
    errors: dict[int, Exception] = {}  # by the number of dynamic sizes
    for dynamic_dims in list(DynamicDims) if dynamic_shapes is None else [None]:
        inputs = Example(call, dynamic_dims, dynamic_shapes)
        if inputs.num_dynamic in errors:
            continue
        try:
            trace = _trace_example(prepared, parameters, inputs.call, inputs.shapes)
            if dynamic_dims is not DynamicDims.ALL or not squeezes_a_column(trace.program):
                return trace, dynamic_dims
        except RowDeltaError:
            raise
        except Exception as error:
            if dynamic_dims is None and torch_shapes.is_about_a_dim_of_one(error):
                # torch lets no branch narrow a named Dim, though both sides may be the same.
                unnamed = example.with_unnamed_dims(inputs.shapes, inputs.call)
                with contextlib.suppress(Exception):
                    return _trace_example(prepared, parameters, inputs.call, unnamed), None
            errors[inputs.num_dynamic] = error
    last = errors[min(errors)]  # the least likely to be caused by a dynamic size
    raise failures.export_error(last, prepared.view) from last


def _trace_example(
    prepared: PreparedModel, parameters: ForwardSignature, call: CallArgs, shapes: Any
) -> TracedProgram:
    """Trace one example, if possible so that a permuted batch may be empty."""
    with patches.permuting_empty_batches(jagged_tensor) as permutes:
        try:
            return _run_tracer(prepared, parameters, call, shapes)
        except torch_shapes.DATA_DEPENDENT_ERRORS:
            if not permutes:
                raise
    return _run_tracer(prepared, parameters, call, shapes)  # the model may test for an empty one


def _run_tracer(
    prepared: PreparedModel, parameters: ForwardSignature, call: CallArgs, shapes: Any
) -> TracedProgram:
    model, fake_weights = prepared.view.root, FakeWeights(prepared.device)
    rebuildable = tuple(path for path in manifest.outermost(prepared.manifest.modules) if path)
    trace = functools.partial(
        torch.export.export,
        model,
        *call,
        dynamic_shapes=shapes,
        strict=False,
        preserve_module_call_signature=rebuildable,
    )
    with (
        patches.hiding_partial_graphs(),
        fake_weights.installed(model),
        overrides.as_forward(model, prepared.method, parameters, prepare.BATCH_SIZE_HOOKS),
        torch_shapes.branches() as branches,
    ):
        program = trace()
        if size_guards.squeezed_sizes(program):  # the mode is slow, so only then
            branches.clear()
            with size_guards.SqueezeGuardMode():
                program = trace()
    fake_weights.remove_from(program)
    return TracedProgram(program, branches)


def _describe(
    program: ExportedProgram,
    prepared: PreparedModel,
    parameters: ForwardSignature,
    reads: AttributeReads,
) -> None:
    """Complete the manifest with what the trace has found, and put it in the graph's metadata."""
    state = program.state_dict.items()
    on_meta = {name: constants.identity(t) for name, t in state if constants.lacks_values(t)}
    described = replace(
        prepared.manifest,
        declared=prepared.view.declared_features(),
        calls=manifest.take_module_calls(program),
        graph_digest=manifest.graph_digest(program.graph),
        guards=torch_export.guard_expressions(program),
        positional=parameters.positional,
        has_weights=constants.has_weights(program),
        tied=constants.ties(on_meta),
        attributes=reads.digests(),
    )
    described = input_usage.with_inputs(described, program)
    meta = program.graph_module.meta
    meta["custom"] = {**meta.get("custom", {}), manifest.META_KEY: specs.encode(described)}


def _warn(
    program: ExportedProgram,
    prepared: PreparedModel,
    dims: DynamicDims | None,
    refusals: list[RefusedSizes],
) -> None:
    """Warn of tables that an already exported submodule does not track, and of refused sizes."""
    for omission in prepared.view.omissions:
        warnings.warn(omission, RowDeltaWarning, stacklevel=3)
    if dims is not None and (message := frozen_sizes.warning_for(program, dims)):
        warnings.warn(message, RowDeltaWarning, stacklevel=3)
    for refusal in refusals:
        warnings.warn(refusal.warning(program), RowDeltaWarning, stacklevel=3)
