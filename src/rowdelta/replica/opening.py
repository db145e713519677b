"""Makes the first target of ``Replica.open``, for its own memory, a shared one, or a row store."""

import functools
import os
import sys
from collections.abc import Callable
from time import monotonic, sleep
from typing import TYPE_CHECKING, NamedTuple

import torch

from rowdelta._utils import install
from rowdelta._utils.arguments import check_path, check_size
from rowdelta.delta.apply import Target
from rowdelta.errors import ArgumentError, FormatError, RowDeltaError, StreamError
from rowdelta.ir import arguments
from rowdelta.ir.deploy.builder import ProgramBuilder
from rowdelta.ir.deploy.external_memory import ExternalTensors
from rowdelta.ir.runtime.program import Program
from rowdelta.ir.tables.conversion import TableOptions
from rowdelta.log.format.records import Commit
from rowdelta.log.read.plan import Planner
from rowdelta.log.read.poller import LogPoller
from rowdelta.log.storage.log import Log
from rowdelta.model.storage.packing import Quantize, check_quantize
from rowdelta.replica.shared.control import DirectoryIdentity
from rowdelta.replica.shared.directory import SharedDirectory
from rowdelta.replica.shared.election import SharedElection
from rowdelta.replica.shared.generation import untouched_tensors
from rowdelta.replica.shared.served_model import SharedServedModel
from rowdelta.replica.sync.follower import LeaderElection
from rowdelta.replica.sync.program_loader import ProgramLoader
from rowdelta.replica.sync.served_model import PrivateServedModel, ServedModel
from rowdelta.replica.sync.syncer import Syncer
from rowdelta.tracking.pending.modes import ModeName
from rowdelta.types import PathLike, Position

if TYPE_CHECKING:  # a row store needs an extra
    from rowdelta.row_store.client import StoreClient

OnWait = Callable[[str, bool], None]  # takes what is being waited for, and whether that is a fault

DEFAULT_CACHE_BYTES = 1 << 30

_MAX_LOCAL_BYTES = 1 << 20  # of a table that a replica with a row store holds itself
_FETCH_TIMEOUT = 2.0
_POLL_SECONDS = 0.2
_WAIT_FOR_WRITER_SECONDS = 5.0  # then a restarted worker serves, while another fetches a snapshot


class NoCommitError(StreamError):
    """The log or the channel has had no commit within the timeout."""


def check_shareable(shared: PathLike, device: torch.device | str | None) -> None:
    check_path("shared", shared)
    if not os.fspath(shared):
        raise ArgumentError("shared must not be empty")
    names_a_gpu = str(device).startswith("cuda")  # give the same error on a host without one
    if names_a_gpu or (device is not None and arguments.usable_device(device).type != "cpu"):
        raise ArgumentError(
            f"shared is for tables in host memory, and device is {str(device)!r}. On a GPU, open "
            "one replica for each device, without shared, and call it from several threads."
        )


class FirstModel(NamedTuple):
    """What a replica starts from, and how it is kept fresh.

    Attributes:
        must_sync: Whether to sync before serving, even if it has a state.
    """

    served: ServedModel
    election: LeaderElection = LeaderElection()
    make_syncer: Callable[..., Syncer] = Syncer
    must_sync: bool = True


class RowStoreOptions(NamedTuple):
    """The store of a replica, and the size of its cache."""

    client: "StoreClient"
    cache_bytes: int


def row_store_options(
    url: str | None, cache_bytes: int | None, shared: PathLike | None, timeout: float
) -> RowStoreOptions | None:
    if url is None:
        if cache_bytes is not None:
            raise ArgumentError(
                "cache_bytes is the size of a row store's cache; pass row_store= too"
            )
        return None
    if shared is not None:
        raise ArgumentError("the tables can lie in a shared directory or in a row store, not both")
    cache_bytes = DEFAULT_CACHE_BYTES if cache_bytes is None else cache_bytes
    check_size("cache_bytes", cache_bytes)
    install.require_extra("redis", "redis", "hiredis")
    from rowdelta.row_store.client import StoreClient

    client = StoreClient(url, min(timeout, _FETCH_TIMEOUT))
    return RowStoreOptions(client, int(min(cache_bytes, sys.maxsize)))


def table_options(
    quantize: Quantize | None, store: RowStoreOptions | None, mode: ModeName
) -> TableOptions:
    check_quantize(quantize)
    max_local_bytes = None if store is None else min(_MAX_LOCAL_BYTES, store.cache_bytes // 16)
    options = TableOptions(quantize, max_local_bytes)
    if options.names and mode != "id_only":
        raise ArgumentError(f"with {options.names}, mode must be 'id_only', not {mode!r}")
    return options


def open_private(
    log: Log, loader: ProgramLoader, channel: str | None, timeout: float, on_wait: OnWait
) -> FirstModel:
    target = empty_target(log, loader, channel, timeout, on_wait)
    return FirstModel(PrivateServedModel(target, timeout))


def open_remote(
    log: Log,
    loader: ProgramLoader,
    store: RowStoreOptions,
    identity: DirectoryIdentity,
    timeout: float,
    on_wait: OnWait,
) -> FirstModel:
    from rowdelta.replica.remote.served_model import RemoteServedModel
    from rowdelta.replica.remote.syncer import RemoteSyncer
    from rowdelta.row_store.directory import StoreDirectory
    from rowdelta.row_store.layout import Source

    StoreDirectory(store.client).read()  # a wrong address or password shows before any wait
    target = empty_target(log, loader, identity.channel, timeout, on_wait)
    source = Source(identity.url, identity.channel, identity.quantize)
    served = RemoteServedModel(target, timeout, store.client, source, store.cache_bytes)
    make_syncer = functools.partial(RemoteSyncer, timeout=timeout, on_wait=on_wait)
    return FirstModel(served, make_syncer=make_syncer)


def open_shared(
    log: Log,
    loader: ProgramLoader,
    path: PathLike,
    identity: DirectoryIdentity,
    timeout: float,
    on_wait: OnWait,
) -> FirstModel:
    """Join a shared directory."""

    def without_memory(builder: ProgramBuilder) -> Program:
        tensors = untouched_tensors(directory.files, builder.required_tensors())
        return builder.build(ExternalTensors(tensors, is_new=True))

    def placeholder() -> Target:
        target = empty_target(log, loader, identity.channel, timeout, on_wait, without_memory)
        target.program = None  # so that a rollout does not fill it: it is in no generation
        return target

    directory = SharedDirectory(path, identity, timeout)
    served = SharedServedModel(directory, loader, placeholder)
    on_wait(f"waiting for {directory.files} to be filled", False)
    first, position = FirstModel(served, SharedElection(served)), served.position
    if position is None or not served.generation_number:
        return first
    if _contradicts(log, position):
        served.distrusted = position
        return first
    return first._replace(must_sync=directory.wait_for_writer(_WAIT_FOR_WRITER_SECONDS))


def _contradicts(log: Log, position: Position) -> bool:
    """Return whether another log has taken the URL. An empty or unreachable log proves nothing."""
    try:
        record = log.record_if_present(position.seq)
        if record is None:
            return 0 < log.listing().head < position.seq
    except RowDeltaError:
        return False
    return record.position != position


def empty_target(
    log: Log,
    loader: ProgramLoader,
    channel: str | None,
    timeout: float,
    on_wait: OnWait,
    allocate: Callable[[ProgramBuilder], Program] = ProgramBuilder.build,
) -> Target:
    """Build the program of the newest commit, without its weights."""
    commit = _wait_for_commit(log, channel, timeout, on_wait)
    on_wait(f"loading the program of seq {commit.seq}", False)
    return loader.build(loader.required_by(commit), allocate)


def download_reporter(on_wait: OnWait) -> Callable[[int, int], None]:
    """Return a function that tells ``on_wait`` how many of a download's bytes have arrived."""

    def report(done: int, total: int) -> None:
        on_wait(f"downloading the weights: {done / 1e6:,.1f} of {total / 1e6:,.1f} MB", False)

    return report


def _wait_for_commit(log: Log, channel: str | None, timeout: float, on_wait: OnWait) -> Commit:
    """Return the newest reachable commit, once a trainer has started or the channel exists."""
    poller, deadline = LogPoller(log, channel), monotonic() + timeout
    while not (found := poller.list_all()).goal:
        fault = found.channel_error
        if not found.listing.head and not log.exists():
            fault = f"{log.url!r} has no commit: there is no such path"
        reason, remaining = fault or f"{log.url!r} has no commit yet", deadline - monotonic()
        if remaining <= 0:
            raise NoCommitError(f"after {timeout:g} s, {reason}")
        on_wait(reason, fault is not None)
        sleep(min(_POLL_SECONDS, remaining))

    planner = Planner(log, found.listing)
    record = planner.record(found.goal)
    if not isinstance(record, FormatError):
        return record
    commits = planner.plan(found.goal).commits
    if not commits:
        raise record
    return commits[-1]
