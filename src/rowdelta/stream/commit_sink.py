"""Takes a Publisher's rows, and writes them to data files on a background thread."""

import contextlib
import functools
from concurrent.futures import Future

from torch import Tensor

from rowdelta.errors import StreamError
from rowdelta.log.codec import FileHeader
from rowdelta.log.records import DataFile
from rowdelta.log.store import Store
from rowdelta.log.writer import PartWriter
from rowdelta.stream.delivery import DeliveryQueue
from rowdelta.types import TableRows


class CommitSink:
    """Receives this rank's part of each commit: ``begin``, any number of writes, and ``finish``.

    The caller gives up the tensors that it passes, and waits only while the queue is full. After a
    write has failed for good, every call raises StreamError until ``restart``.
    """

    def __init__(
        self, store: Store, file_bytes: int, max_queue_bytes: int, retries: int, backoff: float
    ) -> None:
        self._store = store
        self._file_bytes = file_bytes
        self._queue_settings = max_queue_bytes, retries, backoff
        self._queue = DeliveryQueue(*self._queue_settings)
        self._parts: list[PartWriter] = []  # those that may be unfinished; the last is being filled

    def begin(self, header: FileHeader) -> None:
        self._parts = [part for part in self._parts if not part.is_finished]
        self._parts.append(PartWriter(self._store, header, self._file_bytes))

    def write(self, table: str, rows: TableRows) -> None:
        self._queue.write(self._parts[-1], table, rows)

    def write_dense(self, name: str, tensor: Tensor) -> None:
        """``tensor`` must be on the CPU."""
        write = functools.partial(self._parts[-1].write_dense, name, tensor)
        self._queue.submit(write, tensor.nbytes)

    def finish(self) -> Future[list[DataFile]]:
        """The part's files, once they are durable."""
        return self._queue.submit(self._parts[-1].finish)

    def restart(self) -> None:
        """Let the queue run dry, delete the files of unfinished parts, and forget any failure."""
        with contextlib.suppress(StreamError):
            self.close()
        for part in self._parts:
            part.discard()
        self._parts = []
        self._queue = DeliveryQueue(*self._queue_settings)

    def close(self) -> None:
        self._queue.close()
