"""A trainer that remembers every state it has published."""

import torch

import rowdelta
from rowdelta.log.read.downloads import download
from rowdelta.log.storage.log import Log
from tests.support.models.batches import kjt, random_bags
from tests.support.models.recommenders import Small
from tests.support.oracles import same_state, state, train


class Trainer:
    def __init__(self, url, mode="id_only", model=None, skip=(), **options):
        self.model = model or Small()
        self.tracker = rowdelta.track(self.model, mode, skip=skip)
        self.optimizer = torch.optim.Adagrad(self.model.parameters(), 0.1)
        self.publisher = rowdelta.Publisher(self.tracker, url, **{"backoff": 0, **options})
        self.states, self.steps = {}, 0

    def train(self):
        self.steps += 1
        train(self.model, self.optimizer, kjt(random_bags(self.steps)))

    def publish(self, times=1, **options):
        for _ in range(times):
            self.train()
            seq = self.publish_as_is(**options)
        return seq

    def publish_as_is(self, **options):
        seq = self.publisher.publish(**options)
        self.publisher.flush()
        self.states[seq] = state(self.model)
        return seq

    def restarted(self, url, seq=None, **options):
        """Another trainer that resumes, with the weights of a seq or with those of now."""
        model = Small()
        model.load_state_dict(state(self.model) if seq is None else self.states[seq])
        trainer = Trainer(url, model=model, **{"resume": True, **options})
        trainer.steps = self.steps
        return trainer

    def weight(self, fqn):
        """A table's tensor, by a way that no tracker can see."""
        return self.model.get_parameter(f"{fqn}.weight").data

    def is_served_by(self, replica):
        return same_state(replica.target, self.states[replica.position.seq])


def synced(url, model=None, **options):
    replica = rowdelta.Replica(model or Small(), url, **options)
    replica.sync()
    return replica


def shipped(url, seq):
    """The ids that a commit has of each table, and the names of its dense tensors."""
    log, ids, dense = Log.at(url), {}, set()
    for file in next(download(log, [log.record(seq)])):
        dense.update(file.dense)
        for fqn, rows in file.tables.items():
            ids[fqn] = sorted({*ids.get(fqn, ()), *rows.ids.tolist()})
    return ids, dense


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def treat_as_large(monkeypatch):
    """A publish compares a slice and a small sample of each table, as it does in a large model."""
    monkeypatch.setattr("rowdelta.publisher.diff.untracked_writes._SLICE_VALUES", 1)
    monkeypatch.setattr("rowdelta.tracking.spot_check.SAMPLE_ROWS", 4)
    monkeypatch.setattr("rowdelta.tracking.spot_check._random_numbers", lambda seed: 30)
