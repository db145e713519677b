"""Allocates a program's weights in huge pages that are quick to free while another program serves.

Without huge pages, a third of a lookup's time can go to finding the rows' pages.

torch holds the GIL while it frees a storage that Python has seen, for about 0.1 s a gigabyte.
Python's ``mmap`` releases the GIL, so large tensors are allocated with that.
"""

import ctypes
import functools
import mmap
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

MIN_MAPPED_BYTES = 8 << 20

_MADV_COLLAPSE = 25  # since Linux 6.1
_HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def empty_strided(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Allocate like ``torch.empty_strided``. A large tensor on the CPU cannot be resized."""
    meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    num_bytes = meta.untyped_storage().nbytes()
    if device.type != "cpu" or num_bytes < MIN_MAPPED_BYTES:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    try:
        pages = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise torch.OutOfMemoryError(f"cannot allocate {num_bytes:,} bytes: {error}") from error
    if _has_huge_pages():
        pages.madvise(mmap.MADV_HUGEPAGE)
    storage = torch.frombuffer(pages, dtype=dtype).untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def move_to_huge_pages(tensors: Iterable[Tensor]) -> None:
    """Ask Linux to move large tensors to huge pages, if it can. They keep their addresses."""
    if not _has_huge_pages():
        return
    madvise = ctypes.CDLL(None).madvise
    for tensor in tensors:
        if tensor.is_cpu and tensor.nbytes >= MIN_MAPPED_BYTES and tensor.is_contiguous():
            skipped = -tensor.data_ptr() % mmap.PAGESIZE
            size = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
            start = ctypes.c_void_p(tensor.data_ptr() + skipped)
            madvise(start, ctypes.c_size_t(size), _MADV_COLLAPSE)


@functools.cache
def _has_huge_pages() -> bool:
    return _HUGE_PAGE_SETTING.exists() and "[never]" not in _HUGE_PAGE_SETTING.read_text()
