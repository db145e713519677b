"""Why the server refuses a request. Each error has an HTTP status, which gRPC maps to a code."""

from http import HTTPStatus

from rowdelta.errors import RowDeltaError

_MAX_MESSAGE_BYTES = 2000  # a message may quote the request, and gRPC sends it in a header


class RequestError(Exception):
    """A request cannot be served. The message is for its sender, and names the field at fault."""

    status = HTTPStatus.BAD_REQUEST


class NotFoundError(RequestError):
    """A request names a model that this server does not have."""

    status = HTTPStatus.NOT_FOUND


class SlowClientError(RequestError):
    """A request has not arrived in time."""

    status = HTTPStatus.REQUEST_TIMEOUT

    def __init__(self, seconds: float) -> None:
        super().__init__(f"the request was not complete within {seconds:g} s (--client-timeout)")


class UnreadReplyError(RequestError):
    """A client has not read its reply in time."""

    status = HTTPStatus.REQUEST_TIMEOUT

    def __init__(self, seconds: float) -> None:
        super().__init__(f"the reply was not read within {seconds:g} s (--client-timeout)")


class TooLargeError(RequestError):
    """A request or its reply exceeds a limit. ``hint`` is the flag that sets it, or some advice."""

    status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE

    def __init__(self, what: str, size: int, limit: int, hint: str) -> None:
        super().__init__(f"{what} is {size:,}, and the limit is {limit:,} ({hint})")


class UnavailableError(RequestError):
    """The server cannot take a request now, though it might later."""

    status = HTTPStatus.SERVICE_UNAVAILABLE


def describe(error: Exception) -> tuple[HTTPStatus, str]:
    """Return the status and the message that a client gets for any error."""
    if isinstance(error, RequestError):
        status = error.status
    elif isinstance(error, RowDeltaError):
        status = HTTPStatus.SERVICE_UNAVAILABLE
    else:  # the server logs the rest
        return HTTPStatus.INTERNAL_SERVER_ERROR, f"internal error: {type(error).__name__}"
    encoded = str(error).encode(errors="backslashreplace")
    return status, encoded[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
