"""The ops for batches whose keys each have their own number of bags. ir/ops.md is the contract.

``pad_bags`` gives every key the same number, by adding empty bags, so that the other ops can take
the batch like any other. ``example_bags`` then says which pooled bag each example gets.

``strides`` is ``[keys, ranks]``. TorchRec keeps it on the host, so reading it takes no sync.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from rowdelta._compat import torch_export
from rowdelta.errors import ArgumentError
from rowdelta.kernels import transfer
from rowdelta.ops import bags, library

# The sizes of both results depend on the strides, which a CUDA graph would not read again.
pad_op = library.define(
    "pad_bags(Tensor lengths, Tensor strides, int num_keys) -> Tensor", cudagraph_unsafe=True
)
example_op = library.define(
    "example_bags(Tensor lengths, Tensor? strides, Tensor? inverse_indices, int[] keys, "
    "int num_keys) -> Tensor",
    cudagraph_unsafe=True,
)

_NAME = "the batch"


def require_matrix(tensor: Tensor, num_keys: int, name: str) -> None:
    """Raise unless ``tensor`` holds a row of integers for each key."""
    if tensor.dim() != 2 or tensor.shape[0] != num_keys:
        raise ArgumentError(
            f"{name} must have 2 dimensions and a row for each of {num_keys} keys, "
            f"not the shape {tuple(tensor.shape)}"
        )
    if tensor.dtype not in (torch.int64, torch.int32) and tensor.numel():
        raise ArgumentError(f"{name} must be int32 or int64, not {tensor.dtype}")


def bags_per_key(strides: Tensor | None, num_keys: int, num_bags: int, name: str) -> list[int]:
    """Return each key's number of bags, equal without strides. They must sum to ``num_bags``."""
    if strides is None:
        bags.require_batch(num_bags, num_keys, 0, name)
        return [num_bags // max(num_keys, 1)] * num_keys
    require_matrix(strides, num_keys, f"the stride_per_key_per_rank of {name}")
    by_rank = strides.tolist()
    if any(stride < 0 for of_key in by_rank for stride in of_key):
        raise ArgumentError(f"{name} has a negative stride, in {by_rank}")
    sizes = [sum(of_key) for of_key in by_rank]
    if sum(sizes) != num_bags:
        raise ArgumentError(f"{name} has {num_bags} bags, but strides for {sum(sizes)}: {by_rank}")
    return sizes


def common_size(sizes: Sequence[int], name: str) -> int:
    """Return the batch size that keys without inverse indices share, or raise if theirs differ."""
    if len(set(sizes)) > 1:
        raise ArgumentError(
            f"{name} needs inverse_indices, as features that are pooled together have the "
            f"batch sizes {list(sizes)}"
        )
    return sizes[0] if sizes else 0


def safe_indices(
    indices: Tensor, sizes: Sequence[int], keys: Sequence[object], name: str
) -> Tensor:
    """Return inverse indices that are safe to index with: checked on a CPU, clamped elsewhere.

    Args:
        indices: A row for each of ``keys``.
        sizes: Each key's number of bags.
        keys: The keys' names, for errors.
        name: The batch's name, for errors.
    """
    num_examples = indices.shape[1]
    for key, size in zip(keys, sizes, strict=True):
        if (size == 0) != (num_examples == 0):
            raise ArgumentError(
                f"{name} has inverse_indices for {num_examples} examples, but {size} bags "
                f"for the key {key!r}"
            )
    indices = indices.long()
    clamped = _clamped(indices, transfer.integers(sizes, indices.device))
    if indices.is_cpu and not torch.equal(clamped, indices):
        row, column = (clamped != indices).nonzero()[0].tolist()
        raise ArgumentError(
            f"{name} has {sizes[row]} bags for the key {keys[row]!r}, but inverse_indices "
            f"hold {int(indices[row, column])}"
        )
    return clamped


def lower_pad(lengths: Tensor, strides: Tensor, num_keys: int) -> Tensor:
    """Express ``pad_bags`` in traceable aten, which may pad more than it must."""
    sizes = _traced_sizes(lengths, strides)
    # Inductor cannot sum over a size that it guesses is 1.
    width = _symbolic_size(sizes.max(), least=2)
    sizes = sizes.to(lengths.device)
    return _padded(lengths, sizes.cumsum(0) - sizes, sizes, width)


def lower_example(
    lengths: Tensor,
    strides: Tensor | None,
    inverse_indices: Tensor | None,
    keys: list[int],
    num_keys: int,
) -> Tensor:
    """Express ``example_bags`` in traceable aten."""
    if strides is None:
        sizes = lengths.new_full([len(keys)], lengths.shape[0] // num_keys, dtype=torch.int64)
    else:
        sizes = _traced_sizes(lengths, strides)[transfer.integers(keys, strides.device)]
    if inverse_indices is None:
        _assert_on_cpu(
            (sizes == sizes[0]).all(), "needs inverse_indices, as its batch sizes differ"
        )
        return _identity_bags(_symbolic_size(sizes.min()), len(keys), lengths.device)
    rows = inverse_indices[transfer.integers(keys, lengths.device)].long()
    sizes = sizes.to(lengths.device)
    _assert_on_cpu(
        ((rows >= 0) & (rows < sizes.unsqueeze(1))).all(), "has inverse_indices out of range"
    )
    return _clamped(rows, sizes).T.contiguous()


def _pad(lengths: Tensor, strides: Tensor, num_keys: int) -> Tensor:
    bags.require_indices(lengths, "lengths")
    sizes = bags_per_key(strides, num_keys, len(lengths), _NAME)
    starts = [0, *itertools.accumulate(sizes)][:-1]
    on_device = transfer.integers([starts, sizes], lengths.device)
    return _padded(lengths, on_device[0], on_device[1], max(sizes, default=0))


def _example_bags(
    lengths: Tensor,
    strides: Tensor | None,
    inverse_indices: Tensor | None,
    keys: list[int],
    num_keys: int,
) -> Tensor:
    bags.require_indices(lengths, "lengths")
    if not all(0 <= key < num_keys for key in keys):
        raise ArgumentError(f"the keys {keys} are not all among {num_keys} keys")
    all_sizes = bags_per_key(strides, num_keys, len(lengths), _NAME)
    sizes = [all_sizes[key] for key in keys]
    if inverse_indices is None:
        return _identity_bags(common_size(sizes, _NAME), len(keys), lengths.device)
    require_matrix(inverse_indices, num_keys, "inverse_indices")
    if inverse_indices.device != lengths.device:
        raise ArgumentError(
            f"inverse_indices are on {inverse_indices.device}, but lengths on {lengths.device}"
        )
    rows = inverse_indices[transfer.integers(keys, lengths.device)]
    return safe_indices(rows, sizes, keys, _NAME).T.contiguous()


def _clamped(indices: Tensor, sizes: Tensor) -> Tensor:
    return torch.minimum(indices, sizes.unsqueeze(1) - 1).clamp(min=0)


def _padded(lengths: Tensor, starts: Tensor, sizes: Tensor, width: int) -> Tensor:
    bag = torch.arange(width, device=lengths.device)
    empty_bag = lengths.shape[0]
    source = torch.where(bag < sizes.unsqueeze(1), starts.unsqueeze(1) + bag, empty_bag)
    return torch.nn.functional.pad(lengths, (0, 1))[source]


def _identity_bags(num_examples: int, num_columns: int, device: torch.device) -> Tensor:
    return torch.arange(num_examples, device=device).unsqueeze(1).repeat(1, num_columns)


def _traced_sizes(lengths: Tensor, strides: Tensor) -> Tensor:
    num_bags = lengths.shape[0]
    _assert_on_cpu(~bags.is_malformed(strides, num_bags), "has strides that do not fit its bags")
    return bags.clamp_lengths(strides.sum(1), num_bags)


def _symbolic_size(number: Tensor, least: int = 0) -> int:
    size: int = number.clamp(min=least).item()  # type: ignore[assignment]
    torch_export.assume(size >= least)
    return size


def _assert_on_cpu(condition: Tensor, fault: str) -> None:
    if condition.is_cpu:
        torch_export.assert_in_graph(condition, f"{ArgumentError.__name__}: {_NAME} {fault}")


def _fake_pad(lengths: Tensor, strides: Tensor, num_keys: int) -> Tensor:
    return lengths.new_empty(num_keys, torch.library.get_ctx().new_dynamic_size())


def _fake_example(
    lengths: Tensor, strides: object, inverse_indices: Tensor | None, keys: list[int], *_: object
) -> Tensor:
    if inverse_indices is None:
        size = torch.library.get_ctx().new_dynamic_size()
        return lengths.new_empty(size, len(keys), dtype=torch.int64)
    return lengths.new_empty(inverse_indices.shape[1], len(keys), dtype=torch.int64)


library.implement(pad_op, _pad, _fake_pad)
library.implement(example_op, _example_bags, _fake_example)
