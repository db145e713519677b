"""Names the tensors in a program's arguments, and builds its arguments from their values.

A tensor is named by its path, such as ``dense`` or ``batch.context.0``.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchrec import JaggedTensor, KeyedJaggedTensor

from rowdelta._compat.torch_export import pytree
from rowdelta.errors import ExportError
from rowdelta.ir.inputs import naming
from rowdelta.ir.inputs.signature import Signature, Slot
from rowdelta.serve.errors import RequestError
from rowdelta.serve.signature.dense import DenseInput, NumberInput, ToTensor
from rowdelta.serve.signature.fields import FieldReader, MissingInputError
from rowdelta.serve.signature.jagged import JaggedInput, KeyedJaggedInput
from rowdelta.serve.signature.request import InferRequest

Input = DenseInput | JaggedInput
Values = list[Any]  # one for each input: an array, or JaggedArrays
_Builder = Callable[[Iterator[Any]], Any]  # takes the inputs that one argument consists of

_JAGGED_PARTS = ("values", "lengths", "weights", "inverse_indices", "stride_per_key")


class InputMapping:
    """Maps the named inputs of a request to a program's arguments.

    Attributes:
        inputs: The tensors, numbers and jagged tensors in the arguments, in order.
        keyed: Those of them that are KeyedJaggedTensors.
        fields: Their named inputs, with each KeyedJaggedTensor by feature.
        constants: The ``repr`` of each value that was built into the program, by its path.
    """

    def __init__(self, signature: Signature) -> None:
        for qualifies_features in (False, True):  # needed if two arguments have the same feature
            walker = _ArgumentWalker(iter(signature.slots), qualifies_features)
            arguments = signature.arguments()
            self._builders = {name: walker.builder(spec, name, name) for name, spec in arguments}
            self.fields = [field for each in walker.inputs for field in each.fields]
            uses = collections.Counter(field.name for field in self.fields)
            clashes = [name for name, count in uses.items() if count > 1]
            if not clashes:
                break
        else:
            raise ExportError(f"the program has several inputs that are called {clashes[0]!r}")
        self.inputs: list[Any] = walker.inputs
        self.keyed = [each for each in walker.inputs if isinstance(each, KeyedJaggedInput)]
        self.constants = walker.constants
        for keyed in self.keyed:
            keyed.is_name_taken = any(field.name in uses for field in keyed.packed_fields)

    def read(self, request: InferRequest) -> Values:
        """Decode and check each input. Allow extra features, which the next program may read."""
        reader = FieldReader(request)
        try:
            values = [each.read(reader) for each in self.inputs]
        except MissingInputError as error:
            raise RequestError(f"{error}; {self._usage()}") from None
        for name in reader.unread:
            feature, _, part = name.rpartition(".")
            is_whole = {f"{feature}.values", f"{feature}.lengths"} <= reader.unread
            if not is_whole or part not in _JAGGED_PARTS:
                raise RequestError(f"input {name!r} is unknown; {self._usage()}")
        return values

    def to_arguments(self, values: Values, to_tensor: ToTensor) -> dict[str, Any]:
        """Build the program's keyword arguments."""
        pairs = zip(self.inputs, values, strict=True)
        parts = iter([each.to_argument(value, to_tensor) for each, value in pairs])
        return {name: build(parts) for name, build in self._builders.items()}

    def _usage(self) -> str:
        usage = f"the model takes {[field.name for field in self.fields]}"
        packed = [field.name for keyed in self.keyed for field in keyed.packed_fields]
        return f"{usage}, or its features packed as {packed}" if packed else usage


class _ArgumentWalker:
    """Visits each argument once, to collect its inputs and make the function that builds it."""

    def __init__(self, slots: Iterator[Slot], qualifies_features: bool) -> None:
        self.inputs: list[Input] = []
        self.constants: dict[str, str] = {}
        self._slots = slots
        self._qualifies_features = qualifies_features

    def builder(self, spec: pytree.TreeSpec, name: str, source: str) -> _Builder:
        if spec.is_leaf():
            return self._leaf(name, source)
        if spec.type is KeyedJaggedTensor:
            keys: Sequence[str] = spec.context
            features = [f"{name}.{key}" for key in keys] if self._qualifies_features else keys
            return self._add(KeyedJaggedInput(name, keys, features, self._take_slots(spec), source))
        if spec.type is JaggedTensor:
            return self._add(JaggedInput.of(name, self._take_slots(spec), source))
        names, sources = naming.paths_of(spec, name), naming.of_children(spec, source)
        children = zip(spec.children(), names, sources, strict=True)
        builders = [self.builder(*child) for child in children]
        unflatten = pytree.SUPPORTED_NODES[spec.type].unflatten_fn
        return lambda parts: unflatten([build(parts) for build in builders], spec.context)

    def _leaf(self, name: str, source: str) -> _Builder:
        slot = next(self._slots)
        if slot.symbolic:
            return self._add(NumberInput(name))
        if slot.dtype is None:
            self.constants[name] = repr(slot.constant)
            return lambda _: slot.constant
        return self._add(DenseInput(name, slot, source))

    def _add(self, new: Input) -> _Builder:
        self.inputs.append(new)
        return next

    def _take_slots(self, spec: pytree.TreeSpec) -> dict[str, Slot]:
        return {field: next(self._slots) for field in naming.jagged_fields(spec)}
