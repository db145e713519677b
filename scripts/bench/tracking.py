"""Recording and reading ids."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torchrec.distributed.model_tracker.delta_store import DeltaStoreTrec
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec

import rowdelta
from bench.common import (
    TABLES,
    Batches,
    Context,
    Holder,
    Result,
    check_equal,
    collection,
    ms,
    shard,
    zipf,
)
from rowdelta.kernels import geometry
from rowdelta.ops import capture


def _tracker(context: Context, rows: int, **options: Any) -> rowdelta.Tracker:
    """Recording never touches the weights, so they stay uninitialized and take no memory."""
    model = Holder(collection(rows, 4, "meta")).to_empty(device=context.device)
    return rowdelta.track(model, **options)


def _ours(context: Context, tracker: rowdelta.Tracker, batches: Batches, out: dict) -> float:
    kjts = batches.fresh(synced=True)

    def work() -> None:
        for kjt in kjts:
            tracker.record_ids(kjt)
        out["ours"] = tracker.get_unique_ids()

    return context.seconds(work)


def _theirs(context: Context, model: Any, batches: Batches, compact: bool, out: dict) -> float:
    tracker, kjts = ModelDeltaTrackerTrec(model, auto_compact=compact), batches.fresh(synced=True)

    def work() -> None:
        for kjt in kjts:
            tracker.step()
            tracker.record_ids(kjt)
            if compact:  # what its hook does after each output_dist
                tracker.trigger_compaction()
        out["theirs"] = tracker.get_unique_ids()

    return context.seconds(work)


def _scatter(context: Context, rows: int, batches: Batches) -> Callable[[], float]:
    """The floor: one aten scatter for each batch, of ids that are already offset."""
    marks = torch.zeros(TABLES * rows, dtype=torch.uint8, device=context.device)
    bases = torch.arange(TABLES, device=context.device).unsqueeze(1) * rows
    flat = [(ids.view(TABLES, -1) + bases).view(-1) for ids in batches.ids]
    return lambda: context.seconds(lambda: [marks.index_fill_(0, ids, 1) for ids in flat])


def record_and_read(context: Context) -> list[Result]:
    # TorchRec's tracker needs a sharded model, but only for its names.
    sharded = shard(Holder(collection(8, 4, "meta")), "tables", torch.device("cpu"))
    results = []
    for work, rows, batch, bag in [
        ("Record + read, 1M rows, batch 4096, 100 steps", 10**6, 4096, 1),
        ("The same, batch 1024 with bags of 10", 10**6, 1024, 10),
        ("The same, 10M rows, batch 4096", 10**7, 4096, 1),
        ("Serving, batch 32, 100 calls + read", 10**6, 32, 1),
    ]:
        rows, out = context.scaled(rows), {}
        batches = context.batches(rows, batch, bag, context.scaled(100))
        theirs = functools.partial(_theirs, context, sharded, batches, out=out)
        compacting = theirs(compact=True)
        compact = compacting < theirs(compact=False)
        times = context.medians(
            {
                "rowdelta": functools.partial(
                    _ours, context, _tracker(context, rows), batches, out
                ),
                "torchrec": functools.partial(theirs, compact=compact),
                "scatter": _scatter(context, rows, batches),
            }
        )
        check_equal(out["ours"], out["theirs"])
        ratio = times["torchrec"] / times["rowdelta"]
        text = (
            f"**{ratio:.1f}x**: {ms(times['rowdelta'])} against {ms(times['torchrec'])} "
            f"({ms(compacting)} with `auto_compact`); bare scatter {ms(times['scatter'])}"
        )
        figures = {**times, "torchrec_auto_compact": compacting, "ratio": ratio}
        results.append(Result(work, text, figures))
    return results


def delta_store(context: Context) -> list[Result]:
    """TorchRec's store without its tracker: recording only keeps a view of each table's ids."""
    rows, out = context.scaled(10**6), {}
    batches, tracker = context.batches(rows, 4096, 1, context.scaled(100)), _tracker(context, rows)
    fqns = list(tracker.fqn_to_feature_names())

    def theirs() -> None:
        store = DeltaStoreTrec()
        for step, ids in enumerate(batches.ids):
            for fqn, its_ids in zip(fqns, ids.chunk(TABLES), strict=True):
                store.append(step, fqn, its_ids)
        out["theirs"] = {fqn: unique.ids for fqn, unique in store.get_unique().items()}

    def read_alone() -> float:
        for kjt in batches.fresh():
            tracker.record_ids(kjt)
        return context.seconds(tracker.get_unique_ids)

    times = context.medians(
        {
            "rowdelta": functools.partial(_ours, context, tracker, batches, out),
            "read": read_alone,
            "store": lambda: context.seconds(theirs),
        },
        factor=3,
    )
    check_equal(out["ours"], out["theirs"])
    ratio = times["store"] / times["rowdelta"]
    text = (
        f"**{ratio:.1f}x**: {ms(times['rowdelta'])}, of which the read is {ms(times['read'])}, "
        f"against {ms(times['store'])}"
    )
    work = "Record + read, 1M rows, batch 4096, against TorchRec's store fed with plain tensors"
    return [Result(work, text, {**times, "ratio": ratio})]


def capture_kernels(context: Context) -> list[Result]:
    """The op alone, which needs nothing of FBGEMM on any device."""
    rows = context.scaled(10**6)
    batches, (bases, size) = (
        context.batches(rows, 4096, 1, context.scaled(100)),
        geometry.allocate([rows] * TABLES),
    )
    routes = [n for key, base in enumerate(bases) for n in (key, base, rows)]
    counts = torch.zeros(TABLES, 2, dtype=torch.int64, device=context.device)
    marks = {op: counts.new_zeros(size, dtype=torch.uint8) for op in (capture.op, capture.lower)}

    def timer(op: Any, threads: int = 1) -> Callable[[], float]:
        def part(first: int) -> None:
            for ids in batches.ids[first::threads]:
                op(marks[op], counts, ids, batches.lengths, routes, TABLES, "")

        return lambda: context.seconds(lambda: list(pool.map(part, range(threads))))

    with ThreadPoolExecutor(2) as pool:
        times = context.medians(
            {
                "tuned": timer(capture.op),
                "two_threads": timer(capture.op, 2),
                "aten": timer(capture.lower),
                "scatter": _scatter(context, rows, batches),
            }
        )
    if not torch.equal(marks[capture.op][:-1], marks[capture.lower][:-1]):
        raise SystemExit("the tuned kernel and the reference disagree")
    text = (
        f"{ms(times['tuned'])}; from two threads {ms(times['two_threads'])}; aten reference "
        f"{ms(times['aten'])}; bare scatter {ms(times['scatter'])}"
    )
    if context.device.type == "cuda":
        arguments = (batches.lengths, routes, TABLES, "")
        replay = context.graph_timer(
            lambda: [capture.op(marks[capture.op], counts, i, *arguments) for i in batches.ids]
        )
        times |= context.medians({"graph": replay})
        text += f"; from a CUDA graph {ms(times['graph'])}"
    return [Result("Capture op alone, 1M rows, batch 4096, 100 steps", text, times)]


def sparse_read(context: Context) -> list[Result]:
    def timer(rows: int) -> Callable[[], float]:
        tracker = _tracker(context, rows)

        def once() -> float:
            ids = torch.randint(rows, (1000,)).tensor_split(TABLES)
            for fqn, some in zip(tracker.fqn_to_feature_names(), ids, strict=True):
                tracker.mark(fqn, some)
            return context.seconds(tracker.get_unique_ids)

        return once

    sizes = {"1M": context.scaled(10**6), "10M": context.scaled(10**7)}
    times = context.medians({name: timer(rows) for name, rows in sizes.items()}, factor=40)
    ratio = times["10M"] / times["1M"]
    text = f"**{ratio:.2f}x**: {ms(times['10M'])} at 10M rows, {ms(times['1M'])} at 1M"
    work = "Read of 1,000 pending rows, tables ten times larger"
    return [Result(work, text, times)]


def memory(context: Context) -> list[Result]:
    import psutil

    rows, steps = context.scaled(10**6), context.scaled(10_000)
    batches = context.batches(rows, 256, 1, 1)
    pool = zipf(rows, 4_000_000, 0).to(context.device)
    _tracker(context, 8).record_ids(batches.fresh()[0])  # loads the kernels
    before = psutil.Process().memory_info().rss
    tracker, held, resident = _tracker(context, rows, consumers=["reads", "idle"]), [], []
    for step in range(1, steps + 1):
        start = step * 6661 % (len(pool) - len(batches.ids[0]))
        batches.ids[0] = pool[start : start + len(batches.ids[0])]
        tracker.record_ids(batches.fresh()[0])
        if step % max(1, steps // 100) == 0:
            tracker.get_unique_ids("reads")
            held.append(tracker.nbytes / (TABLES * rows))
            resident.append((psutil.Process().memory_info().rss - before) / (TABLES * rows))
    text = (
        f"**{held[-1]:.2f} bytes per row** ({held[0]:.2f} at the first read); the process grew by "
        f"{resident[0]:.2f} by then and {resident[-1]:.2f} by the end"
    )
    figures = {
        "first": held[0],
        "most": max(held),
        "last": held[-1],
        "rss_first": resident[0],
        "rss_last": resident[-1],
    }
    work = "Tracker memory, ids only, two consumers, 10,000 steps"
    return [Result(work, text, figures)]


_FIRST_CALL = """
import sys, time, torch, rowdelta
model = torch.nn.Embedding(9, 4, device=sys.argv[1])
ids = torch.tensor([1], device=sys.argv[1])
started = time.perf_counter()
tracker = rowdelta.track(model)
model(ids)
tracker.get_unique_ids()
print(time.perf_counter() - started)
"""


def first_call(context: Context) -> list[Result]:
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-c", _FIRST_CALL, str(context.device)]
        times = {
            name: float(subprocess.check_output(command, env=env)) for name in ("cold", "cached")
        }
    text = f"{times['cold']:.1f} s to compile, {times['cached']:.1f} s from the disk cache"
    return [Result("First capture and read in a process", text, times)]


CASES = [record_and_read, delta_store, capture_kernels, sparse_read, memory, first_call]
