"""Why the server refuses a request. Each transport maps these errors to its own status codes."""


class RequestError(Exception):
    """A request cannot be served. The message is for its sender, and names the field at fault."""


class TooLargeError(RequestError):
    """A request exceeds the limit that the command's ``flag`` sets."""

    def __init__(self, what: str, size: int, limit: int, flag: str) -> None:
        super().__init__(f"{what} is {size:,}, and the limit is {limit:,} ({flag})")


class UnavailableError(RequestError):
    """The server cannot take a request now, though it might later."""
