"""Keep a FAISS index of an item tower exact while a two-tower model trains. Needs faiss-cpu.

The indexer follows only the item tower, so it never downloads the users' table. It encodes again
just the items whose rows a commit has changed, and all of them if the tower's layers have changed.
"""

import tempfile
import threading

import faiss
import numpy as np
import torch
from torch import nn

import rowdelta

USERS, ITEMS, DIM = 20_000, 5_000, 16


class Tower(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.table = nn.Embedding(rows, DIM)
        self.layer = nn.Linear(DIM, DIM)

    def forward(self, ids):
        return nn.functional.normalize(self.layer(self.table(ids)))


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item = Tower(USERS), Tower(ITEMS)

    def forward(self, users, items):
        return self.user(users) @ self.item(items).T


class ItemIndex:
    """Call ``replica.sync()``, or ``replica.follow()`` to keep it fresh in the background."""

    def __init__(self, url):
        self.encoded = 0
        self.replica = rowdelta.Replica(
            Tower(ITEMS), url, rename={"item.": ""}, subset=True, on_commit=self._update
        )
        self._index = faiss.IndexIDMap2(faiss.IndexFlatIP(DIM))
        self._lock = threading.Lock()  # FAISS cannot search while it is being changed

    def search(self, queries, count):
        """The scores and the ids of the best items for each query."""
        with self._lock:
            return self._index.search(queries.numpy(), count)

    def _update(self, delta):
        if not delta.is_last:  # the replica holds all of a snapshot already
            return
        everything = delta.is_snapshot or delta.dense
        ids = torch.arange(ITEMS) if everything else delta.tables["table"].ids
        with torch.inference_mode():
            vectors = self.replica(ids)
        with self._lock:
            self._index.remove_ids(ids.numpy())
            self._index.add_with_ids(vectors.numpy(), ids.numpy())
        self.encoded += len(ids)


def train(model, optimizer):
    users = torch.randint(USERS, (64,))
    model.zero_grad()
    nn.functional.cross_entropy(model(users, users % ITEMS), torch.arange(64)).backward()
    optimizer.step()


@torch.no_grad()
def check(index, model):
    """Every item has the score that the trainer gives it."""
    users = torch.arange(8)
    scores, ids = index.search(model.user(users), ITEMS)
    expected = model(users, torch.arange(ITEMS)).numpy()
    assert (np.sort(ids) == np.arange(ITEMS)).all()
    np.testing.assert_allclose(scores, np.take_along_axis(expected, ids, axis=1), atol=1e-5)


def main(url):
    torch.manual_seed(0)
    model, index = TwoTowers(), ItemIndex(url)
    online = torch.optim.Adagrad([model.user.table.weight, model.item.table.weight], lr=0.5)
    full = torch.optim.Adagrad(model.parameters(), lr=0.1)
    with rowdelta.Publisher(rowdelta.track(model), url) as publisher:
        for step in range(1, 21):
            train(model, full if step == 10 else online)
            publisher.publish()
            publisher.flush()
            index.replica.sync()
            check(index, model)
    print(f"exact after each of 20 commits, with {index.encoded:,} of {20 * ITEMS:,} items encoded")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
