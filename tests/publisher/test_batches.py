"""Work that is too large for one drain, or for one copy, and work that spans two devices."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import rowdelta
from rowdelta.delta import fetch, update
from rowdelta.ops import drain
from rowdelta.tracking import draining
from tests.support.devices.costs import costs
from tests.support.models import collisions
from tests.support.oracles import read, same_state, train


def test_a_read_has_every_row_that_was_marked_before_it_began(monkeypatch):
    """Other threads mark lower rows all the while, which fill each buffer first."""
    tracker, op = rowdelta.track(model := nn.Embedding(9000, 1)), drain.op
    model(torch.arange(8000, 9000))
    others = list(torch.arange(6000).flip(0).split(2000))

    def mark_and_drain(*args):
        if others:
            model(others.pop())
        op(*args)

    monkeypatch.setattr(drain, "op", mark_and_drain)
    monkeypatch.setattr(draining, "_MAX_IDS", 1500)
    assert read(tracker)[""] == [*range(6000), *range(8000, 9000)]
    assert read(tracker)[""] == []


def test_a_commit_of_many_batches(tmp_path, monkeypatch):
    for module, name in [(fetch, "SCAN_BYTES"), (fetch, "DEVICE_BATCH_BYTES")]:
        monkeypatch.setattr(module, name, 200)
    monkeypatch.setattr(update, "DEVICE_BATCH_BYTES", 200)
    model, target = (
        nn.Sequential(collisions.Managed(), nn.LazyLinear(9), nn.Linear(9, 1)) for _ in range(2)
    )
    for module in (model, target.eval()):
        module(collisions.features([1]))
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model[0])
    with rowdelta.Publisher(rowdelta.track(model), tmp_path, file_bytes=150) as publisher:
        for step in range(4):
            train(model, optimizer, batch := collisions.features(collisions.traffic(step)))
            publisher.publish()
    replica = rowdelta.Replica(target, tmp_path)
    assert replica.sync() == 4 and replica.audit() == []
    assert torch.equal(replica(batch), model.eval()(batch))
    assert not torch.equal(before.eval()(batch), model[0](batch))


@pytest.fixture
def two_devices(device):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return device, torch.device(device.type, 1)


@pytest.mark.device_only
def test_deltas_of_two_devices_are_merged(two_devices):
    model, deltas = nn.Embedding(9, 4), []
    for device, ids in zip(two_devices, ([7, 1], [3]), strict=True):
        tracker = rowdelta.track(copied := copy.deepcopy(model).to(device))
        copied(torch.tensor(ids, device=device))
        deltas.append(tracker.get_delta())
    rows = rowdelta.Delta.merge(deltas).tables[""]
    assert rows.ids.tolist() == [1, 3, 7] and rows.values.device == two_devices[0]
    assert torch.equal(rows.values.cpu(), model.weight[[1, 3, 7]])


@pytest.mark.device_only
def test_a_model_that_is_spread_over_devices(two_devices, tmp_path):
    def spread(devices):
        return nn.ModuleList(nn.Embedding(9, 4, device=device) for device in devices)

    model, target = spread([*two_devices, "cpu"]), spread(["cpu", *two_devices])
    with rowdelta.Publisher(tracker := rowdelta.track(model), tmp_path) as publisher:
        publisher.publish()
        for index, table in enumerate(model):
            table.weight.data[index] += 1
            tracker.mark(str(index), [index])
        publisher.publish()
    other = copy.deepcopy(target)
    assert rowdelta.Replica(target, tmp_path).sync() == 2
    delta = tracker.get_delta()
    rowdelta.apply_delta(other, replace(delta, position=delta.base))
    assert all(torch.equal(other[i].weight[i].cpu(), model[i].weight[i].cpu()) for i in range(3))
    assert same_state(target.cpu(), model.cpu())


@pytest.mark.device_only
def test_a_load_leaves_the_exporters_device_alone(device, tmp_path):
    model, ids = nn.Embedding(1000, 4, device=device), torch.tensor([1, 2], device=device)
    rowdelta.save(rowdelta.export(model, (ids,)), tmp_path / "m.pt2")
    with costs(device) as spent:
        program = rowdelta.load(tmp_path / "m.pt2", "cpu")
    assert spent.bytes_to_device == 0 and torch.equal(program(ids.cpu()), model(ids).cpu())
