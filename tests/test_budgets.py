"""What rowdelta may cost on a device: host syncs, launches and copies, whatever the tables' number.

The figures are those of docs/reference/gpu.md. An untracked twin gives the cost without rowdelta.
"""

import copy
import os

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

import rowdelta
from rowdelta.kernels import backend
from rowdelta.kernels.backend import Backend
from rowdelta.model.storage.scratch import SCRATCH_CHILD
from rowdelta.ops import raw_ids
from rowdelta.tracking.hooks import patched_methods
from tests.support.devices.costs import costs
from tests.support.models.trainer import treat_as_large

pytestmark = pytest.mark.device_only

ROWS, DIM, BATCH = 2000, 8, 4


def use_kernels(kind, device, monkeypatch):
    if kind is Backend.TRITON and device.type != "cuda" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("needs TRITON_INTERPRET=1")
    monkeypatch.setattr(backend, "of", lambda it: Backend.NUMBA if it.type == "cpu" else kind)


@pytest.fixture(params=[Backend.ATEN, Backend.TRITON], ids=["aten", "triton"])
def kernels(request, device, monkeypatch):
    use_kernels(request.param, device, monkeypatch)
    return request.param


@pytest.fixture
def count(request, kernels, device):
    """The number of tables. Triton's interpreter takes too long for more than a few."""
    if kernels is Backend.ATEN or device.type == "cuda":
        return request.param
    if request.param > 26:
        pytest.skip("too slow in Triton's interpreter")
    return 2


class Collection(nn.Module):
    def __init__(self, count, device):
        super().__init__()
        self.device = device
        self.keys = [f"f{i}" for i in range(count)]
        self.tables = self.make_tables([EmbeddingBagConfig(ROWS, DIM, key) for key in self.keys])
        self.head = nn.Linear(DIM, 1)
        self.to(device)

    def make_tables(self, configs):
        return EmbeddingBagCollection(configs)

    def look_up(self, ids):
        return self.tables(self.features(ids)).values()

    def features(self, ids):
        return KeyedJaggedTensor(self.keys, ids.view(-1), lengths=torch.ones_like(ids).view(-1))

    def forward(self, ids):
        return self.head(self.look_up(ids).view(-1, DIM))


class Plain(Collection):
    """Each table is a collection of its own, and has sparse gradients."""

    def make_tables(self, configs):
        return nn.ModuleList(nn.Embedding(ROWS, DIM, sparse=True) for _ in configs)

    def look_up(self, ids):
        return torch.cat([table(row) for table, row in zip(self.tables, ids, strict=True)])


class Managed(Collection):
    def make_tables(self, configs):
        for config in configs:
            config.feature_names = [config.name]
        policy = mc_modules.LFU_EvictionPolicy()
        maps = {
            c.name: mc_modules.MCHManagedCollisionModule(ROWS, self.device, policy, 1)
            for c in configs
        }
        collisions = mc_modules.ManagedCollisionCollection(maps, configs)
        return ManagedCollisionEmbeddingBagCollection(EmbeddingBagCollection(configs), collisions)

    def look_up(self, ids):
        return self.tables(self.features(ids))[0].values()


class Tied(Collection):
    """Its output layer is its first table."""

    def __init__(self, count, device):
        super().__init__(count, device)
        self.head = nn.Linear(DIM, ROWS, bias=False)
        self.head.weight = self.tables.embedding_bags["f0"].weight


class Run:
    def __init__(self, model, optimizer=torch.optim.SGD):
        self.model, self.device = model, model.device
        self.optimizer = optimizer(model.parameters(), 0.1)
        self.generator = torch.Generator().manual_seed(0)  # a twin gets the same batches

    def batch(self):
        shape = (len(self.model.keys), BATCH)
        return torch.randint(ROWS, shape, generator=self.generator).to(self.device)

    def step(self):
        ids = self.batch()
        self.optimizer.zero_grad()
        with costs(self.device) as spent:
            self.model(ids).sum().backward()
            self.optimizer.step()
        return spent


def measure(device, call):
    with costs(device) as spent:
        call()
    return spent


def state(model):
    return {name: tensor.detach().cpu().clone() for name, tensor in model.named_parameters()}


def same_weights(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


MODELS = [(Collection, 26), (Collection, 260), (Plain, 26)]


@pytest.mark.parametrize(
    ("kind", "count", "mode"),
    [
        *((kind, count, mode) for kind, count in MODELS for mode in ("id_only", "embedding")),
        (Managed, 4, "id_only"),
        (Collection, 26, "momentum_diff"),
        (Collection, 26, "momentum_last"),
    ],
    indirect=["count"],
)
def test_a_training_step_and_a_read(kind, count, mode, device, kernels):
    optimizer = torch.optim.Adagrad if mode.startswith("momentum") else torch.optim.SGD
    plain, run = (Run(kind(count, device), optimizer) for _ in range(2))
    tracker = rowdelta.track(run.model, mode)
    plain.step(), run.step(), tracker.clear()
    before, untracked, tracked = state(run.model), plain.step(), run.step()
    keeps_earlier = mode in ("embedding", "momentum_diff")
    assert tracked.syncs - untracked.syncs == 2 * keeps_earlier, tracked.sync_sites
    extra_bytes = tracked.bytes_to_host - untracked.bytes_to_host
    assert extra_bytes <= keeps_earlier * (16 * count * BATCH + 8)

    for read in (tracker.get_unique, tracker.get_unique_ids):
        spent = measure(device, lambda read=read: read(peek=True))
        assert spent.syncs <= 2, spent.sync_sites
    after = state(run.model)
    for fqn, ids in tracker.get_unique_ids().items():
        moved = (before[f"{fqn}.weight"] != after[f"{fqn}.weight"]).any(1).nonzero().view(-1)
        assert ids.device == device and ids.tolist() == moved.tolist() != []


@pytest.mark.parametrize(
    ("kind", "count", "options"),
    [
        *((kind, count, {}) for kind, count in MODELS),
        (Managed, 4, {}),
        (Tied, 4, {}),
        (Collection, 26, {"top_percentage": 0.5, "wire": "int8"}),
    ],
    indirect=["count"],
)
def test_a_publish_and_its_apply(kind, count, options, device, kernels, tmp_path, monkeypatch):
    treat_as_large(monkeypatch)
    run = Run(kind(count, device))
    replica = rowdelta.Replica(kind(count, device).eval(), tmp_path)
    tracker = rowdelta.track(run.model, "embedding" if options else "id_only", consumers=[])
    with rowdelta.Publisher(tracker, tmp_path, **options) as publisher:
        for _ in range(2):
            run.step(), publisher.publish(), publisher.flush(), replica.sync()
        before = state(replica.target)
        run.step()
        spent = measure(device, lambda: (publisher.publish(), publisher.flush()))
        assert spent.syncs <= 4 and spent.copies_to_host <= 4, spent.sync_sites
        assert kind is Tied or spent.bytes_to_host < count * ROWS * DIM * 4 / 10

        write, under_lock = replica._request_lock.write, []
        replica._request_lock.write = lambda *args: under_lock.append(
            measure(device, lambda: write(*args))
        )
        replica.sync()
        (spent,) = under_lock
        assert spent.syncs == 2 and spent.copies_to_host == 0, spent.sync_sites
        assert spent.bytes_to_device <= 64 * count  # addresses; the rows are there already
        assert not same_weights(before, state(replica.target))

        del replica._request_lock.write
        run.step(), publisher.publish(snapshot=bool(options)), publisher.flush()
        spent = measure(device, replica.sync)
        assert spent.syncs == 3 and spent.copies_to_device <= 2, spent.sync_sites
    assert same_weights(state(run.model), state(replica.target)) and replica.audit() == []


@pytest.mark.parametrize("count", [2, 26], indirect=True)
@pytest.mark.parametrize("optimizer", [torch.optim.Adagrad, torch.optim.RMSprop])
def test_a_publish_with_training_state(count, optimizer, device, kernels, tmp_path, monkeypatch):
    treat_as_large(monkeypatch)
    run = Run(Collection(count, device))
    run.optimizer = optimizer(run.model.parameters())
    tracker, objects = rowdelta.track(run.model, consumers=[]), {"optimizer": run.optimizer}
    with rowdelta.Publisher(tracker, tmp_path, training_state=objects) as publisher:
        for _ in range(2):
            run.step(), publisher.publish(), publisher.flush()
        run.step()
        spent = measure(device, lambda: (publisher.publish(), publisher.flush()))
    assert spent.syncs <= 7, spent.sync_sites
    assert spent.bytes_to_host < count * ROWS * DIM * 4 / 3  # hashes, and few rows


def test_the_check_for_unseen_writes_copies_only_hashes(device, kernels, tmp_path, monkeypatch):
    treat_as_large(monkeypatch)
    model = nn.Embedding(10_000, 64, device=device)
    with rowdelta.Publisher(rowdelta.track(model), tmp_path, snapshot_every=4) as publisher:
        publisher.publish()
        assert 8 * 2500 <= measure(device, publisher.publish).bytes_to_host < 9 * 2500
        model.weight.data[[5, 9999]] += 1
        assert publisher.audit() == {"": 2}


@pytest.mark.parametrize(("kind", "count"), [(Collection, 26), (Managed, 4)], indirect=["count"])
def test_a_delta_that_stays_on_the_device(kind, count, device, kernels):
    run = Run(kind(count, device))
    target = copy.deepcopy(run.model).eval()
    tracker, deltas = rowdelta.track(run.model), []
    for _ in range(2):  # the first round compiles
        run.step()
        read = measure(device, lambda: deltas.append(tracker.get_delta()))
        applied = measure(device, lambda: rowdelta.apply_delta(target, deltas[-1]))
    assert read.syncs <= 2 and applied.syncs <= 4, (read.sync_sites, applied.sync_sites)
    assert deltas[-1].num_rows and same_weights(state(run.model), state(target))


@pytest.mark.parametrize("knows_its_sizes", [False, True])
def test_per_feature_batch_sizes(knows_its_sizes, device, kernels):
    model = Collection(3, device)
    tracker = rowdelta.track(model)
    features = KeyedJaggedTensor(
        model.keys,
        torch.tensor([5, 6, 7, 8]).to(device),
        lengths=torch.tensor([2, 1, 0, 1]).to(device),
        stride_per_key_per_rank=[[1], [0], [3]],
        length_per_key=[2, 0, 2] if knows_its_sizes else None,
    )
    marks = model.tables.get_submodule(SCRATCH_CHILD)
    patched_methods._capture_features(marks, features)
    tracker.clear()
    assert measure(device, lambda: patched_methods._capture_features(marks, features)).syncs == 0
    assert [ids.tolist() for ids in tracker.get_unique_ids().values()] == [[5, 6], [], [7, 8]]


def test_launches_with_triton(device, monkeypatch, tmp_path):
    use_kernels(Backend.TRITON, device, monkeypatch)
    few, many = (26, 260) if device.type == "cuda" else (2, 6)  # the interpreter is slow
    by_count = {count: launches(count, device, tmp_path / str(count)) for count in (few, many)}
    for name, budget in {"capture": 1, "fused backward": 1, "capture_raw": 1}.items():
        assert by_count[few][name] == by_count[many][name] == budget, by_count
    for name in ("optimizer", "read", "publish", "apply"):
        # torch's own cat and foreach ops take a launch for every 64 tensors or more. The simulated
        # device counts the latter once for each tensor.
        allowed = (many - few) // 20 if device.type == "cuda" else (many - few) * (name == "read")
        assert by_count[many][name] <= by_count[few][name] + allowed, by_count


def launches(count, device, log):
    run, found = Run(Collection(count, device)), {}
    untracked = measure(device, (run.step(), run.optimizer.step)[1]).launches
    replica = rowdelta.Replica(copy.deepcopy(run.model), log)
    tracker, marks = rowdelta.track(run.model), run.model.tables.get_submodule(SCRATCH_CHILD)
    features = run.model.features(ids := run.batch())
    lengths = torch.full([count], BATCH).to(device)
    update = patched_methods._FusedUpdate(
        marks, ids.view(-1), lengths, marks.routes_for(run.model.keys)
    )
    pairs, dropped = ids.new_zeros(4097, 2), ids.new_zeros(1)
    with rowdelta.Publisher(tracker, log) as publisher:
        publisher.publish(), publisher.flush(), replica.sync()
        calls = {
            "capture": lambda: patched_methods._capture_features(marks, features),
            "fused backward": lambda: (update.before(), update.after()),
            "capture_raw": lambda: raw_ids.op(pairs, dropped, ids[0], ids[1]),
            "optimizer": run.optimizer.step,
            "read": tracker.get_unique_ids,
            "publish": lambda: (publisher.publish(), publisher.flush()),
            "apply": replica.sync,
        }
        for name, call in calls.items():
            found[name] = measure(device, call).launches
    found["optimizer"] -= untracked
    assert same_weights(state(run.model), state(replica.target))
    return found


@pytest.mark.parametrize("count", [2, 9])
@torch.no_grad()
def test_a_loaded_collection_is_one_launch_and_no_sync(count, device, monkeypatch):
    use_kernels(Backend.TRITON, device, monkeypatch)
    model, ids = Collection(count, device), torch.randint(ROWS, (count, BATCH), device=device)
    features = model.features(ids)
    program = rowdelta.load(rowdelta.export(model.tables, (features,)))
    program(features)
    program.tracker.clear()
    with costs(device) as spent:
        pooled = program(features).values()
    assert spent.syncs == 0, spent.sync_sites
    assert spent.launches <= 5  # with the check of the lengths, its count, and the NaN it may cause
    leaves = program._runner.signature.flatten((features,), {}).leaves
    with costs(device) as spent:
        program._runner(program, leaves)
    assert spent.launches == 1
    assert torch.equal(pooled, model.look_up(ids))
    found = program.tracker.get_unique_ids().values()
    assert [rows.tolist() for rows in found] == [row.unique().tolist() for row in ids]
