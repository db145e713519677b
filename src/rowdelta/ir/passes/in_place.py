"""Turns an exported graph into one that writes to its state, instead of returning new values."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from rowdelta._compat import torch_export
from rowdelta.errors import ExportError
from rowdelta.ops import calls

STATE = "rowdelta_state"  # in a placeholder's meta: the name of the tensor or module that it takes
_USER_OUTPUTS = (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT)


def editable_graph(program: ExportedProgram) -> fx.Graph:
    """Copy the graph, making it mutate its buffers in place and return only the user's outputs."""
    graph = fx.Graph()  # a deep copy would remember export's tracer, which cannot be unpickled
    graph.output(graph.graph_copy(program.graph, {}))
    signature = program.graph_signature
    inputs = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind in (InputKind.TOKEN, InputKind.CUSTOM_OBJ):
            raise ExportError(
                f"programs with a {spec.kind.name} input ({node.name}) are not supported"
            )
        if spec.kind != InputKind.USER_INPUT:
            node.meta[STATE] = spec.target
        inputs[spec.target or node.name] = node
    calls.make_in_place(graph)

    output, results = graph.output_node(), []
    values: Any = output.args[0]
    for value, out in zip(values, signature.output_specs, strict=True):
        if out.kind in _USER_OUTPUTS:
            results.append(value)
            continue
        target = inputs[str(out.target)]  # the buffer or input whose new value this is
        if value is not target:
            with graph.inserting_before(output):
                graph.call_function(_overwrite, (target, value))
    output.args = (tuple(results),)
    return graph


def check_bounds_in_place(graph: fx.Graph) -> None:
    """Undo the functionalization of FBGEMM's bounds check, which clones the ids on every call."""
    op = torch.ops.fbgemm.bounds_check_indices.default
    for node in list(graph.nodes):
        is_wrapped = torch_export.is_functional_wrapper(node) and node.args[0] is op
        if is_wrapped and torch_export.mutates_whole_tensors(node):
            calls.unwrap(node, op)
    for node in graph.find_nodes(op="call_function", target=_overwrite):
        if node.args[0] is node.args[1]:
            graph.erase_node(node)


def written_by(node: fx.Node) -> list[Any]:
    """Return the arguments that a node of an ``editable_graph`` may write to."""
    return [node.args[0]] if node.target is _overwrite else torch_export.written_arguments(node)


@fx.node.has_side_effect
def _overwrite(target: Tensor, value: Tensor) -> None:
    with torch.no_grad():
        target.copy_(value)
