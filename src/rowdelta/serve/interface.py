"""One program as the server presents it: its metadata, its limits, and a call by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rowdelta.errors import ExportError
from rowdelta.ir import manifest
from rowdelta.ir.program import Program, signature_of
from rowdelta.ir.signature import Slot
from rowdelta.model.walk import view_of
from rowdelta.serve.inputs import Inputs
from rowdelta.serve.limits import Limits, Refusal, too_large
from rowdelta.serve.outputs import Outputs
from rowdelta.serve.protocol import DATATYPES, Input
from rowdelta.types import dtype_named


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
        self._tables = _tables_by_input(program, self.inputs)

    def check_sizes(self, inputs: Sequence[Input], limits: Limits) -> None:
        """It needs only the header. Inputs that the program lacks are bounded by the body."""
        num_ids = 0
        for given in inputs:
            field = self.inputs.fields.get(given.name)
            if field is None or not given.shape:
                continue
            if field.is_jagged:
                num_ids += given.shape[0] if field.source else 0
                if num_ids > limits.max_ids:
                    what = f"the number of ids up to input {given.name!r}"
                    raise too_large(what, num_ids, limits.max_ids, "--max-ids")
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
        for name, fqn, rows in self._tables:
            ids = tensors[name]
            for extreme in map(int, torch.aminmax(ids)) if ids.numel() else ():
                if not 0 <= extreme < rows:
                    raise Refusal(
                        f"input {name!r} has the id {extreme}, which is out of range: table "
                        f"{fqn!r} has {rows} rows"
                    )


def _describe(name: str, slot: Slot) -> dict[str, Any]:
    datatype = DATATYPES.get(dtype_named(str(slot.dtype)))
    if datatype is None:
        raise ExportError(f"{name!r} is {slot.dtype}, for which the protocol has no datatype")
    shape = [least if least == most else -1 for least, most in slot.sizes]
    return {"name": name, "datatype": datatype, "shape": shape}


def _tables_by_input(program: Program, inputs: Inputs) -> list[tuple[str, str, int]]:
    """Each input of row ids, with the fqn and the rows of a table that it reaches."""
    accessed, found = manifest.remembered_inputs(program), []
    by_source = {field.source: (name, field) for name, field in inputs.fields.items()}
    view = view_of(program)
    for fqn, table in view.tables.items():
        sources = [] if accessed is None or table.id_map else accessed.tables.get(fqn, [])
        reaching = [by_source[source] for source in sources if source in by_source]
        by_name = [pair for pair in reaching if pair[1].feature in table.spec.features]
        for name, field in by_name or reaching:
            if field.slot.dtype in ("int32", "int64"):
                found.append((name, fqn, table.spec.rows))
    return found
