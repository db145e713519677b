"""Saves and loads the optimizer that runs inside one of FBGEMM's kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

from rowdelta._compat import torchrec_optim
from rowdelta.errors import DeltaError
from rowdelta.trainer_state.adapters.base import (
    Entries,
    PendingLoad,
    RowState,
    StateAdapter,
    as_matrix,
    path,
)
from rowdelta.trainer_state.adapters.parameters import TableShard
from rowdelta.trainer_state.format.values import agreed_value


class FusedOptimizerAdapter(StateAdapter):
    """Saves the state and settings of the optimizer inside one of FBGEMM's kernels.

    The settings go under each of its tables, which another plan may group otherwise. The kernel
    knows more than TorchRec's fused optimizer shows: its step count, and the learning rate that it
    was last given.
    """

    def __init__(self, kernel: Any, shards: Sequence[TableShard]) -> None:
        self._kernel = kernel
        self._shards = shards

    def entry_names(self) -> list[str]:
        return list(dict.fromkeys(path("kernel", part.table.fqn) for part in self._shards))

    def save(self) -> tuple[Entries, list[RowState]]:
        entry = {"optimizer": self._kernel.optimizer.name}
        entry |= torchrec_optim.kernel_settings(self._kernel)
        return dict.fromkeys(self.entry_names(), entry), self._rows()

    def prepare_load(self, saved: Mapping[str, Any]) -> PendingLoad:
        entry, ours = agreed_value(saved, self.entry_names()), self._kernel.optimizer.name
        if entry["optimizer"] != ours:
            fqn = self._shards[0].table.fqn
            raise DeltaError(f"{fqn!r} was trained by {entry['optimizer']}, and now is by {ours}")
        return PendingLoad(
            self._rows(), lambda: torchrec_optim.load_kernel_settings(self._kernel, entry)
        )

    def _rows(self) -> list[RowState]:
        rows = []
        by_shard = self._kernel.split_optimizer_states()  # empty for SGD
        for (table, shard, _), states in zip(self._shards, by_shard, strict=bool(by_shard)):
            for number, state in enumerate(states, start=1):
                if (values := as_matrix(state)) is not None:  # a shard may have no rows
                    key, is_per_column = f"momentum{number}", state.dim() == 2
                    rows.append(RowState(key, table, shard, values, is_per_column, True))
        return rows
