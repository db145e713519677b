"""Runs Valkey or Redis on loopback, alone or as a cluster, for tests, the soak and benchmarks."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

_INSTALLED = Path(__file__).parents[1] / ".servers/valkey/bin"
_SLOTS = 16384


def find_server():
    path = os.pathsep.join([os.environ["PATH"], str(_INSTALLED)])
    return shutil.which("valkey-server", path=path) or shutil.which("redis-server", path=path)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def wait_for(condition, what):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)


class Node:
    """One server. It saves only when told to, so a restart brings it back to its last ``SAVE``."""

    def __init__(self, folder, is_clustered=False, options=(), password=None):
        import redis

        self.folder = Path(folder)
        self.folder.mkdir(parents=True)
        self.port, self.bus_port, self.spare_port = free_ports(3)
        self.command = [find_server(), "--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        if is_clustered:
            self.command += ["--cluster-enabled", "yes", "--cluster-port", self.bus_port]
            self.command += ["--cluster-node-timeout", 2000, "--repl-diskless-sync-delay", 0]
        if password is not None:
            self.command += ["--requirepass", password]
        self.command += [str(option).format(spare_port=self.spare_port) for option in options]
        self.client = redis.Redis("127.0.0.1", self.port, password=password, protocol=2)
        self.start()

    def start(self):
        with open(self.folder / "output", "a") as output:
            command = [str(word) for word in self.command]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=output, stderr=output)
        wait_for(self._answers, "a node to start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def cluster(self, *words):
        return self.client.execute_command("CLUSTER", *words)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "output").read_text()
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", self.port)):
                return False
        return not self.client.info("persistence")["loading"]


class Nodes:
    """A context manager for one server, or a cluster of ``count``, each with a replica or not."""

    def __init__(self, folder, count=1, has_replicas=False, **options):
        total = count * (1 + has_replicas)
        self.all = [Node(Path(folder) / f"node-{n}", count > 1, **options) for n in range(total)]
        self.url = f"redis://127.0.0.1:{self.all[0].port}"
        if count > 1:
            self._form_cluster(self.all[:count], self.all[count:])

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for node in self.all:
            node.kill()

    def keys(self, pattern="*"):
        """Return the node of each key."""
        return {key: node for node in self.all for key in node.client.keys(pattern)}

    def flush(self):
        for node in self.all:
            node.client.flushall()

    def used_memory(self):
        return sum(node.client.info("memory")["used_memory"] for node in self.all)

    def wait_until_up(self):
        def is_up(node):
            return b"cluster_state:ok" in node.cluster("INFO")

        if len(self.all) > 1:
            wait_for(lambda: all(map(is_up, self.all)), "the cluster")

    def _form_cluster(self, primaries, replicas):
        for index, node in enumerate(primaries):
            first, stop = (_SLOTS * n // len(primaries) for n in (index, index + 1))
            node.cluster("ADDSLOTSRANGE", first, stop - 1)
            node.cluster("SET-CONFIG-EPOCH", index + 1)
        for index, node in enumerate(self.all):
            for other in self.all[:index]:
                node.cluster("MEET", "127.0.0.1", other.port, other.bus_port)
        self.wait_until_up()
        for primary, replica in zip(primaries, replicas, strict=False):
            replica.cluster("REPLICATE", primary.cluster("MYID"))
