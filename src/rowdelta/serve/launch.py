"""Starts the server's processes under uvicorn, and stops them."""

import functools
import gc
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import torch
import uvicorn

from rowdelta.errors import ArgumentError, RowDeltaError
from rowdelta.replica.opening import check_shareable
from rowdelta.serve.core.settings import ServerSettings
from rowdelta.serve.core.worker import RuntimeDirectory
from rowdelta.serve.http.app import create_app
from rowdelta.serve.supervisor import STOP_SIGNALS, Supervisor

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # above the idle timeout of load balancers, so that they close first
_EXITING_SECONDS = 2  # beyond the grace, after which a worker is killed


def serve(settings: ServerSettings, set_up_process: Callable[[], None]) -> None:
    """Run the server until SIGTERM, and return once the requests under way are answered."""
    if not settings.name or "/" in settings.name:
        raise ArgumentError(f"--name must be one segment of a path, not {settings.name!r}")
    with tempfile.TemporaryDirectory(prefix="rowdelta-serve-") as folder:
        runtime_dir = RuntimeDirectory(Path(folder), os.getpid())
        replica = settings.replica
        if settings.workers > 1 and replica.shared is None:
            replica = replace(replica, shared=str(runtime_dir.path / "shared"))
        if replica.shared is not None:
            check_shareable(replica.shared, replica.device)
        settings = replace(settings, replica=replica)
        with _listen(settings.host, settings.port) as listener:
            if settings.workers == 1:
                server = _create_server(settings, runtime_dir)
                _announce(listener)
                server.run([listener])
            else:
                _supervise(settings, runtime_dir, listener, set_up_process)
        if (failure := runtime_dir.failure) is not None:
            raise RowDeltaError(failure)


def exit_now(code: int) -> NoReturn:
    """Exit at once. A normal exit aborts if a thread that loads or syncs is inside torch."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"cannot listen on {host!r}, port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit it
    return listener


def _announce(listener: socket.socket) -> None:
    """Print the address. Call this once signals are handled: whoever reads it may send one."""
    host, port, *_ = listener.getsockname()
    address = f"[{host}]" if ":" in host else host
    print(f"listening on http://{address}:{port}", flush=True)


def _supervise(
    settings: ServerSettings,
    runtime_dir: RuntimeDirectory,
    listener: socket.socket,
    set_up_process: Callable[[], None],
) -> None:
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(runtime_dir.path)  # read as the workers import it
    work = functools.partial(_run_worker, settings, runtime_dir, listener, set_up_process)
    supervisor = Supervisor(work, settings.workers)
    _announce(listener)
    try:
        supervisor.run()
    finally:
        listener.close()  # or new connections would queue up with nobody to take them
        supervisor.stop(settings.grace + _EXITING_SECONDS)


def _run_worker(
    settings: ServerSettings,
    runtime_dir: RuntimeDirectory,
    listener: socket.socket,
    set_up_process: Callable[[], None],
) -> NoReturn:
    """Run one of several workers. If the supervisor dies, stop, and clean up in its place."""
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    set_up_process()
    server = _create_server(settings, runtime_dir)

    def stop_once_orphaned() -> None:
        supervisor.join()
        server.should_exit = True

    threading.Thread(target=stop_once_orphaned, name="rowdelta-orphan", daemon=True).start()
    server.run([listener])
    if not supervisor.is_alive():
        shutil.rmtree(runtime_dir.path, ignore_errors=True)
    exit_now(0)


def _create_server(settings: ServerSettings, runtime_dir: RuntimeDirectory) -> uvicorn.Server:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // settings.workers))
    config = uvicorn.Config(
        create_app(settings, runtime_dir),
        lifespan="on",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.grace,
    )
    server = uvicorn.Server(config)
    gc.freeze()  # a collection of all that the imports have made would stop requests for 0.2 s
    # Once it has drained, uvicorn sends the signal again, to the handler that was there before it.
    for number in STOP_SIGNALS:
        signal.signal(number, server.handle_exit)
    return server
