"""A trainer, a follower and replicas around one row store, which a test drives step by step."""

import functools

import torch

import rowdelta
from tests.support.models.batches import FEATURES, ROWS, kjt
from tests.support.models.recommenders import Small
from tests.support.rollouts import trainer_of

TINY_CACHE = 1  # it has eight rows, and leaves no table to the replica


def follower_of(url, store, **options):
    from rowdelta.row_store.follower import StoreFollower

    return StoreFollower(url, store.url, **{"delay": 0, **options})


def replica_of(url, store, **options):
    """The URL has a timeout that a busy machine does not reach."""
    defaults = {"cache_bytes": TINY_CACHE, "device": torch.get_default_device()}
    return rowdelta.Replica.open(
        url, row_store=f"{store.url}?socket_timeout=60", **defaults | options
    )


def every_row():
    return kjt({name: [[row] for row in range(ROWS)] for name in FEATURES})


def use_small_blocks(monkeypatch):
    """Spread tables of a few rows over all partitions, write deltas in chunks, and never wait."""
    monkeypatch.setattr("rowdelta.row_store.layout._BLOCK_BYTES", 100)
    monkeypatch.setattr("rowdelta.row_store.follower._BLOCKS_PER_PARTITION", 12)
    monkeypatch.setattr("rowdelta.row_store.partitions._MAX_KEYS", 3)
    monkeypatch.setattr("rowdelta.row_store.client._PAUSE_SECONDS", 0)
    monkeypatch.setattr("rowdelta.replica.remote.syncer._MAX_WAIT_SECONDS", 0)
    monkeypatch.setattr("rowdelta.replica.remote.syncer._FUTILE_SECONDS", 0)


def expire_leases(store):
    for key, node in store.keys("*:leases").items():
        node.client.delete(key)


def generations_in(store):
    return {key.split(b":")[1] for key in store.keys("*")} - {b"{directory}"}


class Deployment:
    """A log with two commits, in a store that has both."""

    def __init__(self, url, store, **options):
        self.url, self.store = url, store
        self.trainer = trainer_of(Small, url, **options)
        self.trainer.publish(2)
        self.follower = follower_of(url, store)
        self.follower.sync()

    @functools.cached_property
    def replica(self):
        return replica_of(self.url, self.store)

    def expected(self, seq, kind=Small):
        model = kind()
        model.load_state_dict(self.trainer.states[seq])
        return model(every_row())

    def serves(self, seq, replica=None, kind=Small):
        """Whether a request for every row gets the trainer's answer as of that seq."""
        replica = replica or self.replica
        answer = replica(every_row())
        assert not torch.allclose(self.expected(1), self.expected(2))
        return replica.position.seq == seq and torch.allclose(
            answer, self.expected(seq, kind), atol=1e-6
        )
