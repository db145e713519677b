"""Trainers that put a program in their log, and models that take over from one another."""

import functools

import torch
from torch import nn
from torchrec import EmbeddingBagCollection

import rowdelta
from tests.support.models.batches import DIM, kjt, random_bags
from tests.support.models.recommenders import Small, bag
from tests.support.models.trainer import Trainer


def batch():
    return kjt(random_bags(0))


class Narrow(nn.Module):
    """What Small was before it got more features and more rows."""

    def __init__(self):
        super().__init__()
        self.ebc = EmbeddingBagCollection([bag("user", ["user"])])
        self.head = nn.Linear(DIM, 1)

    def forward(self, features):
        return self.head(self.ebc(features).values())


class Squashed(Small):
    """Other layers over the same weights."""

    def forward(self, features):
        return super().forward(features).sigmoid()


@torch.library.custom_op("rowdelta_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)


class Custom(Small):
    """It calls an op of the user's own."""

    def forward(self, features):
        return doubled(super().forward(features))


@functools.cache
def program_of(kind, *args):
    return rowdelta.export(kind(*args), (batch(),))


def trainer_of(kind, url, state=None, **options):
    model = kind()
    if state is not None:
        model.load_state_dict(state)
    return Trainer(url, model=model, program=program_of(kind), **options)


def successor(trainer, kind, url):
    """A trainer that resumes the log with the program of ``kind``, and knows all its states."""
    new = trainer_of(kind, url, trainer.model.state_dict(), resume=True)
    new.states, new.steps = trainer.states, trainer.steps
    return new


def serves(replica, trainer):
    return torch.allclose(replica(batch()), trainer.model(batch()), atol=1e-6)
