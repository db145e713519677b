"""examples/cpp/shared_host.cpp beside a trainer and ``rowdelta follow``."""

import contextlib
import copy
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

import rowdelta
from rowdelta.delta.update import Update
from tests.support.models.batches import request
from tests.support.oracles import looked_up, read, state, train
from tests.support.packages import EXAMPLE
from tests.support.processes import wait_until

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(command, **PIPES) as process:
        try:
            yield process
        finally:
            process.kill()


def line_of(dense, features):
    words = []
    for tensor in (dense, features.values(), features.lengths()):
        dtype = str(tensor.dtype).removeprefix("torch.")
        words += [dtype, tensor.dim(), *tensor.shape, *tensor.flatten().tolist()]
    return " ".join(map(str, words))


def check_shared_host(package, model, tables, folder):
    binary, log, shared = folder / "shared_host", folder / "log", folder / "shared"
    publisher = rowdelta.Publisher(rowdelta.track(model), log, program=package)
    oracle, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.02)
    states, asked = {}, []

    def publish(**options):
        train(model, optimizer, *request(len(states) % 3, batch=30)[0])
        seq = publisher.publish(**options)
        states[seq] = state(model)
        return seq

    def ask():
        """The seq that it reports, if its answer is the trainer's there."""
        inputs, bags = request(len(asked) % 5)
        asked.append(bags)
        print(line_of(*inputs), file=host.stdin, flush=True)
        position, _, numbers = host.stdout.readline().partition(":")
        run_id, seq = position.split()
        oracle.load_state_dict(states[int(seq)])
        answer = torch.tensor([float(number) for number in numbers.split()])
        torch.testing.assert_close(answer, oracle(*inputs).view(-1))
        assert run_id == publisher.metrics().position.run_id
        return int(seq)

    publish()
    follow = [sys.executable, "-m", "rowdelta", "follow", log, "--shared", shared, "--allow-native"]
    with contextlib.ExitStack() as stack:
        follower = stack.enter_context(running(*follow))
        torch_folder = Path(torch.__file__).parent
        subprocess.run([EXAMPLE / "build.sh", torch_folder, binary, "shared_host"], check=True)
        assert b"libpython" not in subprocess.check_output(["ldd", binary])
        assert follower.stdout.readline() == "following from seq 1\n"
        host = stack.enter_context(running(binary, shared))
        for step in range(12):
            seq = publish(snapshot=step == 6)
            wait_until(lambda seq=seq: ask() == seq)
        print("int64 1 1 7", file=host.stdin, flush=True)
        assert host.stdout.readline() == "error: a request must have 3 tensors\n"
        follower.terminate()
        assert follower.wait(60) == 0

        replica = rowdelta.Replica.open(log, shared=shared, allow_native=True)
        assert read(replica.target.tracker) == looked_up(tables, *asked)
        publish()
        publisher.close()
        if not (writer := os.fork()):  # it dies between the rows and the dense tensors
            Update._write_dense = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            try:
                replica.sync()
            finally:
                os._exit(1)
        assert os.waitpid(writer, 0)[1] == signal.SIGKILL
        assert ask() == seq and replica.audit() == []
        assert replica.sync() == ask() == seq + 1
