"""Notices writes to an optimizer's state outside its steps, by torch's version counters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from rowdelta._compat import torch_nn
from rowdelta.tracking.writes import optimizers
from rowdelta.trainer_state.adapters.base import RowState


@dataclass
class _Watched:
    """A tensor of the table ``name``. Holding it keeps its address from being given to another."""

    name: str
    tensor: Tensor
    version: int | None  # as of the last step or publish

    @property
    def is_written(self) -> bool:
        return self.version is None or torch_nn.version(self.tensor) != self.version


class StateWriteDetector:
    """Tells which tables of training state may have changed in rows that had no gradient.

    A fused kernel's own updates leave the counters alone, and those of a step are discounted.
    """

    def __init__(self) -> None:
        self._watched: dict[str, list[_Watched]] = {}
        self._by_optimizer: dict[Optimizer | None, list[_Watched]] = {}
        self._written: set[str] = set()
        optimizers.watch(self)

    def close(self) -> None:
        optimizers.unwatch(self)
        self._watched, self._by_optimizer = {}, {}

    def forget(self) -> None:
        """Count every table as written at the next ``take_unwritten``."""
        self._watched = {}

    def before(self, optimizer: Optimizer) -> None:
        self._written.update(w.name for w in self._by_optimizer.get(optimizer, ()) if w.is_written)

    def after(self, optimizer: Optimizer) -> None:
        for watched in self._by_optimizer.get(optimizer, ()):
            watched.version = torch_nn.version(watched.tensor)

    def take_unwritten(self, tables: Mapping[str, Sequence[RowState]]) -> set[str]:
        """Return the tables that have changed only where a gradient was, since the last call."""
        unwritten = set()
        watched: dict[str, list[_Watched]] = {}
        by_optimizer: dict[Optimizer | None, list[_Watched]] = {}
        for name, parts in tables.items():
            if not all(part.follows_gradient for part in parts):
                continue
            before = self._watched.get(name, [])
            is_same = [w.tensor.data_ptr() for w in before] == [p.values.data_ptr() for p in parts]
            if is_same and name not in self._written and not any(w.is_written for w in before):
                unwritten.add(name)
            watched[name] = [_Watched(name, p.values, torch_nn.version(p.values)) for p in parts]
            for part, now in zip(parts, watched[name], strict=True):
                by_optimizer.setdefault(part.optimizer, []).append(now)
        self._watched, self._by_optimizer, self._written = watched, by_optimizer, set()
        return unwritten
