"""The device's one stream: it runs one op at a time, counts, and holds back copies to the host."""

import collections
import contextlib
import functools
import threading
from typing import NamedTuple

import torch

from tests.support.devices.spending import calling_line, this_thread
from tests.support.simulated import memory


class _LateCopy(NamedTuple):
    number: int
    target: torch.Tensor
    values: torch.Tensor


_lock = threading.RLock()
_meters = []
_late_copies = collections.deque()
_copies_started = 0


@contextlib.contextmanager
def metered(spent):
    _meters.append(spent)
    try:
        yield
    finally:
        _meters.pop()


def _counting():
    return _meters if this_thread.is_counted else []


def kernel(function):
    """Run ``function`` while no other kernel does, and out of the reach of the caller's modes."""

    @functools.wraps(function)
    def run(*args, **kwargs):
        with _lock, torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return function(*args, **kwargs)

    return run


def launch(count=1):
    for spent in _counting():
        spent.launches += count


def copied_to_host(nbytes):
    for spent in _counting():
        spent.copies_to_host += 1
        spent.bytes_to_host += nbytes


def copied_to_device(nbytes):
    for spent in _counting():
        spent.copies_to_device += 1
        spent.bytes_to_device += nbytes


def position():
    """What an event records."""
    return _copies_started


def wait(until=None):
    """The host waits for the stream to reach a position, or its end."""
    for spent in _counting():
        spent.sync_sites.append(calling_line())
    advance(until)


@kernel
def advance(until=None):
    while _late_copies and (until is None or _late_copies[0].number <= until):
        _, target, values = _late_copies.popleft()
        with torch.inference_mode():
            target.copy_(values)


def copy_late(target, source):
    """Leave garbage in ``target`` until the stream advances."""
    global _copies_started
    _copies_started += 1
    target = target.data  # its arrival must not count as another write
    _late_copies.append(_LateCopy(_copies_started, target, source.clone()))
    garbage = torch.full((target.element_size(),), memory.GARBAGE, dtype=torch.uint8)
    target.copy_(garbage.view(target.dtype)[0])


def order_after_copies_into(host):
    """The device itself sees its earlier copies, though the host has not waited."""
    address = host.untyped_storage().data_ptr()
    for copy in list(_late_copies):
        if copy.target.untyped_storage().data_ptr() == address:
            advance(copy.number)
