"""Turns a user's example inputs into ones that trace to a program for any request."""

from typing import Any

from torch import Tensor
from torch.export import Dim, ShapesCollection
from torchrec import KeyedJaggedTensor

from rowdelta.errors import ExportError
from rowdelta.ir import input_types
from rowdelta.ir.signature import refuse_variable_batches
from rowdelta.private.torch_export import pytree
from rowdelta.specs import qualname


class Example:
    """A call's arguments, without the sizes that a KeyedJaggedTensor has cached.

    If ``dynamic``, its tensors are copies, and ``shapes`` says which of their sizes may vary.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic: bool) -> None:
        self.shapes = ShapesCollection()
        self._dynamic = dynamic
        leaves = pytree.tree_leaves((args, kwargs))
        input_types.register_known(qualname(type(leaf)) for leaf in leaves)
        self.args, self.kwargs = pytree.tree_map(
            self._prepare, (args, kwargs), is_leaf=lambda leaf: isinstance(leaf, KeyedJaggedTensor)
        )

    def _prepare(self, value: object) -> object:
        if isinstance(value, Tensor):
            return self._copy(value, Dim.AUTO)
        if isinstance(value, KeyedJaggedTensor):
            return self._prepare_features(value)
        return value

    def _prepare_features(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        refuse_variable_batches(features, ExportError)
        lengths, offsets = features.lengths_or_none(), features.offsets_or_none()
        if self._dynamic:  # the program then takes lengths, whichever a request brings
            if lengths is None:
                lengths = offsets.diff()
            offsets = None
        tensors = (features.values(), features.weights_or_none(), lengths, offsets)
        copies = (self._copy(tensor, Dim.DYNAMIC) for tensor in tensors)
        return KeyedJaggedTensor(list(features.keys()), *copies)

    def _copy(self, tensor: Tensor | None, hint: object) -> Tensor | None:
        if tensor is None or not self._dynamic:
            return tensor
        tensor = tensor.detach().clone()
        hints = {}
        for dim, size in enumerate(tensor.shape):
            is_broadcast = dim > 0 and size == 1 and tensor.is_floating_point()
            if not is_broadcast:
                hints[dim] = hint
        self.shapes[tensor] = hints
        return tensor
