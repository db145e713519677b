"""One program and its tensors, as files. A snapshot or a new program makes the next generation."""

import functools
import mmap
import os
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from rowdelta.ir.deploy.external_memory import RequiredTensors
from rowdelta.kernels.addresses import span_of
from rowdelta.log.format.records import ProgramFile, checksum
from rowdelta.replica.shared.files import DirectoryFiles
from rowdelta.types import dtype_name

BLOCK_BYTES = 256  # each tensor starts on a block, and the journal saves whole blocks

_PROGRAM, _LAYOUT, _WEIGHTS, _SCRATCH = "program.pt2", "layout", "weights", "scratch"


class _GenerationLayout:
    """The location of each tensor and the size of each file, which follow from the program."""

    def __init__(self, required: RequiredTensors) -> None:
        self.locations: dict[str, tuple[str, int, Tensor]] = {}  # file, offset, and a meta tensor
        self.sizes: dict[str, int] = {}
        for file, tensors in ((_WEIGHTS, required.weights), (_SCRATCH, required.scratch)):
            offset = 0
            for name, tensor in sorted(tensors.items()):
                self.locations[name] = file, offset, tensor
                offset += -(-span_of(tensor) // BLOCK_BYTES) * BLOCK_BYTES
            self.sizes[file] = max(offset, BLOCK_BYTES)  # an empty file cannot be mapped

    def encode(self) -> bytes:
        """Return the text of the ``layout`` file, which readers in other languages need."""
        lines = []
        for name, (file, offset, tensor) in self.locations.items():
            quoted = '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'
            shape = tensor.dim(), *tensor.shape, *tensor.stride()
            lines.append(" ".join(map(str, [quoted, file, offset, dtype_name(tensor), *shape])))
        return "".join(f"{line}\n" for line in lines).encode()

    def tensors_in(self, maps: Mapping[str, mmap.mmap]) -> dict[str, Tensor]:
        with torch.inference_mode(False):
            return {
                name: _tensor_at(maps[file], offset, meta)
                for name, (file, offset, meta) in self.locations.items()
            }


def _tensor_at(mapped: mmap.mmap, offset: int, meta: Tensor) -> Tensor:
    count = span_of(meta) // meta.element_size()
    if not count:
        return torch.empty_like(meta, device="cpu")
    flat = torch.frombuffer(mapped, dtype=meta.dtype, count=count, offset=offset)
    return flat.new_empty(0).set_(flat.untyped_storage(), 0, meta.shape, meta.stride())


def untouched_tensors(files: DirectoryFiles, required: RequiredTensors) -> dict[str, Tensor]:
    """Return zeros that take no room, for a program that is never filled. They are sparse files."""
    layout = _GenerationLayout(required)
    maps = {file: files.temporary(size, is_sparse=True) for file, size in layout.sizes.items()}
    return layout.tensors_in(maps)


class Generation:
    """The mapped files of one generation. They stay mapped while any of their tensors lives."""

    def __init__(self, files: DirectoryFiles, number: int) -> None:
        self.files = files
        self.number = number
        self.path = files.generation_path(number)
        self.program_name = repr(str(self.path / _PROGRAM))  # for errors
        self._maps = {file: self._map(file) for file in (_WEIGHTS, _SCRATCH)}
        weights = np.frombuffer(self._maps[_WEIGHTS], np.int32)
        self.blocks = weights.reshape(-1, BLOCK_BYTES // 4)  # a row for each block

    @staticmethod
    def create(
        files: DirectoryFiles, number: int, program: bytes, required: RequiredTensors
    ) -> "Generation":
        """Write the files of a new generation, whose tensors are zeros."""
        path, layout = files.generation_path(number), _GenerationLayout(required)
        with files.writing(len(program) + sum(layout.sizes.values())):
            files.make_generation(number)
            for file, data in ((_PROGRAM, program), (_LAYOUT, layout.encode())):
                with open(files.open(path / file), "wb") as opened:
                    opened.write(data)
            # Not sparse files: in those, a full disk would kill a writer with SIGBUS.
            for file, size in layout.sizes.items():
                with open(files.open(path / file), "wb") as opened:
                    os.posix_fallocate(opened.fileno(), 0, size)
        return Generation(files, number)

    @functools.cached_property
    def layout_checksum(self) -> str:
        return checksum(self._read(_LAYOUT))

    def read_program(self, file: ProgramFile) -> bytes:
        data = self._read(_PROGRAM)
        if checksum(data) != file.checksum:
            raise self.files.damage_error(f"{self.path.name}/{_PROGRAM} fails its checksum")
        return data

    def tensors(self, required: RequiredTensors) -> dict[str, Tensor]:
        layout = _GenerationLayout(required)
        sizes = {file: len(mapped) for file, mapped in self._maps.items()}
        if self._read(_LAYOUT) != layout.encode() or sizes != layout.sizes:
            raise self.files.damage_error(f"the files of {self.path.name} do not fit its program")
        return layout.tensors_in(self._maps)

    def _read(self, file: str) -> bytes:
        try:
            return (self.path / file).read_bytes()
        except FileNotFoundError as error:
            raise self.files.damage_error(f"{self.path.name}/{file} is missing") from error

    def _map(self, file: str) -> mmap.mmap:
        path = self.path / file
        size = path.stat().st_size if path.is_file() else 0
        if not size or size % BLOCK_BYTES:
            raise self.files.damage_error(f"{self.path.name}/{file} is missing, or cut short")
        with path.open("r+b") as opened:
            return mmap.mmap(opened.fileno(), size)
