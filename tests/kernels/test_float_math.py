"""The code for a CPU without F16C and FMA gives the bits that those instructions give."""

import ctypes
import ctypes.util
import os
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
import torch

from rowdelta.kernels.cpu import float_math, vectors
from rowdelta.kernels.cpu.intrinsics import load_float16
from rowdelta.kernels.lookup_plan import FLOAT16, FLOAT32

HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


@pytest.fixture(autouse=True)
def old_cpu(monkeypatch):
    monkeypatch.setattr(float_math, "lacks", lambda feature: True)


def assert_same_bits(ours, theirs):
    """Every NaN must be a quiet one. Which of them is up to the CPU."""
    is_nan = np.isnan(theirs)
    assert np.array_equal(ours.view(np.int32)[~is_nan], theirs.view(np.int32)[~is_nan])
    assert (ours.view(np.int32)[is_nan] & 0x7FC00000 == 0x7FC00000).all()


@numba.njit
def widen(source, target, singly):
    for i in range(0, len(singly), 8):
        values = vectors.load_halves(4, source + 2 * i, source + 2 * i + 8, FLOAT16)
        vectors.store_halves(target + 4 * i, target + 4 * i + 16, values)
    for i in range(len(singly)):
        singly[i] = load_float16(source + 2 * i)


@numba.njit
def round_to_float16(values):
    for i in range(len(values)):
        values[i] = vectors.nearest(values[i], FLOAT16)


@numba.njit
def multiply_add(left, right, total, size):
    for i in range(0, size, 32):
        a = vectors.load_halves(4, left + i, left + i + 16, FLOAT32)
        b = vectors.load_halves(4, right + i, right + i + 16, FLOAT32)
        c = vectors.load_halves(4, total + i, total + i + 16, FLOAT32)
        vectors.store_halves(total + i, total + i + 16, vectors.multiply_add(a, b, c))


@pytest.mark.parametrize("flushes_subnormals", [False, True])
def test_every_float16_is_widened(flushes_subnormals):
    together, singly = np.empty((2, len(HALVES)), np.float32)
    try:
        torch.set_flush_denormal(flushes_subnormals)
        widen(HALVES.ctypes.data, together.ctypes.data, singly)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(together, HALVES.astype(np.float32))
    assert_same_bits(singly, HALVES.astype(np.float32))


def test_rounding_at_and_beside_every_tie():
    steps = np.arange(1 << 20, dtype=np.uint32) << 12  # every float16, every tie, and all beyond
    values = np.concatenate([steps - 1, steps, steps + 1]).view(np.float32)
    expected = torch.from_numpy(values).half().float().numpy()
    round_to_float16(values)
    assert_same_bits(values, expected)


def test_a_multiply_add_rounds_once():
    fmaf = ctypes.CDLL(ctypes.util.find_library("m")).fmaf
    fmaf.argtypes, fmaf.restype = [ctypes.c_float] * 3, ctypes.c_float
    rng = np.random.default_rng(0)
    anything = rng.integers(1 << 32, size=(3, 8000), dtype=np.uint32).view(np.float32)
    special = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, 1e-45, 3e38])
    # These products are ties in float32, which an addend far below float64's precision decides.
    ties = [*(rng.integers(2048, 2896, (2, 8000)) * 2 + 1), rng.choice([-1e-20, 1e-20], 8000)]
    parts = [anything, np.reshape(np.meshgrid(*[special] * 3), (3, -1)), np.float32(ties)]
    left, right, total = np.concatenate(parts, axis=1)
    expected = np.float32(list(map(fmaf, left.tolist(), right.tolist(), total.tolist())))
    multiply_add(left.ctypes.data, right.ctypes.data, total.ctypes.data, total.nbytes)
    assert_same_bits(total, expected)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["NUMBA_CPU_NAME=generic", "NUMBA_ENABLE_AVX=0"])
def test_the_lookups_pass_their_tests_when_compiled_for_an_old_cpu(setting, tmp_path):
    env = os.environ | dict([setting.split("=")], NUMBA_CACHE_DIR=str(tmp_path))
    files = ["tests/kernels/test_packed_lookup.py", "tests/ops/test_tracked_lookup.py"]
    command = [sys.executable, "-m", "pytest", "-qx", *files]
    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
