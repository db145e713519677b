"""No work grows with the square of the number of tables. It is counted in lines, never timed."""

import collections
import contextlib
import copy
import pickle
import sys
import threading
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection

import rowdelta
from tests.support.models.batches import kjt
from tests.support.models.recommenders import bag
from tests.support.oracles import read, same_state, state

pytestmark = pytest.mark.host_only("it counts Python's work, which is the same on any device")

PACKAGE = str(Path(rowdelta.__file__).parent)
FEW, MANY = 10, 40
ROWS = 2048  # enough for the watch over large deltas


class OneCollection(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.names = [f"t{i}" for i in range(count)]
        self.tables = self.make([bag(name, [name], ROWS, 2) for name in self.names])

    def make(self, configs):
        return EmbeddingBagCollection(configs)

    def forward(self):
        return self.tables(kjt({name: [[1, 2]] for name in self.names})).values().sum()


class Subclassed(OneCollection):
    class Tables(EmbeddingBagCollection):
        def forward(self, features):
            return super().forward(features)

    def make(self, configs):
        return self.Tables(configs)


class Collections(OneCollection):
    def make(self, configs):
        return nn.ModuleDict({config.name: EmbeddingBagCollection([config]) for config in configs})

    def forward(self):
        return sum(ebc(kjt({name: [[1, 2]]})).values().sum() for name, ebc in self.tables.items())


class Plain(OneCollection):
    def make(self, configs):
        return nn.ModuleList(nn.Embedding(ROWS, 2) for _ in configs)

    def forward(self):
        return sum(table(torch.tensor([1, 2])).sum() for table in self.tables)


class Tied(Plain):
    def make(self, configs):
        tables = super().make(configs)
        for table in tables:
            table.weight = tables[0].weight
        return tables


@contextlib.contextmanager
def counted_lines():
    """How many lines each of rowdelta's functions runs, here and in the threads that start."""
    counts = collections.Counter()

    def on_line(frame, *_):
        counts[frame.f_code] += 1
        return on_line

    def on_call(frame, *_):
        return on_line if frame.f_code.co_filename.startswith(PACKAGE) else None

    before = sys.gettrace(), threading.gettrace()
    sys.settrace(on_call), threading.settrace(on_call)
    try:
        yield counts
    finally:
        sys.settrace(before[0]), threading.settrace(before[1])


def assert_linear(few, many):
    """A square makes a function run 16 times as many lines, and at least one for each pair."""
    assert few and many
    too_steep = {
        f"{Path(code.co_filename).name}: {code.co_qualname}": (few[code], lines)
        for code, lines in many.items()
        if lines >= MANY * MANY and lines > 7 * few[code]
    }
    assert too_steep == {}


def life(model, log):
    """All that a trainer and its replicas do, each at least twice if the first time differs."""
    initial, target, applied = state(model), copy.deepcopy(model), copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    one_each = [torch.optim.SGD([parameter], 0.1) for parameter in model.parameters()]
    with counted_lines() as counts:
        tracker = rowdelta.track(model, "embedding")
        with rowdelta.Publisher(tracker, log) as publisher:
            replica = rowdelta.Replica(target, log)
            publisher.publish(), publisher.flush(), replica.sync()
            for optimizers in ([optimizer], [optimizer], one_each):
                model().backward()
                for each in optimizers:
                    each.step()
                publisher.publish(), publisher.flush(), replica.sync()
        for fqn in tracker.fqn_to_feature_names():
            tracker.mark(fqn, [3])
        delta = tracker.get_delta()
        rowdelta.apply_delta(applied, delta)
        tracker.detach()
    assert [rows.ids.tolist() for rows in delta.tables.values()] == [[1, 2, 3]] * len(model.names)
    assert same_state(model, target) and same_state(model, applied)
    assert not same_state(model, initial)
    return counts


@pytest.mark.parametrize("kind", [OneCollection, Subclassed, Collections, Plain, Tied])
def test_a_trainer_and_its_replica(kind, tmp_path):
    assert_linear(life(kind(FEW), tmp_path / "few"), life(kind(MANY), tmp_path / "many"))


def steps_of_a_worker(model):
    tracker = rowdelta.track(model)
    sent = pickle.loads(ForkingPickler.dumps(model))  # as a spawned process gets it
    for parameter in sent.parameters():
        parameter.grad = torch.zeros_like(parameter).index_fill(0, torch.tensor(5), 1)
    optimizer = torch.optim.SGD(sent.parameters(), 0.1)
    with counted_lines() as counts:
        optimizer.step(), optimizer.step()
    assert list(read(tracker).values()) == [[5]] * len(model.names)
    tracker.detach()
    return counts


def test_a_worker_with_many_modules():
    assert_linear(steps_of_a_worker(Plain(FEW)), steps_of_a_worker(Plain(MANY)))
