"""No update is lost. The oracle is a diff of the weights."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad

import rowdelta
from tests.support.models.batches import ROWS, kjt, one, random_bags
from tests.support.models.recommenders import ITEM, USER, Small
from tests.support.oracles import read, same_state, state, train
from tests.support.processes import run_ranks

quiet = pytest.mark.filterwarnings("ignore::rowdelta.RowDeltaWarning")


class Drifting(optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.mul_(0.99)


def in_backward(model):
    _apply_optimizer_in_backward(optim.Adagrad, model.ebc.parameters(), {"lr": 0.01})
    return [optim.SGD(model.head.parameters(), 0.01)]


def sparse(make):
    def build(model):
        for table in model.ebc.embedding_bags.values():
            table.sparse = True
        return [make(list(model.ebc.parameters())), optim.SGD(model.head.parameters(), 0.01)]

    return build


def keyed(model):
    parameters = dict(model.named_parameters())
    return [CombinedOptimizer([KeyedOptimizerWrapper(parameters, optim.Adagrad)])]


def plain(cls, **kwargs):
    return lambda model: [cls(model.parameters(), lr=0.01, **kwargs)]


OPTIMIZERS = {
    "sgd": plain(optim.SGD),
    "adagrad": plain(optim.Adagrad, initial_accumulator_value=0.1),
    "rowwise": lambda m: [RowWiseAdagrad(m.ebc.parameters()), optim.SGD(m.head.parameters(), 0.01)],
    "in_backward": in_backward,
    "keyed": keyed,
    "two": lambda m: [optim.SGD(m.parameters(), 0.01), optim.Adagrad(m.ebc.parameters())],
    "sparse_adam": sparse(optim.SparseAdam),
    "rmsprop": plain(optim.RMSprop),
    "momentum": plain(optim.SGD, momentum=0.9, nesterov=True),
    "sparse_momentum": sparse(lambda tables: optim.SGD(tables, 0.01, momentum=0.5)),
    "adam": plain(optim.Adam),
    "adamw": plain(optim.AdamW),
    "radam": plain(optim.RAdam),
    "unknown": plain(Drifting),
}
TIGHT = list(OPTIMIZERS)[:8]
seeds = st.integers(0, 10**6)


class Training(RuleBasedStateMachine):
    """Forward, backward, step, zero_grad, load and read, in any order."""

    moved = 0

    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.name, self.model = name, Small()
        self.replica, self.optimizers = copy.deepcopy(self.model), OPTIMIZERS[name](self.model)
        self.outputs = []  # with the rows that each looked up
        self.allowed, self.with_gradient = set(), set()

    @initialize(mode=st.sampled_from(["id_only", "embedding"]))
    def start(self, mode):
        self.tracker = rowdelta.track(self.model, mode)

    @rule(seed=seeds, on_table=st.booleans())
    def forward(self, seed, on_table):
        bags = random_bags(seed, batch=2, most=2)
        rows = {(USER if f == "user" else ITEM, i) for f in bags for ids in bags[f] for i in ids}
        loss = self.model.ebc(kjt(bags)).values().sub(1).square().sum()
        if on_table and not self.name.startswith("sparse"):
            loss = loss + self.model.ebc.embedding_bags["user"].weight[seed % ROWS].sum()
            rows.add((USER, seed % ROWS))
        self.outputs.append((loss, rows))
        self.allowed |= rows

    @precondition(lambda self: self.outputs)
    @rule(index=st.integers(0, 3))
    def backward(self, index):
        loss, rows = self.outputs.pop(index % len(self.outputs))
        loss.backward()
        self.with_gradient |= rows

    @rule(seed=seeds, index=st.integers(0, 1))
    def train(self, seed, index):
        self.forward(seed, False)
        self.backward(-1)
        self.step(index)

    @rule(index=st.integers(0, 1))
    def step(self, index):
        self.optimizers[index % len(self.optimizers)].step()

    @rule(to_none=st.booleans())
    def zero_grad(self, to_none):
        self.model.zero_grad(to_none or self.name.startswith("sparse"))
        self.with_gradient = set()

    @rule(seed=st.integers(0, 5))
    def load(self, seed):
        if seed == 0:
            self.model.load_state_dict(Small().state_dict())
            self.allowed |= {(fqn, row) for fqn in (USER, ITEM) for row in range(ROWS)}

    @rule()
    def read(self):
        before = state(self.replica)
        if self.tracker.mode == "embedding":
            for fqn, rows in self.tracker.get_unique(peek=True).items():
                assert torch.equal(rows.states, before[f"{fqn}.weight"][rows.ids])
        delta = self.tracker.get_delta()
        rowdelta.apply_delta(self.replica, delta)
        assert same_state(self.replica, self.model)
        Training.moved += not torch.equal(
            before[f"{ITEM}.weight"], state(self.model)[f"{ITEM}.weight"]
        )
        if self.name in TIGHT:
            sent = {(fqn, row) for fqn, rows in delta.tables.items() for row in rows.ids.tolist()}
            assert sent <= self.allowed
        self.allowed = self.with_gradient.union(*(rows for _, rows in self.outputs))

    def teardown(self):
        if hasattr(self, "tracker"):
            self.read()
            self.tracker.detach()


@quiet
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_replica_ends_identical(name, is_thorough):
    Training.moved = 0
    runs = 15 if is_thorough else 8
    options = settings(max_examples=runs, stateful_step_count=25, derandomize=True, deadline=None)
    run_state_machine_as_test(lambda: Training(name), settings=options)
    assert Training.moved > 5


def test_a_read_between_forward_and_backward_gets_the_rows_again():
    tracker = rowdelta.track(model := Small())
    output = model(one([3]))
    assert read(tracker)[USER] == [3]
    output.sum().backward()
    optim.SGD(model.parameters(), 0.1).step()
    assert read(tracker)[USER] == [3]


@pytest.mark.parametrize(
    ("name", "words"),
    [("adam", "Adam's momentum"), ("adamw", "AdamW with weight_decay"), ("unknown", "Drifting is")],
)
def test_one_warning_names_the_optimizer_its_cost_and_the_alternative(name, words):
    rowdelta.track(model := Small())
    (optimizer,) = OPTIMIZERS[name](model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed in range(3):
            train(model, optimizer, kjt(random_bags(seed)))
    (message,) = [str(w.message) for w in caught if w.category is rowdelta.RowDeltaWarning]
    assert words in message and "each delta holds" in message and "RowWiseAdagrad" in message


def test_adam_on_the_dense_layers_alone_is_no_cause_for_a_warning():
    tracker = rowdelta.track(model := Small())
    train(model, optim.AdamW(model.head.parameters()), one([1]))
    assert read(tracker)[USER] == [1]


def test_closures_and_the_optimizers_own_hooks():
    replica, tracker = copy.deepcopy(model := Small()), rowdelta.track(model)
    optimizer, table = optim.SGD(model.parameters(), 0.1), model.ebc.embedding_bags["user"]
    with tracker.paused():
        optimizer.step(lambda: model(one([1])).sum().backward())
    assert read(tracker, peek=True)[USER] == [1]

    def add_noise(*_):
        table.weight.grad[9] = 1

    optimizer.register_step_pre_hook(add_noise)
    optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
    train(model, optimizer, one([2]))
    assert read(tracker, peek=True)[USER] == [1, 2, 9]
    rowdelta.apply_delta(replica, tracker.get_delta())
    assert same_state(replica, model)


def test_loading_one_table_marks_only_that_table():
    tracker = rowdelta.track(model := Small())
    model.load_state_dict({f"{USER}.weight": torch.ones(ROWS, 8)}, strict=False)
    assert read(tracker) == {USER: list(range(ROWS)), ITEM: []}
    model.ebc.embedding_bags["item"].load_state_dict({"weight": torch.ones(ROWS, 8)})
    assert read(tracker) == {USER: [], ITEM: list(range(ROWS))}


def data_parallel_ranks(rank):
    for order in ("track first", "wrap first", "wrap a parent"):
        torch.manual_seed(0)
        replica = copy.deepcopy(model := Small())
        if order == "wrap first":
            tracker = rowdelta.track(wrapped := DistributedDataParallel(model))
        else:
            tracker = rowdelta.track(model)
            wrapped = DistributedDataParallel(
                model if order == "track first" else nn.Sequential(model)
            )
        optimizer = optim.Adagrad(model.parameters())
        for step in range(3):
            with torch.no_grad():
                wrapped(one(item=[40 + rank]))
            train(wrapped, optimizer, one([2 * step + rank]))
            train(wrapped, optimizer, one([10 + rank]))
            assert read(tracker, peek=True) == {
                USER: [2 * step, 2 * step + 1, 10, 11],
                ITEM: [40 + rank],
            }, order
            rowdelta.apply_delta(replica, tracker.get_delta())
            assert same_state(replica, model)
        dist.barrier()


def test_distributed_data_parallel(tmp_path):
    run_ranks(data_parallel_ranks, tmp_path)


@pytest.mark.host_only("the process group is gloo")
@pytest.mark.parametrize("compiled", [False, True])
def test_what_the_user_hides_from_ddp_stays_hidden(compiled, one_rank):
    class Private(Small):
        _ddp_params_and_buffers_to_ignore = ("head.bias",)

    model = Private()
    tracker = rowdelta.track(torch.compile(model) if compiled else model)
    assert "head.bias" in DistributedDataParallel(model).parameters_to_ignore
    tracker.detach()
    assert DistributedDataParallel(model).parameters_to_ignore == {"head.bias"}
