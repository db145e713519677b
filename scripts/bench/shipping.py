"""Applying and publishing deltas."""

import statistics
import tempfile
import threading
import time
from dataclasses import replace

import numpy as np
import torch

import rowdelta
from bench.common import TABLES, Context, Holder, Result, collection, ms


def _change_random_rows(model: torch.nn.Module, rows: int, count: int) -> None:
    tracker = rowdelta.tracker_of(model)
    for fqn in tracker.fqn_to_feature_names():
        ids = torch.randperm(rows)[: -(-count // TABLES)]
        model.get_parameter(f"{fqn}.weight").data[ids] += 1
        tracker.mark(fqn, ids)


def apply_delta(context: Context) -> list[Result]:
    rows = context.scaled(150_000)
    model = Holder(collection(rows, 64, context.device))
    tracker = rowdelta.track(model)
    _change_random_rows(model, rows, context.scaled(10**6))
    delta = tracker.get_delta()
    delta = replace(delta, position=delta.base)  # so that it applies again and again
    weights = {fqn: model.get_parameter(f"{fqn}.weight").detach() for fqn in delta.tables}

    def bare() -> None:
        for fqn, part in delta.tables.items():
            weights[fqn].index_copy_(0, part.ids, part.values)

    times = context.medians(
        {
            "apply_delta": lambda: context.seconds(lambda: rowdelta.apply_delta(model, delta)),
            "index_copy_": lambda: context.seconds(bare),
        }
    )
    ratio = times["apply_delta"] / times["index_copy_"]
    text = (
        f"**{ratio:.2f}x** the time: {ms(times['apply_delta'])} against {ms(times['index_copy_'])}"
    )
    work = "`apply_delta`, 1M rows of dim 64, against `index_copy_`"
    return [Result(work, text, times)]


def publish_to_visible(context: Context) -> list[Result]:
    rows = context.scaled(50_000)
    model, batches = Holder(collection(rows, 64, context.device)), context.batches(rows, 32, 1, 1)
    target = rowdelta.load(
        rowdelta.export(Holder(collection(rows, 64, context.device)), (batches.fresh()[0],))
    )
    tracker, done = rowdelta.track(model), threading.Event()
    requests: list[tuple[float, float]] = []  # start and latency
    windows, stalls = [], []

    def serve() -> None:
        with torch.inference_mode():
            while not done.wait(0.001):
                requests.append(
                    (time.perf_counter(), context.seconds(lambda: replica(batches.fresh()[0])))
                )

    def publish() -> None:
        started = time.perf_counter()
        seq = publisher.publish()
        stalls.append(time.perf_counter() - started)
        while replica.position is None or replica.position.seq < seq:
            assert replica.status.last_error is None and time.perf_counter() < started + 120
            time.sleep(0.002)
        windows.append((started, time.perf_counter()))

    def measure() -> dict[str, float]:
        del windows[:], stalls[:]
        for turn in range(4 * context.repeats):
            _change_random_rows(model, rows, context.scaled(100_000))
            time.sleep(0.3 + 0.05 * turn / context.repeats)  # at every phase of the replica's poll
            before = publisher.rows_published
            publish()
            publisher.flush()
            assert publisher.rows_published - before >= context.scaled(100_000)
        visible = statistics.median(end - start for start, end in windows)
        return {"visible": visible, "stall": statistics.median(stalls)}

    with (
        tempfile.TemporaryDirectory() as log,
        rowdelta.Publisher(tracker, log) as publisher,
        rowdelta.Replica(target, log).follow() as replica,
    ):
        publish()
        alone = measure()
        (server := threading.Thread(target=serve, daemon=True)).start()
        beside_requests = measure()
        done.set()
        server.join()
    assert all(map(torch.equal, model.parameters(), target.parameters()))

    busy = [s for t, s in requests if any(start <= t + s and t <= end for start, end in windows)]
    figures = {
        **alone,
        "visible_beside_requests": beside_requests["visible"],
        "p50": float(np.median([seconds for _, seconds in requests])),
        "p99": float(np.percentile([seconds for _, seconds in requests], 99)),
        "p99_while_shipping": float(np.percentile(busy, 99)),
    }
    text = (
        f"**{ms(figures['visible'])}**; trainer's stall {ms(figures['stall'])}. With requests in "
        f"the same process {ms(figures['visible_beside_requests'])}; their p50 "
        f"{ms(figures['p50'])}, p99 {ms(figures['p99'])}, p99 while a delta is under way "
        f"{ms(figures['p99_while_shipping'])}"
    )
    work = "Publish to visible, 100k rows, local disk"
    return [Result(work, text, figures)]


CASES = [apply_delta, publish_to_visible]
