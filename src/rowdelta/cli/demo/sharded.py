"""What the demo does differently under torchrun."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardedTensor, ShardingPlan

from rowdelta._compat import messages
from rowdelta._utils.ranks import Ranks


class TorchrunWorker:
    """This process's place among those that torchrun has started, if it has started several."""

    def __init__(self) -> None:
        self._store: dist.Store | None = None
        self.rank, self.size = 0, 1
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            self._store, self.rank, self.size = next(dist.rendezvous("env://"))

    def gather(self, name: str, text: str = "") -> list[str]:
        """Wait for every rank to get here, and return the text of each. Use each name once."""
        if self._store is None:
            return [text]
        self._store.set(f"{name}/{self.rank}", text)
        return [self._store.get(f"{name}/{rank}").decode() for rank in range(self.size)]

    @contextlib.contextmanager
    def process_group(self, name: str) -> Iterator[Ranks]:
        """Connect the trainers. ``name`` keeps them from the addresses of earlier ones."""
        if self._store is None:
            yield Ranks()
            return
        store = dist.PrefixStore(name, self._store)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size)
        try:
            with messages.hidden(*messages.TRAINING_SHARDED):
                yield Ranks(dist.group.WORLD)
        finally:
            dist.destroy_process_group()


def shard(model: nn.Module) -> nn.Module:
    """Shard users by column and items by row, on FBGEMM's fused CPU kernel."""
    size = dist.get_world_size()
    layouts = {
        "users": {"user": sharding_plan.column_wise(ranks=[0, size - 1])},
        "items": {"item": sharding_plan.row_wise()},
    }
    plan = {}
    for path, layout in layouts.items():
        plan[path] = sharding_plan.construct_module_sharding_plan(
            getattr(model, path), layout, local_size=size, world_size=size, device_type="cpu"
        )
        for table in plan[path].values():
            table.compute_kernel = "fused"
    return DistributedModelParallel(model, device=torch.device("cpu"), plan=ShardingPlan(plan))


def whole_weights(model: nn.Module, ranks: Ranks) -> dict[str, Tensor]:
    """Gather the trainer's floating-point state, only to check the replica against it."""
    weights = {}
    for name, value in model.state_dict().items():
        if value.dtype.is_floating_point:
            weights[name] = _gathered(value, ranks) if isinstance(value, ShardedTensor) else value
    return weights


def _gathered(table: ShardedTensor, ranks: Ranks) -> Tensor:
    whole = torch.empty(table.size())
    ours = [(shard.metadata.shard_offsets, shard.tensor.clone()) for shard in table.local_shards()]
    for shards in ranks.gather(ours):
        for (row, col), part in shards:
            whole[row : row + part.shape[0], col : col + part.shape[1]] = part
    return whole
