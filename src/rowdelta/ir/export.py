"""``rowdelta.export``: traces a model into a program that goes on tracking its rows."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection

from rowdelta import specs
from rowdelta._compat import torch_export, torch_shapes
from rowdelta._utils.arguments import check_flag, check_type
from rowdelta.errors import ExportError, RowDeltaError, RowDeltaWarning
from rowdelta.ir import arguments
from rowdelta.ir.analysis import input_usage
from rowdelta.ir.pt2 import constants, manifest
from rowdelta.ir.sizes import frozen_sizes, size_guards
from rowdelta.ir.trace import example, overrides, prepare
from rowdelta.ir.trace.attribute_reads import AttributeReads
from rowdelta.ir.trace.example import CallArgs, DynamicDims, Example
from rowdelta.ir.trace.fake_weights import FakeWeights
from rowdelta.ir.trace.prepare import PreparedModel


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
    log. A ``RowDeltaWarning`` names any size that should vary, but that the trace has frozen.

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
        with reads.watching():
            program, dynamic_dims = _trace(prepared, call, dynamic_shapes)
        prepared.end_trace()
        constants.rebind_aliases(program)
        constants.check_supplied(program)
        program.constants.update(constants.zeroed_marks(program))
        _describe(program, prepared, reads)
    _warn(program, prepared, dynamic_dims)
    return program


def _trace(
    prepared: PreparedModel, call: CallArgs, dynamic_shapes: Any
) -> tuple[ExportedProgram, DynamicDims | None]:
    """Trace the model, with fewer dynamic sizes after each failure.

    Returns:
        The program, and the sizes that were dynamic, or None if ``dynamic_shapes`` chose them.
    """
    call = example.off_meta(call, prepared.device)
    failures: dict[int, Exception] = {}  # by the number of dynamic sizes
    for dynamic_dims in list(DynamicDims) if dynamic_shapes is None else [None]:
        inputs = Example(call, dynamic_dims, dynamic_shapes)
        if inputs.num_dynamic in failures:
            continue
        try:
            return _trace_example(prepared, inputs), dynamic_dims
        except RowDeltaError:
            raise
        except Exception as error:
            failures[inputs.num_dynamic] = error
    last = failures[min(failures)]  # the least likely to be caused by a dynamic size
    name = type(prepared.view.root).__name__
    raise ExportError(f"torch.export could not trace {name}: {last}") from last


def _trace_example(prepared: PreparedModel, inputs: Example) -> ExportedProgram:
    model, fake_weights = prepared.view.root, FakeWeights(prepared.device)
    rebuildable = tuple(path for path in manifest.outermost(prepared.manifest.modules) if path)
    trace = functools.partial(
        torch.export.export,
        model,
        inputs.args,
        inputs.kwargs,
        dynamic_shapes=inputs.shapes,
        strict=False,
        preserve_module_call_signature=rebuildable,
    )
    with (
        fake_weights.installed(model),
        overrides.as_forward(model, prepared.method, kept_hooks=prepare.BATCH_SIZE_HOOKS),
        torch_shapes.branches() as branches,
    ):
        program = trace()
        if size_guards.has_dynamic_squeeze(program.graph_module):  # the mode is slow, so only then
            branches.clear()
            with size_guards.SqueezeGuardMode():
                program = trace()
    fake_weights.remove_from(program)
    size_guards.match_branches(program, branches)
    return program


def _describe(program: ExportedProgram, prepared: PreparedModel, reads: AttributeReads) -> None:
    """Complete the manifest with what the trace has found, and put it in the graph's metadata."""
    state = program.state_dict.items()
    on_meta = {name: constants.identity(t) for name, t in state if constants.lacks_values(t)}
    described = replace(
        prepared.manifest,
        declared=prepared.view.declared_features(),
        calls=manifest.take_module_calls(program),
        graph_digest=manifest.graph_digest(program.graph),
        guards=torch_export.guard_expressions(program),
        has_weights=constants.has_weights(program),
        tied=constants.ties(on_meta),
        attributes=reads.digests(),
    )
    described = input_usage.with_inputs(described, program)
    meta = program.graph_module.meta
    meta["custom"] = {**meta.get("custom", {}), manifest.META_KEY: specs.encode(described)}


def _warn(program: ExportedProgram, prepared: PreparedModel, dims: DynamicDims | None) -> None:
    """Warn of tables that an already exported submodule does not track, and of frozen sizes."""
    for omission in prepared.view.omissions:
        warnings.warn(omission, RowDeltaWarning, stacklevel=3)
    if dims is not None and (message := frozen_sizes.warning_for(program, dims)):
        warnings.warn(message, RowDeltaWarning, stacklevel=3)
