"""The arguments of a program that are JaggedTensors or KeyedJaggedTensors.

A KeyedJaggedTensor comes either by feature, as ``FEATURE.values`` and ``FEATURE.lengths``, or
packed, as ``ARGUMENT.values`` and ``ARGUMENT.lengths`` for all of its keys.
"""

import contextlib
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from torchrec import JaggedTensor, KeyedJaggedTensor

from rowdelta.ir.inputs.signature import Slot
from rowdelta.serve.errors import RequestError
from rowdelta.serve.signature import jagged_arrays
from rowdelta.serve.signature.dense import ToTensor
from rowdelta.serve.signature.fields import ANY_SIZE, FieldReader, InputField, of_any_length
from rowdelta.serve.signature.jagged_arrays import JaggedArrays
from rowdelta.serve.signature.request import InferRequest

_VECTOR = Slot("int64", (ANY_SIZE,))
_MATRIX = Slot("int64", (ANY_SIZE, ANY_SIZE))


class _BagFields(NamedTuple):
    """The fields of one feature, or of a packed batch. A program may lack the last two."""

    values: InputField
    lengths: InputField
    weights: InputField | None
    inverse: InputField | None

    @staticmethod
    def of(
        name: str, slots: Mapping[str, Slot], source: str, feature: str | None, inverse: Slot | None
    ) -> "_BagFields":
        bags = slots["lengths"] if slots["lengths"].dtype else slots["offsets"]
        values, weights = of_any_length(slots["values"]), of_any_length(slots["weights"])
        return _BagFields(
            InputField(f"{name}.values", values, source, feature, is_jagged=True),
            InputField(f"{name}.lengths", of_any_length(bags)),
            InputField(f"{name}.weights", weights, is_jagged=True) if weights.dtype else None,
            None if inverse is None else InputField(f"{name}.inverse_indices", inverse),
        )

    def present(self) -> list[InputField]:
        return [field for field in self if field is not None]

    def read(self, reader: FieldReader) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return the values, lengths and weights, having checked that they fit each other."""
        values, lengths = reader.take(self.values), reader.take(self.lengths)
        sizes = lengths.tolist()  # Python's integers cannot overflow
        if sizes and min(sizes) < 0:
            raise RequestError(f"input {self.lengths.name!r} has a negative length, {min(sizes)}")
        if sum(sizes) != len(values):
            raise RequestError(
                f"input {self.lengths.name!r} adds up to {sum(sizes):,}, but "
                f"{self.values.name!r} has {len(values):,}"
            )
        if self.weights is None:
            return values, lengths, None
        weights = reader.take(self.weights)
        if len(weights) != len(values):
            raise RequestError(
                f"input {self.weights.name!r} must be as long as {self.values.name!r}"
            )
        return values, lengths, weights


class JaggedInput:
    """A JaggedTensor argument. It has the methods of ``DenseInput``, on ``JaggedArrays``.

    Attributes:
        fields: Its inputs by feature, which the model's metadata lists.
        value_fields: For each key, the input that has its values.
    """

    def __init__(self, features: Sequence[_BagFields], slots: Mapping[str, Slot]) -> None:
        self.fields = [field for feature in features for field in feature.present()]
        self.value_fields = [feature.values for feature in features]
        self._features = features
        self._sized_fields = [(field, 1) for field in self.fields]
        self._takes_strides = _has(slots, "stride_per_key_per_rank")
        self._shares_bags = self._takes_strides and _has(slots, "inverse_indices")
        lengths, offsets = slots["lengths"].sizes, slots["offsets"].sizes
        most = lengths[0][1] if lengths else offsets[0][1] and offsets[0][1] - 1
        self._takes_several = most != len(features)

    @classmethod
    def of(cls, name: str, slots: Mapping[str, Slot], source: str) -> "JaggedInput":
        return cls([_BagFields.of(name, slots, f"{source}.values()", None, None)], slots)

    def fields_in(self, request: InferRequest) -> Sequence[tuple[InputField, int]]:
        return self._sized_fields

    def read(self, reader: FieldReader) -> JaggedArrays:
        """Check each feature by itself. Lengths that only add up over all would shift the ids."""
        values, lengths, weights = zip(*(bags.read(reader) for bags in self._features), strict=True)
        inverse = [reader.take_if_given(bags.inverse) for bags in self._features if bags.inverse]
        return JaggedArrays(
            np.concatenate(values),
            np.concatenate(lengths),
            None if weights[0] is None else np.concatenate(weights),
            list(map(len, lengths)),
            inverse if any(row is not None for row in inverse) else (),
        )

    def batch_sizes(self, arrays: JaggedArrays) -> Sequence[int]:
        return arrays.batch_sizes() if self._takes_several else ()

    def num_ids(self, arrays: JaggedArrays) -> int:
        return arrays.values.size if self.value_fields[0].holds_ids else 0

    def repeated_size(self, arrays: JaggedArrays, count: int) -> tuple[int, int]:
        if self._shares_bags or arrays.inverse or not self._takes_several:
            return self.num_ids(arrays), arrays.nbytes
        is_single = np.equal(arrays.strides, 1)
        num_values = len(arrays.values) + (count - 1) * int(arrays.ids_per_key()[is_single].sum())
        num_bags = len(arrays.lengths) + (count - 1) * int(is_single.sum())
        growth = num_values / max(len(arrays.values), 1)
        nbytes = (
            growth * (arrays.nbytes - arrays.lengths.nbytes) + num_bags * arrays.lengths.itemsize
        )
        return round(growth * self.num_ids(arrays)), round(nbytes)

    def repeat(self, arrays: JaggedArrays, count: int) -> JaggedArrays:
        if self._shares_bags or arrays.inverse:  # the single bags are then looked up once
            return arrays.repeat_inverse(count)
        return arrays.repeat_bags(count) if self._takes_several else arrays

    def check(self, arrays: JaggedArrays) -> None:
        """Do nothing: a single feature has one batch size."""

    def merge_key(self, arrays: JaggedArrays) -> Hashable:
        if not self._takes_several:
            return object()  # equal to no other
        return arrays.values.shape[1:], None if arrays.weights is None else arrays.weights.shape[1:]

    def merge(self, parts: Sequence[JaggedArrays]) -> JaggedArrays:
        return jagged_arrays.concatenate(parts)

    def sizes(self, arrays: JaggedArrays) -> Hashable:
        return arrays.values.shape, len(arrays.lengths), arrays.batch_sizes()[0]

    def to_argument(self, arrays: JaggedArrays, to_tensor: ToTensor) -> object:
        weights = None if arrays.weights is None else to_tensor(arrays.weights)
        return JaggedTensor(to_tensor(arrays.values), weights, to_tensor(arrays.lengths))


class KeyedJaggedInput(JaggedInput):
    """A KeyedJaggedTensor argument.

    Args:
        feature_names: For each key, the start of the names of its inputs.

    Attributes:
        keys_parameter: The request parameter, and the model's property, that lists the keys.
        packed_fields: Its inputs when it comes packed.
        is_name_taken: Its packed inputs have the names of other inputs. A request then has to
            give ``keys_parameter`` to mean the packed ones.
        have_keys_changed: An earlier program had other keys, which clients may still be using.
    """

    def __init__(
        self,
        name: str,
        keys: Sequence[str],
        feature_names: Sequence[str],
        slots: Mapping[str, Slot],
        source: str,
    ) -> None:
        takes_inverse = _has(slots, "inverse_indices")
        features = [
            _BagFields.of(
                feature, slots, f"{source}[{key!r}]", key, _VECTOR if takes_inverse else None
            )
            for key, feature in zip(keys, feature_names, strict=True)
        ]
        super().__init__(features, slots)
        self.keys = list(keys)
        self.keys_parameter = f"{name}.keys"
        self._keys_as_text = json.dumps(self.keys)  # as ``Client`` sends them
        self.is_name_taken = False
        self.have_keys_changed = False
        self._packed = _BagFields.of(name, slots, "", None, _MATRIX if takes_inverse else None)
        self._packed.values.holds_ids = True
        if self._packed.inverse is not None:
            self._packed.inverse.batch_dim = 1
        self._strides = InputField(f"{name}.stride_per_key", _VECTOR, is_jagged=True)
        self.packed_fields = self._packed.present()

    def fields_in(self, request: InferRequest) -> Sequence[tuple[InputField, int]]:
        keys = self._packed_keys(request)
        if keys is None:
            return self._sized_fields
        lengths = self._packed.lengths
        return [(field, len(keys) if field is lengths else 1) for field in self.packed_fields]

    def read(self, reader: FieldReader) -> JaggedArrays:
        keys = self._packed_keys(reader.request)
        arrays = super().read(reader) if keys is None else self._read_packed(reader, keys)
        if arrays.inverse:
            self._check_inverse(arrays)
        return arrays

    def check(self, arrays: JaggedArrays) -> None:
        if not self._takes_strides:
            self._check_equal(arrays.strides)
        if arrays.inverse:
            self._check_equal(arrays.batch_sizes())

    def to_argument(self, arrays: JaggedArrays, to_tensor: ToTensor) -> object:
        values, lengths = to_tensor(arrays.values), to_tensor(arrays.lengths)
        weights = None if arrays.weights is None else to_tensor(arrays.weights)
        strides = [[stride] for stride in arrays.strides] if self._takes_strides else None
        inverse = None
        if arrays.inverse:
            inverse = self.keys, to_tensor(np.stack(arrays.inverse_rows()))
        return KeyedJaggedTensor(
            self.keys,
            values,
            weights,
            lengths,
            stride_per_key_per_rank=strides,
            inverse_indices=inverse,
        )

    def _packed_keys(self, request: InferRequest) -> list[str] | None:
        """Return the keys of a request that brings this argument packed, or else None."""
        given = request.parameters.get(self.keys_parameter)
        if given == self._keys_as_text:
            return self.keys
        if given is not None:
            keys = _parse_keys(given)
            if not keys:
                raise RequestError(
                    f"parameter {self.keys_parameter!r} must be a list of keys, or one as JSON text"
                )
            return keys
        is_packed = self._packed.values.name in request.shapes and not self.is_name_taken
        if not is_packed or self.value_fields[0].name in request.shapes:
            return None
        if self.have_keys_changed:
            raise RequestError(
                f"a new program has changed the keys of {self._packed.values.name!r}, so the "
                f"request must list its own in the parameter {self.keys_parameter!r}"
            )
        return self.keys

    def _read_packed(self, reader: FieldReader, keys: list[str]) -> JaggedArrays:
        values, lengths, weights = self._packed.read(reader)
        strides = self._packed_strides(reader, len(keys), len(lengths))
        inverse: Sequence[np.ndarray] = ()
        field = self._packed.inverse
        if field is not None and (matrix := reader.take_if_given(field)) is not None:
            if len(matrix) != len(keys):
                raise RequestError(f"input {field.name!r} needs a row for each of {len(keys)} keys")
            inverse = list(matrix)
        arrays = JaggedArrays(values, lengths, weights, strides, inverse)
        return arrays if keys == self.keys else arrays.select_keys(self._positions_in(keys))

    def _packed_strides(self, reader: FieldReader, num_keys: int, num_bags: int) -> list[int]:
        given = reader.take_if_given(self._strides)
        if given is None:
            if num_bags % num_keys:
                raise RequestError(
                    f"input {self._packed.lengths.name!r} has {num_bags:,} bags, which "
                    f"{num_keys} keys cannot share evenly"
                )
            return [num_bags // num_keys] * num_keys
        strides = given.tolist() if len(given) == num_keys else [-1]
        if min(strides) < 0 or sum(strides) != num_bags:
            raise RequestError(
                f"input {self._strides.name!r} must divide the {num_bags:,} bags of "
                f"{self._packed.lengths.name!r} among {num_keys} keys"
            )
        return strides

    def _positions_in(self, keys: list[str]) -> list[int]:
        positions = {key: position for position, key in enumerate(keys)}
        if len(positions) < len(keys):
            raise RequestError(f"parameter {self.keys_parameter!r} has a key twice")
        if missing := [key for key in self.keys if key not in positions]:
            raise RequestError(f"parameter {self.keys_parameter!r} lacks the keys {missing}")
        return [positions[key] for key in self.keys]

    def _check_inverse(self, arrays: JaggedArrays) -> None:
        for key, stride, row in zip(self.keys, arrays.strides, arrays.inverse, strict=True):
            if row is not None and len(row) and (row.min() < 0 or row.max() >= stride):
                raise RequestError(
                    f"feature {key!r} has {stride:,} bags, but its inverse_indices go from "
                    f"{row.min()} to {row.max()}"
                )

    def _check_equal(self, sizes: list[int]) -> None:
        if sizes.count(sizes[0]) == len(sizes):
            return
        other = next(key for key, size in enumerate(sizes) if size != sizes[0])
        hint = "; to send one example for all, set the parameter broadcast" if 1 in sizes else ""
        raise RequestError(
            f"input {self._features[other].lengths.name!r} is for a batch of {sizes[other]:,}, but "
            f"{self._features[0].lengths.name!r} for one of {sizes[0]:,}{hint}"
        )


def _has(slots: Mapping[str, Slot], field: str) -> bool:
    return field in slots and slots[field].dtype is not None


def _parse_keys(given: Any) -> list[str] | None:
    """Return the keys in a parameter: a list, or JSON text where a client has only strings."""
    if isinstance(given, list):
        return given if all(isinstance(key, str) for key in given) else None
    with contextlib.suppress(msgspec.DecodeError, TypeError, UnicodeError):
        return _decode_keys(given)
    return None


_decode_keys = msgspec.json.Decoder(list[str]).decode
