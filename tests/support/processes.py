"""Fresh processes, and real gloo ranks."""

import contextlib
import datetime
import multiprocessing
import os
import runpy
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

STARTUP = Path(__file__).with_name("startup")


def needs_the_host(reason):
    """Skip the test if it is being run on a device."""
    if torch.get_default_device().type != "cpu":
        pytest.skip(reason)


def run_python(code, *args, **kwargs):
    """Run code in a fresh process, which cannot import the tests' models."""
    needs_the_host("a fresh process runs on the host")
    env = {**os.environ, "PYTHONPATH": str(STARTUP)}
    command = [sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, **kwargs)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def on_this_device(function):
    """``function`` for another thread, which does not inherit torch's default device."""
    device = torch.get_default_device()
    if device.type == "cpu":
        return function

    def placed(*args):
        with device:
            return function(*args)

    return placed


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def in_a_fork(function):
    """Start ``function`` in a plain fork of this process. Returns a call that waits for success."""
    needs_the_host("a device cannot be used across a fork")
    process = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    process.start()

    def join():
        process.join(120)
        process.kill()
        assert process.exitcode == 0

    return join


def _rank_main(rank, ranks, rendezvous, outcomes, function, args):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, ranks, rank)
    try:
        function(rank, *args)
        outcomes.put(None)
    except BaseException as error:
        lines = traceback.format_exception(error)
        outcomes.put(f"rank {rank}: " + "".join(s for s in lines if "site-packages" not in s[:200]))


def forking_context():
    """Children fork from a server that has done the slow imports once."""
    needs_the_host("other processes and gloo ranks run on the host")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["rowdelta", "rowdelta.kernels.cpu.marks", "pytest", "tests.support.preloaded"]
    )
    return context


def _script_main(script, folder, import_path):
    os.chdir(folder)
    sys.path += import_path
    with open("printed.txt", "w") as printed, contextlib.redirect_stdout(printed):
        runpy.run_path(script, run_name="__main__")


def run_script(script, folder, import_path=()):
    """Return what a script prints in ``folder``, in a process that has done the slow imports."""
    arguments = (str(script), folder, [str(path) for path in import_path])
    process = forking_context().Process(target=_script_main, args=arguments)
    process.start()
    process.join(300)
    process.kill()
    assert process.exitcode == 0
    return (folder / "printed.txt").read_text()


def run_ranks(function, tmp_path, *args, ranks=2, survivors=None):
    """Call ``function(rank, *args)`` on each rank. ``survivors`` of them must finish cleanly."""
    context, rendezvous = forking_context(), tmp_path / f"rendezvous-{os.urandom(4).hex()}"
    outcomes = context.Queue()
    processes = [
        context.Process(target=_rank_main, args=(rank, ranks, rendezvous, outcomes, function, args))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    try:
        for _ in range(survivors or ranks):
            failure = outcomes.get(timeout=180)
            assert failure is None, failure
    finally:
        for process in processes:
            process.kill()
            process.join()
