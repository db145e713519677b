"""``Replica``: the serving end of the log."""

import contextlib
import copy
import functools
import logging
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn

from rowdelta import forks
from rowdelta.arguments import check_path, check_seconds, check_type, checked_count, checked_timeout
from rowdelta.errors import (
    ArgumentError,
    DeltaError,
    FormatError,
    RowDeltaError,
    RowDeltaWarning,
    StreamError,
)
from rowdelta.ir.builder import Builder
from rowdelta.locks import Mutex
from rowdelta.log import channels
from rowdelta.log.log import Log
from rowdelta.log.store import LocalStore, StorageOptions, Url, WatchedStore, open_store
from rowdelta.ranks import Ranks
from rowdelta.stream import audit, opening
from rowdelta.stream.apply import Target
from rowdelta.stream.catch_up import CatchUp
from rowdelta.stream.follower import Follower
from rowdelta.stream.intake import Intake
from rowdelta.stream.listener import Listener, OnCommit
from rowdelta.stream.naming import Naming
from rowdelta.stream.rollout import Rollout
from rowdelta.stream.seat import Seat
from rowdelta.stream.status import ReplicaStatus
from rowdelta.stream.workshop import Workshop
from rowdelta.tracking.modes import ModeName
from rowdelta.tracking.tracker import DEFAULT_CONSUMER
from rowdelta.types import PathLike, Position
from rowdelta.worker import Progress

logger = logging.getLogger(__name__)

_EAGER_BELOW_SECONDS = 1.0  # a longer interval is there to space the commits out


class Replica:
    """Keeps ``target`` at a state that was published to the log at ``url``, and serves from it.

    A commit is read and checked in full before any of it is written. Requests run side by side,
    wait only while rows are written, and so see all of a commit or none.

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
        staging_dir: PathLike | None = None,
        timeout: float = 300.0,
        storage_options: StorageOptions = None,
    ) -> None:
        timeout = checked_timeout(timeout)
        _check_options(channel, on_commit, staging_dir)
        first = Target(target, Naming.of(rename, subset))
        self._seat = Seat(first, timeout)
        self._serving = self._seat.lock
        self._channel = channel
        self._timeout = timeout
        self._progress = Progress(timeout)
        store = open_store(url, storage_options)
        self._is_local = isinstance(store, LocalStore)
        self._log = Log(WatchedStore(store, self._note_progress, timeout))
        self._ranks = Ranks.beside(first.view.group, timeout, self._progress.note)
        self._syncing = Mutex("this replica's sync", StreamError, timeout)
        self._intake = Intake(self._log, self._ranks, staging_dir, self._note_progress)
        self._listener = Listener(on_commit, first.position, self._log, self._note_progress)
        self._catch_up = CatchUp(
            self._log, channel, self._ranks, self._seat, self._intake, self._listener
        )
        self._is_syncing = False
        self._last_error: Exception | None = None
        self._has_warned = False
        self._following = Mutex("this replica's follower", StreamError, timeout)
        self._follower: Follower | None = None
        self._is_new_fork = False
        forks.watch(self)

    @classmethod
    def open(
        cls,
        url: Url,
        program: str | None = None,
        device: torch.device | str | None = None,
        *,
        channel: str | None = None,
        timeout: float = 300.0,
        allow_native: bool = False,
        allow_pickle: bool = False,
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
            channel: As for ``Replica``.
            timeout: As for ``Replica``, and how long to wait for a first commit or promotion.
            allow_native: Accept a compiled package. Whoever can write to the log then runs code
                in this process.
            allow_pickle: As for ``load``, and with the same risk.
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
        load = functools.partial(
            Builder,
            device=device,
            allow_pickle=allow_pickle,
            allow_native=allow_native,
            mode=mode,
            consumers=consumers,
            num_runners=num_runners,
        )
        log = Log(WatchedStore(open_store(url, storage_options), lambda: None, timeout))
        workshop = Workshop(log, program, load)
        blank = workshop.build(workshop.required_by(opening.first_commit(log, channel, timeout)))
        replica = cls(
            blank.module,
            url,
            channel=channel,
            on_commit=on_commit,
            staging_dir=staging_dir,
            timeout=timeout,
            storage_options=storage_options,
        )
        replica._start(blank, workshop)
        return replica

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Serve one request: call the target, while no commit is being written."""
        self._settle_in()
        return self._serving.read(self._serve, args, kwargs)

    @contextlib.contextmanager
    def pinned(self) -> Iterator[nn.Module]:
        """A block that holds the target at one position for several calls, and yields it.

        Commits wait for it, and other requests do not.
        """
        self._settle_in()
        with self._serving.reading():
            self._check_state()
            yield self._seat.target.module

    @property
    def target(self) -> nn.Module:
        """The model being served.

        Assigning another swaps it in between two requests, as it is. The next ``sync`` goes on
        from that model's own position. It must be on as many ranks as the old one.

        A replica from ``open`` replaces its target by itself, so do not keep it.
        """
        return self._seat.target.module

    @target.setter
    def target(self, module: nn.Module) -> None:
        self._check_outside_requests("the target cannot be replaced")
        if self._catch_up.rollout is not None:
            raise ArgumentError("a replica from Replica.open takes its targets from the log")
        target = Target(module, self._seat.target.naming)
        if target.view.num_ranks != self._ranks.size:
            raise ArgumentError(
                f"the new target is on {target.view.num_ranks} ranks, and this Replica on "
                f"{self._ranks.size}; make a new Replica"
            )
        self._syncing.run(self._swap, target)

    @property
    def position(self) -> Position | None:
        """That of the served state, or None before the first commit is applied."""
        with contextlib.suppress(StreamError):  # it is kept as the last error
            self._settle_in()
        target = self._seat.target
        return None if target.is_torn else target.position

    @property
    def status(self) -> ReplicaStatus:
        """How fresh the replica is. It does not touch the log."""
        position = self.position
        lag = max(0, self._catch_up.goal - (0 if position is None else position.seq))
        commit = self._seat.commit_at(position)
        age = None if commit is None else time.time() - commit.time
        status = ReplicaStatus(position, lag, age, self._trouble())
        status.metadata = None if commit is None else copy.deepcopy(commit.metadata)
        return status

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
        return self._syncing.run(self._sync, to)

    def audit(self) -> list[str]:
        """The tables and dense tensors whose values differ from the digests in the log.

        It hashes the whole target, at the position that it serves. Requests go on meanwhile, and
        commits wait. The next ``sync`` restores what differs. Raises AuditError for a target that
        is quantized, or has a lower precision than the trainer.
        """
        self._check_outside_requests("audit cannot be called")
        self._settle_in()
        return self._syncing.run(self._audit)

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

    def _start(self, blank: Target, workshop: Workshop) -> None:
        """A replica that has got somewhere is of use, and its status tells the rest."""
        self._seat.swap(blank)
        self._catch_up.rollout = Rollout(
            self._log.url, workshop, self._seat, self._intake, self._listener
        )
        with contextlib.suppress(RowDeltaError):  # retention may have overtaken the download
            self.sync()
        if self.position is None:
            self.sync()
        if self.position is None:
            raise StreamError(f"{self._catch_up.absence} any more")

    def _settle_in(self) -> None:
        """At the first use in a forked child, follow again if the parent did."""
        if self._is_new_fork:
            self._following.run(self._follow, None)

    def _follow(self, interval: float | None) -> None:
        if self._is_new_fork:
            self._check_forkable()
            if interval is None and self._follower is not None:
                interval = self._follower.interval
            self._follower = None
            self._is_new_fork = False
        if interval is not None and (self._follower is None or self._follower.is_stopping):
            is_eager = self._is_local and self._channel is None and interval < _EAGER_BELOW_SECONDS
            has_news = self._catch_up.has_news if is_eager else None
            self._follower = Follower(self.sync, interval, self._log.url, has_news)

    def _check_forkable(self) -> None:
        shared = self._seat.target.shared_tensor()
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
        if target.position == self._seat.target.position:  # it may be a copy
            target.damaged = self._seat.target.damaged
        self._seat.swap(target)

    def _serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._seat.target.check_read_only()
        self._check_state()
        return self._seat.target.module(*args, **kwargs)

    def _check_state(self) -> None:
        if self._seat.target.is_torn or self._seat.is_split:
            raise StreamError(
                "the target holds part of a commit that could not be written, and serves nothing "
                "until a sync has succeeded"
            )
        if (
            not self._has_warned
            and self._seat.target.position is None
            and not self._seat.target.is_unfilled
        ):
            self._has_warned = True
            warnings.warn(
                f"serving before any commit of {self._log.url!r} is applied, from the weights that "
                "the target came with. Call sync() first, or wait for status.ready.",
                RowDeltaWarning,
                stacklevel=1,
            )

    def _check_outside_requests(self, refusal: str) -> None:
        if self._serving.is_reader:  # it would wait for itself
            raise ArgumentError(f"{refusal} inside a request or a pinned() block")

    def _check_outside_on_commit(self, refusal: str) -> None:
        """For a thread that holds the sync's lock."""
        if self._listener.is_calling:
            raise ArgumentError(f"{refusal} inside on_commit")

    def _note_progress(self) -> None:
        self._progress.note()
        self._ranks.keep_alive()

    def _trouble(self) -> Exception | None:
        if self._is_syncing and self._progress.has_stalled:
            return StreamError(
                f"a sync with {self._log.url!r} has made no progress for {self._timeout:g} s"
            )
        if self._last_error is not None:
            return self._last_error
        absence = self._catch_up.absence
        if absence is not None and self._channel is not None:
            return FormatError(absence)
        if absence is not None and self._seat.target.position is not None:
            return FormatError(f"{absence}, and cannot vouch for the target")
        if self._seat.target.damaged:
            return DeltaError(f"{sorted(self._seat.target.damaged)} differ from the log's digests")
        return None

    def _sync(self, to: int | None) -> int:
        self._check_outside_on_commit("sync cannot be called")
        try:
            self._progress.note()
            self._is_syncing = True
            self._catch_up_and_tell(to)
            self._is_syncing = False
        except BaseException as error:
            self._is_syncing = False
            self._last_error = StreamError("a sync was interrupted")
            if isinstance(error, Exception):
                self._last_error = error
            raise
        self._last_error = None
        position = self.position
        return 0 if position is None else position.seq

    def _catch_up_and_tell(self, to: int | None) -> None:
        try:
            self._ranks.call(lambda: self._catch_up.run(to))
        except RowDeltaError:
            with contextlib.suppress(Exception):  # the replica's own trouble comes first
                self._listener.settle(self._seat.target)
            raise
        self._listener.settle(self._seat.target)

    def _audit(self) -> list[str]:
        if self._ranks.size > 1:  # the ranks are in the middle of another exchange
            self._check_outside_on_commit("a sharded replica cannot be audited")
        names = self._ranks.call(
            lambda: audit.differing_names(self._log, self._seat, self._ranks, self._note_progress)
        )
        self._seat.target.damaged = frozenset(names)
        if names:
            logger.error("%r: %s differ from the log's digests", self._log.url, names)
        return names


def _check_options(
    channel: str | None, on_commit: OnCommit | None, staging_dir: PathLike | None
) -> None:
    if channel is not None:
        channels.check_name(channel)
    if on_commit is not None:
        check_type("on_commit", on_commit, Callable, "a function that takes a Delta")
    if staging_dir is not None:
        check_path("staging_dir", staging_dir)
