"""The undo journal of a generation's weights, which also holds their checksum.

It saves the blocks that a write is about to overwrite, not the new values. So undoing a killed
write needs neither the log nor a model, and a reader in any language can do it.

The file is only ever replaced whole. At any time, its checksum is that of the weights as they would
be with its blocks put back, and its version is the one that they would then be at.
"""

import itertools
import os
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from rowdelta import kernels
from rowdelta.kernels.addresses import span_of
from rowdelta.log.format import digests
from rowdelta.model.storage.id_maps import WriteRegion
from rowdelta.replica.shared.generation import BLOCK_BYTES, Generation
from rowdelta.types import TableRows

_HEADER = struct.Struct("<qQq")  # version, checksum, and the number of blocks
_CHUNK_BLOCKS = 1 << 14  # blocks that are copied at once
_MAX_HELD_BLOCKS = 1 << 20  # the numbers of more than these are kept in files
_NO_BLOCKS = np.empty(0, np.int64)


class JournalHeader(NamedTuple):
    """The first three numbers of a journal file."""

    version: int
    checksum: int
    num_blocks: int


class Journal:
    """The journal file of one generation. Only the host's writer may use it."""

    def __init__(self, generation: Generation) -> None:
        self._files = generation.files
        self._blocks = generation.blocks
        self._path = generation.path / "journal"

    def header(self) -> JournalHeader:
        try:
            with self._path.open("rb") as file:
                header = JournalHeader(*_HEADER.unpack(file.read(_HEADER.size)))
                if os.fstat(file.fileno()).st_size == _size_with(header.num_blocks):
                    return header
        except (FileNotFoundError, struct.error):
            pass
        raise self._files.damage_error(f"{self._path.parent.name}/journal is missing, or cut short")

    def checksum(self) -> int:
        """Compute the checksum of the weights as they are now, by reading all of them."""
        total = 0
        for start in range(0, len(self._blocks), _CHUNK_BLOCKS):
            blocks = self._blocks[start : start + _CHUNK_BLOCKS]
            total += _hash(np.arange(start, start + len(blocks)), blocks)
        return total % 2**64

    def create(self, version: int) -> None:
        """Write the empty journal of a new generation, once its weights are filled."""
        self._replace(JournalHeader(version, self.checksum(), 0), _NO_BLOCKS)

    def save(self, version: int, write_regions: Iterable[WriteRegion]) -> None:
        """Save the blocks that a write will overwrite. Requests may go on meanwhile."""
        self.clear(version)
        numbers = self._distinct(map(self._blocks_under, write_regions))
        self._replace(JournalHeader(version, self.header().checksum, len(numbers)), numbers)

    def undo(self) -> None:
        for numbers, saved in self._saved_chunks():
            self._blocks[numbers] = saved

    def clear(self, version: int) -> None:
        """Drop the saved blocks, and accept the weights as ``version``. It rehashes only those."""
        header = self.header()
        if header.version == version and not header.num_blocks:
            return
        total = header.checksum
        for numbers, saved in self._saved_chunks():
            total += _hash(numbers, self._blocks.take(numbers, axis=0)) - _hash(numbers, saved)
        self._replace(JournalHeader(version, total % 2**64, 0), _NO_BLOCKS)

    def _distinct(self, parts: Iterator[np.ndarray]) -> np.ndarray:
        """Sort block numbers, and drop repeats. For a large write, that is done in files."""
        held, count = [_NO_BLOCKS], 0
        while count <= _MAX_HELD_BLOCKS and (part := next(parts, None)) is not None:
            held.append(part)
            count += len(part)
        if count <= _MAX_HELD_BLOCKS:
            numbers = np.sort(np.concatenate(held))
            return numbers[np.diff(numbers, prepend=-1) > 0]  # np.unique takes six times as long

        is_written = np.frombuffer(self._files.temporary(len(self._blocks), is_sparse=False), bool)
        for part in itertools.chain(held, parts):
            is_written[part] = True
        size = 8 * int(np.count_nonzero(is_written))
        numbers, count = np.frombuffer(self._files.temporary(size, is_sparse=False), np.int64), 0
        for start in range(0, len(is_written), _MAX_HELD_BLOCKS):
            found = start + np.flatnonzero(is_written[start : start + _MAX_HELD_BLOCKS])
            numbers[count : count + len(found)] = found
            count += len(found)
        return numbers

    def _saved_chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        count, width = self.header().num_blocks, self._blocks.shape[1]
        if not count:
            return
        all_numbers = np.memmap(self._path, np.int64, "r", _HEADER.size, count)
        if all_numbers.min() < 0 or all_numbers.max() >= len(self._blocks):
            raise self._files.damage_error(f"{self._path.parent.name}/journal is garbled")
        with self._path.open("rb") as file:
            file.seek(_HEADER.size + all_numbers.nbytes)
            for start in range(0, count, _CHUNK_BLOCKS):
                numbers = np.array(all_numbers[start : start + _CHUNK_BLOCKS])
                yield numbers, np.fromfile(file, np.int32, len(numbers) * width).reshape(-1, width)

    def _replace(self, header: JournalHeader, numbers: np.ndarray) -> None:
        """Replace the file. It need only outlast processes: the checksum detects a power cut."""
        temporary = self._path.with_suffix(".draft")
        temporary.unlink(missing_ok=True)
        with self._files.writing(_size_with(len(numbers))):
            try:
                with open(self._files.open(temporary), "wb") as file:
                    file.write(_HEADER.pack(*header))
                    file.write(numbers.data)
                    for start in range(0, len(numbers), _CHUNK_BLOCKS):
                        chunk = numbers[start : start + _CHUNK_BLOCKS]
                        file.write(self._blocks.take(chunk, axis=0).data)
                temporary.replace(self._path)
            finally:
                temporary.unlink(missing_ok=True)

    def _blocks_under(self, region: WriteRegion) -> np.ndarray:
        tensor, rows = region
        length = span_of(tensor)
        if not length:
            return _NO_BLOCKS
        start = tensor.data_ptr() - self._blocks.ctypes.data
        if not 0 <= start <= self._blocks.nbytes - length:
            raise self._files.damage_error(
                "a tensor of the target was replaced with one outside it"
            )
        if rows is None or not tensor[0].is_contiguous():
            return np.arange(start // BLOCK_BYTES, (start + length - 1) // BLOCK_BYTES + 1)
        starts = start + rows.numpy().astype(np.int64) * (tensor.stride(0) * tensor.element_size())
        row_bytes = tensor[0].nbytes
        within_row = np.append(np.arange(0, row_bytes, BLOCK_BYTES), row_bytes - 1)
        return ((starts[:, None] + within_row) // BLOCK_BYTES).ravel()


def _size_with(num_blocks: int) -> int:
    return _HEADER.size + num_blocks * (8 + BLOCK_BYTES)


def _hash(numbers: np.ndarray, blocks: np.ndarray) -> int:
    """Return the blocks' share of the digest of the weights, taken as one float32 table."""
    rows = TableRows(torch.from_numpy(numbers), torch.from_numpy(blocks).view(torch.float32))
    return int(digests.row_hashes(rows, kernels.cpu.hashes.weighted_sums).sum())
