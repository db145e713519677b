"""Adds the limits that uvicorn lacks to its HTTP connections.

uvicorn reads headers of any size, waits for a client for ever, and queues any number of pipelined
requests. ``HttpConnection`` extends its protocol class, through the parser's callbacks.
"""

import asyncio
import collections
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from rowdelta.serve.errors import RequestError, SlowClientError, UnreadReplyError
from rowdelta.serve.settings import KEEP_ALIVE_SECONDS, MAX_HEADER_BYTES, RequestLimits

JSON_HEADERS = b"content-type: application/json\r\n"
_BYTES_PER_HEADER = 32  # counted on top of its text, as in HTTP/2, since each is a Python object
_MAX_PIPELINED = 16
_SWEEP_SECONDS = 0.25

# Logs an error, and returns the status and message for the client.
OnRefusal = Callable[[Exception], tuple[HTTPStatus, str]]


class HeadersTooLargeError(RequestError):
    """The request line and headers exceed their limit."""

    status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE

    def __init__(self) -> None:
        super().__init__(f"the headers have over {MAX_HEADER_BYTES:,} bytes")


class ConnectionRegistry:
    """The open connections of one worker.

    Attributes:
        idle: Those without a pending request, the least recently used first. Beyond the limit, the
            first is closed, so that silent clients can never keep a probe out.
    """

    def __init__(self, limits: RequestLimits, on_refusal: OnRefusal) -> None:
        self.timeout = limits.client_timeout
        self.on_refusal = on_refusal
        self.all: set[HttpConnection] = set()
        self.idle: collections.OrderedDict[HttpConnection, None] = collections.OrderedDict()
        self._max_idle = limits.max_connections

    def add_idle(self, connection: "HttpConnection") -> None:
        self.idle[connection] = None
        if len(self.idle) > self._max_idle:
            oldest, _ = self.idle.popitem(last=False)
            oldest.transport.abort()

    async def close_overdue(self) -> None:
        """Close the connections that run out of time, until cancelled. So none needs a timer."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for connection in list(self.all):
                connection.close_if_overdue(now)


class HttpConnection(HttpToolsProtocol):
    """One client's connection. A request finds it in ``scope["state"]["connection"]``."""

    def __init__(self, connections: ConnectionRegistry, **arguments: Any) -> None:
        arguments["app_state"] = {"connection": self}
        super().__init__(**arguments)
        self.has_timed_out = False
        self._registry = connections
        self._running: Any = None  # uvicorn's record of the request that is to be answered next
        self._header_bytes = 0
        self._unparsed_bytes = 0  # read since the parser last finished any part of a request
        self._refusal: RequestError | None = None
        self._idle_until = time.monotonic() + connections.timeout
        self._receiving_since: float | None = None
        self._sending_since: float | None = None

    # For the application

    def begin_pending(self) -> None:
        self._registry.idle.pop(self, None)

    def end_pending(self) -> None:
        if self in self._registry.all:
            self._registry.add_idle(self)

    async def drain(self) -> None:
        """Wait until the kernel has taken all but 64 KiB of the reply, or the connection ends."""
        if self.flow.write_paused:
            await self.flow.drain()
        # uvicorn tells only the newest request of a loss, and not those that were pipelined before.
        if self.transport.is_closing():
            self._running.disconnected = True

    def reply(self, status: HTTPStatus, headers: bytes, body: bytes) -> None:
        """Answer the running request in one write. Through ASGI it takes two, and twice as long."""
        cycle = self._running
        if cycle.disconnected:
            return
        cycle.response_started = cycle.response_complete = True
        self._write(status, headers, body, cycle.keep_alive)
        cycle.on_response()

    # From the event loop

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._registry.all.add(self)
        self._registry.add_idle(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._registry.all.discard(self)
        self._registry.idle.pop(self, None)
        self.pipeline.clear()

    def data_received(self, data: bytes) -> None:
        self._unparsed_bytes += len(data)
        super().data_received(data)
        if self._unparsed_bytes > MAX_HEADER_BYTES:  # the parser buffers a header until it ends
            self._refuse(HeadersTooLargeError())

    def close_if_overdue(self, now: float) -> None:
        timeout = self._registry.timeout
        if not self.transport.get_write_buffer_size():
            self._sending_since = None
        elif self._sending_since is None:
            self._sending_since = now

        if self._sending_since is not None:
            if now - self._sending_since > timeout:
                self._registry.on_refusal(UnreadReplyError(timeout))
                self.transport.abort()
        elif self._receiving_since is not None:
            if now - self._receiving_since > timeout and not self.pipeline:
                self.has_timed_out = True
                self._refuse(SlowClientError(timeout))
        elif now > self._idle_until and (self.cycle is None or self.cycle.response_complete):
            self.transport.close()

    # From the parser

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._receiving_since, self._header_bytes = time.monotonic(), 0

    def on_url(self, url: bytes) -> None:
        self._count_header(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count_header(len(name) + len(value) + _BYTES_PER_HEADER)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._unparsed_bytes = 0
        if len(self.pipeline) >= _MAX_PIPELINED:
            self._refusal = RequestError(f"over {_MAX_PIPELINED} requests are pipelined")
            raise self._refusal
        super().on_headers_complete()
        if not self.pipeline:
            self._running = self.cycle

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._receiving_since, self._unparsed_bytes = None, 0
        super().on_message_complete()

    # From uvicorn

    def on_response_complete(self) -> None:
        self._idle_until, self._sending_since = time.monotonic() + KEEP_ALIVE_SECONDS, None
        self._running.body = bytearray()  # what a refused request had sent
        if self.pipeline:
            self._running, _ = self.pipeline[-1]
        if self in self._registry.idle:
            self._registry.idle.move_to_end(self)
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        """Refuse what the parser, or one of its callbacks, has raised for."""
        self._refuse(self._refusal or RequestError("the request is not valid HTTP/1.1"))

    def _count_header(self, nbytes: int) -> None:
        self._header_bytes += nbytes
        if self._header_bytes > MAX_HEADER_BYTES:
            self._refusal = HeadersTooLargeError()
            raise self._refusal

    def _refuse(self, error: RequestError) -> None:
        """Close the connection. Say why, unless the client would take that for another's reply."""
        if self.transport.is_closing():
            return
        status, message = self._registry.on_refusal(error)
        cycle = self.cycle
        if cycle is None or cycle.scope is not self.scope or not cycle.more_body:
            may_answer = cycle is None or cycle.response_complete
        else:  # the request that is being received
            may_answer = not cycle.response_started and not self.pipeline
        if may_answer:
            self._write(status, JSON_HEADERS, msgspec.json.encode({"error": message}), False)
        self.transport.close()

    def _write(self, status: HTTPStatus, headers: bytes, body: bytes, keep_alive: bool) -> None:
        closing = b"" if keep_alive else b"connection: close\r\n"
        head = b"%b%b%bcontent-length: %d\r\n\r\n" % (
            STATUS_LINE[status],
            headers,
            closing,
            len(body),
        )
        self.transport.writelines((head, body))
        if not keep_alive:
            self.transport.close()
