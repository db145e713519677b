"""How costs grow with the number of tables."""

import copy
import gc
import statistics
import tempfile
from collections.abc import Callable

import torch
from torch import nn
from torchrec import KeyedJaggedTensor

import rowdelta
from bench.common import Context, Result, check_equal, collection, ms

ROWS, DIM = 100, 4  # so small that only the cost of each table shows
HEADLINES = ("first step", "publish")


class OneCollection(nn.Module):
    def __init__(self, tables: int, device: torch.device) -> None:
        super().__init__()
        self.tables = collection(ROWS, DIM, device, tables)

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        return self.tables(features).values()


class SeparateModules(nn.Module):
    def __init__(self, tables: int, device: torch.device) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, DIM, device=device) for _ in range(tables))

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        ids = features.values().view(len(self.tables), -1)
        return torch.cat([table(its) for table, its in zip(self.tables, ids, strict=True)])


Kind = type[OneCollection] | type[SeparateModules]


def _stages(context: Context, kind: Kind, tables: int) -> dict[str, float]:
    """The time of each stage in the life of a new model."""
    model = kind(tables, context.device)
    target, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.1)
    (batch,) = context.batches(ROWS, 4, 1, 1, tables).fresh()
    times: dict[str, float] = {}

    def timed(stage: str, action: Callable[[], object]) -> None:
        gc.disable()  # a full collection goes through all of torch, and hits stages at random
        times[stage] = context.seconds(action)
        gc.enable()

    def publish() -> None:
        publisher.publish()
        publisher.flush()

    timed("track", lambda: rowdelta.track(model))
    tracker = rowdelta.tracker_of(model)
    assert tracker is not None
    with tempfile.TemporaryDirectory() as log, rowdelta.Publisher(tracker, log) as publisher:
        replica = rowdelta.Replica(target, log)
        timed("first publish", publish)
        timed("first sync", replica.sync)
        model(batch).sum().backward()
        timed("first step", optimizer.step)
        timed("step", optimizer.step)
        timed("publish", publish)
        timed("sync", replica.sync)
        timed("get_delta", tracker.get_delta)
    tracker.detach()  # or it would watch the steps of the next model
    check_equal(target.state_dict(), model.state_dict())
    return times


def _growth(context: Context, kind: Kind, layout: str) -> Result:
    few = context.scaled(100)
    many = 10 * few
    _stages(context, kind, few)  # compiles the kernels
    rounds = [
        (_stages(context, kind, few), _stages(context, kind, many)) for _ in range(context.repeats)
    ]
    figures, ratios = {}, {}
    for stage in rounds[0][0]:
        small = statistics.median(times[stage] for times, _ in rounds)
        large = statistics.median(times[stage] for _, times in rounds)
        figures |= {f"{stage}, {few}": small, f"{stage}, {many}": large}
        ratios[stage] = large / small

    headlines = [f"{s} **{ratios[s]:.1f}x** ({ms(figures[f'{s}, {many}'])})" for s in HEADLINES]
    others = [f"{stage} {ratio:.1f}x" for stage, ratio in ratios.items() if stage not in HEADLINES]
    text = f"{', '.join(headlines)}; {', '.join(others)}"
    return Result(f"{many:,} tables against {few:,}, {layout}", text, figures)


def many_tables(context: Context) -> list[Result]:
    return [
        _growth(context, OneCollection, "in one collection"),
        _growth(context, SeparateModules, "each an `nn.Embedding`"),
    ]


CASES = [many_tables]
