import copy
from dataclasses import replace

import pytest
import torch
from torch import optim
from torchrec import PoolingType

import rowdelta
from tests.support.models.batches import ROWS, kjt, one, random_bags, request
from tests.support.models.recommenders import ITEM, MODELS, USER, Small, quantized
from tests.support.oracles import read, same_state, state, train


@pytest.fixture
def pair():
    replica, tracker = copy.deepcopy(model := Small()), rowdelta.track(model)

    def next_delta():
        train(model, optim.SGD(model.parameters(), 0.1), one([1, 2], [3]))
        return tracker.get_delta()

    return model, replica, next_delta


def test_a_delta_owns_its_tensors_and_applies_in_order(pair):
    model, replica, next_delta = pair
    first, after_first = next_delta(), state(model)
    second, third = next_delta(), next_delta()
    rowdelta.apply_delta(replica, first)
    for wrong in (first, third, rowdelta.track(Small()).get_delta()):
        with pytest.raises(rowdelta.PositionError, match="the target is at"):
            rowdelta.apply_delta(replica, wrong)
    assert same_state(replica, after_first)
    rowdelta.apply_delta(replica, second)
    rowdelta.apply_delta(replica, third)
    assert same_state(replica, model)


def with_item(delta, **changes):
    return replace(delta, tables={**delta.tables, ITEM: replace(delta.tables[ITEM], **changes)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: with_item(d, ids=torch.tensor([ROWS])), f"{ITEM}.*id {ROWS} is out of range"),
        (lambda d: with_item(d, ids=torch.tensor([-1])), "id -1 is out of range"),
        (lambda d: with_item(d, values=torch.ones(1, 3)), r"need \(1, 8\) floats"),
        (lambda d: with_item(d, raw_ids=d.tables[ITEM].ids), "has no managed collision"),
        (lambda d: with_item(d, values=torch.ones(1, 2), columns=torch.arange(2)), "columns"),
        (lambda d: replace(d, tables={**d.tables, "x": d.tables[ITEM]}), "no table 'x'"),
        (lambda d: replace(d, dense={}), "head.bias"),
        (lambda d: replace(d, dense={**d.dense, "head.bias": torch.ones(2)}), "head.bias"),
        (lambda d: rowdelta.track(Small(rows=9)).get_delta(), r"another model.*\(9, 8\)"),
    ],
)
def test_a_delta_applies_whole_or_not_at_all(pair, damage, message):
    model, replica, next_delta = pair
    delta, before = next_delta(), state(replica)
    with pytest.raises(rowdelta.DeltaError, match=message):
        rowdelta.apply_delta(replica, damage(delta))
    assert same_state(replica, before)
    rowdelta.apply_delta(replica, delta)
    assert same_state(replica, model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_replica_of_another_dtype(pair, dtype):
    model, replica, next_delta = pair
    rowdelta.apply_delta(replica.to(dtype), next_delta())
    assert same_state(replica, copy.deepcopy(model).to(dtype))


@pytest.mark.parametrize("rebuild", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_program_computes_with_what_it_is_sent(name, rebuild, tmp_path):
    model = MODELS[name]()
    rowdelta.save(rowdelta.export(model, request(0)[0]), tmp_path / "m.pt2")
    program, tracker = rowdelta.load(tmp_path / "m.pt2", rebuild=rebuild), rowdelta.track(model)
    train(model, optim.SGD(model.parameters(), 0.05), *request(1)[0])
    rowdelta.apply_delta(program, tracker.get_delta())
    assert same_state(program, model) and not any(read(program.tracker).values())
    torch.testing.assert_close(program(*request(1)[0]), model(*request(1)[0]))


def packed(model):
    """The bytes that the kernels read."""
    kernels = [k for module in model.modules() for k in getattr(module, "_emb_modules", ())]
    loaded = [buffer for name, buffer in model.named_buffers() if "_packed_" in name]
    return torch.cat(
        [t for kernel in kernels for t in (kernel.weights_host, kernel.weights_dev)] + loaded
    )


@pytest.mark.parametrize("exported", [False, True], ids=["eager", "exported"])
@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint4x2, torch.float16])
def test_patched_rows_equal_a_fresh_quantization(dtype, exported, tmp_path):
    model = Small(pooling=PoolingType.MEAN)
    target, tracker = quantized(model, dtype), rowdelta.track(model)
    if exported:
        rowdelta.save(rowdelta.export(target, (kjt(random_bags(0)),)), tmp_path / "q.pt2")
        target = rowdelta.load(tmp_path / "q.pt2")
    before = packed(target)
    train(model, optim.SGD(model.parameters(), 0.1), kjt(random_bags(1)))
    rowdelta.apply_delta(target, tracker.get_delta())
    fresh = quantized(model, dtype)
    used = {torch.qint8: 12, torch.quint4x2: 8, torch.float16: 16}[dtype]  # the rest is padding
    rows = [t.view(-1, 16)[:, :used] for t in (packed(target), packed(fresh), before)]
    real = torch.arange(len(rows[0])) % (len(rows[0]) // 2) < ROWS
    assert torch.equal(rows[0][real], rows[1][real]) and not torch.equal(rows[0], rows[2])
    for features in (random_bags(1), random_bags(2, 1), random_bags(2, 3, most=0)):
        assert torch.equal(target(kjt(features)), fresh(kjt(features)))
    if exported:
        target.tracker.clear()
        target(one([5]))
        assert read(target.tracker) == {USER: [5], ITEM: []}


@pytest.mark.parametrize("name", ["sequence", "processed"])
def test_other_quantized_collections(name):
    model = MODELS[name]()
    target, tracker = quantized(model, torch.qint8), rowdelta.track(model)
    assert "Quant" in repr(target)
    stale = target(*request(1)[0])
    train(model, optim.SGD(model.parameters(), 0.1), *request(1)[0])
    rowdelta.apply_delta(target, tracker.get_delta())
    fresh = quantized(model, torch.qint8)(*request(1)[0])
    assert torch.equal(target(*request(1)[0]), fresh) and not torch.equal(stale, fresh)


def test_loading_other_weights_forgets_the_position(tmp_path):
    model, target = Small(), Small()
    for module in (model, target):
        module.register_buffer("positions", torch.randperm(4).expand(2, -1))
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        publisher.publish()
    (replica := rowdelta.Replica(target, tmp_path)).sync()
    target.load_state_dict(Small().state_dict(), strict=False)
    assert replica.position is None and not same_state(target, model)
    assert replica.sync() == 1 and same_state(target, model)


def test_a_table_at_any_address(pair):
    model, replica, next_delta = pair
    weight = replica.get_parameter(f"{USER}.weight")
    weight.data = torch.cat([torch.zeros(1), weight.detach().view(-1)])[1:].view_as(weight)
    rowdelta.apply_delta(replica, next_delta())
    assert same_state(replica, model)
