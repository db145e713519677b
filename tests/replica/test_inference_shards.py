"""What ``shard_quant_model`` returns is tracked, and follows a log."""

import copy

import pytest
import torch
from torch import optim
from torchrec.distributed import global_settings
from torchrec.distributed.planner import ParameterConstraints
from torchrec.inference.modules import shard_quant_model

import rowdelta
from tests.support.models.batches import kjt, random_bags
from tests.support.models.inference import READS, Served, for_inference
from tests.support.oracles import looked_up, read, train

pytestmark = pytest.mark.host_only("TorchRec places inference shards on the CPU or on CUDA")


class _NoGroup:
    def __deepcopy__(self, memo):
        return self


@pytest.fixture(autouse=True)
def shards_stay_on_the_cpu(monkeypatch):
    c10d = torch._C._distributed_c10d
    if not hasattr(c10d, "ProcessGroupNCCL"):  # TorchRec names it as it copies a feature processor
        monkeypatch.setattr(c10d, "ProcessGroupNCCL", _NoGroup, raising=False)
    before = global_settings.get_propogate_device()
    global_settings.set_propogate_device(True)
    yield
    global_settings.set_propogate_device(before)


def sharded(model, plan="table_wise", world_size=2, split=True, **kwargs):
    """With blank shards, and the state to fill them. TorchRec cannot shard a float16 table."""
    dtypes = {"a": torch.quint4x2, "c": torch.quint2x4}
    quantized = for_inference(model, split=split, per_table_weight_dtype=dtypes, **kwargs)
    constraints = {name: ParameterConstraints([plan], min_partition=8) for name in READS}
    state = {k: v for k, v in quantized.sparse[0].state_dict().items() if k.startswith("embedding")}
    served, _ = shard_quant_model(quantized, world_size, "cpu", "cpu", constraints=constraints)
    return served, state


def kernel_bytes(served):
    return torch.cat([kernel.weights_host for kernel in served.sparse[0].tbes_configs()])


@pytest.mark.parametrize(
    ("kind", "plan", "world_size"),
    [
        ("pooled", "table_wise", 1),
        ("weighted", "table_wise", 2),
        ("pooled", "row_wise", 3),
        ("pooled", "column_wise", 2),
        ("sequence", "table_wise", 2),
        ("sequence", "row_wise", 3),
        ("processed", "table_wise", 2),
        ("processed", "column_wise", 2),
    ],
)
def test_it_is_tracked_and_follows_a_log(kind, plan, world_size, tmp_path):
    model, bags = Served(kind), random_bags(0, batch=12)
    features = kjt(bags, weighted=kind == "weighted")
    served, _ = sharded(model, plan, world_size)
    tracker, replica = rowdelta.track(served), rowdelta.Replica(served, tmp_path)
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        for _ in range(2):
            train(model, optim.SGD(model.parameters(), 0.001), features)
            publisher.publish()
            publisher.flush()
            replica.sync()
            with torch.no_grad():
                output = replica(features)

    fresh, state = sharded(model, plan, world_size)
    fresh.sparse[0].load_state_dict(state, strict=False)
    assert torch.equal(kernel_bytes(served), kernel_bytes(fresh)) and kernel_bytes(fresh).any()
    with torch.no_grad():
        assert torch.equal(output, fresh(features))
    assert read(tracker) == looked_up(model.tables, bags)
    for fqn, reads in model.tables.items():
        counts = {name: (2 * sum(map(len, bags[name])), 0) for name in reads}
        assert tracker.feature_stats()[fqn] == counts


def test_each_device_gets_the_feature_processor():
    model, features = Served("processed"), kjt(random_bags(0))
    served, _ = sharded(model)
    copies = served.sparse[0].feature_processors_per_rank
    copies[1] = copy.deepcopy(copies[1])  # on a CPU they share their memory
    tracker = rowdelta.track(model)
    train(model, optim.SGD(model.parameters(), 0.1), features)
    rowdelta.apply_delta(served, tracker.get_delta())
    trained = model.sparse[0]._feature_processors.position_weights["item"]
    assert all(torch.equal(its.position_weights["item"], trained) for its in copies)


def test_a_pipeline_is_tracked_until_the_tracker_is_detached():
    collection, bags = sharded(Served("pooled"), "row_wise")[0].sparse[0], random_bags(0)
    tracker = rowdelta.track(collection, skip=["a", "b", "c"])
    collection.input_dist(collection.create_context(), kjt(bags))
    assert read(tracker) == looked_up({"embedding_bags.d": ["item"]}, bags)
    tracker.mark("embedding_bags.d", [0, 49])
    assert read(tracker) == {"embedding_bags.d": [0, 49]}
    tracker.detach()
    assert "input_dist" not in vars(collection) and not hasattr(collection, "_rowdelta")


def test_what_is_refused():
    served, _ = sharded(Served("pooled"))
    with pytest.raises(rowdelta.ExportError, match=r"'sparse\.0' is sharded for inference"):
        rowdelta.export(served, (kjt(random_bags(0)),))
    assert not hasattr(served.sparse[0], "_rowdelta")
    padded, _ = sharded(Served("pooled"), "column_wise", split=False)
    with pytest.raises(rowdelta.TrackingError, match=r"table 'a' do not make up.*split_scale_bias"):
        rowdelta.track(padded)


@pytest.mark.parametrize("kind", ["pooled", "sequence"])
@torch.no_grad()
def test_keys_in_another_order_are_never_misread(kind, tmp_path):
    model, features = Served(kind), kjt(random_bags(0, batch=12))
    reordered = features.permute([2, 0, 1])
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        publisher.publish()

    warmed_up = for_inference(model)
    expected = warmed_up(features)
    replica = rowdelta.Replica(warmed_up, tmp_path)
    assert replica.sync() == 1 and torch.equal(replica(reordered), expected)

    replica = rowdelta.Replica(sharded(model)[0], tmp_path)
    assert replica.sync() == 1 and torch.equal(replica(features), replica(features))
    with pytest.raises(rowdelta.ArgumentError, match="keeps the order of its first batch"):
        replica(reordered)
