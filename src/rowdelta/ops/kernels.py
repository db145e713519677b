"""The modules that hold native kernels, each imported when it is first used.

Numba and Triton take long to import, and a process that only reads a log needs neither.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from rowdelta.worker import shielded

if TYPE_CHECKING:
    from rowdelta.ops import (
        cpu,
        cpu_bags,
        cpu_counters,
        cpu_hashes,
        cpu_lookup,
        cpu_rows,
        cpu_sets,
        cuda,
        cuda_launch,
        cuda_lookup,
        cuda_rows,
        cuda_sets,
        embedded,
    )

__all__ = [
    "cpu",
    "cpu_bags",
    "cpu_counters",
    "cpu_hashes",
    "cpu_lookup",
    "cpu_rows",
    "cpu_sets",
    "cuda",
    "cuda_launch",
    "cuda_lookup",
    "cuda_rows",
    "cuda_sets",
    "embedded",
]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = shielded("loading kernels", lambda: importlib.import_module(f"rowdelta.ops.{name}"))
    globals()[name] = module  # later uses do not come here
    return module
