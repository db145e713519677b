"""Starts the server's processes under uvicorn, keeps them running, and stops them."""

import functools
import gc
import logging
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing import connection, resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

import torch
import uvicorn

from rowdelta.errors import ArgumentError, RowDeltaError
from rowdelta.replica.opening import check_shareable
from rowdelta.serve.core.settings import ServerSettings
from rowdelta.serve.core.worker import RuntimeDirectory
from rowdelta.serve.http.app import create_app

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_TICK_SECONDS = 0.2
_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # above the idle timeout of load balancers, so that they close first
_EXITING_SECONDS = 2  # beyond the grace, after which a worker is killed


def serve(settings: ServerSettings, set_up_process: Callable[[], None]) -> NoReturn:
    """Run the server until SIGTERM, and exit once the requests under way are answered."""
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
                os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder  # read as the workers import it
                args = settings, runtime_dir, listener, set_up_process
                _supervise(functools.partial(_run_worker, *args), settings, listener)
        if (failure := runtime_dir.failure) is not None:
            raise RowDeltaError(failure)
    _exit_now()


def _exit_now() -> NoReturn:
    """Exit at once. A normal exit aborts if a thread that loads or syncs is inside torch."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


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


def _supervise(work: Callable[[], None], settings: ServerSettings, listener: socket.socket) -> None:
    """Run ``work`` in several processes, and replace those that exit, until a stop signal comes.

    uvicorn's own supervisor pings its workers, and is deaf to all else until one answers. With the
    time that importing torch needs, a worker that dies meanwhile would freeze it for minutes.
    """
    workers: list[BaseProcess] = []
    stop_signals: list[int] = []
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda received, _: stop_signals.append(received))
    _announce(listener)
    try:
        while not stop_signals:
            while len(workers) < settings.workers:
                workers.append(_start_worker(work))
            connection.wait([worker.sentinel for worker in workers], _TICK_SECONDS)
            for worker in [worker for worker in workers if not worker.is_alive()]:
                workers.remove(worker)
                if not stop_signals:
                    logger.error("worker %s has exited with %s", worker.pid, worker.exitcode)
                worker.close()
    finally:
        listener.close()  # or new connections would queue up with nobody to take them
        _stop_workers(workers, settings.grace + _EXITING_SECONDS)


def _start_worker(work: Callable[[], None]) -> BaseProcess:
    """Start a worker with SIGINT blocked, so that Ctrl-C reaches only the supervisor."""
    worker = multiprocessing.get_context("spawn").Process(target=work)
    resource_tracker.ensure_running()  # or starting it later would unblock SIGINT
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        worker.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return worker


def _stop_workers(workers: list[BaseProcess], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))
        worker.kill()
        worker.join()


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
    _exit_now()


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
    for number in _STOP_SIGNALS:
        signal.signal(number, server.handle_exit)
    return server
