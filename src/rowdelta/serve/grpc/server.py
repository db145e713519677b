"""The service ``inference.GRPCInferenceService``, on the worker's event loop."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import grpc
from google.protobuf import json_format
from grpc.aio import ServicerContext
from tritonclient.grpc import service_pb2

from rowdelta.serve.core.admission import PendingRequest
from rowdelta.serve.core.metrics import GRPC_CODES
from rowdelta.serve.core.service import InferenceService
from rowdelta.serve.errors import (
    NotFoundError,
    RequestError,
    SlowClientError,
    UnavailableError,
    UnreadReplyError,
)
from rowdelta.serve.grpc import peers
from rowdelta.serve.grpc.messages import GrpcRequest, parse
from rowdelta.serve.settings import (
    KEEP_ALIVE_SECONDS,
    MAX_HEADER_BYTES,
    RequestLimits,
    ServerSettings,
)
from rowdelta.serve.signature.outputs import nbytes_of

_SERVICE = "inference.GRPCInferenceService"
_MAX_INT = 2**31 - 1
_MAX_STREAMS = 256  # on one connection
_WINDOW_BYTES = 64 << 10  # what a call may send before the server asks for its message
_POLL_SECONDS = 0.005
_SLOW_SECONDS = 0.25  # for a message to arrive

_Method = Callable[[Any], Awaitable[dict[str, Any]]]


class GrpcServer:
    """One worker's gRPC server. It binds to ``address`` at once."""

    def __init__(self, service: InferenceService, settings: ServerSettings, address: str) -> None:
        logging.getLogger("grpc").setLevel(logging.CRITICAL)  # it logs each client that has gone
        self._port = int(address.rpartition(":")[2])
        self._methods = _Methods(service, self._port)
        handler = grpc.method_handlers_generic_handler(_SERVICE, self._methods.handlers())
        self._server = grpc.aio.server(handlers=[handler], options=_options(settings.limits))
        self._server.add_insecure_port(address)

    async def start(self) -> None:
        await self._server.start()

    async def drain(self, grace: float) -> None:
        """Answer the calls under way, give all others UNAVAILABLE, and stop.

        gRPC's own graceful stop ends the calls that it has not yet handed over with CANCELLED,
        which clients do not try again. A closed connection is UNAVAILABLE to them.
        """
        self._methods.is_draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self._methods.calls_under_way:
                    await asyncio.sleep(_POLL_SECONDS)
        peers.disconnect(self._port)
        await self._server.stop(0)


def _options(limits: RequestLimits) -> list[tuple[str, int]]:
    timeout_ms = min(round(limits.client_timeout * 1e3), _MAX_INT)
    options = {
        "grpc.so_reuseport": 1,  # the workers share the port
        "grpc.max_receive_message_length": min(limits.max_body, _MAX_INT),
        "grpc.max_metadata_size": MAX_HEADER_BYTES,
        "grpc.absolute_max_metadata_size": MAX_HEADER_BYTES,
        "grpc.max_concurrent_streams": _MAX_STREAMS,
        "grpc.max_allowed_incoming_connections": limits.max_connections,
        "grpc.server_handshake_timeout_ms": timeout_ms,
        "grpc.max_connection_idle_ms": KEEP_ALIVE_SECONDS * 1000,
        "grpc.keepalive_time_ms": KEEP_ALIVE_SECONDS * 1000,
        "grpc.keepalive_timeout_ms": timeout_ms,
        "grpc.http2.bdp_probe": 0,  # it would widen the window for all calls
        "grpc.http2.lookahead_bytes": _WINDOW_BYTES,
    }
    return list(options.items())


class _Methods:
    """The methods of the service.

    All are registered as streams, which look the same on the wire. For a unary method, gRPC itself
    would read the request and write the reply, where no limit of the server applies.
    """

    def __init__(self, service: InferenceService, port: int) -> None:
        self.is_draining = False
        self.calls_under_way = 0  # of ModelInfer, until their status is sent
        self._service = service
        self._port = port
        self._timeout = service.limits.client_timeout

    def handlers(self) -> dict[str, grpc.RpcMethodHandler]:
        methods: dict[str, _Method] = {
            "ServerLive": self._server_live,
            "ServerReady": self._server_ready,
            "ServerMetadata": self._server_metadata,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
            "ModelStatistics": self._model_statistics,
            "RepositoryIndex": self._repository_index,
        }
        handlers = {name: self._handler_of(name, method) for name, method in methods.items()}
        handlers["ModelInfer"] = self._model_infer
        return {
            name: grpc.stream_stream_rpc_method_handler(each) for name, each in handlers.items()
        }

    async def _model_infer(self, _: object, context: ServicerContext) -> None:
        service, started = self._service, time.perf_counter()
        with contextlib.ExitStack() as stack:
            try:
                self._admit(context)
                pending = stack.enter_context(PendingRequest(service.admission))
                reply = await self._answer(context, pending)
            except Exception as error:
                _fail(context, *service.note_failure("grpc", started, error))
                return
            service.note_success("grpc", started)
            await self._write(context, reply)

    def _admit(self, context: ServicerContext) -> None:
        if self.is_draining:
            raise UnavailableError("the server is stopping")
        self.calls_under_way += 1
        context.add_done_callback(self._note_end)

    def _note_end(self, _: object) -> None:
        self.calls_under_way -= 1

    async def _answer(self, context: ServicerContext, pending: PendingRequest) -> bytes:
        service = self._service
        service.scheduler.expect_more()
        model, data = await service.model(), await self._read(context, pending)
        request = await service.convert(len(data), GrpcRequest, data, service.limits.max_body)
        service.check_name(request.model_name, request.model_version)
        outputs, position = await service.infer(model, request.for_core, pending)
        return await service.convert(nbytes_of(outputs), request.reply, outputs, position)

    async def _read(self, context: ServicerContext, pending: PendingRequest) -> bytes:
        """Return the call's message.

        gRPC does not tell how much of a message it holds. So one that is slow to arrive counts as
        the largest that is allowed, and is refused if there is no room for that.
        """
        loop, refusal = asyncio.get_running_loop(), None

        def reserve_room() -> None:
            nonlocal refusal
            try:
                pending.hold(self._service.limits.max_body, "the request")
            except RequestError as error:
                refusal = error
                if not deadline.expired():
                    deadline.reschedule(loop.time())

        timer = loop.call_later(_SLOW_SECONDS, reserve_room)
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                data = await context.read()
        except TimeoutError:
            raise refusal or SlowClientError(self._timeout) from None
        finally:
            timer.cancel()
        if not isinstance(data, bytes):
            raise RequestError("the call has ended without a request")
        pending.hold(len(data), "the request")
        return data

    async def _write(self, context: ServicerContext, data: bytes) -> None:
        timer = asyncio.get_running_loop().call_later(self._timeout, self._disconnect, context)
        try:
            with contextlib.suppress(grpc.aio.InternalError):  # the client has gone
                await context.write(data)
        finally:
            timer.cancel()

    def _disconnect(self, context: ServicerContext) -> None:
        self._service.log_failure(UnreadReplyError(self._timeout))
        peers.disconnect(self._port, context.peer())

    def _handler_of(
        self, name: str, method: _Method
    ) -> Callable[[object, ServicerContext], Awaitable[None]]:
        """Wrap a method that takes its message, and returns the fields of its reply."""
        request_type = getattr(service_pb2, f"{name}Request")
        reply_type = getattr(service_pb2, f"{name}Response")

        async def handle(_: object, context: ServicerContext) -> None:
            try:
                with PendingRequest(self._service.admission, is_probe=True) as pending:
                    fields = await method(parse(request_type, await self._read(context, pending)))
                reply = json_format.ParseDict(fields, reply_type(), ignore_unknown_fields=True)
            except Exception as error:
                _fail(context, *self._service.log_failure(error))
                return
            await self._write(context, reply.SerializeToString())

        return handle

    async def _server_live(self, _: Any) -> dict[str, Any]:
        return {"live": self._service.is_live()}

    async def _server_ready(self, _: Any) -> dict[str, Any]:
        return {"ready": not self.is_draining and await self._service.unready_reason() is None}

    async def _server_metadata(self, _: Any) -> dict[str, Any]:
        return self._service.server_metadata()

    async def _model_ready(self, request: Any) -> dict[str, Any]:
        try:
            self._service.check_name(request.name, request.version)
        except NotFoundError:
            return {"ready": False}
        return await self._server_ready(request)

    async def _model_metadata(self, request: Any) -> dict[str, Any]:
        self._service.check_name(request.name, request.version)
        return await self._service.model_metadata()

    async def _model_config(self, request: Any) -> dict[str, Any]:
        self._service.check_name(request.name, request.version)
        return {"config": await self._service.model_config()}

    async def _model_statistics(self, request: Any) -> dict[str, Any]:
        self._service.check_name(request.name or self._service.name, request.version)
        return self._service.statistics()

    async def _repository_index(self, request: Any) -> dict[str, Any]:
        return {"models": await self._service.repository_index(request.ready)}


def _fail(context: ServicerContext, status: HTTPStatus, message: str) -> None:
    context.set_code(grpc.StatusCode[GRPC_CODES[status]])
    context.set_details(message)
