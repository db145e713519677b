import gc
import os
import uuid
import weakref

import fsspec
import pytest
import torch
import torch.distributed as dist

from rowdelta.ir.serializers import registry
from rowdelta.tracking.writes import optimizers

# A forked child must not collect its parent's garbage: freeing a process group there crashes.
os.register_at_fork(after_in_child=gc.freeze)

pytest_plugins = ["tests.support.devices.plugin", "tests.support.savings"]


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
def url(request, tmp_path, monkeypatch):
    """An empty log on each kind of store. S3 needs a server's endpoint in ROWDELTA_TEST_S3."""
    if request.param == "local":
        return str(tmp_path / "my [log]::*")
    if request.param == "memory":
        return f"memory://{uuid.uuid4().hex}"
    if not (endpoint := os.environ.get("ROWDELTA_TEST_S3")):
        pytest.skip("no S3 server")
    options = {"endpoint_url": endpoint, "key": "rowdelta", "secret": "rowdelta"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    fsspec.filesystem("s3").makedirs("rowdelta-tests", exist_ok=True)
    return f"s3://rowdelta-tests/{uuid.uuid4().hex}"
