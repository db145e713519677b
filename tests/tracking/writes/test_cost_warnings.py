"""The warnings of deltas that lookups do not explain, and of consumers that nobody reads.

Any RowDeltaWarning that a test does not expect is an error.
"""

import copy

import pytest
import torch
from torch import nn, optim
from torchrec import EmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

import rowdelta
from tests.support.devices.costs import costs
from tests.support.models.batches import kjt
from tests.support.models.recommenders import bag
from tests.support.oracles import read, same_state

ROWS = 2048
TERMS = {
    "l2": lambda weight, rows: 1e-3 * weight.square().sum(),
    "l1": lambda weight, rows: 1e-3 * weight.abs().sum(),
    "softmax": lambda weight, rows: (rows @ weight.T).logsumexp(1).sum(),
    "none": lambda weight, rows: 0,
}


class Trainer:
    def __init__(self, rows=ROWS, optimizer=optim.SGD, **tracking):
        torch.manual_seed(0)
        self.model = nn.ModuleDict({"movie": nn.Embedding(rows, 2), "tiny": nn.Embedding(9, 2)})
        self.table, self.tracker = self.model["movie"], rowdelta.track(self.model, **tracking)
        self.optimizer = optimizer(self.model.parameters(), lr=0.1)

    def backward(self, ids=(1, 2), term="none"):
        rows = self.table(torch.tensor(list(ids)))
        (rows.sum() + TERMS[term](self.table.weight, rows)).backward()

    def step(self, ids=(1, 2), term="none"):
        self.optimizer.zero_grad()
        self.backward(ids, term)
        self.optimizer.step()

    def num_read(self):
        return len(read(self.tracker)["movie"])


def once(pattern, caught):
    (message,) = [str(w.message) for w in caught if w.category is rowdelta.RowDeltaWarning]
    assert all(part in message for part in pattern.split("...")), message


@pytest.mark.parametrize(
    ("term", "optimizer"), [("l2", optim.Adagrad), ("l1", optim.SGD), ("softmax", optim.RMSprop)]
)
def test_a_loss_that_reads_the_whole_table(term, optimizer):
    trainer = Trainer(optimizer=optimizer)
    trainer.step([7] * ROWS)  # many lookups, from before the term was added
    assert trainer.num_read() == 1
    with pytest.warns(rowdelta.RowDeltaWarning) as caught:
        for _ in range(4):
            trainer.step(term=term)
            assert trainer.num_read() == ROWS
    once("'movie'...2,048 of its 2,048 rows...only 4 ids...L2...regularize only", caught)


def test_a_publisher_warns_although_its_steps_together_look_up_more_ids_than_there_are(tmp_path):
    trainer = Trainer(consumers=[])
    replica = rowdelta.Replica(copy.deepcopy(trainer.model), tmp_path)
    with rowdelta.Publisher(trainer.tracker, tmp_path) as publisher:
        publisher.publish()
        for _ in range(8):
            trainer.step([7] * 300, "l2")
        with pytest.raises(rowdelta.RowDeltaWarning, match="only 600 ids"):
            publisher.publish()
        publisher.publish()  # as an error, the warning has cost no row
    replica.sync()
    assert same_state(trainer.model, replica.target)


def test_the_table_at_fault_is_named_among_others():
    model = EmbeddingBagCollection([bag(name, [name, name * 2], ROWS, 2) for name in "abcd"])
    tracker = rowdelta.track(model, skip=["a"])
    bags = {name: [[1]] for name in ["a", "aa", "b", "c", "cc", "d", "dd"]}
    loss = model(kjt({**bags, "bb": [range(ROWS)]})).values().sum()
    (loss + sum(model.embedding_bags[name].weight.square().sum() for name in "acd")).backward()
    optim.SGD(model.parameters(), 0.1).step()
    with pytest.warns(rowdelta.RowDeltaWarning) as caught:
        tracker.get_delta()
    once("'embedding_bags.c' (like 1 more)...only 2 ids", caught)


def test_large_deltas_that_lookups_explain():
    trainer, everything = Trainer(), range(ROWS)
    for ids in (everything, [1], [2], [3], [4], [5]):  # one batch that is larger than the rest
        trainer.step(ids)
    assert trainer.num_read() == ROWS

    trainer.backward(everything)  # a read before the step
    trainer.num_read(), trainer.optimizer.step()
    assert trainer.num_read() == ROWS

    trainer.optimizer.zero_grad()  # accumulated gradients, and a second step with them
    for start in range(0, ROWS, 256):
        trainer.backward(range(start, start + 256))
    trainer.optimizer.step(), trainer.optimizer.step()
    assert trainer.num_read() == ROWS

    trainer.step(), trainer.tracker.mark("movie")
    assert trainer.num_read() == ROWS

    hidden = Trainer()
    with hidden.tracker.paused():
        hidden.step(everything)
    assert hidden.num_read() == ROWS


def test_a_table_that_is_looked_up_under_its_other_name():
    model = nn.ModuleList([nn.Embedding(ROWS, 2), nn.Embedding(ROWS, 2)])
    model[1].weight = model[0].weight
    tracker = rowdelta.track(model)
    model[1](torch.arange(ROWS)).sum().backward()
    optim.SGD(model.parameters(), 0.1).step()
    assert tracker.get_delta().num_rows == 2 * ROWS


def test_other_ranks_may_have_looked_the_rows_up(monkeypatch):
    trainer = Trainer()
    trainer.backward(range(ROWS // 8))
    trainer.table.weight.grad.fill_(1)  # as an all-reduce over eight such batches leaves it
    trainer.optimizer.step()
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 8)
    assert trainer.num_read() == ROWS


def test_a_small_table_and_a_cause_with_its_own_warning():
    small = Trainer(rows=ROWS - 1)
    small.step(term="l2")
    assert small.num_read() == ROWS - 1

    decaying = Trainer(optimizer=optim.AdamW)
    with pytest.warns(rowdelta.RowDeltaWarning) as caught:
        for _ in range(4):
            decaying.step(term="l2")
            assert decaying.num_read() == ROWS
    once("weight_decay", caught)


def test_a_write_that_recurs():
    trainer = Trainer()

    def clamp_and_read(marked=False):
        trainer.step()
        if marked:
            trainer.table.weight.data[[1, 2]] *= 0.5
            trainer.tracker.mark("movie", [1, 2])
        else:
            trainer.table.weight.detach().clamp_(-9, 9)
        assert trainer.num_read() == (2 if marked else ROWS)
        assert trainer.num_read() == 0

    for marked in (False, False, True, False, False):
        clamp_and_read(marked)
    with pytest.warns(rowdelta.RowDeltaWarning) as caught:
        clamp_and_read(), clamp_and_read()
    once("'movie'...clamp_...tracker.mark", caught)


@pytest.mark.device_only
def test_looking_for_a_cause_never_makes_a_step_wait(device):
    trainer = Trainer()
    trainer.backward(term="l2")
    with costs(device) as stepping:
        trainer.optimizer.step()
    with pytest.warns(rowdelta.RowDeltaWarning, match="L2"), costs(device) as reading:
        trainer.tracker.get_unique_ids()
    assert stepping.syncs == 0 and reading.syncs <= 2, (stepping.sync_sites, reading.sync_sites)


@pytest.mark.parametrize("mode", ["embedding", "momentum_diff"])
def test_a_consumer_that_is_left_unread(mode):
    trainer = Trainer(optimizer=optim.Adagrad, mode=mode)
    for _ in range(2):  # one that is read in time may hold all it likes
        for _ in range(10):
            trainer.step(range(ROWS))
        assert trainer.num_read() == ROWS
    for _ in range(12):  # and one that holds little may wait
        trainer.step(range(ROWS // 4 - 1))
    with pytest.warns(rowdelta.RowDeltaWarning) as caught:
        trainer.step(range(600)), trainer.step(range(ROWS))
    once("consumer 'default'...'movie'...13 updates...600 of its 2,048 rows...clear", caught)
    assert trainer.num_read() == ROWS


def test_the_default_consumer_beside_a_publisher(tmp_path):
    trainer = Trainer(mode="embedding")
    with (
        rowdelta.Publisher(trainer.tracker, tmp_path) as publisher,
        pytest.warns(rowdelta.RowDeltaWarning) as caught,
    ):
        for _ in range(4):
            trainer.step(range(ROWS)), publisher.publish()
    once("consumer 'default'...3 updates...consumers=[]", caught)


@pytest.mark.host_only("FBGEMM's training kernels are for the CPU")
def test_an_unread_consumer_of_a_fused_kernel_and_its_small_neighbour():
    configs = [bag("small", ["small"], ROWS, 4), bag("large", ["large"], 11 * ROWS, 4)]
    model = FusedEmbeddingBagCollection(configs, optim.SGD, {"lr": 0.1})
    tracker = rowdelta.track(model, "embedding")
    for _ in range(12):
        model(kjt({"small": [range(ROWS)], "large": [[1]]})).values().sum().backward()
    with pytest.warns(rowdelta.RowDeltaWarning) as caught:
        model(kjt({"small": [[1]], "large": [range(3 * ROWS)]})).values().sum().backward()
    once("'embedding_bags.large'...6,144 of its 22,528 rows", caught)
    assert tracker.get_delta().num_rows == 4 * ROWS
