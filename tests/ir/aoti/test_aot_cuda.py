"""Packages compiled on a GPU. Each test compiles its own, so they can run side by side."""

import gc
import zipfile

import pytest
import torch
from torch import nn

import rowdelta
from tests.support import packages
from tests.support.models.batches import request
from tests.support.models.recommenders import MODELS, TABLES
from tests.support.oracles import looked_up, read

pytestmark = pytest.mark.cuda

GPU = torch.device("cuda", 0)


def on_gpu(seed, *shape):
    (dense, features), bags = request(seed, *shape)
    dense, features = dense.to(GPU), features.to(GPU)
    return (dense, features), [dense, features.values(), features.lengths()], bags


def source_of(path):
    with zipfile.ZipFile(path) as file:
        names = [name for name in file.namelist() if name.endswith(".wrapper.cpp")]
        return "".join(file.read(name).decode() for name in names)


@pytest.mark.parametrize(("name", "lowering"), [("dlrm", "aten"), ("sequence", "ops")])
def test_a_package_captures_and_follows_a_log(name, lowering, tmp_path):
    model, path = MODELS[name]().eval().to(GPU), tmp_path / "model.pt2"
    rowdelta.aot_compile(model, on_gpu(0)[0], path, lowering=lowering, entry_points=False)
    assert ("capture_kernel" in source_of(path)) == (lowering == "aten")
    with pytest.raises(rowdelta.ArgumentError, match="holds code for cuda"):
        rowdelta.aot_load(path, device="cpu")

    program = rowdelta.aot_load(path, device="cuda")
    with rowdelta.Publisher(rowdelta.track(model), tmp_path / "log") as publisher:
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(2)
        publisher.publish()
    rowdelta.Replica(program, tmp_path / "log").sync()
    for seed, shape in enumerate([(4, 3), (1, 3), (2000, 5), (2, 0), (1, 0)]):
        inputs, _, bags = on_gpu(seed, *shape)
        torch.testing.assert_close(program(*inputs), model(*on_gpu(seed, *shape)[0]))
        assert read(program.tracker) == looked_up(TABLES[name], bags)
    assert not any(stats.out_of_range for stats in all_stats(program))

    (dense, features), _, _ = on_gpu(1)
    with pytest.raises(rowdelta.ArgumentError, match="is on cpu, not on cuda:0"):
        program(dense.cpu(), features)
    lengths = features.lengths() * 1000 - 7
    program(dense, type(features)(features.keys(), features.values(), lengths=lengths))
    assert all(stats.out_of_range == 1 for stats in all_stats(program))


def all_stats(program):
    return [one for table in program.tracker.feature_stats().values() for one in table.values()]


def test_the_gpu_holds_the_weights_once(tmp_path):
    model, ids = nn.Sequential(nn.Embedding(2**20, 64)).to(GPU), torch.arange(4, device=GPU)
    counted = {"aot_inductor.weight_use_caching_allocator": True}  # the code's own copy too
    rowdelta.aot_compile(
        model, (ids,), tmp_path / "model.pt2", inductor_configs=counted, entry_points=False
    )
    gc.collect()
    before = torch.cuda.memory_allocated()
    program = rowdelta.aot_load(tmp_path / "model.pt2")
    assert torch.equal(program(ids), model(ids))
    assert 2**28 <= torch.cuda.memory_allocated() - before < 2**28 * 1.1


def test_deltas_between_hosts(tmp_path):
    model, other = (packages.mixed(seed, GPU, fbgemm=False) for seed in (0, 1))
    other.head.load_state_dict(model.head.state_dict())
    path = tmp_path / "model.pt2"
    rowdelta.aot_compile(model, packages.mixed_request(model, 0)[0], path, weights=False)
    packages.check_deltas_between_hosts(path, model, other)
    packages.check_bad_patches(path, model, knows_the_text=torch.__version__ >= "2.13")


def test_the_cpp_host(tmp_path):
    model, path = MODELS["dlrm"]().eval().to(GPU), tmp_path / "model.pt2"
    rowdelta.aot_compile(model, on_gpu(0)[0], path)
    requests = [on_gpu(seed, *shape) for seed, shape in enumerate([(4, 3), (1, 2), (2, 0)])]
    packages.check_cpp_host(path, model, TABLES["dlrm"], requests, tmp_path)


def test_raw_ids_are_captured_by_the_embedded_kernel(tmp_path):
    class Mapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(10, 4)
            self.register_buffer("pairs", torch.zeros(4097, 2, dtype=torch.int64))
            self.register_buffer("dropped", torch.zeros(1, dtype=torch.int64))

        def forward(self, raw):
            torch.ops.rowdelta.capture_raw(self.pairs, self.dropped, raw, raw % 10)
            return self.table(raw % 10)

    raw, path = torch.randint(2**50, (300,), device=GPU).repeat(2), tmp_path / "model.pt2"
    rowdelta.aot_compile(Mapped().to(GPU), (raw[:5],), path, entry_points=False)
    assert "insert_pairs_kernel" in source_of(path)
    program = rowdelta.aot_load(path)
    program(raw[:0])
    program(raw)
    held = [pair for pair in program.pairs[:-1].tolist() if pair[1]]
    assert sorted(held) == sorted([one, one % 10 + 1] for one in set(raw.tolist()))
