"""Refuses NaN and infinite values, so that a diverged model does not reach replicas."""

import torch
from torch import Tensor, nn

from rowdelta.errors import DeltaError
from rowdelta.log.format.codec import WireCodec
from rowdelta.model.view import ModelView
from rowdelta.types import TableRows

_ADVICE = "so nothing is published. Repair the {}, or pass allow_nonfinite=True."


class FiniteCheck:
    """Refuses NaN anywhere, and infinities in rows and parameters.

    Masks and running minima hold infinities on purpose. So buffers may, and so may a frozen
    parameter that has some from the start.
    """

    def __init__(self, view: ModelView) -> None:
        self._finite_tensors: set[str] = set()
        for name, getter in view.dense.items():
            tensor = getter()
            if isinstance(tensor, nn.Parameter) and (tensor.requires_grad or not _has_inf(tensor)):
                self._finite_tensors.add(name)

    def check_rows(self, fqn: str, rows: TableRows, wire: WireCodec, largest: float) -> None:
        """Raise DeltaError for a value that is NaN, or infinite in the table or on the wire.

        ``largest`` is the greatest magnitude among the rows, or NaN if that is not known.
        """
        limit = torch.finfo(wire.range_dtype or rows.values.dtype).max
        if largest <= limit or not rows.values.numel():
            return
        low, high = map(float, torch.aminmax(rows.values))
        if -limit <= low and high <= limit:  # false for NaN too
            return
        is_finite = (rows.values.double().abs() <= limit).all(dim=1)
        raise nonfinite_row_error(fqn, int(rows.ids[~is_finite][0]), wire)

    def check_dense(self, name: str, tensor: Tensor) -> None:
        if tensor.isnan().any():
            fault = "NaN"
        elif name in self._finite_tensors and _has_inf(tensor):
            fault = "an infinite value"
        else:
            return
        raise DeltaError(f"the dense tensor {name!r} holds {fault}, " + _ADVICE.format("tensor"))


def nonfinite_row_error(fqn: str, row: int, wire: WireCodec) -> DeltaError:
    where = "" if wire.range_dtype is None else f" in {wire.name}"
    return DeltaError(
        f"table {fqn!r}: row {row} is NaN or infinite{where}, " + _ADVICE.format("rows")
    )


def _has_inf(tensor: Tensor) -> bool:
    is_narrow = tensor.element_size() == 1  # isinf lacks some of these dtypes
    return bool((tensor.float() if is_narrow else tensor).isinf().any())
