"""Gives a quantized collection's live weights a name in the exported program.

TorchRec keeps its inference kernels outside the module tree, so export lifts their weights as
anonymous constants, beside a ``state_dict`` of views that no lookup reads.
"""

import contextlib
from collections.abc import Iterator

from torch import nn
from torchrec.quant import embedding_modules as quant

from rowdelta.model.adapters.quantized import buffer_name, exported_buffer_name
from rowdelta.private import torch_nn, torchrec_inference


@contextlib.contextmanager
def named_buffers(
    module: quant.EmbeddingBagCollection | quant.EmbeddingCollection,
) -> Iterator[None]:
    """Swap the views for one buffer per kernel, which the kernel reads while it is traced."""
    kernels = {
        exported_buffer_name(number): kernel
        for number, (kernel, _) in enumerate(torchrec_inference.quantized_kernels(module))
    }
    sources = {name: buffer_name(kernel) for name, kernel in kernels.items()}
    originals = {name: getattr(kernel, sources[name]) for name, kernel in kernels.items()}

    def lend_traced_buffers(*_: object) -> None:
        for name, kernel in kernels.items():
            torch_nn.buffers(kernel)[sources[name]] = getattr(module, name)

    children = dict(torch_nn.children(module))
    for name in children.keys() & {"embedding_bags", "embeddings", "tbes"}:
        torch_nn.children(module)[name] = nn.Module()
    for name, buffer in originals.items():
        module.register_buffer(name, buffer)
    hook = module.register_forward_pre_hook(lend_traced_buffers)
    registers_kernels = module.register_tbes
    module.register_tbes = False
    try:
        yield
    finally:
        hook.remove()
        module.register_tbes = registers_kernels
        torch_nn.children(module).update(children)
        for name, kernel in kernels.items():
            torch_nn.buffers(kernel)[sources[name]] = originals[name]
            delattr(module, name)
