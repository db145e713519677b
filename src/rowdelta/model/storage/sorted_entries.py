"""Works out how the entries of an MCH map move when rows get new owners. It writes nothing.

Entries are in order of their raw id, and those of one raw id, as the unowned are, in order of their
row. An entry that changes leaves one place and enters another, and only what lies between moves.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowdelta.kernels.sorted_pairs import Pairs

_SEARCH_BELOW = 1 / 32  # of the map. With more rows than that, a scan beats a search for each.
_MERGE_BELOW = 1 / 8  # of the map. With more changes than that, a sort beats a merge.


class Rearrangement(NamedTuple):
    """New entries for the places from ``start`` on, and the place that each had before."""

    start: int
    raw_ids: Tensor
    rows: Tensor
    sources: Tensor


def by_row(entries: Pairs, row_offset: int) -> np.ndarray:
    """The raw id of each local row."""
    owners = np.empty(entries.size, np.int64)  # NumPy asks for huge pages, which a scatter needs
    owners[_local(entries.values, row_offset)] = entries.keys
    return owners


def by_sorting(
    raw_ids: Tensor, rows: Tensor, row_offset: int, new_raw_ids: Tensor, new_rows: Tensor
) -> Rearrangement:
    """For entries in any order, on any device, without a sync. All rows are global."""
    every_place = torch.arange(len(rows), device=rows.device)
    places = torch.zeros_like(rows).index_copy_(0, rows - row_offset, every_place)
    owners = raw_ids.index_select(0, places).index_copy_(0, new_rows - row_offset, new_raw_ids)
    ascending, order = owners.sort(stable=True)
    return Rearrangement(0, ascending, order + row_offset, places.index_select(0, order))


def on_host(entries: Pairs, row_offset: int, assigned: Pairs) -> Rearrangement | None:
    """None if no row changes its owner. Both are (raw id, global row) pairs.

    Of several pairs for one row, the last counts.
    """
    assigned = _changes(entries, row_offset, _last_for_each_row(assigned))
    if not assigned.size:
        return None
    if assigned.size < _MERGE_BELOW * entries.size and entries.is_in_order():
        leaving = _places_of_rows(entries.values, row_offset, assigned.values)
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
    """Those of ``assigned`` that are not entries already. If those are out of order, maybe more."""
    if assigned.size < _SEARCH_BELOW * entries.size:
        assigned = assigned.select(assigned.keys.argsort())  # so that the searches share the cache
        return assigned.select(~entries.has(assigned))
    owners = by_row(entries, row_offset)
    return assigned.select(owners[assigned.values - row_offset] != assigned.keys)


def _places_of_rows(all_rows: np.ndarray, row_offset: int, rows: np.ndarray) -> np.ndarray | None:
    """Where the entry of each of these rows is. None if a garbled map has not one for each."""
    is_wanted = np.zeros(len(all_rows), bool)
    is_wanted[rows - row_offset] = True
    found = np.flatnonzero(is_wanted[_local(all_rows, row_offset)])
    found, order = found[all_rows[found].argsort()], rows.argsort()
    if not np.array_equal(all_rows[found], rows[order]):
        return None
    places = np.empty_like(found)
    places[order] = found
    return places


def _local(rows: np.ndarray, row_offset: int) -> np.ndarray:
    return rows - row_offset if row_offset else rows


def _by_merging(entries: Pairs, leaving: np.ndarray, arriving: Pairs) -> Rearrangement:
    """``arriving[i]`` replaces the entry at ``leaving[i]``."""
    order = arriving.order()
    leaving, arriving = leaving[order], arriving.select(order)
    gaps, before = np.sort(leaving), entries.places(arriving)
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
