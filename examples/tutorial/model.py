"""A small click model, and made-up traffic for it. Nothing here knows of rowdelta."""

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

USERS, MOVIES, DIM = 20_000, 50_000, 16


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        users = EmbeddingBagConfig(USERS, DIM, "users", feature_names=["user"])
        movies = EmbeddingBagConfig(MOVIES, DIM, "movies", feature_names=["movie"])
        self.tables = EmbeddingBagCollection([users, movies])
        self.head = nn.Linear(2 * DIM, 1)

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        return self.head(self.tables(features).values()).squeeze(1)


def next_batch(size: int = 64) -> tuple[KeyedJaggedTensor, torch.Tensor]:
    """Any users, and a hundred popular movies. Users click on those with an even id."""
    users, movies = torch.randint(USERS, (size,)), torch.randint(100, (size,))
    lengths = torch.ones(2 * size, dtype=torch.int64)
    features = KeyedJaggedTensor(["user", "movie"], torch.cat([users, movies]), lengths=lengths)
    return features, (movies % 2 == 0).float()
