"""Checks of what users pass to a Tracker. Each error names the argument."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from rowdelta.errors import ArgumentError
from rowdelta.tracking.selection import Selection


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model: expected an nn.Module, not {type(model).__name__}")


def check_name(argument: str, name: object) -> None:
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"{argument} must be a name, not {name!r}")


def selection(
    top_percentage: float, per_table_percentage: Mapping[str, float] | None, max_age: int | None
) -> Selection:
    shares = {} if per_table_percentage is None else per_table_percentage
    return Selection(top_percentage, shares, max_age=max_age)


def row_ids(ids: Tensor | Sequence[int], fqn: str, rows: int) -> Tensor:
    """``ids`` as an int64 vector, once they are known to be rows of the table ``fqn``."""
    try:
        vector = ids if isinstance(ids, Tensor) else torch.as_tensor(ids, device="cpu")
        vector = vector.reshape(-1)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ArgumentError(
            f"ids for table {fqn!r} must be a tensor or a list of integers: {error}"
        ) from None
    is_integral = not (
        vector.is_floating_point() or vector.is_complex() or vector.dtype == torch.bool
    )
    if vector.numel() and not is_integral:
        raise ArgumentError(f"ids for table {fqn!r} must be integers, not {vector.dtype}")
    if vector.is_meta:
        raise ArgumentError(f"ids for table {fqn!r} are on the meta device, and have no values")
    vector = vector.long()
    outside = vector[(vector < 0) | (vector >= rows)]
    if len(outside):
        raise ArgumentError(f"id {int(outside[0])} is outside table {fqn!r} of {rows} rows")
    return vector
