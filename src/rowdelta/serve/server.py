"""One worker's event loop: HTTP under uvicorn, and gRPC beside it."""

import asyncio
import functools
import socket
from typing import Any

import uvicorn

from rowdelta.serve.core.service import InferenceService
from rowdelta.serve.core.shared_status import SharedStatus
from rowdelta.serve.core.worker import ServerWorker
from rowdelta.serve.http.app import create_app
from rowdelta.serve.http.connection import ConnectionRegistry, HttpConnection
from rowdelta.serve.settings import KEEP_ALIVE_SECONDS, ServerSettings

BACKLOG = 2048


class HttpAndGrpcServer(uvicorn.Server):
    """Serves until ``should_exit`` is set, and then drains both transports together.

    Args:
        index: Which of the server's workers this is.
        grpc_address: Where to serve gRPC, as ``host:port``, if anywhere.
    """

    def __init__(
        self, settings: ServerSettings, status: SharedStatus, index: int, grpc_address: str | None
    ) -> None:
        self.service = InferenceService(ServerWorker(settings, status, index))
        self._settings = settings
        self._grpc_address = grpc_address
        self._grpc_server: Any = None
        self._connections = ConnectionRegistry(settings.limits, self.service.log_failure)
        protocol: Any = functools.partial(HttpConnection, self._connections)
        config = uvicorn.Config(
            create_app(self.service),
            http=protocol,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",  # the service logs each failure itself, at a limited rate
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.grace,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        worker = self.service.worker
        worker.start()
        await worker.ready_model()
        self._sweeper = asyncio.create_task(self._connections.close_overdue())
        if self._grpc_address is not None:
            from rowdelta.serve.grpc.server import GrpcServer  # it needs an extra

            self._grpc_server = GrpcServer(self.service, self._settings, self._grpc_address)
            await self._grpc_server.start()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = [super().shutdown(sockets)]
        if self._grpc_server is not None:
            draining.append(self._grpc_server.drain(self._settings.grace))
        await asyncio.gather(*draining)
        self._sweeper.cancel()
        self.service.worker.stop()
