"""The three ways to serve tables that outgrow a host: quantized, from a disk, and from a row store.

The row store is a cluster of three on loopback, which shares the cores with the replica.
"""

import collections
import contextlib
import functools
import multiprocessing
import statistics
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import rowdelta
import valkey_nodes
from bench.common import TABLES, Context, Result, dlrm, ms, paired_ratio

ROW_BYTES = 64 * 4
CACHE_SHARE = 0.05
CHANGED_SHARE = 0.01
REQUESTS_PER_TURN = 50
CPU = Context(torch.device("cpu"), 1, 1.0)


def _in_a_process(function: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1, torch.set_num_threads, (1,)) as pool:
        return pool.apply(function, args)


@contextlib.contextmanager
def _peak_memory() -> Iterator[list[int]]:
    """Sample this process's anonymous memory during a block. The list ends up with its peak."""
    stop, peak = threading.Event(), [0]

    def sample() -> None:
        while not stop.wait(0.01):
            status = dict(
                line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines()
            )
            peak[0] = max(peak[0], 1024 * int(status["RssAnon"].split()[0]))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peak
    finally:
        stop.set()
        sampler.join()


def _requests(rows: int, tables: int, batch: int, seeds: range) -> list[tuple[Any, ...]]:
    batches = CPU.batches(rows, batch, 1, seeds, tables)
    return [(torch.rand(batch, 13), features) for features in batches.fresh()]


def _publish(log: Path, rows: int, tables: int) -> None:
    """Publish a snapshot, which the channel ``first`` points at, and a delta of 1% of the rows."""
    (example,) = _requests(rows, tables, 4, range(1))
    model = dlrm(rows, "cpu", tables=tables)
    program = rowdelta.export(dlrm(rows, "cpu", "meta", tables), example)
    with rowdelta.Publisher(rowdelta.track(model), log, program=program) as publisher:
        publisher.publish()
        ids = torch.randperm(rows)[: round(rows * CHANGED_SHARE)]
        for table in model.sparse_arch.embedding_bag_collection.embedding_bags.values():
            table.weight.data[ids] += 0.01
        publisher.close()
    rowdelta.promote(log, 1, "first")


def _follow(log: Path, url: str) -> dict[str, float]:
    from rowdelta.row_store.follower import StoreFollower

    follower = StoreFollower(log, url, "first", delay=0)
    with _peak_memory() as peak:
        fill = CPU.seconds(follower.sync)
        rowdelta.promote(log, 2, "first")
        return {"fill": fill, "delta": CPU.seconds(follower.sync), "follower memory": peak[0]}


def _warm_up(replica: rowdelta.Replica, rows: int, tables: int) -> None:
    """Look up as many ids as the tables have rows, which brings a cache to its steady state."""
    for seed in range(1000, 1000 + max(8, rows // 256)):
        replica(*_requests(rows, tables, 256, range(seed, seed + 1))[0])


@torch.inference_mode()
def _memory_of_a_server(log: Path, rows: int, tables: int, options: dict[str, Any]) -> int:
    with _peak_memory() as peak:
        _warm_up(rowdelta.Replica.open(log, **options), rows, tables)
    return peak[0]


@torch.inference_mode()
def _latencies(log: Path, rows: int, tables: int, options: dict[str, Any], turns: int) -> Any:
    """Race a replica with these options against a plain one. They take turns, on new requests.

    With a row store, a third has a large cache, and races on requests that both have just run.
    """
    plain, replica = rowdelta.Replica.open(log), rowdelta.Replica.open(log, **options)
    cached = None
    if "row_store" in options:
        cached = rowdelta.Replica.open(log, **options | {"cache_bytes": 1 << 30})
        _warm_up(replica, rows, tables)
    times, before = collections.defaultdict(list), replica.metrics().row_store
    for turn in range(turns):
        seeds = range(turn * REQUESTS_PER_TURN, (turn + 1) * REQUESTS_PER_TURN)
        requests = _requests(rows, tables, 32, seeds)
        runs = {"plain": plain, "new": replica}
        if cached is not None:
            runs |= {"plain again": plain, "filling": cached, "cached": cached}
        for name, each in runs.items():
            calls = [CPU.seconds(functools.partial(each, *request)) for request in requests]
            times[name].append(statistics.median(calls))
        tolerance = 0.01 if "quantize" in options else 1e-6
        if not torch.allclose(replica(*requests[0]), plain(*requests[0]), atol=tolerance):
            raise RuntimeError("the replicas disagree")
    figures = {"plain": statistics.median(times["plain"])}
    figures["new"] = paired_ratio(times["new"], times["plain"])
    if cached is not None:
        figures["cached"] = paired_ratio(times["cached"], times["plain again"])
        misses = replica.metrics().row_store.cache_misses - before.cache_misses
        figures["misses"] = misses / turns / REQUESTS_PER_TURN
    return figures


def _idle_memory(folder: str) -> int:
    _in_a_process(_publish, log := Path(folder, "idle"), 100, TABLES)
    return min(_in_a_process(_memory_of_a_server, log, 100, TABLES, {}) for _ in range(2))


def _row_store_at(context: Context, rows: int, tables: int) -> Result:
    nbytes = tables * rows * ROW_BYTES
    with tempfile.TemporaryDirectory() as folder, valkey_nodes.Nodes(folder, 3) as nodes:
        idle, empty = _idle_memory(folder), nodes.used_memory()
        _in_a_process(_publish, log := Path(folder, "log"), rows, tables)
        figures = _in_a_process(_follow, log, nodes.url)
        figures["store"] = (nodes.used_memory() - empty) / nbytes
        options = {"row_store": nodes.url, "cache_bytes": CACHE_SHARE * nbytes, "channel": "first"}
        figures["memory"] = _in_a_process(_memory_of_a_server, log, rows, tables, options) - idle
        figures |= _in_a_process(_latencies, log, rows, tables, options, 10 * context.repeats)
    text = (
        f"a server holds {figures['memory'] / 1e6:,.0f} MB, or "
        f"**{figures['memory'] / nbytes:.1%}**; "
        f"a request takes **{figures['cached']:.2f}x** if cached, and **{figures['new']:.2f}x** "
        f"with {figures['misses']:.0f} rows to fetch, against {ms(figures['plain'])}; the follower "
        f"fills **{tables * rows / figures['fill']:,.0f} rows/s**, writes a delta at "
        f"{CHANGED_SHARE * tables * rows / figures['delta']:,.0f} rows/s, and peaks at "
        f"{figures['follower memory'] / 1e6:,.0f} MB; the store takes **{figures['store']:.2f}x**"
    )
    return Result(f"Row store, {tables} tables, {nbytes / 1e9:.1f} GB", text, figures)


def row_store(context: Context) -> list[Result]:
    if valkey_nodes.find_server() is None:
        return [Result("Row store", "not run: it needs valkey-server or redis-server")]
    shapes = [(1_200_000, TABLES), (120_000, TABLES), (120_000, 10 * TABLES)]
    return [_row_store_at(context, context.scaled(rows), tables) for rows, tables in shapes]


def quantized_replica(context: Context) -> list[Result]:
    rows, results = context.scaled(300_000), []
    nbytes = TABLES * rows * ROW_BYTES
    with tempfile.TemporaryDirectory() as folder:
        idle = _idle_memory(folder)
        _in_a_process(_publish, log := Path(folder, "log"), rows, TABLES)
        for quantize in ("fp16", "int8", "int4"):
            options = {"quantize": quantize}
            figures = _in_a_process(_latencies, log, rows, TABLES, options, 10 * context.repeats)
            figures["memory"] = (
                _in_a_process(_memory_of_a_server, log, rows, TABLES, options) - idle
            )
            text = (
                f"peak memory **{figures['memory'] / nbytes:.0%}** of the float tables; a request "
                f"takes **{figures['new']:.2f}x**"
            )
            results.append(
                Result(f"{quantize} from {nbytes / 1e9:.1f} GB of floats", text, figures)
            )
    return results


@torch.inference_mode()
def _private_memory(log: Path, shared: Path, rows: int, step: str) -> int:
    with _peak_memory() as peak:
        replica = rowdelta.Replica.open(log, shared=shared, channel="first")
        if step == "delta":
            rowdelta.promote(log, 2, "first")
        if step == "snapshot":
            rowdelta.promote(log, 1, "first")
        replica.sync()
        if step == "audit" and replica.audit():
            raise RuntimeError("the replica fails its audit")
        replica(*_requests(rows, TABLES, 32, range(1))[0])
    return peak[0]


def tables_on_disk(context: Context) -> list[Result]:
    results = []
    for rows in map(context.scaled, (120_000, 1_200_000)):
        with tempfile.TemporaryDirectory() as folder:
            idle, log, shared = _idle_memory(folder), Path(folder, "log"), Path(folder, "shared")
            _in_a_process(_publish, log, rows, TABLES)
            figures = {
                step: _in_a_process(_private_memory, log, shared, 100, step) - idle
                for step in ("open", "restart", "delta", "audit", "snapshot")
            }
        text = ", ".join(f"{step} {nbytes / 1e6:.0f} MB" for step, nbytes in figures.items())
        work = f"Private memory beside {TABLES * rows * ROW_BYTES / 1e9:.1f} GB on a disk"
        results.append(Result(work, text, figures))
    return results


CASES = [quantized_replica, tables_on_disk, row_store]
