"""The flows of the ops that join the keys of a batch, reorder them, or take them apart."""

from typing import Any

from torch import Tensor, fx

from rowdelta._compat import torch_export
from rowdelta.ir.analysis.sources import Flow, Sources, of_parts, sources_in

_WORK_WITHIN_ROWS = {"sum", "cumsum"}


def joined(node: fx.Node, tensors: list[Flow], dim: int) -> Flow:
    if dim != 0:
        return Flow(sources_in(tensors))
    examples = [part.meta["val"] for part in torch_export.named_arguments(node)["tensors"]]
    sizes = {_expression(example.numel()) for example in examples}
    return of_parts(map(sources_in, tensors), is_even=len(sizes) == 1)


def permuted(arguments: dict[str, Any]) -> Flow | None:
    """The op behind ``KeyedJaggedTensor.permute``, if its order is a constant."""
    order, num_keys = arguments["permute"].constant, len(arguments["values"].parts or ())
    if order is None or not all(0 <= key < num_keys for key in order):
        return None
    given = [arguments["lengths"], arguments["values"], arguments.get("weights") or Flow()]
    items = tuple(
        of_parts((flow.of_key(key, num_keys) for key in order), flow.is_even) for flow in given
    )
    return Flow(sources_in(items), items=items)


def pooled(arguments: dict[str, Any]) -> Flow:
    keys = arguments["routes"][::3]
    return Flow(frozenset().union(*(lookup_sources(arguments, key) for key in keys)))


def lookup_sources(arguments: dict[str, Any], key: int) -> Sources:
    """What decides the bags of one key, in a call of ``capture`` or ``pooled_lookup``."""
    batch = (arguments.get(name) for name in ("values", "lengths", "per_sample_weights"))
    given = [flow for flow in batch if flow is not None]
    return frozenset().union(*(flow.of_key(key, arguments["num_keys"]) for flow in given))


def taken_apart(node: fx.Node, name: str, whole: Flow, arguments: dict[str, Any]) -> Flow | None:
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
