"""What tracking costs a training step."""

import contextlib
import functools
import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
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
from rowdelta.tracking.hooks import patched_methods
from rowdelta.tracking.pending.marks import Marks
from rowdelta.tracking.writes.gradients import LookupGradients
from rowdelta.tracking.writes.optimizers import OptimizerHooks


class _Clock:
    """Adds up the time inside some functions, none of which calls another."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.seconds = 0.0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            results = []
            self.seconds += self._context.seconds(lambda: results.append(function(*args)))
            return results[0]

        return call

    @contextlib.contextmanager
    def on(self, hooks: list[tuple[Any, str]]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name in hooks:
                if function := getattr(owner, name):
                    stack.enter_context(mock.patch.object(owner, name, self.around(function)))
            yield


_HOOKS = [
    (Marks, "capture"),
    *((patched_methods._FusedUpdate, name) for name in ("before", "after")),
    *((LookupGradients, name) for name in ("watch", "_note")),
    *((OptimizerHooks, name) for name in ("before", "after")),
]


def _overhead(context: Context, model: nn.Module, optimizer: Any, rows: int, turns: int) -> dict:
    """One model, tracked and untracked by turns, so that both have the same memory layout.

    Two steps differ by more than tracking adds. So the figure that repeats is the time inside the
    tracker's hooks, against the rest of the same step. Whole steps would show what that leaves out.
    """
    batches = context.batches(rows, 4096, 1, 3)
    dense = torch.rand(4096, 13, device=context.device)
    clock, shares = _Clock(context), []

    def step(features: Any) -> None:
        optimizer.zero_grad()
        model(dense, features).square().mean().backward()
        optimizer.step()

    def untracked() -> float:
        first, *rest = batches.fresh()
        step(first)  # touches a new tracker's pages
        clock.seconds = 0
        return statistics.mean(context.seconds(lambda kjt=kjt: step(kjt)) for kjt in rest)

    def tracked() -> float:
        tracker = rowdelta.track(model)
        with clock.on(_HOOKS):
            seconds = untracked()
        inside = clock.seconds / (len(batches.ids) - 1)
        shares.append(inside / (seconds - inside))
        assert all(len(ids) for ids in tracker.get_unique_ids().values())
        tracker.detach()
        return seconds

    times = context.race({"untracked": untracked, "tracked": tracked}, turns)
    low, middle, high = statistics.quantiles(shares[1:], n=4)
    whole = np.array(times["tracked"]) / times["untracked"] - 1
    resampled = np.median(np.random.default_rng(0).choice(whole, (2000, len(whole))), axis=1)
    whole_low, whole_high = np.percentile(resampled, [2.5, 97.5])
    return {
        "step": statistics.median(times["untracked"]),
        **{"low": low, "overhead": middle, "high": high},
        **{"whole_low": whole_low, "whole": np.median(whole), "whole_high": whole_high},
    }


def _result(work: str, figures: dict) -> list[Result]:
    text = (
        "**{overhead:+.1%}** inside the tracker (quartiles {low:+.1%} to {high:+.1%}); whole steps "
        "{whole:+.1%} (95% interval {whole_low:+.1%} to {whole_high:+.1%})"
    ).format(**figures)
    return [Result(f"{work}, of {ms(figures['step'])}", text, figures)]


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
        self.clock, self.host_bytes = _Clock(context), 0

    def __call__(self, name: str) -> None:
        self.answers.pop(name, None)
        self.clock.seconds = 0
        for weight, initial in zip(self.weights, self.initial, strict=True):
            weight.copy_(initial)
        tables = self.model.module.tables
        with contextlib.ExitStack() as stack:
            if name == "rowdelta":
                tracker = rowdelta.track(self.model, "embedding")
                stack.callback(tracker.detach)
                hooks = _HOOKS
            else:
                compact = name == "torchrec_auto_compact"
                tracker = ModelDeltaTrackerTrec(
                    self.model, None, True, compact, TrackingMode.EMBEDDING
                )
                hooks = [(tables, "post_lookup_tracker_fn"), (tables, "post_odist_tracker_fn")]
                for hook in hooks:
                    stack.callback(setattr, *hook, None)
            stack.enter_context(self.clock.on(hooks))
            for kjt in self.batches.fresh():
                tracker.step()
                torch.cat([jt.values() for jt in self.model(kjt).values()]).sum().backward()
            if name == "rowdelta":  # most of its memory is NumPy's, which torch does not count
                ids = [ids.nbytes for ids in tracker.get_unique_ids(peek=True).values()]
                one_answer = max(ids) // 8 * self.weights[0][0].nbytes  # a read frees as it goes
                self.host_bytes = tracker.nbytes + one_answer + 3 * sum(ids)
            self.answers[name] = self.clock.around(tracker.get_unique)()


def embedding_mode(context: Context) -> list[Result]:
    context.require_fbgemm()
    warnings.filterwarnings("ignore", ".* unread for ", rowdelta.RowDeltaWarning)  # on purpose
    rows, whole = context.scaled(100_000), {}
    run = _EmbeddingRun(context, rows, context.batches(rows, 1024, 1, context.scaled(200)))

    def timer(name: str) -> float:
        whole[name] = context.seconds(lambda: run(name))
        return run.clock.seconds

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
