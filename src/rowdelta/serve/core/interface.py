"""One program as the server presents it: its metadata, its limits, and a call by name."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowdelta.errors import ExportError
from rowdelta.ir.inputs.signature import Slot
from rowdelta.ir.pt2 import manifest
from rowdelta.ir.runtime.program import Program, signature_of
from rowdelta.model.walk import view_of
from rowdelta.serve.core.inputs import Inputs
from rowdelta.serve.core.limits import Limits, Refusal, too_large
from rowdelta.serve.core.outputs import Outputs
from rowdelta.serve.http.protocol import DATATYPES, Input
from rowdelta.types import dtype_named


class _Lookup(NamedTuple):
    """An input of row ids, and a table that it reaches."""

    input: str
    fqn: str
    rows: int
    is_quantized: bool


class Interface:
    """It keeps no reference to the program.

    Attributes:
        metadata: The ``inputs`` and ``outputs`` of the model's metadata.
    """

    def __init__(self, program: Program) -> None:
        signature, output_slots = signature_of(program)
        self.inputs = Inputs(signature)
        self.outputs = Outputs(signature.out_spec, output_slots)
        self.metadata = {
            "inputs": [_describe(name, field.slot) for name, field in self.inputs.fields.items()],
            "outputs": [_describe(name, slot) for name, slot in self.outputs.slots.items()],
        }
        self._lookups = _lookups(program, self.inputs)
        self._holding_ids = {lookup.input for lookup in self._lookups}
        self._holding_ids |= {name for name, field in self.inputs.fields.items() if field.feature}

    def check_sizes(self, inputs: Sequence[Input], limits: Limits) -> None:
        """It needs only the header. Inputs that the program lacks are bounded by the body."""
        num_ids = 0
        for given in inputs:
            field = self.inputs.fields.get(given.name)
            if field is None or not given.shape:
                continue
            holds_ids = given.name in self._holding_ids
            num_ids += math.prod(given.shape) if holds_ids else 0
            if num_ids > limits.max_ids:
                what = f"the number of ids up to input {given.name!r}"
                raise too_large(what, num_ids, limits.max_ids, "--max-ids")
            if field.is_jagged or (holds_ids and len(given.shape) == 1):
                continue
            sizes = zip(given.shape, field.slot.sizes)  # noqa: B905
            batch = next((size for size, (least, most) in sizes if least != most), 0)
            if batch > limits.max_batch:
                what = f"the batch of input {given.name!r}"
                raise too_large(what, batch, limits.max_batch, "--max-batch")

    def check_outputs(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.outputs.slots:
                raise Refusal(f"output {name!r} is unknown; the model has {[*self.outputs.slots]}")

    def check_ids(self, tensors: Mapping[str, Tensor]) -> None:
        """Raise for an id that has no row. A model that maps its ids itself would take it."""
        for lookup in self._lookups:
            if (stray := _stray_id(lookup, tensors)) is not None:
                raise _out_of_range(lookup, stray)

    def check_quantized_ids(self, tensors: Mapping[str, Tensor], program: Program) -> None:
        """After a call, in which a quantized table has read row 0 for an id that it lacks.

        If the table has counted no such id, the model has mapped it.
        """
        for lookup in self._lookups:
            stray = _stray_id(lookup, tensors) if lookup.is_quantized else None
            if stray is None:
                continue
            features = program.tracker.feature_stats().get(lookup.fqn, {})
            if any(stats.out_of_range for stats in features.values()):
                raise _out_of_range(lookup, stray)


def _stray_id(lookup: _Lookup, tensors: Mapping[str, Tensor]) -> int | None:
    ids = tensors[lookup.input]
    extremes = map(int, torch.aminmax(ids)) if ids.numel() else ()
    return next((extreme for extreme in extremes if not 0 <= extreme < lookup.rows), None)


def _out_of_range(lookup: _Lookup, stray: int) -> Refusal:
    return Refusal(
        f"input {lookup.input!r} has the id {stray}, which is out of range: table {lookup.fqn!r} "
        f"has {lookup.rows} rows"
    )


def _describe(name: str, slot: Slot) -> dict[str, Any]:
    datatype = DATATYPES.get(dtype_named(str(slot.dtype)))
    if datatype is None:
        raise ExportError(f"{name!r} is {slot.dtype}, for which the protocol has no datatype")
    shape = [least if least == most else -1 for least, most in slot.sizes]
    return {"name": name, "datatype": datatype, "shape": shape}


def _lookups(program: Program, inputs: Inputs) -> list[_Lookup]:
    """Tables under managed collision take any id, and are left out."""
    accessed, found = manifest.remembered_inputs(program), []
    by_source = {field.source: (name, field) for name, field in inputs.fields.items()}
    view = view_of(program)
    for fqn, table in view.tables.items():
        sources = [] if accessed is None or table.id_map else accessed.tables.get(fqn, [])
        reaching = [by_source[source] for source in sources if source in by_source]
        by_name = [pair for pair in reaching if pair[1].feature in table.spec.features]
        for name, field in by_name or reaching:
            if field.slot.dtype in ("int32", "int64"):
                found.append(_Lookup(name, fqn, table.spec.rows, table.is_quantized))
    return found
