"""Copies tensors from a GPU to the host without making the caller wait."""

import functools

import torch
from torch import Tensor


class HostCopy:
    """A copy to pinned memory, under way on a side stream. A CPU tensor stands for itself.

    The caller gives the tensor up: nothing may write to it any more.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._done: torch.cuda.Event | None = None
        if not tensor.is_cuda:
            return
        side = _side_stream(tensor.device)
        side.wait_stream(torch.cuda.current_stream(tensor.device))
        self._tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        with torch.cuda.stream(side):
            self._tensor.copy_(tensor, non_blocking=True)
        tensor.record_stream(side)
        self._done = side.record_event()

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._tensor


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
