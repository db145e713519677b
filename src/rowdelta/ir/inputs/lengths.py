"""Checks lengths that did not reach a graph inside a jagged tensor, as a node of that graph.

Pickles of programs name this module.
"""

import torch
from torch import Tensor, fx

from rowdelta._compat import torch_export
from rowdelta.errors import ArgumentError
from rowdelta.ir.inputs import malformed
from rowdelta.ops import bags

NAME = "a jagged tensor made in forward"


def checked(
    values: Tensor, lengths: Tensor, weights: Tensor | None, num_keys: int, counts: Tensor | None
) -> Tensor:
    """Lengths that are safe to index with.

    Args:
        values: What the lengths divide into bags.
        lengths: The size of each bag, in any shape.
        weights: One for each value.
        num_keys: The number of keys that share the bags evenly.
        counts: Where a malformed batch is counted, off the CPU.
    """
    if isinstance(lengths, fx.Proxy):  # unpickling traces the graph again
        arguments = (values, lengths, weights, num_keys, counts)
        return lengths.tracer.create_proxy("call_function", checked, arguments, {})
    if torch.compiler.is_compiling():
        return lengths
    flat, num_values = lengths.reshape(-1), values.shape[0]
    bags.require_indices(flat, f"the lengths of {NAME}")
    bags.require_batch(flat.shape[0], num_keys, num_values, NAME)
    if weights is not None and weights.shape[:1] != values.shape[:1]:
        shape = tuple(weights.shape)
        raise ArgumentError(f"{NAME} has {num_values} values, but weights of shape {shape}")
    if not lengths.is_cpu:
        return _clamped(values, lengths, counts)
    bags.check_lengths(flat, 1, num_values, NAME)
    return lengths


def lower(
    values: Tensor, lengths: Tensor, weights: Tensor | None, num_keys: int, counts: Tensor | None
) -> Tensor:
    """``checked`` in traceable aten. Conditions on sizes become guards of the package."""
    if weights is not None:
        torch_export.assume(weights.shape[0] == values.shape[0])
    if not lengths.is_cpu:
        return _clamped(values, lengths, counts)
    fits = ~bags.is_malformed(lengths, values.shape[0])
    message = f"{ArgumentError.__name__}: {NAME} has lengths that do not fit its values"
    torch_export.assert_in_graph(fits, message)
    return lengths * fits  # so that what indexes with them is scheduled after the check


def _clamped(values: Tensor, lengths: Tensor, counts: Tensor | None) -> Tensor:
    clamped = bags.clamp_lengths(lengths.reshape(-1), values.shape[0]).view_as(lengths)
    malformed.note((clamped != lengths).any(), counts)
    return clamped
