"""What the server refuses, and with which status."""

from dataclasses import dataclass
from http import HTTPStatus


class Refusal(Exception):
    """A request cannot be served. The message is for its sender, and names the field at fault."""

    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


def too_large(what: str, size: int, limit: int, flag: str) -> Refusal:
    message = f"{what} is {size:,}, and the limit is {limit:,} ({flag})"
    return Refusal(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


@dataclass(frozen=True)
class Limits:
    """For one request, but for ``max_pending``, which is for one worker.

    Attributes:
        max_body: Its bytes, both as sent and decompressed.
        max_batch: The first free dimension of each input that is not a feature's values or weights.
        max_ids: The values of all features together.
        max_pending: The requests that are being received, are waiting, or are running.
    """

    max_body: int
    max_batch: int
    max_ids: int
    max_pending: int
