"""Writes safetensors files, and reads selected tensors from them.

safetensors' own reader needs the whole file. Its reader and its writer also hold the GIL while they
copy everything twice, which would keep requests and training steps waiting.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import msgspec
import numpy as np
import torch
import xxhash
from torch import Tensor

from rowdelta.errors import FormatError
from rowdelta.log.format.records import Buffer
from rowdelta.specs import Count

Fetch = Callable[[int, int], Buffer]  # takes a start and a size

_LENGTH_BYTES = 8
_MAX_HEADER = 100_000_000  # safetensors' own limit

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_COMMON_DTYPES = (torch.float32, torch.int64)  # those of most rows and ids
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class _TensorEntry:
    """One tensor in a safetensors header. Its offsets count from the end of the head."""

    dtype: str
    shape: list[Count]
    data_offsets: tuple[Count, Count]


def head_size(data: Buffer) -> int:
    """Return the size of a file's head: the bytes before its first tensor."""
    return _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")


def tensor_checksum(tensor: Tensor) -> str:
    """Hash a tensor's bytes, as a file would hold them."""
    return xxhash.xxh3_64_hexdigest(raw_bytes(tensor))


def serialize(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> list[Buffer]:
    """Return a safetensors file in parts: its head, and then each tensor's own memory.

    The widest dtypes come first, so that every tensor is aligned.
    """
    keys = sorted(tensors, key=lambda key: (-tensors[key].element_size(), key))
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for key in keys:
        tensor = tensors[key]
        start, end = end, end + tensor.nbytes
        header[key] = _TensorEntry(DTYPE_NAMES[tensor.dtype], list(tensor.shape), (start, end))
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % _LENGTH_BYTES)
    length = len(text).to_bytes(_LENGTH_BYTES, "little")
    return [length + text, *(raw_bytes(tensors[key]) for key in keys)]


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's bytes. They are its own memory if it is contiguous and on the CPU."""
    if tensor.is_cpu and tensor.dtype in _COMMON_DTYPES and not tensor.requires_grad:
        return tensor.numpy().ravel().view(np.uint8).data  # several times as fast as torch's views
    packed = tensor.detach().cpu().contiguous()
    return packed.as_strided([packed.numel()], [1]).view(torch.uint8).numpy().data


class SafetensorsIndex:
    """The parsed head of a file of ``file_size`` bytes. ``data`` must begin with the whole head."""

    def __init__(self, data: Buffer, file_size: int, source: str) -> None:
        self.source = source
        self._start = head_size(data)
        claimed = self._start - _LENGTH_BYTES
        if self._start > len(data) or claimed > _MAX_HEADER:
            raise FormatError(f"{source} is damaged: it claims a header of {claimed} bytes")
        try:
            header = msgspec.json.decode(data[_LENGTH_BYTES : self._start], type=dict)
            self.metadata = msgspec.convert(header.pop("__metadata__", {}), dict[str, str])
            self._entries = msgspec.convert(header, dict[str, _TensorEntry])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise FormatError(f"{source} is damaged, or is not a rowdelta data file") from error
        self.keys = self._entries.keys()
        self._check(file_size)

    def tensors(self, keys: Iterable[str], fetch: Fetch, copies: bool = True) -> dict[str, Tensor]:
        """Fetch tensors. Adjacent ones share one ``fetch``.

        Args:
            copies: Give each tensor memory of its own. If False, a tensor may be a view of what
                ``fetch`` has returned, and so keep all of that alive.
        """
        tensors = {}
        for group in self._adjacent_groups(keys):
            first, _ = self._entries[group[0]].data_offsets
            _, last = self._entries[group[-1]].data_offsets
            data = fetch(self._start + first, last - first) if last > first else b""
            if len(data) != last - first:
                raise FormatError(f"{self.source} is damaged: it ends too soon")
            for key in group:
                start, stop = self._entries[key].data_offsets
                tensor_bytes = np.frombuffer(data, np.uint8, stop - start, start - first)
                tensors[key] = self._tensor(key, tensor_bytes, copies)
        return tensors

    def _check(self, file_size: int) -> None:
        """Raise FormatError unless the tensors fill the rest of the file, without gaps."""
        end = 0
        for key in self._in_order(self.keys):
            entry = self._entries[key]
            if entry.dtype not in _DTYPES:
                raise FormatError(f"{self.source} holds a tensor of the dtype {entry.dtype!r}")
            size = math.prod(entry.shape) * _DTYPES[entry.dtype].itemsize
            if entry.data_offsets != (end, end + size):
                raise FormatError(f"{self.source} is damaged: {key!r} does not fit its place")
            end += size
        if self._start + end != file_size:
            raise FormatError(f"{self.source} is damaged: its tensors do not fill it")

    def _in_order(self, keys: Iterable[str]) -> list[str]:
        return sorted(keys, key=lambda key: self._entries[key].data_offsets)

    def _adjacent_groups(self, keys: Iterable[str]) -> Iterator[list[str]]:
        group: list[str] = []
        end = 0
        for key in self._in_order(keys):
            start, stop = self._entries[key].data_offsets
            if group and start != end:
                yield group
                group = []
            group.append(key)
            end = stop
        if group:
            yield group

    def _tensor(self, key: str, data: np.ndarray, copies: bool) -> Tensor:
        entry = self._entries[key]
        dtype = _DTYPES[entry.dtype]
        if len(data):
            if copies or not data.flags.writeable or data.ctypes.data % dtype.itemsize:
                data = data.copy()
            return torch.from_numpy(data).view(dtype).view(entry.shape)
        try:
            return torch.empty(entry.shape, dtype=dtype, device="cpu")
        except (RuntimeError, TypeError) as error:
            raise FormatError(f"{self.source} is damaged: {key!r} has no valid shape") from error
