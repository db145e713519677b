"""The soak of a row store: the server's soak, while nodes, followers and servers are killed.

The store is a cluster of three primaries, each with a replica, so a kill leads to a failover.
"""

import collections
import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import ClassVar

import redis

import rowdelta
import valkey_nodes
from soak_server import ServerSoak

# With small blocks and chunks, tables of a few rows reach every node, and deltas take many steps.
FOLLOWER = """
import sys, rowdelta.cli
from rowdelta.row_store import follower, layout, partitions
layout._BLOCK_BYTES, partitions._MAX_KEYS, follower._BLOCKS_PER_PARTITION = 400, 8, 12
sys.exit(rowdelta.cli.main(sys.argv[1:]))
"""
STORE_FAULTS = {
    "killed node": 1.5,
    "frozen node": 0.7,
    "lost writes": 1,
    "flushed node": 1,
    "evicted key": 3,
    "killed follower": 1.5,
    "killed server": 0.2,
}


class RowStoreSoak(ServerSoak):
    faults: ClassVar = {
        "none": 600,
        "rollout": 2,
        "rollback": 1,
        "killed worker": 0.5,
    } | STORE_FAULTS

    def __init__(self, folder: Path, seed: int, nodes: valkey_nodes.Nodes) -> None:
        self.nodes = nodes
        self.server_flags = ["--row-store", nodes.url, "--cache-bytes", "4000"]
        self.undo: list = []  # what ends the faults of a round, after the next
        super().__init__(folder, seed, collections.Counter())

    def count(self, event: str, times: int = 1) -> None:
        with self.counting:
            self.events[event] += times

    def start(self) -> None:
        self.followers = [self.start_follower() for _ in range(2)]
        super().start()

    def start_follower(self) -> subprocess.Popen:
        command = [
            sys.executable,
            "-c",
            FOLLOWER,
            "follow",
            self.log,
            "--row-store",
            self.nodes.url,
        ]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def round(self) -> None:
        due = [action for at, action in self.undo if at <= time.monotonic()]
        self.undo = self.undo[len(due) :]
        for action in due:
            action()
        super().round()

    def inject(self, fault: str) -> None:
        if fault not in STORE_FAULTS:
            super().inject(fault)
        elif fault == "killed follower":
            self.count(fault)
            victim = self.followers.pop(self.rng.randrange(2))
            victim.kill()
            victim.wait()
            self.followers.append(self.start_follower())
        elif fault == "killed server":
            self.count(fault)
            self.server.kill()
        elif not self.undo:  # the cluster needs a majority to fail over
            with contextlib.suppress(redis.RedisError):
                self.harm_node(fault)
                self.count(fault)

    def harm_node(self, fault: str) -> None:
        primaries = [node for node in self.nodes.all if node.client.role()[0] == b"master"]
        node, later = self.rng.choice(primaries), time.monotonic() + 6
        if fault == "killed node":
            node.kill()
            self.undo.append((later, node.start))
        elif fault == "frozen node":
            node.process.send_signal(signal.SIGSTOP)
            self.undo.append((later, lambda: node.process.send_signal(signal.SIGCONT)))
        elif fault == "lost writes":  # it comes back from a file before any failover
            node.client.save()
            self.undo.append((time.monotonic() + 2, lambda: (node.kill(), node.start())))
        elif fault == "flushed node":
            node.client.flushall()
        elif key := node.client.randomkey():
            node.client.delete(key)

    def recover(self) -> bool:
        """End all faults. Return whether the store then serves the head, and passes an audit."""
        for _, action in self.undo:
            action()
        self.publish()
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            with contextlib.suppress(rowdelta.StreamError):
                replica = rowdelta.Replica.open(self.log, row_store=self.nodes.url, cache_bytes=1)
                if replica.metrics().row_store.position.seq == replica.position.seq == self.seq:
                    return not replica.audit()
            time.sleep(1)
        return False


def run(folder: Path, seed: int, seconds: float) -> int:
    with valkey_nodes.Nodes(folder, 3, has_replicas=True) as nodes:
        soak = RowStoreSoak(folder, seed, nodes)
        try:
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                soak.round()
            is_clean = soak.recover()
        finally:
            soak.stop_server()
            for follower in soak.followers:
                follower.kill()
    print(f"on the server   {dict(soak.events)}")
    print(f"wrong answers   {soak.events['wrong']}")
    print(f"final audit     {'clean' if is_clean else 'FAILED'}")
    return 0 if is_clean and soak.events["right over HTTP"] and not soak.events["wrong"] else 1
