"""A small model with a layer of the test's choosing, and one-line ways to publish and serve it."""

import torch
from torch import nn

import rowdelta
from tests.support.oracles import train


class Ranker(nn.Module):
    def __init__(self, middle=None, rows=1000):
        super().__init__()
        self.items, self.head = nn.EmbeddingBag(rows, 8), nn.Linear(8, 1)
        self.middle = middle or nn.Identity()

    def forward(self, ids):
        return self.head(self.middle(self.items(ids)))


def ids():
    return torch.tensor([[501, 502], [503, 504], [505, 506]])


def step(model):
    train(model, torch.optim.SGD(model.parameters(), 0.01), ids())


def publisher_of(model, url, **options):
    return rowdelta.Publisher(rowdelta.tracker_of(model) or rowdelta.track(model), url, **options)


def publish(model, url, **options):
    """One run with one commit. Returns its seq."""
    with publisher_of(model, url, **options) as publisher:
        return publisher.publish()


def opened(url, **options):
    return rowdelta.Replica.open(url, device=torch.get_default_device(), timeout=30, **options)
