"""Reads a request's body in chunks, so that a body over a limit is never held in memory."""

import asyncio
import zlib
from collections.abc import Mapping
from http import HTTPStatus

from starlette.types import Receive

from rowdelta.serve.core.admission import PendingRequest
from rowdelta.serve.errors import RequestError, TooLargeError

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_INFLATE_BYTES = 1 << 20  # at a time, since a small chunk can hold a whole large body
_MAX_DIGITS = 18


class UnsupportedEncodingError(RequestError):
    """A body is compressed in a way that the server does not know."""

    status = HTTPStatus.UNSUPPORTED_MEDIA_TYPE


class DisconnectedError(Exception):
    """The connection has ended inside a body: the client has left, or has run out of time."""


def size_in(headers: Mapping[bytes, bytes], name: str) -> int | None:
    text = headers.get(name.lower().encode())
    if text is None:
        return None
    if not (text.isdigit() and len(text) <= _MAX_DIGITS):
        raise RequestError(f"{name} must be a number of bytes, not {text.decode('latin-1')!r}")
    return int(text)


class BodyReader:
    """Reads and decompresses a body. It raises at once if ``Content-Length`` exceeds the limit.

    Attributes:
        is_complete: Whether all of the body has been read.
    """

    def __init__(
        self, headers: Mapping[bytes, bytes], receive: Receive, limit: int, pending: PendingRequest
    ) -> None:
        self.is_complete = False
        self._receive = receive
        self._limit = limit
        self._pending = pending
        self._check("Content-Length", size_in(headers, "Content-Length") or 0)
        self._inflater = None
        encoding = headers.get(b"content-encoding", b"identity").lower()
        if encoding in (b"gzip", b"deflate"):
            self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        elif encoding != b"identity":
            raise UnsupportedEncodingError(
                f"Content-Encoding must be gzip or deflate, not {encoding.decode('latin-1')!r}"
            )
        self._body = bytearray()
        self._received = 0

    async def read(self, count: int | None = None) -> bytes:
        """Return the body's first ``count`` bytes, or all. Return fewer if the body ends first."""
        while not self.is_complete and (count is None or len(self._body) < count):
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise DisconnectedError
            chunk, self.is_complete = message["body"], not message["more_body"]
            self._received += len(chunk)
            self._check("the size of the body so far", self._received)
            if self._inflater is None:
                self._append(chunk)
            else:
                await self._inflate(chunk)
        if count is not None:
            return bytes(memoryview(self._body)[:count])
        body, self._body = bytes(self._body), bytearray()
        return body

    async def _inflate(self, chunk: bytes) -> None:
        assert self._inflater is not None
        while True:
            try:
                data = await asyncio.to_thread(self._inflater.decompress, chunk, _INFLATE_BYTES)
            except zlib.error as error:
                message = f"the body does not have its Content-Encoding: {error}"
                raise RequestError(message) from error
            self._check("the size of the decompressed body so far", len(self._body) + len(data))
            self._append(data)
            chunk = self._inflater.unconsumed_tail
            if len(data) < _INFLATE_BYTES or self._inflater.eof:
                break
        if self._inflater.unused_data:
            raise RequestError("the body goes on after the end of its Content-Encoding")
        if self.is_complete and not self._inflater.eof:
            raise RequestError("the body ends inside its Content-Encoding")

    def _append(self, data: bytes) -> None:
        self._pending.hold(len(self._body) + len(data), "the body")
        self._body += data

    def _check(self, what: str, size: int) -> None:
        if size > self._limit:
            raise TooLargeError(what, size, self._limit, "--max-body")
