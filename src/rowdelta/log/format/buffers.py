"""Memory for the bytes of large files, which a disk can read and write directly."""

from collections.abc import Sequence

import numpy as np

Buffer = bytes | memoryview

PAGE_BYTES = 4096
LARGE_BYTES = 4 << 20  # from this size on, NumPy asks the kernel for huge pages


def new_buffer(size: int) -> memoryview:
    """Allocate bytes that begin at a page boundary. They hold garbage."""
    padded = np.empty(size + PAGE_BYTES, np.uint8)
    start = -padded.ctypes.data % PAGE_BYTES
    return padded[start : start + size].data


def is_aligned(buffer: memoryview) -> bool:
    return np.frombuffer(buffer, np.uint8).ctypes.data % PAGE_BYTES == 0


def joined(parts: Sequence[Buffer]) -> Buffer:
    """Concatenate buffers. A large result is aligned, and other threads run while it is filled."""
    size = sum(map(len, parts))
    if size < LARGE_BYTES:
        return b"".join(parts)
    buffer = new_buffer(size)
    arrays = [np.frombuffer(part, np.uint8) for part in parts]
    np.concatenate(arrays, out=np.frombuffer(buffer, np.uint8))
    return buffer
