"""Saves and loads what a managed-collision module knows besides the owners of its rows.

The owners are part of the model, and must be restored first.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rowdelta._compat import torchrec_modules
from rowdelta.errors import DeltaError
from rowdelta.model.storage.id_maps import SortedIdMap
from rowdelta.model.storage.tables import Table
from rowdelta.trainer_state.adapters.base import (
    Entries,
    PendingLoad,
    RowState,
    StateAdapter,
    as_matrix,
    path,
)


class IdMapAdapter(StateAdapter):
    """Saves a managed-collision map's statistics by row, and its counters and recent ids."""

    def __init__(self, table: Table) -> None:
        assert table.id_map is not None
        self._table = table
        self._id_map = table.id_map
        self._module = table.id_map.module
        self._is_mch = isinstance(table.id_map, SortedIdMap)

    def entry_names(self) -> list[str]:
        return [path("managed collision", self._table.fqn)]

    def save(self) -> tuple[Entries, list[RowState]]:
        tensors, by_row = self._own_tensors()
        entry: dict[str, Any] = {"tensors": tensors}
        if self._is_mch:
            entry["policy"] = torchrec_modules.mch_policy(self._module)
            entry["history"] = torchrec_modules.mch_history(self._module)
            by_row["statistics"] = self._mch_statistics_by_row()
        return dict.fromkeys(self.entry_names(), entry), self._as_rows(by_row)

    def prepare_load(self, saved: Mapping[str, Any]) -> PendingLoad:
        (name,) = self.entry_names()
        entry, (tensors, by_row) = saved[name], self._own_tensors()
        policy = torchrec_modules.mch_policy(self._module) if self._is_mch else None
        if entry.get("policy") != policy or _shapes(entry["tensors"]) != _shapes(tensors):
            raise DeltaError(
                f"the managed collision of {self._table.fqn!r} has other settings than it had"
                + (f": {policy}, and not {entry.get('policy')}" if policy else "")
            )
        if self._is_mch:
            by_row["statistics"] = self._mch_statistics_by_row()  # only its shape is needed

        def finish() -> None:
            for key, tensor in tensors.items():
                tensor.copy_(entry["tensors"][key])
            if self._is_mch:
                torchrec_modules.load_mch_history(self._module, entry["history"])
                self._load_mch_statistics(by_row["statistics"])

        return PendingLoad(self._as_rows(by_row), finish)

    def _own_tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the module's other tensors: those to save whole, and those that go by row."""
        if self._is_mch:
            known = [*torchrec_modules.mch_entries(self._module)]
            known += torchrec_modules.mch_statistics(self._module)
        else:
            known = [torchrec_modules.hash_identities(self._module)]
        whole: dict[str, Tensor] = {}
        by_row: dict[str, Tensor] = {}
        for key, tensor in self._module.state_dict(keep_vars=True).items():
            if any(tensor is other for other in known):
                continue
            has_rows = as_matrix(tensor) is not None and len(tensor) == self._table.local_rows
            (by_row if has_rows and not self._is_mch else whole)[key] = tensor.detach()
        return whole, by_row

    def _as_rows(self, by_row: Mapping[str, Tensor]) -> list[RowState]:
        rows = []
        for key, tensor in by_row.items():
            if (values := as_matrix(tensor)) is not None:
                rows.append(RowState(key, self._table, self._table.shards[0], values))
        return rows

    def _mch_statistics_by_row(self) -> Tensor:
        """Put an MCH's statistics in the order of its rows, which does not shift as ids come.

        A last column gives the order in which free rows will be handed out. It is zero while that
        order is ascending.
        """
        raw_ids, rows = torchrec_modules.mch_entries(self._module)
        rows = rows - self._id_map.row_offset
        statistics = torchrec_modules.mch_statistics(self._module)
        by_row = torch.zeros(len(rows), len(statistics) + 1, dtype=torch.int64, device=rows.device)
        for column, statistic in enumerate(statistics):
            by_row[:, column].index_copy_(0, rows, statistic)
        by_row[:, -1].index_copy_(0, rows, _numbered(raw_ids == SortedIdMap.UNOWNED))
        by_row[:, -1] -= _numbered(by_row[:, -1] > 0)
        return by_row

    def _load_mch_statistics(self, by_row: Tensor) -> None:
        owners, offset = self._id_map.owners(), self._id_map.row_offset
        order = (by_row[:, -1] + _numbered(owners == SortedIdMap.UNOWNED)).argsort(stable=True)
        order = order[owners[order].argsort(stable=True)]
        raw_ids, rows = torchrec_modules.mch_entries(self._module)
        raw_ids.copy_(owners[order])
        rows.copy_(order + offset)
        for column, statistic in enumerate(torchrec_modules.mch_statistics(self._module)):
            statistic.copy_(by_row[order, column])


def _numbered(flags: Tensor) -> Tensor:
    """Number the true flags from 1 on, and give the others 0."""
    return flags.cumsum(0) * flags


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in tensors.items()}
