"""Which of a model's tables are tracked, given the user's ``skip`` list."""

from collections.abc import Hashable, Iterator, Sequence

from rowdelta.errors import ArgumentError, TrackingError
from rowdelta.model.view import ModelView


def tracked_fqns(view: ModelView, skip: Sequence[str]) -> list[str]:
    """All but those that an entry of ``skip`` matches, by whole dotted components."""
    # An exported graph has no routes for the tables that were skipped then.
    skipped = {fqn for fqn, table in view.tables.items() if not table.spec.tracked}
    for entry in skip:
        matches = {fqn for fqn in view.tables if f".{entry}." in f".{fqn}."}
        if not matches:
            raise ArgumentError(f"skip entry {entry!r} matches none of {list(view.tables)}")
        skipped |= matches

    tracked = [fqn for fqn in view.tables if fqn not in skipped]
    if not tracked:
        why = "every table is skipped" if view.tables else "it has no supported table"
        raise TrackingError(f"nothing to track in {type(view.root).__name__}: {why}")
    for first, second in _shared_modules(view):
        if (first in skipped) != (second in skipped):
            raise ArgumentError(f"{first!r} and {second!r} are one module: skip both or neither")
    return tracked


def _shared_modules(view: ModelView) -> Iterator[tuple[str, str]]:
    """Pairs of fqns that name one table, because the model holds its module twice."""
    first_names: dict[Hashable, str] = {}
    for fqn, table in view.tables.items():
        if table.loader is None:
            continue
        identity = (table.loader.module, table.loader.key or table.spec.key)
        if identity in first_names:
            yield first_names[identity], fqn
        else:
            first_names[identity] = fqn
