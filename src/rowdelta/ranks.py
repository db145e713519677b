"""The ranks of a sharded model. With one process, each collective is a plain call."""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch.distributed as dist

from rowdelta.errors import RowDeltaError, StreamError

_T = TypeVar("_T")


class Ranks:
    """Lets the ranks of a process group exchange small objects, and fail together.

    Every method is collective: all ranks must call it, in the same order.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

    @classmethod
    def beside(cls, group: dist.ProcessGroup | None, timeout: float) -> "Ranks":
        """The same ranks on a gloo group of their own, apart from training's."""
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

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block that raises on all ranks if it raises on any."""
        try:
            yield
        except Exception as error:
            self._report(error)
            raise
        self._collect(None)

    def run(self, action: Callable[[], _T]) -> list[_T]:
        """Every rank's result of ``action``. If it raises on any rank, all of them raise."""
        try:
            result = action()
        except Exception as error:
            self._report(error)
            raise
        return self._collect(result)

    def from_first(self, action: Callable[[], _T]) -> _T:
        """Run ``action`` on rank 0 alone, and give its result or its error to every rank."""
        results = self.run(action if self.rank == 0 else lambda: None)
        return cast(_T, results[0])

    def close(self) -> None:
        """Release a group made by ``beside``."""
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None

    def _report(self, error: Exception) -> None:
        """Answer the other ranks' ``_collect`` with a failure."""
        kind = type(error) if isinstance(error, RowDeltaError) else StreamError
        self.gather((None, kind(f"rank {self.rank}: {error}")))

    def _collect(self, result: _T) -> list[_T]:
        outcomes: list[tuple[_T, RowDeltaError | None]] = self.gather((result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]
