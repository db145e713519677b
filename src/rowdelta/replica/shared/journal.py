"""The undo journal of a generation's weights, which also holds their checksum.

It saves what a write is about to overwrite, and not what it brings. So undoing a killed write needs
neither the log nor a model, and a host in any language can do it.

The file is only ever replaced whole. At any time, its checksum is that of the weights as they would
be with its blocks put back, and its version is the one that they would then be at.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from rowdelta import kernels
from rowdelta.kernels.addresses import span_of
from rowdelta.log.format import digests
from rowdelta.model.storage.id_maps import Footprint
from rowdelta.replica.shared.generation import BLOCK_BYTES, Generation
from rowdelta.types import TableRows

_HEAD = struct.Struct("<qQq")  # version, checksum, and the number of blocks
_PIECE = 1 << 14  # blocks that are copied at once
_NO_BLOCKS = np.empty(0, np.int64)


class Head(NamedTuple):
    """How a journal begins."""

    version: int
    checksum: int
    num_blocks: int


class Journal:
    """For the host's writer."""

    def __init__(self, generation: Generation) -> None:
        self._folder = generation.folder
        self._blocks = generation.blocks
        self._path = generation.path / "journal"

    def head(self) -> Head:
        try:
            with self._path.open("rb") as file:
                head = Head(*_HEAD.unpack(file.read(_HEAD.size)))
                if os.fstat(file.fileno()).st_size == _size_with(head.num_blocks):
                    return head
        except (FileNotFoundError, struct.error):
            pass
        raise self._folder.damage(f"{self._path.parent.name}/journal is missing, or cut short")

    def checksum(self) -> int:
        """That of the weights as they are. It reads all of them."""
        total = 0
        for start in range(0, len(self._blocks), _PIECE):
            blocks = self._blocks[start : start + _PIECE]
            total += _hash(np.arange(start, start + len(blocks)), blocks)
        return total % 2**64

    def begin(self, version: int, checksum: int) -> None:
        """For a new generation, once it is filled."""
        self._replace(Head(version, checksum, 0), _NO_BLOCKS)

    def save(self, version: int, footprints: Iterable[Footprint]) -> None:
        """Call it before a write, while requests go on."""
        self.settle(version)
        numbers = np.sort(np.concatenate([_NO_BLOCKS, *map(self._blocks_under, footprints)]))
        numbers = numbers[np.diff(numbers, prepend=-1) > 0]  # np.unique takes six times as long
        self._replace(Head(version, self.head().checksum, len(numbers)), numbers)

    def undo(self) -> None:
        for numbers, saved in self._pieces():
            self._blocks[numbers] = saved

    def settle(self, version: int) -> None:
        """Take the weights as they are for this version. It reads only the saved blocks."""
        head = self.head()
        if head.version == version and not head.num_blocks:
            return
        total = head.checksum
        for numbers, saved in self._pieces():
            total += _hash(numbers, self._blocks.take(numbers, axis=0)) - _hash(numbers, saved)
        self._replace(Head(version, total % 2**64, 0), _NO_BLOCKS)

    def _pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        count, width = self.head().num_blocks, self._blocks.shape[1]
        with self._path.open("rb") as file:
            all_numbers = np.fromfile(file, np.int64, count, offset=_HEAD.size)
            if ((all_numbers < 0) | (all_numbers >= len(self._blocks))).any():
                raise self._folder.damage(f"{self._path.parent.name}/journal is garbled")
            for start in range(0, count, _PIECE):
                numbers = all_numbers[start : start + _PIECE]
                yield numbers, np.fromfile(file, np.int32, len(numbers) * width).reshape(-1, width)

    def _replace(self, head: Head, numbers: np.ndarray) -> None:
        """Nothing is flushed: it must outlast processes, and the checksum covers a power cut."""
        temporary = self._path.with_suffix(".draft")
        temporary.unlink(missing_ok=True)
        with self._folder.writing(_size_with(len(numbers))):
            try:
                with open(self._folder.open(temporary), "wb") as file:
                    file.write(_HEAD.pack(*head) + numbers.tobytes())
                    for start in range(0, len(numbers), _PIECE):
                        file.write(self._blocks.take(numbers[start : start + _PIECE], axis=0).data)
                temporary.replace(self._path)
            finally:
                temporary.unlink(missing_ok=True)

    def _blocks_under(self, footprint: Footprint) -> np.ndarray:
        tensor, rows = footprint
        length = span_of(tensor)
        if not length:
            return _NO_BLOCKS
        start = tensor.data_ptr() - self._blocks.ctypes.data
        if not 0 <= start <= self._blocks.nbytes - length:
            raise self._folder.damage("a tensor of the target was replaced with one outside it")
        if rows is None or not tensor[0].is_contiguous():
            return np.arange(start // BLOCK_BYTES, (start + length - 1) // BLOCK_BYTES + 1)
        starts = start + rows.numpy().astype(np.int64) * (tensor.stride(0) * tensor.element_size())
        row_bytes = tensor[0].nbytes
        within_row = np.append(np.arange(0, row_bytes, BLOCK_BYTES), row_bytes - 1)
        return ((starts[:, None] + within_row) // BLOCK_BYTES).ravel()


def _size_with(num_blocks: int) -> int:
    return _HEAD.size + num_blocks * (8 + BLOCK_BYTES)


def _hash(numbers: np.ndarray, blocks: np.ndarray) -> int:
    """The blocks' share of the digest that the log would give a float32 table of them all."""
    rows = TableRows(torch.from_numpy(numbers), torch.from_numpy(blocks).view(torch.float32))
    return int(digests.row_hashes(rows, kernels.cpu.hashes.weighted_sums).sum())
