"""``Replica``: the serving end of the log."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import fasteners
from torch import nn

from rowdelta.errors import ArgumentError, DeltaError, FormatError
from rowdelta.log.log import Log
from rowdelta.log.plan import Planner
from rowdelta.log.records import Commit
from rowdelta.log.staging import StagedCommit
from rowdelta.log.store import StorageOptions, Url
from rowdelta.ranks import Ranks
from rowdelta.stream.apply import Target, check_dense
from rowdelta.types import PathLike, Position

_MAX_BACKOFF = 25  # after errors, a follower waits up to this many intervals


class ReplicaStatus(NamedTuple):
    """How fresh a replica is.

    Attributes:
        position: That of the served state, or None before the first commit is applied.
        lag: The number of commits not yet applied, as of the last look at the log.
        age: The seconds since the served state was committed.
        last_error: What the last sync raised, or None if it succeeded.
    """

    position: Position | None
    lag: int
    age: float | None
    last_error: Exception | None


class Replica:
    """Keeps ``target`` at a state that was published to the log at ``url``, and serves from it.

    A commit is read and checked in full before any of it is written. Requests run side by side,
    wait only while rows are written, and so see all of a commit or none.

    For a sharded target, creating the replica and ``sync`` are collective. As a context manager,
    it stops following on exit.

    Args:
        target: An eager, sharded, loaded, rebuilt, compiled or quantized model.
        url: The log's directory or fsspec URL.
        staging_dir: Where a commit of over 128 MiB waits between being checked and written.
        timeout: How many seconds a rank waits for the others.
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
        self._target = Target(target)  # swapped only under both locks
        self._log = Log.at(url, storage_options)
        self._staging_dir = staging_dir
        self._ranks = Ranks.beside(self._target.view.group, timeout)
        self._serving = fasteners.ReaderWriterLock()  # a waiting writer holds new readers back
        self._syncing = threading.Lock()
        self._head = 0
        self._committed_at: float | None = None
        self._last_error: Exception | None = None
        self._follower: threading.Thread | None = None
        self._stop = threading.Event()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Serve one request: call the target, while no commit is being written."""
        with self._serving.read_lock():
            self._target.check_read_only()
            return self._target.module(*args, **kwargs)

    @contextlib.contextmanager
    def pinned(self) -> Iterator[nn.Module]:
        """A block that holds the target at one position for several calls, and yields it."""
        with self._serving.read_lock():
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
        with self._syncing, self._serving.write_lock():
            if target.position != self.position:
                self._committed_at = None
            self._target = target

    @property
    def position(self) -> Position | None:
        """That of the served state, or None before the first commit is applied."""
        return self._target.position

    @property
    def status(self) -> ReplicaStatus:
        """How fresh the replica is. It does not touch the log."""
        age = None if self._committed_at is None else time.time() - self._committed_at
        return ReplicaStatus(self.position, max(0, self._head - self._seq), age, self._last_error)

    def sync(self) -> int:
        """Apply what is new, and return the seq reached: 0 on an empty log.

        It gets past damage by way of a later snapshot. Where there is none, it stops at the last
        good state and raises.
        """
        self._check_outside_requests("sync cannot be called")
        with self._syncing:
            try:
                self._catch_up()
            except Exception as error:
                self._last_error = error
                raise
            self._last_error = None
            return self._seq

    def follow(self, interval: float = 0.2) -> Self:
        """Sync every ``interval`` seconds in the background, until ``close``. See ``status``."""
        if self._ranks.size > 1:
            raise ArgumentError(
                "a sharded replica cannot follow in the background: call sync() on all ranks"
            )
        if not interval > 0:
            raise ArgumentError(f"interval must be positive, not {interval!r}")
        if self._follower is None:
            self._stop.clear()
            self._follower = threading.Thread(
                target=self._follow, args=(interval,), name="rowdelta-replica", daemon=True
            )
            self._follower.start()
        return self

    def close(self) -> None:
        """Stop following. The replica still serves and syncs."""
        self._stop.set()
        if self._follower is not None:
            self._follower.join()
            self._follower = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _seq(self) -> int:
        position = self.position
        return 0 if position is None else position.seq

    def _check_outside_requests(self, refusal: str) -> None:
        if self._serving.is_reader():  # it would wait for itself
            raise ArgumentError(f"{refusal} inside a request or a pinned() block")

    def _follow(self, interval: float) -> None:
        wait = 0.0
        while not self._stop.wait(wait):
            try:
                self.sync()
                wait = interval
            except Exception:  # kept in status.last_error
                wait = min(max(2 * wait, interval), _MAX_BACKOFF * interval)

    def _catch_up(self) -> None:
        """Rank 0 lists and plans, so that all ranks take the same steps."""
        path = self._target.view.replaced()
        if path is not None:
            raise DeltaError(
                f"{path!r} was replaced or resized after the Replica was made; make a new one"
            )
        listing = self._ranks.from_first(self._log.listing)
        self._head = listing.head
        if not listing.head:
            return
        planner = Planner(self._log, listing)
        while True:  # each round ends the sync, or rejects one more commit
            make_plan = functools.partial(planner.plan, listing.head, self.position)
            plan = self._ranks.from_first(make_plan)
            try:
                for commit in plan.commits:
                    self._apply(commit)
            except (FormatError, DeltaError) as error:
                planner.reject(commit, error)
                continue
            if plan.obstacle is not None:
                raise plan.obstacle
            return

    def _apply(self, commit: Commit) -> None:
        with contextlib.ExitStack() as stack:
            try:
                with self._ranks.together():
                    view = self._target.view_for(commit.fingerprint, commit.model)
                    staged = StagedCommit(self._log, commit, view.schema, self._staging_dir)
                    stack.enter_context(staged)
                    check_dense(staged.dense, view.schema)
            except DeltaError as error:
                raise DeltaError(f"seq {commit.seq} of {self._log.url!r}: {error}") from error
            with self._serving.write_lock():
                self._target.write(view, commit.position, staged.rows(), staged.dense)
        self._committed_at = commit.time
