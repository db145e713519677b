"""Explicit CPU sharding plans, and a launcher for real gloo ranks."""

import datetime
import multiprocessing
import os
import traceback

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.types import ShardingPlan

CPU = torch.device("cpu")


def shard(model, layout, kernel="fused", device=CPU):
    """``layout`` is a sharding type, or maps table names to one or to (type, kernel)."""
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


def _rank_main(rank, ranks, rendezvous, outcomes, function, args):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, ranks, rank)
    try:
        function(rank, *args)
        outcomes.put(None)
    except BaseException as error:
        lines = traceback.format_exception(error)
        outcomes.put(f"rank {rank}: " + "".join(s for s in lines if "site-packages" not in s[:200]))


def forking_context():
    """Children fork from a server that has done the slow imports once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rowdelta", "pytest"])
    return context


def run_ranks(function, tmp_path, *args, ranks=2, survivors=None):
    """Call ``function(rank, *args)`` on each rank. ``survivors`` of them must finish cleanly."""
    context, rendezvous = forking_context(), tmp_path / f"rendezvous-{os.urandom(4).hex()}"
    outcomes = context.Queue()
    processes = [
        context.Process(target=_rank_main, args=(rank, ranks, rendezvous, outcomes, function, args))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    try:
        for _ in range(survivors or ranks):
            failure = outcomes.get(timeout=180)
            assert failure is None, failure
    finally:
        for process in processes:
            process.kill()
            process.join()
