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


@contextlib.contextmanager
def process_group() -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Ranks()
        return
    dist.init_process_group("gloo")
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
