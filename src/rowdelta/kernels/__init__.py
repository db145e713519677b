"""Native kernels, and the buffers that they work on. ``ops`` registers them with torch.

The modules of ``kernels.cpu`` and ``kernels.triton`` are imported on first use, because Numba and
Triton take long to import and a process that only reads a log needs neither.
"""

from rowdelta.kernels import cpu, triton

__all__ = ["cpu", "triton"]
