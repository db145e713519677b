"""Finds broad writes that torch does not reveal, such as a ``clamp_`` through ``.data``.

This is for ``get_delta``. A Publisher has a hash of every row, and finds narrow writes too.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowdelta.kernels import transfer
from rowdelta.kernels.addresses import has_memory
from rowdelta.kernels.transfer import Task
from rowdelta.model.storage import access
from rowdelta.model.storage.tables import Table
from rowdelta.ops.rows import as_bits
from rowdelta.tracking.pending.rows import PendingSet

SAMPLE_ROWS = 256  # of each table. They miss a write to 5% of its rows about once in 500,000 times.


def sample_ids(table_rows: Mapping[str, int], seed: int) -> dict[str, np.ndarray]:
    """Pick a random id from each of ``SAMPLE_ROWS`` equal ranges of each table, given its rows.

    The sample of a small table is all of its ids.
    """
    samples = {fqn: np.arange(rows) for fqn, rows in table_rows.items() if rows <= SAMPLE_ROWS}
    if large := {fqn: rows for fqn, rows in table_rows.items() if rows > SAMPLE_ROWS}:
        bounds = np.outer(list(large.values()), np.arange(SAMPLE_ROWS + 1)) // SAMPLE_ROWS
        ids = bounds[:, :-1] + _random_numbers(seed) % np.diff(bounds)
        samples.update(zip(large, ids, strict=True))
    return samples


def _random_numbers(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(2**62, size=SAMPLE_ROWS)


class _SampleGroup(NamedTuple):
    """Tables whose samples lie in one matrix, since they have the same device, dtype and width."""

    kind: Hashable
    fqns: tuple[str, ...]


class SpotCheck:
    """A copy of some rows of each table, as of one consumer's last delta.

    A check is ``compare``, then a drain of the marks, ``unexplained``, and last ``accept``. The
    caller holds the tracker's lock.

    Another thread may train a row between the copy and the drain. The next check then finds it
    changed and no longer pending, so a second copy, after the drain, tells which rows those are.
    """

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self._tables = {fqn: table for fqn, table in tables.items() if _is_readable(table)}
        self._ids = sample_ids({fqn: t.local_rows for fqn, t in self._tables.items()}, seed=0)
        self._rows: dict[_SampleGroup, Tensor] = {}  # as integers
        self._raced: dict[_SampleGroup, Tensor] = {}  # for each row: trained between copy and drain
        self._next = self._rows, self._raced
        self._changed: dict[_SampleGroup, Tensor] = {}  # for each row, on the host

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self._rows.values())

    def reset(self) -> None:
        """Make the present rows the baseline of the next check."""
        self._next = self._read(), {}
        self.accept()

    def compare(self) -> Task[None]:
        """Find the sampled rows that have changed. It takes one sync."""
        rows = self._read()
        changed = _differing(self._rows, rows)
        for group in changed.keys() & self._raced.keys():
            changed[group] &= ~self._raced[group]
        on_host = yield list(changed.values())
        self._changed = dict(zip(changed, on_host, strict=True))
        self._next = rows, {}

    def unexplained(self, pending: Mapping[str, PendingSet]) -> list[str]:
        """List the tables in which a sampled row has changed, and is not pending."""
        rows, raced = self._next
        found = []
        for group, has_changed_since in _differing(rows, self._read()).items():
            is_pending = [pending[fqn].rows.contains(self._ids[fqn]) for fqn in group.fqns]
            flags = torch.from_numpy(np.concatenate(is_pending))
            raced[group] = has_changed_since & transfer.to_device([flags], rows[group].device)[0]
            if group in self._changed:
                table_of_row = np.repeat(np.arange(len(is_pending)), list(map(len, is_pending)))
                written = np.unique(table_of_row[self._changed[group].numpy() & ~flags.numpy()])
                found += [group.fqns[index] for index in written]
        return found

    def accept(self) -> None:
        """Make the rows that ``compare`` has read the baseline of the next check."""
        self._rows, self._raced = self._next

    def _read(self) -> dict[_SampleGroup, Tensor]:
        fqns = [fqn for fqn, table in self._tables.items() if _has_values(table)]
        copies = access.gather([(self._tables[fqn].matrices(), self._ids[fqn]) for fqn in fqns])
        alike: dict[Hashable, dict[str, Tensor]] = {}
        for fqn, rows in zip(fqns, copies, strict=True):
            alike.setdefault((rows.device, rows.dtype, rows.shape[1]), {})[fqn] = rows
        return {
            _SampleGroup(kind, tuple(members)): as_bits(torch.cat(list(members.values())))
            for kind, members in alike.items()
        }


def _is_readable(table: Table) -> bool:
    """Tell whether to sample a table. One with a row cache would need a flush each time."""
    has_cache = any(shard.cache is not None for shard in table.shards)
    return table.local_rows * table.spec.dim > 0 and not table.is_quantized and not has_cache


def _has_values(table: Table) -> bool:
    return table.device.type != "meta" and all(map(has_memory, table.matrices()))


def _differing(
    old: Mapping[_SampleGroup, Tensor], new: Mapping[_SampleGroup, Tensor]
) -> dict[_SampleGroup, Tensor]:
    """Flag the rows that differ, on their device. Tables that were moved or cast are left out."""
    return {group: (rows != old[group]).any(dim=1) for group, rows in new.items() if group in old}
