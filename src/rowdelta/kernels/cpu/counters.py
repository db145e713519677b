"""The Numba kernel for counters that several processes add to."""

import numpy as np

from rowdelta.kernels.cpu.intrinsics import atomic_add
from rowdelta.kernels.cpu.jit import kernel


@kernel
def add(counters: np.ndarray, indices: tuple[int, ...], amounts: tuple[int, ...]) -> None:
    for i in range(len(indices)):
        atomic_add(counters, indices[i], amounts[i])
