"""Matches the schema in a log to a replica's target, or says what would make it match."""

import contextlib
import itertools
from typing import NamedTuple

from rowdelta.delta.apply import Target
from rowdelta.delta.name_mapping import NameMapping, candidates
from rowdelta.errors import DeltaError
from rowdelta.log.format.projection import Projection
from rowdelta.log.format.records import Commit
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage.log import Log
from rowdelta.model.view import ModelView
from rowdelta.specs import Schema

_MAX_CANDIDATES = 32


class SchemaBinding(NamedTuple):
    """How a commit is written into a target: through which view, and which of its state."""

    view: ModelView
    projection: Projection


def bind(log: Log, commit: Commit, target: Target) -> SchemaBinding:
    """Match the commit's schema to the target. The result holds for the deltas after it too.

    Raises:
        DeltaError: The commit is of another model. The message names arguments that would fit.
    """
    if commit.model is not None:
        return _bind_or_suggest(commit.model, commit.fingerprint, target)
    known = target.projection
    if known is not None and known.source.fingerprint == commit.fingerprint:
        return SchemaBinding(target.view_for(known.schema.fingerprint, None), known)
    if target.name_mapping.is_plain and target.has_fingerprint(commit.fingerprint):
        view = target.view_for(commit.fingerprint, None)
        return SchemaBinding(view, Projection.whole(view.schema))
    # The target was opened at a position, and only an earlier snapshot has the log's names.
    schema = Planner(log, log.listing()).schema_for(commit)
    return _bind_or_suggest(schema, commit.fingerprint, target)


def _bind_or_suggest(schema: Schema, fingerprint: str, target: Target) -> SchemaBinding:
    if fingerprint != schema.fingerprint:
        raise DeltaError("it describes another model than the one that it was made for")
    try:
        return _bind(schema, target, target.name_mapping)
    except DeltaError as error:
        raise DeltaError(f"{error}{_advice(schema, target)}") from error


def _bind(schema: Schema, target: Target, name_mapping: NameMapping) -> SchemaBinding:
    projection = name_mapping.project(schema, target.own_schema())
    view = target.view_for(projection.schema.fingerprint, projection.schema)
    return SchemaBinding(view, projection)


def _advice(schema: Schema, target: Target) -> str:
    """Suggest every ``rename`` and ``subset`` that fits equally well, as for two equal towers."""
    fitting: list[NameMapping] = []
    for name_mapping in itertools.islice(candidates(schema, target.own_schema()), _MAX_CANDIDATES):
        if fitting and (not fitting[0].rename or name_mapping.subset != fitting[0].subset):
            break
        with contextlib.suppress(DeltaError):
            _bind(schema, target, name_mapping)
            fitting.append(name_mapping)
    if fitting and fitting[0].is_plain:
        return ". It fits without rename."
    if fitting:
        return f". It fits with {', or with '.join(mapping.as_arguments() for mapping in fitting)}."
    prefix = target.name_mapping.unused_prefix(schema)
    return "" if prefix is None else f". No name in the log begins with rename's {prefix!r}."
