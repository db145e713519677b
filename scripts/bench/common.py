"""Workloads, timing and results."""

import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM

TABLES = 26


class NeedsFbgemmCuda(Exception):
    pass


@dataclass
class Result:
    work: str
    result: str
    figures: dict[str, float] = field(default_factory=dict)


@dataclass
class Context:
    device: torch.device
    repeats: int
    scale: float

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def require_fbgemm(self) -> None:
        """Sharded tables run on FBGEMM's kernels for the device."""
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        has_cuda_build = has_kernel("fbgemm::asynchronous_complete_cumsum", "CUDA")
        if self.device.type != "cpu" and not (self.device.type == "cuda" and has_cuda_build):
            raise NeedsFbgemmCuda

    def seconds(self, action: Callable[[], object]) -> float:
        self._wait()
        started = time.perf_counter()
        action()
        self._wait()
        return time.perf_counter() - started

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def graph_timer(self, action: Callable[[], object]) -> Callable[[], float]:
        """Time the GPU's own work for ``action``, without the host's, by replaying a CUDA graph."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            action()

        def timer() -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(200_000)  # cycles, in which the host queues the rest
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1e3

        return timer

    def race(
        self, timers: Mapping[str, Callable[[], float]], factor: int = 1
    ) -> dict[str, list[float]]:
        """Each timer's times. They take turns, in alternating order, after a warm-up round."""
        times: dict[str, list[float]] = {name: [] for name in timers}
        gc.collect()
        for turn in range(1 + self.repeats * factor):
            for name in list(timers)[:: -1 if turn % 2 else 1]:
                times[name].append(timers[name]())
        return {name: values[1:] for name, values in times.items()}

    def medians(
        self, timers: Mapping[str, Callable[[], float]], factor: int = 1
    ) -> dict[str, float]:
        return {name: statistics.median(times) for name, times in self.race(timers, factor).items()}

    def batches(
        self, rows: int, batch: int, bag: int, steps: int | range, tables: int = TABLES
    ) -> "Batches":
        seeds = steps if isinstance(steps, range) else range(steps)
        ids = [zipf(rows, tables * batch * bag, seed).to(self.device) for seed in seeds]
        lengths = torch.full((tables * batch,), bag, dtype=torch.int32, device=self.device)
        return Batches([f"f{i}" for i in range(tables)], ids, lengths)


@dataclass
class Batches:
    keys: list[str]
    ids: list[torch.Tensor]
    lengths: torch.Tensor

    def fresh(self, synced: bool = False) -> list[KeyedJaggedTensor]:
        """New objects, since each caches its splits. ``synced`` ones have their sizes cached."""
        kjts = [KeyedJaggedTensor(self.keys, ids, lengths=self.lengths) for ids in self.ids]
        return [kjt.sync() for kjt in kjts] if synced else kjts


@functools.lru_cache(maxsize=2)
def _popularity(rows: int) -> tuple[np.ndarray, np.ndarray]:
    weights = np.arange(1, rows + 1, dtype=np.float64) ** -1.1
    return np.cumsum(weights / weights.sum()), np.random.default_rng(0).permutation(rows)


def zipf(rows: int, count: int, seed: int) -> torch.Tensor:
    """Zipf(1.1) over the rows, with the popular ones scattered as hashed ids would be."""
    cumulative, scatter = _popularity(rows)
    ranks = cumulative.searchsorted(np.random.default_rng(seed).random(count))
    return torch.from_numpy(scatter[np.minimum(ranks, rows - 1)])


def collection(rows: int, dim: int, device: Any, tables: int = TABLES) -> EmbeddingBagCollection:
    configs = [
        EmbeddingBagConfig(rows, dim, f"t{i}", feature_names=[f"f{i}"]) for i in range(tables)
    ]
    return EmbeddingBagCollection(configs, device=torch.device(device))


def dlrm(rows: int, device: Any, table_device: Any = None, tables: int = TABLES) -> DLRM:
    ebc = collection(rows, 64, table_device or device, tables)
    return DLRM(ebc, 13, [512, 256, 64], [512, 256, 1], dense_device=torch.device(device))


class Holder(nn.Module):
    def __init__(self, tables: nn.Module) -> None:
        super().__init__()
        self.tables = tables

    def forward(self, features: KeyedJaggedTensor) -> Any:
        return self.tables(features)


def shard(model: nn.Module, path: str, device: torch.device) -> DistributedModelParallel:
    """Every table on the one rank, on the fused kernel."""
    module = model.get_submodule(path)
    tables = {f"t{i}": sharding_plan.table_wise(rank=0) for i in range(TABLES)}
    plan = sharding_plan.construct_module_sharding_plan(
        module, tables, local_size=1, world_size=1, device_type=device.type
    )
    for table in plan.values():
        table.compute_kernel = "fused"
    return DistributedModelParallel(model, device=device, plan=ShardingPlan({path: plan}))


def check_equal(ours: Mapping[str, torch.Tensor], theirs: Mapping[str, torch.Tensor]) -> None:
    theirs = {key.removeprefix("_dmp_wrapped_module."): value for key, value in theirs.items()}
    if ours.keys() != theirs.keys() or not all(torch.equal(ours[k], theirs[k]) for k in ours):
        raise SystemExit("rowdelta and TorchRec disagree")


def paired_ratio(times: list[float], others: list[float]) -> float:
    """Each turn of a race is compared with its neighbour, which shares the host's other load."""
    return statistics.median(a / b for a, b in zip(times, others, strict=True))


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f} ms"


def us(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f} µs"


def markdown(results: Iterable[Result]) -> str:
    rows = [f"| {result.work} | {result.result} |" for result in results]
    return "\n".join(["| Work | Result |", "|---|---|", *rows])
