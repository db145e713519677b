import pytest
import torch
import torch.distributed as dist

from rowdelta.ir import registry


def pytest_runtest_setup(item):
    markers = {marker.name for marker in item.iter_markers()}
    if markers & {"cuda", "fbgemm_cuda"} and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if "fbgemm_cuda" in markers and not torch._C._dispatch_has_kernel_for_dispatch_key(
        "fbgemm::asynchronous_complete_cumsum", "CUDA"
    ):
        pytest.skip("needs FBGEMM's CUDA build")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_serializers", dict(registry._serializers))
    monkeypatch.setattr(registry, "_aliases", {})


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
