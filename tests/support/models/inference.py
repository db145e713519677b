"""Models as TorchRec's inference path makes them, and the float models that they come from."""

import copy

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, PoolingType
from torchrec.inference.modules import quantize_inference_model, set_pruning_data
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.quant.embedding_modules import (
    quant_prep_enable_quant_state_dict_split_scale_bias_for_types,
)

from tests.support.models.batches import FEATURES
from tests.support.models.recommenders import bag, sequence

MIXED = {"a": torch.quint4x2, "b": torch.float16, "c": torch.quint2x4, "d": torch.int8}
# A feature is read by two tables, and a table reads two features.
READS = {"a": ["user"], "b": ["item", "history"], "c": ["history"], "d": ["item"]}


def bags(**kwargs):
    tables = [
        bag("a", READS["a"], dim=16),
        bag("b", READS["b"], dim=8, pooling=PoolingType.SUM if kwargs else PoolingType.MEAN),
        bag("c", READS["c"], dim=32),
        bag("d", READS["d"], dim=8),
    ]
    return EmbeddingBagCollection(tables, **kwargs)


def sequences():
    tables = [sequence(name, features, dim=16) for name, features in READS.items()]
    return EmbeddingCollection(tables)


def processed():
    processors = PositionWeightedModuleCollection(dict.fromkeys(FEATURES, 9))
    for weight in processors.parameters():
        nn.init.uniform_(weight)
    return FeatureProcessedEmbeddingBagCollection(bags(is_weighted=True), processors)


# Each kind of collection, and the child that has its tables.
KINDS = {
    "pooled": (bags, "embedding_bags"),
    "weighted": (lambda: bags(is_weighted=True), "embedding_bags"),
    "sequence": (sequences, "embeddings"),
    "processed": (processed, "_embedding_bag_collection.embedding_bags"),
}


class Served(nn.Module):
    """Returns every embedding, in an order that quantizing and sharding do not change."""

    def __init__(self, kind):
        super().__init__()
        make, container = KINDS[kind]
        self.sparse = nn.Sequential(
            make()
        )  # TorchRec cannot quantize a processed child of the root
        self.scale = nn.Parameter(torch.ones(1))
        self.tables = {f"sparse.0.{container}.{name}": reads for name, reads in READS.items()}

    def forward(self, features):
        output = self.sparse(features)
        if isinstance(output, dict):
            return torch.cat([output[key].values() for key in sorted(output)]) * self.scale
        return torch.cat([output[key] for key in sorted(output.keys())], dim=1) * self.scale


def for_inference(model, pruned=None, split=False, **kwargs):
    """A fresh quantization of a copy, with every dtype in it."""
    model = copy.deepcopy(model)
    if pruned:
        set_pruning_data(model, pruned)
    if split:
        kinds = [EmbeddingBagCollection, EmbeddingCollection]
        quant_prep_enable_quant_state_dict_split_scale_bias_for_types(model, kinds)
    return quantize_inference_model(model, **{"per_table_weight_dtype": MIXED, **kwargs})


def attributes(model):
    """All that each module holds, by identity, down to the kernels outside the module tree."""
    modules = list(model.modules())
    modules += [kernel for module in modules for kernel in getattr(module, "_emb_modules", [])]
    return [_contents(vars(module)) for module in modules]


def _contents(value):
    if isinstance(value, dict):
        return {key: _contents(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_contents(item) for item in value]
    return sorted(value) if isinstance(value, set) else id(value)
