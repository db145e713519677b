"""These need a GPU, and skip without one. scripts/gpu.sh runs them."""

import copy
import threading

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from torch import nn

import rowdelta
from rowdelta.ops import capture, geometry, raw_ids, rowset
from tests.support.batches import ROWS, kjt, one, random_bags
from tests.support.collisions import MAP, TABLE, Managed, features, hashed, traffic
from tests.support.kernels import check_kernel
from tests.support.models import SMALL_TABLES, Small
from tests.support.oracles import looked_up, read, same_state, train
from tests.support.streaming import check_bare_kernel, check_split

pytestmark = pytest.mark.cuda


def test_the_triton_kernel_is_the_default_and_matches_python():
    kernel = capture.kernel_for(torch.device("cuda"))
    assert kernel.__module__ == "rowdelta.ops.cuda"
    for seed in range(40):
        check_kernel(kernel, seed, "cuda")
        check_kernel(capture.reference, seed, "cuda")


class Capturing:
    def __init__(self):
        (_, self.base), size = geometry.allocate([1000, 1000])
        self.marks = torch.zeros(size, dtype=torch.uint8, device="cuda")
        self.counts = torch.zeros(2, 2, dtype=torch.int64, device="cuda")
        self.values = torch.tensor([1, 2, 3, 1000], device="cuda")
        self.lengths = torch.tensor([1, 0, 1, 2], device="cuda")

    def __call__(self):
        routes = [0, 0, 1000, 1, self.base, 1000]
        capture.op(self.marks, self.counts, self.values, self.lengths, routes, 2, "")

    def drained(self):
        sets = rowset.RowSet(1000), rowset.RowSet(1000)
        for base, found in zip((0, self.base), sets, strict=True):
            rowset.drain(self.marks, base, 1000, [found])
        return [found.ids().tolist() for found in sets]


def test_capture_never_syncs():
    call, pairs = Capturing(), torch.zeros(4097, 2, dtype=torch.int64, device="cuda")
    dropped = pairs.new_zeros(1)
    call()  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
        raw_ids.op(pairs, dropped, call.values, call.lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert call.drained() == [[1], [2, 3]] and call.counts.tolist() == [[2, 0], [6, 2]]
    assert sorted(raw_ids.drain(pairs, dropped)[0].tolist()) == [[1, 1], [2, 0], [3, 1], [1000, 2]]


def test_capture_inside_a_cuda_graph():
    call, graph = Capturing(), torch.cuda.CUDAGraph()
    call()
    call.drained()
    with torch.cuda.graph(graph):
        call()
    call.values.copy_(torch.tensor([7, 8, 9, 999]))
    graph.replay()
    assert call.drained() == [[7], [8, 9, 999]]


def test_lookups_on_another_stream_are_not_lost():
    tracker = rowdelta.track(model := nn.Embedding(100_000, 4, device="cuda"))
    ids, seen = torch.randperm(100_000, device="cuda")[:80_000], set()
    torch.cuda.synchronize()

    def serve():
        with torch.cuda.stream(torch.cuda.Stream()):
            for batch in ids.split(100):
                model(batch)
        torch.cuda.synchronize()

    (thread := threading.Thread(target=serve)).start()
    while thread.is_alive():
        seen.update(read(tracker)[""])
    assert seen.union(read(tracker)[""]) == set(ids.tolist())


@pytest.mark.parametrize("mode", ["id_only", "embedding", "momentum_diff"])
def test_train_publish_and_serve(mode, tmp_path):
    model = nn.Sequential(nn.EmbeddingBag(ROWS, 8), nn.Linear(8, 1))
    tracker, example = rowdelta.track(model, mode), torch.randint(ROWS, (4, 3))
    rowdelta.save(rowdelta.export(model, (example,)), tmp_path / "m.pt2")
    replica = rowdelta.Replica(rowdelta.load(tmp_path / "m.pt2", "cuda"), tmp_path / "log")
    optimizer = torch.optim.Adagrad(model.cuda().parameters())
    with rowdelta.Publisher(tracker, tmp_path / "log") as publisher:
        for _ in range(3):
            train(model, optimizer, batch := torch.randint(ROWS, (4, 3), device="cuda"))
            assert tracker.get_unique()["0"].ids.tolist() == batch.unique().tolist()
            publisher.publish()
    assert replica.sync() == 3 and same_state(replica.target, model)
    torch.testing.assert_close(replica(batch), model(batch))
    assert read(replica.target.tracker)["0"] == batch.unique().tolist()


def test_a_loaded_collection():
    model = Small()
    program = rowdelta.load(rowdelta.export(copy.deepcopy(model), (one([1]),)), "cuda")
    output = program(kjt(bags := random_bags(1)).to(torch.device("cuda")))
    torch.testing.assert_close(output.cpu(), model(kjt(bags)))
    assert read(program.tracker) == looked_up(SMALL_TABLES, bags)


def test_the_streamer_copies_from_the_device():
    check_split("cuda")


@pytest.mark.fbgemm_cuda
@pytest.mark.parametrize("location", [EmbeddingLocation.DEVICE, EmbeddingLocation.MANAGED_CACHING])
def test_a_bare_fbgemm_kernel(location, tmp_path):
    check_bare_kernel(location, tmp_path)


@pytest.mark.fbgemm_cuda
def test_hash_zch_evictions():
    device = torch.device("cuda")
    model, replica = (Managed(hashed(device, evicts=True)).to(device) for _ in range(2))
    replica.load_state_dict(model.state_dict())
    replica.get_submodule(MAP).reset_intrainer_bulk_eval_mode()
    tracker, optimizer = rowdelta.track(model), torch.optim.SGD(model.parameters(), 0.05)
    for step in range(40):
        train(model, optimizer, features([abs(raw) for raw in traffic(step)]).to(device))
        rowdelta.apply_delta(replica, tracker.get_delta())
    assert len(tracker.get_raw_ids()[TABLE].evicted_rows)
    model.get_submodule(MAP).reset_intrainer_bulk_eval_mode()
    owners = model.state_dict()[f"{MAP}._hash_zch_identities"].view(-1).tolist()
    resident = features([raw for raw in owners if raw != -1]).to(device)
    assert torch.equal(replica(resident), model(resident))
