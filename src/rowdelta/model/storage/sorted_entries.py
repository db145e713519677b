"""Works out how the entries of an MCH map move when rows get new owners. It writes nothing.

An entry is a (raw id, global row) pair. Entries are sorted by raw id, and then by row, as unowned
rows share a raw id. When an entry changes, only those between its old and new position move.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowdelta.kernels.sorted_pairs import Pairs

_SEARCH_BELOW = 1 / 32  # for a larger share of the rows, one scan beats a search for each
_MERGE_BELOW = 1 / 8  # if a larger share of the rows changes, a sort beats a merge


class Rearrangement(NamedTuple):
    """New entries for the positions from ``start`` on, and in ``sources`` their old positions."""

    start: int
    raw_ids: Tensor
    rows: Tensor
    sources: Tensor


def by_row(entries: Pairs, row_offset: int) -> np.ndarray:
    """Return the raw id of each local row."""
    owners = np.empty(entries.size, np.int64)  # NumPy asks for huge pages, which a scatter needs
    owners[_local(entries.values, row_offset)] = entries.keys
    return owners


def by_sorting(
    raw_ids: Tensor, rows: Tensor, row_offset: int, new_raw_ids: Tensor, new_rows: Tensor
) -> Rearrangement:
    """Rearrange by sorting the whole map. It works in any order and on any device, with no sync."""
    identity = torch.arange(len(rows), device=rows.device)
    positions = torch.zeros_like(rows).index_copy_(0, rows - row_offset, identity)
    owners = raw_ids.index_select(0, positions).index_copy_(0, new_rows - row_offset, new_raw_ids)
    ascending, order = owners.sort(stable=True)
    return Rearrangement(0, ascending, order + row_offset, positions.index_select(0, order))


def on_host(entries: Pairs, row_offset: int, assigned: Pairs) -> Rearrangement | None:
    """Rearrange a map in host memory, by merging if few rows change. Return None if none does.

    ``assigned`` holds the new entries. If it has several for one row, the last counts.
    """
    assigned = _changes(entries, row_offset, _last_for_each_row(assigned))
    if not assigned.size:
        return None
    if assigned.size < _MERGE_BELOW * entries.size and entries.is_in_order():
        leaving = _positions_of_rows(entries.values, row_offset, assigned.values)
        if leaving is not None:
            return _by_merging(entries, leaving, assigned)
    raw_ids, rows, new_raw_ids, new_rows = map(torch.from_numpy, (*entries, *assigned))
    return by_sorting(raw_ids, rows, row_offset, new_raw_ids, new_rows)


def _last_for_each_row(assigned: Pairs) -> Pairs:
    rows = assigned.values
    if (rows[:-1] < rows[1:]).all():
        return assigned
    _, last = np.unique(rows[::-1], return_index=True)
    return assigned.select(len(rows) - 1 - last)


def _changes(entries: Pairs, row_offset: int, assigned: Pairs) -> Pairs:
    """Drop the pairs of ``assigned`` that the map has already. If it is unsorted, some may stay."""
    if assigned.size < _SEARCH_BELOW * entries.size:
        assigned = assigned.select(assigned.keys.argsort())  # so that the searches share the cache
        return assigned.select(~entries.has(assigned))
    owners = by_row(entries, row_offset)
    return assigned.select(owners[assigned.values - row_offset] != assigned.keys)


def _positions_of_rows(
    all_rows: np.ndarray, row_offset: int, rows: np.ndarray
) -> np.ndarray | None:
    """Return the position of each row's entry, or None if a corrupt map has not exactly one."""
    is_wanted = np.zeros(len(all_rows), bool)
    is_wanted[rows - row_offset] = True
    found = np.flatnonzero(is_wanted[_local(all_rows, row_offset)])
    found, order = found[all_rows[found].argsort()], rows.argsort()
    if not np.array_equal(all_rows[found], rows[order]):
        return None
    positions = np.empty_like(found)
    positions[order] = found
    return positions


def _local(rows: np.ndarray, row_offset: int) -> np.ndarray:
    return rows - row_offset if row_offset else rows


def _by_merging(entries: Pairs, leaving: np.ndarray, arriving: Pairs) -> Rearrangement:
    """Rearrange a sorted map, in which ``arriving[i]`` replaces the entry at ``leaving[i]``."""
    order = arriving.order()
    leaving, arriving = leaving[order], arriving.select(order)
    gaps, before = np.sort(leaving), entries.searchsorted(arriving)
    arrivals = before - gaps.searchsorted(before) + np.arange(arriving.size)

    start = min(gaps[0], arrivals[0])
    stop = max(gaps[-1], arrivals[-1]) + 1
    stays, is_old = np.ones((2, stop - start), bool)
    stays[gaps - start] = is_old[arrivals - start] = False
    sources = np.empty(stop - start, np.int64)
    sources[is_old] = np.arange(start, stop)[stays]
    sources[arrivals - start] = leaving
    raw_ids, rows = entries.select(sources)
    raw_ids[arrivals - start] = arriving.keys
    return Rearrangement(int(start), *map(torch.from_numpy, (raw_ids, rows, sources)))
