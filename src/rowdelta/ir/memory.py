"""Memory for a program's weights, which can be freed while another program serves.

torch frees a storage that Python has seen while it holds the GIL, for about 0.1 s a gigabyte.
Python's ``mmap`` lets go of the GIL.
"""

import contextlib
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

MIN_MAPPED_BYTES = 32 << 20


def empty_strided(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """As torch's, but the storage of a large one on the CPU cannot be resized."""
    outline = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    num_bytes = outline.untyped_storage().nbytes()
    if device.type != "cpu" or num_bytes < MIN_MAPPED_BYTES:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    try:
        pages = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise torch.OutOfMemoryError(f"cannot allocate {num_bytes:,} bytes: {error}") from error
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or a kernel without them
        pages.madvise(mmap.MADV_HUGEPAGE)  # most of a lookup's time goes to TLB misses
    storage = torch.frombuffer(pages, dtype=dtype).untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)
