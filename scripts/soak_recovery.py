"""The soak's trainers that are killed and restored, compared with one that was never stopped.

Each notes a hash of all its state after the restore and after every step. The one that is never
stopped uses no rowdelta.
"""

import collections
import contextlib
import errno
import hashlib
import os
import random
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardedTensor, ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad

import rowdelta
from rowdelta.log.storage.store import LocalStore

ROWS, SLOTS, DIM, BATCH = 2000, 128, 16, 16
CPU = torch.device("cpu")
FAULTS = ("kill", "kill in the start", "compact", "rollback")


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        items = [EmbeddingBagConfig(SLOTS, DIM, "item", feature_names=["item"])]
        policy = mc_modules.DistanceLFU_EvictionPolicy()
        id_map = mc_modules.MCHManagedCollisionModule(SLOTS, CPU, policy, eviction_interval=3)
        maps = mc_modules.ManagedCollisionCollection({"item": id_map}, items)
        self.users = EmbeddingBagCollection([EmbeddingBagConfig(ROWS, DIM, "user")])
        self.items = ManagedCollisionEmbeddingBagCollection(EmbeddingBagCollection(items), maps)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(2 * DIM, 1))

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        pooled = self.users(features).values(), self.items(features)[0].values()
        return self.head(torch.cat(pooled, dim=1))


class Trainer:
    """On one rank, with torch's optimizers; on two, sharded and with fused ones."""

    def __init__(self, rank: int, ranks: int) -> None:
        torch.manual_seed(rank)
        self.model: nn.Module = (model := Ranker())
        self.data = torch.Generator().manual_seed(100 + rank)
        self.optimizers = {"head": optim.Adam(model.head.parameters(), 0.01)}
        if ranks == 1:
            self.optimizers["users"] = RowWiseAdagrad(model.users.parameters(), lr=0.1)
            self.optimizers["items"] = optim.RMSprop(model.items.parameters())
        else:
            _apply_optimizer_in_backward(RowWiseAdagrad, model.users.parameters(), {"lr": 0.1})
            _apply_optimizer_in_backward(optim.Adagrad, model.items.parameters(), {"lr": 0.1})
            self.model = _sharded(model)
            self.optimizers["users"] = self.model.fused_optimizer
        self.scheduler = optim.lr_scheduler.CosineAnnealingLR(self.optimizers["users"], 500)
        self.state = {**self.optimizers, "scheduler": self.scheduler}
        self.state |= {"data": self.data, "rng": torch.default_generator}

    def step(self) -> None:
        ids = torch.randint(ROWS, (2 * BATCH,), generator=self.data)
        features = KeyedJaggedTensor(["user", "item"], ids, lengths=torch.ones_like(ids))
        self.model.zero_grad()
        self.model(features).sub(ids[:BATCH, None] % 2).square().mean().backward()
        for optimizer in self.optimizers.values():
            optimizer.step()
        self.scheduler.step()

    def fingerprint(self) -> str:
        digest = hashlib.blake2b(digest_size=8)
        states = [optimizer.state_dict()["state"] for optimizer in self.optimizers.values()]
        for tensor in _tensors_in([self.model.state_dict(), *states]):
            digest.update(tensor.detach().numpy().tobytes())
        return digest.hexdigest()


def _sharded(model: nn.Module) -> DistributedModelParallel:
    layouts = {
        "users": {"user": sharding_plan.column_wise(ranks=[0, 1])},
        "items": {"item": sharding_plan.row_wise()},
    }
    plan = {}
    for path, layout in layouts.items():
        plan[path] = sharding_plan.construct_module_sharding_plan(
            getattr(model, path), layout, local_size=2, world_size=2, device_type="cpu"
        )
        for table in plan[path].values():
            table.compute_kernel = "fused"
    return DistributedModelParallel(model, device=CPU, plan=ShardingPlan(plan))


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, ShardedTensor):
        yield from (shard.tensor for shard in value.local_shards())
    elif isinstance(value, torch.Tensor):
        yield value
    else:
        items = [value[key] for key in sorted(value)] if isinstance(value, dict) else value
        for item in items:
            yield from _tensors_in(item)


def _start_rank(folder: Path, attempt: str, rank: int, ranks: int, quiet: Callable) -> Trainer:
    quiet()
    warnings.simplefilter("ignore")
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        rendezvous = f"file://{folder}/rendezvous-{attempt}"
        dist.init_process_group("gloo", rendezvous, world_size=ranks, rank=rank)
    return Trainer(rank, ranks)


def _note(path: Path, rank: int, step: int, trainer: Trainer) -> None:
    with path.open("a") as file:
        file.write(f"{rank} {step} {trainer.fingerprint()}\n")


def train_unbroken(folder: Path, rank: int, ranks: int, quiet: Callable, steps: int) -> None:
    trainer = _start_rank(folder, "unbroken", rank, ranks, quiet)
    for step in range(steps):
        trainer.step()
        _note(folder / "unbroken", rank, step, trainer)
    if ranks > 1:
        dist.barrier()


def train_restored(
    folder: Path, rank: int, ranks: int, quiet: Callable, attempt: int, progress: Any
) -> None:
    """Restore, and train until killed, through a store that fails now and then."""
    trainer = _start_rank(folder, str(attempt), rank, ranks, quiet)
    rng, faults, write = random.Random(attempt), random.Random(), LocalStore._put

    def unreliable(*args: Any, **kwargs: Any) -> None:
        if faults.random() < 0.1:
            raise OSError(errno.ENOSPC, "injected")
        write(*args, **kwargs)

    LocalStore._put = unreliable
    log, state = folder / "log", trainer.state
    options = {"snapshot_every": 7, "file_bytes": 30_000, "retries": 1, "backoff": 0.001}
    progress.value = 1
    restored = rowdelta.restore(trainer.model, log, training_state=state)
    start = restored.metadata["step"] + 1 if restored else 0
    if restored:
        _note(folder / "restored", rank, start - 1, trainer)
    tracker = rowdelta.track(trainer.model)
    publisher = rowdelta.Publisher(tracker, log, training_state=state, resume=True, **options)
    for step in range(start, start + 1000):
        trainer.step()
        _note(folder / "trained", rank, step, trainer)
        if rng.random() < 0.5:
            with contextlib.suppress(rowdelta.StreamError):
                publisher.publish(metadata={"step": step})
                progress.value = 2


class Recovery:
    """One log, and the trainers on ``ranks`` ranks that take turns at it."""

    def __init__(
        self, folder: Path, ranks: int, context: Any, quiet: Callable, rng: random.Random
    ) -> None:
        folder.mkdir()
        self.folder, self.ranks, self.context, self.quiet = folder, ranks, context, quiet
        self.rng = rng
        self.faults: collections.Counter[str] = collections.Counter()
        self.crashes = 0

    def round(self) -> None:
        fault, log = self.rng.choice(FAULTS), self.folder / "log"
        progress = self.context.RawValue("b")
        processes = self._start(train_restored, self.faults.total(), progress)
        awaited = 1 if fault == "kill in the start" else 2
        while progress.value < awaited and all(process.is_alive() for process in processes):
            time.sleep(0.002)
        time.sleep(self.rng.uniform(0, 0.1 if awaited == 1 else 0.5))
        with contextlib.suppress(rowdelta.RowDeltaError):
            if fault == "compact":
                rowdelta.compact(log)
            elif fault == "rollback":
                rowdelta.rollback(log, rowdelta.inspect(log)["head"] - self.rng.randrange(3))
        self.crashes += not all(process.is_alive() for process in processes)
        for process in processes:  # all stop before any dies, or the others would report that
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGSTOP)
        for process in processes:
            process.kill()
            process.join()
            process.close()
        self.faults[fault] += 1

    def compare(self) -> dict[str, int]:
        """Count the restores and steps that were compared, and those that differ."""
        restored, trained = self._notes("restored"), self._notes("trained")
        steps = 1 + max((int(step) for _, step, _ in trained), default=0)
        for process in self._start(train_unbroken, steps):
            process.join()
        unbroken = set(self._notes("unbroken"))
        problems = rowdelta.verify(self.folder / "log").problems if restored else ["no restore"]
        return {
            "kills": self.faults.total(),
            "restores": len(restored) // self.ranks,
            "steps": len(trained) // self.ranks,
            "wrong": sum(note not in unbroken for note in restored + trained),
            "problems": len(problems) + self.crashes,
        }

    def _notes(self, name: str) -> list[tuple[str, ...]]:
        path = self.folder / name
        lines = path.read_text().splitlines() if path.exists() else []
        return [tuple(line.split()) for line in lines]

    def _start(self, function: Callable, *arguments: Any) -> list[Any]:
        processes = []
        for rank in range(self.ranks):
            common = self.folder, rank, self.ranks, self.quiet
            processes.append(self.context.Process(target=function, args=(*common, *arguments)))
            processes[-1].start()
        return processes
