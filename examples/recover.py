"""A sharded trainer whose log is its only checkpoint. Rank 1 is killed once, at step 25.

docs/guide/recover.md has the torchrun command.
"""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad

import rowdelta

ROWS, BATCH, STEPS = 10_000, 64, 40


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        item = EmbeddingBagConfig(ROWS, 16, "item", feature_names=["item"])
        self.tables = EmbeddingBagCollection([item], device=torch.device("meta"))
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 1))

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        return self.head(self.tables(features).values()).squeeze(1)


class Loader:
    """Stands for a stream of events. Each rank has its own part, and its own place in that."""

    def __init__(self) -> None:
        self.offset = 1_000_000 * dist.get_rank()

    def __next__(self) -> tuple[KeyedJaggedTensor, torch.Tensor]:
        self.offset += 1
        ids = torch.randint(ROWS, (BATCH,), generator=torch.Generator().manual_seed(self.offset))
        return KeyedJaggedTensor(["item"], ids, lengths=torch.ones_like(ids)), (ids % 2).float()

    def state_dict(self) -> dict[str, int]:
        return {"offset": self.offset}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.offset = state["offset"]


def sharded_ranker() -> DistributedModelParallel:
    model, ranks = Ranker(), dist.get_world_size()
    _apply_optimizer_in_backward(RowWiseAdagrad, model.tables.parameters(), {"lr": 0.1})
    plan = sharding_plan.construct_module_sharding_plan(
        model.tables, {"item": sharding_plan.row_wise()}, None, ranks, ranks, device_type="cpu"
    )
    plan["item"].compute_kernel = "fused"
    return DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"tables": plan})
    )


def crash_once(step: int) -> None:
    may_restart = os.environ["TORCHELASTIC_MAX_RESTARTS"] != "0"
    is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if may_restart and is_first_attempt and step == 25 and dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def train(url: str) -> None:
    model, loader = sharded_ranker(), Loader()
    optimizer = torch.optim.Adam(model.module.head.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    state = {
        "fused": model.fused_optimizer,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": loader,
        "rng": torch.default_generator,  # for dropout
    }
    restored = rowdelta.restore(model, url, training_state=state)  # None if the log is empty
    start = restored.metadata["step"] + 1 if restored else 0
    tracker = rowdelta.track(model)
    with rowdelta.Publisher(tracker, url, training_state=state, resume=True) as publisher:
        for step in range(start, STEPS):
            features, labels = next(loader)
            optimizer.zero_grad()
            loss = nn.functional.binary_cross_entropy_with_logits(model(features), labels)
            loss.backward()
            optimizer.step()
            scheduler.step()
            if step % 10 == 9:
                publisher.publish(metadata={"step": step})
            crash_once(step)
    if dist.get_rank() == 0 and start < STEPS:
        print(f"trained from step {start}; the last loss is {loss.item()!r}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    train(sys.argv[1])
    dist.destroy_process_group()
