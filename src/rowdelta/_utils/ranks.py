"""The ranks of a sharded model. With one process, each collective is a plain call."""

import contextlib
import datetime
import enum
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

_BEATS_PER_TIMEOUT = 10


def _nothing() -> None:
    pass


class Ranks:
    """Lets the ranks of a process group exchange small objects, and fail together.

    The methods up to ``call`` are collective: all ranks must call them, in the same order.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

    @staticmethod
    def beside(
        group: dist.ProcessGroup | None, timeout: float, on_wait: Callable[[], None] = _nothing
    ) -> "Ranks":
        """The same ranks, as ``SideRanks``."""
        if group is None or group.size() == 1:
            return Ranks()
        return SideRanks(group, timeout, on_wait)

    def gather(self, value: _T) -> list[_T]:
        """Every rank's ``value``, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(values, value, group=self._group)
        except RuntimeError as error:
            raise _lost(error) from error
        return values

    def run(self, action: Callable[[], _T]) -> list[_T]:
        """Every rank's result of ``action``. If it raises on any rank, all of them raise."""
        try:
            result = action()
        except Exception as error:
            with contextlib.suppress(RowDeltaError):
                self.gather((None, self._for_the_others(error)))
            raise
        outcomes: list[tuple[_T, RowDeltaError | None]] = self.gather((result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def everywhere(self, action: Callable[[], _T]) -> _T:
        """This rank's result of ``action``, which stays here. It raises on all ranks or none."""
        results: list[_T] = []
        self.run(lambda: results.append(action()))
        return results[0]

    def from_first(self, action: Callable[[], _T]) -> _T:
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
        """Tell the ranks that wait for this one that it is getting on. Any thread may call it."""

    def settle(self) -> None:
        """Wait for what an interrupted ``call`` has left running."""

    def close(self) -> None:
        """Release what ``beside`` has made."""

    def _for_the_others(self, error: BaseException) -> RowDeltaError:
        if isinstance(error, RowDeltaError):
            return type(error)(f"rank {self.rank}: {error}")
        return StreamError(f"rank {self.rank}: {type(error).__name__}: {error}")


class _Says(enum.Enum):
    """What a rank brings to a round."""

    VALUE = enum.auto()
    BUSY = enum.auto()  # it has nothing yet, so the others say the same again in the next round
    FAILED = enum.auto()  # it has left the call, which ends it for all


class _Message(NamedTuple):
    """One rank's share of a round."""

    says: _Says
    payload: Any = None


class SideRanks(Ranks):
    """The ranks on a connection of their own, apart from training's. Collectives need a ``call``.

    An exception anywhere in a call, on any rank, ends the call on all ranks and leaves them in step
    for the next. ``then`` runs on all of them or on none. Both hold for an interrupt too, since
    only a background thread talks to the other ranks.

    A rank waits ``timeout`` seconds for another, and starts over at each of its ``keep_alive``.
    Then ``on_wait`` is called.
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
        self._last_beat = 0.0
        self._in_call = False  # only the worker changes it

    def gather(self, value: _T) -> list[_T]:
        return self._worker.run(lambda: self._exchange(_Message(_Says.VALUE, value)))

    def call(self, body: Callable[[], _T], then: Callable[[_T], object] | None = None) -> _T:
        def finish() -> None:
            self._exchange(_Message(_Says.VALUE))
            self._in_call = False
            if then is not None:
                then(result)

        try:
            self._worker.submit(self._begin)
            result = body()
            self._worker.run(finish)
            return result
        except BaseException as error:
            failure = self._for_the_others(error)
            self._worker.submit(lambda: self._leave(failure))
            if isinstance(error, Exception):  # Ctrl-C does not wait for the others
                self.settle()
            raise

    def keep_alive(self) -> None:
        now = time.monotonic()
        if self._in_call and now - self._last_beat > self._timeout / _BEATS_PER_TIMEOUT:
            self._last_beat = now
            self._worker.submit(self._beat)

    def settle(self) -> None:
        self._worker.drain()

    def close(self) -> None:
        self._worker.stop()
        self._in_call = False
        self._connection = None

    def _begin(self) -> None:
        self._leave(StreamError(f"rank {self.rank} was interrupted"))  # twice, in the last call
        self._in_call = True

    def _leave(self, failure: RowDeltaError) -> None:
        if self._in_call:
            with contextlib.suppress(RowDeltaError):
                self._exchange(_Message(_Says.FAILED, failure))

    def _beat(self) -> None:
        if self._in_call:
            self._round(_Message(_Says.BUSY))

    def _exchange(self, message: _Message) -> list[Any]:
        if not self._in_call:
            raise StreamError("another rank has died or did not answer in time, or has failed")
        messages = self._round(message)
        while any(says is _Says.BUSY for says, _ in messages):
            messages = self._round(message)
        for says, failure in messages:
            if says is _Says.FAILED:
                self._in_call = False
                raise failure
        return [payload for _, payload in messages]

    def _round(self, message: _Message) -> list[_Message]:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        try:
            size = torch.tensor([len(data)], device="cpu")
            longest = max(map(int, self._all_gather(size)))
            padded = self._all_gather(torch.nn.functional.pad(data, (0, longest - len(data))))
        except RuntimeError as error:
            self._in_call = False
            raise _lost(error) from error
        messages = [pickle.loads(theirs.numpy().tobytes()) for theirs in padded]
        self._progress.note()
        others = messages[: self.rank] + messages[self.rank + 1 :]
        if any(says is _Says.BUSY for says, _ in others):
            self._on_wait()
        return messages

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        tensors = [torch.empty_like(tensor) for _ in range(self.size)]
        self._connection.allgather([tensors], [tensor]).wait()
        return tensors


def _connect(group: dist.ProcessGroup, timeout: float) -> Any:
    """A gloo connection among the group's ranks, which needs no word from any other rank.

    ``new_group`` would not do: on a subset of ranks it reads stale addresses when called twice.
    """
    store = group.get_group_store()
    number = store.add(f"rowdelta/connections/{group.rank()}", 1)
    meeting_point = dist.PrefixStore(f"rowdelta/{number}/", store)
    limit = datetime.timedelta(seconds=min(timeout, LONGEST_TIMEOUT))
    try:
        return dist.ProcessGroupGloo(meeting_point, group.rank(), group.size(), limit)
    except RuntimeError as error:
        raise _lost(error) from error


def _lost(error: RuntimeError) -> StreamError:
    return StreamError(f"another rank has died or did not answer in time: {error}")
