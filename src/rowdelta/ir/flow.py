"""Follows the values of a program's inputs through its graph.

Where an op is not understood, its result is taken to depend on all its arguments. So an input may
be said to reach more than it does, but never less.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from rowdelta.ops import calls, lookup
from rowdelta.private import torch_export


class Source(NamedTuple):
    """An input, by its number. Of a feature, its lengths are a source apart from its values."""

    number: int
    is_lengths: bool = False


Sources = frozenset[Source]

# These read no more than the size, dtype or device of this argument.
_READ_NO_VALUES = {
    **dict.fromkeys(("sym_size", "sym_numel", "sym_stride", "sym_storage_offset"), "self"),
    **dict.fromkeys(("zeros_like", "ones_like", "empty_like", "full_like"), "self"),
    **dict.fromkeys(("rand_like", "randn_like", "randint_like"), "self"),
    **dict.fromkeys(("new_zeros", "new_ones", "new_empty", "new_full"), "self"),
    **dict.fromkeys(("expand_as", "view_as", "reshape_as", "type_as"), "other"),
}
_KEEP_ORDER = {
    *("to", "to_copy", "clone", "contiguous", "detach", "detach_", "alias", "lift_fresh_copy"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze"),
}
_WORK_WITHIN_ROWS = {"sum", "cumsum"}
_INDEXING = {
    f"aten::{name}" for name in ("embedding", "index", "index_select", "gather", "take_along_dim")
}
_PERMUTES = ("fbgemm::permute_2D_sparse_data", "fbgemm::permute_2D_sparse_data_input1D")
_RUN_ONCE = {"wrap_with_autocast", "wrap_with_set_grad_enabled", "cond"}


@dataclass(frozen=True)
class Flow:
    """Where the value of a node comes from.

    Attributes:
        sources: The inputs that it was computed from.
        parts: The same for each key, if it holds the keys of a batch one after another.
        is_even: Whether those parts are known to be of one size.
        items: The flows of its items, if it is a list.
        state: The name of the state tensor that it is.
        tables: The weights of the tables that it was computed from as a whole, not by a lookup.
        constant: Its elements, if it is a short list of integers that the program holds.
        written: What in-place ops have put into its memory since. Its views share this set.
    """

    sources: Sources = frozenset()
    parts: tuple[Sources, ...] | None = None
    is_even: bool = False
    items: tuple["Flow", ...] | None = None
    state: str | None = None
    tables: frozenset[str] = frozenset()
    constant: list[int] | None = None
    written: set[Source] = field(default_factory=set)

    def all(self) -> Sources:
        return self.sources | self.written

    def of_key(self, key: int, num_keys: int) -> Sources:
        if self.parts is None or len(self.parts) != num_keys:
            return self.all()
        return self.parts[key] | self.written


def of_parts(parts: Iterable[Sources], is_even: bool) -> Flow:
    parts = tuple(parts)
    return Flow(frozenset().union(*parts), parts, is_even)


def _flows_in(value: Any) -> list[Flow]:
    """In an argument, which may be a list of them, or a constant."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [flow for item in value for flow in _flows_in(item)]
    return [value] if isinstance(value, Flow) else []


def sources_in(value: Any) -> Sources:
    return frozenset().union(*(flow.all() for flow in _flows_in(value)))


def _tables_in(value: Any) -> frozenset[str]:
    return frozenset().union(*(flow.tables for flow in _flows_in(value)))


def is_lookup(node: fx.Node) -> bool:
    """Whether the node's op picks rows of its first argument."""
    return torch_export.op_name(node) in _INDEXING or torch_export.is_embedding_bag(node)


# Called for each op, with a flow in place of each node among its arguments.
Visitor = Callable[[fx.Node, dict[str, Any]], None]


def follow(
    graph: fx.Graph, module: fx.GraphModule, inputs: Sequence[Flow], visit: Visitor
) -> list[Flow]:
    """The flows of a graph's outputs, given those of its inputs. ``module`` has its subgraphs."""
    flows = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        if node.op == "get_attr":
            flows[node] = Flow()
        elif node.op not in ("placeholder", "output"):
            flows[node] = _flow_of(node, module, flows, visit)
    outputs: Any = graph.output_node().args[0]
    if not isinstance(outputs, list | tuple):
        outputs = [outputs]
    return [flows[value] if isinstance(value, fx.Node) else Flow() for value in outputs]


def _flow_of(
    node: fx.Node, module: fx.GraphModule, flows: dict[fx.Node, Flow], visit: Visitor
) -> Flow:
    def resolved(arguments: Any) -> Any:
        flow_of: Any = flows.__getitem__
        return fx.node.map_arg(arguments, flow_of)

    if node.target is operator.getitem:
        whole, index = resolved(node.args)
        if isinstance(whole, Flow) and whole.items is not None:
            return replace(whole.items[index], tables=whole.tables | whole.items[index].tables)
    if any(argument.op == "get_attr" for argument in node.all_input_nodes):
        return _through_subgraphs(node, module, flows, visit)
    name = torch_export.op_name(node)
    if name is None:
        given = resolved([node.args, node.kwargs])
        return Flow(sources_in(given), tables=_tables_in(given))

    arguments = dict(resolved(torch_export.named_arguments(node)))
    visit(node, arguments)
    flow = _of_op(node, name.removeprefix("aten::").lstrip("_"), arguments)
    reads_rows = is_lookup(node) or node.target is lookup.op or node.target in calls.CAPTURE_OPS
    if not reads_rows and not isinstance(node.meta.get("val"), torch.SymInt):
        flow = replace(flow, tables=_tables_in(arguments))
    for target in resolved(torch_export.written_arguments(node)):
        for written in target if isinstance(target, list | tuple) else [target]:
            if isinstance(written, Flow):
                written.written.update(flow.sources)
    first = next(iter(arguments.values()), None)
    if torch_export.returns_a_view(node) and isinstance(first, Flow):
        return _in_memory_of(first, flow)
    return flow


def _in_memory_of(owner: Flow, view: Flow) -> Flow:
    items = None if view.items is None else tuple(_in_memory_of(owner, item) for item in view.items)
    return replace(view, items=items, written=owner.written)


def _of_op(node: fx.Node, name: str, arguments: dict[str, Any]) -> Flow:
    if node.target is lookup.op:
        return _pooled(arguments)
    unread = _READ_NO_VALUES.get(name)
    if unread is not None and not _has_size_from_values(node, unread):
        return Flow(sources_in([value for key, value in arguments.items() if key != unread]))
    if name in ("cat", "concat", "concatenate", "stack"):
        return _joined(node, arguments["tensors"], arguments.get("dim", 0))
    if name in _PERMUTES and (permuted := _permuted(arguments)):
        return permuted
    whole = arguments.get("self")
    if isinstance(whole, Flow) and name in _KEEP_ORDER:
        sizes = sources_in([value for value in arguments.values() if isinstance(value, list)])
        if not sizes:
            parts = whole.parts and tuple(part | whole.written for part in whole.parts)
            return replace(whole, sources=whole.all(), parts=parts, written=set())
    if isinstance(whole, Flow) and whole.parts and not whole.written:
        by_key = _by_key(node, name, whole, arguments)
        if by_key is not None:
            return by_key
    return Flow(sources_in(arguments))


def _joined(node: fx.Node, tensors: list[Flow], dim: int) -> Flow:
    if dim != 0:
        return Flow(sources_in(tensors))
    examples = [part.meta["val"] for part in torch_export.named_arguments(node)["tensors"]]
    sizes = {_expression(example.numel()) for example in examples}
    return of_parts(map(sources_in, tensors), is_even=len(sizes) == 1)


def _permuted(arguments: dict[str, Any]) -> Flow | None:
    """The op behind ``KeyedJaggedTensor.permute``, if its order is a constant."""
    order, num_keys = arguments["permute"].constant, len(arguments["values"].parts or ())
    if order is None or not all(0 <= key < num_keys for key in order):
        return None
    given = [arguments["lengths"], arguments["values"], arguments.get("weights") or Flow()]
    items = tuple(
        of_parts((flow.of_key(key, num_keys) for key in order), flow.is_even) for flow in given
    )
    return Flow(sources_in(items), items=items)


def _has_size_from_values(node: fx.Node, argument: str) -> bool:
    example = torch_export.named_arguments(node)[argument].meta.get("val")
    return not isinstance(example, Tensor) or bool(free_unbacked_symbols(example))


def _pooled(arguments: dict[str, Any]) -> Flow:
    keys = arguments["routes"][::3]
    return Flow(frozenset().union(*(lookup_sources(arguments, key) for key in keys)))


def lookup_sources(arguments: dict[str, Any], key: int) -> Sources:
    """What decides the bags of one key, in a call of ``capture`` or ``pooled_lookup``."""
    batch = (arguments.get(name) for name in ("values", "lengths", "per_sample_weights"))
    given = [flow for flow in batch if flow is not None]
    return frozenset().union(*(flow.of_key(key, arguments["num_keys"]) for flow in given))


def _by_key(node: fx.Node, name: str, whole: Flow, arguments: dict[str, Any]) -> Flow | None:
    """For the ways in which TorchRec takes the keys of a batch apart."""
    parts, given = whole.parts or (), torch_export.named_arguments(node)
    example = given["self"].meta.get("val")
    if not isinstance(example, Tensor) or not example.dim():
        return None
    dim = arguments.get("dim", 0)
    has_a_row_per_key = whole.is_even and _expression(example.shape[0]) == len(parts)
    if name in _WORK_WITHIN_ROWS and has_a_row_per_key and example.dim() == 2:
        return of_parts(parts, is_even=True) if dim in (1, -1, [1], [-1]) else None
    if dim != 0:
        return None
    if name == "select" and has_a_row_per_key and isinstance(arguments["index"], int):
        return Flow(parts[arguments["index"]])
    if name == "unbind" and has_a_row_per_key:
        return _listing(parts)
    if name == "split_with_sizes":
        sizes = [sources_in(size) for size in arguments["split_sizes"]]
        return _listing(parts) if list(map(_numbers, sizes)) == list(map(_numbers, parts)) else None
    if name == "narrow" and sources_in(arguments["length"]):
        return _by_lengths(parts, sources_in(arguments["start"]), sources_in(arguments["length"]))
    if name == "narrow" and whole.is_even:
        return _even_share(parts, example, given)
    return None


def _numbers(sources: Sources) -> set[int]:
    return {source.number for source in sources}


def _listing(parts: tuple[Sources, ...]) -> Flow:
    return Flow(frozenset().union(*parts), items=tuple(map(Flow, parts)))


def _by_lengths(parts: tuple[Sources, ...], start: Sources, length: Sources) -> Flow | None:
    """The values of some keys are as many as their lengths add up to, and follow the others'."""
    keys = [key for key, part in enumerate(parts) if _numbers(part) & _numbers(length)]
    has_its_own_start = bool(keys) and bool(start) == (keys[0] > 0)
    if not has_its_own_start or not all(source.is_lengths for source in length):
        return None
    return of_parts((parts[key] for key in keys), is_even=False)


def _even_share(parts: tuple[Sources, ...], whole: Tensor, given: dict[str, Any]) -> Flow | None:
    start, length = (_expression(given[name]) for name in ("start", "length"))
    if length != _expression(whole.shape[0] // len(parts)):
        return None
    return next((Flow(part) for key, part in enumerate(parts) if start == key * length), None)


def _expression(size: Any) -> Any:
    """A size in a form that can be compared without adding a guard."""
    if isinstance(size, fx.Node):
        size = size.meta.get("val")
    return size.node.expr if hasattr(size, "node") else size


def _through_subgraphs(
    node: fx.Node, module: fx.GraphModule, flows: dict[fx.Node, Flow], visit: Visitor
) -> Flow:
    """A region or a branch takes the node's last arguments. A loop may mix all that it is given."""
    arguments: list[Any] = []
    fx.node.map_aggregate(node.args, arguments.append)
    nodes = [argument for argument in arguments if isinstance(argument, fx.Node)]
    attributes = [operator.attrgetter(str(n.target))(module) for n in nodes if n.op == "get_attr"]
    given = [flows[value] if isinstance(value, fx.Node) else Flow() for value in arguments]
    everything = sources_in(given)
    runs_once = getattr(node.target, "__name__", None) in _RUN_ONCE

    results = []
    condition: Sources = frozenset()
    for inner in attributes:
        if not isinstance(inner, fx.GraphModule):
            continue
        first = len(given) - len(inner.graph.find_nodes(op="placeholder"))
        if first < 0:
            return Flow(everything)
        condition, operands = sources_in(given[:first]), given[first:]
        if not runs_once:
            operands = [
                Flow(everything, state=operand.state, tables=operand.tables) for operand in operands
            ]
        results.append(follow(inner.graph, inner, operands, visit))
    if not runs_once or not results:
        return Flow(everything, tables=_tables_in(results))
    if len(results) == 1:
        return Flow(sources_in(results), items=tuple(results[0]))
    branches = zip(*results, strict=True)
    items = tuple(
        Flow(condition | sources_in(values), tables=_tables_in(values)) for values in branches
    )
    return Flow(sources_in(items), items=items)
