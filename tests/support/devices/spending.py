"""The tally that a meter fills."""

import contextlib
import dataclasses
import sys
import threading
from pathlib import Path

import torch

UNCOUNTED = "rowdelta tests: uncounted"
_MACHINERY = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")


class _Thread(threading.local):
    is_counted = True


this_thread = _Thread()


@contextlib.contextmanager
def uncounted():
    """Leave out what this thread does in the block."""
    before, this_thread.is_counted = this_thread.is_counted, False
    try:
        with torch.profiler.record_function(UNCOUNTED):
            yield
    finally:
        this_thread.is_counted = before


@dataclasses.dataclass
class Spent:
    """``launches`` includes fills and copies within the device, but no copy to or from the host."""

    sync_sites: list[str] = dataclasses.field(default_factory=list)
    launches: int = 0
    copies_to_host: int = 0
    bytes_to_host: int = 0
    copies_to_device: int = 0
    bytes_to_device: int = 0

    @property
    def syncs(self):
        """How often the host waited for the device. ``sync_sites`` says on which lines."""
        return len(self.sync_sites)


def calling_line():
    """The innermost line on the stack that belongs neither to torch nor to ``tests/support``."""
    frame = sys._getframe(1)
    while frame.f_back and _is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _is_machinery(filename):
    return filename.endswith("warnings.py") or filename.startswith(_MACHINERY)
