"""The datatypes of the Open Inference Protocol, and conversions of the arrays that hold them.

The server keeps a request in NumPy arrays until it calls the program. A torch op on a small tensor
takes several times as long, and hands the GIL to any other thread that wants it.
"""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": BFLOAT16,
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
BY_TORCH_NAME = {dtype.name: dtype for dtype in DTYPES.values()}


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def is_finite(array: np.ndarray) -> bool:
    return not is_float(array.dtype) or np.count_nonzero(np.isfinite(array)) == array.size


def from_bytes(data: bytes | memoryview, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    """Copy bytes of the right length into an array, which is then aligned and writable."""
    if dtype.kind == "b":
        return (np.frombuffer(data, np.uint8) != 0).reshape(shape)
    return np.ndarray(shape, dtype, data).copy()


def to_tensor(array: np.ndarray) -> Tensor:
    """Return a tensor that shares the array's memory."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: Tensor) -> np.ndarray:
    """Return a contiguous copy of a tensor on the host."""
    if tensor.dtype is torch.bfloat16:
        return to_array(tensor.view(torch.int16)).view(BFLOAT16)
    return (tensor.detach() if tensor.requires_grad else tensor).numpy().copy()
