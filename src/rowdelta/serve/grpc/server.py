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
from rowdelta.serve.errors import NotFoundError, RequestError, SlowClientError, UnreadReplyError
from rowdelta.serve.grpc import peers
from rowdelta.serve.grpc.messages import GrpcRequest, parse
from rowdelta.serve.settings import KEEP_ALIVE_SECONDS, MAX_HEADER_BYTES, ServerSettings

_SERVICE = "inference.GRPCInferenceService"
_MAX_INT = 2**31 - 1
_MAX_STREAMS = 256  # on one connection
_WINDOW_BYTES = 64 << 10  # what a call may send before the server asks for its message
_SLOW_SECONDS = 0.25  # for a message to arrive

_Method = Callable[[Any], Awaitable[dict[str, Any]]]


def create_server(
    service: InferenceService, settings: ServerSettings, address: str
) -> grpc.aio.Server:
    """Return a server that is bound to ``address``, and has yet to be started."""
    logging.getLogger("grpc").setLevel(logging.CRITICAL)  # it logs each client that has gone
    limits = settings.limits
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
    methods = _Methods(service, port=int(address.rpartition(":")[2]))
    handler = grpc.method_handlers_generic_handler(_SERVICE, methods.handlers())
    server = grpc.aio.server(handlers=[handler], options=list(options.items()))
    server.add_insecure_port(address)
    return server


class _Methods:
    """The methods of the service.

    All are registered as streams, which look the same on the wire. For a unary method, gRPC itself
    would read the request and write the reply, where no limit of the server applies.
    """

    def __init__(self, service: InferenceService, port: int) -> None:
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
                pending = stack.enter_context(PendingRequest(service.admission))
                reply = await self._answer(context, pending)
            except Exception as error:
                _fail(context, *service.note_failure("grpc", started, error))
                return
            service.note_success("grpc", started)
            await self._write(context, reply)

    async def _answer(self, context: ServicerContext, pending: PendingRequest) -> bytes:
        service = self._service
        service.scheduler.expect_more()
        model, data = await service.model(), await self._read(context, pending)
        request = await service.convert(len(data), GrpcRequest, data, service.limits.max_body)
        service.check_name(request.model_name, request.model_version)
        outputs, position = await service.infer(model, request.for_core, pending)
        nbytes = sum([array.nbytes for array in outputs.values()])
        return await service.convert(nbytes, request.reply, outputs, position)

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
        peers.disconnect(context.peer(), self._port)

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
        return {"ready": await self._service.unready_reason() is None}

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
