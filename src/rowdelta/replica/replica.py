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
from rowdelta.delta.naming import Naming
from rowdelta.errors import (
    ArgumentError,
    DeltaError,
    FormatError,
    RowDeltaError,
    StreamError,
)
from rowdelta.ir.deploy.builder import Builder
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
from rowdelta.metrics import ReplicaMetrics, ReplicaStatus, Timing
from rowdelta.replica import opening
from rowdelta.replica.shared.control import Identity
from rowdelta.replica.sync import audit
from rowdelta.replica.sync.catch_up import CatchUp
from rowdelta.replica.sync.commit_reader import CommitReader
from rowdelta.replica.sync.follower import Follower
from rowdelta.replica.sync.listener import Listener, OnCommit
from rowdelta.replica.sync.program_loader import ProgramLoader
from rowdelta.replica.sync.rollout import Rollout
from rowdelta.replica.sync.served_model import ServedModel
from rowdelta.tracking.pending.modes import ModeName
from rowdelta.tracking.tracker import DEFAULT_CONSUMER, tracker_of
from rowdelta.types import FeatureStats, PathLike, Position

logger = logging.getLogger(__name__)

_EAGER_BELOW_SECONDS = 1.0  # a longer interval is there to space the commits out


class Replica:
    """Keeps ``target`` at a state that was published to the log at ``url``, and serves from it.

    A commit is read and checked in full before any of it is written. Requests run side by side,
    wait only while rows are written, and so see all of a commit or none. A request puts the
    target in eval mode; a sync alone does not.

    For a sharded target, creating the replica, ``sync`` and ``audit`` are collective. As a context
    manager, it stops following on exit. In a forked child it goes on with a copy of the target,
    and follows if it did in the parent.

    Args:
        target: An eager, sharded, loaded, rebuilt, compiled or quantized model.
        url: The log's directory or fsspec URL.
        rename: For prefixes of the log's names, the target's, such as ``{"model.": ""}``.
        subset: Let the target lack tables and tensors that the log has. They are not fetched.
        channel: Go to the seq that ``promote`` has given this channel, and no further.
        on_commit: Gets each commit as a ``Delta``, once it is visible, while requests go on. A
            snapshot comes in chunks. If it raises, so does ``sync``, and the next one tries again.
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
        first = Target(target, Naming.of(rename, subset))
        self._channel = channel
        self._timeout = timeout
        self._progress = Progress(timeout)
        store = open_store(url, storage_options)
        self._is_local = isinstance(store, LocalStore)
        self._log = Log(WatchedStore(store, self._note_progress, timeout))
        self._ranks = Ranks.beside(first.view.group, timeout, self._progress.note)
        self._syncing = Mutex("this replica's sync", StreamError, timeout)
        self._commit_reader = CommitReader(self._log, self._ranks, staging_dir, self._note_progress)
        self._on_commit = on_commit
        self._take_served_model(ServedModel(first, timeout), first.position)
        self._is_syncing = False
        self._last_error: Exception | None = None
        self._serves_initial_weights = serve_initial_weights
        self._following = Mutex("this replica's follower", StreamError, timeout)
        self._follower: Follower | None = None
        self._is_new_fork = False
        self._torch_threads = _TorchThreads()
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
        allow_native: bool = False,
        allow_pickle: bool = False,
        allow_ops: Sequence[str] = (),
        on_commit: OnCommit | None = None,
        mode: ModeName = "id_only",
        consumers: Sequence[str] = (DEFAULT_CONSUMER,),
        num_runners: int = 1,
        staging_dir: PathLike | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Serve a program that the trainer has put in the log. Returns once the replica is ready.

        A new program, or a snapshot, is built beside the one in service and then swapped in, which
        takes the memory of both for a while. If it fails to load, the old one goes on serving, and
        ``sync`` raises.

        Args:
            url: The log's directory or fsspec URL.
            program: Its name, if the trainer has published several.
            device: Where it runs. By default, on the CPU.
            shared: A directory on this host, for a replica on the CPU under Linux. All processes
                that name it serve from one copy of the weights, at one position, and share their
                marks and metrics. Of those that follow, one does the work, and another takes over
                if it dies. The directory outlasts them, so a restart fetches only what is new.
            channel: As for ``Replica``.
            timeout: As for ``Replica``, and how long to wait for a first commit or promotion.
            allow_native: Accept a compiled package. Whoever can write to the log then runs code
                in this process.
            allow_pickle: As for ``load``, and with the same risk.
            allow_ops: As for ``load``.
            on_commit: As for ``Replica``.
            mode: The tracking mode of the program's tracker.
            consumers: Its consumers. What they have not read outlasts a swap.
            num_runners: As for ``aot_load``.
            staging_dir: As for ``Replica``.
            storage_options: Passed to fsspec.
        """
        timeout = checked_timeout(timeout)
        check_type("program", program, str | None, "the name of a program in the log")
        _check_options(channel, on_commit, staging_dir)
        if shared is not None:
            opening.check_shareable(shared, device)
        load = functools.partial(
            Builder,
            device=device,
            permissions=LoadPermissions.of(allow_pickle, allow_ops, allow_native),
            mode=mode,
            consumers=consumers,
            num_runners=num_runners,
        )
        log = Log(WatchedStore(open_store(url, storage_options), lambda: None, timeout))
        program_loader = ProgramLoader(log, program, load)
        if shared is None:
            served_model, must_sync = (
                opening.private_served_model(log, program_loader, channel, timeout),
                True,
            )
        else:
            identity = Identity(address_of(url), channel, program)
            served_model, must_sync = opening.shared_served_model(
                log, program_loader, shared, identity, timeout
            )
        replica = cls(
            served_model.target.module,
            url,
            channel=channel,
            on_commit=on_commit,
            staging_dir=staging_dir,
            timeout=timeout,
            storage_options=storage_options,
        )
        replica._start(served_model, program_loader, must_sync)
        return replica

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Serve one request: call the target, while no commit is being written."""
        self._settle_in()
        with self._served_model.counters.timing() as timing:
            return self._serving.read(self._serve, timing, args, kwargs)

    @contextlib.contextmanager
    def pinned(self) -> Iterator[nn.Module]:
        """A block that holds the target at one position for several calls, and yields it.

        Commits wait for it, and other requests do not.
        """
        self._settle_in()
        with self._served_model.counters.timing() as timing, self._serving.reading():
            timing.end_wait()
            yield self._ready_target().module

    @property
    def target(self) -> nn.Module:
        """The model being served.

        Assigning another swaps it in between two requests. The next ``sync`` goes on from that
        model's own position, and requests raise while it has none. It must be on as many ranks as
        the old one.

        A replica from ``open`` replaces its target by itself, so do not keep it.
        """
        self._try_to_settle_in()
        return self._served_model.latest_target().module

    @target.setter
    def target(self, module: nn.Module) -> None:
        self._check_outside_requests("the target cannot be replaced")
        if self._catch_up.rollout is not None:
            raise ArgumentError("a replica from Replica.open takes its targets from the log")
        target = Target(module, self._served_model.target.naming)
        if target.view.num_ranks != self._ranks.size:
            raise ArgumentError(
                f"the new target is on {target.view.num_ranks} ranks, and this Replica on "
                f"{self._ranks.size}; make a new Replica"
            )
        self._syncing.run(self._swap, target)

    @property
    def position(self) -> Position | None:
        """That of the served state, or None before the first commit is applied."""
        self._try_to_settle_in()
        return self._served_model.position

    @property
    def status(self) -> ReplicaStatus:
        """How fresh the replica is. It does not touch the log."""
        self._try_to_settle_in()
        position, committed, metadata = self._served_model.served or (None, None, None)
        lag = max(0, self._served_model.goal - (0 if position is None else position.seq))
        age = None if committed is None else time.time() - committed
        status = ReplicaStatus(position, lag, age, self._trouble())
        status.metadata = copy.deepcopy(metadata)
        return status

    def metrics(self) -> ReplicaMetrics:
        """The figures that ``rowdelta serve`` exports. It does not touch the log."""
        features = {}
        with contextlib.suppress(RowDeltaError):  # the others tell what is wrong
            features = self._serving.read(self._feature_stats)
        return metrics.of_replica(self.status, self._served_model.counters, features)

    def sync(self, to: int | None = None) -> int:
        """Apply what is new, and return the seq reached: 0 on a log that has had no commit yet.

        It gets past damage by way of a later snapshot. Where there is none, it stops at the last
        good state and raises. If it is interrupted while it writes a commit, it finishes that.

        Args:
            to: Go to this seq, which may lie behind the replica, but not beyond its channel.
        """
        self._check_outside_requests("sync cannot be called")
        self._settle_in()
        if to is not None:
            to = checked_count("to", to)
            if self._follower is not None:
                raise ArgumentError(
                    f"a replica that follows would not stay at seq {to}; close() it first, or give "
                    "it a channel"
                )
        return self._syncing.run(self._sync, functools.partial(self._catch_up_and_tell, to))

    def audit(self) -> list[str]:
        """The tables and dense tensors whose values differ from the digests in the log.

        It hashes the whole target, at the position that it serves. Requests go on meanwhile, and
        commits wait. The next ``sync`` restores what differs. Raises AuditError for a target that
        is quantized, or has a lower precision than the trainer.
        """
        self._check_outside_requests("audit cannot be called")
        self._settle_in()
        return self._syncing.run(self._served_model.exclusively, self._audit, self._progress.note)

    def follow(self, interval: float = 0.2) -> Self:
        """Sync every ``interval`` seconds in the background, until ``close``. See ``status``.

        On a local disk, an interval of under a second ends as soon as a commit lands.
        """
        if self._ranks.size > 1:
            raise ArgumentError(
                "a sharded replica cannot follow in the background: call sync() on all ranks"
            )
        check_seconds("interval", interval)
        self._following.run(self._follow, interval)
        return self

    def close(self) -> None:
        """Stop following. The replica still serves and syncs."""
        follower = self._follower
        if follower is not None and not self._is_new_fork:
            # Inside a request, the follower may be waiting for this very thread.
            follower.stop(0 if self._serving.is_reader else self._timeout)
        self._follower = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def after_fork(self) -> None:
        """A child that never uses the replica, such as a data loader, must not start following.

        :meta private:
        """
        self._is_new_fork = True
        self._is_syncing = False

    def _take_served_model(
        self, served_model: ServedModel, listener_position: Position | None
    ) -> None:
        self._served_model = served_model
        self._serving = served_model.lock
        log, on_commit = self._log, self._on_commit
        self._listener = Listener(on_commit, listener_position, log, self._note_progress)
        self._catch_up = CatchUp(
            log, self._channel, self._ranks, served_model, self._commit_reader, self._listener
        )

    def _start(
        self, served_model: ServedModel, program_loader: ProgramLoader, must_sync: bool
    ) -> None:
        """A replica that has got somewhere is of use, and its status tells the rest."""
        self._take_served_model(served_model, None)
        self._catch_up.rollout = Rollout(
            self._log.url, program_loader, self._served_model, self._commit_reader, self._listener
        )
        with contextlib.suppress(RowDeltaError):  # retention may have overtaken the download
            if must_sync:
                self.sync()
        if self.position is None or served_model.target.is_unfilled:
            self.sync()
        if self.position is None:
            raise StreamError(f"{self._catch_up.absence} any more")

    def _settle_in(self) -> None:
        """At the first use in a forked child, follow again if the parent did."""
        if self._is_new_fork:
            self._following.run(self._follow, None)

    def _try_to_settle_in(self) -> None:
        with contextlib.suppress(StreamError):  # it is kept as the last error
            self._settle_in()

    def _follow(self, interval: float | None) -> None:
        if self._is_new_fork:
            self._check_forkable()
            self._served_model.rejoin()
            if interval is None and self._follower is not None:
                interval = self._follower.interval
            self._follower = None
            self._is_new_fork = False
        if interval is not None and (self._follower is None or self._follower.is_stopping):
            is_eager = self._is_local and self._channel is None and interval < _EAGER_BELOW_SECONDS
            has_news = self._served_model.news_test(self._catch_up.has_news if is_eager else None)
            step = functools.partial(self._follow_once, interval)
            on_stop = self._served_model.stop_following
            self._follower = Follower(step, interval, self._log.url, has_news, on_stop)

    def _follow_once(self, interval: float) -> None:
        if not self._served_model.leads(interval):
            self._syncing.run(self._sync, self._stand_by)
            return
        try:
            self.sync()
        except Exception:
            self._served_model.step_down()
            raise

    def _stand_by(self) -> None:
        self._served_model.stand_by()
        self._listener.settle(self._served_model.target)

    def _check_forkable(self) -> None:
        shared = self._served_model.target.shared_tensor()
        if self._ranks.size > 1:
            why = "its connection to the other ranks stays with the parent"
        elif shared is not None:
            why = f"{shared!r} is in shared or GPU memory, which the parent writes to as well"
        else:
            return
        self._last_error = StreamError(f"this Replica cannot cross a fork: {why}")
        raise self._last_error

    def _swap(self, target: Target) -> None:
        self._check_outside_on_commit("the target cannot be replaced")
        if target.position == self._served_model.target.position:  # it may be a copy
            target.damaged = self._served_model.target.damaged
        self._commit_reader.quarantine.release_all()
        self._served_model.swap(target)

    def _serve(self, timing: Timing, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        timing.end_wait()
        return self._ready_target().module(*args, **kwargs)

    def _feature_stats(self) -> dict[str, dict[str, FeatureStats]]:
        module = self._served_model.ready_target().module
        tracker = module.tracker if isinstance(module, Program) else tracker_of(module)
        return {} if tracker is None else tracker.feature_stats()

    def _ready_target(self) -> Target:
        target = self._served_model.ready_target()
        if target.is_torn or self._served_model.is_split:
            raise StreamError(
                "the target holds part of a commit that could not be written, and serves nothing "
                "until a sync has succeeded"
            )
        lacks_commit = target.position is None and not target.is_unfilled  # or it refuses itself
        if lacks_commit and not self._serves_initial_weights:
            raise StreamError(
                f"no commit of {self._log.url!r} has been applied, so the target has weights that "
                "nobody published. Call sync() first, or wait for status.ready; if those weights "
                "are good to serve, pass serve_initial_weights=True."
            )
        target.prepare_for_requests()
        return target

    def _check_outside_requests(self, refusal: str) -> None:
        if self._serving.is_reader:  # it would wait for itself
            raise ArgumentError(f"{refusal} inside a request or a pinned() block")

    def _check_outside_on_commit(self, refusal: str) -> None:
        """For a thread that holds the sync's lock."""
        if self._listener.is_calling:
            raise ArgumentError(f"{refusal} inside on_commit")

    def _note_progress(self) -> None:
        self._progress.note()
        self._served_model.note_progress()
        self._ranks.keep_alive()

    def _trouble(self) -> Exception | None:
        if self._is_syncing and self._progress.has_stalled:
            return StreamError(
                f"a sync with {self._log.url!r} has made no progress for {self._timeout:g} s"
            )
        error = self._last_error or self._served_model.outcome
        if error is None and (damaged := self._served_model.damaged):
            return DeltaError(f"{sorted(damaged)} differ from the log's digests")
        return error

    def _absence(self) -> Exception | None:
        absence = self._catch_up.absence
        if absence is not None and self._channel is not None:
            return FormatError(absence)
        if absence is not None and self._served_model.target.position is not None:
            return FormatError(f"{absence}, and cannot vouch for the target")
        return None

    def _sync(self, work: Callable[[], None]) -> int:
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
            self._served_model.counters.note_error()
            raise
        self._last_error = None
        position = self.position
        return 0 if position is None else position.seq

    def _catch_up_and_tell(self, to: int | None) -> None:
        try:
            self._served_model.exclusively(
                lambda: self._catch_up_and_report(to), self._progress.note
            )
        except RowDeltaError:
            with contextlib.suppress(Exception):  # the replica's own trouble comes first
                self._listener.settle(self._served_model.target)
            raise
        self._listener.settle(self._served_model.target)

    def _catch_up_and_report(self, to: int | None) -> None:
        try:
            self._ranks.call(lambda: self._catch_up.run(to))
        except Exception as error:
            self._served_model.note_outcome(error)
            raise
        self._served_model.note_outcome(self._absence())

    def _audit(self) -> list[str]:
        self._served_model.latest_target()
        if self._ranks.size > 1:  # the ranks are in the middle of another exchange
            self._check_outside_on_commit("a sharded replica cannot be audited")
        names = self._ranks.call(
            lambda: audit.differing_names(
                self._log, self._served_model, self._ranks, self._note_progress
            )
        )
        self._served_model.note_damage(names)
        if names:
            logger.error("%r: %s differ from the log's digests", self._log.url, names)
        return names


class _TorchThreads:
    """Filling a target starts them. A child that is forked later would hang without them."""

    def __init__(self) -> None:
        forks.pause_for_forks(self)

    def pause(self) -> None:
        torch_threads.release_pool()

    def resume(self) -> None:
        """They start again by themselves."""


def _check_options(
    channel: str | None, on_commit: OnCommit | None, staging_dir: PathLike | None
) -> None:
    if channel is not None:
        channels.check_name(channel)
    if on_commit is not None:
        check_type("on_commit", on_commit, Callable, "a function that takes a Delta")
    if staging_dir is not None:
        check_path("staging_dir", staging_dir)
