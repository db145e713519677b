"""Models that cross into other processes. The oracle is a diff of the weights."""

import copy
import multiprocessing
import pickle

import pytest
import torch

import rowdelta
from tests.support.models.batches import one
from tests.support.models.recommenders import ITEM, USER, Small
from tests.support.oracles import read, train
from tests.support.processes import forking_context

pytestmark = [
    pytest.mark.filterwarnings("ignore::rowdelta.RowDeltaWarning"),
    pytest.mark.host_only("forks and shared memory"),
]


def in_child(method, function, *args):
    """A child of a fork server gets its arguments pickled, exactly as a spawned one does."""
    context = forking_context() if method == "pickled" else multiprocessing.get_context("fork")
    child = context.Process(target=function, args=args)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def work(model):
    """Row 1 is looked up. Row 2 gets its gradient by other means, so only the step shows it."""
    torch.set_num_threads(1)
    model(one([1])).sum().backward()
    weight = model.get_submodule(USER).weight
    weight.grad[2] = 1
    torch.optim.SGD([weight], 0.1).step()


def work_and_try_to_read(model):
    work(model)
    tracker = rowdelta.tracker_of(model) or rowdelta.track(model)
    for steal in (tracker.get_unique_ids, tracker.get_delta, tracker.clear, tracker.open_consumer):
        with pytest.raises(rowdelta.TrackingError, match="another process tracks it"):
            steal()
    twin = copy.deepcopy(model)
    assert read(rowdelta.tracker_of(twin) or rowdelta.track(twin))[ITEM] == []


def shared(order):
    model = Small()
    if order == "loaded":
        model = rowdelta.load(rowdelta.export(model, (one([1, 2], [3], [4]),))).share_memory()
        return model, model.tracker
    if order == "before":
        model.share_memory()
    tracker = rowdelta.track(model, "embedding")
    if order == "after":
        model.share_memory()
    if order == "one_table":
        model.get_submodule(USER).weight.share_memory_()
    return model, tracker


@pytest.mark.parametrize("worker", [work, work_and_try_to_read])
@pytest.mark.parametrize("method", ["fork", "pickled"])
@pytest.mark.parametrize("order", ["before", "after", "one_table", "loaded"])
def test_a_workers_rows_reach_the_parent(order, method, worker):
    model, tracker = shared(order)
    model(one([9]))
    weight = model.get_submodule(USER).weight
    before = weight.detach().clone()
    in_child(method, worker, model)
    assert (weight != before).any(1).nonzero().view(-1).tolist() == [1, 2]
    assert read(tracker) == {USER: [1, 2, 9], ITEM: []}


def train_and_read(model, tracker):
    train(model, torch.optim.SGD(model.parameters(), 0.1), one([3]))
    assert read(tracker)[USER] == [3, 9]


def test_a_forked_copy_of_a_private_model_is_independent():
    tracker = rowdelta.track(model := Small())
    model(one([9]))
    in_child("fork", train_and_read, model, tracker)
    assert read(tracker)[USER] == [9]


def test_a_tracker_refuses_to_be_pickled():
    with pytest.raises(rowdelta.TrackingError, match="Send only the model"):
        pickle.dumps(rowdelta.track(Small()))
