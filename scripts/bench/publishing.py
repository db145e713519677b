"""What a publisher costs: beside frozen state, across snapshots, at a restart, in a long log."""

import collections
import gc
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

import rowdelta
from bench.common import TABLES, Context, Holder, Result, collection, ms
from rowdelta.log.storage.store import WatchedStore

_ROWS_OF_2_GB = 300_500  # in each of 26 tables of dim 64
_SNAPSHOT_EVERY = 20


def _size(folder: str) -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def _tables(rows: int, device: torch.device) -> nn.Module:
    gc.collect()  # the tables of the case before
    return Holder(collection(rows, 64, device)).requires_grad_(False)


def _change_rows(model: nn.Module, tracker: rowdelta.Tracker, count: int) -> None:
    """Up to this many rows of each table."""
    for fqn in tracker.fqn_to_feature_names():
        weight = model.get_parameter(f"{fqn}.weight").data
        ids = torch.randint(len(weight), (count,)).unique()
        weight[ids.to(weight.device)] += 1
        tracker.mark(fqn, ids)


def _check_served(model: nn.Module, target: nn.Module, log: str) -> None:
    rowdelta.Replica(target, log).sync()
    assert all(map(torch.equal, model.parameters(), target.parameters()))


def one_row_delta(context: Context) -> list[Result]:
    def new(tables: int) -> nn.Module:
        model = Holder(collection(100, 64, context.device, tables))
        model.frozen = nn.Linear(5000, context.scaled(5000)).requires_grad_(False)
        return model.to(context.device)

    figures: dict[str, float] = {}
    for tables in (1, 1000):
        model = new(tables)
        tracker, fqn = rowdelta.track(model), "tables.embedding_bags.t0"
        with tempfile.TemporaryDirectory() as log, rowdelta.Publisher(tracker, log) as publisher:
            publisher.publish()
            publisher.flush()
            stalls = []
            for _ in range(3):  # the first may compile a kernel
                before = _size(log)
                model.get_parameter(f"{fqn}.weight").data[7] += 1
                tracker.mark(fqn, [7])
                stalls.append(context.seconds(publisher.publish))
                publisher.flush()
            figures[f"stall_{tables}"] = statistics.median(stalls)
            figures[f"bytes_{tables}"] = _size(log) - before
            _check_served(model, new(tables), log)
    text = (
        f"**{figures['bytes_1']:,} bytes** with its record, and {figures['bytes_1000']:,} among "
        f"1,000 tables; trainer's stall {ms(figures['stall_1'])} and {ms(figures['stall_1000'])}"
    )
    return [Result("One-row delta beside 100 MB of frozen dense state", text, figures)]


def slowest_publish(context: Context) -> list[Result]:
    """It publishes on while each checkpoint is being folded."""
    rows = context.scaled(_ROWS_OF_2_GB)
    model = _tables(rows, context.device)
    tracker, stalls = rowdelta.track(model, consumers=[]), []
    options: dict[str, Any] = {"snapshot_every": _SNAPSHOT_EVERY, "keep_snapshots": 1}
    with tempfile.TemporaryDirectory() as log:
        with rowdelta.Publisher(tracker, log, **options) as publisher:
            publisher.publish()
            publisher.flush()
            for _ in range(2 * _SNAPSHOT_EVERY + 5):
                _change_rows(model, tracker, context.scaled(10_000) // TABLES + 1)
                stalls.append(context.seconds(publisher.publish))
                time.sleep(0.1 * context.scale)
        assert len(list(Path(log, "checkpoints").iterdir())) == 1
        _check_served(model, _tables(rows, context.device), log)
    figures = {"slowest": max(stalls), "median": statistics.median(stalls)}
    text = f"**{ms(figures['slowest'])}**; median {ms(figures['median'])}"
    work = (
        "Slowest `publish()` after the first: 2 GB of tables, 10k rows each, a checkpoint every "
        f"{_SNAPSHOT_EVERY}"
    )
    return [Result(work, text, figures)]


def resume(context: Context) -> list[Result]:
    rows = context.scaled(_ROWS_OF_2_GB)
    model = _tables(rows, context.device)
    tracker = rowdelta.track(model, consumers=[])
    figures: dict[str, float] = {}

    def restart(name: str) -> None:
        before = _size(log)
        with rowdelta.Publisher(tracker, log, resume=True) as publisher:
            figures[f"{name}_seconds"] = context.seconds(
                lambda: (publisher.publish(), publisher.flush())
            )
        figures[f"{name}_bytes"] = _size(log) - before

    with tempfile.TemporaryDirectory() as log:
        restart("snapshot")
        restart("unchanged")
        _change_rows(model, tracker, rows // 100 + 1)
        restart("changed")
        _check_served(model, _tables(rows, context.device), log)
    text = (
        f"**{figures['unchanged_bytes'] / 1e3:,.1f} kB** in {ms(figures['unchanged_seconds'])} "
        f"with the same weights; {figures['changed_bytes'] / 1e6:,.1f} MB in "
        f"{ms(figures['changed_seconds'])} with 1% of each table changed; a snapshot is "
        f"{figures['snapshot_bytes'] / 1e6:,.0f} MB in {ms(figures['snapshot_seconds'])}"
    )
    return [Result("First publish with `resume=True`, 2 GB of tables, local disk", text, figures)]


def publish_in_a_long_log(context: Context) -> list[Result]:
    model = nn.Embedding(100, 8, device=context.device)
    tracker, calls = rowdelta.track(model), collections.Counter[str]()
    commits, ask = max(50, context.scaled(10_000)), WatchedStore._call

    def counted(store: WatchedStore, method: Callable[..., object], *args: Any) -> object:
        calls["data" if args[0].startswith("data/") else method.__name__] += 1
        return ask(store, method, *args)

    def publish() -> None:
        model.weight.data[7] += 1
        tracker.mark("", [7])
        publisher.publish()

    def flushed() -> float:
        publisher.flush()
        rounds = range(10 * context.repeats)
        return statistics.median(
            context.seconds(lambda: (publish(), publisher.flush())) for _ in rounds
        )

    log = f"memory://{uuid.uuid4().hex}"
    with rowdelta.Publisher(tracker, log, snapshot_every=None) as publisher:
        for _ in range(20):
            publish()
        early = flushed()
        for _ in range(commits):
            publish()
        late = flushed()
        with mock.patch.object(WatchedStore, "_call", counted):
            publish()
            publisher.flush()
    _check_served(model, nn.Embedding(100, 8, device=context.device), log)
    files = calls.pop("data")
    figures = {"calls": calls.total(), "listings": calls["list"], "early": early, "late": late}
    text = (
        f"**{calls.total()} store calls** and {files} data file, with {calls['list']} listings; "
        f"{ms(late)} until durable in memory, against {ms(early)} in a new log"
    )
    return [Result("A publish at 10,000 commits", text, figures)]


CASES = [one_row_delta, slowest_publish, resume, publish_in_a_long_log]
