"""What a replica pays: for a poll, for catching up, and for a snapshot."""

import collections
import contextlib
import gc
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from unittest import mock

import torch
from torch import nn

import rowdelta
from bench.common import TABLES, Context, Holder, Result, collection, ms
from rowdelta.log.storage.store import LocalStore


@contextlib.contextmanager
def store_traffic(latency: float = 0.0) -> Iterator[collections.Counter[str]]:
    """Counts the calls of local stores, and the bytes that they read. Each call takes longer."""
    traffic: collections.Counter[str] = collections.Counter()
    lock = threading.Lock()

    def counted(real):
        def call(*args):
            with lock:
                traffic["calls"] += 1
            if latency:
                time.sleep(latency)
            result = real(*args)
            with lock:
                traffic["bytes"] += len(result) if isinstance(result, bytes | memoryview) else 0
            return result

        return call

    with contextlib.ExitStack() as stack:
        for name in ("list", "read", "read_large", "read_at", "stamp"):
            real = getattr(LocalStore, name)
            stack.enter_context(mock.patch.object(LocalStore, name, counted(real)))
        yield traffic


def _change_rows(model: nn.Embedding, count: int) -> None:
    ids = torch.randperm(len(model.weight))[:count]
    model.weight.data[ids] += 1
    rowdelta.tracker_of(model).mark("", ids)


def idle_poll(context: Context) -> list[Result]:
    model, figures = nn.Embedding(100, 4), {}
    options = {"snapshot_every": None, "keep_snapshots": None}
    with (
        tempfile.TemporaryDirectory() as log,
        rowdelta.Publisher(rowdelta.track(model), log, **options) as publisher,
    ):
        replica, seq = rowdelta.Replica(nn.Embedding(100, 4), log), 0
        for name, commits in (("short", 100), ("long", 100 + context.scaled(9900))):
            while seq < commits:
                seq = publisher.publish()
            publisher.flush()
            assert replica.sync() == seq
            with store_traffic() as traffic:
                replica.sync()
            figures[f"{name}_calls"] = traffic["calls"]
            figures |= context.medians({name: lambda: context.seconds(replica.sync)}, factor=20)
    text = (
        f"**{figures['long_calls']} store calls**, {ms(figures['long'])}; at 100 commits "
        f"{figures['short_calls']} calls, {ms(figures['short'])}"
    )
    return [Result("Idle poll at 10,000 commits", text, figures)]


def far_behind(context: Context) -> list[Result]:
    rows, deltas, latency = context.scaled(100_000), 200, 0.02
    model, figures = nn.Embedding(rows, 64), {}
    options = {"snapshot_every": deltas, "file_bytes": 4 << 20}
    with (
        tempfile.TemporaryDirectory() as log,
        rowdelta.Publisher(rowdelta.track(model), log, **options) as publisher,
    ):
        publisher.publish()
        for _ in range(deltas):
            _change_rows(model, rows // 20)
            head = publisher.publish()
        publisher.flush()
        for name, goal in (("snapshot", head), ("deltas", head - 1)):
            replica = rowdelta.Replica(nn.Embedding(rows, 64), log)
            replica.sync(to=1)
            with store_traffic(latency) as traffic:
                figures[name] = context.seconds(lambda: replica.sync(to=goal))  # noqa: B023
            figures |= {f"{name}_{key}": count for key, count in traffic.items()}
            assert replica.audit() == []
    text = (
        f"**{figures['snapshot_bytes'] / 1e6:.0f} MB** in {ms(figures['snapshot'])} with a "
        f"snapshot at the head; without, {figures['deltas_bytes'] / 1e6:.0f} MB in "
        f"{ms(figures['deltas'])}, where its calls in turn would wait "
        f"{ms(figures['deltas_calls'] * latency)}"
    )
    work = "Replica 200 deltas behind, each 5% of a 26 MB table, 20 ms for each store call"
    return [Result(work, text, figures)]


def snapshot_while_serving(context: Context) -> list[Result]:
    rows = context.scaled(2 * 10**9 // (TABLES * 64 * 4))
    model, batches = Holder(collection(rows, 64, context.device)), context.batches(rows, 32, 1, 1)
    program = rowdelta.export(Holder(collection(rows, 64, "meta")), (batches.fresh()[0],))
    options = {"program": program, "keep_snapshots": 1}

    def serve(done: threading.Event, latencies: list[float]) -> None:
        with torch.inference_mode():
            while not done.wait(0.001):
                latencies.append(context.seconds(lambda: replica(batches.fresh()[0])))

    def restart() -> tuple[float, list[float]]:
        """How long the replica takes over the snapshot, and over each request meanwhile."""
        next(model.parameters()).data += 1
        with rowdelta.Publisher(tracker, log, **options) as publisher:
            seq = publisher.publish()
        gc.collect()
        done, latencies = threading.Event(), []
        (server := threading.Thread(target=serve, args=(done, latencies), daemon=True)).start()
        seconds = context.seconds(replica.sync)
        time.sleep(0.2)
        done.set()
        server.join()
        assert replica.position.seq == seq
        assert all(map(torch.equal, model.parameters(), replica.target.parameters()))
        return seconds, latencies

    tracker = rowdelta.track(model, consumers=[])
    with tempfile.TemporaryDirectory() as log:
        with rowdelta.Publisher(tracker, log, **options) as publisher:
            publisher.publish()
        started = time.perf_counter()
        replica = rowdelta.Replica.open(log, device=context.device)
        figures = {"open": time.perf_counter() - started}
        replica(batches.fresh()[0])
        durations, rounds = zip(*(restart() for _ in range(context.repeats)), strict=True)
    longest = [max(latencies) for latencies in rounds]
    figures |= {"longest": statistics.median(longest), "worst": max(longest)}
    figures |= {"median": statistics.median(rounds[0]), "snapshot": statistics.median(durations)}
    text = (
        f"**{ms(figures['longest'])}** ({ms(figures['worst'])} in the worst of {len(rounds)} "
        f"snapshots), against a median of {ms(figures['median'])}; the snapshot takes "
        f"{ms(figures['snapshot'])}, and `Replica.open` {ms(figures['open'])}"
    )
    return [Result("Longest request while an opened replica takes a 2 GB snapshot", text, figures)]


CASES = [idle_poll, far_behind, snapshot_while_serving]
