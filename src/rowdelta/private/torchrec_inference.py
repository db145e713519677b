"""The private parts of TorchRec's quantized modules. All of them hold from TorchRec 1.6 to 1.9."""

from torch import nn
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from rowdelta.private import require


def quantized_kernels(collection: nn.Module) -> list[tuple[nn.Module, list[BaseEmbeddingConfig]]]:
    """A quantized collection's FBGEMM kernels, each with the configs of its tables."""
    kernels = require(collection, "_emb_modules")
    configs = require(collection, "_key_to_tables").values()
    return list(zip(kernels, configs, strict=True))
