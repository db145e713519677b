"""The program that a log stores is rebuilt like a saved one, and a replica then fills it."""

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection
from torchrec.inference.modules import quantize_embeddings

import rowdelta
from tests.support.golden import RELEASES
from tests.support.models import collisions
from tests.support.models.batches import DIM, one, request
from tests.support.models.recommenders import MODELS, TABLES, Processed, Small, collection
from tests.support.oracles import looked_up, read, same_state, train


def published(trainer, example, log, **options):
    """Publish the trainer with its program, and return the path of the log's copy of that."""
    program = rowdelta.export(trainer, example, **options)
    with rowdelta.Publisher(rowdelta.track(trainer), log, program=program) as publisher:
        publisher.publish()
    (stored,) = (log / "programs").iterdir()
    return stored


def rebuilt(trainer, example, log, **options):
    program = rowdelta.load(published(trainer, example, log), torch.get_default_device(), True)
    with pytest.raises(rowdelta.RowDeltaError, match="has not been filled"):
        program(*example)
    rowdelta.Replica(program, log, **options).sync()
    return program


def types_in(model):
    modules = model.named_modules(remove_duplicate=False)
    return {path: type(module) for path, module in modules if "torchrec" in type(module).__module__}


@pytest.mark.parametrize("name", ["sequence", "processed", "per feature"])
def test_collections_and_feature_processors(name, tmp_path):
    trainer = Processed(per_feature=True) if name == "per feature" else MODELS[name]()
    train(trainer, torch.optim.SGD(trainer.parameters(), 0.01), *request(1)[0])
    program = rebuilt(trainer, request(0)[0], tmp_path)
    assert types_in(program) == types_in(trainer) and same_state(program, trainer)
    inputs, bags = request(2, batch=7)
    torch.testing.assert_close(program(*inputs), trainer(*inputs))
    assert read(program.tracker) == looked_up(TABLES.get(name, TABLES["processed"]), bags)


@pytest.mark.host_only("FBGEMM quantizes on the host")
def test_it_can_be_quantized(tmp_path):
    trainer, batch = Small(), one([1], [2, 3])
    models = rebuilt(trainer, (batch,), tmp_path / "log"), Small()
    models[1].load_state_dict(trainer.state_dict())
    ours, theirs = (quantize_embeddings(model, torch.qint8, inplace=False) for model in models)
    assert torch.equal(ours(batch), theirs(batch))


@pytest.mark.parametrize("pooled", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_managed_collision(pooled, tmp_path):
    trainer = collisions.Managed(pooled=pooled)
    for step in range(4):
        trainer(collisions.features(collisions.traffic(step)))
    batch = collisions.features(collisions.traffic(3))
    program = rebuilt(trainer.eval(), (batch,), tmp_path)
    assert types_in(program) == types_in(trainer) and len(trainer(batch).unique(dim=0)) > 1
    assert torch.equal(program(batch), trainer(batch))


@pytest.mark.host_only("its identities are seeded on the host")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="it cannot trace HashZch")
def test_hash_zch(tmp_path):
    trainer = collisions.Managed(collisions.hashed())
    trainer.get_submodule(collisions.MAP)._hash_zch_identities[:, 0] = torch.arange(collisions.ROWS)
    trainer.get_submodule(collisions.MAP).reset_intrainer_bulk_eval_mode()
    batch = collisions.features(list(range(8)))
    program = rebuilt(trainer.eval(), (batch,), tmp_path)
    assert types_in(program) == types_in(trainer) and len(trainer(batch).unique(dim=0)) > 1
    assert torch.equal(program(batch), trainer(batch))


class Normed(nn.Module):
    """Has state that its graph never reads: a count, a head, a tied weight and a collection."""

    def __init__(self, ebc, spare):
        super().__init__()
        self.ebc, self.spare, self.norm = ebc, spare, nn.BatchNorm1d(3 * DIM)
        self.head, self.twin = nn.Linear(3 * DIM, 1), nn.Linear(3 * DIM, 1)
        self.twin.weight = self.head.weight
        self.register_buffer("scale", torch.rand(1), persistent=False)

    def forward(self, features):
        return self.head(self.norm(self.ebc(features).values())) * self.scale


@pytest.mark.parametrize("wrap", [nn.Sequential, lambda model: model], ids=["inner", "root"])
def test_a_users_module_gets_the_state_that_the_graph_never_reads(wrap, tmp_path):
    rowdelta.register_serializer(Normed, lambda _: {}, lambda cls, _, children: cls(**children))
    trainer, (_, batch) = wrap(Normed(collection(), collection())), request(0)[0]
    train(trainer, torch.optim.SGD(trainer.parameters(), 0.01), batch)
    program = rebuilt(trainer.eval(), (batch,), tmp_path)
    assert Normed in map(type, program.modules()) and same_state(program, trainer)
    torch.testing.assert_close(program(batch), trainer(batch))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.item, self.query, self.twin = Small(), Small(), Small()
        self.twin.ebc = self.query.ebc

    def encode(self, features):
        return self.twin(features)


def test_a_module_that_the_graph_never_runs_stays_out_of_the_log(tmp_path):
    trainer, batch = Towers(), one([1])
    stored = published(trainer, (batch,), tmp_path, method="encode")
    program = rowdelta.load(stored, torch.get_default_device(), rebuild=True)
    rowdelta.Replica(program, tmp_path, subset=True).sync()
    assert type(program.twin.ebc) is EmbeddingBagCollection and not hasattr(program, "item")
    torch.testing.assert_close(program(batch), trainer.twin(batch))


def test_a_model_with_nothing_to_rebuild(tmp_path):
    trainer, ids = nn.Sequential(nn.Embedding(9, 2)), torch.tensor([1, 2])
    assert torch.equal(rebuilt(trainer, (ids,), tmp_path)(ids), trainer(ids))


def test_the_log_of_an_earlier_release_says_why_not():
    for stored in (RELEASES[1] / "deployment" / "log" / "programs").iterdir():
        with pytest.raises(rowdelta.ExportError, match="earlier releases left that record out"):
            rowdelta.load(stored, rebuild=True)
