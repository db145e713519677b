"""Checks that run as nodes of a graph, on lengths, offsets and indices that the model computes.

No check of the request covers such tensors, and torch and FBGEMM index with them unchecked. Each
check returns the tensor to use from then on. On the CPU it raises for a fault. On another device it
clamps the tensor, and adds the batch to ``counts``, the collection's counters; see ``malformed``.
Its ``lower_`` counterpart does the same in traceable aten, for a compiled package.

Pickled graphs call the checks by name, and unpickling traces them again with an ``fx.Proxy``.
"""

import torch
from torch import Tensor, fx

from rowdelta._compat import torch_export
from rowdelta.errors import ArgumentError
from rowdelta.ir.inputs import jagged, malformed
from rowdelta.ops import bags

# What error messages call the batch.
JAGGED_NAME = "a jagged tensor made in forward"
_BAG_NAME = "an EmbeddingBag's input"


def check_lengths(
    values: Tensor, lengths: Tensor, weights: Tensor | None, num_keys: int, counts: Tensor | None
) -> Tensor:
    """Return lengths of any shape, whose bags ``num_keys`` keys share, safe to index with."""
    if isinstance(lengths, fx.Proxy):
        arguments = (values, lengths, weights, num_keys, counts)
        return lengths.tracer.create_proxy("call_function", check_lengths, arguments, {})
    if torch.compiler.is_compiling():
        return lengths
    flat, num_values = lengths.reshape(-1), values.shape[0]
    bags.require_indices(flat, f"the lengths of {JAGGED_NAME}")
    bags.require_batch(flat.shape[0], num_keys, num_values, JAGGED_NAME)
    if weights is not None:
        jagged.require_weights(values, weights, JAGGED_NAME)
    if not lengths.is_cpu:
        return _clamp_lengths(values, lengths, counts)
    bags.check_lengths(flat, 1, num_values, JAGGED_NAME)
    return lengths


def lower_check_lengths(
    values: Tensor, lengths: Tensor, weights: Tensor | None, num_keys: int, counts: Tensor | None
) -> Tensor:
    if weights is not None:  # a condition on sizes becomes a guard of the package
        torch_export.assume(weights.shape[0] == values.shape[0])
    if not lengths.is_cpu:
        return _clamp_lengths(values, lengths, counts)
    fits = ~bags.is_malformed(lengths, values.shape[0])
    malformed.assert_in_graph(fits, f"{JAGGED_NAME} has lengths that do not fit its values")
    return lengths * fits  # so that what indexes with them is scheduled after the check


def _clamp_lengths(values: Tensor, lengths: Tensor, counts: Tensor | None) -> Tensor:
    clamped, flag = bags.clamp_and_check(lengths.reshape(-1), values.shape[0])
    malformed.report(flag, counts)
    return clamped.view_as(lengths)


def check_offsets(
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    closed: bool,
    counts: Tensor | None,
    name: str = _BAG_NAME,
) -> Tensor:
    """Return offsets that are safe to index with. If ``closed``, the last ends the last bag."""
    if isinstance(offsets, fx.Proxy):
        arguments = (ids, offsets, weights, closed, counts, name)
        return offsets.tracer.create_proxy("call_function", check_offsets, arguments, {})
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
        return _clamp_offsets(ids, offsets, closed, counts)
    bags.check_offsets(offsets, len(ids), name, closed=closed)
    return offsets


def lower_check_offsets(
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    closed: bool,
    counts: Tensor | None,
    name: str = _BAG_NAME,
) -> Tensor:
    if not offsets.is_cpu:
        return _clamp_offsets(ids, offsets, closed, counts)
    clamped = bags.clamp_offsets(offsets, ids.shape[0], closed=closed)
    # Sizes are compared as tensors: the tracer would assume whatever holds for the example.
    num_ids = offsets.new_full((), ids.shape[0])
    num_bags = offsets.new_full((), offsets.shape[0] - 1 if closed else offsets.shape[0])
    fits = (clamped == offsets).all() & (num_bags >= num_ids.clamp(max=1))
    malformed.assert_in_graph(fits, f"{name} has offsets that do not fit its values")
    return clamped * fits  # so that the lookup is scheduled after the check


def _clamp_offsets(ids: Tensor, offsets: Tensor, closed: bool, counts: Tensor | None) -> Tensor:
    clamped = bags.clamp_offsets(offsets, ids.shape[0], closed=closed)
    malformed.report((clamped != offsets).any(), counts)
    return clamped


def check_inverse(chosen: Tensor, given: Tensor, keys: list[int], counts: Tensor) -> Tensor:
    """Report a malformed batch if ``example_bags`` clamped the ``given`` indices to ``chosen``."""
    if isinstance(chosen, fx.Proxy):
        arguments = (chosen, given, keys, counts)
        return chosen.tracer.create_proxy("call_function", check_inverse, arguments, {})
    if torch.compiler.is_compiling():
        return chosen
    return lower_check_inverse(chosen, given, keys, counts)


def lower_check_inverse(chosen: Tensor, given: Tensor, keys: list[int], counts: Tensor) -> Tensor:
    if not chosen.is_cpu:
        rows = given.unbind()
        unclamped = torch.stack([rows[key] for key in keys], dim=1)
        malformed.report((chosen != unclamped).any(), counts)
    return chosen
