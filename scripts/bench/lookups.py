"""A loaded collection, which captures, against FBGEMM's inference kernel, which does not."""

import contextlib
import functools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from torchrec import EmbeddingCollection, EmbeddingConfig

import rowdelta
from bench.common import TABLES, Batches, Context, Holder, Result, collection, us

SHAPES = [(1, 1), (32, 1), (32, 20), (1024, 1), (1024, 20)]  # batch, and ids in each bag
_MAX_STEPS, _IDS_PER_TURN = 100, 2_000_000

Timer = Callable[[], float]


def fbgemm_kernel(context: Context, model: Holder) -> IntNBitTableBatchedEmbeddingBagsCodegen:
    """With the model's float32 weights, and its default check of the ids."""
    context.require_fbgemm()
    weights = [weight.detach() for weight in model.parameters()]
    place = EmbeddingLocation.HOST if context.device.type == "cpu" else EmbeddingLocation.DEVICE
    kernel = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", *weight.shape, SparseType.FP32, place) for weight in weights],
        device=context.device,
        output_dtype=SparseType.FP32,
    )
    kernel.initialize_weights()
    for (rows, _), weight in zip(kernel.split_embedding_weights(), weights, strict=True):
        rows.copy_(weight.view(torch.uint8))
    return kernel


def requests(context: Context, rows: int, batch: int, bag: int, tables: int = TABLES) -> Batches:
    steps = min(_MAX_STEPS, max(4, _IDS_PER_TURN // (tables * batch * bag)))
    return context.batches(rows, batch, bag, context.scaled(steps), tables)


def program_timer(context: Context, program: Any, batches: Batches) -> Timer:
    """The time of one request. Each turn starts with nothing pending, as after a read."""

    @torch.inference_mode()
    def timer() -> float:
        if isinstance(program, rowdelta.Program):
            program.tracker.clear()
        return _mean_time(context, program, [(kjt,) for kjt in batches.fresh()])

    return timer


def fbgemm_timer(context: Context, kernel: Any, batches: Batches) -> Timer:
    """It is given int32 ids and their offsets, which it does not have to compute."""
    inputs = [(kjt.values().int(), kjt.offsets().int()) for kjt in batches.fresh()]
    return torch.inference_mode()(lambda: _mean_time(context, kernel, inputs))


def _mean_time(context: Context, model: Any, calls: list[tuple[Any, ...]]) -> float:
    def work() -> None:
        for arguments in calls:
            model(*arguments)

    return context.seconds(work) / len(calls)


def _check(batches: Batches, kernel: Any, *programs: Any) -> None:
    kjt = batches.fresh()[0]
    expected = kernel(kjt.values().int(), kjt.offsets().int())
    for program in programs:
        if not torch.equal(program(kjt).values(), expected):
            raise SystemExit("rowdelta and FBGEMM disagree")
        found = program.tracker.get_unique_ids().values()
        for ids, looked_up in zip(found, kjt.values().chunk(len(found)), strict=True):
            if not torch.isin(looked_up, ids).all():
                raise SystemExit("the program did not capture its lookups")


def _ratio(times: dict[str, list[float]], name: str, other: str) -> float:
    """Each turn is compared with its neighbour in time, which shares the host's other load."""
    return statistics.median(a / b for a, b in zip(times[name], times[other], strict=True))


@functools.lru_cache(maxsize=1)
def _setup(device: torch.device, rows: int) -> tuple[Holder, Any]:
    model = Holder(collection(rows, 64, device)).eval()
    example = Context(device, 1, 1).batches(rows, 8, 1, 1).fresh()[0]
    return model, rowdelta.export(model, (example,))


def _against_fbgemm(context: Context, program: Any, work: str) -> list[Result]:
    rows, results = context.scaled(100_000), []
    kernel = fbgemm_kernel(context, _setup(context.device, rows)[0])
    for batch, bag in SHAPES:
        batches = requests(context, rows, batch, bag)
        with torch.inference_mode():
            _check(batches, kernel, program)
        timers = {
            "rowdelta": program_timer(context, program, batches),
            "fbgemm": fbgemm_timer(context, kernel, batches),
        }
        times = context.race(timers, 10)
        figures = {name: statistics.median(values) for name, values in times.items()}
        figures["ratio"] = _ratio(times, "rowdelta", "fbgemm")
        text = (
            f"**{figures['ratio']:.2f}x** the time: "
            f"{us(figures['rowdelta'])} against {us(figures['fbgemm'])}"
        )
        results.append(Result(f"{work} against FBGEMM, {batch} x {bag}", text, figures))
    return results


def fused_lookup(context: Context) -> list[Result]:
    _, exported = _setup(context.device, context.scaled(100_000))
    return _against_fbgemm(context, rowdelta.load(exported), "Loaded collection")


CASES = [fused_lookup]
