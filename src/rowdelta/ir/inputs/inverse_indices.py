"""Keeps each row of a KeyedJaggedTensor's inverse indices with its key.

Inverse indices have keys of their own, in any order. Flattening drops those, and unflattening gives
them the batch's. So wherever torch flattens a batch, its rows must be in the order of its keys.
"""

import copy
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torchrec import KeyedJaggedTensor

from rowdelta._compat import torch_export, torchrec_jagged
from rowdelta._compat.torch_export import pytree
from rowdelta.ops import strides

Inverse: TypeAlias = tuple[Sequence[str], Tensor]

_READ_NO_ROW = ("aten::sym_size", "aten::sym_numel")


def name_of_row(key: str) -> str:
    """Return the key of a feature's row: TorchRec gives ``a@b`` the inverse indices of ``a``."""
    return key.partition("@")[0]


def row_numbers(inverse: Inverse, keys: Sequence[str]) -> list[int | None]:
    """Return the number of the row that holds each key's indices, or None if no row does."""
    row = {name: number for number, name in enumerate(inverse[0])}
    return [row.get(name_of_row(key), row.get(key)) for key in keys]


def rows_for(inverse: Inverse, keys: Sequence[str]) -> Tensor:
    """Return the indices with one row for each of ``keys``, in that order."""
    return take_rows(inverse[1], row_numbers(inverse, keys))


def take_rows(indices: Tensor, numbers: list[int | None]) -> Tensor:
    """Return the rows with these numbers. None gives a row of -1, which every lookup refuses."""
    if numbers == list(range(indices.shape[0])):
        return indices
    if not numbers:
        return indices[:0]
    absent = indices.new_full([indices.shape[1]], -1) if None in numbers else indices
    return torch.stack([absent if number is None else indices[number] for number in numbers])


def rows_read(node: fx.Node) -> tuple[int, ...] | None:
    """Return the rows of this input that its graph reads, or None if it may read any."""
    rows = set()
    for user in node.users:
        if user.target is strides.example_op:
            rows.update(torch_export.named_arguments(user)["keys"])
        elif user.target is torch.ops.aten.select.int and user.args[1] == 0:
            if not isinstance(user.args[2], int):
                return None
            rows.add(user.args[2] % node.meta["val"].shape[0])
        elif torch_export.op_name(user) not in _READ_NO_ROW:
            return None
    return tuple(sorted(rows))


def ordered(tree: Any) -> Any:
    """Return ``tree`` with each KeyedJaggedTensor's inverse indices in the order of its keys."""
    leaves, spec = pytree.tree_flatten(tree, lambda leaf: isinstance(leaf, KeyedJaggedTensor))
    if not any(map(_is_out_of_order, leaves)):
        return tree
    leaves = [_in_order(leaf) if _is_out_of_order(leaf) else leaf for leaf in leaves]
    return pytree.tree_unflatten(leaves, spec)


def _is_out_of_order(value: object) -> bool:
    if not isinstance(value, KeyedJaggedTensor) or value.inverse_indices_or_none() is None:
        return False
    return list(value.inverse_indices()[0]) != list(value.keys())


def _in_order(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    result, keys = copy.copy(features), features.keys()
    torchrec_jagged.set_inverse_indices(result, keys, rows_for(features.inverse_indices(), keys))
    return result
