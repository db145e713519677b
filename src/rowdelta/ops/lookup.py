"""``torch.ops.rowdelta.pooled_lookup``: all lookups of an EmbeddingBagCollection as one graph node.

``lookups`` holds a triple (key, table, mode) for each block of the output, which pools that key's
bags from ``weights[table]``. It calls the kernel that nn.EmbeddingBag calls, so the results are the
same bit for bit.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rowdelta.ops.library import LIBRARY
from rowdelta.private import torch_export

SUM, MEAN = 0, 1

# Saved programs pass ``lookups`` by the name "routes", so the schema cannot change it.
_ARGUMENTS = (
    "Tensor[] weights, Tensor values, Tensor lengths, Tensor? per_sample_weights, "
    "int[] routes, int num_keys"
)
_TAGS = (torch.Tag.pt2_compliant_tag,)
LIBRARY.define(f"pooled_lookup({_ARGUMENTS}) -> Tensor", tags=_TAGS)
LIBRARY.define(f"pooled_lookup_backward(Tensor grad, {_ARGUMENTS}) -> Tensor[]", tags=_TAGS)
op = torch.ops.rowdelta.pooled_lookup.default
backward_op = torch.ops.rowdelta.pooled_lookup_backward.default


def by_key(lengths: Tensor, num_keys: int) -> Tensor:
    """``lengths`` as ``[keys, batch]``."""
    return lengths.view(num_keys, lengths.shape[0] // num_keys)


def ids_per_key(lengths: Tensor) -> list[int]:
    """The row sums of ``[keys, batch]`` lengths, in a form that export can trace."""
    sizes = lengths.sum(1).tolist()
    if sizes and isinstance(sizes[0], torch.SymInt):
        for size in sizes:
            torch_export.assume(size >= 0)
    return sizes


def _triples(lookups: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    return zip(lookups[::3], lookups[1::3], lookups[2::3], strict=True)


def lower(
    weights: Sequence[Tensor],
    values: Tensor,
    lengths: Tensor,
    per_sample_weights: Tensor | None,
    lookups: Sequence[int],
    num_keys: int,
) -> Tensor:
    """The op in traceable aten. It is also the op's kernel."""
    lengths = by_key(lengths, num_keys)
    sizes = ids_per_key(lengths)
    offsets = torch.nn.functional.pad(lengths.cumsum(1, dtype=values.dtype), (1, 0)).unbind()
    ids = values.split(sizes)
    scales = [None] * num_keys if per_sample_weights is None else per_sample_weights.split(sizes)
    pooled = []
    for key, table, mode in _triples(lookups):
        weight, scale = weights[table], scales[key]
        scale = None if scale is None else scale.to(weight.dtype)
        bags = torch.embedding_bag(weight, ids[key], offsets[key], False, mode, False, scale, True)
        pooled.append(bags[0].float())
    return torch.cat(pooled, dim=1)


def _forward(weights: list[Tensor], *args: Any) -> Tensor:
    # Detached weights select embedding_bag's forward-only kernel.
    return lower([weight.detach() for weight in weights], *args)


def _backward_kernel(
    grad: Tensor,
    weights: list[Tensor],
    values: Tensor,
    lengths: Tensor,
    per_sample_weights: Tensor | None,
    lookups: list[int],
    num_keys: int,
) -> list[Tensor]:
    """The gradient of each table, then that of ``per_sample_weights`` if there are any."""
    lengths = by_key(lengths, num_keys).long()
    sizes = ids_per_key(lengths)
    ids = values.long().split(sizes)
    grads = [torch.zeros_like(weight) for weight in weights]
    if per_sample_weights is not None:
        grads.append(torch.zeros_like(per_sample_weights))
        scales, scale_grads = per_sample_weights.split(sizes), grads[-1].split(sizes)
    blocks = grad.split([weights[table].shape[1] for table in lookups[1::3]], dim=1)
    for block, (key, table, mode) in zip(blocks, _triples(lookups), strict=True):
        if mode == MEAN:
            block = block / lengths[key].clamp(min=1).unsqueeze(1)
        per_id = block.repeat_interleave(lengths[key], dim=0, output_size=sizes[key])
        if per_sample_weights is not None:
            scale_grads[key].add_((per_id * weights[table][ids[key]]).sum(1))
            per_id = per_id * scales[key].unsqueeze(1)
        grads[table].index_add_(0, ids[key], per_id.to(grads[table].dtype))
    return grads


def _fake(
    weights: list[Tensor],
    values: Tensor,
    lengths: Tensor,
    per_sample_weights: Tensor | None,
    lookups: list[int],
    num_keys: int,
) -> Tensor:
    width = sum(weights[table].shape[1] for table in lookups[1::3])
    return weights[0].new_empty(lengths.shape[0] // num_keys, width, dtype=torch.float32)


def _fake_backward(
    grad: Tensor,
    weights: list[Tensor],
    values: Tensor,
    lengths: Tensor,
    per_sample_weights: Tensor | None,
    lookups: list[int],
    num_keys: int,
) -> list[Tensor]:
    return [torch.empty_like(t) for t in (*weights, per_sample_weights) if t is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    weights, values, lengths, per_sample_weights, ctx.lookups, ctx.num_keys = inputs
    ctx.save_for_backward(values, lengths, per_sample_weights, *weights)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    values, lengths, per_sample_weights, *weights = ctx.saved_tensors
    grads = backward_op(
        grad, weights, values, lengths, per_sample_weights, ctx.lookups, ctx.num_keys
    )
    scale_grad = None if per_sample_weights is None else grads[-1]
    return grads[: len(weights)], None, None, scale_grad, None, None


LIBRARY.impl("pooled_lookup", _forward, "CompositeExplicitAutograd")
LIBRARY.impl("pooled_lookup_backward", _backward_kernel, "CompositeExplicitAutograd")
torch.library.register_fake(op, _fake, lib=LIBRARY)
torch.library.register_fake(backward_op, _fake_backward, lib=LIBRARY)
torch.library.register_autograd(op, _backward, setup_context=_save, lib=LIBRARY)
