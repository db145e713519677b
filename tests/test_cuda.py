"""These need a GPU, and skip without one. scripts/gpu.sh runs them."""

import copy
import os
import subprocess
import sys
import threading

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from torch import nn

import rowdelta
from rowdelta import kernels
from rowdelta.kernels import backend, geometry, transfer
from rowdelta.kernels.backend import Backend
from rowdelta.model.storage.caches import RowCache
from rowdelta.ops import capture, drain, lookup, raw_ids, rows
from tests.support.models.batches import ROWS, kjt, one, random_bags
from tests.support.models.collisions import MAP, TABLE, Managed, features, hashed, traffic
from tests.support.models.kernels import check_all, check_capture
from tests.support.models.lookups import check_clamping, check_lookups
from tests.support.models.recommenders import SMALL_TABLES, Small
from tests.support.oracles import looked_up, read, same_state, train
from tests.support.streaming import check_bare_kernel, check_split

pytestmark = pytest.mark.cuda

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("kind", [Backend.TRITON, Backend.ATEN])
def test_the_kernels_match_python(kind, monkeypatch):
    assert backend.of(GPU) is Backend.TRITON
    monkeypatch.setattr(backend, "of", lambda device: kind)
    check_all(range(30), GPU)
    check_clamping(GPU)


@pytest.mark.parametrize("kind", [Backend.TRITON, Backend.ATEN])
@pytest.mark.parametrize("first_seed", range(0, 30, 6))
def test_the_lookups_match_torch(kind, first_seed, monkeypatch):
    monkeypatch.setattr(backend, "of", lambda device: kind)
    check_lookups(range(first_seed, first_seed + 6), GPU, exact=False)


def test_a_large_batch_has_its_lengths_added_up_first(monkeypatch):
    monkeypatch.setattr(kernels.triton.marks, "MAX_LENGTHS", 2)
    monkeypatch.setattr(kernels.triton.lookup, "MAX_LENGTHS", 2)
    for seed in range(30):
        check_capture(seed, GPU, counts_malformed=True)
    check_lookups(range(6), GPU, exact=False)
    check_clamping(GPU)


def test_offsets_beyond_32_bits():
    rows = 2**31 + 1000
    model = nn.Embedding(rows, 1, dtype=torch.float16, device=GPU)
    tracker, ids = rowdelta.track(model), torch.tensor([5, 2**31 - 1, rows - 1], device=GPU)
    values = model(ids).detach()
    delta = tracker.get_delta()
    assert torch.equal(delta.tables[""].ids, ids) and torch.equal(delta.tables[""].values, values)
    delta.tables[""].values.fill_(7)
    rowdelta.apply_delta(model, delta)
    assert model(ids).view(-1).tolist() == [7] * 3


def test_many_threads_insert_the_same_raw_ids():
    raw = torch.randint(-(2**62), 2**62, (50_000,), device=GPU)
    raw = raw[(torch.rand(2_000_000, device=GPU) ** 8 * len(raw)).long()]
    pairs, dropped = raw.new_zeros(1_000_001, 2), raw.new_zeros(1)
    raw_ids.op(pairs, dropped, raw, raw % 3)
    found, lost = transfer.run(raw_ids.drain(pairs, dropped))
    assert sorted(found.tolist()) == [[raw, raw % 3] for raw in raw.unique().tolist()] and not lost


class Ops:
    """A call of each op on buffers that stay where they are."""

    def __init__(self):
        (_, self.base), size = geometry.allocate([1000, 1000])
        self.marks = torch.zeros(size, dtype=torch.uint8, device=GPU)
        self.values = torch.tensor([1, 2, 3, 1000], device=GPU)
        self.lengths = torch.tensor([1, 0, 1, 2], device=GPU)
        self.counts, self.pairs = self.values.new_zeros(2, 2), self.values.new_zeros(4097, 2)
        self.ids, self.moved = self.values.new_zeros(8), self.values.new_zeros(3)
        self.dropped = self.values.new_zeros(1)

    def __call__(self):
        routes = [0, 0, 1000, 1, self.base, 1000]
        capture.op(self.marks, self.counts, self.values, self.lengths, routes, 2, "")
        raw_ids.op(self.pairs, self.dropped, self.values, self.lengths)
        drain.op(self.marks, [1000, 1000], self.ids, self.moved)

    def drained(self):
        *counts, _ = self.moved.tolist()
        return [ids.tolist() for ids in self.ids[: sum(counts)].split(counts)]


@pytest.mark.parametrize("kind", [Backend.TRITON, Backend.ATEN])
def test_no_op_syncs(kind, monkeypatch):
    monkeypatch.setattr(backend, "of", lambda device: kind)
    ops, table, some = Ops(), torch.randn(9, 4, device=GPU), torch.empty(4, 4, device=GPU)
    torch.cuda.set_sync_debug_mode("error")
    try:
        ops()
        rows.gather_op([table], [ops.values], [some])
        rows.patch_op([table], [ops.values], [-some])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert ops.drained() == [[1], [2, 3]] and ops.counts.tolist() == [[1, 0], [3, 1]]
    assert some[:3].all() and torch.equal(table[1:4], -some[:3])


@pytest.mark.parametrize("kind", [Backend.TRITON, Backend.ATEN])
def test_capture_and_drain_inside_a_cuda_graph(kind, monkeypatch):
    monkeypatch.setattr(backend, "of", lambda device: kind)
    ops, graph = Ops(), torch.cuda.CUDAGraph()
    ops()
    with torch.cuda.graph(graph):
        ops()
    ops.values.copy_(torch.tensor([7, 8, 9, 999]))
    graph.replay()
    assert ops.drained() == [[7], [8, 9, 999]]


def test_the_drain_makes_no_copy_of_the_marks():
    tracker = rowdelta.track(model := nn.Embedding(50_000_000, 1, device=GPU))
    model(ids := torch.randint(50_000_000, (1000,), device=GPU))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert torch.equal(tracker.get_unique_ids()[""], ids.unique())
    assert torch.cuda.max_memory_allocated() - before < 1_000_000


@pytest.mark.parametrize("kind", [Backend.TRITON, Backend.ATEN])
def test_a_tracked_model_compiled_to_cuda_graphs(kind, monkeypatch):
    monkeypatch.setattr(backend, "of", lambda device: kind)
    torch.compiler.reset()
    model = nn.Sequential(nn.EmbeddingBag(1234 + kind.value, 8), nn.Linear(8, 1)).to(GPU)
    tracker, compiled = rowdelta.track(model), torch.compile(model, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    with torch.no_grad():
        for _ in range(5):  # it warms up, records, and then replays
            output = compiled(batch := torch.randint(1234, (4, 3), device=GPU)).clone()
            assert read(tracker)["0"] == batch.unique().tolist()
            with tracker.paused():
                torch.testing.assert_close(output, model(batch))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def test_the_lookup_op_stays_out_of_cuda_graphs():
    weights, lengths = [torch.randn(9, 4, device=GPU)], torch.tensor([2, 1], device=GPU)

    def pooled(ids):
        return lookup.op(weights, ids + 1, lengths, None, [0, 0, 0], 1) * 2

    compiled = torch.compile(pooled, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        ids = torch.randint(8, (3,), device=GPU)
        torch.testing.assert_close(compiled(ids), pooled(ids))


def test_without_a_c_compiler(tmp_path):
    code = """
import torch, rowdelta
tracker = rowdelta.track(model := torch.nn.Embedding(9, 4, device="cuda"))
model(torch.tensor([7, 1], device="cuda"))
assert tracker.get_delta().tables[""].ids.tolist() == [1, 7]
"""
    env = {**os.environ, "TRITON_CACHE_DIR": str(tmp_path), "CC": str(tmp_path / "absent")}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("needs a C compiler") == 1, done.stderr


def test_a_flush_is_ordered_with_the_prefetches():
    class Kernel:
        """As FBGEMM's, whose prefetch fills a line, and only later gives it its new tag."""

        prefetch_stream = torch.cuda.Stream()
        line, tag = torch.zeros(1, device=GPU), torch.zeros(1, dtype=torch.int64, device=GPU)
        table = torch.arange(50.0, device=GPU)

        def prefetch(self, row):
            with torch.cuda.stream(self.prefetch_stream):
                self.line.copy_(self.table[row])
                torch.cuda._sleep(1_000_000)
                self.tag.fill_(row)

        def flush(self):
            self.table.index_copy_(0, self.tag, self.line)

    kernel = Kernel()
    torch.cuda.synchronize()
    for row in range(1, 50):
        kernel.prefetch(row)
        RowCache(kernel).flush()
    assert kernel.table.tolist() == list(range(50))


def test_an_apply_waits_for_requests_on_a_gpu_that_holds_no_table():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4, device=GPU))
    target, tracker = copy.deepcopy(model), rowdelta.track(model)
    before = target[1].weight.detach().clone()
    model[1].weight.data.add_(1)
    delta = tracker.get_delta()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        served = target[1].weight.detach().clone()
    rowdelta.apply_delta(target, delta)
    torch.cuda.synchronize()
    assert torch.equal(served, before) and same_state(target, model)


def test_a_load_allocates_nothing_on_the_exporters_gpu(tmp_path):
    model, ids = nn.Embedding(100_000, 8, device=GPU), torch.tensor([1, 2], device=GPU)
    rowdelta.save(rowdelta.export(model, (ids,)), tmp_path / "m.pt2")
    before = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
    program = rowdelta.load(tmp_path / "m.pt2", "cpu")
    assert torch.cuda.memory_stats()["allocated_bytes.all.allocated"] == before
    assert torch.equal(program(ids.cpu()), model(ids).cpu())


@pytest.mark.parametrize("kind", [Backend.TRITON, Backend.ATEN])
def test_lookups_on_another_stream_are_not_lost(kind, monkeypatch):
    """The captures are queued behind short waits, so that they run in the middle of drains."""
    monkeypatch.setattr(backend, "of", lambda device: kind)
    tracker = rowdelta.track(model := nn.Embedding(4_000_000, 1, device="cuda"))
    ids, seen = torch.randperm(4_000_000, device="cuda")[:1_000_000], []
    model(ids[:500]), tracker.clear()  # compiles
    torch.cuda.synchronize()

    def serve():
        with torch.cuda.stream(torch.cuda.Stream()):
            for batch in ids.split(500):
                torch.cuda._sleep(500_000)
                model(batch)
        torch.cuda.synchronize()

    (thread := threading.Thread(target=serve)).start()
    while thread.is_alive():
        seen.append(tracker.get_unique_ids()[""])
    seen.append(tracker.get_unique_ids()[""])
    assert torch.equal(torch.cat(seen).sort().values, ids.sort().values)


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


@torch.no_grad()
def test_a_whole_request_inside_a_cuda_graph():
    model, bags = Small(), random_bags(1)
    program = rowdelta.load(rowdelta.export(copy.deepcopy(model), (one([1]),)), "cuda")
    program(features := kjt(bags).to(GPU))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = program(features)
    program.tracker.clear()
    bags = {name: [[ROWS - 1 - row for row in bag] for bag in bags[name]] for name in bags}
    features.values().copy_(kjt(bags).values())
    graph.replay()
    torch.testing.assert_close(output.cpu(), model(kjt(bags)))
    assert read(program.tracker) == looked_up(SMALL_TABLES, bags)


@torch.no_grad()
def test_a_graph_is_recorded_while_a_replica_downloads(tmp_path):
    """The replica uploads a delta, or fills a whole new model, before it waits for the lock."""
    model, features = Small(), kjt(random_bags(1))
    program, on_gpu = rowdelta.export(copy.deepcopy(model), (one([1]),)), features.to(GPU)
    with rowdelta.Publisher(rowdelta.track(model), tmp_path, program=program) as publisher:
        publisher.publish(), publisher.flush()
        replica = rowdelta.Replica.open(tmp_path, device=GPU)
        lock, is_waiting = replica._request_lock, threading.Event()
        write = lock.write
        lock.write = lambda *args: (is_waiting.set(), write(*args))[1]
        for is_snapshot in (False, True):
            before = model(features)
            for parameter in model.parameters():
                parameter.add_(1)
            publisher.publish(snapshot=is_snapshot), publisher.flush()
            is_waiting.clear()
            with replica.pinned() as served:
                served(on_gpu)
                graph, syncing = torch.cuda.CUDAGraph(), threading.Thread(target=replica.sync)
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    syncing.start()
                    assert is_waiting.wait(60)
                    output = served(on_gpu)
                graph.replay()
                torch.testing.assert_close(output.cpu(), before)
            syncing.join()
            torch.testing.assert_close(replica(on_gpu).cpu(), model(features))


def test_rows_are_uploaded_on_another_stream_than_the_callers(monkeypatch):
    model = nn.Embedding(9, 4)
    target, tracker = copy.deepcopy(model).to(GPU), rowdelta.track(model)
    train(model, torch.optim.SGD(model.parameters(), 0.1), torch.tensor([1, 7]))
    streams, to_device = [], transfer.to_device

    def noting_the_stream(tensors, device):
        if any(tensor.is_cpu and tensor.is_floating_point() for tensor in tensors):
            streams.append(torch.cuda.current_stream())
        return to_device(tensors, device)

    monkeypatch.setattr(transfer, "to_device", noting_the_stream)
    rowdelta.apply_delta(target, tracker.get_delta())
    assert streams and torch.cuda.current_stream() not in streams
    assert torch.equal(target.weight.cpu(), model.weight)


def test_a_lookup_fails_an_assertion_for_an_id_out_of_range():
    code = """
import torch, rowdelta.ops.lookup
table, ids = torch.ones(9, 4, device="cuda"), torch.tensor([9], device="cuda")
print(rowdelta.ops.lookup.op([table], ids, ids - 8, None, [0, 0, 0], 1).tolist())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode and "an id is out of range" in done.stdout + done.stderr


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
