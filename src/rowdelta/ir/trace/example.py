"""Turns a user's example inputs into ones that trace to a program for any request."""

import copy
import enum
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection
from torchrec import KeyedJaggedTensor

from rowdelta._compat import torchrec_jagged
from rowdelta._compat.torch_export import pytree
from rowdelta.ir.inputs import inverse_indices, jagged
from rowdelta.ir.pt2 import input_types
from rowdelta.kernels import transfer
from rowdelta.ops import strides
from rowdelta.specs import qualname

CallArgs = tuple[tuple[Any, ...], dict[str, Any]]  # positional and keyword arguments


class DynamicDims(enum.Enum):
    """Which sizes of a plain input tensor are dynamic, in the order in which ``export`` tries them.

    A model may rely on a size that only its example tells, such as a 1 that is broadcast. If that
    size is dynamic, the trace fails.
    """

    ALL = enum.auto()  # except a later size of 1 in a tensor of floats
    OVER_ONE = enum.auto()  # the first, and those over 1
    IDS = enum.auto()  # the first, and those over 1 in a tensor that is not of floats
    BATCH = enum.auto()  # only the first

    def includes(self, tensor: Tensor, dim: int, others_are_larger: bool) -> bool:
        is_one, is_float = tensor.shape[dim] == 1, tensor.is_floating_point()
        if dim == 0:  # a 1 beside larger batches may be broadcast, as one user is to candidates
            return self is DynamicDims.ALL or not (is_one and others_are_larger)
        if self is DynamicDims.ALL:
            return not (is_one and is_float)
        if self is DynamicDims.OVER_ONE:
            return not is_one
        return self is DynamicDims.IDS and not is_one and not is_float


class Example:
    """The inputs of one trace: a call's arguments, without the sizes that a batch has cached.

    Args:
        dims: Which sizes are dynamic. None leaves that to ``dynamic_shapes``.

    Attributes:
        call: The arguments to trace with.
        shapes: The ``dynamic_shapes`` to trace with.
        num_dynamic: The number of sizes that ``dims`` has made dynamic.
    """

    def __init__(self, call: CallArgs, dims: DynamicDims | None, dynamic_shapes: Any) -> None:
        self.shapes: Any = dynamic_shapes if dims is None else ShapesCollection()
        self.num_dynamic = 0
        self._dims = dims
        self._seen: set[Tensor] = set()
        leaves = pytree.tree_leaves(call, _is_features)
        batches = [len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()]
        batches += [leaf.stride() for leaf in leaves if isinstance(leaf, KeyedJaggedTensor)]
        self._has_larger_batch = any(batch > 1 for batch in batches)
        self.call: CallArgs = pytree.tree_map(self._prepare, call, is_leaf=_is_features)

    def _prepare(self, value: object) -> object:
        if isinstance(value, Tensor):
            return self._prepare_tensor(value, Dim.AUTO)
        if isinstance(value, KeyedJaggedTensor):
            return self._prepare_features(value)
        return float(value) if isinstance(value, float) else value  # torch cannot save np.float64

    def _prepare_features(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        lengths, offsets = features.lengths_or_none(), features.offsets_or_none()
        if self._dims is not None:  # the program then takes lengths, whichever a request brings
            if lengths is None:
                lengths = offsets.diff()
            offsets = None
        tensors = (features.values(), features.weights_or_none(), lengths, offsets)
        hints = (Dim.DYNAMIC, Dim.DYNAMIC, self._batch_hint(features), Dim.DYNAMIC)
        return KeyedJaggedTensor(
            list(features.keys()),
            *map(self._prepare_tensor, tensors, hints),
            stride_per_key_per_rank=self._prepare_strides(features),
            inverse_indices=self._prepare_inverse(features),
        )

    def _batch_hint(self, features: KeyedJaggedTensor) -> object:
        """Fix a batch of 1 beside larger ones, as ``DynamicDims`` does for a plain tensor."""
        is_one = not features.variable_stride_per_key() and features.stride() == 1
        is_fixed = is_one and self._has_larger_batch and self._dims is not DynamicDims.ALL
        return Dim.STATIC if is_fixed else Dim.DYNAMIC

    def _prepare_strides(self, features: KeyedJaggedTensor) -> Tensor | None:
        """Return the per-feature batch sizes on the host. Only their shape is fixed."""
        given = torchrec_jagged.strides(features)
        if given is None:
            return None
        strides.require_matrix(given, len(features.keys()), "the example's stride_per_key_per_rank")
        if given.is_meta:
            return torch.zeros(given.shape, dtype=given.dtype, device=transfer.HOST)
        return given.to(transfer.HOST, copy=self._dims is not None)

    def _prepare_inverse(self, features: KeyedJaggedTensor) -> inverse_indices.Inverse | None:
        given, keys = features.inverse_indices_or_none(), list(features.keys())
        if given is None:
            return None
        jagged.require_inverse(given, "the example's inverse_indices")
        rows = inverse_indices.rows_for(given, keys)
        if self._dims is not None:
            rows = rows.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
            self.shapes[rows] = {1: Dim.DYNAMIC}
        return keys, rows

    def _prepare_tensor(self, tensor: Tensor | None, hint: object) -> Tensor | None:
        if tensor is None:
            return None
        if self._dims is None:
            return self._unique(tensor)
        tensor = tensor.detach().clone()
        if hint is Dim.STATIC:
            return tensor
        is_plain = hint is Dim.AUTO
        hints = {
            dim: hint
            for dim in range(tensor.dim())
            if self._dims.includes(tensor, dim, is_plain and self._has_larger_batch)
        }
        self.num_dynamic += len(hints)
        self.shapes[tensor] = hints
        return tensor

    def _unique(self, tensor: Tensor) -> Tensor:
        """Copy a tensor that is given twice, since torch would take both inputs to be one."""
        if tensor not in self._seen:
            self._seen.add(tensor)
            return tensor
        duplicate = tensor.detach().clone()
        if isinstance(self.shapes, ShapesCollection):
            self.shapes = copy.deepcopy(self.shapes)  # leave the caller's unchanged
            self.shapes[duplicate] = self.shapes[tensor]
        return duplicate


def with_unnamed_dims(shapes: Any, call: CallArgs) -> Any:
    """Return ``dynamic_shapes`` with ``Dim.DYNAMIC``, in the same range, for each named ``Dim``."""
    if isinstance(shapes, ShapesCollection):
        unnamed = ShapesCollection()
        for leaf in pytree.tree_leaves(call):
            if isinstance(leaf, Tensor):
                unnamed[leaf] = with_unnamed_dims(shapes[leaf], call)
        return unnamed
    return pytree.tree_map_only(Dim, _unnamed, shapes)


def _unnamed(dim: Any) -> Any:
    dynamic: Any = Dim.DYNAMIC
    return dynamic(min=int(dim.min), max=dim.max if isinstance(dim.max, int) else None)


def register_types(call: CallArgs) -> None:
    """Register with torch those containers among the arguments that rowdelta knows."""
    leaves = pytree.tree_leaves(call, _is_features)
    input_types.register_known(qualname(type(leaf)) for leaf in leaves if not _is_features(leaf))


def trace_device(model: nn.Module, call: CallArgs) -> torch.device:
    """Return the device of the first real tensor in the example or the model, or else the CPU."""
    values = itertools.chain(pytree.tree_leaves(call), model.parameters(), model.buffers())
    real = (value for value in values if isinstance(value, Tensor) and not value.is_meta)
    return next((tensor.device for tensor in real), torch.device("cpu"))


def off_meta(call: CallArgs, device: torch.device) -> CallArgs:
    """Replace each tensor on the meta device with zeros on ``device``. A trace reads only sizes."""
    if not any(map(is_on_meta, pytree.tree_leaves(call))):
        return call
    return pytree.tree_map_only(is_on_meta, lambda t: torch.zeros_like(t, device=device), call)


def is_on_meta(value: object) -> bool:
    """Return whether ``value`` is the meta device, or a tensor on it."""
    if isinstance(value, torch.device):
        return value.type == "meta"
    return isinstance(value, Tensor) and value.is_meta


def _is_features(value: object) -> bool:
    return isinstance(value, KeyedJaggedTensor)
