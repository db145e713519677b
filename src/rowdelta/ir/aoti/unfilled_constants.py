"""Keeps a package without weights from serving until it has been given all of them.

Its tensors start out filled with a telltale byte, and a request looks for what is left of that.
A flag set by ``load_state_dict`` or by a snapshot would miss other ways to fill them, and would
pass a load that is not strict, a skipped table, or a load that replaces the tensors.
"""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from rowdelta.errors import RowDeltaError
from rowdelta.ir.aoti.constant_map import Place
from rowdelta.model.walk import view_of
from rowdelta.specs import join

_BYTES_OF_A_ROW = 8  # how many are looked at
_BYTES_OF_A_TENSOR = 256


def _telltale(dtype: torch.dtype) -> int:
    """It makes floats NaN. Among integers, the same byte would make the common -1."""
    return 0xFF if dtype.is_floating_point else 0xA5


def blank_out(tensor: Tensor) -> Tensor:
    _as_one_row(tensor).view(torch.uint8).fill_(_telltale(tensor.dtype))
    return tensor


def _as_one_row(tensor: Tensor) -> Tensor:
    """Its elements in the order of their addresses. Constants have no gaps between them."""
    return tensor.as_strided((1, tensor.numel()), (tensor.numel(), 1))


class UnfilledConstants:
    """The tables and tensors that may not have been filled yet.

    Args:
        state: The program's state.
        places: Where its tensors are.
        blank: The constants that were blanked out, and that the code reads.
    """

    def __init__(
        self, state: nn.Module, places: Mapping[str, Place], blank: Collection[str]
    ) -> None:
        view = view_of(state)
        self._waiting: dict[str, tuple[Tensor, int]] = {}  # bytes by row, and their telltale
        for name, get in view.dense.items():
            if name in places and places[name].constant in blank:
                self._watch(name, _as_one_row(get()), _BYTES_OF_A_TENSOR)
        for path, collection in view.collections.items():
            for table in collection.spec.tables:
                if places[join(path, table.tensor_name)].constant in blank:
                    fqn = join(path, table.key)
                    self._watch(fqn, view.tables[fqn].shards[0].weight(), _BYTES_OF_A_ROW)

    def _watch(self, name: str, rows: Tensor, num_bytes: int) -> None:
        if rows.numel():
            self._waiting[name] = rows.view(torch.uint8)[:, :num_bytes], _telltale(rows.dtype)

    def check(self) -> None:
        """Raise while a row or a tensor is blank. Once none is, this costs nothing."""
        for name, (rows, telltale) in list(self._waiting.items()):
            if (rows == telltale).all(dim=1).any():
                raise RowDeltaError(
                    f"the package was compiled without weights, and {name!r} has not been filled; "
                    "call load_state_dict on the program, or sync a Replica of it"
                )
            self._waiting.pop(name, None)
