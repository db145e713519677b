"""What torch asks of a device beside kernels: ``torch.sim``, events, pinning and storages.

A backend that is written in Python has no way to register most of these, so they are patched in.
"""

import contextlib
import functools
import numbers

import torch
from torch.utils import _device, backend_registration

from tests.support.simulated import memory, stream


class Stream(torch.Stream):
    def synchronize(self):
        stream.wait()

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def wait_stream(self, other):
        pass


class Event(torch.Event):
    position = 0

    def record(self, on=None):
        self.position = stream.position()

    def synchronize(self):
        stream.wait(self.position)

    def query(self):
        stream.advance(self.position)
        return True


class DeviceModule(backend_registration._DummyBackendModule):
    """``torch.sim``, which stands where ``torch.cuda`` does."""

    Event = Event
    Stream = Stream

    def device_count(self):
        return memory.DEVICE_COUNT

    def synchronize(self, device=None):
        stream.wait()

    def current_stream(self, device=None):
        return Stream(memory.NAME)

    def device(self, device):
        return contextlib.nullcontext()

    def stream(self, stream):
        return contextlib.nullcontext()


def register():
    module = DeviceModule()
    backend_registration._setup_privateuseone_for_python_backend(memory.NAME, module)
    torch.accelerator.synchronize = module.synchronize
    torch.accelerator.current_stream = module.current_stream
    torch.accelerator.device_count = module.device_count
    torch.Event = Event
    _patch_pinning()
    _patch_storages()
    _patch_assignment()


def _patch_pinning():
    def pinning(factory):
        @functools.wraps(factory)
        def make(*args, pin_memory=False, **kwargs):
            tensor = factory(*args, **kwargs)
            return pin(tensor) if pin_memory else tensor

        return make

    def pin(tensor):
        if not tensor.is_cpu:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        return memory.pin(tensor)

    _device._device_constructors()  # set_default_device must remember the real factories
    for name in ("empty", "empty_like", "zeros"):
        setattr(torch, name, pinning(getattr(torch, name)))
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")
    torch.Tensor.is_pinned = memory.is_pinned
    torch.Tensor.pin_memory = lambda self: self if self.is_pinned() else pin(self.clone())


def _patch_storages():
    """``deepcopy`` and ``torch.load`` allocate storages, and not tensors."""
    allocate = torch.UntypedStorage.__new__

    def new(cls, *args, device=None, **kwargs):
        if device is None:
            return allocate(cls, *args, **kwargs)
        if torch.device(device).type != memory.NAME:
            return allocate(cls, *args, device=device, **kwargs)
        return memory.device_storage(allocate(cls, *args, **kwargs), device)

    torch.UntypedStorage.__new__ = staticmethod(new)


def _patch_assignment():
    """For CUDA alone, torch puts the 1 of ``x[ids] = 1`` on the host, and copying it syncs."""
    assign = torch.Tensor.__setitem__

    @functools.wraps(assign)
    def setitem(self, index, value):
        is_real = type(self) in (torch.Tensor, torch.nn.Parameter)
        if is_real and isinstance(value, numbers.Number) and memory.is_simulated(self):
            value = torch.scalar_tensor(value, dtype=self.dtype, device="cpu")
        assign(self, index, value)

    torch.Tensor.__setitem__ = setitem
