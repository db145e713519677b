"""Lets Triton's interpreter run a kernel on the device's tensors, as one launch."""

import torch
from triton.runtime.interpreter import GridExecutor

from tests.support.simulated import memory, stream


def register():
    interpret = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        if not any(map(memory.is_simulated, tensors)):
            return interpret(executor, *args, **kwargs)
        if len({tensor.device for tensor in tensors}) > 1:
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        return launch_on_device(executor, *args, **kwargs)

    @stream.kernel
    def launch_on_device(executor, *args, **kwargs):
        stream.launch()
        host_kwargs = {name: _on_host(value) for name, value in kwargs.items()}
        return interpret(executor, *map(_on_host, args), **host_kwargs)

    GridExecutor.__call__ = launch


def _on_host(value):
    return memory.on_host(value) if memory.is_simulated(value) else value
