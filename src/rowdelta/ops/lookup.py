"""``torch.ops.rowdelta.pooled_lookup``: all lookups of an EmbeddingBagCollection as one graph node.

``lookups`` holds a triple (key, table, mode) for each block of the output, which pools that key's
bags from ``weights[table]``. The results are those of nn.EmbeddingBag, on a CPU bit for bit.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowdelta._compat import torch_export
from rowdelta._compat.torch_guards import outside_dynamo
from rowdelta.errors import ArgumentError
from rowdelta.kernels import lookup_plan
from rowdelta.kernels.geometry import triples
from rowdelta.kernels.lookup_plan import MEAN
from rowdelta.ops import bags, library
from rowdelta.ops.native_lookup import NativeLookup

# Saved programs pass ``lookups`` by the name "routes", so the schema cannot change it.
_ARGUMENTS = (
    "Tensor[] weights, Tensor values, Tensor lengths, Tensor? per_sample_weights, "
    "int[] routes, int num_keys"
)
# In aten, both ops read each key's number of ids, which a CUDA graph cannot do.
op = library.define(f"pooled_lookup({_ARGUMENTS}) -> Tensor", cudagraph_unsafe=True)
backward_op = library.define(
    f"pooled_lookup_backward(Tensor grad, {_ARGUMENTS}) -> Tensor[]", cudagraph_unsafe=True
)

_native_for = functools.lru_cache(maxsize=1024)(NativeLookup)


class _Arguments(NamedTuple):
    """The arguments of one call of the op."""

    weights: Sequence[Tensor]
    values: Tensor
    lengths: Tensor
    per_sample_weights: Tensor | None
    lookups: Sequence[int]
    num_keys: int


def by_key(lengths: Tensor, num_keys: int) -> Tensor:
    """View ``lengths`` as ``[keys, batch]``."""
    return lengths.view(num_keys, lengths.shape[0] // num_keys)


def ids_per_key(lengths: Tensor) -> list[int]:
    """Sum the rows of ``[keys, batch]`` lengths, in a form that export can trace."""
    sizes = lengths.sum(1).tolist()
    if sizes and isinstance(sizes[0], torch.SymInt):
        for size in sizes:
            torch_export.assume(size >= 0)
    return sizes


def lower(*arguments: Any) -> Tensor:
    """Express the op in traceable aten. ``split`` refuses lengths that do not add up to the ids."""
    call = _Arguments(*arguments)
    lengths = by_key(call.lengths.clamp(0, call.values.shape[0]), call.num_keys)
    return _pool(call, lengths, ids_per_key(lengths))


def reference(*arguments: Any) -> Tensor:
    """Run the op in aten, with an ``embedding_bag`` for each lookup and no gradient."""
    call = _Arguments(*arguments)
    lengths, sizes = _checked_lengths(call)
    # Detached weights select embedding_bag's forward-only kernel.
    weights = [weight.detach() for weight in call.weights]
    ids = call.values if call.values.numel() else call.values.long()
    scales = None if call.per_sample_weights is None else call.per_sample_weights.detach()
    detached = call._replace(weights=weights, values=ids, per_sample_weights=scales)
    return _pool(detached, lengths, sizes)


def fake(*arguments: Any) -> Tensor:
    weights, _, lengths, _, lookups, num_keys = _Arguments(*arguments)
    width = sum(weights[table].shape[1] for table in lookups[1::3])
    return weights[0].new_empty(lengths.shape[0] // num_keys, width, dtype=torch.float32)


def _forward(*arguments: Any) -> Tensor:
    weights, values, lengths, per_sample_weights, lookups, num_keys = arguments
    native = _native_for((), tuple(lookups), num_keys, len(weights))
    _, pooled = native.pooled((), weights, values, lengths, per_sample_weights)
    if pooled is None:
        pooled = reference(*arguments)
    return bags.nan_if_malformed(pooled, lengths, values.shape[0])


def _pool(call: _Arguments, lengths: Tensor, sizes: list[int]) -> Tensor:
    """Pool and concatenate. ``lengths`` is ``[keys, batch]``, and ``sizes`` holds its row sums."""
    weights, values, _, per_sample_weights, lookups, _ = call
    offsets = torch.nn.functional.pad(lengths.cumsum(1, dtype=values.dtype), (1, 0)).unbind()
    ids = values.split(sizes)
    scales = [None] * len(sizes) if per_sample_weights is None else per_sample_weights.split(sizes)
    pooled = []
    for key, table, mode in triples(lookups):
        weight, scale = weights[table], scales[key]
        scale = None if scale is None else scale.to(weight.dtype)
        rows = torch.embedding_bag(weight, ids[key], offsets[key], False, mode, False, scale, True)
        pooled.append(rows[0].float())
    return torch.cat(pooled, dim=1)


def _checked_lengths(call: _Arguments) -> tuple[Tensor, list[int]]:
    """Check the op's arguments, and return safe ``[keys, batch]`` lengths and their row sums."""
    weights, values, lengths, per_sample_weights, lookups, num_keys = call
    lookup_plan.check(tuple(lookups), num_keys, len(weights), lookup_plan.POOLED)
    if set(map(Tensor.dim, weights)) != {2}:
        raise ArgumentError("each of weights must have 2 dimensions")
    bags.require_indices(values, "values")
    bags.require_indices(lengths, "lengths")
    num_ids = values.shape[0]
    bags.require_batch(lengths.shape[0], num_keys, num_ids, "the batch")
    if lengths.device != values.device:
        raise ArgumentError(f"lengths are on {lengths.device}, but values are on {values.device}")
    if per_sample_weights is not None and per_sample_weights.shape != values.shape:
        shape = tuple(per_sample_weights.shape)
        raise ArgumentError(f"the batch has {num_ids} values, but weights of shape {shape}")
    if lengths.is_cpu:
        sizes = bags.check_lengths(lengths, num_keys, num_ids, "the batch")
        return by_key(lengths, num_keys), sizes
    lengths = by_key(bags.clamp_lengths(lengths, num_ids), num_keys)
    return lengths, ids_per_key(lengths)


def _backward_kernel(grad: Tensor, *arguments: Any) -> list[Tensor]:
    """Return the gradient of each table, then that of ``per_sample_weights`` if there are any."""
    call = _Arguments(*arguments)
    weights, values, _, per_sample_weights, lookups, _ = call
    lengths, sizes = _checked_lengths(call)
    widths = [weights[table].shape[1] for table in lookups[1::3]]
    if grad.shape != (lengths.shape[1], sum(widths)):
        raise ArgumentError(f"grad must be {(lengths.shape[1], sum(widths))}, as the output is")
    lengths, ids = lengths.long(), values.long().split(sizes)
    grads = [torch.zeros_like(weight) for weight in weights]
    if per_sample_weights is not None:
        grads.append(torch.zeros_like(per_sample_weights))
        scales, scale_grads = per_sample_weights.split(sizes), grads[-1].split(sizes)
    blocks = grad.split(widths, dim=1)
    for block, (key, table, mode) in zip(blocks, triples(lookups), strict=True):
        if mode == MEAN:
            block = block / lengths[key].clamp(min=1).unsqueeze(1)
        per_id = block.repeat_interleave(lengths[key], dim=0, output_size=sizes[key])
        if per_sample_weights is not None:
            if per_sample_weights.is_floating_point():
                scale_grads[key].add_((per_id * weights[table][ids[key]]).sum(1))
            per_id = per_id * scales[key].unsqueeze(1)
        grads[table].index_add_(0, ids[key], per_id.to(grads[table].dtype))
    return grads


def _fake_backward(grad: Tensor, *arguments: Any) -> list[Tensor]:
    call = _Arguments(*arguments)
    inputs = (*call.weights, call.per_sample_weights)
    return [torch.empty_like(tensor) for tensor in inputs if tensor is not None]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    weights, values, lengths, per_sample_weights, ctx.lookups, ctx.num_keys = inputs
    ctx.save_for_backward(values, lengths, per_sample_weights, *weights)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    values, lengths, per_sample_weights, *weights = ctx.saved_tensors
    grads = backward_op(
        grad, weights, values, lengths, per_sample_weights, ctx.lookups, ctx.num_keys
    )
    scale_grad = None if per_sample_weights is None else grads[-1]
    return grads[: len(weights)], None, None, scale_grad, None, None


library.implement(op, outside_dynamo(_forward), fake)
library.implement(backward_op, _backward_kernel, _fake_backward)
torch.library.register_autograd(op, _backward, setup_context=_setup_context, lib=library.LIBRARY)
