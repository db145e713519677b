"""Turns a user's example inputs into ones that trace to a program for any request."""

import enum
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ShapesCollection
from torchrec import KeyedJaggedTensor

from rowdelta.ir import input_types, inverse_indices, jagged
from rowdelta.ops import strides, transfer
from rowdelta.private import torchrec_jagged
from rowdelta.private.torch_export import pytree
from rowdelta.specs import qualname


class Freedom(enum.Enum):
    """Which sizes of a plain tensor may vary besides its first, from the most to the fewest.

    A model may rely on a size that only its example tells, such as a 1 that is broadcast. If that
    size may vary, the trace fails.
    """

    ALL = enum.auto()  # but for the 1s in a tensor of floats
    IDS = enum.auto()  # those over 1, in a tensor that is not of floats
    BATCH = enum.auto()

    def admits(self, tensor: Tensor, dim: int) -> bool:
        is_one, is_float = tensor.shape[dim] == 1, tensor.is_floating_point()
        if dim == 0:
            return True
        if self is Freedom.ALL:
            return not (is_one and is_float)
        return self is Freedom.IDS and not is_one and not is_float


class Example:
    """A call's arguments, without the sizes that a KeyedJaggedTensor has cached.

    Unless ``freedom`` is None, its tensors are copies, and ``shapes`` says which of their sizes may
    vary. ``num_dynamic`` counts those.
    """

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], freedom: Freedom | None
    ) -> None:
        self.shapes = ShapesCollection()
        self.num_dynamic = 0
        self.freedom = freedom
        self._dynamic = freedom is not None
        self.args, self.kwargs = pytree.tree_map(
            self._prepare, (args, kwargs), is_leaf=_is_features
        )

    def _prepare(self, value: object) -> object:
        if isinstance(value, Tensor):
            return self._copy(value, Dim.AUTO)
        if isinstance(value, KeyedJaggedTensor):
            return self._prepare_features(value)
        return value

    def _prepare_features(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        lengths, offsets = features.lengths_or_none(), features.offsets_or_none()
        if self._dynamic:  # the program then takes lengths, whichever a request brings
            if lengths is None:
                lengths = offsets.diff()
            offsets = None
        tensors = (features.values(), features.weights_or_none(), lengths, offsets)
        copies = (self._copy(tensor, Dim.DYNAMIC) for tensor in tensors)
        return KeyedJaggedTensor(
            list(features.keys()),
            *copies,
            stride_per_key_per_rank=self._prepare_strides(features),
            inverse_indices=self._prepare_inverse(features),
        )

    def _prepare_strides(self, features: KeyedJaggedTensor) -> Tensor | None:
        """Their values may vary, but not their shape. A program takes them on the host."""
        given = torchrec_jagged.strides(features)
        if given is None:
            return None
        strides.require_matrix(given, len(features.keys()), "the example's stride_per_key_per_rank")
        if given.is_meta:
            return torch.zeros(given.shape, dtype=given.dtype, device=transfer.HOST)
        return given.to(transfer.HOST, copy=self._dynamic)

    def _prepare_inverse(self, features: KeyedJaggedTensor) -> inverse_indices.Inverse | None:
        given, keys = features.inverse_indices_or_none(), list(features.keys())
        if given is None:
            return None
        jagged.require_inverse(given, "the example's inverse_indices")
        rows = inverse_indices.rows_for(given, keys)
        if self._dynamic:
            rows = rows.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
            self.shapes[rows] = {1: Dim.DYNAMIC}
        return keys, rows

    def _copy(self, tensor: Tensor | None, hint: object) -> Tensor | None:
        if tensor is None or self.freedom is None:
            return tensor
        tensor = tensor.detach().clone()
        hints = {dim: hint for dim in range(tensor.dim()) if self.freedom.admits(tensor, dim)}
        self.num_dynamic += len(hints)
        self.shapes[tensor] = hints
        return tensor


def register_types(call: object) -> None:
    """Make the containers among a call's arguments known to torch, where rowdelta knows them."""
    leaves = pytree.tree_leaves(call, _is_features)
    input_types.register_known(qualname(type(leaf)) for leaf in leaves if not _is_features(leaf))


def _is_features(value: object) -> bool:
    return isinstance(value, KeyedJaggedTensor)
