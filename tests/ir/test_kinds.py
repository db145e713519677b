"""Each kind of module through each stage: it answers, records and follows as its model does."""

import copy
from typing import Any, NamedTuple

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree
from torchrec import KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer

import rowdelta
from tests.support.models.batches import DIM, FEATURES, kjt, random_bags
from tests.support.models.recommenders import Small, collection, tables_at
from tests.support.oracles import looked_up, read, train


def uniform(seed):
    bags = random_bags(seed, batch=2 + seed)
    return kjt(bags), bags


def per_feature(seed):
    sizes = [2 + seed, 1, 2]
    bags = {n: random_bags(seed, size)[n] for n, size in zip(FEATURES, sizes, strict=True)}
    plain = [kjt({name: bags[name]}) for name in FEATURES]
    features = KeyedJaggedTensor(
        FEATURES,
        torch.cat([part.values() for part in plain]),
        lengths=torch.cat([part.lengths() for part in plain]),
        stride_per_key_per_rank=[[size] for size in sizes],
        inverse_indices=(FEATURES, torch.stack([torch.arange(4 + seed) % n for n in sizes])),
    )
    return features, bags


class Twice(Small):
    def forward(self, features):
        return super().forward(features) * self.ebc(features).values()[:, :1]


class Encoder(Small):
    def encode(self, features):
        return self.ebc(features).values().tanh()


class Head(nn.Linear):
    def forward(self, pooled):
        return super().forward(pooled.values())


def towers():
    return EmbeddingTowerCollection([EmbeddingTower(collection(), Head(3 * DIM, 1))])


def fused(model):
    return fuse_embedding_optimizer(model, torch.optim.SGD, {"lr": 0.1}, torch.device("cpu"))


class Kind(NamedTuple):
    make: Any = Small
    path: str = "ebc"
    request: Any = uniform
    method: str = "forward"
    convert: Any = lambda model: model


KINDS = {
    "per-feature batch sizes": Kind(request=per_feature),
    "called twice": Kind(Twice),
    "method": Kind(Encoder, method="encode"),
    "towers": Kind(towers, "towers.0.embedding"),
    "fused": Kind(convert=fused),
    "quantized": Kind(convert=quantize_inference_model),
}


def saved(exported, path, **options):
    rowdelta.save(exported, path)
    return rowdelta.load(path, **options)


STAGES = {
    "saved": lambda exported, path, example: saved(exported, path),
    "rebuilt": lambda exported, path, example: saved(exported, path, rebuild=True),
    "decomposed": lambda exported, path, example: saved(exported.run_decompositions({}), path),
    "unflattened": lambda exported, path, example: torch.export.unflatten(exported),
    "reexported": lambda exported, path, example: rowdelta.load(
        rowdelta.export(rowdelta.load(exported), example)
    ),
    "weightless": lambda exported, path, example: saved(exported, path),
}
IMPOSSIBLE = [("quantized", "rebuilt"), ("fused", "weightless")]  # a training kernel needs memory
CASES = [(kind, stage) for kind in KINDS for stage in STAGES if (kind, stage) not in IMPOSSIBLE]


@pytest.mark.host_only("FBGEMM's kernels are for the CPU, and each kind has tests on a device")
@pytest.mark.parametrize(("name", "stage"), CASES)
def test_kind(name, stage, tmp_path):
    kind = KINDS[name]
    trainer, example = kind.make(), (kind.request(0)[0],)
    with torch.device("meta" if stage == "weightless" else "cpu"):
        untrained = kind.make()
    exported = rowdelta.export(kind.convert(untrained), example, method=kind.method)
    program = STAGES[stage](exported, tmp_path / "m.pt2", example)
    tracker = rowdelta.tracker_of(program) or rowdelta.track(program)

    with rowdelta.Publisher(rowdelta.track(trainer), tmp_path / "log") as publisher:
        publisher.publish()
        train(trainer, torch.optim.SGD(trainer.parameters(), 0.01), kind.request(1)[0])
        publisher.publish()
    rowdelta.Replica(program, tmp_path / "log").sync()
    rowdelta.tracker_of(trainer).detach()
    oracle = kind.convert(copy.deepcopy(trainer)) if name == "quantized" else trainer
    for seed in (1, 3):
        expected = getattr(oracle, kind.method)(kind.request(seed)[0])
        features, bags = kind.request(seed)
        torch.testing.assert_close(program(features), expected)
        assert read(tracker) == looked_up(tables_at(kind.path), bags)


class TakesBatch(Small):
    def forward(self, batch):
        return super().forward(batch.sparse_features)


@pytest.mark.host_only("FBGEMM's kernels are for the CPU")
def test_a_fused_model_refuses_per_feature_batch_sizes_in_a_batch_that_is_new_to_torch():
    batch_type = pytest.importorskip("torchrec.datasets.utils").Batch
    if batch_type in pytree.SUPPORTED_NODES:  # export registers it again
        pytree._deregister_pytree_node(batch_type)
    batch = batch_type(torch.ones(4, 1), per_feature(0)[0], torch.ones(4))
    with pytest.raises(rowdelta.ExportError, match="a fused collection ignores per-feature"):
        rowdelta.export(fused(TakesBatch()), (batch,))
