"""Adapters, which describe each kind of embedding module as a ``Collection``."""

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollectionInterface,
    EmbeddingCollectionInterface,
)

from rowdelta._compat import torch_nn
from rowdelta.model.adapters import eager, quantized, training
from rowdelta.model.adapters.collection import Collection
from rowdelta.model.adapters.configs import FloatCollection


def adapt(module: nn.Module, configured: eager.ConfiguredTables) -> Collection | None:
    """Describe the module as a collection, or return None if no adapter recognises it.

    ``configured`` has the tables of the TorchRec collection around the module, if there is one.
    """
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return eager.plain_table(module, configured)
    if isinstance(module, FloatCollection):
        return eager.collection(module)
    if isinstance(module, training.FusedCollection):
        return training.fused_collection(module)
    if isinstance(module, ShardedEmbeddingBagCollection | ShardedEmbeddingCollection):
        return training.sharded_collection(module)
    if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
        return training.standalone_kernel(module)
    return quantized.adapt(module)


def is_unsupported_embedding(module: nn.Module) -> bool:
    """Return whether a module that no adapter recognised seems to hold embedding tables itself."""
    if isinstance(module, FloatCollection):
        return False
    kinds = (
        nn.Embedding,
        nn.EmbeddingBag,
        torch.ao.nn.quantized.Embedding,
        EmbeddingBagCollectionInterface,
        EmbeddingCollectionInterface,
    )
    if isinstance(module, kinds):
        return True
    class_name = type(module).__name__.lower()
    if "embedding" not in class_name:
        return False
    if type(module).__module__.startswith(("fbgemm_gpu.", "torchrec.distributed.quant")):
        return "permute" not in class_name
    parameters = torch_nn.parameters(module).values()
    return any(parameter is not None and parameter.dim() == 2 for parameter in parameters)
