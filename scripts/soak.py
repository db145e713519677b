"""Kill trainers and damage their log for a while, checking every state that a replica serves."""

import argparse
import collections
import errno
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

import rowdelta
from rowdelta.log.store import LocalStore

ROWS, DIM = 5000, 16
FILE_FAULTS = ("truncate", "flip", "delete", "duplicate")


def new_model(rows: int = ROWS) -> nn.Module:
    return nn.Sequential(nn.EmbeddingBag(rows, DIM), nn.Linear(DIM, 1))


def train(folder: Path, seed: int, ready: Any, rows: int = ROWS) -> None:
    """Publish until killed or fenced, through a store that fails now and then."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    rng, write = random.Random(seed), LocalStore._put

    def unreliable(*args: Any, **kwargs: Any) -> None:
        if rng.random() < 0.03:
            raise OSError(rng.choice([errno.ENOSPC, errno.ECONNREFUSED]), "injected")
        write(*args, **kwargs)

    LocalStore._put = unreliable
    model = new_model(rows)
    optimizer, tracker = torch.optim.Adagrad(model.parameters()), rowdelta.track(model)
    options = {"snapshot_every": 10, "file_bytes": 50_000, "retries": 1, "backoff": 0.001}
    publisher = rowdelta.Publisher(tracker, folder / "log", **options)
    for step in range(2000):
        optimizer.zero_grad()
        model(torch.randint(rows, (64, 4))).sub(1).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            model[1].bias.fill_((seed * 4096 + step) / 2**24)  # names the state
        torch.save(model.state_dict(), folder / "states" / f"{seed}-{step}")
        weight = model[0].weight.data
        kept = weight[0].clone()
        if rng.random() < 0.02:
            weight[0] = torch.nan
            tracker.mark("0", [0])
        try:
            publisher.publish()
        except rowdelta.FencedError:
            break
        except rowdelta.RowDeltaError:
            pass
        weight[0] = kept
        ready.set()
    os._exit(0)


def damage(log: Path, fault: str, rng: random.Random) -> None:
    files = [path for path in log.glob("*/*") if path.suffix != ".tmp"]
    newest = sorted(files, key=lambda path: path.name)[-12:]
    if len(newest) < 2:
        return
    victim, other = rng.sample(newest, 2)
    if fault == "delete":
        victim.unlink()
    elif fault == "duplicate":
        shutil.copy(other, victim)
    elif data := bytearray(victim.read_bytes()):
        data[rng.randrange(len(data))] ^= 1
        victim.write_bytes(data[: len(data) // 2] if fault == "truncate" else data)


class Checker:
    def __init__(self, folder: Path) -> None:
        self.folder, self.replica = folder, rowdelta.Replica(new_model(), folder / "log")
        self.checks = self.rows_wrong = 0
        self.errors: collections.Counter[str] = collections.Counter()

    def sync_and_check(self) -> None:
        try:
            self.replica.sync()
        except rowdelta.RowDeltaError as error:
            self.errors[type(error).__name__] += 1
        if self.replica.position is not None:
            served = self.replica.target.state_dict()
            seed, step = divmod(round(served["1.bias"].item() * 2**24), 4096)
            published = torch.load(self.folder / "states" / f"{seed}-{step}")
            wrong = ((served[k] != t).view(len(t), -1).any(dim=1) for k, t in published.items())
            self.rows_wrong += sum(int(rows.sum()) for rows in wrong)
            self.checks += 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    rng, context = random.Random(args.seed), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rowdelta", "rowdelta.ops.cpu", "psutil"])
    faults: collections.Counter[str] = collections.Counter()

    with tempfile.TemporaryDirectory() as temporary:
        folder, memory, seeds = Path(temporary), [], iter(range(1, 4096))
        (folder / "states").mkdir()
        checker = Checker(folder)

        def start(rows: int = ROWS) -> Any:
            ready = context.Event()
            process = context.Process(
                target=train, args=(folder, next(seeds), ready, rows), daemon=True
            )
            process.start()
            ready.wait(60)
            return process

        deadline = time.monotonic() + args.seconds
        while time.monotonic() < deadline and faults["kill"] < 4000:
            fault = rng.choice([*FILE_FAULTS, "second writer", "other model", "none"])
            trainers = [start(ROWS + 1 if fault == "other model" else ROWS)]
            if fault == "second writer":
                trainers.append(start())
            for _ in range(rng.randrange(1, 8)):
                time.sleep(rng.uniform(0, 0.08))
                checker.sync_and_check()
            time.sleep(rng.uniform(0, 0.08))
            for trainer in trainers:
                faults["kill"] += trainer.is_alive()
                trainer.kill()
                trainer.join()
                trainer.close()
            if fault in FILE_FAULTS:
                damage(folder / "log", fault, rng)
            faults[fault] += 1
            checker.sync_and_check()
            memory.append(psutil.Process().memory_info().rss)
            prune_states(folder, checker)

        model = new_model()
        with rowdelta.Publisher(rowdelta.track(model), folder / "log") as publisher:
            seq = publisher.publish()
        served = checker.replica.target.parameters()
        recovered = checker.replica.sync() == seq and all(
            map(torch.equal, model.parameters(), served)
        )

    print(f"kills survived  {faults.pop('kill', 0)}")
    print(f"other faults    {dict(faults)}, and failed writes and NaN rows throughout")
    print(f"sync errors     {dict(checker.errors)}")
    print(f"rows wrong      {checker.rows_wrong} in {checker.checks} served states")
    growth = (memory[-1] - memory[len(memory) // 4]) / 1e6
    print(f"memory growth   {growth:+.1f} MB in the replica, after the first quarter")
    print(f"recovered       {recovered}")
    return 0 if recovered and checker.checks and not checker.rows_wrong else 1


def prune_states(folder: Path, checker: Checker) -> None:
    """Keep the disk bounded: drop the states of trainers long before the one being served."""
    if checker.replica.position is not None:
        served = round(checker.replica.target[1].bias.item() * 2**24) // 4096
        for path in (folder / "states").iterdir():
            if int(path.name.partition("-")[0]) < served - 10:
                path.unlink()


if __name__ == "__main__":
    sys.exit(main())
