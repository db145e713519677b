"""Programs that were exported on the meta device, and get their weights later."""

import copy
import pickle
import types

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection

import rowdelta
from tests.support.models import collisions
from tests.support.models.batches import one, request
from tests.support.models.recommenders import MODELS, TABLES, Small, bag, collection
from tests.support.oracles import looked_up, read, same_state, train
from tests.support.sharding import shard

UNFILLED = "exported without weights, and '.*' has not been filled"


def on_meta(make):
    with torch.device("meta"):
        return make()


def published(model, log, *inputs):
    with rowdelta.Publisher(rowdelta.track(model), log) as publisher:
        train(model, torch.optim.SGD(model.parameters(), 0.1), *inputs)
        publisher.publish()
    return model.eval()


def empty_small(**options):
    model = Small(device=torch.device("meta"))
    return rowdelta.load(rowdelta.export(model, (one([1]),)), **options)


@pytest.mark.parametrize("rebuild", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_it_refuses_until_a_replica_fills_it_and_then_equals_the_trainer(name, rebuild, tmp_path):
    model, path = on_meta(MODELS[name]).eval(), tmp_path / "m.pt2"
    if name == "dlrm":  # it is in no state_dict
        model.inter_arch.triu_indices = MODELS[name]().inter_arch.triu_indices
    before = model.state_dict(keep_vars=True)
    rowdelta.save(rowdelta.export(model, request(0)[0]), path)
    assert all(tensor is before[key] for key, tensor in model.state_dict(keep_vars=True).items())
    assert not rowdelta.inspect(path)["weights"]

    program = rowdelta.load(path, rebuild=rebuild, mode="embedding" if rebuild else "id_only")
    replica = rowdelta.Replica(program, tmp_path / "log")
    assert replica.sync() == 0
    for unready in (program, replica):
        with pytest.raises(rowdelta.RowDeltaError, match=UNFILLED):
            unready(*request(1)[0])
    trainer = published(MODELS[name](), tmp_path / "log", *request(0)[0])
    replica.sync()
    inputs, bags = request(2, batch=7)
    torch.testing.assert_close(replica(*inputs), trainer(*inputs))
    assert same_state(program, trainer) and not replica.audit()
    assert read(program.tracker) == looked_up(TABLES[name], bags)


def test_a_table_too_large_for_this_host_takes_no_memory_and_no_disk(tmp_path):
    tables = EmbeddingBagCollection([bag("t", ["user"], 10**9, 10**5)], device=torch.device("meta"))
    example, path = one([1]).to(torch.device("meta")), tmp_path / "m.pt2"
    rowdelta.save(rowdelta.export(nn.Sequential(tables), (example,)), path)
    assert path.stat().st_size < 100_000
    program = rowdelta.load(path)
    with pytest.raises(rowdelta.RowDeltaError, match=UNFILLED):
        program(one([1]))
    with pytest.raises(rowdelta.RowDeltaError, match="400,000,000,000,000 bytes"):
        rowdelta.Replica(program, tmp_path / "log")


def test_from_a_sharded_trainer_to_a_sharded_program(one_rank, tmp_path):
    model = Small(device=torch.device("meta"))
    rowdelta.save(rowdelta.export(model, (one([1]),)), tmp_path / "m.pt2")
    trainer = shard(model, "row_wise")
    with rowdelta.Publisher(rowdelta.track(trainer), tmp_path / "log") as publisher:
        untrained = trainer(one([1], [2]))
        untrained.sum().backward()
        publisher.publish()
    assert not torch.equal(trainer(one([1], [2])), untrained)

    sharded = shard(rowdelta.load(tmp_path / "m.pt2", rebuild=True), "table_wise")
    for program in (rowdelta.load(tmp_path / "m.pt2"), sharded):
        with pytest.raises(rowdelta.RowDeltaError, match=UNFILLED):
            program(one([1], [2]))
        rowdelta.Replica(program, tmp_path / "log").sync()
        torch.testing.assert_close(program(one([1], [2])), trainer(one([1], [2])))


@pytest.mark.parametrize("rebuild", [False, True])
def test_managed_collision(rebuild, tmp_path):
    exported = rowdelta.export(on_meta(collisions.Managed), (collisions.features([1, 2]),))
    rowdelta.save(exported, tmp_path / "m.pt2")
    trainer = collisions.Managed()
    for step in range(4):
        trainer(collisions.features(collisions.traffic(step)))
    published(trainer, tmp_path / "log", collisions.features(collisions.traffic(4)))
    replica = rowdelta.Replica(
        rowdelta.load(tmp_path / "m.pt2", rebuild=rebuild).eval(), tmp_path / "log"
    )
    replica.sync()
    batch = collisions.features(collisions.traffic(3))
    assert len(trainer(batch).unique(dim=0)) > 1
    assert torch.equal(replica(batch), trainer(batch))


def test_load_state_dict_must_bring_every_tensor():
    program, trained = empty_small(), Small()
    weights = trained.state_dict()
    item = {"ebc.embedding_bags.item.weight": weights.pop("ebc.embedding_bags.item.weight")}
    program.load_state_dict(weights, strict=False)
    for unready in (program, copy.deepcopy(program), pickle.loads(pickle.dumps(program))):
        with pytest.raises(rowdelta.RowDeltaError, match=r"item\.weight' has not been filled"):
            unready(one([1]))
    with pytest.raises(rowdelta.RowDeltaError, match=UNFILLED):
        rowdelta.export(program, (one([1]),))
    program.load_state_dict(item, strict=False)
    assert torch.equal(program(one([1], [2])), trained(one([1], [2])))


def test_a_model_that_is_rebuilt_whole(tmp_path):
    program = rowdelta.load(rowdelta.export(on_meta(collection), (one([1]),)), rebuild=True)
    assert type(program) is EmbeddingBagCollection
    trained = collection()
    for empty in (copy.deepcopy(program), program):
        with pytest.raises(rowdelta.RowDeltaError, match=UNFILLED):
            empty(one([1]))
        empty.load_state_dict(trained.state_dict())
        assert torch.equal(empty(one([1], [2])).values(), trained(one([1], [2])).values())


def test_unfilled_memory_never_passes_for_weights(tmp_path):
    with pytest.raises(rowdelta.TrackingError, match="is on the meta device"):
        rowdelta.Publisher(empty_small().tracker, tmp_path).publish()
    program = empty_small().to(torch.get_default_device())
    assert program.ebc.embedding_bags.user.weight.device.type != "meta"
    assert program.state_dict()["ebc.embedding_bags.user.weight"].is_meta
    with pytest.raises(rowdelta.TrackingError, match="no weights yet"):
        rowdelta.Publisher(program.tracker, tmp_path)
    with pytest.raises(rowdelta.RowDeltaError, match=UNFILLED):
        rowdelta.export(program, (torch.ones(2, 3),), method="head")


def test_a_delta_must_bring_every_row():
    program, trained = empty_small(), Small()
    tracker = rowdelta.track(trained, consumers=["some", "all"])
    trained(one([1], [2]))
    with pytest.raises(rowdelta.DeltaError, match="only 1 of the 50 rows"):
        rowdelta.apply_delta(program, tracker.get_delta("some"))
    for fqn in tracker.fqn_to_feature_names():
        tracker.mark(fqn)
    rowdelta.apply_delta(program, tracker.get_delta("all"))
    assert torch.equal(program(one([1], [2])), trained(one([1], [2])))


class Tied(nn.Module):
    def __init__(self, scale_on=None):
        super().__init__()
        self.items, self.other = nn.Embedding(9, 4), nn.Embedding(9, 4)
        self.out = nn.Linear(4, 9, bias=False)
        self.out.weight = self.items.weight
        self.device = self.items.weight.device
        self.register_buffer("scale", torch.full([4], 3.0, device=scale_on), persistent=False)

    def forward(self, ids):
        shift = torch.ones(4, device=self.device)
        return self.out((self.items(ids) + self.other(ids) + shift) * self.scale)


@pytest.mark.parametrize("step", ["none", "to", "to_empty", "exported again", "saved by torch"])
def test_ties_and_constants_survive(step, tmp_path):
    ids, device = torch.tensor([1, 2]), torch.get_default_device()
    rowdelta.save(rowdelta.export(on_meta(lambda: Tied(device)), (ids,)), tmp_path / "m.pt2")
    program, trained = rowdelta.load(tmp_path / "m.pt2"), Tied()
    if step == "exported again":
        program = rowdelta.load(rowdelta.export(program, (ids,)))
    elif step == "saved by torch":
        torch.export.save(rowdelta.export(program, (ids,)), tmp_path / "m.pt2")
        program = rowdelta.load(tmp_path / "m.pt2")
    elif step != "none":
        getattr(program, step)(device=device)
    with pytest.raises(rowdelta.RowDeltaError, match=UNFILLED):
        program(ids)
    program.load_state_dict(trained.state_dict())
    program.tracker.clear()
    assert program.out.weight is program.items.weight
    assert torch.equal(program(ids), trained(ids))
    assert read(program.tracker) == {"items": [1, 2], "other": [1, 2]}


@pytest.mark.parametrize("as_attribute", [False, True])
def test_a_constant_that_no_log_can_supply_is_named(as_attribute):
    model = on_meta(Tied)
    if as_attribute:
        del model.scale
        model.scale = torch.ones(4, device="meta")
    with pytest.raises(rowdelta.ExportError, match="'scale' is on the meta device, and no log"):
        rowdelta.export(model, (torch.tensor([1, 2]),))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torches refuse to mix the devices")
def test_a_device_that_is_kept_in_a_config():
    model, ids = nn.Sequential(nn.Embedding(9, 4, device="meta")), torch.tensor([1, 2])
    config = types.SimpleNamespace(device="meta")
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(config.device))
    program = rowdelta.load(rowdelta.export(model, (ids,)))
    trained = nn.Sequential(nn.Embedding(9, 4))
    program.load_state_dict(trained.state_dict())
    assert torch.equal(program(ids), trained(ids))


def test_compiling_says_what_to_do(tmp_path):
    with pytest.raises(rowdelta.ExportError, match="pass weights=False"):
        rowdelta.aot_compile(Small(device=torch.device("meta")), (one([1]),), tmp_path / "m.pt2")
