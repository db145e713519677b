"""Explicit CPU sharding plans."""

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.types import ShardingPlan

from tests.support.processes import needs_the_host

CPU = torch.device("cpu")


def shard(model, layout, kernel="fused", device=CPU):
    """``layout`` is a sharding type, or maps table names to one or to (type, kernel)."""
    needs_the_host("these plans and FBGEMM's training kernels are for the CPU")
    ranks = dist.get_world_size()
    makers = {
        "table_wise": lambda: plans.table_wise(rank=ranks - 1),
        "row_wise": plans.row_wise,
        "column_wise": lambda: plans.column_wise(ranks=[ranks - 1, 0]),
        "column_wise_4": lambda: plans.column_wise(ranks=[0, ranks - 1, 0, ranks - 1]),
        "column_wise_local": lambda: plans.column_wise(ranks=[0, 0]),
        "table_row_wise": lambda: plans.table_row_wise(host_index=0),
        "data_parallel": plans.data_parallel,
    }
    sharders = plans.get_module_to_default_sharders()
    plan = {}
    for path, module in model.named_modules():
        if type(module) not in sharders or any(not p or path.startswith(f"{p}.") for p in plan):
            continue
        choices = {}
        for name in sharders[type(module)].shardable_parameters(module):
            choice = layout if isinstance(layout, str) else layout[name]
            choices[name] = choice if isinstance(choice, tuple) else (choice, kernel)
        plan[path] = plans.construct_module_sharding_plan(
            module,
            {name: makers[kind]() for name, (kind, _) in choices.items()},
            local_size=ranks,
            world_size=ranks,
            device_type=device.type,
        )
        for name, (kind, its_kernel) in choices.items():
            # The default on CPU is the dense kernel, which trains nothing without an optimizer.
            plan[path][name].compute_kernel = "dense" if kind == "data_parallel" else its_kernel
    return DistributedModelParallel(model, device=device, plan=ShardingPlan(plan))


def gathered(model):
    """The full state_dict on every rank, by way of TorchRec's own."""
    full = {}
    for name, value in model.state_dict().items():
        if not isinstance(value, ShardedTensor):
            full[name] = value.detach().clone()
            continue
        parts = [None] * dist.get_world_size()
        local = [
            (s.metadata.shard_offsets, s.tensor.detach().clone()) for s in value.local_shards()
        ]
        dist.all_gather_object(parts, local)
        full[name] = torch.zeros(value.size(), dtype=value.dtype)
        for offsets, tensor in (shard for part in parts for shard in part):
            where = tuple(slice(o, o + n) for o, n in zip(offsets, tensor.shape, strict=True))
            full[name][where] = tensor
    return full


def everyone(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
