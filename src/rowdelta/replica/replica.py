"""``Replica``: the serving end of the log."""

import contextlib
import copy
import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn

from rowdelta import metrics
from rowdelta._compat import torch_threads
from rowdelta._utils import forks
from rowdelta._utils.arguments import (
    check_flag,
    check_path,
    check_seconds,
    check_type,
    checked_count,
    checked_timeout,
)
from rowdelta._utils.locks import Mutex
from rowdelta._utils.ranks import Ranks
from rowdelta._utils.worker import Progress
from rowdelta.delta.apply import Target
from rowdelta.delta.name_mapping import NameMapping
from rowdelta.errors import ArgumentError, DeltaError, RetryRequestError, RowDeltaError, StreamError
from rowdelta.ir.deploy.builder import ProgramBuilder
from rowdelta.ir.pt2.allowed_ops import LoadPermissions
from rowdelta.ir.runtime.program import Program
from rowdelta.log.read import channels
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import (
    LocalStore,
    StorageOptions,
    Url,
    WatchedStore,
    address_of,
    open_store,
)
from rowdelta.metrics import CallTimer, ReplicaMetrics, ReplicaStatus
from rowdelta.model.storage.packing import Quantize
from rowdelta.replica import opening
from rowdelta.replica.opening import OnWait
from rowdelta.replica.shared.control import DirectoryIdentity
from rowdelta.replica.sync import audit
from rowdelta.replica.sync.commit_reader import CommitReader
from rowdelta.replica.sync.follower import Follower, LeaderElection
from rowdelta.replica.sync.notifier import CommitNotifier, OnCommit
from rowdelta.replica.sync.program_loader import ProgramLoader
from rowdelta.replica.sync.served_model import PrivateServedModel, ServedModel
from rowdelta.replica.sync.syncer import Syncer
from rowdelta.tracking.pending.modes import ModeName
from rowdelta.tracking.tracker import DEFAULT_CONSUMER, tracker_of
from rowdelta.types import FeatureStats, PathLike, Position

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 8  # at a request that finds the row store ahead of the replica

_WAKE_EARLY_BELOW_SECONDS = 1.0  # a longer interval is meant to space commits out


class Replica:
    """Keeps ``target`` at a state that was published to the log at ``url``, and serves from it.

    A commit is read and checked in full before any of it is written. Requests run side by side,
    wait only while rows are written, and so see all of a commit or none. A request puts the
    target in eval mode; a sync alone does not.

    For a sharded target, all ranks must create the replica, and call ``sync`` and ``audit``
    together. Leaving a ``with`` block stops following. In a forked child the replica goes on with a
    copy of the target, and follows if it did in the parent.

    Args:
        target: An eager, sharded, loaded, rebuilt, compiled or quantized model.
        url: The log's directory or fsspec URL.
        rename: Maps prefixes of the log's names to the target's, such as ``{"model.": ""}``.
        subset: Let the target lack tables and tensors that the log has. They are not fetched.
        channel: Go to the seq that ``promote`` has given this channel, and no further.
        on_commit: Called with each commit as a ``Delta``, once it is visible, while requests go on.
            A snapshot comes in chunks. If it raises, so does ``sync``, and the next sync retries.
        serve_initial_weights: Answer from the target's own weights until a commit is applied.
            Otherwise a request raises StreamError until then.
        staging_dir: Where a commit of over 128 MiB waits between being checked and written.
        timeout: How many seconds to wait for a lock, a file, or a rank that makes no progress.
        storage_options: Passed to fsspec.
    """

    def __init__(
        self,
        target: nn.Module,
        url: Url,
        *,
        rename: Mapping[str, str] | None = None,
        subset: bool = False,
        channel: str | None = None,
        on_commit: OnCommit | None = None,
        serve_initial_weights: bool = False,
        staging_dir: PathLike | None = None,
        timeout: float = 300.0,
        storage_options: StorageOptions = None,
    ) -> None:
        timeout = checked_timeout(timeout)
        _check_options(channel, on_commit, staging_dir)
        check_flag("serve_initial_weights", serve_initial_weights)
        first = Target(target, NameMapping.of(rename, subset))
        self._channel = channel
        self._program_name: str | None = None
        self._timeout = timeout
        self._progress = Progress(timeout)
        store = open_store(url, storage_options)
        self._is_local = isinstance(store, LocalStore)
        self._log = Log(WatchedStore(store, self._note_progress, timeout))
        self._ranks = Ranks.connect(first.view.group, timeout, self._progress.note)
        self._syncing = Mutex("this replica's sync", StreamError, timeout)
        self._reader = CommitReader(self._log, self._ranks, staging_dir, self._note_progress)
        self._on_commit = on_commit
        self._election = LeaderElection()
        self._serve_from(PrivateServedModel(first, timeout))
        self._is_syncing = False
        self._last_error: Exception | None = None
        self._serves_initial_weights = serve_initial_weights
        self._following = Mutex("this replica's follower", StreamError, timeout)
        self._follower: Follower | None = None
        self._is_new_fork = False
        self._torch_threads = _TorchThreadPool()
        forks.pause_for_forks(self._torch_threads)
        forks.watch(self)

    @classmethod
    def open(
        cls,
        url: Url,
        program: str | None = None,
        device: torch.device | str | None = None,
        shared: PathLike | None = None,
        channel: str | None = None,
        timeout: float = 300.0,
        *,
        quantize: Quantize | None = None,
        row_store: str | None = None,
        cache_bytes: int | None = None,
        allow_native: bool = False,
        allow_pickle: bool = False,
        allow_ops: Sequence[str] = (),
        on_commit: OnCommit | None = None,
        on_wait: OnWait | None = None,
        check_program: Callable[[Program], object] | None = None,
        mode: ModeName = "id_only",
        consumers: Sequence[str] = (DEFAULT_CONSUMER,),
        num_runners: int = 1,
        staging_dir: PathLike | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Open a replica of a program that the trainer has put in the log, and wait until ready.

        A new program, or a snapshot, is built beside the one in service and then swapped in, which
        takes the memory of both for a while. If it fails to load, the old one goes on serving, and
        ``sync`` raises.

        Args:
            url: The log's directory or fsspec URL.
            program: The program's name, if the trainer has published several.
            device: Where the program runs. By default, on the CPU.
            shared: A directory on this host, for a replica on the CPU under Linux. All processes
                that name it serve from one copy of the weights, at one position, and share their
                marks and metrics. Of those that follow, one does the work, and another takes over
                if it dies. The directory outlasts them, so a restart fetches only what is new.
            channel: See ``Replica``.
            timeout: See ``Replica``. It also limits the wait for a first commit or promotion.
            quantize: Hold the tables as ``"int8"``, ``"int4"`` or ``"fp16"``. Rows are converted as
                they arrive, to the bytes that TorchRec's own quantization gives.
            row_store: The URL of a Valkey or Redis server or cluster, which ``rowdelta follow``
                keeps fresh. The replica then fetches the rows of its large tables from there.
            cache_bytes: The size of its cache of those rows. By default, 1 GiB.
            allow_native: Accept a compiled package. Whoever can write to the log then runs code
                in this process.
            allow_pickle: Accept pickles, as ``load`` does. The risk is that of ``allow_native``.
            allow_ops: Further ops that the program may call. See ``load``.
            on_commit: See ``Replica``.
            on_wait: Called now and then before ``open`` returns, with a sentence on what it is
                waiting for, and whether that is a fault, such as a missing channel.
            check_program: Called with each new program, before it has weights. If it raises, the
                program is treated as one that failed to load.
            mode: The tracking mode of the program's tracker.
            consumers: The tracker's consumers. Rows that they have not read survive a swap.
            num_runners: How many requests a compiled package runs at once. See ``aot_load``.
            staging_dir: See ``Replica``.
            storage_options: Passed to fsspec.

        Raises:
            StreamError: The log is out of reach, or has no commit within ``timeout``.
            FormatError: The log has no program, or no state that can be loaded.
        """
        timeout = checked_timeout(timeout)
        check_type("program", program, str | None, "the name of a program in the log")
        _check_options(channel, on_commit, staging_dir)
        check_type("on_wait", on_wait, Callable | None, "a function of a sentence and a flag")
        check_type("check_program", check_program, Callable | None, "a function of a Program")
        on_wait = on_wait or (lambda *_: None)
        if shared is not None:
            opening.check_shareable(shared, device)
        store = opening.row_store_options(row_store, cache_bytes, shared, timeout)
        tables = opening.table_options(quantize, store, mode)
        parse = functools.partial(
            ProgramBuilder,
            device=device,
            permissions=LoadPermissions.of(allow_pickle, allow_ops, allow_native),
            mode=mode,
            consumers=consumers,
            num_runners=num_runners,
            tables=tables,
        )
        log = Log(WatchedStore(open_store(url, storage_options), lambda: None, timeout))
        loader = ProgramLoader(log, program, parse, check_program)
        identity = DirectoryIdentity(address_of(url), channel, program, quantize)
        if store is not None:
            first = opening.open_remote(log, loader, store, identity, timeout, on_wait)
        elif shared is not None:
            first = opening.open_shared(log, loader, shared, identity, timeout, on_wait)
        else:
            first = opening.open_private(log, loader, channel, timeout, on_wait)
        replica = cls(
            first.served.target.module,
            url,
            channel=channel,
            on_commit=on_commit,
            staging_dir=staging_dir,
            timeout=timeout,
            storage_options=storage_options,
        )
        replica._election = first.election
        replica._serve_from(first.served, loader, first.make_syncer)
        replica._program_name = program
        with replica._reader.reporting_downloads(opening.download_reporter(on_wait)):
            replica._sync_until_ready(first.must_sync)
        return replica

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Serve one request: call the target, while no commit is being written.

        Raises:
            StreamError: The target holds no published state. See ``status.ready``. Or its row
                store cannot supply a row.
        """
        self._resume_after_fork()
        with self._served.counters.time_call() as timer:
            for attempts_left in reversed(range(MAX_ATTEMPTS)):
                try:
                    return self._request_lock.read(self._serve, timer, args, kwargs)
                except RetryRequestError as error:
                    self._catch_up_for(error, is_last=not attempts_left)

    @contextlib.contextmanager
    def pinned(self, wait: bool = True) -> Iterator[nn.Module]:
        """Hold the target at one position for several calls, and yield it.

        Commits wait for the block to end. Other requests go on, after a short wait at most.

        Args:
            wait: If False, raise BlockingIOError instead of waiting for a commit. An event loop can
                then hand the request to a thread, which waits.

        Raises:
            RetryRequestError: The row store had moved past this position. The replica has caught up
                by now, so run the block again.
        """
        self._resume_after_fork()
        with self._served.counters.time_call() as timer:
            try:
                with self._request_lock.reading(wait):
                    if not wait and self._served.may_block:
                        raise BlockingIOError("this request may have to wait")
                    timer.end_wait()
                    yield self._servable_target().module
            except RetryRequestError as error:
                if not wait:
                    raise BlockingIOError("this replica has to catch up first") from error
                self._catch_up_for(error, is_last=False)
                raise

    @property
    def target(self) -> nn.Module:
        """The model being served.

        Assigning another model swaps it in between two requests. The next ``sync`` goes on from
        that model's own position, and requests raise while it has none. It must be on as many ranks
        as the old one.

        A replica from ``open`` refuses an assignment. It replaces its target by itself, so do not
        keep a reference to that.
        """
        self._try_to_resume_after_fork()
        return self._served.current_target().module

    @target.setter
    def target(self, module: nn.Module) -> None:
        self._check_outside_requests("the target cannot be replaced")
        if self._syncer.rollout is not None:
            raise ArgumentError("a replica from Replica.open takes its targets from the log")
        target = Target(module, self._served.target.name_mapping)
        if target.view.num_ranks != self._ranks.size:
            raise ArgumentError(
                f"the new target is on {target.view.num_ranks} ranks, and this Replica on "
                f"{self._ranks.size}; make a new Replica"
            )
        self._syncing.run(self._swap, target)

    @property
    def position(self) -> Position | None:
        """The position of the served state, or None before the first commit is applied."""
        self._try_to_resume_after_fork()
        return self._served.position

    @property
    def status(self) -> ReplicaStatus:
        """How fresh the replica is. Reading this does not touch the log."""
        self._try_to_resume_after_fork()
        position, committed, metadata = self._served.state or (None, None, None)
        lag = max(0, self._served.latest_seq - (0 if position is None else position.seq))
        age = None if committed is None else time.time() - committed
        return ReplicaStatus(position, lag, age, self._current_error(), copy.deepcopy(metadata))

    def metrics(self) -> ReplicaMetrics:
        """Return the metrics that ``rowdelta serve`` exports, without touching the log."""
        features = {}
        with contextlib.suppress(RowDeltaError):  # the other metrics show what is wrong
            features = self._request_lock.read(self._feature_stats)
        status, counts = self.status, self._served.counters.read()
        file = self._served.target.program
        return ReplicaMetrics(
            status.position,
            status.lag,
            status.age,
            is_failing=status.last_error is not None,
            commits_applied=counts[metrics.COMMITS],
            rows_applied=counts[metrics.ROWS],
            bytes_applied=counts[metrics.BYTES],
            sync_errors=counts[metrics.ERRORS],
            request_errors=counts[metrics.FAILED_CALLS],
            lock_wait_seconds=counts[metrics.WAIT_MICROSECONDS] / 1e6,
            requests=metrics.latency_in(counts),
            features=features,
            channel=self._channel,
            program=self._program_name,
            program_checksum=None if file is None else file.checksum,
            metadata=status.metadata,
            row_store=self._served.row_store_metrics(),
        )

    def sync(self, to: int | None = None) -> int:
        """Apply the new commits, and return the seq reached, or 0 if the log has had no commit.

        A damaged commit is skipped by way of a later snapshot. If there is none, the replica stops
        at the last good state and raises. An interrupted write of a commit is finished first.

        Args:
            to: Go to this seq, which may lie behind the replica, but not beyond its channel.

        Raises:
            StreamError: The log is out of reach, or a wait has exceeded ``timeout``.
            FormatError: A commit or a program that is needed is damaged or missing.
            DeltaError: A commit does not fit the target.
            ArgumentError: ``to`` is not in the log, is beyond the channel, or is given to a
                replica that follows or has a row store.
        """
        self._check_outside_requests("sync cannot be called")
        self._resume_after_fork()
        if to is not None:
            to = checked_count("to", to)
            if self._follower is not None:
                raise ArgumentError(
                    f"a replica that follows would not stay at seq {to}; close() it first, or give "
                    "it a channel"
                )
        return self._syncing.run(self._run_sync, lambda: self._syncer.sync(to, self._progress.note))

    def audit(self) -> list[str]:
        """Return the tables and dense tensors whose values differ from the log's.

        It hashes the whole target, at the position that it serves. What is quantized, has a lower
        precision than the trainer's or lies in a row store is compared with the log's own rows, so
        those are downloaded. Requests go on meanwhile, and commits wait. The next ``sync`` restores
        what differs.

        Raises:
            AuditError: The target is at no position that the log can vouch for.
        """
        self._check_outside_requests("audit cannot be called")
        self._resume_after_fork()
        return self._syncing.run(self._served.run_as_writer, self._audit, self._progress.note)

    def follow(self, interval: float = 0.2) -> Self:
        """Sync every ``interval`` seconds in the background until ``close``, and return ``self``.

        Errors show in ``status``. With a log on a local disk, an interval of under a second ends as
        soon as a commit lands.
        """
        if self._ranks.size > 1:
            raise ArgumentError(
                "a sharded replica cannot follow in the background: call sync() on all ranks"
            )
        check_seconds("interval", interval)
        self._following.run(self._start_following, interval)
        return self

    def close(self) -> None:
        """Stop following. The replica can still serve and sync."""
        follower = self._follower
        if follower is not None and not self._is_new_fork:
            # Inside a request, the follower may be waiting for this very thread.
            follower.stop(0 if self._request_lock.is_reader else self._timeout)
        self._follower = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def after_fork(self) -> None:
        """Note the fork, but do not follow yet: a child such as a data loader never serves.

        :meta private:
        """
        self._is_new_fork = True
        self._is_syncing = False

    # Starting

    def _serve_from(
        self,
        served: ServedModel,
        loader: ProgramLoader | None = None,
        make_syncer: Callable[..., Syncer] = Syncer,
    ) -> None:
        """Set up syncing for a model. Only a replica from ``open`` has a ``loader``."""
        self._served = served
        self._request_lock = served.lock
        # After ``open``, ``on_commit`` starts with a snapshot, even if the directory has a state.
        position = served.target.position if loader is None else None
        self._notifier = CommitNotifier(self._on_commit, position, self._reader)
        self._syncer = make_syncer(served, self._reader, self._notifier, self._channel, loader)

    def _sync_until_ready(self, must_sync: bool) -> None:
        """Run the first sync. If it fails once there is a state, leave the error to ``status``."""
        with contextlib.suppress(RowDeltaError):  # retention may have overtaken the download
            if must_sync:
                self.sync()
        if self.position is None or self._served.target.is_unfilled:
            self.sync()
        if self.position is None:
            raise StreamError(f"{self._syncer.empty_reason} any more")

    # Following, and forks

    def _resume_after_fork(self) -> None:
        """Follow again at the first use in a forked child, if the parent was following."""
        if self._is_new_fork:
            self._following.run(self._start_following, None)

    def _try_to_resume_after_fork(self) -> None:
        with contextlib.suppress(StreamError):  # it is kept as the last error
            self._resume_after_fork()

    def _start_following(self, interval: float | None) -> None:
        """Start a follower unless one runs. None stands for the parent's interval, after a fork."""
        if self._is_new_fork:
            self._check_forkable()
            self._served.rejoin()
            if interval is None and self._follower is not None:
                interval = self._follower.interval
            self._follower = None
            self._is_new_fork = False
        if interval is not None and (self._follower is None or self._follower.is_stopping):
            is_cheap_to_check = self._is_local and self._channel is None
            wakes_early = is_cheap_to_check and interval < _WAKE_EARLY_BELOW_SECONDS
            election = self._election
            is_due = election.wake_condition(self._syncer.has_new_commit if wakes_early else None)
            stand_by = functools.partial(self._syncing.run, self._run_sync, self._track_leader)
            step = functools.partial(election.run_round, interval, self.sync, stand_by)
            self._follower = Follower(step, interval, self._log.url, is_due, election.leave)

    def _track_leader(self) -> None:
        """Catch up with what another process has written, in place of a sync."""
        self._served.current_target(preload=True)
        self._notifier.flush(self._served.target)

    def _check_forkable(self) -> None:
        shared = self._served.target.shared_tensor()
        if self._ranks.size > 1:
            why = "its connection to the other ranks stays with the parent"
        elif shared is not None:
            why = f"{shared!r} is in shared or GPU memory, which the parent writes to as well"
        else:
            return
        self._last_error = StreamError(f"this Replica cannot cross a fork: {why}")
        raise self._last_error

    # Requests

    def _serve(self, timer: CallTimer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        timer.end_wait()
        return self._servable_target().module(*args, **kwargs)

    def _catch_up_for(self, error: RetryRequestError, is_last: bool) -> None:
        """Catch up with the row store, after a request has failed. Raise if that is of no use."""
        if self._request_lock.is_reader:  # the ``pinned`` block around the request does it
            raise error
        if is_last or not self._syncer.catch_up_for(error, self._syncing, self._run_sync):
            raise StreamError(str(error)) from None

    def _feature_stats(self) -> dict[str, dict[str, FeatureStats]]:
        module = self._served.locked_target().module
        tracker = module.tracker if isinstance(module, Program) else tracker_of(module)
        return {} if tracker is None else tracker.feature_stats()

    def _servable_target(self) -> Target:
        target = self._served.locked_target()
        if target.is_torn or self._syncer.ranks_may_differ:
            raise StreamError(
                "the target holds part of a commit that could not be written, and serves nothing "
                "until a sync has succeeded"
            )
        # An unfilled program raises its own error.
        lacks_commit = target.position is None and not target.is_unfilled
        if lacks_commit and not self._serves_initial_weights:
            raise StreamError(
                f"no commit of {self._log.url!r} has been applied, so the target has weights that "
                "nobody published. Call sync() first, or wait for status.ready; if those weights "
                "are good to serve, pass serve_initial_weights=True."
            )
        target.prepare_for_requests()
        return target

    def _check_outside_requests(self, problem: str) -> None:
        if self._request_lock.is_reader:  # it would wait for itself
            raise ArgumentError(f"{problem} inside a request or a pinned() block")

    # Syncing, swapping and auditing

    def _check_outside_on_commit(self, problem: str) -> None:
        """Raise if called from ``on_commit``. The caller must hold the sync's lock."""
        if self._notifier.is_calling:
            raise ArgumentError(f"{problem} inside on_commit")

    def _note_progress(self) -> None:
        self._progress.note()
        self._served.heartbeat()
        self._ranks.keep_alive()

    def _current_error(self) -> Exception | None:
        if self._is_syncing and self._progress.has_stalled:
            return StreamError(
                f"a sync with {self._log.url!r} has made no progress for {self._timeout:g} s"
            )
        error = self._last_error or self._served.sync_error
        if error is None and (damaged := self._served.damaged):
            return DeltaError(f"{sorted(damaged)} differ from the log's digests")
        return error

    def _run_sync(self, work: Callable[[], None]) -> int:
        """Call ``work`` and keep its outcome for ``status``. Return the seq reached."""
        self._check_outside_on_commit("sync cannot be called")
        try:
            self._progress.note()
            self._is_syncing = True
            work()
            self._is_syncing = False
        except BaseException as error:
            self._is_syncing = False
            self._last_error = StreamError("a sync was interrupted")
            if isinstance(error, Exception):
                self._last_error = error
            self._served.counters.add((metrics.ERRORS,), (1,))
            raise
        self._last_error = None
        position = self.position
        return 0 if position is None else position.seq

    def _swap(self, target: Target) -> None:
        self._check_outside_on_commit("the target cannot be replaced")
        if target.position == self._served.target.position:  # it may be a copy, with the damage
            target.damaged = self._served.target.damaged
        self._reader.quarantine.release_all()
        self._request_lock.write(setattr, self._served, "target", target)

    def _audit(self) -> list[str]:
        self._served.current_target()
        if self._ranks.size > 1:  # the ranks are in the middle of another exchange
            self._check_outside_on_commit("a sharded replica cannot be audited")
        names = self._ranks.call(
            lambda: audit.differing_names(self._log, self._served, self._ranks, self._note_progress)
        )
        self._served.damaged = frozenset(names)
        if names:
            logger.error("%r: %s differ from the log's digests", self._log.url, names)
        return names


class _TorchThreadPool:
    """Stops torch's thread pool before a fork, since a child would hang on the missing threads.

    Filling a target is enough to start that pool.
    """

    def pause(self) -> None:
        torch_threads.release_pool()

    def resume(self) -> None:
        """Do nothing: torch restarts the pool when it needs it."""


def _check_options(
    channel: str | None, on_commit: OnCommit | None, staging_dir: PathLike | None
) -> None:
    if channel is not None:
        channels.check_name(channel)
    if on_commit is not None:
        check_type("on_commit", on_commit, Callable, "a function that takes a Delta")
    if staging_dir is not None:
        check_path("staging_dir", staging_dir)
