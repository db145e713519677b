"""Allocates large host tensors in huge pages, which cut TLB misses and page faults."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rowdelta.kernels.transfer import HOST

MIN_BYTES = 1 << 22  # from this size on, NumPy asks the kernel for huge pages


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate a tensor as ``torch.empty`` does. A large one's storage cannot be resized."""
    num_bytes = math.prod(shape) * dtype.itemsize
    if num_bytes < MIN_BYTES:
        return torch.empty(shape, dtype=dtype, device=HOST)
    return torch.from_numpy(np.empty(num_bytes, np.uint8)).view(dtype).view(shape)


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Do as ``torch.zeros`` does. A large host tensor takes no memory until it is written to."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    is_real_cpu_tensor = tensor.is_cpu and type(tensor) is Tensor
    if is_real_cpu_tensor and tensor.nbytes >= MIN_BYTES:
        return torch.from_numpy(np.zeros(tensor.nbytes, np.uint8)).view(dtype).view(tensor.shape)
    return tensor.zero_()
