"""The named inputs and outputs that clients see of a program, and the checks on a request."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from rowdelta.errors import ArgumentError
from rowdelta.ir.inputs.signature import Signature, Slot
from rowdelta.ir.runtime.program import Program, signature_of
from rowdelta.serve.errors import RequestError, TooLargeError
from rowdelta.serve.settings import RequestLimits
from rowdelta.serve.signature import datatypes
from rowdelta.serve.signature.dense import DenseInput
from rowdelta.serve.signature.fields import dtype_of
from rowdelta.serve.signature.id_ranges import IdRanges
from rowdelta.serve.signature.inputs import InputMapping, Values
from rowdelta.serve.signature.jagged_arrays import JaggedArrays
from rowdelta.serve.signature.outputs import OutputMapping
from rowdelta.serve.signature.request import InferRequest

_MAX_KNOWN_SIZES = 4096


class Batch:
    """The decoded inputs of one request, or of several that were merged.

    Attributes:
        size: The number of examples, or None if the inputs do not all give the same one.
        largest: The largest batch size among the inputs.
        shapes: The shapes that the client sent, for error messages.
    """

    def __init__(
        self, signature: "ServingSignature", values: Values, shapes: Mapping[str, Sequence[int]]
    ) -> None:
        self.signature = signature
        self.values = values
        self.shapes = shapes
        self.batch_sizes: set[int] = set()
        self.num_ids = self.nbytes = 0
        for each, value in zip(signature.inputs.inputs, values, strict=True):
            self.batch_sizes.update(each.batch_sizes(value))
            self.num_ids += each.num_ids(value)
            self.nbytes += value.nbytes
        self.largest = max(self.batch_sizes, default=0)
        self.size = (
            self.largest if len(self.batch_sizes) == 1 and signature.has_only_batches else None
        )

    @functools.cached_property
    def merge_key(self) -> Hashable:
        """What batches must have in common to be merged."""
        pairs = zip(self.signature.inputs.inputs, self.values, strict=True)
        return self.signature, *[each.merge_key(value) for each, value in pairs]


class ServingSignature:
    """A program's inputs and outputs as named arrays. It keeps no reference to the program.

    Attributes:
        metadata: The name, datatype and shape of each of the ``inputs`` and ``outputs``.
        properties: What a client needs to pack a call: the positional ``arguments``, the
            ``constants`` that are built in, and the keys of each KeyedJaggedTensor.
        max_batch: The most examples that the program was exported for, or infinity.
        has_only_batches: No input is a vector of flat ids or offsets, which cannot be merged.

    Raises:
        ExportError: Two tensors have the same name, or one has a dtype that the protocol lacks.
    """

    def __init__(self, program: Program) -> None:
        self._signature, output_slots = signature_of(program)
        self.inputs = InputMapping(self._signature)
        self.outputs = OutputMapping(self._signature.out_spec, output_slots)
        self.id_ranges = IdRanges(program, self.inputs)
        self.metadata = {
            "inputs": [_describe(field.name, field.slot) for field in self.inputs.fields],
            "outputs": [_describe(name, slot) for name, slot in self.outputs.slots.items()],
        }
        self.properties: dict[str, Any] = {
            "arguments": self._signature.positional_names(),
            "constants": self.inputs.constants,
            **{keyed.keys_parameter: keyed.keys for keyed in self.inputs.keyed},
        }
        dense = [each for each in self.inputs.inputs if isinstance(each, DenseInput)]
        self.has_only_batches = not any(each.is_ids_or_offsets for each in dense)
        self.max_batch = _max_batch(self._signature)
        self._known_sizes: dict[Hashable, bool] = {}

    def note_predecessor(self, earlier: "ServingSignature") -> None:
        """Stop guessing the order of packed features where it differs from an earlier program's."""
        before = {keyed.keys_parameter: keyed for keyed in earlier.inputs.keyed}
        for keyed in self.inputs.keyed:
            old = before.get(keyed.keys_parameter)
            if old is not None and (old.have_keys_changed or old.keys != keyed.keys):
                keyed.have_keys_changed = True

    def check_sizes(self, request: InferRequest, limits: RequestLimits) -> None:
        """Check the declared shapes against the limits. Only ``max_body`` bounds unread inputs."""
        num_ids = 0
        for each in self.inputs.inputs:
            for field, num_keys in each.fields_in(request):
                shape, dim = request.shapes.get(field.name), field.batch_dim
                if not shape:
                    continue
                if field.holds_ids and (num_ids := num_ids + math.prod(shape)) > limits.max_ids:
                    what = f"the number of ids up to input {field.name!r}"
                    raise TooLargeError(what, num_ids, limits.max_ids, "--max-ids")
                batch = shape[dim] // num_keys if dim is not None and dim < len(shape) else 0
                if batch > limits.max_batch:
                    what = f"the batch of input {field.name!r}"
                    raise TooLargeError(what, batch, limits.max_batch, "--max-batch")

    def read(self, request: InferRequest, limits: RequestLimits) -> Batch:
        """Decode a request, and check all that can be told without calling the program."""
        self.check_sizes(request, limits)
        for name in request.outputs:
            if name not in self.outputs.slots:
                known = list(self.outputs.slots)
                raise RequestError(f"output {name!r} is unknown; the model has {known}")
        batch = Batch(self, self.inputs.read(request), request.shapes)
        self._check_strides(batch, limits)
        broadcast = request.parameters.get("broadcast")
        if broadcast is not None and not isinstance(broadcast, bool):
            raise RequestError(f"parameter 'broadcast' must be true or false, not {broadcast!r}")
        if broadcast and len(batch.batch_sizes) > 1 and 1 in batch.batch_sizes:
            batch = self._broadcast(batch, limits)
        self._check_batch_sizes(batch)
        return batch

    def merge(self, batches: Sequence[Batch]) -> Batch:
        """Join batches that have a ``size`` and the same ``merge_key``, into new arrays."""
        by_input = zip(*[batch.values for batch in batches], strict=True)
        pairs = zip(self.inputs.inputs, by_input, strict=True)
        return Batch(self, [each.merge(parts) for each, parts in pairs], batches[0].shapes)

    def takes_sizes(self, batch: Batch) -> bool:
        """Return whether the program's guards pass a batch of these sizes, without calling it."""
        pairs = zip(self.inputs.inputs, batch.values, strict=True)
        sizes = tuple([each.sizes(value) for each, value in pairs])
        is_taken = self._known_sizes.get(sizes)
        if is_taken is None:
            if len(self._known_sizes) >= _MAX_KNOWN_SIZES:
                self._known_sizes.clear()
            is_taken = self._known_sizes[sizes] = self._passes_guards(batch)
        return is_taken

    def _passes_guards(self, batch: Batch) -> bool:
        try:
            self._check_batch_sizes(batch)
            self._signature.flatten((), self.inputs.to_arguments(batch.values, datatypes.to_tensor))
        except (ArgumentError, RequestError):
            return False
        return True

    def _check_batch_sizes(self, batch: Batch) -> None:
        for each, value in zip(self.inputs.inputs, batch.values, strict=True):
            each.check(value)

    def _check_strides(self, batch: Batch, limits: RequestLimits) -> None:
        """Check each key of a packed batch. Its shapes have shown only their average size."""
        for value in batch.values:
            if isinstance(value, JaggedArrays) and max(value.strides) > limits.max_batch:
                what = "the batch of a packed feature"
                raise TooLargeError(what, max(value.strides), limits.max_batch, "--max-batch")

    def _broadcast(self, batch: Batch, limits: RequestLimits) -> Batch:
        """Make each input of one example count for all. The limits hold for the result."""
        others = sorted(batch.batch_sizes - {1})
        if len(others) > 1:
            raise RequestError(
                f"broadcast takes inputs of 1 example and of N, but there are batches of {others}"
            )
        pairs = list(zip(self.inputs.inputs, batch.values, strict=True))
        sizes = [each.repeated_size(value, others[0]) for each, value in pairs]
        num_ids, nbytes = map(sum, zip(*sizes, strict=True))
        if num_ids > limits.max_ids:
            raise TooLargeError(
                "the number of ids after broadcast", num_ids, limits.max_ids, "--max-ids"
            )
        if nbytes > limits.max_body:
            raise TooLargeError("the size after broadcast", nbytes, limits.max_body, "--max-body")
        repeated = Batch(
            self, [each.repeat(value, others[0]) for each, value in pairs], batch.shapes
        )
        broadcasts_itself = not self.takes_sizes(repeated) and self._passes_guards(batch)
        return batch if broadcasts_itself else repeated


def _max_batch(signature: Signature) -> float:
    bounds = [
        leaf.size(0).count(most)
        for slot, leaf in zip(signature.slots, signature.input_leaves(), strict=True)
        for least, most in slot.sizes[:1]
        if leaf.size(0).kind == "batch" and most is not None and least != most
    ]
    return min(bounds, default=math.inf)


def _describe(name: str, slot: Slot) -> dict[str, Any]:
    shape = [least if least == most else -1 for least, most in slot.sizes]
    return {"name": name, "datatype": datatypes.DATATYPES[dtype_of(name, slot)], "shape": shape}
