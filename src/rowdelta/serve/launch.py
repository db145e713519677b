"""Starts the server's processes under uvicorn, and stops them."""

import functools
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
import uvicorn
from starlette.applications import Starlette
from uvicorn.supervisors import Multiprocess

from rowdelta.errors import ArgumentError, RowDeltaError
from rowdelta.serve.app import create_app
from rowdelta.serve.settings import Settings
from rowdelta.serve.worker import Noticeboard
from rowdelta.stream.opening import check_shareable

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep theirs, or they would meet a closed one
_HANGING_SECONDS = 120  # after which a worker is replaced. Importing torch can take a while.


def serve(settings: Settings, set_up_logging: Callable[[], None]) -> None:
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
        config = uvicorn.Config(
            functools.partial(_start_worker, settings, board, set_up_logging),
            factory=True,
            workers=settings.workers,
            lifespan="on",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.grace,
            timeout_worker_healthcheck=_HANGING_SECONDS,
        )
        with _listen(settings.host, settings.port) as listener:
            _run(config, listener, board)
        if (failure := board.failure) is not None:
            raise RowDeltaError(failure)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"cannot listen on {host!r}, port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit it
    return listener


def _run(config: uvicorn.Config, listener: socket.socket, board: Noticeboard) -> None:
    """Signals are handled before the address is printed, as whoever reads it may send one."""
    runner: Callable[[], None]
    if config.workers > 1:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(board.folder)  # for the workers to import
        runner = _Supervisor(config, [listener]).run
    else:
        server = uvicorn.Server(config)
        # uvicorn sends itself the signal again once it has drained, to whoever had it before.
        signal.signal(signal.SIGTERM, server.handle_exit)
        runner = functools.partial(server.run, [listener])
    host, port, *_ = listener.getsockname()
    print(f"listening on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    runner()


class _Supervisor(Multiprocess):
    """It replaces a worker that dies."""

    def terminate_all(self) -> None:
        for listener in self.sockets:  # or new connections would queue up with nobody to take them
            listener.close()
        super().terminate_all()


def _start_worker(
    settings: Settings, board: Noticeboard, set_up_logging: Callable[[], None]
) -> Starlette:
    if settings.workers > 1:
        set_up_logging()
        threading.Thread(target=_outlive_no_supervisor, name="rowdelta-orphan", daemon=True).start()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // settings.workers))
    return create_app(settings, board)


def _outlive_no_supervisor() -> None:
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    supervisor.join()
    os.kill(os.getpid(), signal.SIGTERM)
