"""What tracking costs a training step."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.profiler import ProfilerActivity, profile
from torchrec import EmbeddingCollection, EmbeddingConfig
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec
from torchrec.distributed.model_tracker.types import TrackingMode
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

import rowdelta
from bench.common import TABLES, Batches, Context, Holder, Result, check_equal, dlrm, ms, shard


def _overhead(context: Context, model: nn.Module, optimizer: Any, rows: int, turns: int) -> dict:
    """One model, tracked and untracked by turns, so that both have the same memory layout."""
    batches = context.batches(rows, 4096, 1, 3)
    dense = torch.rand(4096, 13, device=context.device)

    def step(features: Any) -> None:
        optimizer.zero_grad()
        model(dense, features).square().mean().backward()
        optimizer.step()

    def untracked() -> float:
        first, *rest = batches.fresh()
        step(first)  # touches a new tracker's pages
        return statistics.mean(context.seconds(lambda kjt=kjt: step(kjt)) for kjt in rest)

    def tracked() -> float:
        tracker = rowdelta.track(model)
        seconds = untracked()
        assert all(len(ids) for ids in tracker.get_unique_ids().values())
        tracker.detach()
        return seconds

    times = context.race({"untracked": untracked, "tracked": tracked}, turns)
    ratios = [a / b - 1 for a, b in zip(times["tracked"], times["untracked"], strict=True)]
    low, middle, high = statistics.quantiles(ratios * 2, n=4)
    return {
        "step": statistics.median(times["untracked"]),
        "low": low,
        "overhead": middle,
        "high": high,
    }


def _result(work: str, limit: float, figures: dict) -> list[Result]:
    text = (
        f"**{figures['overhead']:+.1%}** on a step of {ms(figures['step'])} "
        f"(quartiles {figures['low']:+.1%} to {figures['high']:+.1%})"
    )
    return [Result(work, f"at most {limit:.0%}", text, figures["overhead"] <= limit, figures)]


def fused_step(context: Context) -> list[Result]:
    context.require_fbgemm()
    rows = context.scaled(200_000)
    model = dlrm(rows, context.device, "meta")
    _apply_optimizer_in_backward(RowWiseAdagrad, model.sparse_arch.parameters(), {"lr": 0.01})
    model = shard(model, "sparse_arch.embedding_bag_collection", context.device)
    dense = [p for _, p in in_backward_optimizer_filter(model.named_parameters())]
    figures = _overhead(context, model, torch.optim.SGD(dense, 0.01), rows, turns=5)
    return _result("DLRM training step, dim 64, fused kernel", 0.02, figures)


def dense_step(context: Context) -> list[Result]:
    context.require_fbgemm()
    rows = context.scaled(100_000)
    model = dlrm(rows, context.device)
    figures = _overhead(context, model, torch.optim.SGD(model.parameters(), 0.01), rows, turns=2)
    return _result("The same, unsharded with dense SGD", 0.10, figures)


def _peak_bytes(context: Context, action: Callable[[], object]) -> int:
    """The most tensor memory that ``action`` holds at once."""
    if context.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    return int(sizes.cumsum(0).max())


class _EmbeddingRun:
    """A sharded EmbeddingCollection, trained from the same weights under each tracker."""

    def __init__(self, context: Context, rows: int, batches: Batches) -> None:
        configs = [
            EmbeddingConfig(rows, 64, f"t{i}", feature_names=[f"f{i}"]) for i in range(TABLES)
        ]
        model = Holder(EmbeddingCollection(configs, device=torch.device("meta")))
        _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.01})
        self.model, self.batches = shard(model, "tables", context.device), batches
        self.weights = [p.detach() for p in self.model.parameters()]
        self.initial = [weight.clone() for weight in self.weights]
        self.answers: dict[str, Any] = {}
        self.host_bytes = 0

    def prepare(self, name: str) -> Callable[[], None]:
        self.answers.pop(name, None)
        for weight, initial in zip(self.weights, self.initial, strict=True):
            weight.copy_(initial)
        tables, kjts = self.model.module.tables, self.batches.fresh()
        tables.post_lookup_tracker_fn = tables.post_odist_tracker_fn = None
        tracker: Any = None
        if name == "rowdelta":
            tracker = rowdelta.track(self.model, "embedding")
        elif name != "untracked":
            compact = name == "torchrec_auto_compact"
            tracker = ModelDeltaTrackerTrec(self.model, None, True, compact, TrackingMode.EMBEDDING)

        def run() -> None:
            for kjt in kjts:
                if tracker is not None:
                    tracker.step()
                torch.cat([jt.values() for jt in self.model(kjt).values()]).sum().backward()
            if tracker is not None:
                self.answers[name] = tracker.get_unique()
            if name == "rowdelta":  # its NumPy arrays and marks escape the tensor count
                ids = sum(rows.ids.nbytes for rows in self.answers[name].values())
                self.host_bytes = tracker.nbytes + 2 * ids
                tracker.detach()

        return run


def embedding_mode(context: Context) -> list[Result]:
    context.require_fbgemm()
    rows = context.scaled(100_000)
    run = _EmbeddingRun(context, rows, context.batches(rows, 1024, 1, context.scaled(200)))
    names = ["untracked", "rowdelta", "torchrec"]
    times = context.medians({n: lambda n=n: context.seconds(run.prepare(n)) for n in names})
    times["torchrec_auto_compact"] = context.seconds(run.prepare("torchrec_auto_compact"))
    for field in ("ids", "states"):
        ours, theirs = (
            {k: getattr(v, field) for k, v in run.answers[n].items()} for n in names[1:]
        )
        check_equal(ours, theirs)
    peaks = {name: _peak_bytes(context, run.prepare(name)) / 1e6 for name in times}
    peaks["rowdelta"] += run.host_bytes / 1e6

    best = min(times["torchrec"], times["torchrec_auto_compact"])
    total = best / times["rowdelta"]
    added = (best - times["untracked"]) / max(times["rowdelta"] - times["untracked"], 1e-9)
    speed = (
        f"**{total:.1f}x** in all, {added:.1f}x in time added: {times['rowdelta']:.1f} s against "
        f"{times['torchrec']:.1f} s ({times['torchrec_auto_compact']:.1f} s with `auto_compact`); "
        f"untracked {times['untracked']:.1f} s"
    )
    shares = [peaks[name] / peaks["rowdelta"] for name in ("torchrec", "torchrec_auto_compact")]
    size = (
        f"**1/{shares[0]:.1f}** (1/{shares[1]:.1f} with `auto_compact`): "
        f"{peaks['rowdelta']:,.0f} MB "
        f"against {peaks['torchrec']:,.0f} MB ({peaks['torchrec_auto_compact']:,.0f} MB); "
        f"untracked {peaks['untracked']:,.0f} MB"
    )
    return [
        Result("Embedding mode, sharded, 200 steps + read", "3x", speed, total >= 3, times),
        Result("Its peak memory", "a fifth", size, min(shares) >= 5, peaks),
    ]


CASES = [fused_step, dense_step, embedding_mode]
