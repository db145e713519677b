"""``Replica``: the serving end of the log."""

import contextlib
import logging
import time
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from torch import nn

from rowdelta import forks
from rowdelta.arguments import check_path, check_seconds, checked_timeout
from rowdelta.errors import (
    ArgumentError,
    AuditError,
    DeltaError,
    FormatError,
    RowDeltaWarning,
    StreamError,
)
from rowdelta.locks import Mutex, ReadWriteLock
from rowdelta.log.log import Log
from rowdelta.log.records import Digests
from rowdelta.log.store import StorageOptions, Url, WatchedStore, open_store
from rowdelta.model.view import ModelView
from rowdelta.ranks import Ranks
from rowdelta.stream.apply import Target
from rowdelta.stream.audit import differing_names
from rowdelta.stream.catch_up import CatchUp
from rowdelta.stream.follower import Follower
from rowdelta.types import PathLike, Position
from rowdelta.worker import Progress

logger = logging.getLogger(__name__)


class ReplicaStatus(NamedTuple):
    """How fresh a replica is.

    Attributes:
        position: That of the served state, or None before the first commit is applied.
        lag: The number of commits not yet applied, as of the last look at the log.
        age: The seconds since the served state was committed.
        last_error: What the last sync raised, or None if it succeeded. A sync that hangs, and an
            audit that has found damage, show here too.
    """

    position: Position | None
    lag: int
    age: float | None
    last_error: Exception | None

    @property
    def ready(self) -> bool:
        """Whether the target holds a state that was published."""
        return self.position is not None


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
        staging_dir: Where a commit of over 128 MiB waits between being checked and written.
        timeout: How many seconds to wait for a lock, a file, or a rank that makes no progress.
        storage_options: Passed to fsspec.
    """

    def __init__(
        self,
        target: nn.Module,
        url: Url,
        *,
        staging_dir: PathLike | None = None,
        timeout: float = 300.0,
        storage_options: StorageOptions = None,
    ) -> None:
        timeout = checked_timeout(timeout)
        if staging_dir is not None:
            check_path("staging_dir", staging_dir)
        self._target = Target(target)  # swapped only under both locks
        self._timeout = timeout
        self._progress = Progress(timeout)
        store = open_store(url, storage_options)
        self._log = Log(WatchedStore(store, self._note_progress, timeout))
        self._ranks = Ranks.beside(self._target.view.group, timeout, self._progress.note)
        self._serving = ReadWriteLock(timeout)
        self._syncing = Mutex("this replica's sync", StreamError, timeout)
        self._catch_up = CatchUp(
            self._log, self._ranks, self._serving, staging_dir, self._note_progress
        )
        self._is_syncing = False
        self._last_error: Exception | None = None
        self._has_warned = False
        self._following = Mutex("this replica's follower", StreamError, timeout)
        self._follower: Follower | None = None
        self._is_new_fork = False
        forks.watch(self)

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
            yield self._target.module

    @property
    def target(self) -> nn.Module:
        """The model being served.

        Assigning another swaps it in between two requests, as it is. The next ``sync`` goes on
        from that model's own position. It must be on as many ranks as the old one.
        """
        return self._target.module

    @target.setter
    def target(self, module: nn.Module) -> None:
        self._check_outside_requests("the target cannot be replaced")
        target = Target(module)
        if target.view.num_ranks != self._ranks.size:
            raise ArgumentError(
                f"the new target is on {target.view.num_ranks} ranks, and this Replica on "
                f"{self._ranks.size}; make a new Replica"
            )
        self._syncing.run(self._serving.write, self._swap, target)

    @property
    def position(self) -> Position | None:
        """That of the served state, or None before the first commit is applied."""
        with contextlib.suppress(StreamError):  # it is kept as the last error
            self._settle_in()
        target = self._target
        return None if target.is_torn else target.position

    @property
    def status(self) -> ReplicaStatus:
        """How fresh the replica is. It does not touch the log."""
        position = self.position
        lag = max(0, self._catch_up.head - (0 if position is None else position.seq))
        commit = self._catch_up.commit_at(position)
        age = None if commit is None else time.time() - commit.time
        return ReplicaStatus(position, lag, age, self._trouble())

    def sync(self) -> int:
        """Apply what is new, and return the seq reached: 0 on a log that has had no commit yet.

        It gets past damage by way of a later snapshot. Where there is none, it stops at the last
        good state and raises. If it is interrupted while it writes a commit, it finishes that.
        """
        self._check_outside_requests("sync cannot be called")
        self._settle_in()
        return self._syncing.run(self._sync)

    def audit(self) -> list[str]:
        """The tables and dense tensors whose values differ from the digests in the log.

        It hashes the whole target, at the position that it serves. Requests go on meanwhile, and
        commits wait. The next ``sync`` restores what differs. Raises AuditError for a target that
        is quantized, or has a lower precision than the trainer.
        """
        self._check_outside_requests("audit cannot be called")
        self._settle_in()
        return self._syncing.run(self._ranks.call, self._audit)

    def follow(self, interval: float = 0.2) -> Self:
        """Sync every ``interval`` seconds in the background, until ``close``. See ``status``."""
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
            self._follower = Follower(self.sync, interval, self._log.url)

    def _check_forkable(self) -> None:
        shared = self._target.shared_tensor()
        if self._ranks.size > 1:
            why = "its connection to the other ranks stays with the parent"
        elif shared is not None:
            why = f"{shared!r} is in shared or GPU memory, which the parent writes to as well"
        else:
            return
        self._last_error = StreamError(f"this Replica cannot cross a fork: {why}")
        raise self._last_error

    def _swap(self, target: Target) -> None:
        if target.position == self._target.position:  # it may be a copy
            target.damaged = self._target.damaged
        self._target = target

    def _serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._target.check_read_only()
        self._check_state()
        return self._target.module(*args, **kwargs)

    def _check_state(self) -> None:
        if self._target.is_torn or self._catch_up.is_split:
            raise StreamError(
                "the target holds part of a commit that could not be written, and serves nothing "
                "until a sync has succeeded"
            )
        if not self._has_warned and self._target.position is None and not self._target.is_unfilled:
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
        if self._catch_up.found_no_log and self._target.position is not None:
            return FormatError(f"{self._log.url!r} has no commit, and cannot vouch for the target")
        if self._target.damaged:
            return DeltaError(f"{sorted(self._target.damaged)} differ from the log's digests")
        return None

    def _sync(self) -> int:
        try:
            self._progress.note()
            self._is_syncing = True
            self._ranks.call(lambda: self._catch_up.run(self._target))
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

    def _audit(self) -> list[str]:
        target = self._target
        view, logged = self._ranks.everywhere(self._view_and_digests)
        names = differing_names(view, logged, self._ranks, self._note_progress)
        target.damaged = frozenset(names)
        if names:
            logger.error("%r: %s differ from the log's digests", self._log.url, names)
        return names

    def _view_and_digests(self) -> tuple[ModelView, Digests]:
        position = self.position
        if position is None:
            raise AuditError("the target cannot be audited before a commit is applied")
        commit = self._catch_up.commit_at(position) or self._log.record(position.seq)
        if commit.position != position:
            raise AuditError(f"the target cannot be audited: the log does not hold {position}")
        if commit.digests is None:
            raise AuditError(
                f"the target cannot be audited: seq {position.seq} is in log format 1, which has "
                "no digests. Upgrade the trainer."
            )
        return self._target.view_for(commit.fingerprint, commit.model), commit.digests
