"""TorchRec's fused collections, which train in backward, under the fqns of the plain ones."""

import copy

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.fused_embeddingbag import FusedEmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.modules import fused_embedding_modules
from torchrec.optim import RowWiseAdagrad

import rowdelta
from tests.support.models.batches import kjt, one, random_bags
from tests.support.models.recommenders import ITEM, SMALL_TABLES, USER, Small, bag, sequence
from tests.support.oracles import looked_up, read, same_state, state
from tests.support.sharding import CPU

pytestmark = pytest.mark.host_only("FBGEMM's training kernels are for the CPU")


def fuse(model, device=CPU):
    return fused_embedding_modules.fuse_embedding_optimizer(
        model, RowWiseAdagrad, {"lr": 0.1}, device
    )


def two_kernels():
    return Small(pooling=PoolingType.MEAN)


def moved(before, model, fqn):
    key = f"{fqn}.weight"
    return (before[key] != model.state_dict()[key]).any(1).nonzero().view(-1).tolist()


@pytest.mark.parametrize(
    "mode", ["id_only", "embedding", "momentum_last", "momentum_diff", "rowwise_adagrad"]
)
def test_rows_that_backward_trains_after_a_read_are_pending(mode):
    model, bags = fuse(two_kernels()), random_bags(0)
    tracker, before = rowdelta.track(model, mode=mode), state(model)
    assert tracker.fqn_to_feature_names() == SMALL_TABLES
    loss = model(kjt(bags)).square().sum()
    assert read(tracker) == looked_up(SMALL_TABLES, bags)
    loss.backward()
    for fqn, rows in tracker.get_unique().items():
        assert rows.ids.tolist() == moved(before, model, fqn) != []
        if mode == "embedding":
            assert torch.equal(rows.states, before[f"{fqn}.weight"][rows.ids])
        elif mode != "id_only":
            assert (rows.states > 0).all()


def test_writes_to_its_parameters_are_pending():
    model = fuse(two_kernels())
    tracker = rowdelta.track(model)
    nn.init.zeros_(model.ebc.embedding_bags["user"].weight)
    assert read(tracker) == {USER: list(range(50)), ITEM: []}
    model.load_state_dict(two_kernels().state_dict())
    assert read(tracker) == {USER: list(range(50)), ITEM: list(range(50))}


@pytest.mark.parametrize("fused_trainer", [True, False])
def test_every_kind_of_replica_follows(fused_trainer, tmp_path):
    model = fuse(two_kernels()) if fused_trainer else two_kernels()
    exported = [rowdelta.export(fuse(two_kernels()), (one([1]),)) for _ in range(2)]
    targets = [two_kernels(), fuse(two_kernels()), copy.deepcopy(fuse(two_kernels()))]
    targets += [rowdelta.load(exported[0]), rowdelta.load(exported[1], rebuild=True)]
    replicas = [rowdelta.Replica(target, tmp_path) for target in targets]
    optimizer, probe = torch.optim.SGD(model.parameters(), 0.1), kjt(random_bags(9))
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        for seed in range(2):
            before = state(model)
            model(kjt(random_bags(seed))).square().sum().backward()
            optimizer.step()
            assert moved(before, model, ITEM)
            publisher.publish()
    for replica in replicas:
        replica.sync()
        assert same_state(replica.target, model) and replica.audit() == []
        torch.testing.assert_close(replica(probe), model(probe))


def test_export_keeps_the_skip_list_and_leaves_the_model_fused(tmp_path):
    model, bags = fuse(Small(is_weighted=True)), random_bags(1)
    tracker, collection = rowdelta.track(model, skip=["user"]), model.ebc
    example = kjt(random_bags(0), weighted=True)
    rowdelta.save(rowdelta.export(model, (example,)), tmp_path / "m.pt2")
    assert model.ebc is collection and read(tracker) == {ITEM: []}
    program, features = rowdelta.load(tmp_path / "m.pt2"), kjt(bags, weighted=True)
    torch.testing.assert_close(program(features), model(features))
    assert read(program.tracker) == read(tracker) == {ITEM: looked_up(SMALL_TABLES, bags)[ITEM]}


def test_what_a_plain_collection_would_answer_differently_is_not_exported():
    tables = [
        bag("a", ["user"]),
        bag("b", ["item"], pooling=PoolingType.MEAN),
        bag("c", ["history"]),
    ]
    model, plain = fuse(EmbeddingBagCollection(tables)), EmbeddingBagCollection(tables)
    plain.load_state_dict(model.state_dict())
    features = one([1], [2], [3])
    assert not torch.equal(model(features)["item"], plain(features)["item"])
    with pytest.warns(rowdelta.RowDeltaWarning, match="wrong keys"):
        rowdelta.track(model)
    with pytest.raises(rowdelta.ExportError, match="mixes up its outputs"):
        rowdelta.export(model, (features,))

    hooked = fuse(Small())
    hooked.ebc.register_forward_hook(lambda *_: None)
    with pytest.raises(rowdelta.ExportError, match=r"'ebc'.*forward hooks"):
        rowdelta.export(hooked, (features,))


def test_sequences(monkeypatch):
    lookups = fused_embedding_modules._BatchedFusedEmbeddingLookups
    monkeypatch.setattr(  # TorchRec only allows a GPU here, though the kernel also runs on a CPU
        fused_embedding_modules,
        lookups.__name__,
        lambda *args, **options: lookups(*args, **options | {"device": CPU}),
    )
    tables = [sequence("item", ["item", "history"]), sequence("user", ["user"])]
    model = fuse(EmbeddingCollection(tables), torch.device("meta"))
    tracker, before = rowdelta.track(model), state(model)
    program = rowdelta.load(rowdelta.export(copy.deepcopy(model), (kjt(random_bags(0)),)))
    features = one([1], [2], [3, 4])
    sum(rows.values().sum() for rows in model(features).values()).backward()
    delta = tracker.get_delta()
    for fqn, ids in {"embeddings.item": [2, 3, 4], "embeddings.user": [1]}.items():
        assert delta.tables[fqn].ids.tolist() == moved(before, model, fqn) == ids
    rowdelta.apply_delta(program, delta)
    assert torch.equal(program(features)["history"].values(), model(features)["history"].values())


def test_sharded(one_rank, tmp_path):
    model, sharders = fuse(Small(), torch.device("meta")), [FusedEmbeddingBagCollectionSharder()]
    # TorchRec cannot make these tables data-parallel on a CPU.
    constraints = dict.fromkeys(["user", "item"], ParameterConstraints(["table_wise"]))
    plan = EmbeddingShardingPlanner(Topology(1, "cpu"), constraints=constraints).plan(
        model, sharders
    )
    model = DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)
    replica, features = rowdelta.Replica(Small(), tmp_path), kjt(random_bags(0))
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        publisher.publish()
        untrained = model(features)
        untrained.square().sum().backward()
        publisher.publish()
    replica.sync()
    assert not torch.equal(model(features), untrained)
    torch.testing.assert_close(replica(features), model(features))
