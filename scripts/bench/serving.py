"""Exported programs."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import rowdelta
from bench.common import Context, Holder, Result, collection, dlrm, ms


def _calls(context: Context, model: Any, rows: int, batch: int, dense: bool) -> Callable[[], float]:
    batches = context.batches(rows, batch, 1, 5)
    extra = [torch.rand(batch, 13, device=context.device)] * dense

    @torch.inference_mode()
    def timer() -> float:
        kjts = batches.fresh()
        return context.seconds(lambda: [model(*extra, kjt) for kjt in kjts]) / len(kjts)

    return timer


def loaded_program(context: Context) -> list[Result]:
    rows, results = context.scaled(100_000), []
    model = dlrm(rows, context.device).eval()
    example = torch.rand(8, 13, device=context.device), context.batches(rows, 8, 1, 1).fresh()[0]
    program = rowdelta.load(rowdelta.export(model, example))
    torch.testing.assert_close(program(*example), model(*example))
    for batch in (1, 32, 1024):
        models = {"eager": model, "loaded": program}
        times = context.medians(
            {n: _calls(context, m, rows, batch, True) for n, m in models.items()}, 10
        )
        ratio = times["loaded"] / times["eager"]
        text = f"**{ratio:.2f}x** the time: {ms(times['loaded'])} against {ms(times['eager'])}"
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
