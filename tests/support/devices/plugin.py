"""The pytest plugin behind ``--device``: which tests run there, and where their tensors are."""

import os
from pathlib import Path

import pytest
import torch

from tests.support import simulated
from tests.support.devices import fbgemm_stand_ins, slow_cases

# Their tests run on a device as they are written, since it is made torch's default.
_NAMES = ("delta", "end_to_end", "ir", "model", "publisher", "replica", "tracking", "trainer_state")
_SERVE_NAMES = ("serve/test_merging.py", "serve/test_model.py", "serve/test_ranking.py")
_FILES = (*_SERVE_NAMES, "row_store/test_lookups.py")
SUITES = [Path(__file__).parents[2] / name for name in (*_NAMES, *_FILES)]


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "sim", "cuda"],
        default="cpu",
        help="run the tests that can on the simulated accelerator, or on a GPU",
    )
    parser.addoption("--slow", action="store_true", help="also run what CI has no time for")


def pytest_configure(config):
    name = config.getoption("device")
    if name == "cpu":
        # Autograd counts devices at its first backward. After an export, torch's CUDA build has a
        # fake one, even without a GPU, and its thread would rule out backward in every fork.
        torch.ones((), requires_grad=True).backward()
    if name == "sim":
        simulated.install()
        fbgemm_stand_ins.register("PrivateUse1")
    if name == "cuda":
        if not torch.cuda.is_available():
            raise pytest.UsageError("--device cuda: torch sees no CUDA device")
        if not fbgemm_stand_ins.has_cuda_build():
            fbgemm_stand_ins.register("CUDA")


def pytest_collection_modifyitems(config, items):
    name = config.getoption("device")
    slow = set() if config.getoption("slow") else slow_cases.among(items, name)
    kept, left_out = [], []
    for item in items:
        runs = _runs_on(name, item) and item not in slow
        (kept if runs else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def _runs_on(name, item):
    markers = {marker.name for marker in item.iter_markers()}
    if name == "cpu":
        return "device_only" not in markers
    if "host_only" in markers:
        return False
    if markers & {"cuda", "fbgemm_cuda"}:
        return name == "cuda"
    return "device_only" in markers or "device" in item.fixturenames or _is_in_a_suite(item)


def _is_in_a_suite(item):
    if item.path.name.startswith("test_aot"):  # Inductor cannot compile for the simulated device
        return False
    return any(item.path.is_relative_to(suite) for suite in SUITES)


def pytest_runtest_setup(item):
    markers = {marker.name for marker in item.iter_markers()}
    if markers & {"cuda", "fbgemm_cuda"} and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if "fbgemm_cuda" in markers and not fbgemm_stand_ins.has_cuda_build():
        pytest.skip("needs FBGEMM's CUDA build")


@pytest.fixture
def device(request):
    """The device of this run. A test that takes it places its tensors itself."""
    name = request.config.getoption("device")
    return torch.device("cpu") if name == "cpu" else torch.device(name, 0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Not a fixture, which would come too late for those of a module."""
    name = item.config.getoption("device")
    places_its_own = "device" in item.fixturenames or item.get_closest_marker("cuda")
    if name == "cpu" or places_its_own or not _is_in_a_suite(item):
        return (yield)
    torch.set_default_device(torch.device(name, 0))
    try:
        return (yield)
    finally:
        torch.set_default_device(None)


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish():
    """After a device-side assert, every later test of a worker would fail. xdist starts another."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
