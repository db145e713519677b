"""The GPU cache that an FBGEMM training kernel may keep for tables in host memory (UVM)."""

from collections.abc import Callable, Iterable
from typing import Any

import torch


class RowCache:
    """A kernel's cache. Its methods do nothing for a kernel that has none."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def flush(self) -> None:
        """Write every cached row back to its table. Call it before reading or writing rows."""
        self._between_prefetches(self._kernel.flush)

    def drop(self) -> None:
        """Forget the cached rows. Call it after writing rows."""
        self._between_prefetches(self._kernel.reset_cache_states)

    def _between_prefetches(self, action: Callable[[], None]) -> None:
        """Run ``action`` on the kernel's prefetch stream, so that it never overlaps a prefetch.

        A prefetch fills a cache line before it retags it, so a concurrent flush would corrupt a
        row. Waiting for that stream would miss a prefetch that another thread is just queueing.
        """
        prefetching = self._kernel.prefetch_stream
        if prefetching is None:
            action()
            return
        ours = torch.cuda.current_stream(prefetching.device)
        prefetching.wait_stream(ours)
        with torch.cuda.stream(prefetching):
            action()
        ours.wait_stream(prefetching)


def flush(caches: Iterable[RowCache | None]) -> None:
    """Flush each distinct cache once."""
    for cache in dict.fromkeys(caches):
        if cache is not None:
            cache.flush()
