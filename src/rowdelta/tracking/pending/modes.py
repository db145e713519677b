"""The five tracking modes: what each saves before a row changes, reports, and ranks rows by."""

import enum
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rowdelta.errors import ArgumentError, TrackingError
from rowdelta.model.storage import access
from rowdelta.model.storage.tables import Shard, Table

# Gets an optimizer's first state tensor for one shard. It returns None until the state exists.
Accumulator = Callable[[], Tensor | None]

# What users may give for a mode: its name, or a member of TorchRec's TrackingMode.
ModeName = str | enum.Enum


class Mode(enum.StrEnum):
    """What a tracker keeps of each pending row, beyond its id."""

    ID_ONLY = "id_only"
    EMBEDDING = "embedding"
    MOMENTUM_LAST = "momentum_last"
    MOMENTUM_DIFF = "momentum_diff"
    ROWWISE_ADAGRAD = "rowwise_adagrad"

    @classmethod
    def parse(cls, mode: ModeName) -> "Mode":
        name = mode.value if hasattr(mode, "value") else mode
        try:
            return cls(name)
        except ValueError:
            raise ArgumentError(f"mode {mode!r} is not one of {', '.join(cls)}") from None

    @property
    def needs_earlier(self) -> bool:
        return self not in (Mode.ID_ONLY, Mode.MOMENTUM_LAST)

    @property
    def needs_optimizer(self) -> bool:
        return self not in (Mode.ID_ONLY, Mode.EMBEDDING)


class StateReader:
    """Reads what the mode follows in one table: weights, or optimizer state. Ids are local.

    Raises:
        TrackingError: The table's fused optimizer keeps no state that the mode can read.
    """

    def __init__(self, mode: Mode, table: Table) -> None:
        self.mode = mode
        self._table = table
        self._accumulators: dict[Shard, Accumulator] = {}
        for shard in table.shards:
            if shard.fused_optimizer is not None:
                self.follow(shard, shard.fused_optimizer.name, shard.fused_optimizer.state)

    def follow(self, shard: Shard, optimizer: str, accumulator: Accumulator | None) -> None:
        """Note where the optimizer of ``shard`` keeps its state. Raise if that is of no use."""
        if not self.mode.needs_optimizer:
            return
        fqn = self._table.fqn
        if accumulator is None:
            raise TrackingError(
                f"mode '{self.mode}' reads optimizer state, but {optimizer} keeps none that "
                f"rowdelta knows for table {fqn!r}; use mode 'embedding', or another optimizer"
            )
        if self.mode is Mode.ROWWISE_ADAGRAD:
            state = accumulator()
            if state is None or state.numel() != shard.rows:
                raise TrackingError(
                    f"mode '{self.mode}' needs one accumulator per row, which {optimizer} does "
                    f"not keep for table {fqn!r}; use mode 'momentum_diff', or RowWiseAdagrad"
                )
        self._accumulators[shard] = accumulator

    def read(self, ids: np.ndarray) -> Tensor | None:
        """Return the present state of rows, or None if the mode's optimizer is not known yet."""
        return read_states([(self, ids)])[0]

    def states(self, ids: np.ndarray, earlier: Tensor | None) -> Tensor | None:
        """Return the states that ``get_unique`` reports, given the rows' earlier values."""
        if not self.mode.needs_optimizer:
            return earlier
        now = self.read(ids)
        if now is None:
            return torch.zeros(len(ids), device=self._table.device)
        if self.mode is Mode.MOMENTUM_LAST:
            return _norms(now)
        if earlier is None:
            earlier = now
        return now - earlier

    def scores(self, ids: np.ndarray, earlier: Tensor | None) -> Tensor:
        """Measure how much each row has changed."""
        states = self.states(ids, earlier)
        assert states is not None
        if self.mode is Mode.EMBEDDING:
            now = self.read(ids)
            assert now is not None
            states = now.float() - states.float()
        return _norms(states).nan_to_num(nan=torch.inf, posinf=torch.inf)

    def sources(self) -> list[Tensor] | None:
        """Return the state as a matrix for each shard, or None if the optimizer is not known."""
        if self.mode is Mode.EMBEDDING:
            return self._table.matrices()
        matrices = []
        for shard in self._table.shards:
            if shard not in self._accumulators:
                return None
            state = self._accumulators[shard]()
            if state is None:
                state = torch.zeros((), device=self._table.device).expand(shard.rows, shard.cols)
            matrices.append(state.detach() if state.dim() == 2 else state.detach().unsqueeze(1))
        return matrices or None


def read_states(wanted: Sequence[tuple[StateReader, np.ndarray]]) -> list[Tensor | None]:
    """Read the present state of rows of many tables, with one gather.

    Each result is ``[n, columns]``. For row-wise state it is ``[n]``, averaged over column shards.
    """
    if not wanted:
        return []
    sources = [reader.sources() for reader, _ in wanted]
    known = [
        (matrices, ids) for matrices, (_, ids) in zip(sources, wanted, strict=True) if matrices
    ]
    gathered = iter(access.gather(known))
    results: list[Tensor | None] = []
    for (reader, _), matrices in zip(wanted, sources, strict=True):
        if not matrices:
            results.append(None)
        elif reader.mode is Mode.EMBEDDING or matrices[0].shape[1] > 1:
            results.append(next(gathered))
        elif len(matrices) == 1:
            results.append(next(gathered).view(-1))
        else:
            results.append(next(gathered).mean(dim=1))
    return results


def _norms(rows: Tensor) -> Tensor:
    if rows.dim() == 1:
        return rows.float().abs()
    return torch.linalg.vector_norm(rows.float(), dim=1)
