"""The private parts of TorchRec's quantized modules. All of them hold from TorchRec 1.6 to 1.9."""

from torch import nn
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from rowdelta.private import require

KERNEL_LOOKUP = "_forward_impl"  # the method of an inference kernel that its forward calls


def quantized_kernels(collection: nn.Module) -> list[tuple[nn.Module, list[BaseEmbeddingConfig]]]:
    """A quantized collection's FBGEMM kernels, each with the configs of its tables."""
    kernels = require(collection, "_emb_modules")
    configs = require(collection, "_key_to_tables").values()
    return list(zip(kernels, configs, strict=True))


def names_by_kernel(collection: nn.Module) -> list[list[str]]:
    """The keys of a quantized EmbeddingCollection's output, for each of its kernels."""
    return list(require(collection, "_embedding_names_by_batched_tables").values())


def before_first_batch(id_maps: nn.Module) -> dict[str, object]:
    """The attributes of a ManagedCollisionCollection that has cached no order of keys yet."""
    attributes: dict[str, object] = {"_created_feature_order": [False], "_features_order": []}
    for name in attributes:
        require(id_maps, name)
    return attributes
