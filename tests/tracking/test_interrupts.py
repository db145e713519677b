"""An exception at each line of a read in turn. A twin that nothing interrupts is the oracle."""

import itertools
from functools import partial

import pytest
import torch

import rowdelta
from rowdelta._utils.ranks import Ranks
from rowdelta.kernels import backend
from rowdelta.kernels.cpu import marks
from rowdelta.tracking.consumer import ReadTransaction
from rowdelta.tracking.top_k import Selection
from tests.support.interrupts import (
    first_and_last_visits,
    in_another_thread,
    interrupted,
    step_of_a_variant,
)
from tests.support.models import collisions
from tests.support.models.batches import one
from tests.support.models.recommenders import ITEM, USER, Small
from tests.support.oracles import read, train
from tests.support.sharding import gathered, shard

pytestmark = pytest.mark.host_only("the sweeps take minutes")

CONSUMERS = ["default", "other"]


def trained(mode, tied=False):
    """Rows that a top-k read has left out, rows that are drained, and rows that are only marked."""
    torch.manual_seed(0)
    model = Small()
    if tied:
        model.ebc.embedding_bags["item"].weight = model.ebc.embedding_bags["user"].weight
    tracker = rowdelta.track(model, mode, CONSUMERS)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    train(model, optimizer, one([1, 2, 2, 3], [4, 5]))
    if mode != "id_only":
        tracker.get_delta(top_percentage=0.3)
    train(model, optimizer, one([2, 6], [5, 7, 7]))
    return tracker


def managed():
    """Rows that have changed hands, some of them unknown to the tracker as yet."""
    torch.manual_seed(0)
    model = collisions.Managed()
    model(collisions.features(range(100, 140)))
    model(collisions.features(range(100, 140)))
    tracker = rowdelta.track(model, "embedding", CONSUMERS)
    for _ in range(2):
        model(collisions.features([1, 2, 3] * 4))
    return tracker


def listed(result):
    """A read's result as plain lists."""
    if isinstance(result, dict):
        return {key: listed(value) for key, value in result.items()}
    if isinstance(result, tuple):
        return [listed(part) for part in result]
    return result.tolist() if isinstance(result, torch.Tensor) else result


def everything(tracker):
    """All that the consumers are owed. Limited reads bring out the ages and the urgent rows."""
    owed = [tracker.consumers, tracker.feature_stats()]
    for name in CONSUMERS:
        owed.append(tracker.get_raw_ids(name))
        for raw in tracker._consumers[name].pending_raw_ids.values():
            owed.append([part.tolist() for part in raw.former_owners.in_order()])
        if tracker.mode != "id_only":
            owed += [tracker.get_unique(name, 0.01, max_age=2) for _ in range(2)]
        owed += [tracker.get_unique(name), tracker.get_delta(name).base.seq]
    owed.append(tracker.nbytes)
    return listed(tuple(owed))


def check_each_line(make, call, step=1):
    call(make())  # compiles the kernels
    expected = everything(make())
    for line in first_and_last_visits(partial(call, make()))[::step]:
        tracker = make()
        interrupt, _ = interrupted(partial(call, tracker), line)
        assert interrupt is not None
        assert in_another_thread(partial(everything, tracker)) == expected, interrupt
        assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        tracker.detach()  # until it is collected, it would look at each step of the others


READS = {
    "ids": lambda tracker: tracker.get_unique_ids(),
    "ids_peek": lambda tracker: tracker.get_unique_ids(peek=True),
    "unique": lambda tracker: tracker.get_unique(),
    "top": lambda tracker: tracker.get_unique(top_percentage=0.5),
    "top_peek": lambda tracker: tracker.get_unique(top_percentage=0.5, peek=True),
    "delta": lambda tracker: tracker.get_delta(),
    "top_delta": lambda tracker: tracker.get_delta(top_percentage=0.5),
    "raw_ids": lambda tracker: tracker.get_raw_ids(),
    "stats": lambda tracker: tracker.feature_stats(reset=True),
    "add_consumer": lambda tracker: tracker.add_consumer("new"),
    "clear": lambda tracker: tracker.clear(),
}


def test_the_twins_have_something_to_lose():
    assert read(trained("id_only")) == {USER: [1, 2, 3, 6], ITEM: [4, 5, 7]}
    raw = managed().get_raw_ids()[collisions.TABLE]
    assert set(raw.raw_ids.tolist()) == {1, 2, 3} and len(raw.evicted_rows)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        *(("id_only", name) for name in ["ids_peek", "stats", "add_consumer"]),
        *(("embedding", name) for name in ["ids", "top_peek", "top_delta"]),
        ("momentum_diff", "top"),
        ("momentum_last", "unique"),
    ],
)
def test_an_interrupted_read_consumes_nothing(mode, name, is_thorough):
    is_a_variant = mode != "id_only" and name != "top_delta"
    step = step_of_a_variant(is_thorough) if is_a_variant else 1
    check_each_line(lambda: trained(mode), READS[name], step)


def test_with_a_rewritten_table(is_thorough):
    def rewritten():
        tracker = trained("embedding")
        tracker._model.get_submodule(USER).weight.detach().mul_(2)
        return tracker

    check_each_line(rewritten, READS["top"], step_of_a_variant(is_thorough))


def test_with_tied_tables():
    check_each_line(lambda: trained("id_only", tied=True), READS["ids"])


def test_with_the_drain_of_other_devices(monkeypatch, is_thorough):
    monkeypatch.setattr(backend, "of", lambda device: backend.Backend.ATEN)
    check_each_line(lambda: trained("id_only"), READS["ids"], step_of_a_variant(is_thorough))


@pytest.mark.parametrize("name", ["delta", "clear", "raw_ids"])
def test_with_managed_collision(name, is_thorough):
    check_each_line(managed, READS[name], step_of_a_variant(is_thorough))


def test_a_signal_that_is_handled_as_a_kernel_returns(monkeypatch):
    tracker = trained("id_only")
    real = marks._drain

    def then_raise(*args):
        real(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(marks, "_drain", then_raise)
        tracker.get_unique_ids()
    assert everything(tracker) == everything(trained("id_only"))


def test_transactions_are_given_back_however_often_that_is_cut_short():
    expected = everything(trained("embedding"))
    for line in itertools.count():
        tracker = trained("embedding")
        transactions = [ReadTransaction(tracker._consumers["default"]) for _ in range(2)]
        for transaction in transactions:
            transaction.take(Selection(0.5), Ranks())
            assert len(transaction.ids[USER])

        def give_back(transactions=transactions):
            for transaction in reversed(transactions):
                transaction.give_back()

        interrupt, _ = interrupted(give_back, line, distinct=True)
        in_another_thread(give_back)
        assert everything(tracker) == expected, interrupt
        give_back()
        assert read(tracker) == {USER: [], ITEM: []}
        tracker.detach()
        if interrupt is None:
            break


def test_a_consumer_lists_its_rows_and_closes_after_any_interrupt():
    tracker = trained("id_only")
    before = tracker.nbytes
    for line in itertools.count():
        consumer = tracker.open_consumer()
        tracker.mark(USER, [9])
        for _ in range(2):
            assert [ids.tolist() for ids in consumer.pending_ids().values()] == [[9], []]
        interrupt, _ = interrupted(consumer.close, line)
        in_another_thread(consumer.close)
        assert tracker.nbytes == before
        if interrupt is None:
            break


def moved_rows(before, after):
    return {
        fqn: set(
            (before[f"{fqn}.weight"] != after[f"{fqn}.weight"]).any(1).nonzero()[:, 0].tolist()
        )
        for fqn in (USER, ITEM)
    }


def check_each_line_of_an_update(model, tracker, prepare):
    """A read has taken the rows that were looked up, so only the update can bring them back."""
    cut_short_after_writing = 0
    prepare(0)()  # compiles the kernels
    for line in itertools.count():
        update = prepare(line)
        read(tracker)
        before = gathered(model)
        interrupt, _ = interrupted(update, line, distinct=True)
        moved = moved_rows(before, gathered(model))
        pending = in_another_thread(tracker.get_unique) if line % 2 else tracker.get_unique()
        for fqn, (ids, earlier) in pending.items():
            assert moved[fqn] <= set(ids.tolist()), interrupt
            assert torch.equal(earlier, before[f"{fqn}.weight"][ids]), interrupt
        assert read(tracker) == {USER: [], ITEM: []}
        if interrupt is None:
            break
        cut_short_after_writing += bool(moved[USER])
    assert cut_short_after_writing


@pytest.mark.parametrize("fused", [False, True])
def test_an_interrupted_step_loses_no_row(fused):
    tracker = rowdelta.track(model := Small(), "embedding")
    optimizer = torch.optim.SGD(model.parameters(), 0.001, fused=fused)

    def prepare(line):
        optimizer.zero_grad()
        model(one([line % 7, 8], [9])).sum().backward()
        return optimizer.step

    check_each_line_of_an_update(model, tracker, prepare)


def test_an_interrupted_backward_of_a_fused_kernel_loses_no_row(one_rank):
    model = shard(Small(), "table_wise")
    tracker = rowdelta.track(model, "embedding")
    tables = model.module.ebc  # DistributedDataParallel does not survive half a backward

    def prepare(line):
        return tables(one([line % 7, 8], [9])).values().sum().backward

    check_each_line_of_an_update(model, tracker, prepare)
