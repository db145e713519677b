import gc
import os
import uuid
import weakref

import pytest
import torch
import torch.distributed as dist

from rowdelta.ir.serializers import registry
from rowdelta.tracking.writes import optimizers

# A forked child must not collect its parent's garbage: freeing a process group there crashes.
os.register_at_fork(after_in_child=gc.freeze)

pytest_plugins = ["tests.support.devices.plugin", "tests.support.savings", "tests.support.servers"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_serializers", dict(registry._serializers))
    monkeypatch.setattr(registry, "_aliases", {})


@pytest.fixture(autouse=True)
def own_step_watchers(monkeypatch):
    """The trackers that earlier tests have left alive would look at each optimizer's step."""
    monkeypatch.setattr(optimizers, "_watchers", weakref.WeakSet())


@pytest.fixture
def is_thorough(request):
    """Whether ``--slow`` asks for more rounds than CI has time for."""
    return request.config.getoption("slow")


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(params=["local", "memory", "s3"])
def url(request, tmp_path):
    """An empty log on the main kinds of store. tests/log/test_store.py has all kinds."""
    if request.param == "local":
        return str(tmp_path / "my [log]::*")
    if request.param == "memory":
        return f"memory://{uuid.uuid4().hex}"
    return request.getfixturevalue("url_on")("s3")
