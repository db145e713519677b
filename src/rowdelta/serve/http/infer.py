"""The route that runs the model. It is a bare ASGI application, as it sets the server's speed."""

import asyncio
import time
from http import HTTPStatus

import msgspec
from starlette.types import Receive, Scope, Send

from rowdelta.serve.core.admission import PendingRequest
from rowdelta.serve.core.service import InferenceService
from rowdelta.serve.errors import RequestError, SlowClientError, TooLargeError, UnavailableError
from rowdelta.serve.http.body import BodyReader, DisconnectedError, size_in
from rowdelta.serve.http.connection import JSON_HEADERS, HttpConnection
from rowdelta.serve.http.protocol import EncodedReply, HttpRequest
from rowdelta.serve.signature.outputs import nbytes_of
from rowdelta.serve.signature.request import HEADER_LENGTH

_BINARY_HEADERS = f"content-type: application/octet-stream\r\n{HEADER_LENGTH}: %d\r\n".encode()


class InferRoute:
    """Answers ``POST /v2/models/NAME/infer``."""

    def __init__(self, service: InferenceService) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, started = self._service, time.perf_counter()
        connection: HttpConnection = scope["state"]["connection"]
        failure: Exception
        try:
            with PendingRequest(service.admission) as pending:
                connection.begin_pending()
                reply = await self._answer(scope, receive, pending)
                service.note_success("http", started)
                await _send(connection, HTTPStatus.OK, reply)
                del reply
                await connection.drain()  # so a reply that nobody reads stays pending
                return
        except DisconnectedError:
            failure = RequestError("the client has closed the connection inside the body")
            if connection.has_timed_out:
                failure = SlowClientError(service.limits.client_timeout)
        except asyncio.CancelledError:
            failure = UnavailableError("the server is stopping, and --grace is over")
        except Exception as error:
            failure = error.with_traceback(None) if isinstance(error, RequestError) else error
        finally:
            connection.end_pending()
        status, message = service.note_failure("http", started, failure)
        await _send(connection, status, EncodedReply(msgspec.json.encode({"error": message}), None))

    async def _answer(
        self, scope: Scope, receive: Receive, pending: PendingRequest
    ) -> EncodedReply:
        service, max_body = self._service, self._service.limits.max_body
        if (path := scope.get("path_params")) is not None:
            service.check_name(path["name"], path.get("version", ""))
        model = await service.model()
        headers = dict(scope["headers"])
        reader = BodyReader(headers, receive, max_body, pending)
        length = size_in(headers, HEADER_LENGTH)
        if length is not None and length > max_body:
            raise TooLargeError(HEADER_LENGTH, length, max_body, "--max-body")
        text = await reader.read(length)
        if length is not None and len(text) < length:
            raise RequestError(
                f"{HEADER_LENGTH} is {length:,}, but the body has {len(text):,} bytes"
            )
        request = await service.convert(len(text), HttpRequest, text, max_body)
        if not reader.is_complete:
            await service.check_sizes(model, request.with_body(None))
        body = text if length is None else await reader.read()
        outputs, position = await service.infer(model, request.with_body(body), pending)
        reply = await service.convert(
            nbytes_of(outputs), request.reply, service.name, outputs, position
        )
        pending.hold(len(reply.body), "the reply")
        return reply


async def _send(connection: HttpConnection, status: HTTPStatus, reply: EncodedReply) -> None:
    await connection.drain()  # behind the reply to a pipelined request
    headers = JSON_HEADERS if reply.header_length is None else _BINARY_HEADERS % reply.header_length
    connection.reply(status, headers, reply.body)
