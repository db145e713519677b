"""Which of a model's tables are tracked, given the user's ``skip`` list."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from rowdelta.errors import ArgumentError, TrackingError
from rowdelta.model.view import ModelView


def tracked_fqns(view: ModelView, skip: Sequence[str]) -> list[str]:
    """All but those that an entry of ``skip`` matches, by whole dotted components."""
    # An exported graph has no routes for the tables that were skipped then.
    skipped = {fqn for fqn, table in view.tables.items() if not table.spec.tracked}
    matches = _matches(view.tables, skip)
    for entry in skip:
        if not matches[entry]:
            raise ArgumentError(f"skip entry {entry!r} matches none of {list(view.tables)}")
        skipped |= matches[entry]

    tracked = [fqn for fqn in view.tables if fqn not in skipped]
    if not tracked:
        why = "every table is skipped" if view.tables else "it has no supported table"
        raise TrackingError(f"nothing to track in {type(view.root).__name__}: {why}")
    for first, second in _shared_modules(view):
        if (first in skipped) != (second in skipped):
            raise ArgumentError(f"{first!r} and {second!r} are one module: skip both or neither")
    return tracked


def _matches(fqns: Iterable[str], entries: Sequence[str]) -> dict[str, set[str]]:
    """For each entry, the fqns in which it is a run of whole components."""
    matches: dict[str, set[str]] = {entry: set() for entry in entries}
    for fqn in fqns:
        parts = fqn.split(".")
        for start, end in itertools.combinations(range(len(parts) + 1), 2):
            run = ".".join(parts[start:end])
            if run in matches:
                matches[run].add(fqn)
    return matches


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
