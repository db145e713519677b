"""Parts of torch that handle a whole model: weight averaging, FSDP and DTensor."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import rowdelta
from tests.support.models import collisions
from tests.support.models.batches import one
from tests.support.models.recommenders import ITEM, USER, Small
from tests.support.oracles import read, same_state, train


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("made", ["before", "after"])
def test_averaged_model(made, use_buffers):
    model = Small()
    model.register_buffer("scale", torch.ones(2))
    plain = copy.deepcopy(model)
    expected = AveragedModel(plain, use_buffers=use_buffers)
    averaged = AveragedModel(model, use_buffers=use_buffers)
    tracker = rowdelta.track(model)
    if made == "after":
        averaged = AveragedModel(model, use_buffers=use_buffers)
    for row in (1, 2, 3):
        for source, average in ((model, averaged), (plain, expected)):
            train(source, torch.optim.SGD(source.parameters(), 0.1), one([row]))
            source.scale += 1
            average.update_parameters(source)
    assert same_state(averaged, expected)
    assert read(tracker) == {USER: [1, 2, 3], ITEM: []}


def compiled(model):
    return torch.compile(model, backend="eager")


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "compile": compiled,
    "checkpoint": checkpoint_wrapper,
    "compile_ddp": lambda model: compiled(DistributedDataParallel(model)),
    "ddp_compile": lambda model: DistributedDataParallel(compiled(model)),
}


def normalized():
    return nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4))


@pytest.mark.host_only("the process group is gloo")
@pytest.mark.parametrize("tracked", ["model", "wrapper"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_averaging_through_a_wrapper(name, tracked, one_rank):
    model = normalized()
    averages = [AveragedModel(model)]
    if tracked == "model":
        tracker = rowdelta.track(model)
    wrapper = WRAPPERS[name](model)
    if tracked == "wrapper":
        tracker = rowdelta.track(wrapper)
    averages += [AveragedModel(model), AveragedModel(wrapper)]
    wrapper(torch.tensor([1, 2]))
    for average in averages:
        average.update_parameters(wrapper)
        pairs = zip(average.module.buffers(), model[1].buffers(), strict=True)
        assert all(torch.equal(*pair) for pair in pairs)
    assert read(tracker) == {"0": [1, 2]}
    tracker.detach()
    assert not any("buffers" in vars(module) for module in wrapper.modules())


@pytest.mark.host_only("the process group is gloo")
def test_a_ddp_from_before_tracking_hides_the_marks_once_it_has_run(one_rank):
    wrapper = DistributedDataParallel(model := normalized())
    rowdelta.track(model)
    wrapper(torch.tensor([1, 2]))
    AveragedModel(model).update_parameters(wrapper)
    clone = pickle.loads(pickle.dumps(wrapper))
    assert list(map(id, clone.buffers())) == list(map(id, clone.module[1].buffers()))


def test_buffers_are_those_of_an_untracked_copy_at_every_level():
    model = collisions.Managed()
    plain = copy.deepcopy(model)
    rowdelta.track(model)
    for path, theirs in plain.named_modules():
        pairs = zip(model.get_submodule(path).buffers(), theirs.buffers(), strict=True)
        assert all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("strict", [False, True])
def test_export_still_takes_the_marks_for_buffers(strict):
    rowdelta.track(model := nn.Sequential(nn.Embedding(9, 4)))
    exported = torch.export.export(model, (torch.tensor([1, 2]),), strict=strict)
    assert "0._rowdelta.marks" in exported.graph_signature.buffers
    assert list(model.buffers()) == []


def with_fully_shard(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (1,)))


def with_dtensor(model):
    table, mesh = model.get_submodule(USER), init_device_mesh("cpu", (1,))
    table.weight = nn.Parameter(distribute_tensor(table.weight.detach(), mesh, [Shard(0)]))
    return model


def with_fsdp(model, **kwargs):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **kwargs)


def with_fsdp_and_its_parameters(model):
    return with_fsdp(model, use_orig_params=True)


SPLITS = [with_fully_shard, with_dtensor, with_fsdp, with_fsdp_and_its_parameters]


@pytest.mark.host_only("the process group is gloo")
@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize("runs", [False, True])
@pytest.mark.parametrize("split", SPLITS)
def test_tables_that_torch_has_split_are_refused(split, runs, one_rank):
    def prepared(model):
        model = split(model)
        if runs and split is not with_dtensor:
            model(one([1])).sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            model(one([1]))  # fully_shard leaves plain tensors behind until the backward
        return model

    message = "user' is sharded by FSDP.*DistributedModelParallel"
    with pytest.raises(rowdelta.TrackingError, match=message):
        rowdelta.track(prepared(Small()))
    tracker = rowdelta.track(model := Small())
    prepared(model)
    for _ in range(2):
        with pytest.raises(rowdelta.TrackingError, match=message):
            tracker.get_unique_ids()


@pytest.mark.host_only("the process group is gloo")
def test_dense_layers_that_torch_has_split_are_refused_only_by_deltas(one_rank, tmp_path):
    model = Small()
    with_fully_shard(model.head)
    tracker = rowdelta.track(model)
    model(one([1])).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    for ship in (tracker.get_delta, lambda: rowdelta.Publisher(tracker, tmp_path)):
        with pytest.raises(rowdelta.TrackingError, match=r"head\.weight' is sharded by FSDP"):
            ship()
    assert read(tracker) == {USER: [1], ITEM: []}
