"""The simulated device behaves as a GPU does. ``--device cuda`` holds a GPU to the same tests."""

import copy
import io
import pickle
import threading

import pytest
import torch
from torch import nn

from tests.support.devices import cuda_meter
from tests.support.devices.costs import costs
from tests.support.devices.spending import UNCOUNTED, Spent
from tests.support.simulated.rules import DeviceAssert

pytestmark = pytest.mark.device_only


@pytest.fixture
def sim(device):
    if device.type != "sim":
        pytest.skip("a GPU does not promise this")
    return device


class Operands:
    def __init__(self, device):
        self.device = device
        self.host, self.host_ids = torch.arange(8.0), torch.tensor([1, 5])
        self.pinned = self.host.pin_memory()
        self.x, self.ids = self.host.to(device), self.host_ids.to(device)
        self.mask, self.two = self.x > 5, self.x[:2].clone()


SYNCING = {
    "to the host": lambda o: o.x.cpu(),
    "to the device": lambda o: o.host.to(o.device),
    "from pinned memory": lambda o: o.x.copy_(o.pinned),
    "from a list": lambda o: torch.tensor([1, 2], device=o.device),
    "item": lambda o: o.x[0].item(),
    "bool": lambda o: bool(o.mask.any()),
    "tolist": lambda o: o.x.tolist(),
    "nonzero": lambda o: o.x.nonzero(),
    "equal": lambda o: torch.equal(o.x, o.x + 1),
    "unique": lambda o: o.ids.unique(),
    "mask": lambda o: o.x[o.mask],
    "masked write": lambda o: o.x.__setitem__(o.mask, o.two),
    "host ids": lambda o: o.x[o.host_ids],
    "list of ids": lambda o: o.x[[1, 5]],
    "number at ids": lambda o: o.x.__setitem__(o.ids, 1),
    "repeat_interleave": lambda o: o.ids.repeat_interleave(o.ids),
    "device": lambda o: torch.accelerator.synchronize(),
    "stream": lambda o: torch.accelerator.current_stream().synchronize(),
    "event": lambda o: wait_for_an_event(o.device),
}
NOT_SYNCING = {
    "arithmetic": lambda o: (o.x * 2 + torch.tensor(1.0)).cumsum(0) % 3,
    "factory": lambda o: torch.arange(3, device=o.device),
    "nonzero_static": lambda o: o.x.nonzero_static(size=3),
    "from pageable memory": lambda o: o.host.to(o.device, non_blocking=True),
    "from pinned memory": lambda o: o.x.copy_(o.pinned, non_blocking=True),
    "to pinned memory": lambda o: o.pinned.copy_(o.x, non_blocking=True),
    "device ids": lambda o: o.x[o.ids],
    "index_fill_": lambda o: o.x.index_fill_(0, o.ids, 1),
    "index_copy_": lambda o: o.x.index_copy_(0, o.ids, o.two),
    "index_put_": lambda o: o.x.index_put_((o.ids,), o.two, accumulate=True),
    "number at a slice": lambda o: o.x.__setitem__(slice(5), 1),
    "number at a mask": lambda o: o.x.__setitem__(o.mask, 1),
    "repeat_interleave": lambda o: o.ids.repeat_interleave(o.ids, output_size=6),
}


def wait_for_an_event(device):
    event = torch.Event(device)
    event.record()
    event.synchronize()


@pytest.mark.parametrize("name", SYNCING)
def test_what_syncs(name, device):
    operands = Operands(device)
    with costs(device) as spent:
        SYNCING[name](operands)
    assert spent.syncs >= 1


@pytest.mark.parametrize("name", NOT_SYNCING)
def test_what_does_not_sync(name, device):
    operands = Operands(device)
    with costs(device) as spent:
        NOT_SYNCING[name](operands)
    assert spent.sync_sites == []


def test_launches_and_copies_of_every_thread_are_counted(device):
    def work():
        x = torch.ones(100).to(device, non_blocking=True)
        (x.view(10, 10) + 1).mul_(2)[:3].cpu()

    with costs(device) as spent:
        (thread := threading.Thread(target=work)).start()
        thread.join()
    assert (spent.syncs, spent.launches) == (1, 2)
    assert (spent.copies_to_device, spent.bytes_to_device) == (1, 400)
    assert (spent.copies_to_host, spent.bytes_to_host) == (1, 120)
    assert spent.sync_sites[0].startswith("test_simulated_device.py:")


def test_fbgemms_ops_run_and_are_no_sync(device):
    lengths = torch.tensor([1, 2], device=device)
    with costs(device) as spent:
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
    assert offsets.device == device and offsets.tolist() == [0, 1, 3]
    assert spent.syncs == spent.copies_to_host == spent.copies_to_device == 0


def test_a_gpus_trace_is_added_up(sim):
    def event(category, name, correlation, **args):
        return {"cat": category, "name": name, "args": {"correlation": correlation, **args}}

    trace = [
        {"cat": "user_annotation", "name": UNCOUNTED, "ts": 10, "dur": 5},
        event("cuda_runtime", "cudaLaunchKernel", 1) | {"ts": 12},
        event("cuda_driver", "cuLaunchKernel", 2) | {"ts": 16},
        event("kernel", "left out", 1),
        event("kernel", "capture", 2),
        event("gpu_memset", "Memset (Device)", 3),
        event("gpu_memcpy", "Memcpy DtoD (Device -> Device)", 4, bytes=1),
        event("gpu_memcpy", "Memcpy DtoH (Device -> Pinned)", 5, bytes=20),
        event("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)", 6, bytes=300),
    ]
    cuda_meter.add_trace(spent := Spent(), trace)
    assert spent == Spent([], 3, 1, 20, 1, 300)


def test_an_index_out_of_range_is_fatal(sim):
    with pytest.raises(DeviceAssert):
        torch.ones(2, device=sim)[torch.tensor([2], device=sim)]


REFUSED = {
    "numpy": lambda o: o.x.numpy(),
    "arithmetic": lambda o: o.x + o.host,
    "cat": lambda o: torch.cat([o.x, o.host]),
    "index_select": lambda o: o.x.index_select(0, o.host_ids),
    "device ids into the host": lambda o: o.host[o.ids],
    "a write to a host scalar": lambda o: torch.tensor(0.0).add_(o.x[0]),
    "a host generator": lambda o: torch.rand(2, device=o.device, generator=torch.Generator()),
    "pinning": lambda o: o.x.pin_memory(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_refused(name, device):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)device|pin"):
        REFUSED[name](Operands(device))


def test_two_devices_do_not_mix(sim):
    first, second = torch.ones(2, device="sim:0"), torch.ones(2, device="sim:1")
    with pytest.raises(RuntimeError, match="same device"):
        first + second
    total = first.to("sim:1") + second
    assert total.device == torch.device("sim:1") and total.tolist() == [2, 2]


def test_a_copy_that_does_not_block_arrives_when_the_host_waits(sim):
    x, event = torch.ones(2, device=sim), torch.Event(sim)
    early = x.to("cpu", non_blocking=True)
    event.record()
    late = torch.empty(2, pin_memory=True).copy_(x.add_(1), non_blocking=True)
    assert early.tolist() != [1, 1]
    event.synchronize()
    assert early.tolist() == [1, 1] and late.tolist() != [2, 2]
    x.zero_().sum().item()
    assert late.tolist() == [2, 2]


@pytest.mark.parametrize("sparse", [False, True])
def test_training_gives_the_weights_that_the_host_gets(sparse, device):
    host = nn.Sequential(nn.EmbeddingBag(9, 4, sparse=sparse), nn.Linear(4, 1))
    twin, before = copy.deepcopy(host).to(device), host[0].weight.detach().clone()
    for model in (host, twin):
        optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
        for _ in range(2):
            model(torch.tensor([[1, 2], [2, 7]], device=model[0].weight.device)).sum().backward()
            optimizer.step()
    assert not torch.equal(host[0].weight, before)
    torch.testing.assert_close(twin.cpu().state_dict(), host.state_dict())


def test_views_share_memory_and_copies_do_not(device):
    x, file = torch.zeros(2, 2, device=device), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    copies = [copy.deepcopy(x), pickle.loads(pickle.dumps(x)), torch.load(file)]
    x[1].add_(1)
    assert x.tolist() == [[0, 0], [1, 1]] and x._version == 1
    assert x[1].data_ptr() == x.data_ptr() + 8
    assert all(c.device == device and c.tolist() == [[0, 0], [0, 0]] for c in copies)
