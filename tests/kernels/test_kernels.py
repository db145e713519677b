"""Each op's three kernels, against plain Python on the same random inputs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rowdelta import RowDeltaWarning, kernels
from rowdelta.kernels import backend
from rowdelta.kernels.backend import Backend
from tests.support.models.kernels import check_all
from tests.support.models.lookups import check_lookups


def test_the_numba_kernels():
    assert backend.of(torch.device("cpu")) is Backend.NUMBA
    check_all(range(40), "cpu", counts_malformed=False)


def test_the_aten_kernels(monkeypatch):
    monkeypatch.setattr(backend, "of", lambda device: Backend.ATEN)
    check_all(range(40), "cpu")
    check_lookups(range(12), "cpu", exact=False)


def test_the_triton_kernels_in_the_interpreter(is_thorough):
    pytest.importorskip("triton")
    code = (
        "import sys; sys.modules['torchrec'] = None\n"  # the ops need no TorchRec
        "from rowdelta.kernels import backend\n"
        "from rowdelta.kernels.triton import launch, marks, offsets\n"
        "from tests.support.models.kernels import check_all, check_capture, torch\n"
        "from tests.support.models.lookups import check_clamping, check_lookups\n"
        "backend.of = lambda device: backend.Backend.TRITON\n"
        "launch.check_usable(torch.device('cpu'))\n"
        f"check_all(range({12 if is_thorough else 5}), 'cpu')\n"
        "check_lookups(range(3), 'cpu', exact=False), check_clamping('cpu')\n"
        "marks.MAX_LENGTHS = offsets.MAX_LENGTHS = 2\n"
        "check_lookups(range(3, 4), 'cpu', exact=False)\n"
        f"for seed in range(12, {24 if is_thorough else 17}):\n"
        "    check_capture(seed, 'cpu', counts_malformed=True)"
    )
    env = {**os.environ, "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=env, check=True)


def test_a_gpu_on_which_triton_fails_gets_the_aten_kernels_and_a_warning(monkeypatch):
    pytest.importorskip("triton")

    def without_compiler(device):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(kernels.triton.launch, "check_usable", without_compiler)
    with pytest.warns(RowDeltaWarning, match="needs a C compiler.*Failed to find"):
        assert backend.of.__wrapped__(torch.device("cuda", 0)) is Backend.ATEN
