"""``Replica``: the serving end of the log."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import fasteners
from torch import nn

from rowdelta.errors import ArgumentError, DeltaError, FormatError
from rowdelta.stream.apply import Target
from rowdelta.stream.log import Commit, Listing, Log
from rowdelta.stream.staging import Staged
from rowdelta.stream.store import Url
from rowdelta.tracking.peers import Peers
from rowdelta.types import Position

_T = TypeVar("_T")


class ReplicaStatus(NamedTuple):
    """``lag`` counts the commits not yet applied, as of the last look at the log.

    ``age`` is the seconds since the served state was committed. ``last_error`` is what the last
    sync raised, and None if it succeeded.
    """

    position: Position | None
    lag: int
    age: float | None
    last_error: Exception | None


class Replica:
    """Keeps ``target`` at a state that was published to the log at ``url``, and serves from it.

    A commit is read and checked in full before any of it is written. Requests run side by side,
    wait only while rows are written, and so see all of a commit or none.

    For a sharded target, creating the replica and ``sync`` are collective.

    Args:
        target: An eager, sharded, loaded, rebuilt, compiled or quantized model.
        staging_dir: Where a commit of over 128 MiB waits between being checked and written.
        timeout: How many seconds a rank waits for the others.
        storage_options: Passed to fsspec.
    """

    def __init__(
        self,
        target: nn.Module,
        url: Url,
        *,
        staging_dir: Url | None = None,
        timeout: float = 300.0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.target = target
        self._model = Target(target)
        maps = ((fqn, t.id_map.module) for fqn, t in self._model.layout.tables.items() if t.id_map)
        self._id_maps = [(fqn, module) for fqn, module in maps if hasattr(module, "remap")]
        self._log = Log(url, storage_options)
        self._staging_dir = staging_dir
        self._peers = Peers.beside(self._model.layout.group, timeout)
        self._serving = fasteners.ReaderWriterLock()  # a waiting writer holds new readers back
        self._syncing = threading.Lock()
        self._head = 0
        self._committed_at: float | None = None
        self._last_error: Exception | None = None
        self._follower: threading.Thread | None = None
        self._stop = threading.Event()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for fqn, module in self._id_maps:
            if module.training:
                raise ArgumentError(
                    f"table {fqn!r} would admit raw ids of its own; call eval() on the target"
                )
        with self._serving.read_lock():
            return self.target(*args, **kwargs)

    @contextlib.contextmanager
    def pinned(self) -> Iterator[nn.Module]:
        """Hold the target at one position for several calls."""
        with self._serving.read_lock():
            yield self.target

    @property
    def position(self) -> Position | None:
        return self._model.position

    @property
    def status(self) -> ReplicaStatus:
        age = None if self._committed_at is None else time.time() - self._committed_at
        return ReplicaStatus(self.position, max(0, self._head - self._seq), age, self._last_error)

    @property
    def _seq(self) -> int:
        return 0 if self.position is None else self.position.seq

    def sync(self) -> int:
        """Apply what is new, and return the seq reached: 0 on an empty log.

        It gets past damage by way of a later snapshot. Where there is none, it stops at the last
        good state and raises.
        """
        if self._serving.is_reader():
            raise ArgumentError("sync cannot be called inside a request or a pinned() block")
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
        if self._peers.size > 1:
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

    def _follow(self, interval: float) -> None:
        wait = 0.0
        while not self._stop.wait(wait):
            try:
                self.sync()
                wait = interval
            except Exception:  # kept in status.last_error
                wait = min(max(2 * wait, interval), 25 * interval)

    def _agreed(self, read: Callable[[], _T]) -> _T:
        """Rank 0's view of the log, so that all ranks take the same steps."""
        return self._peers.run(lambda: read() if self._peers.rank == 0 else None)[0]  # type: ignore[return-value]

    def _catch_up(self) -> None:
        if (path := self._model.layout.replaced()) is not None:
            raise DeltaError(
                f"{path!r} was replaced or resized after the Replica was made; make a new one"
            )
        listing = self._agreed(self._log.listing)
        self._head = listing.head
        if not listing.head:
            return
        errors: list[Any] = []
        # If the log was wiped and started anew, a new run's seqs may be below this replica's.
        new_run = self._agreed(lambda: self._new_run(listing))
        stuck = new_run and not self._load_snapshot(listing, 0, errors, new_run)
        if stuck and self._seq >= listing.head:
            raise errors[0]
        while True:
            self._apply_deltas(listing, errors)
            if self._seq >= listing.head:
                return
            if stuck or not self._load_snapshot(listing, self._seq, errors):
                raise errors[0]

    def _new_run(self, listing: Listing) -> str | None:
        """The run at the head of the log, if it is not the one being served."""
        if self.position is not None:
            with contextlib.suppress(FormatError):  # reported when it is this record's turn
                run_id = self._log.record(listing.head).run_id
                return None if run_id == self.position.run_id else run_id
        return None

    def _apply_deltas(self, listing: Listing, errors: list[Any]) -> None:
        while self.position is not None and self._seq < listing.head:
            try:
                commit = self._agreed(lambda: self._log.record(self._seq + 1))
                if not commit.follows(self.position):
                    return
                self._apply(commit)
            except (FormatError, DeltaError) as error:
                errors.append(error)
                return

    def _load_snapshot(
        self, listing: Listing, after: int, errors: list[Any], run_id: str | None = None
    ) -> bool:
        """Load the newest good snapshot beyond seq ``after``. If none is, ``errors`` says why."""
        newer = Listing(*([seq for seq in seqs if seq > after] for seqs in listing))
        damaged: list[FormatError] = []
        snapshots = (s for s in self._log.snapshots(newer, damaged) if run_id in (None, s.run_id))
        while (snapshot := self._agreed(lambda: next(snapshots, None))) is not None:
            try:
                self._apply(snapshot)
            except (FormatError, DeltaError) as error:
                errors.append(error)
            else:
                return True
        errors += damaged
        errors.append(
            FormatError(
                f"{self._log.store.url!r} has neither a delta that follows {self.position} "
                "nor a later snapshot: a commit is missing"
            )
        )
        return False

    def _apply(self, commit: Commit) -> None:
        with contextlib.ExitStack() as stack:
            staged: list[Staged] = []

            def stage() -> None:
                self._model.check_model(commit.fingerprint, commit.model)
                staged.append(
                    Staged(self._log, commit, self._model.layout.schema, self._staging_dir)
                )
                stack.callback(staged[0].close)
                self._model.check_dense(staged[0].dense)

            try:
                self._peers.run(stage)
            except DeltaError as error:
                raise DeltaError(f"seq {commit.seq} of {self._log.store.url!r}: {error}") from error
            with self._serving.write_lock(), self._model.writing(commit.position) as writer:
                for fqn, rows in staged[0].rows():
                    writer.write_rows(fqn, rows)
                writer.write_dense(staged[0].dense)
        self._committed_at = commit.time
