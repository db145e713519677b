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

from rowdelta._compat import torch_export
from rowdelta.ops import calls, lookup

# For each of these ops, the argument of which it reads only the size, dtype or device.
READ_NO_VALUES = {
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
_INDEXING = {
    f"aten::{name}" for name in ("embedding", "index", "index_select", "gather", "take_along_dim")
}
_PERMUTES = ("fbgemm::permute_2D_sparse_data", "fbgemm::permute_2D_sparse_data_input1D")
_RUN_ONCE = {"wrap_with_autocast", "wrap_with_set_grad_enabled", "cond"}
_WORK_WITHIN_ROWS = {"sum", "cumsum"}

# Called for each op, with a Provenance in place of each node among its arguments.
Visitor = Callable[[fx.Node, dict[str, Any]], None]


class InputRef(NamedTuple):
    """An input of a program, by its number. A feature's lengths count apart from its values."""

    number: int
    is_lengths: bool = False


InputRefs = frozenset[InputRef]


@dataclass(frozen=True)
class Provenance:
    """Where the value of a node comes from.

    Attributes:
        sources: The inputs that the value was computed from.
        parts: The inputs of each key, if the value holds the keys of a batch one after another.
        is_even: Whether those parts are known to be of one size.
        items: The provenance of each item, if the value is a list.
        state: The name of the state tensor, if the value is one.
        tables: The table weights that the value was computed from as a whole, not by a lookup.
        constant: The elements, if the value is a short list of integers that the program holds.
        written: The inputs that in-place ops have since written into it. Its views share this set.
    """

    sources: InputRefs = frozenset()
    parts: tuple[InputRefs, ...] | None = None
    is_even: bool = False
    items: tuple["Provenance", ...] | None = None
    state: str | None = None
    tables: frozenset[str] = frozenset()
    constant: list[int] | None = None
    written: set[InputRef] = field(default_factory=set)

    def all(self) -> InputRefs:
        return self.sources | self.written

    def of_key(self, key: int, num_keys: int) -> InputRefs:
        if self.parts is None or len(self.parts) != num_keys:
            return self.all()
        return self.parts[key] | self.written


def of_parts(parts: Iterable[InputRefs], is_even: bool) -> Provenance:
    parts = tuple(parts)
    return Provenance(frozenset().union(*parts), parts, is_even)


def _flatten(value: Any) -> list[Provenance]:
    """Return each Provenance in an argument, which may be a container or a constant."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [found for item in value for found in _flatten(item)]
    return [value] if isinstance(value, Provenance) else []


def sources_in(value: Any) -> InputRefs:
    return frozenset().union(*(found.all() for found in _flatten(value)))


def tables_in(value: Any) -> frozenset[str]:
    return frozenset().union(*(found.tables for found in _flatten(value)))


def is_lookup(node: fx.Node) -> bool:
    """Return whether the node's op picks rows of its first argument."""
    return torch_export.op_name(node) in _INDEXING or torch_export.is_embedding_bag(node)


def lookup_sources(arguments: dict[str, Any], key: int) -> InputRefs:
    """Return the inputs that decide one key's bags, in a ``capture`` or a ``pooled_lookup``."""
    batch = (arguments.get(name) for name in ("values", "lengths", "per_sample_weights"))
    given = [tensor for tensor in batch if tensor is not None]
    return frozenset().union(*(tensor.of_key(key, arguments["num_keys"]) for tensor in given))


def follow(
    graph: fx.Graph, module: fx.GraphModule, inputs: Sequence[Provenance], visit: Visitor
) -> list[Provenance]:
    """Return the provenance of a graph's outputs, given that of its inputs."""
    known = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        if node.op == "get_attr":
            known[node] = Provenance()
        elif node.op not in ("placeholder", "output"):
            known[node] = _of_node(node, module, known, visit)
    outputs: Any = graph.output_node().args[0]
    if not isinstance(outputs, list | tuple):
        outputs = [outputs]
    return [known[value] if isinstance(value, fx.Node) else Provenance() for value in outputs]


def _of_node(
    node: fx.Node, module: fx.GraphModule, known: dict[fx.Node, Provenance], visit: Visitor
) -> Provenance:
    def resolved(arguments: Any) -> Any:
        look_up: Any = known.__getitem__
        return fx.node.map_arg(arguments, look_up)

    if node.target is operator.getitem:
        whole, index = resolved(node.args)
        if isinstance(whole, Provenance) and whole.items is not None:
            return replace(whole.items[index], tables=whole.tables | whole.items[index].tables)
    if any(argument.op == "get_attr" for argument in node.all_input_nodes):
        return _through_subgraphs(node, module, known, visit)
    name = torch_export.op_name(node)
    if name is None:
        given = resolved([node.args, node.kwargs])
        return Provenance(sources_in(given), tables=tables_in(given))

    arguments = dict(resolved(torch_export.named_arguments(node)))
    visit(node, arguments)
    result = _of_op(node, name.removeprefix("aten::").lstrip("_"), arguments)
    reads_rows = is_lookup(node) or node.target is lookup.op or node.target in calls.CAPTURE_OPS
    if not reads_rows and not isinstance(node.meta.get("val"), torch.SymInt):
        result = replace(result, tables=tables_in(arguments))
    for target in resolved(torch_export.written_arguments(node)):
        for written in target if isinstance(target, list | tuple) else [target]:
            if isinstance(written, Provenance):
                written.written.update(result.sources)
    first = next(iter(arguments.values()), None)
    if torch_export.returns_a_view(node) and isinstance(first, Provenance):
        return _as_view_of(first, result)
    return result


def _as_view_of(owner: Provenance, view: Provenance) -> Provenance:
    items = None if view.items is None else tuple(_as_view_of(owner, item) for item in view.items)
    return replace(view, items=items, written=owner.written)


def _of_op(node: fx.Node, name: str, arguments: dict[str, Any]) -> Provenance:
    if node.target is lookup.op:
        keys = arguments["routes"][::3]
        return Provenance(frozenset().union(*(lookup_sources(arguments, key) for key in keys)))
    unread = READ_NO_VALUES.get(name)
    if unread is not None and not _has_size_from_values(node, unread):
        return Provenance(sources_in([value for key, value in arguments.items() if key != unread]))
    if name in ("cat", "concat", "concatenate", "stack"):
        return _joined(node, arguments["tensors"], arguments.get("dim", 0))
    if name in _PERMUTES and (permuted := _permuted(arguments)):
        return permuted
    whole = arguments.get("self")
    if isinstance(whole, Provenance) and name in _KEEP_ORDER:
        sizes = sources_in([value for value in arguments.values() if isinstance(value, list)])
        if not sizes:
            parts = whole.parts and tuple(part | whole.written for part in whole.parts)
            return replace(whole, sources=whole.all(), parts=parts, written=set())
    if isinstance(whole, Provenance) and whole.parts and not whole.written:
        by_key = _taken_apart(node, name, whole, arguments)
        if by_key is not None:
            return by_key
    return Provenance(sources_in(arguments))


def _has_size_from_values(node: fx.Node, argument: str) -> bool:
    example = torch_export.named_arguments(node)[argument].meta.get("val")
    return not isinstance(example, Tensor) or bool(free_unbacked_symbols(example))


def _through_subgraphs(
    node: fx.Node, module: fx.GraphModule, known: dict[fx.Node, Provenance], visit: Visitor
) -> Provenance:
    """Follow the values through a node that runs subgraphs.

    A region or a branch takes the node's last arguments. A loop may mix all that it is given.
    """
    arguments: list[Any] = []
    fx.node.map_aggregate(node.args, arguments.append)
    nodes = [argument for argument in arguments if isinstance(argument, fx.Node)]
    attributes = [operator.attrgetter(str(n.target))(module) for n in nodes if n.op == "get_attr"]
    given = [known[value] if isinstance(value, fx.Node) else Provenance() for value in arguments]
    everything = sources_in(given)
    runs_once = getattr(node.target, "__name__", None) in _RUN_ONCE

    results = []
    condition: InputRefs = frozenset()
    for inner in attributes:
        if not isinstance(inner, fx.GraphModule):
            continue
        first = len(given) - len(inner.graph.find_nodes(op="placeholder"))
        if first < 0:
            return Provenance(everything)
        condition, operands = sources_in(given[:first]), given[first:]
        if not runs_once:
            operands = [
                Provenance(everything, state=operand.state, tables=operand.tables)
                for operand in operands
            ]
        results.append(follow(inner.graph, inner, operands, visit))
    if not runs_once or not results:
        return Provenance(everything, tables=tables_in(results))
    if len(results) == 1:
        return Provenance(sources_in(results), items=tuple(results[0]))
    branches = zip(*results, strict=True)
    items = tuple(
        Provenance(condition | sources_in(values), tables=tables_in(values)) for values in branches
    )
    return Provenance(sources_in(items), items=items)


# The ops that join the keys of a batch, reorder them, or take them apart.


def _joined(node: fx.Node, tensors: list[Provenance], dim: int) -> Provenance:
    if dim != 0:
        return Provenance(sources_in(tensors))
    examples = [part.meta["val"] for part in torch_export.named_arguments(node)["tensors"]]
    sizes = {_expression(example.numel()) for example in examples}
    return of_parts(map(sources_in, tensors), is_even=len(sizes) == 1)


def _permuted(arguments: dict[str, Any]) -> Provenance | None:
    """Follow the op behind ``KeyedJaggedTensor.permute``. Return None if the order is unknown."""
    order, num_keys = arguments["permute"].constant, len(arguments["values"].parts or ())
    if order is None or not all(0 <= key < num_keys for key in order):
        return None
    given = [arguments["lengths"], arguments["values"], arguments.get("weights") or Provenance()]
    items = tuple(
        of_parts((tensor.of_key(key, num_keys) for key in order), tensor.is_even)
        for tensor in given
    )
    return Provenance(sources_in(items), items=items)


def _taken_apart(
    node: fx.Node, name: str, whole: Provenance, arguments: dict[str, Any]
) -> Provenance | None:
    """Follow an op with which TorchRec splits a batch by key. Return None for any other op."""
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
        return Provenance(parts[arguments["index"]])
    if name == "unbind" and has_a_row_per_key:
        return _as_list(parts)
    if name == "split_with_sizes":
        sizes = [sources_in(size) for size in arguments["split_sizes"]]
        return _as_list(parts) if list(map(_numbers, sizes)) == list(map(_numbers, parts)) else None
    if name == "narrow" and sources_in(arguments["length"]):
        return _by_lengths(parts, sources_in(arguments["start"]), sources_in(arguments["length"]))
    if name == "narrow" and whole.is_even:
        return _even_share(parts, example, given)
    return None


def _numbers(sources: InputRefs) -> set[int]:
    return {source.number for source in sources}


def _as_list(parts: tuple[InputRefs, ...]) -> Provenance:
    return Provenance(frozenset().union(*parts), items=tuple(map(Provenance, parts)))


def _by_lengths(
    parts: tuple[InputRefs, ...], start: InputRefs, length: InputRefs
) -> Provenance | None:
    """Follow a ``narrow`` to the keys whose lengths add up to its ``length``, if there are such."""
    keys = [key for key, part in enumerate(parts) if _numbers(part) & _numbers(length)]
    has_its_own_start = bool(keys) and bool(start) == (keys[0] > 0)
    if not has_its_own_start or not all(source.is_lengths for source in length):
        return None
    return of_parts((parts[key] for key in keys), is_even=False)


def _even_share(
    parts: tuple[InputRefs, ...], whole: Tensor, given: dict[str, Any]
) -> Provenance | None:
    start, length = (_expression(given[name]) for name in ("start", "length"))
    if length != _expression(whole.shape[0] // len(parts)):
        return None
    return next((Provenance(part) for key, part in enumerate(parts) if start == key * length), None)


def _expression(size: Any) -> Any:
    """Return a size in a form that can be compared without adding a guard."""
    if isinstance(size, fx.Node):
        size = size.meta.get("val")
    return size.node.expr if hasattr(size, "node") else size
