"""What the demo does differently under torchrun."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan

from rowdelta.tracking.peers import Peers


@contextlib.contextmanager
def process_group() -> Iterator[Peers]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Peers()
        return
    dist.init_process_group("gloo")
    try:
        yield Peers(dist.group.WORLD)
    finally:
        dist.destroy_process_group()


def shard(model: Any) -> nn.Module:
    """Users by column and items by row, on FBGEMM's fused CPU kernel."""
    ranks = dist.get_world_size()
    layouts = {
        "users": {"user": sharding_plan.column_wise(ranks=[0, ranks - 1])},
        "items": {"item": sharding_plan.row_wise()},
    }
    plan = {}
    for path, layout in layouts.items():
        plan[path] = sharding_plan.construct_module_sharding_plan(
            getattr(model, path), layout, local_size=ranks, world_size=ranks, device_type="cpu"
        )
        for table in plan[path].values():
            table.compute_kernel = "fused"
    return DistributedModelParallel(model, device=torch.device("cpu"), plan=ShardingPlan(plan))


def whole_weights(model: nn.Module, peers: Peers) -> dict[str, Tensor]:
    """The trainer's floating-point state, gathered only to check the replica against it."""
    weights = {}
    for name, value in model.state_dict().items():
        if not value.dtype.is_floating_point:
            continue
        weights[name] = value
        if isinstance(value, ShardedTensor):
            weights[name] = torch.empty(value.size())
            local = [(s.metadata.shard_offsets, s.tensor.clone()) for s in value.local_shards()]
            for (row, col), part in (shard for rank in peers.gather(local) for shard in rank):
                weights[name][row : row + part.shape[0], col : col + part.shape[1]] = part
    return weights
