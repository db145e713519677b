"""Small models, and the tables that each is known to have."""

import copy

import torch
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    PoolingType,
)
from torchrec.inference.modules import quantize_embeddings
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM
from torchrec.modules.embedding_configs import QuantConfig
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.quant import embedding_modules as quant

import rowdelta
from tests.support.models.batches import DIM, FEATURES, ROWS

USER, ITEM = "ebc.embedding_bags.user", "ebc.embedding_bags.item"


def bag(name, features, rows=ROWS, dim=DIM, **kwargs):
    return EmbeddingBagConfig(rows, dim, name, feature_names=list(features), **kwargs)


def sequence(name, features, rows=ROWS, dim=DIM):
    return EmbeddingConfig(rows, dim, name, feature_names=list(features))


def collection(rows=ROWS, pooling=PoolingType.SUM, **kwargs):
    tables = [bag("user", ["user"], rows), bag("item", ["item", "history"], rows, pooling=pooling)]
    return EmbeddingBagCollection(tables, **kwargs)


def tables_at(path):
    """The features of each table of a ``collection()`` that stands at ``path``."""
    prefix = f"{path}.embedding_bags"
    return {f"{prefix}.user": ["user"], f"{prefix}.item": ["item", "history"]}


class Small(nn.Module):
    def __init__(self, **kwargs):
        super().__init__()
        self.ebc = collection(**kwargs)
        self.head = nn.Linear(3 * DIM, 1)

    def forward(self, features):
        return self.head(self.ebc(features).values())


class Sequential(nn.Module):
    """Attends over the history, and declares its dense input."""

    def __init__(self):
        super().__init__()
        self.ec = EmbeddingCollection([sequence("item", ["history", "item"])], need_indices=True)
        self.ebc = EmbeddingBagCollection([bag("item", ["user"], pooling=PoolingType.MEAN)])
        self.head = nn.Linear(2 * DIM + 2, 1)

    def get_accessed_features(self):
        return [rowdelta.AccessedFeatures("dense", ["age", "hour"])]

    def forward(self, dense, features):
        history = self.ec(features)["history"]
        rows, lengths = history.values().tanh(), history.lengths()
        owner = torch.repeat_interleave(lengths.long(), output_size=rows.shape[0])
        pooled = rows.new_zeros(lengths.shape[0], DIM).index_add(0, owner, rows)
        return self.head(torch.cat([dense, pooled, self.ebc(features).values()], dim=1))


class Processed(nn.Module):
    def __init__(self, per_feature=False):
        super().__init__()
        processors = PositionWeightedModuleCollection(dict.fromkeys(FEATURES, 9))
        if per_feature:
            processors = {name: PositionWeightedModule(9) for name in FEATURES}
        self.fp = FeatureProcessedEmbeddingBagCollection(collection(is_weighted=True), processors)
        for name, weight in self.fp.named_parameters():
            if "position_weight" in name:
                nn.init.uniform_(weight)
        self.regroup = KTRegroupAsDict([["history", "user"], ["item"]], ["who", "what"])
        self.head = nn.Linear(3 * DIM + 2, 1)

    def forward(self, dense, features):
        groups = self.regroup([self.fp(features)])
        return self.head(torch.cat([dense, groups["who"], groups["what"]], dim=1))


MODELS = {
    "dlrm": lambda: DLRM(collection(), 2, [4, DIM], [4, 1]),
    "deepfm": lambda: SimpleDeepFMNN(2, collection(), 4, 3),
    "sequence": Sequential,
    "processed": Processed,
}

SMALL_TABLES = tables_at("ebc")
TABLES = {
    "dlrm": tables_at("sparse_arch.embedding_bag_collection"),
    "deepfm": tables_at("sparse_arch.embedding_bag_collection"),
    "sequence": {"ec.embeddings.item": ["history", "item"], "ebc.embedding_bags.item": ["user"]},
    "processed": tables_at("fp._embedding_bag_collection"),
}


def quantized(model, dtype):
    if isinstance(model, Processed):
        model = copy.deepcopy(model)
        observer = torch.ao.quantization.PlaceholderObserver.with_args
        model.fp.qconfig = QuantConfig(observer(dtype=torch.float), observer(dtype=dtype))
        model.fp = quant.FeatureProcessedEmbeddingBagCollection.from_float(model.fp)
        return model
    mapping = {EmbeddingCollection: quant.EmbeddingCollection}
    return quantize_embeddings(model, dtype, False, list(mapping), mapping)
