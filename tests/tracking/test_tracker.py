import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
import torchrec.fx
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    KeyedJaggedTensor,
    PoolingType,
)

import rowdelta
from tests.support.models.batches import ROWS, kjt, one, random_bags
from tests.support.models.recommenders import ITEM, USER, Small, bag, collection, sequence
from tests.support.oracles import looked_up, read, same_state, train
from tests.support.processes import on_this_device


class Mixed(nn.Module):
    """Shared features, shared table names, a namesake dense layer, and both kinds of pooling."""

    def __init__(self):
        super().__init__()
        self.item = nn.Linear(2, 2)
        self.a = collection(pooling=PoolingType.MEAN)
        self.b = EmbeddingBagCollection([bag("item", ["item"]), bag("x", ["item"])], True)
        self.c = EmbeddingCollection([sequence("item", ["history", "user"])])

    def forward(self, features):
        parts = [self.a(features), self.b(features), *self.c(features).values()]
        return torch.cat([part.values().flatten() for part in parts])


MIXED_TABLES = {
    "a.embedding_bags.user": ["user"],
    "a.embedding_bags.item": ["item", "history"],
    "b.embedding_bags.item": ["item"],
    "b.embedding_bags.x": ["item"],
    "c.embeddings.item": ["history", "user"],
}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("offsets", [False, True])
def test_lookups_match_a_python_set_and_tracking_is_invisible(dtype, offsets):
    model = Mixed()
    plain = copy.deepcopy(model)
    tracker = rowdelta.track(model)
    assert tracker.fqn_to_feature_names() == MIXED_TABLES
    for seed in range(6):
        names = ["unused", "history", "user", "item"][:: 1 if seed % 2 else -1]
        batches = [random_bags(seed + i, 1 + seed, seed, features=names) for i in (0, 100)]
        for bags in batches:
            outputs = [m(kjt(bags, dtype, True, offsets)) for m in (model, plain)]
            assert torch.equal(*outputs)
            sum(output.square().sum() for output in outputs).backward()
        assert read(tracker) == looked_up(MIXED_TABLES, *batches)
    assert list(model.state_dict()) == list(plain.state_dict())
    assert all(
        torch.equal(p.grad, q.grad)
        for p, q in zip(model.parameters(), plain.parameters(), strict=True)
        if q.grad is not None
    )


def test_idle_tables_are_listed_with_empty_ids():
    ids = rowdelta.track(Small()).get_unique_ids()
    assert list(ids) == [USER, ITEM]
    assert all(t.shape == (0,) and t.dtype == torch.int64 for t in ids.values())


def test_step_changes_no_result():
    tracker = rowdelta.track(model := Small())
    read(tracker)
    model(one([3, 4]))
    tracker.step()
    model.ebc.forward(one([5, 6]))
    assert read(tracker)[USER] == [3, 4, 5, 6] and tracker.steps == 1


def test_consumers_peek_and_clear():
    tracker = rowdelta.track(model := Small(), consumers=["a", "b"])
    model(one([1]))
    assert read(tracker, "a", peek=True)[USER] == read(tracker, "a")[USER] == [1]
    tracker.add_consumer("late")
    model(one([2]))
    tracker.clear("a")
    assert [read(tracker, name)[USER] for name in ("a", "b", "late")] == [[], [1, 2], [2]]
    with pytest.raises(rowdelta.ArgumentError, match="'default' is not one of"):
        tracker.get_unique_ids()


def test_tied_tables_and_a_shared_collection_report_each_others_rows():
    model = Small()
    model.ebc.embedding_bags["item"].weight = model.ebc.embedding_bags["user"].weight
    model.again = model.ebc
    tracker = rowdelta.track(model)
    model(one([1], [2]))
    assert list(read(tracker).values()) == [[1, 2]] * 4


def test_skip():
    tracker = rowdelta.track(model := Mixed(), skip=["b", "embedding_bags.user"])
    model(kjt(bags := random_bags(0), weighted=True))
    kept = {fqn: MIXED_TABLES[fqn] for fqn in ("a.embedding_bags.item", "c.embeddings.item")}
    assert read(tracker) == looked_up(kept, bags)
    with pytest.raises(rowdelta.ArgumentError, match="'use' matches none"):
        rowdelta.track(Small(), skip=["use"])


def test_a_module_that_stands_twice_is_skipped_at_both_paths_or_neither():
    model = Small()
    model.again = model.ebc
    with pytest.raises(rowdelta.ArgumentError, match="are one module"):
        rowdelta.track(model, skip=["again.embedding_bags.user"])
    assert list(read(rowdelta.track(model, skip=["user"]))) == [ITEM, "again.embedding_bags.item"]


def test_paused_hides_this_threads_lookups_but_no_change():
    tracker, other = rowdelta.track(model := Small()), rowdelta.track(other_model := Small())
    with tracker.paused():
        model(one([1]))
        other_model(one([1]))
        thread = threading.Thread(target=model, args=(one([2]),))
        thread.start()
        thread.join()
        train(model, torch.optim.SGD(model.parameters(), 0.1), one([3]))
    model(one([4]))
    assert (read(tracker)[USER], read(other)[USER]) == ([2, 3, 4], [1])


def test_record_ids_and_mark():
    tracker = rowdelta.track(Small())
    tracker.record_ids(kjt({"history": [[1, ROWS, -1]], "other": [[2]]}))
    assert read(tracker) == {USER: [], ITEM: [1]}
    tracker.mark(USER, [5])
    tracker.mark(ITEM)
    assert read(tracker) == {USER: [5], ITEM: list(range(ROWS))}


@pytest.mark.host_only("an id out of range stops a GPU for good")
@pytest.mark.parametrize("bad", [-1, ROWS, 512, 2**40])
def test_an_id_out_of_range_marks_nothing_and_is_counted(bad):
    tracker = rowdelta.track(model := Small())
    with pytest.raises((RuntimeError, IndexError)):
        model(one([bad, 1]))
    assert read(tracker) == {USER: [1], ITEM: []}
    assert tracker.feature_stats(reset=True) == {
        USER: {"user": (2, 1)},
        ITEM: {"item": (0, 0), "history": (0, 0)},
    }
    assert tracker.feature_stats()[USER] == {"user": (0, 0)}


def test_per_feature_batch_sizes():
    tracker = rowdelta.track(model := Small())
    keys = ["user", "item", "history"]
    features = KeyedJaggedTensor(
        keys,
        torch.tensor([7, 1, 2, 3, 4]),
        lengths=torch.tensor([1, 1, 1, 2]),
        stride_per_key_per_rank=[[1], [2], [1]],
        inverse_indices=(keys, torch.tensor([[0, 0], [0, 1], [0, 0]])),
    )
    assert model(features).shape == (2, 1)
    assert read(tracker) == {USER: [7], ITEM: [1, 2, 3, 4]}


def test_detach_restores_the_model():
    model = Small()
    before = repr(model), set(vars(model)), set(vars(model.ebc))
    tracker = rowdelta.track(model)
    with pytest.raises(rowdelta.TrackingError, match="already tracked"):
        rowdelta.track(model)
    tracker.detach()
    assert (repr(model), set(vars(model)), set(vars(model.ebc))) == before
    with pytest.raises(rowdelta.TrackingError, match="detached"):
        tracker.get_unique_ids()
    assert read(rowdelta.track(model)) == {USER: [], ITEM: []}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_independent(clone):
    tracker = rowdelta.track(model := Small(), mode="embedding")
    twin = clone(model)
    twin(one([1]))
    twin.load_state_dict(Small().state_dict())
    assert read(tracker)[USER] == [] and not same_state(model, twin)
    twin_tracker = rowdelta.track(twin)
    twin(one([2]))
    assert read(twin_tracker)[USER] == [2]


def test_copying_model_and_tracker_together():
    tracker = rowdelta.track(model := Small())
    model(one([1]))
    twin, twin_tracker = copy.deepcopy((model, tracker))
    twin(one([2]))
    assert (read(tracker)[USER], read(twin_tracker)[USER]) == ([1], [1, 2])
    model.tracker = tracker
    with pytest.raises(rowdelta.TrackingError, match="detached"):
        copy.deepcopy(model).tracker.get_unique_ids()


def test_a_tracked_model_can_be_collected():
    rowdelta.track(model := Small(), mode="momentum_last")
    train(model, torch.optim.Adagrad(model.parameters()), one([1]))
    weight = weakref.ref(model.ebc.embedding_bags["user"].weight)
    del model
    gc.collect()
    assert weight() is None


def test_to_and_inference_mode():
    model = Small()
    with torch.inference_mode():
        tracker = rowdelta.track(model)
        model(one([1]))
    model.type(torch.float64).float().to(torch.get_default_device())(one([2]))
    assert read(tracker)[USER] == [1, 2]


@pytest.mark.parametrize("assign", [False, True])
def test_meta_construction(assign):
    model = Small(device=torch.device("meta"))
    tracker = rowdelta.track(model, mode="embedding")
    if not assign:
        model.to_empty(device=torch.get_default_device())
        assert read(tracker)[USER] == []
    model.load_state_dict(Small().state_dict(), assign=assign)
    assert read(tracker)[USER] == list(range(ROWS))
    train(model, torch.optim.SGD(model.parameters(), 0.1), one([3]))
    assert read(tracker)[USER] == [3]


def test_torchrec_fx_keeps_capturing():
    tracker = rowdelta.track(model := Small())
    torchrec.fx.symbolic_trace(model)(one([4]))
    assert read(tracker)[USER] == [4]


def test_a_subclass_that_changes_ids_is_captured_at_its_tables():
    class Hashing(EmbeddingBagCollection):
        def forward(self, features):
            hashed = KeyedJaggedTensor(["user"], features.values() % ROWS, None, features.lengths())
            return super().forward(hashed)

    tracker = rowdelta.track(model := Hashing([bag("t", ["user"])]))
    model(kjt({"user": [[ROWS + 3]]}))
    assert read(tracker) == {"embedding_bags.t": [3]}
    assert tracker.fqn_to_feature_names() == {"embedding_bags.t": ["user"]}


def test_plain_embeddings():
    model = nn.ModuleDict({"e": nn.Embedding(9, 4, max_norm=0.1), "b": nn.EmbeddingBag(9, 4)})
    replica, tracker = copy.deepcopy(model), rowdelta.track(model)
    model["b"](torch.tensor([4, 5]), offsets=torch.tensor([0]))
    with tracker.paused():  # max_norm writes to the rows that it looks up
        model["e"](torch.tensor([[1, 2], [2, 3]]))
    assert read(tracker, peek=True) == {"e": [1, 2, 3], "b": [4, 5]}
    assert not same_state(model, replica)
    rowdelta.apply_delta(replica, tracker.get_delta())
    assert same_state(model, replica)


def test_an_unsupported_embedding_is_named_and_sent_whole():
    class SlicedEmbedding(nn.Linear):
        def forward(self, ids):
            return self.weight[ids]

    model = Small()
    model.odd = SlicedEmbedding(5, 2)
    with pytest.warns(rowdelta.RowDeltaWarning, match="'odd'.*SlicedEmbedding"):
        tracker = rowdelta.track(model)
    assert torch.equal(tracker.get_delta().dense["odd.weight"], model.odd.weight)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rowdelta.track(nn.Linear(1, 1)), "nothing to track in Linear"),
        (lambda: rowdelta.track("model"), "expected an nn.Module"),
        (lambda: rowdelta.track(Small(), skip=["ebc"]), "every table is skipped"),
        (lambda: rowdelta.track(Small(), skip="user"), "skip must be a list"),
        (lambda: rowdelta.track(Small(), mode="ids"), "mode 'ids'"),
        (lambda: rowdelta.track(Small(), consumers=["a", "a"]), "twice"),
        (lambda: rowdelta.track(Small()).mark("nope"), "'nope'"),
        (lambda: rowdelta.track(Small()).mark(USER, [ROWS]), f"id {ROWS} is outside"),
        (lambda: rowdelta.track(Small()).mark(USER, [0.5]), "integers"),
        (lambda: rowdelta.track(Small()).record_ids(kjt({"x": [[1]]})), r"\['x'\]"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(rowdelta.RowDeltaError, match=message):
        call()


@pytest.mark.slow_on_sim
def test_threads_that_serve_while_another_reads_lose_no_id():
    tracker = rowdelta.track(model := Small(rows=40_000))
    ids, seen = torch.randperm(40_000)[:30_000], set()

    def serve(part):
        with torch.no_grad():
            for batch in part.split(50):
                model(one(batch.tolist()))

    threads = [
        threading.Thread(target=on_this_device(serve), args=(part,)) for part in ids.chunk(3)
    ]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        seen.update(read(tracker)[USER])
    assert seen.union(read(tracker)[USER]) == set(ids.tolist())


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda m: setattr(m, "head", nn.Linear(24, 1)), "head"),
        (lambda m: setattr(m, "extra", nn.Linear(1, 1)), "extra"),
        (lambda m: m.ebc.embedding_bags.update({"user": nn.EmbeddingBag(ROWS, 8)}), USER),
        (lambda m: setattr(m.get_submodule(ITEM), "weight", nn.Parameter(torch.ones(99, 8))), ITEM),
    ],
)
def test_a_model_that_changed_shape_needs_a_new_tracker(change, path):
    tracker = rowdelta.track(model := Small())
    assert not tracker.is_stale
    change(model)
    assert tracker.is_stale
    with pytest.raises(rowdelta.TrackingError, match=f"'{path}' was replaced, added or resized"):
        tracker.get_delta()
    assert rowdelta.track(model) is rowdelta.tracker_of(model) is not tracker


def test_wrappers_leave_names_alone():
    tracker = rowdelta.track(model := Small(), consumers=(name for name in ["default"]))
    model.head, model.ebc = checkpoint_wrapper(model.head), torch.compile(model.ebc)
    assert list(tracker.get_delta().dense) == ["head.weight", "head.bias"]
    tracker.detach()
    assert rowdelta.tracker_of(model) is None and list(read(rowdelta.track(model))) == [USER, ITEM]


def test_a_table_on_the_meta_device_does_not_spoil_the_others_rows():
    model = nn.ModuleList([nn.Embedding(9, 4), nn.Embedding(9, 4, device="meta")])
    tracker = rowdelta.track(model)
    model[0](torch.tensor([2, 5]))
    assert torch.equal(tracker.get_delta().tables["0"].values, model[0].weight[[2, 5]])


@pytest.mark.host_only(reason="torch.compile")
def test_per_feature_batch_sizes_compile_to_one_graph():
    model = EmbeddingBagCollection([EmbeddingBagConfig(10, 4, key) for key in "ab"])
    tracker = rowdelta.track(model)
    features = KeyedJaggedTensor(
        ["a", "b"],
        torch.tensor([5, 6, 7, 8]),
        lengths=torch.tensor([2, 1, 0, 1]),
        stride_per_key_per_rank=[[1], [3]],
        inverse_indices=(["a", "b"], torch.tensor([[0, 0, 0], [0, 1, 2]])),
    )
    torch.compile(lambda batch: model(batch).values(), backend="eager", fullgraph=True)(features)
    assert list(read(tracker).values()) == [[5, 6], [7, 8]]
