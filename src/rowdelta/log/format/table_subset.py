"""The part of a model's state that a reader wants of each commit."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from rowdelta.log.format.records import Commit, DataFile, FileIndex
from rowdelta.specs import Schema


@dataclass(frozen=True)
class TableSubset:
    """A range of rows for each wanted table, by fqn, and the names of the wanted dense tensors."""

    tables: Mapping[str, range]
    dense: Set[str]

    @staticmethod
    def of(schema: Schema, names: Set[str] | None = None) -> "TableSubset":
        """Select the named tables, whole, and the named dense tensors. By default, select all."""
        if names is None:
            names = schema.tables.keys() | schema.dense.keys()
        tables = {fqn: range(rows) for fqn, (rows, _) in schema.tables.items() if fqn in names}
        return TableSubset(tables, schema.dense.keys() & names)

    def within(self, schema: Schema) -> "TableSubset":
        """Keep the tables and dense tensors that ``schema`` has."""
        tables = {fqn: rows for fqn, rows in self.tables.items() if fqn in schema.tables}
        return TableSubset(tables, schema.dense.keys() & self.dense)

    def tables_in(self, index: FileIndex) -> list[str]:
        """Return the tables of which a file may hold wanted rows."""
        fqns = []
        for fqn, extent in index.tables.items():
            rows = self.tables.get(fqn)
            if rows and extent.first < rows.stop and extent.last >= rows.start:
                fqns.append(fqn)
        return fqns

    def dense_in(self, index: FileIndex) -> list[str]:
        return [name for name in index.dense if name in self.dense]

    def bytes_in(self, file: DataFile) -> int:
        """Return how many bytes of a file have to be fetched."""
        index = file.index
        if index is None:
            return file.size
        fqns, names = self.tables_in(index), self.dense_in(index)
        if not fqns and not names:
            return 0
        sizes = [index.tables[fqn].size for fqn in fqns] + [index.dense[name] for name in names]
        is_whole = len(sizes) == len(index.tables) + len(index.dense)
        return file.size if is_whole else index.head_size + sum(sizes)


def bytes_of(commit: Commit, table_subset: TableSubset | None = None) -> int:
    """Return how many bytes of a commit's data files have to be fetched."""
    if table_subset is None:
        return commit.size
    return sum(map(table_subset.bytes_in, commit.files))
