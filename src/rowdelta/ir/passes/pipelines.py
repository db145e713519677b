"""The rewrites of a graph, in order: when it is loaded, before it first runs, and to compile it.

Loading starts from ``in_place.editable_graph``, to which ``rebuild=True`` first applies
``rebuilt_calls.call_modules``. Each pipeline edits a copy, including the graphs of its regions.
"""

import copy
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from rowdelta import kernels
from rowdelta._compat.torch_export import pytree
from rowdelta.ir.inputs import graph_checks
from rowdelta.ir.inputs.input_sizes import InputLeaf
from rowdelta.ir.passes import (
    assertions,
    fusion,
    in_place,
    jagged_checks,
    peepholes,
    quantized_fusion,
)
from rowdelta.ops import calls, capture, lookup, raw_ids, strides

Pass = Callable[[fx.Graph], None]
_Replacements = Mapping[Any, Callable[..., object]]

FOR_LOAD = (
    jagged_checks.check_bag_offsets,
    jagged_checks.check_jagged_uses,
    jagged_checks.check_inverse_indices,
)


def for_run(
    module: fx.GraphModule, state: Sequence[object], leaves: Sequence[InputLeaf]
) -> fx.GraphModule:
    """Return a copy of the module that runs in Python, and cannot be traced again.

    ``state`` is what the module takes before its inputs, which ``leaves`` describes. Only the
    constants among it are read.
    """
    module = copy.deepcopy(module)
    placeholders = module.graph.find_nodes(op="placeholder")
    inputs = dict(zip(placeholders, state, strict=False))
    request = dict(zip(placeholders[len(placeholders) - len(leaves) :], leaves, strict=True))
    passes = (
        functools.partial(assertions.reword, request),
        peepholes.drop_tracepoints,
        peepholes.read_sizes_at_once,
        in_place.check_bounds_in_place,
        functools.partial(quantized_fusion.fuse, calls.with_subgraph_inputs(module.graph, inputs)),
        fusion.fuse_pooled,
        fusion.fuse_sequences,
        fusion.bypass_dispatcher,
        peepholes.use_bindings,  # last, since the others look for ops
    )
    return _edit(module, passes)


def for_compile(lowering: str, pooled_lookup: Callable[..., Tensor], on_gpu: bool) -> list[Pass]:
    """Return the passes that prepare a graph for AOTInductor.

    Args:
        lowering: As for ``aot_compile``.
        pooled_lookup: The lookup in traceable aten.
        on_gpu: Whether all capture buffers are on a GPU, where Inductor needs Triton anyway.
    """
    checks: _Replacements = {
        graph_checks.check_lengths: graph_checks.lower_check_lengths,
        graph_checks.check_offsets: graph_checks.lower_check_offsets,
        graph_checks.check_inverse: graph_checks.lower_check_inverse,
    }
    if lowering == "ops":
        return [fusion.fuse_pooled, replace_calls(checks)]  # Inductor does well with sequences
    ops: _Replacements = {
        capture.op: kernels.triton.embedded.capture if on_gpu else capture.lower,
        raw_ids.op: kernels.triton.embedded.capture_raw if on_gpu else raw_ids.lower,
        lookup.op: pooled_lookup,
        strides.pad_op: strides.lower_pad,
        strides.example_op: strides.lower_example,
    }
    return [replace_calls({**ops, **checks})]


def for_pickle(module: fx.GraphModule) -> fx.GraphModule:
    """Return a copy of the module that can be unpickled, which torch does by tracing its code."""
    return apply(module, [_start_shapes_with_a_node])


def _start_shapes_with_a_node(graph: fx.Graph) -> None:
    """Turn ``zeros([1, batch])`` into ``zeros([batch * 0 + 1, batch])``.

    torch looks for a traced value only at the start of a list, and otherwise calls the op.
    """
    for node in graph.nodes:
        shape = node.args[0] if node.args else None
        if not isinstance(shape, list) or not shape or not isinstance(shape[0], int):
            continue
        if sizes := [size for size in shape if isinstance(size, fx.Node)]:
            with graph.inserting_before(node):
                zero = graph.call_function(operator.mul, (sizes[0], 0))
                first = graph.call_function(operator.add, (zero, shape[0]))
            node.update_arg(0, [first, *shape[1:]])


def apply(module: fx.GraphModule, passes: Sequence[Pass]) -> fx.GraphModule:
    """Return a copy of the module, with the passes applied to each of its graphs."""
    return _edit(copy.deepcopy(module), passes)


def _edit(module: fx.GraphModule, passes: Sequence[Pass]) -> fx.GraphModule:
    for part in calls.graph_modules(module):
        for rewrite in passes:
            rewrite(part.graph)
        part.recompile()
    return module


def add_checks(module: fx.GraphModule, in_spec: pytree.TreeSpec) -> fx.GraphModule:
    """Apply ``FOR_LOAD`` to a copy of a module that takes ``in_spec``, if it lacks any check."""

    def insertions(root: fx.GraphModule) -> Iterator[fx.Node]:
        for part in calls.graph_modules(root):
            for insert_checks in FOR_LOAD:
                yield from insert_checks(part.graph, in_spec if part is root else None)

    if next(insertions(module), None) is None:
        return module
    module = copy.deepcopy(module)
    list(insertions(module))  # runs the passes to their end
    for part in calls.graph_modules(module):
        part.recompile()
    return module


def replace_calls(replacements: _Replacements) -> Pass:
    """Make a pass that calls these functions in place of these ops and functions."""

    def rewrite(graph: fx.Graph) -> None:
        for node in graph.nodes:
            if node.op == "call_function" and node.target in replacements:
                node.target = replacements[node.target]

    return rewrite


def map_arguments(replace: Callable[[Any], Any]) -> Pass:
    """Make a pass that puts ``replace(value)`` in place of each value that a node is given."""

    def rewrite(graph: fx.Graph) -> None:
        for node in graph.nodes:
            node.args = fx.node.map_aggregate(node.args, replace)
            node.kwargs = fx.node.map_aggregate(node.kwargs, replace)

    return rewrite
