"""Opens the server's ports, and runs its workers until a signal stops them."""

import contextlib
import functools
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

import torch

from rowdelta.errors import ArgumentError, RowDeltaError
from rowdelta.replica.opening import check_shareable, row_store_options
from rowdelta.serve.core.shared_status import SharedStatus
from rowdelta.serve.server import BACKLOG, HttpAndGrpcServer
from rowdelta.serve.settings import ServerSettings
from rowdelta.serve.supervisor import Supervisor

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_EXITING_SECONDS = 2  # beyond the grace, after which a worker is killed


@dataclass(frozen=True)
class _Launch:
    """What each worker starts from.

    Attributes:
        own_folder: The temporary folder for the workers' tables, if the user has named none.
    """

    settings: ServerSettings
    status: SharedStatus
    listener: socket.socket
    grpc_address: str | None
    own_folder: str | None
    set_up_process: Callable[[], None]


def serve(settings: ServerSettings, set_up_process: Callable[[], None]) -> NoReturn:
    """Run the server until SIGTERM, and exit once the requests under way are answered."""
    if not settings.name or "/" in settings.name:
        raise ArgumentError(f"--name must be one segment of a path, not {settings.name!r}")
    _raise_file_limit()
    with contextlib.ExitStack() as stack:
        replica, own_folder = settings.replica, None
        store = row_store_options(replica.row_store, replica.cache_bytes, None, replica.timeout)
        if store is not None:  # each worker has a replica of its own
            replica = replace(replica, cache_bytes=-(-store.cache_bytes // settings.workers))
        elif settings.workers > 1 and replica.shared is None:
            own_folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rowdelta-serve-"))
            replica = replace(replica, shared=own_folder)
        if replica.shared is not None:
            check_shareable(replica.shared, replica.device)
        listener = stack.enter_context(listen(settings.host, settings.port))
        grpc_address = None
        if settings.grpc_port is not None:
            grpc_address = address_of(
                stack.enter_context(reserve(settings.host, settings.grpc_port))
            )
        settings, status = replace(settings, replica=replica), SharedStatus(settings.workers)
        launch = _Launch(settings, status, listener, grpc_address, own_folder, set_up_process)
        if settings.workers == 1:
            server = _create_server(launch, 0)
            _announce(launch)
            server.run([listener])
        else:
            _supervise(launch)
        if status.failure is not None:
            raise RowDeltaError(status.failure)
    _exit_now()


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"cannot listen on {host!r}, port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit it
    return listener


def reserve(host: str, port: int) -> socket.socket:
    """Keep a port for the workers' gRPC servers, which each have to open it themselves.

    They share it through SO_REUSEPORT, as another server could too. So first check that it is free.
    """
    with listen(host, port) as listener:
        family, address = listener.family, listener.getsockname()
    reservation = socket.socket(family)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    reservation.bind(address)
    return reservation


def address_of(bound: socket.socket) -> str:
    host, port, *_ = bound.getsockname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _raise_file_limit() -> None:
    """Allow as many open files as the system does. The usual 1,024 would be used up by clients."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _announce(launch: _Launch) -> None:
    """Print the addresses. Call this once signals are handled: whoever reads them may send one."""
    print(f"listening on http://{address_of(launch.listener)}", flush=True)
    if launch.grpc_address is not None:
        print(f"listening on grpc://{launch.grpc_address}", flush=True)


def _supervise(launch: _Launch) -> None:
    settings, stop_signals = launch.settings, []
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda received, _: stop_signals.append(received))
    _announce(launch)
    supervisor = Supervisor(functools.partial(_run_worker, launch), settings.workers, launch.status)
    try:
        supervisor.run(should_stop=lambda: bool(stop_signals))
    finally:
        launch.listener.close()  # or new connections would queue up with nobody to take them
        supervisor.stop(settings.grace + _EXITING_SECONDS)


def _run_worker(launch: _Launch, index: int) -> NoReturn:
    """Run one of several workers. If the supervisor dies, stop, and clean up in its place."""
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    launch.set_up_process()
    server = _create_server(launch, index)

    def stop_once_orphaned() -> None:
        supervisor.join()
        server.should_exit = True

    threading.Thread(target=stop_once_orphaned, name="rowdelta-orphan", daemon=True).start()
    server.run([launch.listener])
    if not supervisor.is_alive() and launch.own_folder is not None:
        shutil.rmtree(launch.own_folder, ignore_errors=True)
    _exit_now()


def _create_server(launch: _Launch, index: int) -> HttpAndGrpcServer:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // launch.settings.workers))
    server = HttpAndGrpcServer(launch.settings, launch.status, index, launch.grpc_address)
    # Once it has drained, uvicorn sends the signal again, to the handler that was there before it.
    for number in _STOP_SIGNALS:
        signal.signal(number, server.handle_exit)
    return server


def _exit_now() -> NoReturn:
    """Exit at once. A normal exit aborts if a thread that loads or syncs is inside torch."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
