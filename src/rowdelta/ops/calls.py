"""Finds the calls of the capture ops in an exported graph."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from torch import fx, nn
from torch.export import ExportedProgram

from rowdelta import specs
from rowdelta._compat import torch_export
from rowdelta._compat.torch_export import OpOverload
from rowdelta.errors import ExportError
from rowdelta.ops import capture, raw_ids

_T = TypeVar("_T")

CAPTURE_OPS = (capture.op, raw_ids.op)


class CaptureCall(NamedTuple):
    """A call of a capture op, with its arguments by name."""

    node: fx.Node
    op: OpOverload
    arguments: dict[str, Any]


def graph_modules(module: nn.Module) -> Iterator[fx.GraphModule]:
    """Yield ``module``'s graphs, including the subgraphs of autocast and grad-mode regions."""
    return (part for part in module.modules() if isinstance(part, fx.GraphModule))


def capture_calls(graph: fx.Graph) -> Iterator[CaptureCall]:
    """Yield the calls of capture ops, both direct and wrapped by ``run_decompositions``."""
    for node in graph.nodes:
        op = node.args[0] if torch_export.is_functional_wrapper(node) else node.target
        if op in CAPTURE_OPS:
            yield CaptureCall(node, op, _arguments(node, op))


def described_marks(graph: fx.Graph) -> Iterator[tuple[fx.Node, specs.CollectionSpec]]:
    """Yield, for each call of ``capture``, the node that supplies its marks, and its description.

    That includes the calls in subgraphs, such as a ``no_grad`` region or a branch of ``cond``.
    """
    for call in capture_calls(graph):
        if call.op is capture.op:
            spec = specs.decode(call.arguments["description"], specs.CollectionSpec, "a capture op")
            yield _origin(call.arguments["marks"]), spec
    for node in graph.nodes:
        for subgraph, given in _subgraphs(node):
            for marks, spec in described_marks(subgraph):
                outer = given.get(marks)
                yield _origin(outer) if isinstance(outer, fx.Node) else node, spec


def described_buffers(program: ExportedProgram) -> list[tuple[str, specs.CollectionSpec]]:
    """List the name and description of each marks buffer that the program captures into."""
    buffers = program.graph_signature.inputs_to_buffers
    captures = list(described_marks(program.graph))
    found = [(buffers[marks.name], spec) for marks, spec in captures if marks.name in buffers]
    for marks, spec in captures:
        if marks.name not in buffers and all(spec != known for _, known in found):
            fqns = [specs.join(spec.path, table.key) for table in spec.tables]
            raise ExportError(
                f"the program records the lookups of {fqns} in none of its buffers, where "
                "nothing could read them. Export the model with rowdelta.export."
            )
    return found


def make_in_place(graph: fx.Graph) -> None:
    """Undo the functionalization of capture ops, which clones the marks on every call."""
    for node, op, _ in list(capture_calls(graph)):
        if node.target is not op:
            unwrap(node, op)


def unwrap(node: fx.Node, op: OpOverload) -> None:
    """Replace a functional wrapper with a call of its op, which returns nothing."""
    graph = node.graph
    with graph.inserting_before(node):
        direct = graph.call_function(op, tuple(_arguments(node, op).values()))
    direct.meta = {**node.meta, "val": None}
    for result in list(node.users):
        result.replace_all_uses_with(_before_mutation(result))
        graph.erase_node(result)
    graph.erase_node(node)


def with_subgraph_inputs(graph: fx.Graph, values: Mapping[fx.Node, _T]) -> dict[fx.Node, _T]:
    """Extend the values of some nodes to the inputs of each subgraph that is given them."""
    found = dict(values)
    for node in graph.nodes:
        for subgraph, given in _subgraphs(node):
            inner = {name: values[outer] for name, outer in given.items() if outer in values}
            found |= with_subgraph_inputs(subgraph, inner)
    return found


def _arguments(node: fx.Node, op: OpOverload) -> dict[str, Any]:
    names = torch_export.argument_names(op)
    given: Any = torch_export.named_arguments(node) if node.target is op else dict(node.kwargs)
    for name in names:
        keyword = torch_export.base_index_keyword(name)
        if keyword in given:
            index = given[keyword]
            given[name] = None if index is None else given[torch_export.BASES][index]
    return {name: given[name] for name in names}


def _subgraphs(node: fx.Node) -> Iterator[tuple[fx.Graph, dict[fx.Node, Any]]]:
    """Yield each graph that a higher-order op runs, with a map from its inputs to the operands."""
    if node.op != "call_function":
        return
    arguments: list[Any] = []
    for argument in node.args:
        arguments += argument if isinstance(argument, tuple | list) else [argument]
    for argument in arguments:
        if not isinstance(argument, fx.Node) or argument.op != "get_attr":
            continue
        attribute = operator.attrgetter(str(argument.target))(node.graph.owning_module)
        if isinstance(attribute, fx.GraphModule):
            inputs = attribute.graph.find_nodes(op="placeholder")
            # Each such op takes its operands last.
            yield attribute.graph, dict(zip(reversed(inputs), reversed(arguments), strict=False))


def _origin(buffer: fx.Node) -> fx.Node:
    """Follow a buffer back through functionalized capture calls, to the node that supplied it."""
    while buffer.target is operator.getitem:
        if not torch_export.is_functional_wrapper(buffer.all_input_nodes[0]):
            break
        buffer = _before_mutation(buffer)
    return buffer


def _before_mutation(result: fx.Node) -> fx.Node:
    """Find the input of a functional wrapper whose new value is the wrapper's output ``result``."""
    item: Any = result.args
    wrapper, index = item
    if torch_export.BASES in wrapper.kwargs:
        mutated = wrapper.kwargs[torch_export.BASES]
    else:  # both capture ops mutate their first two arguments
        names = torch_export.argument_names(wrapper.args[0])
        mutated = [wrapper.kwargs[name] for name in names[:2]]
    return mutated[index - 1]  # the op's own result comes first
