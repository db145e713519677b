"""Measure rowdelta beside TorchRec's tracker in one run. Writes a table and JSON."""

import argparse
import importlib
import json
import logging
import platform
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torchrec

from bench import (
    collisions,
    following,
    gpu_kernels,
    growth,
    hosting,
    large_tables,
    lookups,
    many_tables,
    publishing,
    ranking_server,
    recovery,
    serving,
    shipping,
    tracking,
    training,
)
from bench.common import Context, NeedsFbgemmCuda, Result, markdown

MODULES = (
    *(lookups, gpu_kernels, tracking, training, serving, shipping, publishing, following),
    *(growth, many_tables, collisions, ranking_server, hosting, recovery, large_tables),
)
CASES = {case.__name__: case for module in MODULES for case in module.CASES}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{len(names)} cores of {names[0]}" if names else platform.processor()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda, or sim to rehearse")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks tables and step counts")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    args = parser.parse_args()

    logging.disable(logging.WARNING)
    if args.device == "sim":  # a rehearsal, whose figures mean nothing
        sys.path.append(str(Path(__file__).parents[1]))
        importlib.import_module("tests.support.simulated").install()
    args.device = torch.empty(0, device=args.device).device
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    backend = "cpu:gloo,cuda:nccl" if args.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    context, results, skipped = Context(args.device, args.repeats, args.scale), [], []
    for name in args.only:
        started = time.perf_counter()
        torch.manual_seed(0)
        try:
            results += CASES[name](context)
            print(f"{name}: {time.perf_counter() - started:.0f} s", flush=True)
        except (NeedsFbgemmCuda, NotImplementedError) as error:
            if isinstance(error, NotImplementedError) and "'fbgemm::" not in str(error):
                raise
            skipped.append(name)
            print(f"{name}: skipped, it needs FBGEMM's CUDA build", flush=True)
        # After each case, so that a cut run keeps its figures.
        table = write(args, results, skipped)
    dist.destroy_process_group()
    print(f"\n{table}")


def write(args: argparse.Namespace, results: list[Result], skipped: list[str]) -> str:
    setup = {
        "hardware": hardware(args.device),
        "torch": torch.__version__,
        "torchrec": torchrec.__version__,
        "repeats": args.repeats,
        "scale": args.scale,
        "skipped": skipped,
    }
    table = f"{json.dumps(setup)}\n\n{markdown(results)}\n"
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "benchmark.md").write_text(table)
    document = {**setup, "results": [vars(result) for result in results]}
    (args.output / "benchmark.json").write_text(json.dumps(document, indent=2))
    return table


if __name__ == "__main__":
    main()
