"""Turns a user's example inputs into ones that trace to a program for any request."""

import copy
import enum
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ShapesCollection
from torchrec import KeyedJaggedTensor

from rowdelta._compat import torchrec_jagged
from rowdelta._compat.torch_export import pytree
from rowdelta.ir.inputs import inverse_indices, jagged
from rowdelta.ir.pt2 import input_types
from rowdelta.kernels import transfer
from rowdelta.ops import strides
from rowdelta.specs import qualname


class Freedom(enum.Enum):
    """Which sizes of a plain tensor may vary, from the most to the fewest.

    A model may rely on a size that only its example tells, such as a 1 that is broadcast. If that
    size may vary, the trace fails.
    """

    ALL = enum.auto()  # but for the 1s in a tensor of floats
    IDS = enum.auto()  # the first, and those over 1 in a tensor that is not of floats
    BATCH = enum.auto()

    def admits(self, tensor: Tensor, dim: int, others_are_larger: bool) -> bool:
        """A first size of 1 beside larger ones is broadcast, as one user is to candidates."""
        is_one, is_float = tensor.shape[dim] == 1, tensor.is_floating_point()
        if dim == 0:
            return self is Freedom.ALL or not (is_one and others_are_larger)
        if self is Freedom.ALL:
            return not (is_one and is_float)
        return self is Freedom.IDS and not is_one and not is_float


class Example:
    """A call's arguments, without the sizes that a KeyedJaggedTensor has cached.

    Args:
        freedom: Which sizes may vary. None leaves that to ``dynamic_shapes``.

    Attributes:
        shapes: The ``dynamic_shapes`` to trace it with.
        num_dynamic: The number of sizes that ``freedom`` has let vary.
    """

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        freedom: Freedom | None,
        dynamic_shapes: Any,
    ) -> None:
        self.shapes: Any = dynamic_shapes if freedom is None else ShapesCollection()
        self.num_dynamic = 0
        self.freedom = freedom
        self._dynamic = freedom is not None
        self._seen: set[Tensor] = set()
        leaves = pytree.tree_leaves((args, kwargs), _is_features)
        batches = [len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()]
        batches += [leaf.stride() for leaf in leaves if isinstance(leaf, KeyedJaggedTensor)]
        self._has_larger_batch = any(batch > 1 for batch in batches)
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
        if tensor is None:
            return None
        if self.freedom is None:
            return self._apart(tensor)
        tensor = tensor.detach().clone()
        is_plain = hint is Dim.AUTO
        hints = {
            dim: hint
            for dim in range(tensor.dim())
            if self.freedom.admits(tensor, dim, is_plain and self._has_larger_batch)
        }
        self.num_dynamic += len(hints)
        self.shapes[tensor] = hints
        return tensor

    def _apart(self, tensor: Tensor) -> Tensor:
        """A copy of a tensor that is given twice. torch would take both inputs to be one."""
        if tensor not in self._seen:
            self._seen.add(tensor)
            return tensor
        twin = tensor.detach().clone()
        if isinstance(self.shapes, ShapesCollection):
            self.shapes = copy.deepcopy(self.shapes)  # it is the caller's
            self.shapes[twin] = self.shapes[tensor]
        return twin


def register_types(call: object) -> None:
    """Make the containers among a call's arguments known to torch, where rowdelta knows them."""
    leaves = pytree.tree_leaves(call, _is_features)
    input_types.register_known(qualname(type(leaf)) for leaf in leaves if not _is_features(leaf))


def _is_features(value: object) -> bool:
    return isinstance(value, KeyedJaggedTensor)
