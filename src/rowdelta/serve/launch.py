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
from rowdelta.serve.core.settings import Settings
from rowdelta.serve.core.worker import Noticeboard
from rowdelta.serve.http.app import create_app
from rowdelta.serve.supervisor import STOP_SIGNALS, Supervisor

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep theirs, or they would meet a closed one
_EXITING_SECONDS = 2  # beyond the grace, after which a worker is killed


def serve(settings: Settings, set_up_process: Callable[[], None]) -> None:
    """Returns after SIGTERM, once the requests under way are answered."""
    if not settings.name or "/" in settings.name:
        raise ArgumentError(f"--name must be one segment of a path, not {settings.name!r}")
    with tempfile.TemporaryDirectory(prefix="rowdelta-serve-") as folder:
        board = Noticeboard(Path(folder), os.getpid())
        subscription = settings.subscription
        if settings.workers > 1 and subscription.shared is None:
            subscription = replace(subscription, shared=str(board.folder / "shared"))
        if subscription.shared is not None:
            check_shareable(subscription.shared, subscription.device)
        settings = replace(settings, subscription=subscription)
        with _listen(settings.host, settings.port) as listener:
            if settings.workers == 1:
                _run_alone(settings, board, listener)
            else:
                _supervise(settings, board, listener, set_up_process)
        if (failure := board.failure) is not None:
            raise RowDeltaError(failure)


def exit_now(code: int) -> NoReturn:
    """Python's own exit aborts if a thread is inside torch, as one that loads or syncs may be."""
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
    """Call it once signals are handled, as whoever reads the line may send one."""
    host, port, *_ = listener.getsockname()
    address = f"[{host}]" if ":" in host else host
    print(f"listening on http://{address}:{port}", flush=True)


def _run_alone(settings: Settings, board: Noticeboard, listener: socket.socket) -> None:
    server = _server(settings, board)
    _announce(listener)
    server.run([listener])


def _supervise(
    settings: Settings,
    board: Noticeboard,
    listener: socket.socket,
    set_up_process: Callable[[], None],
) -> None:
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(board.folder)  # read as the workers import it
    work = functools.partial(_work, settings, board, listener, set_up_process)
    supervisor = Supervisor(work, settings.workers)
    _announce(listener)
    try:
        supervisor.run()
    finally:
        listener.close()  # or new connections would queue up with nobody to take them
        supervisor.stop(settings.grace + _EXITING_SECONDS)


def _work(
    settings: Settings,
    board: Noticeboard,
    listener: socket.socket,
    set_up_process: Callable[[], None],
) -> NoReturn:
    """It ends with its supervisor, and then tidies up in its place."""
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    set_up_process()
    server = _server(settings, board)

    def stop_once_orphaned() -> None:
        supervisor.join()
        server.should_exit = True

    threading.Thread(target=stop_once_orphaned, name="rowdelta-orphan", daemon=True).start()
    server.run([listener])
    if not supervisor.is_alive():
        shutil.rmtree(board.folder, ignore_errors=True)
    exit_now(0)


def _server(settings: Settings, board: Noticeboard) -> uvicorn.Server:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // settings.workers))
    config = uvicorn.Config(
        create_app(settings, board),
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
