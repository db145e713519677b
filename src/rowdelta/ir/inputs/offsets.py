"""Checks the offsets that a graph passes to ``embedding_bag`` or FBGEMM, which trust them.

They are plain tensors that the model may have computed, so the check is a node of the graph.
Pickles of programs name this module.
"""

import torch
from torch import Tensor, fx

from rowdelta._compat import torch_export
from rowdelta.errors import ArgumentError
from rowdelta.ir.inputs import malformed
from rowdelta.ops import bags, calls, capture

_NAME = "an EmbeddingBag's input"


def checked(
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    closed: bool,
    counts: Tensor | None,
    name: str = _NAME,
) -> Tensor:
    """Offsets that are safe to index with.

    Args:
        ids: What the offsets point into.
        offsets: Where each bag begins.
        weights: One for each id.
        closed: Whether the last offset is the end of the last bag.
        counts: Where a malformed batch is counted, off the CPU.
        name: What an error calls the batch.
    """
    if isinstance(offsets, fx.Proxy):  # unpickling traces the graph again
        arguments = (ids, offsets, weights, closed, counts, name)
        return offsets.tracer.create_proxy("call_function", checked, arguments, {})
    if torch.compiler.is_compiling():
        return offsets
    bags.require_indices(offsets, f"the offsets of {name}")
    if closed and not len(offsets):
        raise ArgumentError(f"{name} has no offsets, but include_last_offset needs one")
    num_bags = len(offsets) - 1 if closed else len(offsets)
    bags.require_batch(num_bags, 1, len(ids), name)
    if weights is not None and weights.shape[:1] != ids.shape[:1]:
        raise ArgumentError(f"{name} has {len(ids)} values, but {weights.numel()} weights")
    if not offsets.is_cpu:
        return _clamped(ids, offsets, closed, counts)
    bags.check_offsets(offsets, len(ids), name, closed=closed)
    return offsets


def lower(
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    closed: bool,
    counts: Tensor | None,
    name: str = _NAME,
) -> Tensor:
    """``checked`` in traceable aten."""
    if not offsets.is_cpu:
        return _clamped(ids, offsets, closed, counts)
    clamped = bags.clamp_offsets(offsets, ids.shape[0], closed=closed)
    # As tensors: the tracer would take a condition on sizes to hold, as it does for the example.
    num_ids = offsets.new_full((), ids.shape[0])
    num_bags = offsets.new_full((), offsets.shape[0] - 1 if closed else offsets.shape[0])
    fits = (clamped == offsets).all() & (num_bags >= num_ids.clamp(max=1))
    message = f"{ArgumentError.__name__}: {name} has offsets that do not fit its values"
    torch_export.assert_in_graph(fits, message)
    return clamped * fits  # so that the lookup is scheduled after the check


def _clamped(ids: Tensor, offsets: Tensor, closed: bool, counts: Tensor | None) -> Tensor:
    clamped = bags.clamp_offsets(offsets, ids.shape[0], closed=closed)
    malformed.note((clamped != offsets).any(), counts)
    return clamped


def needs_check(node: fx.Node) -> bool:
    """Whether the node is an ``embedding_bag`` whose offsets could be anything."""
    if not torch_export.is_embedding_bag(node):
        return False
    source = torch_export.named_arguments(node)["offsets"].target
    made_for_rows_of_a_matrix = source is torch.ops.aten.arange.start_step
    return source is not checked and not made_for_rows_of_a_matrix


def insert_check(node: fx.Node) -> None:
    """Put ``checked`` in front of the node, if it needs that."""
    if not needs_check(node):
        return
    given = torch_export.named_arguments(node)
    ids, offsets = given["indices"], given["offsets"]
    weights, closed = given.get("per_sample_weights"), given.get("include_last_offset", False)
    with node.graph.inserting_before(node):
        check = node.graph.call_function(checked, (ids, offsets, weights, closed, _counts_of(ids)))
    node.update_arg(2, check)


def _counts_of(ids: fx.Node) -> fx.Node | None:
    for call in calls.capture_calls(ids.graph):
        if call.op is capture.op and call.arguments["values"] is ids:
            return call.arguments["counts"]
    return None
