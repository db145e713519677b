"""Bounds the requests that one worker holds, by number and by size."""

from typing import Self

from rowdelta.serve.errors import TooLargeError, UnavailableError
from rowdelta.serve.settings import RequestLimits

# A request of this size is never refused for the bytes of others, so that a few clients that do
# not read their large replies cannot shut out everyone else. ``max_pending`` bounds the total.
_SMALL_BYTES = 64 << 10


class Admission:
    """Counts a worker's pending requests and their bytes. Only the event loop may use it."""

    def __init__(self, limits: RequestLimits) -> None:
        self.max_pending = limits.max_pending
        self.max_bytes = max(limits.max_buffered, limits.max_body)
        self.pending = 0
        self.nbytes = 0


class PendingRequest:
    """A context manager that counts one request, from its headers until its reply is sent.

    Args:
        is_probe: It asks for health or metadata, so only its bytes count.
    """

    def __init__(self, admission: Admission, is_probe: bool = False) -> None:
        self._admission = admission
        self._count = 0 if is_probe else 1
        self._nbytes = 0

    def __enter__(self) -> Self:
        admission = self._admission
        if self._count and admission.pending >= admission.max_pending:
            raise UnavailableError(
                f"this worker has {admission.pending} requests already (--max-pending)"
            )
        admission.pending += self._count
        return self

    def __exit__(self, *exception: object) -> None:
        self._admission.pending -= self._count
        self._admission.nbytes -= self._nbytes

    def hold(self, nbytes: int, what: str) -> None:
        """Record how much memory the request holds now, or raise if there is no room for that."""
        admission = self._admission
        others = admission.nbytes - self._nbytes
        if nbytes > _SMALL_BYTES and others + nbytes > admission.max_bytes:
            if nbytes > admission.max_bytes:
                raise TooLargeError(
                    f"the size of {what}", nbytes, admission.max_bytes, "--max-buffered"
                )
            raise UnavailableError(
                f"this worker holds {others:,} bytes for other requests already (--max-buffered)"
            )
        admission.nbytes, self._nbytes = others + nbytes, nbytes
