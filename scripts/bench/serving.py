"""Exported programs."""

import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import rowdelta
from bench.common import TABLES, Context, Holder, Result, collection, dlrm, ms, paired_ratio

_CALLS = 5


def _calls(context: Context, model: Any, rows: int, batch: int, dense: bool) -> Callable[[], float]:
    batches = context.batches(rows, batch, 1, _CALLS)
    extra = [torch.rand(batch, 13, device=context.device)] * dense

    @torch.inference_mode()
    def timer() -> float:
        kjts = batches.fresh()
        return context.seconds(lambda: [model(*extra, kjt) for kjt in kjts]) / len(kjts)

    return timer


def _dense_layers(context: Context, model: Any, batch: int) -> Callable[[], float]:
    """What no lookup can make faster."""
    dense = torch.rand(batch, 13, device=context.device)
    pooled = torch.rand(batch, TABLES, 64, device=context.device)

    @torch.inference_mode()
    def work() -> None:
        for _ in range(_CALLS):
            model.over_arch(model.inter_arch(model.dense_arch(dense), pooled))

    return lambda: context.seconds(work) / _CALLS


def loaded_program(context: Context) -> list[Result]:
    rows, results = context.scaled(100_000), []
    model = dlrm(rows, context.device).eval()
    example = torch.rand(8, 13, device=context.device), context.batches(rows, 8, 1, 1).fresh()[0]
    program = rowdelta.load(rowdelta.export(model, example))
    torch.testing.assert_close(program(*example), model(*example))
    for batch in (1, 32, 1024):
        models = {"eager": model, "loaded": program}
        timers = {n: _calls(context, m, rows, batch, True) for n, m in models.items()}
        turns = context.race({**timers, "dense": _dense_layers(context, model, batch)}, 10)
        times = {name: statistics.median(seconds) for name, seconds in turns.items()}
        ratio, floor = (paired_ratio(turns[name], turns["eager"]) for name in ("loaded", "dense"))
        text = f"**{ratio:.2f}x** the time: {ms(times['loaded'])} against {ms(times['eager'])}"
        text += f"; eager without any lookup {floor:.2f}x"
        work = f"Loaded DLRM, capturing, against untracked eager, batch {batch}"
        results.append(Result(work, text, times))
    return results


def decomposed_program(context: Context) -> list[Result]:
    timers = {}
    for name, rows in (("100", 100), ("20M", context.scaled(10**7))):
        model, batches = (
            Holder(collection(rows, 4, context.device, 2)),
            context.batches(100, 32, 1, 1, 2),
        )
        program = rowdelta.load(rowdelta.export(model, (batches.fresh()[0],)).run_decompositions())
        timers[name] = lambda p=program, b=batches: context.seconds(lambda: p(b.fresh()[0]))
    with torch.inference_mode():
        times = context.medians(timers, 40)
    text = f"{ms(times['20M'])} at 20M rows, {ms(times['100'])} at 100"
    return [Result("Call of a decomposed program", text, times)]


def _files(context: Context, tables: int, rows: int, path: Path) -> dict[str, float]:
    model = Holder(collection(rows, 64, context.device, tables))
    example = (context.batches(rows, 8, 1, 1, tables).fresh()[0],)
    return {
        "export": context.seconds(lambda: rowdelta.save(rowdelta.export(model, example), path)),
        "load": context.seconds(lambda: rowdelta.load(path)),
        "rebuild": context.seconds(lambda: rowdelta.load(path, rebuild=True)),
        "inspect": context.seconds(lambda: rowdelta.accessed_features(path)),
    }


def export_and_load(context: Context) -> list[Result]:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        _files(context, 2, 10, Path(folder, "model.pt2"))  # torch imports much on first use
        for tables, rows in ((26, 1000), (260, 1000), (26, context.scaled(100_000))):
            times = _files(context, tables, rows, Path(folder, "model.pt2"))
            text = "; ".join(f"{name} {ms(seconds)}" for name, seconds in times.items())
            results.append(Result(f"Files, {tables} tables of {rows:,} x 64", text, times))
    return results


CASES = [loaded_program, decomposed_program, export_and_load]
