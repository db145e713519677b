"""The arguments of a program that are plain tensors or numbers."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rowdelta.ir.inputs.signature import Slot
from rowdelta.serve.errors import RequestError
from rowdelta.serve.signature.fields import NUMBER, FieldReader, InputField
from rowdelta.serve.signature.request import InferRequest

ToTensor = Callable[[np.ndarray], Tensor]


class DenseInput:
    """A tensor argument. Its value in a request is an array.

    Attributes:
        is_batched: Whether its first dimension may vary, and so is taken to count examples. Any
            other tensor is a setting: requests are merged only if they agree on its value.
        is_ids_or_offsets: It is one of the two vectors that make up a batch of bags. Repeating or
            joining those would change the bags, so it counts as no batch.
    """

    def __init__(self, name: str, slot: Slot, source: str) -> None:
        self.field = InputField(name, slot, source)
        self.fields = [self.field]
        least, most = slot.sizes[0] if slot.sizes else (1, 1)
        self.is_batched = least != most
        self.is_ids_or_offsets = False
        self._takes_several = most != 1

    def fields_in(self, request: InferRequest) -> Sequence[tuple[InputField, int]]:
        """Return the fields that a request uses, and how many keys share each one's batch."""
        return ((self.field, 1),)

    def read(self, reader: FieldReader) -> np.ndarray:
        return reader.take(self.field)

    def batch_sizes(self, array: np.ndarray) -> Sequence[int]:
        return (len(array),) if self.is_batched and not self.is_ids_or_offsets else ()

    def num_ids(self, array: np.ndarray) -> int:
        return array.size if self.field.holds_ids else 0

    def repeated_size(self, array: np.ndarray, count: int) -> tuple[int, int]:
        """Return the ids and the bytes that ``repeat`` would give."""
        times = count if self._is_single(array) else 1
        return times * self.num_ids(array), times * array.nbytes

    def repeat(self, array: np.ndarray, count: int) -> np.ndarray:
        """Make a single example count for ``count``."""
        return array.repeat(count, axis=0) if self._is_single(array) else array

    def check(self, array: np.ndarray) -> None:
        """Raise if the parts of the value disagree on the batch size. A tensor has only one."""

    def merge_key(self, array: np.ndarray) -> Hashable:
        """Return what requests must have in common to be merged."""
        return array.shape[1:] if self.is_batched else (array.shape, array.tobytes())

    def merge(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(arrays) if self.is_batched else arrays[0].copy()

    def sizes(self, array: np.ndarray) -> Hashable:
        """Return all that the program's guards can read of the value."""
        return array.shape

    def to_argument(self, array: np.ndarray, to_tensor: ToTensor) -> Any:
        return to_tensor(array)

    def _is_single(self, array: np.ndarray) -> bool:
        return self._takes_several and len(array) == 1 and not self.is_ids_or_offsets


class NumberInput(DenseInput):
    """A Python number that may differ from call to call. It comes as one element of any dtype."""

    def __init__(self, name: str) -> None:
        super().__init__(name, NUMBER, "")

    def read(self, reader: FieldReader) -> np.ndarray:
        array = reader.take_as_sent(self.field.name)
        if array.size != 1:
            raise RequestError(
                f"input {self.field.name!r} must be one number, and has the shape "
                f"{list(array.shape)}"
            )
        return array

    def merge_key(self, array: np.ndarray) -> Hashable:
        return repr(array.item())  # 1 is not 1.0

    def sizes(self, array: np.ndarray) -> Hashable:
        return array.item()

    def to_argument(self, array: np.ndarray, to_tensor: ToTensor) -> Any:
        return array.item()
