"""Streams a snapshot and its deltas into tables, of a model or of its training state."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rowdelta._utils.ranks import Ranks
from rowdelta.delta.fetch import table_digests
from rowdelta.delta.update import Update
from rowdelta.log.format import digests
from rowdelta.log.format.records import Commit, Digests, check_digests, schema_of
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.log.read.downloads import download_sparingly
from rowdelta.log.read.staging import checked_files, join_column_shards
from rowdelta.log.storage.log import Log
from rowdelta.model.storage.tables import Table
from rowdelta.model.view import ModelView


def fill_tables(
    log: Log, commits: Sequence[Commit], view: ModelView, tables: Mapping[str, Table], ranks: Ranks
) -> None:
    """Write this rank's rows of those ``tables`` that the commits have, a few files at a time.

    A tracker of ``view`` is told of the rows. Raw ids are written last, since each change to an MCH
    map takes a pass over all of it.
    """
    schema = schema_of(commits[0])
    tables = {fqn: t for fqn, t in tables.items() if fqn in schema.tables and t.local_rows}
    only = TableSubset({fqn: table.row_range for fqn, table in tables.items()}, frozenset())
    if not tables:
        return
    view = replace(view, tables=tables)
    owners: dict[str, Tensor] = {
        fqn: torch.empty(table.local_rows, dtype=torch.int64, device="cpu")
        for fqn, table in tables.items()
        if table.id_map is not None
    }
    for commit, files in zip(commits, download_sparingly(log, commits, only), strict=True):
        for file in join_column_shards(checked_files(log, commit, schema, only, files), schema):
            for fqn in owners.keys() & file.tables.keys():
                rows = file.tables[fqn]
                assert rows.raw_ids is not None
                owners[fqn][rows.ids - tables[fqn].row_offset] = rows.raw_ids
            chunks = {fqn: replace(rows, raw_ids=None) for fqn, rows in file.tables.items()}
            Update(view, chunks.items, {}).write(notify_tracker=True)
            ranks.keep_alive()
    for fqn, raw_ids in owners.items():
        id_map = tables[fqn].id_map
        assert id_map is not None
        all_rows = torch.arange(len(raw_ids), device=id_map.device)
        with torch.no_grad():
            id_map.prepare(all_rows, raw_ids.to(id_map.device)).write()


def check_tables(tables: Mapping[str, Table], recorded: Digests, seq: int, ranks: Ranks) -> None:
    """Raise FormatError unless the tables, over all ranks, have their digests. Collective."""
    ours = [table for table in tables.values() if table.sharded or ranks.rank == 0]
    shares = ranks.run(lambda: Digests(table_digests(ours, ranks.keep_alive), {}))
    found = digests.combine(shares)
    check_digests(seq, recorded.of_tables(found.tables), found)
