"""Selects and renames the tables and tensors that a reader takes from a log."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rowdelta._utils import extra_state
from rowdelta.log.format.records import Commit, Digests
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.specs import Schema
from rowdelta.types import TableRows

_T = TypeVar("_T")


@dataclass(frozen=True)
class Projection:
    """Maps the log's name of each wanted table, tensor and extra state to the reader's name."""

    source: Schema
    tables: Mapping[str, str]
    dense: Mapping[str, str]
    extra_state: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def whole(source: Schema) -> "Projection":
        """Return the projection that takes everything, under the log's names."""
        parts = source.tables, source.dense, source.extra_state
        return Projection(source, *({name: name for name in names} for names in parts))

    @functools.cached_property
    def schema(self) -> Schema:
        """The model as the reader sees it."""
        source = self.source
        pooling = None if source.pooling is None else _renamed(source.pooling, self.tables)
        return Schema(
            tables=_renamed(source.tables, self.tables),
            dense=_renamed(source.dense, self.dense),
            id_maps=_renamed(source.id_maps, self.tables),
            pooling=pooling,
            id_map_kinds=_renamed(source.id_map_kinds or {}, self.tables),
            extra_state=tuple(self.extra_state.values()),
        )

    @functools.cached_property
    def table_subset(self) -> TableSubset | None:
        """The part of each commit to fetch, or None for all of it."""
        source = self.source
        if len(self.tables) == len(source.tables) and len(self.dense) == len(source.dense):
            return None
        return TableSubset.of(source, self.tables.keys() | self.dense.keys())

    def narrowed(self, names: Set[str]) -> "Projection":
        """Keep only the tables and tensors that the reader calls by one of ``names``."""
        tables = {fqn: ours for fqn, ours in self.tables.items() if ours in names}
        dense = {name: ours for name, ours in self.dense.items() if ours in names}
        return Projection(self.source, tables, dense)

    def rows(self, chunks: Iterable[tuple[str, TableRows]]) -> Iterator[tuple[str, TableRows]]:
        for fqn, rows in chunks:
            if fqn in self.tables:
                yield self.tables[fqn], rows

    def tensors(self, dense: Mapping[str, _T]) -> dict[str, _T]:
        return _renamed(dense, self.dense)

    def extra_state_of(self, commit: Commit) -> dict[str, Any]:
        """Decode a commit's extra state, keyed by the reader's module paths."""
        return extra_state.decode(_renamed(commit.extra_state, self.extra_state))

    def digests(self, logged: Digests) -> Digests:
        return Digests(_renamed(logged.tables, self.tables), _renamed(logged.dense, self.dense))


def _renamed(values: Mapping[str, _T], names: Mapping[str, str]) -> dict[str, _T]:
    return {names[name]: value for name, value in values.items() if name in names}
