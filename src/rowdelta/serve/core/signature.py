"""The named inputs and outputs that clients see of a program, and the checks on a request."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rowdelta.errors import ExportError
from rowdelta.ir.inputs.signature import Slot
from rowdelta.ir.pt2 import manifest
from rowdelta.ir.runtime.program import Program, signature_of
from rowdelta.model.walk import view_of
from rowdelta.serve.core.errors import RequestError, TooLargeError
from rowdelta.serve.core.inputs import InputMapping
from rowdelta.serve.core.outputs import OutputMapping
from rowdelta.serve.core.settings import RequestLimits
from rowdelta.types import dtype_named

# The datatypes of the Open Inference Protocol, which are the same for every transport.
DTYPES = {
    "BOOL": torch.bool,
    **{f"INT{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}


class NamedShape(Protocol):
    """What a request declares about an input, ahead of its data."""

    name: str
    shape: list[int]


class _IdInput(NamedTuple):
    """An input of row ids, and a table that it reaches."""

    name: str
    fqn: str
    rows: int
    is_quantized: bool

    def range_problem(self, tensors: Mapping[str, Tensor]) -> str | None:
        """Return the message for an id that the table has no row for, if the request has one."""
        ids = tensors[self.name]
        for extreme in map(int, torch.aminmax(ids)) if ids.numel() else ():
            if not 0 <= extreme < self.rows:
                return (
                    f"input {self.name!r} has the id {extreme}, which is out of range: table "
                    f"{self.fqn!r} has {self.rows} rows"
                )
        return None


class ServingSignature:
    """A program's inputs and outputs as named tensors. It keeps no reference to the program.

    Attributes:
        metadata: The name, datatype and shape of each of the ``inputs`` and ``outputs``.

    Raises:
        ExportError: Two tensors have the same name, or one has a dtype that the protocol lacks.
    """

    def __init__(self, program: Program) -> None:
        signature, output_slots = signature_of(program)
        self.inputs = InputMapping(signature)
        self.outputs = OutputMapping(signature.out_spec, output_slots)
        self.metadata = {
            "inputs": [_describe(name, field.slot) for name, field in self.inputs.fields.items()],
            "outputs": [_describe(name, slot) for name, slot in self.outputs.slots.items()],
        }
        self._id_inputs = _find_id_inputs(program, self.inputs)
        self._holding_ids = {id_input.name for id_input in self._id_inputs}
        self._holding_ids |= {name for name, field in self.inputs.fields.items() if field.feature}

    def check_sizes(self, inputs: Sequence[NamedShape], limits: RequestLimits) -> None:
        """Check the declared shapes against the limits. Only ``max_body`` bounds unread inputs."""
        num_ids = 0
        for given in inputs:
            field = self.inputs.fields.get(given.name)
            if field is None or not given.shape:
                continue
            holds_ids = given.name in self._holding_ids
            num_ids += math.prod(given.shape) if holds_ids else 0
            if num_ids > limits.max_ids:
                what = f"the number of ids up to input {given.name!r}"
                raise TooLargeError(what, num_ids, limits.max_ids, "--max-ids")
            if field.is_jagged or (holds_ids and len(given.shape) == 1):
                continue
            sizes = zip(given.shape, field.slot.sizes)  # noqa: B905
            batch = next((size for size, (least, most) in sizes if least != most), 0)
            if batch > limits.max_batch:
                what = f"the batch of input {given.name!r}"
                raise TooLargeError(what, batch, limits.max_batch, "--max-batch")

    def check_outputs(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.outputs.slots:
                known = list(self.outputs.slots)
                raise RequestError(f"output {name!r} is unknown; the model has {known}")

    def check_ids(self, tensors: Mapping[str, Tensor]) -> None:
        """Raise for an id that has no row, even if the model would map it to one."""
        for id_input in self._id_inputs:
            if problem := id_input.range_problem(tensors):
                raise RequestError(problem)

    def check_quantized_ids(self, tensors: Mapping[str, Tensor], program: Program) -> None:
        """Raise, after a call, for an id that a quantized table lacks and has read row 0 for.

        If the table has counted no out-of-range id, the model has mapped the id itself.
        """
        for id_input in self._id_inputs:
            if id_input.is_quantized and (problem := id_input.range_problem(tensors)):
                features = program.tracker.feature_stats().get(id_input.fqn, {})
                if any(stats.out_of_range for stats in features.values()):
                    raise RequestError(problem)


def _describe(name: str, slot: Slot) -> dict[str, Any]:
    datatype = DATATYPES.get(dtype_named(str(slot.dtype)))
    if datatype is None:
        raise ExportError(f"{name!r} is {slot.dtype}, for which the protocol has no datatype")
    shape = [least if least == most else -1 for least, most in slot.sizes]
    return {"name": name, "datatype": datatype, "shape": shape}


def _find_id_inputs(program: Program, inputs: InputMapping) -> list[_IdInput]:
    """Pair each input of ids with its tables. Managed collision takes any id, so skip those."""
    accessed, found = manifest.remembered_inputs(program), []
    by_source = {field.source: (name, field) for name, field in inputs.fields.items()}
    view = view_of(program)
    for fqn, table in view.tables.items():
        sources = [] if accessed is None or table.id_map else accessed.tables.get(fqn, [])
        reaching = [by_source[source] for source in sources if source in by_source]
        by_name = [pair for pair in reaching if pair[1].feature in table.spec.features]
        for name, field in by_name or reaching:
            if field.slot.dtype in ("int32", "int64"):
                found.append(_IdInput(name, fqn, table.spec.rows, table.is_quantized))
    return found
