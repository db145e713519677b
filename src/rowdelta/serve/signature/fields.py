"""The named inputs of the server, and the reader that takes them out of one request."""

from dataclasses import replace

import numpy as np

from rowdelta.errors import ArgumentError, ExportError
from rowdelta.ir.inputs.signature import Slot
from rowdelta.serve.errors import RequestError
from rowdelta.serve.signature import datatypes
from rowdelta.serve.signature.request import InferRequest

ANY_SIZE = (0, None)
NUMBER = Slot("float64", ((1, 1),))  # stands for a Python number, as an input or an output


def dtype_of(name: str, slot: Slot) -> np.dtype:
    """Return the dtype of an input or an output. Raise if the protocol has no such datatype."""
    dtype = datatypes.BY_TORCH_NAME.get(str(slot.dtype))
    if dtype is None:
        raise ExportError(f"{name!r} is {slot.dtype}, for which the protocol has no datatype")
    return dtype


def of_any_length(slot: Slot) -> Slot:
    """Return the slot without the bounds of its first dimension, which the program checks."""
    return replace(slot, sizes=(ANY_SIZE, *slot.sizes[1:])) if slot.sizes else slot


class InputField:
    """One named input of the server.

    Attributes:
        source: Its name in ``accessed_inputs``.
        feature: The sparse feature whose values it holds.
        holds_ids: Whether its elements count against ``--max-ids``.
        batch_dim: The dimension that counts against ``--max-batch``: the first free one, unless
            that counts ids.
    """

    def __init__(
        self,
        name: str,
        slot: Slot,
        source: str = "",
        feature: str | None = None,
        is_jagged: bool = False,
    ) -> None:
        self.name = name
        self.slot = slot
        self.dtype = dtype_of(name, slot)
        self.source = source
        self.feature = feature
        self.holds_ids = feature is not None
        free = [dim for dim, (least, most) in enumerate(slot.sizes) if least != most]
        self.batch_dim = free[0] if free and not is_jagged else None
        self._rank = len(slot.sizes)
        self._bounds = [
            (dim, *sizes) for dim, sizes in enumerate(slot.sizes) if dim and sizes != ANY_SIZE
        ]

    def note_ids(self) -> None:
        """Record that the input reaches a table. A vector of ids is then no batch."""
        self.holds_ids = True
        if self._rank == 1:
            self.batch_dim = None

    def accept(self, array: np.ndarray) -> np.ndarray:
        """Return the array in the program's dtype, or raise an error that names this input."""
        if array.dtype == self.dtype and array.ndim == self._rank and self._fits(array.shape):
            return array
        try:
            tensor = datatypes.to_tensor(array)
            return datatypes.to_array(
                of_any_length(self.slot).accept(tensor, f"input {self.name!r}")
            )
        except ArgumentError as error:
            raise RequestError(str(error)) from error

    def _fits(self, shape: tuple[int, ...]) -> bool:
        for dim, least, most in self._bounds:
            if shape[dim] < least or (most is not None and shape[dim] > most):
                return False
        return True


class MissingInputError(RequestError):
    """A request lacks an input."""


class FieldReader:
    """Decodes the inputs of one request, and keeps track of those that nothing has read."""

    def __init__(self, request: InferRequest) -> None:
        self.request = request
        self.unread = set(request.shapes)

    def take(self, field: InputField) -> np.ndarray:
        return field.accept(self.take_as_sent(field.name))

    def take_if_given(self, field: InputField) -> np.ndarray | None:
        return self.take(field) if field.name in self.unread else None

    def take_as_sent(self, name: str) -> np.ndarray:
        if name not in self.unread:
            raise MissingInputError(f"input {name!r} is missing")
        self.unread.remove(name)
        return self.request.decode(name)
