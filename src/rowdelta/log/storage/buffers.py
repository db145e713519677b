"""Two ways to allocate the buffer of a large file. Huge pages take far fewer faults to fill."""

import contextlib
import mmap
from collections.abc import Callable

import numpy as np

HUGE_PAGE_BYTES = 2 << 20

Allocate = Callable[[int], memoryview]


def from_heap(size: int) -> memoryview:
    """Allocate quickly. Once the buffer is freed, malloc keeps it for the next read of a thread."""
    return np.empty(size, np.uint8).data  # from 4 MiB on, NumPy asks the kernel for huge pages


def from_kernel(size: int) -> memoryview:
    """Allocate a buffer that the kernel gets back. Its page faults can hold up other threads."""
    pages = mmap.mmap(-1, (size // HUGE_PAGE_BYTES + 1) * HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # only Linux takes this advice
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)[:size]
