"""Feeds rowdelta damaged requests and files for a bounded time, and reports what it mishandles.

    python scripts/fuzz.py --seconds 60 --seed 0 [target ...]

Each case must give the right answer or raise one of rowdelta's errors, except that:

- an id out of range raises torch's own error, as it does in the eager model, and a quantized table
  answers as FBGEMM does;
- compiled code raises torch's own error where the model slices an input that is empty;
- an archive whose JSON was edited and given a new checksum may describe another valid program. It
  has no right answer, so it is opened and never run;
- a log whose checksums were forged may be served, and must then fail ``verify`` and the audit.

A target takes a scratch folder and returns a function that runs one case from a random generator.
Cases run in a child process, so that a crash or a hang is reported with its seed. To repeat one,
pass that seed and ``--cases 1``.
"""

import argparse
import collections
import logging
import multiprocessing
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from fuzzing import Case, archives, logs, requests, server

CASE_TIMEOUT = 60.0
TARGETS: dict[str, Callable[[Path], Case]] = {
    "requests": requests.requests,
    "ops": requests.ops,
    "compiled_requests": requests.compiled_requests,
    "server": server.server,
    "archives": archives.archives,
    "packages": archives.packages,
    "logs": logs.logs,
}


def _work(case: Case, seeds: range, pipe: Connection) -> None:
    for seed in seeds:
        try:
            pipe.send((case(random.Random(seed)), None))
        except Exception:
            pipe.send(("failed", traceback.format_exc(limit=-4)))


def outcomes(case: Case, seeds: range) -> Iterator[tuple[int, str, str | None]]:
    """Each seed, how its case ended, and what was wrong. A child that dies is replaced."""
    context = multiprocessing.get_context("fork")
    while seeds:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(case, seeds, sender), daemon=True)
        child.start()
        sender.close()
        try:
            while seeds:
                seed, seeds = seeds[0], seeds[1:]
                if not receiver.poll(CASE_TIMEOUT):
                    yield seed, "failed", f"no answer in {CASE_TIMEOUT:g} s"
                    break
                try:
                    outcome, problem = receiver.recv()
                except EOFError:
                    child.join(CASE_TIMEOUT)
                    yield seed, "failed", f"the process died with exit code {child.exitcode}"
                    break
                yield seed, outcome, problem
        finally:
            child.kill()
            child.join()
            receiver.close()


def fuzz(name: str, seeds: range, seconds: float) -> int:
    """Run one target, and return the number of its cases that failed."""
    tally: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        case = TARGETS[name](Path(folder))
        deadline = time.monotonic() + seconds
        results = outcomes(case, seeds)
        for seed, outcome, problem in results:
            tally[outcome] += 1
            if problem is not None:
                print(f"{name} fails with --seed {seed}:\n{problem}", flush=True)
            if time.monotonic() > deadline:
                results.close()
    print(f"{name}: {tally.total()} cases, {dict(tally.most_common())}", flush=True)
    return tally["failed"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(TARGETS)}; by default, all")
    parser.add_argument("--seconds", type=float, default=60, help="for all targets, setup aside")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--cases", type=int, default=10**9, help="the most for each target")
    options = parser.parse_args()
    names = options.targets or list(TARGETS)
    if unknown := set(names) - TARGETS.keys():
        parser.error(f"there is no target {sorted(unknown)}")
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    seeds = range(options.seed, options.seed + options.cases)
    failures = [fuzz(name, seeds, options.seconds / len(names)) for name in names]
    return int(any(failures))


if __name__ == "__main__":
    sys.exit(main())
