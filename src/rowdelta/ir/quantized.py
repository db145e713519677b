"""Gives a quantized collection's live weights a name in the exported program.

TorchRec keeps its inference kernels outside the module tree, so export lifts their weights as
anonymous constants, beside a ``state_dict`` of views that no lookup reads.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from rowdelta.specs import CollectionSpec
from rowdelta.tracking import torchrec_internals as internals
from rowdelta.tracking.adapters import packed_name, quantized_buffer_name


@contextlib.contextmanager
def named_buffers(module: Any, spec: CollectionSpec) -> Iterator[None]:
    """Swap the views for one buffer per kernel, which the kernel reads while it is traced."""
    if not any(table.packed for table in spec.tables):
        yield
        return
    children = dict(module._modules)
    kernels = [kernel for kernel, _ in internals.quantized_kernels(module)]
    originals = [dict(kernel._buffers) for kernel in kernels]
    sources = [quantized_buffer_name(kernel) for kernel in kernels]

    def lend(*_: Any) -> None:
        for number, (kernel, source) in enumerate(zip(kernels, sources, strict=True)):
            kernel._buffers[source] = getattr(module, packed_name(number))

    for name in children.keys() & {"embedding_bags", "embeddings", "tbes"}:
        module._modules[name] = nn.Module()
    for number, (kernel, source) in enumerate(zip(kernels, sources, strict=True)):
        module.register_buffer(packed_name(number), getattr(kernel, source))
    hook = module.register_forward_pre_hook(lend)
    registered, module.register_tbes = module.register_tbes, False
    try:
        yield
    finally:
        hook.remove()
        module.register_tbes = registered
        module._modules.update(children)
        for number, (kernel, buffers) in enumerate(zip(kernels, originals, strict=True)):
            kernel._buffers.update(buffers)
            delattr(module, packed_name(number))
