"""What one more process costs a host."""

import multiprocessing
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torchrec import KeyedJaggedTensor

import rowdelta
from bench.common import TABLES, Context, Holder, Result, collection


def _private_bytes_of_a_worker(log: Path, shared: Path, rows: int) -> int:
    """Its own memory and page tables, once it has looked up every row."""
    torch.set_num_threads(1)
    replica, keys = rowdelta.Replica.open(log, shared=shared), [f"f{i}" for i in range(TABLES)]
    lengths = torch.ones(TABLES * 100, dtype=torch.int32)
    with torch.inference_mode():
        for start in range(0, max(rows, 10_000), 100):
            ids = torch.arange(start, start + 100).remainder(rows).repeat(TABLES)
            replica(KeyedJaggedTensor(keys, ids, lengths=lengths))
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * sum(int(status[key].split()[0]) for key in ("RssAnon", "VmPTE"))


def extra_worker(context: Context) -> list[Result]:
    context = replace(context, device=torch.device("cpu"))
    large, figures = context.scaled(200_000), {}
    for name, rows in (("idle", 10), ("idle", 10), ("large", large)):  # the first compiles kernels
        model, example = Holder(collection(rows, 64, "cpu")), context.batches(rows, 4, 1, 1)
        program = rowdelta.export(Holder(collection(rows, 64, "meta")), (example.fresh()[0],))
        with tempfile.TemporaryDirectory() as folder:
            log, shared = Path(folder, "log"), Path(folder, "shared")
            with rowdelta.Publisher(rowdelta.track(model), log, program=program) as publisher:
                publisher.publish()
            with (
                rowdelta.Replica.open(log, shared=shared),
                multiprocessing.get_context("spawn").Pool(1) as pool,
            ):
                figures[name] = pool.apply(_private_bytes_of_a_worker, (log, shared, rows))
    tables, more = TABLES * large * 64 * 4, figures["large"] - figures["idle"]
    text = (
        f"**{more / tables:.1%}** of the tables: {more / 1e6:.1f} MB more than the "
        f"{figures['idle'] / 1e6:.0f} MB of a worker with tables of 10 rows"
    )
    return [Result(f"One more worker on {tables / 1e9:.1f} GB of shared tables", text, figures)]


CASES = [extra_worker]
