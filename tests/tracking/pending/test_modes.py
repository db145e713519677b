import copy

import pytest
import torch
from torch import optim
from torchrec.distributed.model_tracker.types import TrackingMode
from torchrec.optim import RowWiseAdagrad

import rowdelta
from rowdelta._utils.ranks import Ranks
from rowdelta.kernels.rowset import RowSet
from rowdelta.tracking.consumer import ReadTransaction
from rowdelta.tracking.top_k import Selection
from tests.support.models.batches import ROWS, kjt, one, random_bags
from tests.support.models.recommenders import ITEM, USER, Small
from tests.support.oracles import read, same_state, state, train

quiet = pytest.mark.filterwarnings("ignore::rowdelta.RowDeltaWarning")


def tracked(mode, loaded):
    if loaded:
        model = rowdelta.load(
            rowdelta.export(Small(), (one([1]),)), mode=mode, consumers=["a", "b"]
        )
        return model, model.tracker
    return (model := Small()), rowdelta.track(model, mode, ["a", "b"])


@quiet
@pytest.mark.parametrize("loaded", [False, True], ids=["eager", "loaded"])
@pytest.mark.parametrize(
    ("mode", "make", "key"),
    [
        (TrackingMode.EMBEDDING, optim.SGD, None),
        (TrackingMode.MOMENTUM_LAST, optim.Adam, "exp_avg"),
        ("momentum_last", lambda p: optim.SGD(p, momentum=0.9), "momentum_buffer"),
        (TrackingMode.MOMENTUM_DIFF, optim.Adagrad, "sum"),
        ("momentum_diff", optim.Adam, "exp_avg"),
        ("momentum_diff", RowWiseAdagrad, "sum"),
        (TrackingMode.ROWWISE_ADAGRAD, RowWiseAdagrad, "sum"),
    ],
)
def test_each_consumer_sees_its_own_interval(mode, make, key, loaded):
    model, tracker = tracked(mode, loaded)
    tables = {fqn: model.get_parameter(f"{fqn}.weight") for fqn in (USER, ITEM)}
    optimizer = make(list(tables.values()))

    def followed():
        if key is None:
            return {fqn: weight.detach().clone() for fqn, weight in tables.items()}
        states = {f: optimizer.state.get(w, {}).get(key, 0 * w.detach()) for f, w in tables.items()}
        return {fqn: tensor.clone().squeeze(1) for fqn, tensor in states.items()}

    since = {"a": followed(), "b": followed()}
    for step in range(1, 7):
        train(model, optimizer, kjt(random_bags(step)))
        model(one([ROWS - step]))  # only looked up
        for consumer in ["a"] + ["b"] * (step % 3 == 0):
            now = followed()
            for fqn, (ids, states) in tracker.get_unique(consumer).items():
                expected = {
                    "embedding": lambda before, after: before,
                    "momentum_last": lambda before, after: after.norm(dim=1),
                }.get(tracker.mode, lambda before, after: after - before)
                assert len(ids)
                torch.testing.assert_close(
                    states, expected(since[consumer][fqn][ids], now[fqn][ids])
                )
            since[consumer] = now


@pytest.mark.parametrize("mode", [mode.value for mode in TrackingMode])
def test_an_empty_batch_reads_as_no_rows(mode):
    tracker = rowdelta.track(model := Small(), mode)
    model(one())
    rows = tracker.get_unique()[USER]
    assert len(rows.ids) == 0 and (
        rows.states is None if mode == "id_only" else not len(rows.states)
    )


@pytest.mark.parametrize(
    ("mode", "make"), [("momentum_last", optim.SGD), ("rowwise_adagrad", optim.Adagrad)]
)
def test_a_mode_that_the_optimizer_cannot_serve(mode, make):
    rowdelta.track(model := Small(), mode)
    before = state(model)
    with pytest.raises(rowdelta.TrackingError, match=f"mode '{mode}'.*{make.__name__}.*{USER}"):
        train(model, make(model.parameters()), one([1]))
    assert same_state(before, model)


@pytest.mark.slow_on_sim
def test_memory_follows_the_pending_rows():
    tracker = rowdelta.track(model := Small(rows=4096), "embedding")
    optimizer, idle = optim.SGD(model.parameters(), 0.001), tracker.nbytes
    for step in range(2000):
        model(one([step % 300])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert tracker.nbytes - idle == 300 * (8 * 4 + 8)
    assert len(tracker.get_unique()[USER].ids) == 300
    assert tracker.nbytes - idle == RowSet(4096).nbytes  # the rows that the next delta will hold


def push(model, amounts):
    """Move each row of the user table by exactly this much."""
    weight = model.ebc.embedding_bags["user"].weight
    weight.grad = torch.zeros_like(weight)
    for row, amount in amounts.items():
        weight.grad[row, 0] = -amount
    optim.SGD([weight], lr=1).step()


@pytest.fixture
def zeroed():
    model = Small(rows=200)
    model.ebc.embedding_bags["user"].weight.data.zero_()
    return model, rowdelta.track(model, "embedding")


@pytest.mark.parametrize(("share", "rows", "count"), [(0.1, 10, 1), (0.11, 10, 2), (0.07, 100, 7)])
def test_top_percentage_rounds_up(zeroed, share, rows, count):
    model, tracker = zeroed
    push(model, {row: 1 + row for row in range(rows)})
    assert tracker.get_unique(None, share)[USER].ids.tolist() == list(range(rows - count, rows))
    assert read(tracker)[USER] == list(range(rows - count))


def test_ties_go_by_id_and_small_changes_add_up(zeroed):
    model, tracker = zeroed
    winners = []
    for _ in range(4):
        push(model, {1: 1, 2: 3, 3: 3} if not winners else {1: 1, 2: 3})
        rows = tracker.get_unique(top_percentage=0.3)[USER]
        winners.append((rows.ids.item(), rows.states[0, 0].item()))
    assert winners == [(2, 0), (2, 3), (1, 0), (2, 6)]


def test_max_age_forces_a_row_out(zeroed):
    model, tracker = zeroed
    push(model, {1: 0.01})
    sent = []
    for _ in range(4):
        push(model, {2: 5})
        tracker.get_unique(top_percentage=0.5, max_age=2, peek=True)
        sent.append(tracker.get_delta(top_percentage=0.5, max_age=2).tables[USER].ids.tolist())
    assert sent == [[2], [2], [1, 2], [2]]


@pytest.mark.parametrize("mode", ["embedding", "momentum_last", "momentum_diff", "rowwise_adagrad"])
def test_a_final_full_delta_makes_the_replica_exact(mode):
    replica, tracker = copy.deepcopy(model := Small()), rowdelta.track(model, mode)
    optimizer = RowWiseAdagrad(model.ebc.parameters())
    for seed in range(5):
        train(model, optimizer, kjt(random_bags(seed)))
        pending = read(tracker, peek=True)
        delta = tracker.get_delta(top_percentage=0.25, per_table_percentage={USER: 1})
        assert delta.tables[USER].ids.tolist() == pending[USER]
        assert len(delta.tables[ITEM].ids) == -(-len(pending[ITEM]) // 4)
        rowdelta.apply_delta(replica, delta)
    assert not same_state(replica, model)
    rowdelta.apply_delta(replica, tracker.get_delta())
    assert same_state(replica, model)


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        ("id_only", {"top_percentage": 0.5}, "'id_only' cannot rank"),
        ("embedding", {"top_percentage": 0}, r"\(0, 1\]"),
        ("embedding", {"top_percentage": 10}, r"\(0, 1\]"),
        ("embedding", {"top_percentage": float("nan")}, r"\(0, 1\]"),
        ("embedding", {"per_table_percentage": {"user": 0.5}}, r"\['user'\]"),
        ("embedding", {"max_age": 0}, "max_age"),
    ],
)
def test_a_bad_selection_loses_nothing(mode, options, message):
    tracker = rowdelta.track(model := Small(), mode)
    model(one([1]))
    with pytest.raises(rowdelta.ArgumentError, match=message):
        tracker.get_delta(**options)
    assert read(tracker)[USER] == [1]


@pytest.mark.filterwarnings("ignore:.* unread for ")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_earlier_values_of_many_steps_that_grow_and_shrink(dtype):
    """They fill several slabs."""
    model, rng = (
        torch.nn.Embedding(5000, 3, sparse=True).to(dtype),
        torch.Generator().manual_seed(0),
    )
    tracker = rowdelta.track(model, "embedding", consumers=["often", "seldom"])
    before, touched = {name: model.weight.detach().clone() for name in tracker.consumers}, {}
    for step, size in enumerate([1, 3, 40, 2, 300, 5, 9000, 1]):
        ids = torch.randint(5000, (size,), generator=rng, device="cpu").to(model.weight.device)
        train(model, torch.optim.SGD(model.parameters(), 0.1), ids)
        for name in tracker.consumers:
            touched[name] = touched.get(name, set()) | set(ids.tolist())
        for name in ["often"] * (step % 3 == 2) + ["seldom"] * (step == 7):
            rows = tracker.get_unique(name)[""]
            assert rows.ids.tolist() == sorted(touched.pop(name))
            assert torch.equal(rows.states, before[name][rows.ids].to(rows.states))
            assert (rows.states != model.weight[rows.ids]).any(1).all()
            before[name] = model.weight.detach().clone()


@quiet
@pytest.mark.parametrize("mode", ["id_only", "embedding"])
def test_reads_that_keep_being_given_back_take_no_more_memory(mode):
    """As those of a Publisher are while its log is down, with training going on."""
    tracker = rowdelta.track(model := Small(), mode)
    optimizer, before = optim.SGD(model.parameters(), 0.1), state(model)
    train(model, optimizer, one([1, 2, 3]))
    sizes = set()
    for _ in range(4):
        transaction = ReadTransaction(tracker._consumers["default"], wants_rows=False)
        transaction.take(Selection(), Ranks())
        train(model, optimizer, one([3, 4]))
        transaction.give_back()
        sizes.add(tracker.nbytes)
    train(model, optimizer, one([2, 5]))
    ids, earlier = tracker.get_unique()[USER]
    assert ids.tolist() == [1, 2, 3, 4, 5]
    if mode == "embedding":
        assert torch.equal(earlier, before[f"{USER}.weight"][ids])
    assert len(sizes) <= 2  # row 4 is new in the first round
