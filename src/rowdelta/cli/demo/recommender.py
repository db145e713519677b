"""The demo's model, and its batches."""

import collections
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

from rowdelta.cli.demo.ratings import Ratings

DIM, HISTORY = 32, 10
FEATURES = ["user", "item", "history"]


class Recommender(nn.Module):
    """Predicts whether a user will like an item, given the items that they rated last."""

    def __init__(self, users: int, items: int, managed: bool = False) -> None:
        super().__init__()
        small = {"embedding_dim": DIM, "weight_init_min": -0.01, "weight_init_max": 0.01}
        user = EmbeddingBagConfig(users, name="user", **small)
        item = EmbeddingBagConfig(
            items, name="item", feature_names=FEATURES[1:], pooling=PoolingType.MEAN, **small
        )
        self.users = EmbeddingBagCollection([user])
        self.items = EmbeddingBagCollection([item])
        self.managed = managed
        if managed:
            policy = mc_modules.DistanceLFU_EvictionPolicy()
            id_map = mc_modules.MCHManagedCollisionModule(items, torch.device("cpu"), policy, 2)
            maps = mc_modules.ManagedCollisionCollection({"item": id_map}, [item])
            self.items = ManagedCollisionEmbeddingBagCollection(self.items, maps)
        self.head = nn.Linear(3 * DIM, 1)

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        user, items = self.users(features)["user"], self.items(features)
        items = items[0] if self.managed else items
        item, history = items["item"], items["history"]
        affinity = ((user + history) * item).sum(dim=1)
        return affinity + self.head(torch.cat([user, item, history], dim=1)).squeeze(1)


class RatingStream:
    """Ratings as training examples. Users, and items unless ``raw_items``, are numbered densely."""

    def __init__(self, ratings: Ratings, raw_items: bool = False) -> None:
        users, self._users = np.unique(ratings.users, return_inverse=True)
        items, dense_items = np.unique(ratings.items, return_inverse=True)
        self.num_users, self.num_items = len(users), len(items)
        self._items = ratings.items if raw_items else dense_items
        # Liked means above the mean rating: 4 stars or more in MovieLens.
        self._labels = torch.tensor(ratings.ratings > ratings.ratings.mean(), dtype=torch.float32)
        recent: dict[int, collections.deque[int]]
        recent = collections.defaultdict(lambda: collections.deque(maxlen=HISTORY))
        self._histories = []
        for user, item in zip(self._users.tolist(), self._items.tolist(), strict=True):
            self._histories.append(tuple(recent[user]))
            recent[user].append(item)

    def __len__(self) -> int:
        return len(self._labels)

    def batch(self, events: slice) -> tuple[KeyedJaggedTensor, Tensor]:
        histories = self._histories[events]
        history = np.array([item for items in histories for item in items], np.int64)
        values = np.concatenate([self._users[events], self._items[events], history])
        lengths = torch.tensor([1] * 2 * len(histories) + [len(items) for items in histories])
        features = KeyedJaggedTensor(FEATURES, torch.from_numpy(values), lengths=lengths)
        return features, self._labels[events]

    def slices(self, batch_size: int, ranks: int = 1) -> Iterator[slice]:
        """Yield the batches in time order. Each splits evenly over ``ranks``."""
        for start in range(0, len(self), batch_size):
            if size := min(batch_size, len(self) - start) // ranks * ranks:
                yield slice(start, start + size)
