import copy

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.inference.modules import quantize_embeddings
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict

import rowdelta
from rowdelta.ir.serializers import registry
from tests.support.models.batches import DIM, kjt, one, random_bags, request
from tests.support.models.recommenders import (
    MODELS,
    SMALL_TABLES,
    TABLES,
    Processed,
    Small,
    bag,
    collection,
    tables_at,
)
from tests.support.oracles import looked_up, read, state
from tests.support.sharding import shard


def tower_class(module, sign=1):
    """A compound module called Tower that claims to live in ``module``."""

    def __init__(self, ebc, scale):
        nn.Module.__init__(self)
        self.ebc, self.scale, self.project = ebc, scale, nn.Linear(3 * DIM, 2)

    def forward(self, features):
        return sign * self.scale * self.project(self.ebc(features).values())

    return type(
        "Tower", (nn.Module,), {"__init__": __init__, "forward": forward, "__module__": module}
    )


def register(cls, **kwargs):
    rowdelta.register_serializer(
        cls,
        lambda tower: {"scale": tower.scale},
        lambda cls, settings, children: cls(children["ebc"], settings["scale"]),
        **kwargs,
    )


class Towers(nn.Module):
    def __init__(self, *classes):
        super().__init__()
        self.towers = nn.ModuleList(cls(collection(), 2.0 + i) for i, cls in enumerate(classes))

    def forward(self, features):
        return torch.cat([tower(features) for tower in self.towers])


def save(model, tmp_path, *args):
    rowdelta.save(rowdelta.export(model, args or (kjt(random_bags(0)),)), tmp_path / "m.pt2")
    return tmp_path / "m.pt2"


@pytest.mark.parametrize("per_feature", [False, True])
def test_builtin_modules_come_back_real_and_hold_the_saved_weights(per_feature):
    model = Processed(per_feature)
    program = rowdelta.load(rowdelta.export(model, request(0)[0]), rebuild=True)
    assert type(program.fp) is FeatureProcessedEmbeddingBagCollection
    assert type(program.regroup) is KTRegroupAsDict
    addresses = [{k: t.data_ptr() for k, t in m.state_dict().items()} for m in (model, program)]
    assert addresses[0] == addresses[1]
    calls = []
    program.fp._embedding_bag_collection.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(program(*request(1, 3)[0]), model(*request(1, 3)[0]))
    assert calls == [1]


def test_the_model_itself_may_be_a_collection(tmp_path):
    path = save(model := collection(), tmp_path)
    for rebuild in (False, True):
        program = rowdelta.load(path, rebuild=rebuild)
        assert torch.equal(program(one([3])).values(), model(one([3])).values())
        assert read(program.tracker)["embedding_bags.user"] == [3]
    assert type(program) is EmbeddingBagCollection


def test_a_collection_that_is_called_twice_or_shared(tmp_path):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = self.second = collection()

        def forward(self, a, b):
            return self.first(a).values() - self.second(b).values()

    path = save(model := Twice(), tmp_path, one([1]), one([2]))
    for rebuild in (False, True):
        program = rowdelta.load(path, rebuild=rebuild)
        assert torch.equal(program(one([3]), one([4])), model(one([3]), one([4])))
        assert list(read(program.tracker).values()) == [[3, 4], [], [3, 4], []]
    assert program.first is program.second


def test_two_classes_with_one_name(tmp_path):
    classes = tower_class("ads"), tower_class("feed", sign=-1)
    for cls in classes:
        register(cls)
    program = rowdelta.load(save(model := Towers(*classes), tmp_path), rebuild=True)
    assert tuple(map(type, program.towers.children())) == classes
    assert torch.equal(program(kjt(bags := random_bags(1))), model(kjt(bags)))
    tables = tables_at("towers.0.ebc") | tables_at("towers.1.ebc")
    assert read(program.tracker) == looked_up(tables, bags)
    with pytest.raises(rowdelta.ExportError, match=r"\['ads.Tower', 'feed.Tower'\]"):
        registry.resolve("Tower")
    assert registry.resolve("EmbeddingCollection").cls is EmbeddingCollection


def test_unknown_and_moved_classes(tmp_path):
    register(old := tower_class("old"))
    path = save(model := Towers(old), tmp_path)
    del registry._serializers["old.Tower"]
    assert torch.equal(rowdelta.load(path)(one([1])), model(one([1])))
    with pytest.raises(rowdelta.ExportError, match=r"old\.Tower.*register_serializer"):
        rowdelta.load(path, rebuild=True)
    register(new := tower_class("new"), aliases=["old.Tower"])
    program = rowdelta.load(path, rebuild=True)
    assert type(program.get_submodule("towers.0")) is new
    assert torch.equal(program(one([1])), model(one([1])))
    with pytest.raises(rowdelta.ArgumentError, match=r"already stands for new\.Tower"):
        register(tower_class("third"), aliases=["old.Tower"])


@pytest.mark.slow_on_sim
def test_a_subclass_is_never_rebuilt_as_its_base(tmp_path):
    class Doubled(EmbeddingBagCollection):
        def forward(self, features):
            pooled = super().forward(features)
            return KeyedTensor(pooled.keys(), pooled.length_per_key(), 2 * pooled.values())

    path = save(model := nn.Sequential(Doubled([bag("t", ["user"])])), tmp_path)
    with pytest.raises(rowdelta.ExportError, match=r"no serializer is registered for .*Doubled"):
        rowdelta.load(path, rebuild=True)
    rowdelta.register_serializer(Doubled)
    for rebuild in (False, True):
        program = rowdelta.load(path, rebuild=rebuild)
        assert torch.equal(program(one([5])).values(), model(one([5])).values())
        assert read(program.tracker) == {"0.embedding_bags.t": [5]}
    assert type(program.get_submodule("0")) is Doubled


@pytest.mark.slow_on_sim
def test_what_cannot_be_rebuilt_says_why():
    class Direct(Small):
        def forward(self, features):
            return self.ebc.forward(features).values()

    rowdelta.track(tracked := Small())
    for exported, message in [
        (torch.export.export(tracked, (one([1]),)), "only rowdelta.export"),
        (rowdelta.export(Small(), (one([1]),)).run_decompositions(), "transformed"),
        (rowdelta.export(Direct(), (one([1]),)), r"\.forward"),
    ]:
        with pytest.raises(rowdelta.ExportError, match=message):
            rowdelta.load(exported, rebuild=True)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_rebuilt_program_can_be_quantized(inplace, tmp_path):
    program = rowdelta.load(save(model := Small(pooling=PoolingType.MEAN), tmp_path), rebuild=True)
    quantized = quantize_embeddings(program, torch.qint8, inplace)
    tracker, features = quantized.tracker, kjt(bags := random_bags(1))
    assert torch.equal(
        quantized(features), quantize_embeddings(model, torch.qint8, False)(features)
    )
    torch.testing.assert_close(quantized(features), model(features), atol=0.01, rtol=0)
    assert read(tracker) == looked_up(SMALL_TABLES, bags)


@pytest.mark.host_only("FBGEMM's training kernels")
@pytest.mark.parametrize("name", MODELS)
def test_a_rebuilt_program_can_be_sharded(name, one_rank, tmp_path):
    model = MODELS[name]().eval()
    program = rowdelta.load(save(model, tmp_path, *request(0)[0]), rebuild=True)
    weights, stale = state(program), program.tracker
    sharded = shard(program, "table_wise")
    sharded.load_state_dict(copy.copy(weights))
    assert isinstance(sharded, DistributedModelParallel)
    with pytest.raises(rowdelta.TrackingError, match="track on the sharded"):
        stale.get_unique_ids()
    tracker = rowdelta.track(sharded)
    for seed in (1, 2):
        inputs, bags = request(seed, 2 + seed)
        torch.testing.assert_close(sharded(*inputs), model(*request(seed, 2 + seed)[0]))
        assert read(tracker) == looked_up(TABLES[name], bags)
