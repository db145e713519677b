"""The ranks of a sharded model. With one process, each collective is a plain call."""

import datetime
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from rowdelta.errors import RowDeltaError, StreamError

_T = TypeVar("_T")


class Peers:
    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    @classmethod
    def beside(cls, group: Any, timeout: float) -> "Peers":
        """The same ranks on a gloo group of their own, apart from training's. Collective."""
        if group is None or group.size() == 1:
            return cls()
        ranks = dist.get_process_group_ranks(group)
        return cls(
            dist.new_group(
                ranks,
                timeout=datetime.timedelta(seconds=timeout),
                backend="gloo",
                use_local_synchronization=len(ranks) != dist.get_world_size(),
            )
        )

    def gather(self, value: _T) -> list[_T]:
        """Every rank's ``value``, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(values, value, group=self._group)
        except RuntimeError as error:
            raise StreamError(
                f"another rank has died or did not answer in time: {error}"
            ) from error
        return values

    def run(self, action: Callable[[], _T]) -> list[_T]:
        """Every rank's result of ``action``. If it raises on any rank, all of them raise."""
        try:
            result = action()
        except Exception as error:
            kind = type(error) if isinstance(error, RowDeltaError) else StreamError
            self.gather((None, kind(f"rank {self.rank}: {error}")))
            raise
        outcomes = self.gather((result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def close(self) -> None:
        """Release a group made by ``beside``."""
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None
