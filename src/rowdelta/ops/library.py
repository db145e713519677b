"""Registers the ops of the ``rowdelta`` namespace, and lets a thread mute the capture ops."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from rowdelta._compat.torch_export import OpOverload
from rowdelta.errors import ArgumentError

# Library.define dispatches in 3 us, where torch.library.custom_op takes 25.
LIBRARY = torch.library.Library("rowdelta", "DEF")


def define(schema: str, cudagraph_unsafe: bool = False) -> OpOverload:
    """Declare an op in ``torch.ops.rowdelta``, and return it."""
    extra_tags = (torch.Tag.cudagraph_unsafe,) if cudagraph_unsafe else ()
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *extra_tags))
    return getattr(torch.ops.rowdelta, name).default


def implement(op: OpOverload, kernel: Callable[..., object], fake: Callable[..., object]) -> None:
    """Register the kernel that runs ``op`` on every device, and the one that tracing uses."""
    LIBRARY.impl(op, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=LIBRARY)


def writes_nothing(*arguments: object) -> None:
    """Act as the fake kernel of an op that returns nothing, and refuse a partly real call.

    One meta tensor is enough to dispatch a call here. Its caller must not believe that it ran.
    """
    lists = (argument if isinstance(argument, list) else [argument] for argument in arguments)
    tensors = [item for items in lists for item in items if isinstance(item, Tensor)]
    if len({tensor.device.type == "meta" for tensor in tensors}) > 1:
        raise ArgumentError("some of the tensors are on the meta device, and others are not")


class _Muted(threading.local):
    """The addresses of the buffers that this thread does not capture into."""

    addresses: frozenset[int] = frozenset()


_muted = _Muted()


@contextlib.contextmanager
def mute(buffers: Iterable[Tensor]) -> Iterator[None]:
    """Make this thread's capture calls on ``buffers`` do nothing.

    The switch sits inside the ops, so it also reaches exported and compiled graphs.
    """
    before = _muted.addresses
    _muted.addresses = before | {buffer.data_ptr() for buffer in buffers}
    try:
        yield
    finally:
        _muted.addresses = before


def is_muted(buffer: Tensor) -> bool:
    addresses = _muted.addresses
    return bool(addresses) and buffer.data_ptr() in addresses
