"""Packs rows and dense tensors into a log's data files."""

import contextlib
import uuid
from collections.abc import Iterator

from torch import Tensor

from rowdelta.errors import StreamError
from rowdelta.log.format import codec, safetensors_index
from rowdelta.log.format.records import (
    MAX_FILE_BYTES,
    DataFile,
    Extent,
    FileIndex,
    checksum,
    data_name,
)
from rowdelta.log.storage.store import Store
from rowdelta.types import TableRows

FILE_BYTES = 32 << 20
# Of a chunk and of a file. The ids and hashes of narrow rows take more memory than their values.
MAX_ROWS = 1 << 18

_HEADER_ROOM = 1 << 20  # the bytes that a file keeps free for its header


def chunk_rows(dim: int, file_bytes: int) -> int:
    """Return the rows per chunk. It depends on the table alone, so column shards chunk alike."""
    return min(max(1, int(file_bytes) // (4 * dim + 16)), MAX_ROWS)


class DataFileWriter:
    """Writes one rank's part of one commit, in files of about ``file_bytes``.

    The files mean nothing until a record names them. A call that raised OSError can be repeated.
    ``label`` becomes part of their names.
    """

    def __init__(
        self, store: Store, header: codec.FileHeader, file_bytes: int = FILE_BYTES, label: str = ""
    ) -> None:
        self._is_finished = False
        self._store = store
        self._header = header
        self.file_bytes = file_bytes
        self._token = label + uuid.uuid4().hex[:12]  # unique among ranks and attempts
        self._files: list[DataFile] = []
        # The contents of the next file.
        self._tables: dict[str, TableRows] = {}
        self._dense: dict[str, Tensor] = {}
        self._nbytes = self._num_rows = 0
        self._unwritten: tuple[str, TableRows] | None = None  # for a repeat of ``write_some``

    def write(self, table: str, rows: TableRows) -> None:
        is_full = self._nbytes + rows.nbytes > self.file_bytes
        if is_full or table in self._tables or self._num_rows + len(rows.ids) > MAX_ROWS:
            self._end_file()
        self._tables[table] = rows
        self._nbytes += rows.nbytes
        self._num_rows += len(rows.ids)

    def write_some(self, chunks: Iterator[tuple[str, TableRows]]) -> bool:
        """Write chunks until that has ended a file. Return False once there are no more."""
        num_files = len(self._files)
        while (chunk := self._unwritten or next(chunks, None)) is not None:
            self._unwritten = chunk
            self.write(*chunk)
            self._unwritten = None
            if len(self._files) > num_files:
                return True
        return False

    def write_dense(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype not in safetensors_index.DTYPE_NAMES:
            raise StreamError(f"the dense tensor {name!r} is {tensor.dtype}, which no log can hold")
        if tensor.nbytes > MAX_FILE_BYTES - _HEADER_ROOM:
            raise StreamError(f"the dense tensor {name!r} exceeds the 4 GiB limit of a data file")
        if self._nbytes + tensor.nbytes > self.file_bytes:
            self._end_file()
        self._dense[name] = tensor
        self._nbytes += tensor.nbytes

    def finish(self) -> list[DataFile]:
        """Write the last file, and return all files, which are now durable."""
        self._end_file()
        self._is_finished = True
        return self._files

    def discard(self) -> None:
        """Delete the files unless ``finish`` has run, after which a record may name them."""
        if not self._is_finished:
            self.delete()

    def delete(self) -> None:
        """Delete the files. The caller must know that no record names them."""
        with contextlib.suppress(OSError):  # retention deletes whatever stays
            for file in self._files:
                self._store.remove(data_name(file))

    def _end_file(self) -> None:
        if not self._tables and not self._dense:
            return
        parts = codec.encode(self._header, self._tables, self._dense)
        name = f"{self._header.seq:020d}-{self._token}-{len(self._files):05d}.safetensors"
        head = parts[0]
        extents = {
            fqn: _extent(rows, self._header) for fqn, rows in self._tables.items() if len(rows.ids)
        }
        dense_sizes = {key: tensor.nbytes for key, tensor in self._dense.items()}
        index = FileIndex(len(head), checksum(head), extents, dense_sizes)
        count = sum(extent.rows for extent in extents.values())
        file = DataFile(name, sum(map(len, parts)), checksum(*parts), count, index)
        self._store.write(data_name(file), *parts)
        self._files.append(file)
        self._tables, self._dense, self._nbytes, self._num_rows = {}, {}, 0, 0


def _extent(rows: TableRows, header: codec.FileHeader) -> Extent:
    """Describe rows for a file's index. Only the shard with the first column counts a row."""
    ids = rows.ids.numpy()
    count = len(ids) if rows.has_first_column else 0
    size = sum(tensor.nbytes for tensor in codec.stored_tensors(rows, header).values())
    return Extent(count, size, int(ids.min()), int(ids.max()))
