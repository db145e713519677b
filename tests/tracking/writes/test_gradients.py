"""A step scans a dense gradient unless one lookup has made it. The oracle is a diff of weights."""

import copy
import io
import pickle
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor

import rowdelta
from rowdelta.kernels import nonzero
from rowdelta.tracking.writes import gradients
from tests.support.models.recommenders import bag, sequence
from tests.support.oracles import read

ROWS, DIM = 200, 4

host_only = pytest.mark.host_only("a gradient on a device is always scanned")


@pytest.fixture(autouse=True)
def large_tables(monkeypatch):
    monkeypatch.setattr(gradients, "_MIN_VALUES", ROWS * DIM)


@pytest.fixture
def scans(monkeypatch):
    """The whole gradients that have been scanned."""
    scanned, rows = [], nonzero.rows

    def count(matrices):
        scanned.extend(matrix.shape for matrix in matrices if len(matrix) == ROWS)
        return rows(matrices)

    monkeypatch.setattr(nonzero, "rows", count)
    return scanned


class Model(nn.Module):
    """One table, which takes a vector of ids."""

    def __init__(self, kind):
        super().__init__()
        self.table = {
            "embedding": lambda: nn.Embedding(ROWS, DIM, padding_idx=0),
            "bag": lambda: nn.EmbeddingBag(ROWS, DIM, mode="mean"),
            "max": lambda: nn.EmbeddingBag(ROWS, DIM, mode="max"),
            "pooled": lambda: EmbeddingBagCollection([bag("t", ["f"], ROWS, DIM)]),
            "sequence": lambda: EmbeddingCollection([sequence("t", ["f"], ROWS, DIM)]),
        }[kind]()

    def forward(self, ids):
        if isinstance(self.table, nn.Embedding | nn.EmbeddingBag):
            return self.table(ids.view(-1, 2))
        output = self.table(KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids)))
        return (output["f"] if isinstance(output, dict) else output).values()


KINDS = ["embedding", "bag", "pooled", "sequence"]


class Loop:
    """A training loop whose moves come in any order. Each public method is one move."""

    def __init__(self, model, seed, tracker=None):
        self.model, self.tracker, self.rng = model, tracker, random.Random(seed)
        (self.weight,) = model.parameters()
        self.optimizers = [optim.SGD([self.weight], 0.1), optim.Adagrad([self.weight], 0.1)]
        self.waiting, self.kept, self.steps = [], [], 0

    def _ids(self):
        return torch.tensor(self.rng.choices(range(ROWS), k=4))

    def _loss(self, ids=None):
        return (self.model(self._ids() if ids is None else ids) - 1).sum()

    def _edit(self, gradient):
        row = self.rng.randrange(ROWS)
        edits = [
            lambda: gradient.detach()[row].add_(1),
            lambda: gradient.data[row].add_(1),
            lambda: gradient.data.index_fill_(0, torch.tensor([row]), 1),
            lambda: gradient.detach().numpy()[row].fill(1),
        ]
        self.rng.choice(edits)()

    def step(self):
        before = self.weight.detach().clone()
        if self.tracker is not None:
            self.tracker.clear()  # so that the step alone must mark its rows
        self.rng.choice(self.optimizers).step()
        moved = (self.weight != before).any(dim=1).nonzero().view(-1).tolist()
        self.steps += bool(moved)
        if self.tracker is not None:
            (pending,) = read(self.tracker).values()
            assert set(moved) <= set(pending)
            if self.weight.grad is not None:
                assert pending == self.weight.grad.any(dim=1).nonzero().view(-1).tolist()

    def zero_grad(self):
        self.weight.grad = None

    def zero_in_place(self):
        self.model.zero_grad(set_to_none=False)

    def backward(self):
        self._loss().backward()

    def look_ahead(self):
        self.waiting.append(self._loss())

    def backward_of_an_earlier_batch(self):
        if self.waiting:
            self.waiting.pop(self.rng.randrange(len(self.waiting))).backward()

    def two_lookups(self):
        (self._loss() + self._loss()).backward()

    def backward_twice(self):
        loss = self._loss()
        loss.backward(retain_graph=True)
        loss.backward()

    def regularize(self):
        terms = [self._loss, lambda: self.weight[self.rng.randrange(ROWS)].sum()]
        self.rng.shuffle(terms)
        sum(term() for term in terms).backward()

    def tied_output(self):
        (self.model(self._ids()) @ self.weight[50:60].T).tanh().sum().backward()

    def edit(self):
        if self.weight.grad is not None:
            self._edit(self.weight.grad)

    def keep_a_pointer(self):
        if self.weight.grad is not None:
            self.kept.append(self.weight.grad.detach().numpy())

    def write_through_the_pointers(self):
        for array in self.kept:
            array[self.rng.randrange(ROWS)] = 1

    def replace(self):
        if (gradient := self.weight.grad) is not None:
            gradient = gradient.detach()
            others = [gradient.roll(1, 0), gradient.view(DIM, ROWS).T]
            self.weight.grad.data = self.rng.choice(others)
            self.step()
            self.zero_grad()

    def clip(self):
        nn.utils.clip_grad_norm_([self.weight], 0.5)

    def gradient_hook(self):
        with self.weight.register_hook(self.rng.choice([self._edit, lambda g: g.roll(1, 0)])):
            self.backward()

    def hook_after_accumulation(self):
        with self.weight.register_post_accumulate_grad_hook(lambda p: self._edit(p.grad)):
            self.backward()

    def hook_on_the_lookup(self):
        def hook_node(module, inputs, output):
            output.grad_fn.register_hook(lambda results, _: self._edit(results[0]))

        kinds = nn.Embedding | nn.EmbeddingBag
        (table,) = (module for module in self.model.modules() if isinstance(module, kinds))
        with table.register_forward_hook(hook_node):
            self.backward()

    def assign(self):
        found = [torch.autograd.grad(self._loss(), self.weight)[0] for _ in range(2)]
        self.weight.grad = self.rng.choice(found)

    def create_graph(self):
        loss = self.model(self._ids()).sum()
        self.weight.grad = torch.autograd.grad(loss, self.weight, create_graph=True)[0].detach()

    def reuse_the_ids(self):
        ids = self._ids()
        loss = self._loss(ids)
        ids.data.copy_(self._ids())
        loss.backward()
        ids.copy_(self._ids())

    def recompute_with_other_ids(self):
        one, is_reentrant = torch.ones((), requires_grad=True), self.rng.random() < 0.5
        checkpoint(lambda scale: scale * self._loss(), one, use_reentrant=is_reentrant).backward()

    def paused(self):
        if self.tracker is None:
            return self.backward()
        with self.tracker.paused():
            return self.backward()


MOVES = [name for name in vars(Loop) if not name.startswith("_")]


def run(kind, seed, moves):
    """Make the moves on a tracked model and on an untracked twin, which must stay equal."""
    twin = copy.deepcopy(model := Model(kind))
    loops = [Loop(model, seed, rowdelta.track(model)), Loop(twin, seed)]
    for move in moves:
        for loop in loops:
            getattr(loop, move)()
        assert torch.equal(loops[0].weight, loops[1].weight), move
    assert loops[0].steps


@pytest.mark.parametrize("kind", KINDS)
def test_a_plain_step_scans_nothing_on_a_cpu(kind, scans):
    run(kind, 0, ["zero_grad", "backward", "step"] * 3)
    assert len(scans) == (0 if torch.get_default_device().type == "cpu" else 3)


@host_only
@pytest.mark.parametrize("kind", [*KINDS, "max"])
def test_each_move_before_and_after_a_backward(kind):
    for seed, move in enumerate(MOVES):
        moves = [move, "step", "zero_grad", "backward", move, "step", "zero_grad"]
        run(kind, seed, [*moves, *moves, "backward", "step"])


@host_only
@pytest.mark.parametrize("seed", range(12))
def test_moves_in_any_order(seed, scans):
    rng, moves = random.Random(seed), []
    for _ in range(40):
        moves += ["zero_grad"] * (rng.random() < 0.8)
        moves += rng.sample(["backward", *rng.choices(MOVES, k=2)], rng.randint(1, 3))
        moves += ["step"]
    run(KINDS[seed % len(KINDS)], seed, moves)
    assert scans


@host_only
@pytest.mark.parametrize("wrapper", ["ddp", "all_reduce", "compile", "scaler"])
def test_what_wraps_a_step(wrapper, one_rank):
    loop = Loop(model := Model("bag"), 0, rowdelta.track(model))
    scaler = torch.amp.GradScaler("cpu", enabled=wrapper == "scaler")
    if wrapper == "ddp":
        loop.model = DistributedDataParallel(model)
        loop.model.register_comm_hook(None, with_another_ranks_rows)
    elif wrapper == "compile":
        loop.model = torch.compile(model, backend="aot_eager", fullgraph=True)
    for _ in range(3):
        loop.zero_grad()
        scaler.scale(loop._loss()).backward()
        scaler.unscale_(loop.optimizers[0])
        if wrapper == "all_reduce":  # as the sum with another rank's gradient would arrive
            dist.all_gather_into_tensor(loop.weight.grad.data, loop.weight.grad.roll(1, 0))
        loop.step()
        scaler.update()
    assert loop.steps == 3


def with_another_ranks_rows(state, bucket):
    future = torch.futures.Future()
    future.set_result(bucket.buffer() + bucket.buffer().roll(DIM))
    return future


@host_only
def test_gradients_that_change_tables(scans):
    loops = [Loop(model := Model("bag"), seed, rowdelta.track(model)) for seed in range(2)]
    for _ in range(5):
        for loop in loops:
            loop.zero_grad()
            loop.backward()
        first, second = (loop.weight for loop in loops)
        first.grad, second.grad = second.grad, first.grad
        for loop in loops:
            loop.step()
    assert not scans and loops[0].steps == 5


@host_only
def test_a_model_with_a_noted_gradient_is_copied_and_saved():
    loop = Loop(model := Model("pooled"), 0, rowdelta.track(model))
    loop.backward()
    expected, file = loop.weight.grad.clone(), io.BytesIO()
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other = Loop(clone, 1, rowdelta.track(clone))
        other.backward()
        other.step()
        assert other.steps
    assert torch.equal(copy.deepcopy(loop.weight.grad), expected)
    torch.save(loop.weight.grad, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), expected)


@host_only
def test_batched_and_functional_gradients():
    twin = copy.deepcopy(model := Model("embedding"))
    rowdelta.track(model)

    def jacobians(module):
        ids, (weight,) = torch.tensor([3, 4]), module.parameters()
        output = module(ids).view(-1)
        yield torch.autograd.grad(output, weight, torch.eye(2 * DIM), is_grads_batched=True)[0]
        yield torch.func.jacrev(lambda scale: module(ids) * scale)(torch.ones(DIM))

    assert all(map(torch.equal, jacobians(model), jacobians(twin)))


@host_only
def test_a_gradient_is_offloaded_after_the_step():
    model = Model("embedding")
    tracker, optimizer = rowdelta.track(model), optim.SGD(model.parameters(), 0.1)
    model(torch.tensor([3, 4])).sum().backward()
    optimizer.step()
    gradient = model.table.weight.grad
    gradient.untyped_storage().resize_(0)
    gradient.untyped_storage().resize_(ROWS * DIM * 4)
    gradient.zero_()[9] = 1
    optimizer.step()
    assert read(tracker)["table"] == [3, 4, 9]


@host_only
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_ids_in_a_nested_tensor(kind):
    model = nn.Sequential(table := kind(ROWS, DIM))
    tracker, before = rowdelta.track(model), table.weight.detach().clone()
    ids = torch.nested.nested_tensor([torch.tensor([3, 4]), torch.tensor([9])], layout=torch.jagged)
    output = model(ids)
    (output.values() if output.is_nested else output).sum().backward()
    tracker.clear()
    optim.SGD(model.parameters(), 0.1).step()
    moved = (table.weight != before).any(dim=1).nonzero().view(-1).tolist()
    assert read(tracker)["0"] == moved == [3, 4, 9]
