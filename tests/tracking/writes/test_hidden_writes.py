"""Writes that no optimizer makes. The oracle is a diff of the weights."""

import copy
import sys
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

import rowdelta
from rowdelta._compat import torch_nn
from rowdelta._utils.ranks import Ranks
from rowdelta.tracking.consumer import ReadTransaction
from rowdelta.tracking.top_k import Selection
from tests.support.models import collisions
from tests.support.models.batches import DIM, ROWS, one
from tests.support.models.recommenders import ITEM, USER, Small
from tests.support.oracles import read, same_state, state, train
from tests.support.processes import on_this_device, run_ranks
from tests.support.sharding import gathered, shard

ALL = list(range(ROWS))
NOTHING = {USER: [], ITEM: []}


def weight(model, fqn=USER):
    return model.get_submodule(fqn).weight


def sgd(model, **kwargs):
    return torch.optim.SGD(model.parameters(), 0.1, **kwargs)


@torch.no_grad()
def double(model, fqn=USER):
    weight(model, fqn).mul_(2)


def other_weights():
    return nn.Parameter(torch.randn(ROWS, DIM))


WRITES = {
    "in_place": double,
    "slice": lambda model: weight(model).detach()[3:5].zero_(),
    "state_dict": lambda model: model.state_dict()[f"{USER}.weight"].add_(1),
    "inference_mode": torch.inference_mode()(lambda model: weight(model).neg_()),
    "init": lambda model: nn.init.normal_(weight(model)),
    "parameter": lambda model: setattr(model.get_submodule(USER), "weight", other_weights()),
    "data": lambda model: setattr(weight(model), "data", torch.randn(ROWS, DIM)),
    "cast_and_back": lambda model: model.get_submodule(USER).half().float(),
    "swap": lambda model: torch.utils.swap_tensors(weight(model), other_weights()),
}


@pytest.mark.parametrize("form", ["eager", "loaded"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_makes_its_table_pending_once_and_training_goes_on(name, form):
    model = Small()
    if form == "loaded":
        model = rowdelta.load(rowdelta.export(model, (one([1, 2], [3], [4]),)))
    tracker = rowdelta.tracker_of(model) or rowdelta.track(model)
    before = state(model)
    WRITES[name](model)
    assert not same_state(before, model)
    assert read(tracker) == {USER: ALL, ITEM: []}
    assert read(tracker) == NOTHING
    with tracker.paused():
        train(model, sgd(model), one([7]))
    assert read(tracker) == {USER: [7], ITEM: []}


def test_a_cast_that_keeps_every_value_hides_no_write():
    tracker = rowdelta.track(model := Small())
    model.double().float()
    assert read(tracker) == NOTHING
    WRITES["data"](model)
    model.double().float()
    assert read(tracker) == {USER: ALL, ITEM: []}


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: model.half(),
        lambda model: model.to(torch.float64),
        lambda model: model.half().float(),
        lambda model: model.double().bfloat16().float(),
        lambda model: model.to("meta").to_empty(device=torch.get_default_device()),
    ],
)
def test_a_conversion_makes_every_table_pending(convert):
    tracker = rowdelta.track(model := Small(), "embedding")
    train(model, sgd(model), one([1]))
    convert(model)
    assert [rows.ids.tolist() for rows in tracker.get_unique().values()] == [ALL, ALL]


def test_an_optimizer_follows_a_parameter_that_joins_the_model_later():
    tracker = rowdelta.track(model := Small())
    spare = other_weights()
    optimizer = torch.optim.SGD([spare, *model.parameters()], 0.1, fused=True)
    train(model, optimizer, one([1]))
    model.get_submodule(USER).weight = spare
    assert read(tracker)[USER] == ALL
    with tracker.paused():
        train(model, optimizer, one([2]))
    assert read(tracker)[USER] == [2]


def stepped(how, model, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = model(one([1], [2])).sum()
        loss.backward()
        return loss

    if how == "closure":
        optimizer.step(closure)
    elif how == "scaler":
        scaler = torch.amp.GradScaler(weight(model).device.type)
        optimizer.zero_grad()
        scaler.scale(model(one([1], [2])).sum()).backward()
        scaler.step(optimizer)
    elif how == "in_backward":
        model(one([1], [2])).sum().backward()
    else:
        closure()
        optimizer.step()


@pytest.mark.parametrize("how", ["plain", "closure", "scaler", "foreach", "fused", "in_backward"])
def test_a_step_is_no_hidden_write_and_hides_none(how):
    tracker = rowdelta.track(model := Small())
    optimizer = sgd(model, **({how: True} if how in ("foreach", "fused") else {}))
    if how == "in_backward":
        torch_nn.apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
    before = weight(model).clone()
    stepped(how, model, optimizer)
    assert (weight(model) != before).any(1).nonzero().tolist() == [[1]]
    assert read(tracker) == {USER: [1], ITEM: [2]}
    double(model)
    stepped(how, model, optimizer)
    assert read(tracker) == {USER: ALL, ITEM: [2]}
    stepped(how, model, optimizer)
    double(model, ITEM)
    assert read(tracker) == {USER: [1], ITEM: ALL}


@pytest.mark.parametrize("where", ["pre", "post", "global", "closure"])
def test_a_write_in_a_hook_or_a_closure_of_the_step(where):
    tracker = rowdelta.track(model := Small())
    optimizer = sgd(model)
    register = {
        "pre": optimizer.register_step_pre_hook,
        "post": optimizer.register_step_post_hook,
        "global": register_optimizer_step_pre_hook,
    }
    model(one([1], [2])).sum().backward()
    if where == "closure":
        optimizer.step(lambda: double(model))
    else:
        with register[where](lambda *_: double(model)):
            optimizer.step()
    assert read(tracker) == {USER: ALL, ITEM: [2]}


@pytest.mark.slow_on_sim
def test_a_reader_beside_a_training_thread_sees_no_hidden_write():
    tracker = rowdelta.track(model := Small())
    optimizer, seen = sgd(model), set()
    trainer = threading.Thread(
        target=on_this_device(lambda: [stepped("", model, optimizer) for _ in range(200)])
    )
    trainer.start()
    while trainer.is_alive():
        seen.update(read(tracker)[USER])
    assert seen.union(read(tracker)[USER]) == {1}


def test_a_step_that_leaves_a_generator_while_a_reader_looks_is_no_hidden_write(monkeypatch):
    tracker = rowdelta.track(model := Small())
    optimizer, before = sgd(model), weight(model).detach().clone()
    entered, looked, left, was_read = (threading.Event() for _ in range(4))
    init_group, current_frames = optimizer._init_group, sys._current_frames

    def generator():
        entered.set()
        yield looked.wait(60)

    def inside_the_step(*args):
        next(generator())
        left.set()
        was_read.wait(60)
        return init_group(*args)

    def frames_that_the_trainer_then_leaves():
        frames = current_frames()
        looked.set()
        left.wait(60)
        return frames

    monkeypatch.setattr(optimizer, "_init_group", inside_the_step)
    monkeypatch.setattr(sys, "_current_frames", frames_that_the_trainer_then_leaves)
    trainer = threading.Thread(target=on_this_device(lambda: stepped("", model, optimizer)))
    trainer.start()
    assert entered.wait(60)
    read(tracker)
    was_read.set()
    trainer.join()
    assert looked.is_set() and not torch.equal(weight(model)[1], before[1])
    assert read(tracker) == {USER: [1], ITEM: [2]}


def test_tables_and_a_dense_layer_in_one_flat_buffer():
    model, flat = Small(), torch.randn(2 * ROWS + 3, DIM)
    model.get_submodule(USER).weight = nn.Parameter(flat[:ROWS])
    model.get_submodule(ITEM).weight = nn.Parameter(flat[ROWS:-3])
    model.head.weight = nn.Parameter(flat[-3:].view(1, -1))
    tracker = rowdelta.track(model)
    for parameter in (weight(model), model.head.weight):
        train(model, torch.optim.SGD([parameter], 0.1), one([1]))
        assert read(tracker) == {USER: [1], ITEM: []}
    weight(model).data[4] = 0
    tracker.mark(USER, [4])
    assert read(tracker) == {USER: [4], ITEM: []}
    model.load_state_dict({f"{ITEM}.weight": torch.ones(ROWS, DIM)}, strict=False)
    assert read(tracker) == {USER: [], ITEM: ALL}


def test_tied_tables():
    model = Small()
    model.get_submodule(ITEM).weight = weight(model)
    tracker = rowdelta.track(model)
    train(model, sgd(model), one([1]))
    weight(model).data[4] = 0
    tracker.mark(ITEM, [4])
    assert read(tracker) == {USER: [1, 4], ITEM: [1, 4]}
    double(model)
    assert read(tracker) == {USER: ALL, ITEM: ALL}


@pytest.mark.parametrize("written", [slice(None), [4, 5]], ids=str)
def test_mark_hides_no_write_that_it_does_not_name(written):
    served = copy.deepcopy(model := Small())
    tracker = rowdelta.track(model)
    weight(model).detach()[written] = 0
    tracker.mark(USER, [4])
    assert read(tracker) == {USER: ALL, ITEM: []}
    rowdelta.apply_delta(served, tracker.get_delta())
    assert torch.equal(weight(served), weight(model))


@pytest.mark.host_only("shared memory, and the process group is gloo")
def test_what_changes_no_value_makes_nothing_pending(one_rank):
    tracker = rowdelta.track(model := Small())
    model.share_memory().to("cpu").float().requires_grad_().state_dict()
    copy.deepcopy(model)
    rowdelta.export(model, (one([1, 2], [3], [4]),))
    copy.deepcopy(DistributedDataParallel(model))
    assert read(tracker) == NOTHING
    double(model)
    DistributedDataParallel(model)
    assert read(tracker) == {USER: ALL, ITEM: []}


def _wrap_after_tracking(rank):
    model = Small()
    weight(model).data[5] = rank
    tracker = rowdelta.track(model)
    DistributedDataParallel(model)
    assert not weight(model)[5].any()
    assert read(tracker) == {USER: [5] if rank else [], ITEM: []}


def test_ddp_makes_pending_the_rows_that_its_broadcast_changes(tmp_path):
    run_ranks(_wrap_after_tracking, tmp_path)


def test_inference_tensors():
    with torch.inference_mode():
        model = Small()
    tracker = rowdelta.track(model)
    rowdelta.apply_delta(model, rowdelta.track(Small()).get_delta())
    assert read(tracker) == NOTHING
    model.get_submodule(USER).weight = other_weights()
    assert read(tracker) == {USER: ALL, ITEM: []}


def test_initializing_a_model_from_the_meta_device():
    tracker = rowdelta.track(model := Small(device=torch.device("meta")))
    model.to_empty(device=torch.get_default_device())
    nn.init.normal_(weight(model))
    assert read(tracker) == {USER: ALL, ITEM: []}


def test_a_delta_leaves_the_targets_tracker_alone():
    model = nn.Sequential(nn.Embedding(ROWS, DIM), nn.Linear(DIM, ROWS))
    model[1].weight = model[0].weight
    target = copy.deepcopy(model)
    tracker, its_tracker = rowdelta.track(model), rowdelta.track(target)
    train(model, sgd(model), torch.tensor([1]))
    rowdelta.apply_delta(target, tracker.get_delta())
    assert same_state(model, target) and read(its_tracker) == {"0": []}


@pytest.mark.parametrize("form", ["eager", "compiled", "loaded"])
def test_max_norm_writes_only_the_rows_that_it_looks_up(form):
    model = nn.Sequential(nn.Embedding(ROWS, DIM, max_norm=0.1))
    if form == "loaded":
        model = rowdelta.load(rowdelta.export(model, (torch.tensor([8, 9]),)))
    tracker = rowdelta.tracker_of(model) or rowdelta.track(model)
    run = torch.compile(model, backend="aot_eager") if form == "compiled" else model
    for ids in ([1, 2], [3, 4]):
        before = weight(model, "0").clone()
        run(torch.tensor(ids))
        assert (weight(model, "0") != before).any(1).nonzero().view(-1).tolist() == ids
        assert read(tracker) == {"0": ids}
    if form == "eager":
        double(model, "0")
    else:  # the graph's own writes drown the version counter
        weight(model, "0").data = torch.ones(ROWS, DIM)
    assert read(tracker) == {"0": ALL}


@pytest.mark.host_only("FBGEMM's training kernels")
def test_a_bare_kernel():
    specs = [(ROWS, DIM, EmbeddingLocation.HOST, ComputeDevice.CPU)] * 2
    kernel = SplitTableBatchedEmbeddingBagsCodegen(specs, optimizer=EmbOptimType.EXACT_ADAGRAD)
    tracker = rowdelta.track(kernel)
    before = kernel.split_embedding_weights()[0].clone()
    kernel(torch.tensor([1, 2]), torch.tensor([0, 1, 2])).sum().backward()
    assert not torch.equal(before, kernel.split_embedding_weights()[0])
    kernel.share_memory()
    assert read(tracker) == {"table_0": [1], "table_1": [2]}
    kernel.split_embedding_weights()[1].data[3] = 0
    tracker.mark("table_1", [3])
    assert read(tracker) == {"table_0": [], "table_1": [3]}
    kernel.split_embedding_weights()[1].zero_()
    assert read(tracker)["table_1"] == ALL


@pytest.mark.host_only("the process group is gloo")
@pytest.mark.filterwarnings("ignore:.*(checkpoint|ShardedTensor|TypedStorage)")
@pytest.mark.parametrize("kernel", ["unsharded", "fused", "dense", "data_parallel"])
def test_a_distributed_checkpoint_loaded_in_place(kernel, one_rank, tmp_path):
    model = Small()
    if kernel != "unsharded":
        model = shard(model, kernel if kernel == "data_parallel" else "table_wise", kernel)
    tracker = rowdelta.track(model)
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    saved = gathered(model)
    model(one([1], [2])).sum().backward()
    sgd(model).step()
    assert not torch.equal(gathered(model)[f"{USER}.weight"], saved[f"{USER}.weight"])
    assert read(tracker) == {USER: [1], ITEM: [2]}
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert same_state(gathered(model), saved)
    assert read(tracker) == {USER: ALL, ITEM: ALL}
    model.load_state_dict(model.state_dict())
    assert read(tracker) == {USER: ALL, ITEM: ALL} and read(tracker) == NOTHING


def test_the_resets_of_a_sharded_eviction(one_rank):
    model = shard(collisions.Managed(), "row_wise")
    tracker = rowdelta.track(model)
    name, evictions = f"{collisions.TABLE}.weight", 0
    for step in range(12):
        before = gathered(model)[name]
        model(collisions.features(collisions.traffic(step))).sum().backward()
        moved = (gathered(model)[name] != before).any(1).nonzero().view(-1).tolist()
        assert set(moved) <= set(read(tracker)[collisions.TABLE]) != set(range(collisions.ROWS))
        evictions += len(tracker.get_raw_ids()[collisions.TABLE].evicted_rows)
    assert evictions


def top(tracker, count, of, **kwargs):
    return tracker.get_unique(top_percentage=count / of, **kwargs)[USER].ids.tolist()


@pytest.mark.parametrize("mode", ["embedding", "momentum_diff"])
@pytest.mark.parametrize("name", ["init", "data", "cast_and_back"])
def test_rewritten_rows_rank_first_until_they_are_read(name, mode):
    tracker = rowdelta.track(model := Small(), mode)
    WRITES[name](model)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    assert top(tracker, 2, ROWS) == [0, 1]
    train(model, optimizer, one([0, 1, 3]))
    assert top(tracker, ROWS - 2, ROWS) == ALL[2:]
    train(model, optimizer, one([5]))
    tracker.mark(USER, [2])
    assert top(tracker, 3, 4) == [0, 1, 5]


def test_a_write_that_recurs_starves_no_row():
    tracker = rowdelta.track(model := Small(), "embedding")
    sent = []
    for _ in ALL:
        double(model)
        sent += top(tracker, 1, ROWS)
    assert sent == ALL


@pytest.mark.parametrize("share", [None, 0.5, 1.0])
def test_rewritten_rows_rank_first_after_they_are_given_back(share):
    tracker = rowdelta.track(model := Small(), "embedding")
    double(model)
    transaction = ReadTransaction(tracker._consumers["default"])
    if share is None:
        transaction.consumer.lock.run(transaction.take_ids)
    else:
        transaction.take(Selection(share), Ranks())
    transaction.give_back()
    train(model, sgd(model), one([5]))
    assert top(tracker, 1, ROWS) == [0]
