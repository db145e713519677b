"""Queues decoded requests, and decides which of them run together, and on which thread.

Whenever the model is free, it takes what is queued, so an idle server adds no wait.

A short call runs on the event loop itself. Every torch op releases the GIL, so on a thread it would
have to win it back from the busy loop dozens of times, which takes longer than the call. Long
calls, and those that must wait for a commit, run on a thread, so that probes get answers.
"""

import asyncio
import collections
import functools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from rowdelta.serve.core.metrics import ServerMetrics
from rowdelta.serve.core.model import InferenceModel
from rowdelta.serve.settings import ServerSettings
from rowdelta.serve.signature.outputs import Outputs
from rowdelta.serve.signature.signature import Batch
from rowdelta.types import Position

_SHORT_CALL_SECONDS = 0.02
_TURNS_TO_WAIT = 8
_MAX_WAIT_SECONDS = 0.01  # for as long as more requests keep coming
_DECAY = 0.5  # how much of a slow call's time the next estimate remembers

Answer = tuple[Outputs, Position]


class _Job(NamedTuple):
    """A queued request."""

    model: InferenceModel
    batch: Batch
    future: asyncio.Future[Answer]
    queued_at: float
    may_merge: bool


class _Outcome(NamedTuple):
    """What came of a call: the result of ``InferenceModel.run``, or its error."""

    result: tuple[Sequence[Outputs | None], Position] | Exception
    started: float
    seconds: float
    cpu_seconds: float  # which leave out waits for a commit, and for the GIL


class RequestScheduler:
    """Runs the requests of one worker. Only the event loop may call it."""

    def __init__(self, settings: ServerSettings, metrics: ServerMetrics) -> None:
        self._max_examples = settings.batch or 0
        self._max_ids = settings.limits.max_ids
        self._max_bytes = settings.limits.max_body
        self._metrics = metrics
        self._queue: collections.deque[_Job] = collections.deque()
        self._threads = ThreadPoolExecutor(settings.threads, "rowdelta-request")
        self._free_threads = settings.threads
        self._may_run_on_loop = settings.threads == 1
        self._is_dispatch_due = False
        self._turns_to_wait = 0
        # How long calls take, by the size class of their inputs, for the program in ``_timed``.
        self._estimates: dict[tuple[int, int], float] = {}
        self._timed: object = None

    def submit(self, model: InferenceModel, batch: Batch) -> asyncio.Future[Answer]:
        """Queue a request. Cancelling the future drops it, unless it is running already."""
        future = asyncio.get_running_loop().create_future()
        may_merge = 0 < (batch.size or 0) < self._max_examples
        self._queue.append(_Job(model, batch, future, time.perf_counter(), may_merge))
        self.expect_more()
        self._dispatch_soon()
        return future

    def expect_more(self) -> None:
        """Let the event loop turn a few times, for some microseconds, before the next merged call.

        A request that has arrived needs two turns to reach the queue, and gRPC hands its calls over
        one by one. Without this, calls would have half as many requests, or only one.
        """
        self._turns_to_wait = _TURNS_TO_WAIT

    def _dispatch_soon(self) -> None:
        if self._queue and self._free_threads and not self._is_dispatch_due:
            self._is_dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._is_dispatch_due = False
        self._turns_to_wait -= 1
        jobs = [] if self._turns_to_wait > 0 and self._may_wait() else self._take_jobs()
        if jobs:
            size_class = self._size_class(jobs)
            is_short = self._estimates.get(size_class, 1.0) < _SHORT_CALL_SECONDS
            outcome = _run(jobs, wait=False) if is_short and self._may_run_on_loop else None
            if outcome is None or isinstance(outcome.result, BlockingIOError):
                self._free_threads -= 1
                running = asyncio.get_running_loop().run_in_executor(
                    self._threads, _run, jobs, True
                )
                running.add_done_callback(functools.partial(self._on_thread_done, jobs, size_class))
            else:
                self._finish(jobs, size_class, outcome)
        self._dispatch_soon()

    def _may_wait(self) -> bool:
        first = self._queue[0]
        return first.may_merge and time.perf_counter() < first.queued_at + _MAX_WAIT_SECONDS

    def _take_jobs(self) -> list[_Job]:
        """Take the oldest request, and all that can merge with it. The rest keep their order."""
        queue = self._queue
        while queue and queue[0].future.cancelled():
            queue.popleft()
        if not queue:
            return []
        first = queue.popleft()
        if queue and self._max_examples and first.batch.size is None:
            first.model.served.merger.note_request_without_size()
        if not queue or not first.may_merge or first.model.served.merger.refusal is not None:
            return [first]
        jobs, key = [first], first.batch.merge_key
        examples, num_ids, nbytes = first.batch.largest, first.batch.num_ids, first.batch.nbytes
        most_examples = min(self._max_examples, first.batch.signature.max_batch)
        for _ in range(len(queue)):
            job = queue.popleft()
            batch = job.batch
            has_room = (
                examples + batch.largest <= most_examples
                and num_ids + batch.num_ids <= self._max_ids
                and nbytes + batch.nbytes <= self._max_bytes
            )
            if has_room and job.may_merge and batch.merge_key == key and not job.future.cancelled():
                jobs.append(job)
                examples += batch.largest
                num_ids += batch.num_ids
                nbytes += batch.nbytes
            else:
                queue.append(job)
        return jobs

    def _size_class(self, jobs: list[_Job]) -> tuple[int, int]:
        if jobs[0].batch.signature is not self._timed:
            self._timed, self._estimates = jobs[0].batch.signature, {}
        examples = sum([job.batch.largest for job in jobs])
        return examples.bit_length(), sum([job.batch.nbytes for job in jobs]).bit_length()

    def _on_thread_done(
        self, jobs: list[_Job], size_class: tuple[int, int], done: asyncio.Future[_Outcome]
    ) -> None:
        self._free_threads += 1
        self._finish(jobs, size_class, done.result())
        self._dispatch_soon()

    def _finish(self, jobs: list[_Job], size_class: tuple[int, int], outcome: _Outcome) -> None:
        """Answer the requests of a call. Those that have to run alone go back to the queue."""
        if isinstance(outcome.result, Exception):
            for job in jobs:
                if not job.future.cancelled():
                    job.future.set_exception(outcome.result)
            return
        answers, position = outcome.result
        waits, examples, unanswered = [], 0, []
        for job, outputs in zip(jobs, answers, strict=True):
            if outputs is None:
                unanswered.append(job._replace(may_merge=False))
                continue
            waits.append(outcome.started - job.queued_at)
            examples += job.batch.largest
            if not job.future.cancelled():
                job.future.set_result((outputs, position))
        self._queue.extendleft(reversed(unanswered))
        if waits:
            self._metrics.note_call(examples, waits, outcome.seconds)
        if not unanswered:
            earlier = _DECAY * self._estimates.get(size_class, 0)
            self._estimates[size_class] = max(outcome.cpu_seconds, earlier)


def _run(jobs: list[_Job], wait: bool) -> _Outcome:
    started, cpu_started = time.perf_counter(), time.thread_time()
    try:
        result: tuple[Sequence[Outputs | None], Position] | Exception
        result = jobs[0].model.run([job.batch for job in jobs], wait)
    except Exception as error:
        result = error
    return _Outcome(
        result, started, time.perf_counter() - started, time.thread_time() - cpu_started
    )
