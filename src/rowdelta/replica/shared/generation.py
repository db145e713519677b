"""One program and its tensors, as files. A snapshot or a new program makes the next generation."""

import functools
import mmap
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowdelta.ir.deploy.placement import Outline
from rowdelta.kernels.addresses import span_of
from rowdelta.log.format.records import ProgramFile, checksum
from rowdelta.replica.shared.folder import Folder
from rowdelta.types import dtype_name

BLOCK_BYTES = 256  # each tensor starts on one, and a journal saves whole ones

_PROGRAM, _LAYOUT, _WEIGHTS, _SCRATCH = "program.pt2", "layout", "weights", "scratch"


class _Place(NamedTuple):
    """Where a tensor is."""

    file: str
    offset: int
    outline: Tensor


class _Layout:
    """It follows from the program alone."""

    def __init__(self, outline: Outline) -> None:
        self.places: dict[str, _Place] = {}
        self.sizes: dict[str, int] = {}
        for file, tensors in ((_WEIGHTS, outline.weights), (_SCRATCH, outline.scratch)):
            offset = 0
            for name, tensor in sorted(tensors.items()):
                self.places[name] = _Place(file, offset, tensor)
                offset += -(-span_of(tensor) // BLOCK_BYTES) * BLOCK_BYTES
            self.sizes[file] = max(offset, BLOCK_BYTES)  # an empty file cannot be mapped

    def encode(self) -> bytes:
        """For hosts in other languages."""
        lines = []
        for name, (file, offset, tensor) in self.places.items():
            quoted = '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'
            shape = tensor.dim(), *tensor.shape, *tensor.stride()
            lines.append(" ".join(map(str, [quoted, file, offset, dtype_name(tensor), *shape])))
        return "".join(f"{line}\n" for line in lines).encode()


class Generation:
    """Maps the files of one. Its memory stays mapped for as long as any of its tensors lives.

    Attributes:
        blocks: The file of weights, as ``int32[blocks, 64]``.
    """

    def __init__(self, folder: Folder, number: int) -> None:
        self.folder = folder
        self.number = number
        self.path = folder.generation(number)
        self._maps = {file: self._map(file) for file in (_WEIGHTS, _SCRATCH)}
        self.blocks = np.frombuffer(self._maps[_WEIGHTS], np.int32).reshape(-1, BLOCK_BYTES // 4)

    @staticmethod
    def create(folder: Folder, number: int, program: bytes, outline: Outline) -> "Generation":
        """One whose tensors are zeros."""
        path, layout = folder.generation(number), _Layout(outline)
        with folder.writing(len(program) + sum(layout.sizes.values())):
            folder.make_generation(number)
            folder.write(path / _PROGRAM, program)
            folder.write(path / _LAYOUT, layout.encode())
            for file, size in layout.sizes.items():
                folder.reserve(path / file, size)
        return Generation(folder, number)

    @property
    def program_name(self) -> str:
        return repr(str(self.path / _PROGRAM))

    @functools.cached_property
    def layout_checksum(self) -> str:
        return checksum(self._read(_LAYOUT))

    def program(self, file: ProgramFile) -> bytes:
        data = self._read(_PROGRAM)
        if checksum(data) != file.checksum:
            raise self.folder.damage(f"{self.path.name}/{_PROGRAM} fails its checksum")
        return data

    def tensors(self, outline: Outline) -> dict[str, Tensor]:
        layout = _Layout(outline)
        sizes = {file: len(mapped) for file, mapped in self._maps.items()}
        if self._read(_LAYOUT) != layout.encode() or sizes != layout.sizes:
            raise self.folder.damage(f"the files of {self.path.name} do not fit its program")
        with torch.inference_mode(False):
            return {name: self._tensor_at(place) for name, place in layout.places.items()}

    def _tensor_at(self, place: _Place) -> Tensor:
        file, offset, outline = place
        count = span_of(outline) // outline.element_size()
        if not count:
            return torch.empty_like(outline, device="cpu")
        flat = torch.frombuffer(self._maps[file], dtype=outline.dtype, count=count, offset=offset)
        return flat.new_empty(0).set_(flat.untyped_storage(), 0, outline.shape, outline.stride())

    def _read(self, file: str) -> bytes:
        try:
            return (self.path / file).read_bytes()
        except FileNotFoundError as error:
            raise self.folder.damage(f"{self.path.name}/{file} is missing") from error

    def _map(self, file: str) -> mmap.mmap:
        path = self.path / file
        size = path.stat().st_size if path.is_file() else 0
        if not size or size % BLOCK_BYTES:
            raise self.folder.damage(f"{self.path.name}/{file} is missing, or cut short")
        with path.open("r+b") as opened:
            return mmap.mmap(opened.fileno(), size)
