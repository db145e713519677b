"""The soak's host: workers on one shared directory, which are killed as they read and write."""

import collections
import contextlib
import logging
import os
import random
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rowdelta
from rowdelta.delta.update import Update

WORKERS = 3
EVENTS = ("served state", "wrong state", "writer killed inside a write")

# Whether the state that a replica serves is one that was published.
Check = Callable[[Path, rowdelta.Replica], bool]


def work(folder: Path, check: Check, seed: int, events: Any) -> None:
    rng, write_dense = random.Random(seed), Update._write_dense

    def count(event: str) -> None:
        events[EVENTS.index(event)] += 1

    def or_die(*args: Any) -> None:  # the rows are written, and the rest is not
        if rng.random() < 0.01:
            count("writer killed inside a write")
            os.kill(os.getpid(), signal.SIGKILL)
        write_dense(*args)

    Update._write_dense = or_die
    logging.disable(logging.ERROR)
    replica = None
    while replica is None:
        with contextlib.suppress(rowdelta.RowDeltaError):  # the log may be damaged just now
            replica = rowdelta.Replica.open(folder / "log", shared=folder / "shared")
        time.sleep(0.05)
    replica.follow(0.01)
    while True:
        count("served state" if check(folder, replica) else "wrong state")
        time.sleep(0.03)


class Host:
    def __init__(self, folder: Path, context: Any, check: Check, rng: random.Random) -> None:
        self.folder, self.context, self.check, self.rng = folder, context, check, rng
        # Each worker has its own, shared without a lock, which a killed process might keep.
        self.counts = [context.RawArray("q", len(EVENTS)) for _ in range(WORKERS)]
        self.workers = [self.start(place) for place in range(WORKERS)]
        self.faults: collections.Counter[str] = collections.Counter()
        self.crashes = 0

    @property
    def events(self) -> dict[str, int]:
        return dict(zip(EVENTS, map(sum, zip(*self.counts, strict=True)), strict=True))

    def start(self, place: int) -> Any:
        arguments = self.folder, self.check, self.rng.getrandbits(32), self.counts[place]
        worker = self.context.Process(target=work, args=arguments, daemon=True)
        worker.start()
        return worker

    def round(self) -> None:
        """Kill some workers wherever they are, and replace all that are dead."""
        fault = self.rng.choices(["none", "killed worker", "killed host"], [10, 9, 1])[0]
        victims = {"none": 0, "killed worker": 1, "killed host": WORKERS}[fault]
        self.faults[fault] += 1
        for worker in self.rng.sample(self.workers, victims):
            worker.kill()
            worker.join()
        for place, worker in enumerate(self.workers):
            if not worker.is_alive():
                self.crashes += worker.exitcode != -signal.SIGKILL
                self.workers[place] = self.start(place)

    def ends_at(self, seq: int, equals_the_trainer: Callable[[rowdelta.Replica], bool]) -> bool:
        """A last restart of the host must get to the head, and pass an audit."""
        folder = self.folder
        replica = rowdelta.Replica.open(folder / "log", shared=folder / "shared", timeout=60)
        return replica.sync() == seq and equals_the_trainer(replica) and not replica.audit()

    def stop(self) -> None:
        for worker in self.workers:
            worker.kill()
            worker.join()
