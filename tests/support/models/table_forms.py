"""Models that read their tables in every way that a program can, for replicas that convert them."""

import functools
from typing import NamedTuple

import torch
from torch import nn

import rowdelta
from tests.support.models import collisions
from tests.support.models.batches import DIM, ROWS, kjt, random_bags
from tests.support.models.recommenders import MODELS
from tests.support.oracles import train


class Plain(nn.Module):
    """Torch's own modules: padding, weights, max pooling, a tie, and ids that come from a table."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(ROWS, DIM, padding_idx=0)
        self.again = nn.Embedding(ROWS, DIM)
        self.again.weight = self.words.weight
        self.mean = nn.EmbeddingBag(ROWS, DIM, mode="mean", padding_idx=1)
        self.sum = nn.EmbeddingBag(ROWS, 2 * DIM, mode="sum")
        self.max = nn.EmbeddingBag(ROWS, DIM, mode="max")
        self.codes = nn.Embedding(ROWS, DIM)

    def forward(self, ids, weights):
        words = self.words(ids) + self.again(ids.flip(1))
        codes = self.codes((words[:, 0, 0] > 100).long() + ids[:, 0])
        bags = [self.mean(ids), self.sum(ids, per_sample_weights=weights), self.max(ids)]
        return torch.cat([words.sum(1), codes, *bags], dim=1)


def plain_inputs(seed, batch=4):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(ROWS // 4, (batch, 3), generator=generator, device="cpu")
    weights = torch.rand(batch, 3, generator=generator, device="cpu")
    return ids.to(torch.get_default_device()), weights.to(torch.get_default_device())


def ranking_inputs(seed, batch=4):
    return torch.full((batch, 2), seed / 9), kjt(random_bags(seed, batch))


def managed_inputs(seed, batch=4):
    return (collisions.features(collisions.traffic(seed)[:batch]),)


class Form(NamedTuple):
    build: object
    inputs: object


FORMS = {
    **{name: Form(MODELS[name], ranking_inputs) for name in ("dlrm", "sequence", "processed")},
    "plain": Form(Plain, plain_inputs),
    "managed": Form(collisions.Managed, managed_inputs),
    "managed sequence": Form(lambda: collisions.Managed(pooled=False), managed_inputs),
}


@functools.cache
def program_for(name):
    build, inputs = FORMS[name]
    return rowdelta.export(build().eval(), inputs(0))


class FormTrainer:
    def __init__(self, name, url):
        build, self.inputs = FORMS[name]
        self.model, self.steps = build(), 0
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        tracker = rowdelta.track(self.model)
        self.publisher = rowdelta.Publisher(tracker, url, program=program_for(name))
        self.publish()

    def publish(self):
        for _ in range(2):
            self.steps += 1
            train(self.model.train(), self.optimizer, *self.inputs(self.steps))
        self.model.eval()
        seq = self.publisher.publish()
        self.publisher.flush()
        return seq
