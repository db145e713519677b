"""Set operations on the row ids of many tables."""

from collections.abc import Mapping

import numpy as np

from rowdelta._utils.ranks import Ranks
from rowdelta.model.storage.tables import Table

RowIds = Mapping[str, np.ndarray]  # sorted local rows, by fqn

NO_IDS = np.empty(0, np.int64)


def union(first: RowIds, *others: RowIds) -> dict[str, np.ndarray]:
    merged = dict(first)
    for other in others:
        for fqn, ids in other.items():
            if not len(merged.get(fqn, NO_IDS)):
                merged[fqn] = ids
            elif len(ids):
                merged[fqn] = np.union1d(merged[fqn], ids)
    return merged


def without(rows: RowIds, others: RowIds) -> RowIds:
    """Remove ``others`` from ``rows``, and drop the tables that have no row left."""
    remaining = {}
    for fqn, ids in rows.items():
        unwanted = others.get(fqn, NO_IDS)
        if len(ids) and len(unwanted):  # as np.setdiff1d, which would sort them again
            ids = ids[unwanted.take(unwanted.searchsorted(ids), mode="clip") != ids]
        if len(ids):
            remaining[fqn] = ids
    return remaining


def with_other_columns(rows: RowIds, tables: Mapping[str, Table], ranks: Ranks) -> RowIds:
    """Add the column-sharded rows that any other rank has listed. Collective."""
    split = {fqn: table for fqn, table in tables.items() if table.split_columns}
    if not split:
        return rows
    ours = {fqn: ids + split[fqn].row_offset for fqn, ids in rows.items() if fqn in split}
    for theirs in ranks.gather(ours):
        for fqn, global_ids in theirs.items():
            here = split[fqn].local_ids(global_ids)
            if len(here):
                rows = union(rows, {fqn: here})
    return rows
