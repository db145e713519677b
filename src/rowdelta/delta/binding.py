"""Fits the model of a log to a replica's target, or says what would make it fit."""

import itertools
from typing import NamedTuple

from rowdelta.delta.apply import Target
from rowdelta.delta.naming import Naming, guesses
from rowdelta.errors import DeltaError
from rowdelta.log.format.projection import Projection
from rowdelta.log.format.records import Commit
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage.log import Log
from rowdelta.model.view import ModelView
from rowdelta.specs import Schema

_MAX_GUESSES = 32


class Binding(NamedTuple):
    """What a target takes of a commit, and the view that it is written through."""

    view: ModelView
    projection: Projection


def bind(log: Log, commit: Commit, target: Target) -> Binding:
    """It holds for the deltas after ``commit`` too. Raises DeltaError for another model."""
    known = target.projection
    if commit.model is not None:
        binding = _bind_or_suggest(commit.model, commit.fingerprint, target)
    elif known is not None and known.source.fingerprint == commit.fingerprint:
        binding = Binding(target.view_for(known.schema.fingerprint, None), known)
    elif target.naming.is_plain:
        view = target.view_for(commit.fingerprint, None)
        binding = Binding(view, Projection.whole(view.schema))
    else:  # it came with a position, and only a snapshot has the log's names
        schema = Planner(log, log.listing()).schema_for(commit)
        binding = _bind_or_suggest(schema, commit.fingerprint, target)
    return binding


def _bind_or_suggest(schema: Schema, fingerprint: str, target: Target) -> Binding:
    if fingerprint != schema.fingerprint:
        raise DeltaError("it describes another model than the one that it was made for")
    try:
        return _bind(schema, target, target.naming)
    except DeltaError as error:
        raise DeltaError(f"{error}{_advice(schema, target)}") from error


def _bind(schema: Schema, target: Target, naming: Naming) -> Binding:
    projection = naming.project(schema, target.own_schema())
    view = target.view_for(projection.schema.fingerprint, projection.schema)
    return Binding(view, projection)


def _advice(schema: Schema, target: Target) -> str:
    """It names all that fit equally well, such as the renames for two towers of one shape."""
    fitting: list[Naming] = []
    for naming in itertools.islice(guesses(schema, target.own_schema()), _MAX_GUESSES):
        if fitting and (not fitting[0].rename or naming.subset != fitting[0].subset):
            break
        if _fits(schema, target, naming):
            fitting.append(naming)
    if fitting and fitting[0].is_plain:
        return ". It fits without rename."
    if fitting:
        return f". It fits with {', or with '.join(naming.as_arguments() for naming in fitting)}."
    prefix = target.naming.unused_prefix(schema)
    return "" if prefix is None else f". No name in the log begins with rename's {prefix!r}."


def _fits(schema: Schema, target: Target, naming: Naming) -> bool:
    try:
        _bind(schema, target, naming)
    except DeltaError:
        return False
    return True
