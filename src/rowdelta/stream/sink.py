"""The sink that packs rows into a log's data files."""

import contextlib
import uuid

from torch import Tensor

from rowdelta.errors import StreamError
from rowdelta.stream import codec
from rowdelta.stream.log import DATA, MAX_FILE_BYTES, DataFile, Log, checksum
from rowdelta.types import TableRows

FILE_BYTES = 32 << 20


def chunk_rows(dim: int, file_bytes: int) -> int:
    """Rows per chunk. It depends on the table alone, so column shards get the same chunks."""
    return max(1, file_bytes // (4 * dim + 16))


class LogSink:
    """Writes one rank's part of a commit at a time. A call that failed can be repeated."""

    def __init__(self, log: Log, file_bytes: int = FILE_BYTES) -> None:
        self._log, self._file_bytes = log, file_bytes
        self._files: list[DataFile] = []
        self.begin(codec.FileHeader("", "", 0))

    def begin(self, header: codec.FileHeader) -> None:
        """Start a part. The files of an unfinished one are deleted."""
        self.discard()
        self._header, self._token = header, uuid.uuid4().hex[:12]

    def discard(self) -> None:
        with contextlib.suppress(OSError):  # retention deletes whatever stays
            for file in self._files:
                self._log.store.remove(f"{DATA}/{file.name}")
        self._files = []
        self._tables: dict[str, TableRows] = {}
        self._dense: dict[str, Tensor] = {}

    def write(self, table: str, rows: TableRows) -> None:
        self._make_room(rows.nbytes, force=table in self._tables)
        self._tables[table] = rows

    def write_dense(self, name: str, tensor: Tensor) -> None:
        if tensor.nbytes > MAX_FILE_BYTES - (1 << 20):
            raise StreamError(f"the dense tensor {name!r} exceeds the 4 GiB limit of a data file")
        self._make_room(tensor.nbytes, force=False)
        self._dense[name] = tensor

    def finish(self) -> list[DataFile]:
        """The part's files, once all are durable."""
        self._make_room(0, force=True)
        files, self._files = self._files, []
        return files

    def _make_room(self, nbytes: int, force: bool) -> None:
        held: list[TableRows | Tensor] = [*self._tables.values(), *self._dense.values()]
        if not held or not (force or nbytes + sum(p.nbytes for p in held) > self._file_bytes):
            return
        data = codec.encode(self._header, self._tables, self._dense)
        name = f"{self._header.seq:020d}-{self._token}-{len(self._files):05d}.safetensors"
        self._log.store.write(f"{DATA}/{name}", data)
        # A row that is split by columns counts where its first column is.
        rows = sum(len(r.ids) for r in self._tables.values() if r.columns is None or 0 in r.columns)
        self._files.append(DataFile(name, len(data), checksum(data), rows))
        self._tables, self._dense = {}, {}
