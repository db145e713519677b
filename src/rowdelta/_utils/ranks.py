"""Collectives among the ranks of a sharded model. With one process, each is a plain call."""

import contextlib
import datetime
import pickle
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from rowdelta._utils.locks import LONGEST_TIMEOUT
from rowdelta._utils.worker import Progress, Worker
from rowdelta.errors import RowDeltaError, StreamError

_T = TypeVar("_T")

_HEARTBEATS_PER_TIMEOUT = 10


def _nothing() -> None:
    pass


class Ranks:
    """Lets the ranks of a process group exchange small objects, and fail together.

    All ranks must make the same calls in the same order, except for ``keep_alive``, ``settle``
    and ``close``.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

    @staticmethod
    def connect(
        group: dist.ProcessGroup | None, timeout: float, on_wait: Callable[[], None] = _nothing
    ) -> "Ranks":
        """Connect the group's ranks as ``BackgroundRanks``. A single rank needs no connection."""
        if group is None or group.size() == 1:
            return Ranks()
        return BackgroundRanks(group, timeout, on_wait)

    def gather(self, value: _T) -> list[_T]:
        """Return every rank's ``value``, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(values, value, group=self._group)
        except RuntimeError as error:
            raise _lost_rank_error(error) from error
        return values

    def run(self, action: Callable[[], _T]) -> list[_T]:
        """Return every rank's result of ``action``. If it raises on any rank, all of them raise."""
        try:
            result = action()
        except Exception as error:
            with contextlib.suppress(RowDeltaError):
                self.gather((None, self._error_for_peers(error)))
            raise
        outcomes: list[tuple[_T, RowDeltaError | None]] = self.gather((result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def on_all_ranks(self, action: Callable[[], _T]) -> _T:
        """Run ``action`` and return only this rank's result. If any rank raises, all of them do."""
        results: list[_T] = []
        self.run(lambda: results.append(action()))
        return results[0]

    def on_rank0(self, action: Callable[[], _T]) -> _T:
        """Run ``action`` on rank 0 alone, and give its result or its error to every rank."""
        results = self.run(action if self.rank == 0 else _nothing)
        return cast(_T, results[0])

    def call(self, body: Callable[[], _T], then: Callable[[_T], object] | None = None) -> _T:
        """Run ``body``, which may use the other collectives, and pass its result to ``then``."""
        result = body()
        if then is not None:
            then(result)
        return result

    def keep_alive(self) -> None:
        """Reset the timeout of the ranks that wait for this one. Any thread may call this."""

    def settle(self) -> None:
        """Wait for what an interrupted ``call`` has left running."""

    def close(self) -> None:
        """Release the ranks' own connection and thread, if they have any."""

    def _error_for_peers(self, error: BaseException) -> RowDeltaError:
        if isinstance(error, RowDeltaError):
            return type(error)(f"rank {self.rank}: {error}")
        return StreamError(f"rank {self.rank}: {type(error).__name__}: {error}")


class _RankMessage(NamedTuple):
    """What one rank reports in one round of all-gather."""

    value: Any = None
    is_busy: bool = False  # the rank has no value yet, so the others resend theirs next round
    failure: RowDeltaError | None = None  # the rank has left the call, which ends the call for all


class BackgroundRanks(Ranks):
    """Ranks with their own connection and thread. Their collectives work only inside ``call``.

    An exception anywhere in a call, on any rank, ends the call on all ranks and leaves them in step
    for the next. ``then`` runs on all of them or on none. Both hold for an interrupt too, since
    only the background thread talks to the other ranks.

    A rank waits ``timeout`` seconds for another. Each ``keep_alive`` of the other restarts that
    wait, and calls the waiting rank's ``on_wait``.
    """

    def __init__(
        self, group: dist.ProcessGroup, timeout: float, on_wait: Callable[[], None]
    ) -> None:
        super().__init__(group)
        self._connection: Any = _connect(group, timeout)
        self._timeout = timeout
        self._on_wait = on_wait
        self._progress = Progress(2 * timeout)  # gloo gives up first
        self._worker = Worker("rowdelta-ranks", "the exchange between ranks", self._progress)
        weakref.finalize(self, self._worker.stop).atexit = False
        self._last_heartbeat = 0.0
        self._in_call = False  # only the worker changes it

    def gather(self, value: _T) -> list[_T]:
        return self._worker.run(lambda: self._exchange(_RankMessage(value)))

    def call(self, body: Callable[[], _T], then: Callable[[_T], object] | None = None) -> _T:
        def finish() -> None:
            self._exchange(_RankMessage())
            self._in_call = False
            if then is not None:
                then(result)

        try:
            self._worker.submit(self._begin)
            result = body()
            self._worker.run(finish)
            return result
        except BaseException as error:
            failure = self._error_for_peers(error)
            self._worker.submit(lambda: self._leave(failure))
            if isinstance(error, Exception):  # Ctrl-C does not wait for the others
                self.settle()
            raise

    def keep_alive(self) -> None:
        now = time.monotonic()
        if self._in_call and now - self._last_heartbeat > self._timeout / _HEARTBEATS_PER_TIMEOUT:
            self._last_heartbeat = now
            self._worker.submit(self._heartbeat)

    def settle(self) -> None:
        self._worker.drain()

    def close(self) -> None:
        self._worker.stop()
        self._in_call = False
        self._connection = None

    def _begin(self) -> None:
        self._leave(StreamError(f"rank {self.rank} was interrupted"))  # if the last call never left
        self._in_call = True

    def _leave(self, failure: RowDeltaError) -> None:
        if self._in_call:
            with contextlib.suppress(RowDeltaError):
                self._exchange(_RankMessage(failure=failure))

    def _heartbeat(self) -> None:
        if self._in_call:
            self._round(_RankMessage(is_busy=True))

    def _exchange(self, message: _RankMessage) -> list[Any]:
        if not self._in_call:
            raise StreamError("another rank has died or did not answer in time, or has failed")
        messages = self._round(message)
        while any(theirs.is_busy for theirs in messages):
            messages = self._round(message)
        for theirs in messages:
            if theirs.failure is not None:
                self._in_call = False
                raise theirs.failure
        return [theirs.value for theirs in messages]

    def _round(self, message: _RankMessage) -> list[_RankMessage]:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        try:
            size = torch.tensor([len(data)], device="cpu")
            longest = max(map(int, self._all_gather(size)))
            padded = self._all_gather(torch.nn.functional.pad(data, (0, longest - len(data))))
        except RuntimeError as error:
            self._in_call = False
            raise _lost_rank_error(error) from error
        messages = [pickle.loads(theirs.numpy().tobytes()) for theirs in padded]
        self._progress.note()
        others = messages[: self.rank] + messages[self.rank + 1 :]
        if any(theirs.is_busy for theirs in others):
            self._on_wait()
        return messages

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        tensors = [torch.empty_like(tensor) for _ in range(self.size)]
        self._connection.allgather([tensors], [tensor]).wait()
        return tensors


def _connect(group: dist.ProcessGroup, timeout: float) -> Any:
    """Open a gloo connection among the group's ranks, without involving ranks outside the group.

    ``new_group`` would not do: on a subset of ranks it reads stale addresses when called twice.
    """
    store = group.get_group_store()
    number = store.add(f"rowdelta/connections/{group.rank()}", 1)
    rendezvous = dist.PrefixStore(f"rowdelta/{number}/", store)
    limit = datetime.timedelta(seconds=min(timeout, LONGEST_TIMEOUT))
    try:
        return dist.ProcessGroupGloo(rendezvous, group.rank(), group.size(), limit)
    except RuntimeError as error:
        raise _lost_rank_error(error) from error


def _lost_rank_error(error: RuntimeError) -> StreamError:
    return StreamError(f"another rank has died or did not answer in time: {error}")
