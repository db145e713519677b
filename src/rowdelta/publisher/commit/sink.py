"""Takes a Publisher's rows, and writes them to data files on a background thread."""

import functools
from collections.abc import Callable

from torch import Tensor

from rowdelta.log.format.codec import FileHeader
from rowdelta.log.format.records import DataFile
from rowdelta.log.storage.store import Store
from rowdelta.log.storage.writer import PartWriter
from rowdelta.publisher.commit.delivery import DeliveryQueue
from rowdelta.types import TableRows


class CommitSink:
    """Receives this rank's part of each commit: ``begin``, any number of writes, and ``finish``.

    The caller gives up the tensors that it passes, which are on the CPU, and waits only while the
    queue is full. After a write has failed for good, every call raises StreamError until
    ``restart``.
    """

    def __init__(self, store: Store, queue: DeliveryQueue, file_bytes: int) -> None:
        self.file_bytes = file_bytes
        self._store = store
        self._queue = queue
        self._parts: list[PartWriter] = []  # those that may be unfinished; the last is being filled

    def begin(self, header: FileHeader, label: str) -> None:
        self._parts = [part for part in self._parts if not part.is_finished]
        self._parts.append(PartWriter(self._store, header, self.file_bytes, label))

    def write(self, table: str, rows: TableRows) -> None:
        self._queue.submit(functools.partial(self._parts[-1].write, table, rows), rows.nbytes)

    def write_dense(self, name: str, tensor: Tensor) -> None:
        write = functools.partial(self._parts[-1].write_dense, name, tensor)
        self._queue.submit(write, tensor.nbytes)

    def finish(self) -> Callable[[], list[DataFile]]:
        """A function that waits until the part's files are durable, and returns them."""
        return functools.partial(self._queue.result, self._queue.submit(self._parts[-1].finish))

    def restart(self) -> None:
        """Let the queue run dry, forget any failure, and delete the files of unfinished parts."""
        self._queue.restart()
        for part in self._parts:
            self._queue.submit(part.discard)
        self._queue.flush()
        self._parts = []
