"""Checks of what users pass to a Tracker. Each error names the argument."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from rowdelta.errors import ArgumentError, TrackingError
from rowdelta.model.view import ModelView
from rowdelta.tracking.top_k import Selection


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model: expected an nn.Module, not {type(model).__name__}")


def selection(
    top_percentage: float, per_table_percentage: Mapping[str, float] | None, max_age: int | None
) -> Selection:
    shares = {} if per_table_percentage is None else per_table_percentage
    return Selection(top_percentage, shares, max_age=max_age)


def row_ids(ids: Tensor | Sequence[int], fqn: str, rows: int) -> Tensor:
    """Return ``ids`` as an int64 vector, or raise unless they are rows of the table ``fqn``."""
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


def tracked_fqns(view: ModelView, skip: Sequence[str]) -> list[str]:
    """List the tables to track: those that no entry of ``skip`` matches by whole components."""
    # An exported graph has no routes for the tables that were skipped then.
    skipped = {fqn for fqn, table in view.tables.items() if not table.spec.tracked}
    matches = _matches(view.tables, skip)
    for entry in skip:
        if not matches[entry]:
            raise ArgumentError(f"skip entry {entry!r} matches none of {list(view.tables)}")
        skipped |= matches[entry]

    tracked = [fqn for fqn in view.tables if fqn not in skipped]
    if not tracked:
        why = "every table is skipped"
        if not view.tables:
            why = f"it has no supported table. {view.why_no_table()}"
        raise TrackingError(f"nothing to track in {type(view.root).__name__}: {why}")
    for first, second in _shared_modules(view):
        if (first in skipped) != (second in skipped):
            raise ArgumentError(f"{first!r} and {second!r} are one module: skip both or neither")
    return tracked


def _matches(fqns: Iterable[str], entries: Sequence[str]) -> dict[str, set[str]]:
    """Find, for each entry, the fqns that contain it as whole dotted components."""
    matches: dict[str, set[str]] = {entry: set() for entry in entries}
    for fqn in fqns:
        parts = fqn.split(".")
        for start, end in itertools.combinations(range(len(parts) + 1), 2):
            run = ".".join(parts[start:end])
            if run in matches:
                matches[run].add(fqn)
    return matches


def _shared_modules(view: ModelView) -> Iterator[tuple[str, str]]:
    """Yield pairs of fqns that name one table, because the model holds its module twice."""
    first_names: dict[Hashable, str] = {}
    for fqn, table in view.tables.items():
        if table.loader is None:
            continue
        identity = (table.loader.module, table.loader.key or table.spec.key)
        if identity in first_names:
            yield first_names[identity], fqn
        else:
            first_names[identity] = fqn
