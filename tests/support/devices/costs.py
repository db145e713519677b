"""What a piece of code costs on a device, measured alike on a GPU and on the simulated one."""

import contextlib

import torch

from tests.support.devices import cuda_meter
from tests.support.devices.spending import Spent
from tests.support.simulated import stream


@contextlib.contextmanager
def costs(device):
    """Yield a ``Spent`` for all threads of the process. Read it after the block; do not nest."""
    spent = Spent()
    meter = cuda_meter.metered if torch.device(device).type == "cuda" else stream.metered
    with meter(spent):
        yield spent
