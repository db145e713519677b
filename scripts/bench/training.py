"""What tracking costs a training step."""

import contextlib
import functools
import statistics
from collections.abc import Callable
from typing import Any
from unittest import mock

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
from rowdelta.tracking import patches
from rowdelta.tracking.marks import Marks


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


def _result(work: str, figures: dict) -> list[Result]:
    text = (
        f"**{figures['overhead']:+.1%}** on a step of {ms(figures['step'])} "
        f"(quartiles {figures['low']:+.1%} to {figures['high']:+.1%})"
    )
    return [Result(work, text, figures)]


def fused_step(context: Context) -> list[Result]:
    context.require_fbgemm()
    rows = context.scaled(200_000)
    model = dlrm(rows, context.device, "meta")
    _apply_optimizer_in_backward(RowWiseAdagrad, model.sparse_arch.parameters(), {"lr": 0.01})
    model = shard(model, "sparse_arch.embedding_bag_collection", context.device)
    dense = [p for _, p in in_backward_optimizer_filter(model.named_parameters())]
    figures = _overhead(context, model, torch.optim.SGD(dense, 0.01), rows, turns=5)
    return _result("DLRM training step, dim 64, fused kernel", figures)


def dense_step(context: Context) -> list[Result]:
    rows = context.scaled(100_000)
    model = dlrm(rows, context.device)
    figures = _overhead(context, model, torch.optim.SGD(model.parameters(), 0.01), rows, turns=5)
    return _result("The same, unsharded with dense SGD", figures)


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
    """A sharded EmbeddingCollection, trained from the same weights under each tracker.

    The model's own kernels take most of a run, so the time inside the tracker is clocked apart.
    """

    def __init__(self, context: Context, rows: int, batches: Batches) -> None:
        configs = [
            EmbeddingConfig(rows, 64, f"t{i}", feature_names=[f"f{i}"]) for i in range(TABLES)
        ]
        model = Holder(EmbeddingCollection(configs, device=torch.device("meta")))
        _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.01})
        self.context, self.batches = context, batches
        self.model = shard(model, "tables", context.device)
        self.weights = [p.detach() for p in self.model.parameters()]
        self.initial = [weight.clone() for weight in self.weights]
        self.answers: dict[str, Any] = {}
        self.inside = self.host_bytes = 0

    def clocked(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            results = []
            self.inside += self.context.seconds(lambda: results.append(function(*args)))
            return results[0]

        return call

    def __call__(self, name: str) -> None:
        self.answers.pop(name, None)
        self.inside = 0
        for weight, initial in zip(self.weights, self.initial, strict=True):
            weight.copy_(initial)
        tables = self.model.module.tables
        with contextlib.ExitStack() as stack:
            if name == "rowdelta":
                tracker = rowdelta.track(self.model, "embedding")
                stack.callback(tracker.detach)
                hooks = [
                    (Marks, "capture"),
                    (patches, "_before_update"),
                    (patches, "_after_update"),
                ]
            else:
                compact = name == "torchrec_auto_compact"
                tracker = ModelDeltaTrackerTrec(
                    self.model, None, True, compact, TrackingMode.EMBEDDING
                )
                hooks = [(tables, "post_lookup_tracker_fn"), (tables, "post_odist_tracker_fn")]
                for hook in hooks:
                    stack.callback(setattr, *hook, None)
            for owner, hook in hooks:
                if function := getattr(owner, hook):
                    stack.enter_context(mock.patch.object(owner, hook, self.clocked(function)))
            for kjt in self.batches.fresh():
                tracker.step()
                torch.cat([jt.values() for jt in self.model(kjt).values()]).sum().backward()
            if name == "rowdelta":  # its marks and ids are NumPy's, which torch does not count
                ids = sum(ids.nbytes for ids in tracker.get_unique_ids(peek=True).values())
                self.host_bytes = 1.3 * sum(map(len, self.weights)) + 3 * ids
            self.answers[name] = self.clocked(tracker.get_unique)()


def embedding_mode(context: Context) -> list[Result]:
    context.require_fbgemm()
    rows, whole = context.scaled(100_000), {}
    run = _EmbeddingRun(context, rows, context.batches(rows, 1024, 1, context.scaled(200)))

    def timer(name: str) -> float:
        whole[name] = context.seconds(lambda: run(name))
        return run.inside

    times = context.medians({n: functools.partial(timer, n) for n in ("rowdelta", "torchrec")})
    for field in ("ids", "states"):
        check_equal(*({k: getattr(v, field) for k, v in run.answers[n].items()} for n in times))
    times["torchrec_auto_compact"] = timer("torchrec_auto_compact")
    peaks = {name: _peak_bytes(context, functools.partial(run, name)) / 1e6 for name in times}
    peaks["rowdelta"] += run.host_bytes / 1e6

    ratio = min(times["torchrec"], times["torchrec_auto_compact"]) / times["rowdelta"]
    speed = (
        f"**{ratio:.1f}x** inside the tracker: {ms(times['rowdelta'])} against "
        f"{ms(times['torchrec'])} ({ms(times['torchrec_auto_compact'])} with `auto_compact`); "
        f"whole runs {whole['rowdelta']:.1f} s and {whole['torchrec']:.1f} s"
    )
    shares = [peaks[name] / peaks["rowdelta"] for name in ("torchrec", "torchrec_auto_compact")]
    size = (
        f"**1/{shares[0]:.1f}** (1/{shares[1]:.1f} with `auto_compact`): "
        f"{peaks['rowdelta']:,.0f} MB against {peaks['torchrec']:,.0f} MB "
        f"({peaks['torchrec_auto_compact']:,.0f} MB)"
    )
    return [
        Result("Embedding mode, sharded, 200 steps + read", speed, times),
        Result("Its peak memory", size, peaks),
    ]


CASES = [fused_step, dense_step, embedding_mode]
