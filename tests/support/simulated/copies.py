"""Copies to, from and within the device."""

import torch

from tests.support.simulated import memory, stream


@stream.kernel
def copy(source, target, non_blocking=False):
    """The kernel of ``aten::_copy_from``."""
    if target.numel() == 0:
        return target
    if target.is_cpu:
        _to_host(source, target, non_blocking)
    elif source.is_cpu:
        _to_device(source, target, non_blocking)
    else:
        stream.launch()
        memory.on_host(target).copy_(memory.on_host(source))
    return target


@stream.kernel
def to_copy(source, *, non_blocking=False, **options):
    """The kernel of ``aten::_to_copy``, whose own would ask torch for pinned memory."""
    options.pop("pin_memory", None)
    options.setdefault("memory_format", torch.preserve_format)
    target = torch.empty_like(source, **options)
    if non_blocking and target.is_cpu:
        memory.pin(target)
    return target if target.is_meta else copy(source, target, non_blocking)


def _to_host(source, target, non_blocking):
    stream.copied_to_host(_bytes_moved(source, target, non_blocking))
    if non_blocking and memory.is_pinned(target):
        stream.copy_late(target, memory.on_host(source))
    else:  # CUDA also waits when it is asked not to, if the target is pageable
        stream.wait()
        target.data.copy_(memory.on_host(source))


def _to_device(source, target, non_blocking):
    stream.copied_to_device(_bytes_moved(target, source, non_blocking))
    if non_blocking:
        stream.order_after_copies_into(source)
    else:
        stream.wait()
    memory.on_host(target).copy_(source)


def _bytes_moved(on_device, on_host, non_blocking):
    """CUDA converts a dtype on the device if the copy must not block, and else on the host."""
    converts_on_device = non_blocking and on_device.dtype != on_host.dtype
    if converts_on_device or not on_device.is_contiguous():
        stream.launch()
    count = max(on_device.numel(), on_host.numel())
    return count * (on_host if converts_on_device else on_device).element_size()
