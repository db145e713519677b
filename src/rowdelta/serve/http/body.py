"""Reads a request's body in chunks, so that a body over the limit is never held in memory."""

import zlib
from http import HTTPStatus

from starlette.requests import Request

from rowdelta.serve.core.errors import RequestError, TooLargeError

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_MAX_DIGITS = 18


class HttpError(RequestError):
    """A refusal that only HTTP has, and the status to answer it with."""

    def __init__(self, message: str, status: HTTPStatus) -> None:
        super().__init__(message)
        self.status_code = status


def size_in(request: Request, header: str) -> int | None:
    text = request.headers.get(header)
    if text is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS):
        raise RequestError(f"{header} must be a number of bytes, not {text!r}")
    return int(text)


class BodyReader:
    """Reads and decompresses a body. It raises at once if ``Content-Length`` exceeds the limit."""

    def __init__(self, request: Request, limit: int) -> None:
        self._limit = limit
        self._check("Content-Length", size_in(request, "Content-Length") or 0)
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            message = f"Content-Encoding must be gzip or deflate, not {encoding!r}"
            raise HttpError(message, HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
        self._inflater = None if encoding == "identity" else zlib.decompressobj(_GZIP_OR_ZLIB)
        self._chunks = request.stream()
        self._unread = bytearray()
        self._received = self._inflated = 0

    async def read(self, count: int | None = None) -> bytes:
        """Return the next ``count`` bytes, or all the rest. Return fewer if the body ends first."""
        while count is None or len(self._unread) < count:
            chunk = await anext(self._chunks, None)
            if chunk is None:
                if self._inflater is not None and not self._inflater.eof:
                    raise RequestError("the body ends inside its Content-Encoding")
                break
            self._unread += self._decoded(chunk)
        data = bytes(memoryview(self._unread)[:count])
        del self._unread[:count]
        return data

    def _decoded(self, chunk: bytes) -> bytes:
        self._received += len(chunk)
        self._check("the size of the body so far", self._received)
        if self._inflater is None:
            return chunk
        try:
            data = self._inflater.decompress(chunk, self._limit - self._inflated + 1)
        except zlib.error as error:
            raise RequestError(f"the body does not have its Content-Encoding: {error}") from error
        self._inflated += len(data)
        self._check("the size of the decompressed body so far", self._inflated)
        return data

    def _check(self, what: str, size: int) -> None:
        if size > self._limit:
            raise TooLargeError(what, size, self._limit, "--max-body")
