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

from rowdelta.model.adapters import eager, functional, quantized, training
from rowdelta.model.adapters.collection import Collection
from rowdelta.model.adapters.configs import FloatCollection


def adapt(module: nn.Module, configured: eager.ConfiguredTables) -> Collection | None:
    """Describe the module as a collection, or return None if no adapter recognises it.

    ``configured`` has the tables of the TorchRec collection around the module, if there is one.
    """
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return eager.plain_table(module, configured) or functional.adapt(module, configured)
    if isinstance(module, FloatCollection):
        return eager.collection(module)
    if isinstance(module, training.FusedCollection):
        return training.fused_collection(module)
    if isinstance(module, ShardedEmbeddingBagCollection | ShardedEmbeddingCollection):
        return training.sharded_collection(module)
    if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
        return training.standalone_kernel(module)
    return quantized.adapt(module) or functional.adapt(module, configured)


def why_untracked(module: nn.Module) -> str | None:
    """Say why a module that no adapter recognised is not tracked, if it seems to hold tables."""
    if is_opaque_embedding(module):
        return "it stores its rows in a way that rowdelta does not know"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "its rows are not in a float parameter"
    class_name = getattr(module, "original_name", type(module).__name__)  # that is TorchScript's
    if "embedding" not in str(class_name).lower() or not functional.own_matrices(module):
        return None
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript hides its lookups"
    return "its methods pass none of its parameters to F.embedding or F.embedding_bag"


def is_opaque_embedding(module: nn.Module) -> bool:
    """Return whether an unrecognised module has tables that only its ``state_dict`` shows."""
    if isinstance(module, FloatCollection):
        return False
    kinds = (
        torch.ao.nn.quantized.Embedding,
        EmbeddingBagCollectionInterface,
        EmbeddingCollectionInterface,
    )
    if isinstance(module, kinds):
        return True
    class_name = type(module).__name__.lower()
    is_kernel = type(module).__module__.startswith(("fbgemm_gpu.", "torchrec.distributed.quant"))
    return is_kernel and "embedding" in class_name and "permute" not in class_name
