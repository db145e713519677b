"""The five tracking modes: what each saves before a row changes, reports, and ranks rows by."""

import enum
from typing import Any

import torch
from torch import Tensor

from rowdelta.errors import ArgumentError, TrackingError
from rowdelta.tracking.tables import Shard, Table


class Mode(enum.StrEnum):
    ID_ONLY = "id_only"
    EMBEDDING = "embedding"
    MOMENTUM_LAST = "momentum_last"
    MOMENTUM_DIFF = "momentum_diff"
    ROWWISE_ADAGRAD = "rowwise_adagrad"

    @classmethod
    def parse(cls, mode: Any) -> "Mode":
        """Accepts a string or TorchRec's ``TrackingMode``."""
        try:
            return cls(getattr(mode, "value", mode))
        except ValueError:
            raise ArgumentError(f"mode {mode!r} is not one of {', '.join(cls)}") from None

    @property
    def needs_earlier(self) -> bool:
        return self not in (Mode.ID_ONLY, Mode.MOMENTUM_LAST)

    @property
    def needs_optimizer(self) -> bool:
        return self not in (Mode.ID_ONLY, Mode.EMBEDDING)

    def check(self, fqn: str, optimizer: str, shard: Shard) -> None:
        """Raise unless the optimizer that trains ``shard`` keeps the state that the mode reads."""
        if not self.needs_optimizer:
            return
        if shard.accumulator is None:
            raise TrackingError(
                f"mode '{self}' reads optimizer state, but {optimizer} keeps none that rowdelta "
                f"knows for table {fqn!r}; use mode 'embedding', or another optimizer"
            )
        state = shard.accumulator()
        if self is Mode.ROWWISE_ADAGRAD and (state is None or state.numel() != shard.rows):
            raise TrackingError(
                f"mode '{self}' needs one accumulator per row, which {optimizer} does not keep "
                f"for table {fqn!r}; use mode 'momentum_diff', or RowWiseAdagrad"
            )

    def sample(self, table: Table, ids: Tensor) -> Tensor | None:
        """The present value of what the mode follows; None until an optimizer has been seen."""
        return table.read(ids) if self is Mode.EMBEDDING else _accumulator(table, ids)

    def states(self, table: Table, ids: Tensor, earlier: Tensor | None) -> Tensor | None:
        if self in (Mode.ID_ONLY, Mode.EMBEDDING):
            return earlier
        now = _accumulator(table, ids)
        if now is None:
            return torch.zeros(len(ids), device=table.device)
        if self is Mode.MOMENTUM_LAST:
            return _norms(now)
        return now - (now if earlier is None else earlier)

    def scores(self, table: Table, ids: Tensor, earlier: Tensor | None) -> Tensor:
        """How much each row has changed."""
        states = self.states(table, ids, earlier)
        assert states is not None
        if self is Mode.EMBEDDING:
            states = table.read(ids).float() - states.float()
        return _norms(states).nan_to_num(nan=torch.inf, posinf=torch.inf)


def _norms(rows: Tensor) -> Tensor:
    return rows.float().abs() if rows.dim() == 1 else torch.linalg.vector_norm(rows.float(), dim=1)


def _accumulator(table: Table, ids: Tensor) -> Tensor | None:
    """``[n]`` for row-wise state, averaged over column shards, and ``[n, columns]`` otherwise."""
    parts = []
    for shard in table.shards:
        if shard.accumulator is None:
            return None
        state = shard.accumulator()
        if state is None:
            parts.append(torch.zeros(len(ids), shard.cols, device=table.device))
        else:
            parts.append(state.index_select(0, ids.to(state.device)).to_dense())
    if not parts:
        return None
    if parts[0].dim() == 2 and parts[0].shape[1] > 1:
        return torch.cat(parts, dim=1)
    return torch.stack([part.reshape(-1) for part in parts]).mean(dim=0)
