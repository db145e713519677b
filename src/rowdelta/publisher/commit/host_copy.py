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
        self._done: torch.Event | None = None
        if tensor.is_cpu:
            return
        runtime = torch.get_device_module(tensor.device)  # torch.cuda
        side = _side_stream(tensor.device)
        side.wait_stream(runtime.current_stream(tensor.device))
        self._tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        with runtime.stream(side):
            self._tensor.copy_(tensor, non_blocking=True)
        tensor.record_stream(side)
        self._done = side.record_event()

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._tensor


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.get_device_module(device).Stream(device)
