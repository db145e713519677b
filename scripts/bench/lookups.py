"""A loaded collection, which captures, against FBGEMM's inference kernel, which does not."""

import contextlib
import copy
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
from torchrec.inference.modules import quantize_inference_model

import rowdelta
from bench.common import (
    TABLES,
    Batches,
    Context,
    Holder,
    Result,
    check_equal,
    collection,
    paired_ratio,
    us,
)

SHAPES = [(1, 1), (32, 1), (32, 20), (1024, 1), (1024, 20)]  # batch, and ids in each bag
_QUANTIZED = {"int8": torch.int8, "int4": torch.quint4x2, "float16": torch.float16}
_TABLE_KINDS = [("float32", 24), ("float32", 64), ("float32", 128), *((d, 64) for d in _QUANTIZED)]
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


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def from_file(exported: torch.export.ExportedProgram) -> rowdelta.Program:
    with tempfile.TemporaryDirectory() as folder:
        rowdelta.save(exported, Path(folder, "model.pt2"))
        return rowdelta.load(Path(folder, "model.pt2"))


def _model(context: Context, width: int = 64) -> tuple[Holder, tuple[Any]]:
    rows = context.scaled(100_000)
    example = context.batches(rows, 8, 1, 1).fresh()[0]
    return Holder(collection(rows, width, context.device)).eval(), (example,)


def _against_fbgemm(
    context: Context, kernel: Any, programs: dict[str, Any], note: str = "", turns: int = 10
) -> list[Result]:
    results = []
    for batch, bag in SHAPES:
        batches = requests(context, context.scaled(100_000), batch, bag)
        with torch.inference_mode():
            _check(batches, kernel, *programs.values())
        timers = {name: program_timer(context, p, batches) for name, p in programs.items()}
        times = context.race({**timers, "fbgemm": fbgemm_timer(context, kernel, batches)}, turns)
        figures = {name: paired_ratio(times[name], times["fbgemm"]) for name in programs}
        ratios = "; ".join(f"{name} **{ratio:.2f}x**" for name, ratio in figures.items())
        figures["fbgemm"] = statistics.median(times["fbgemm"])
        work = f"A collection against FBGEMM's {us(figures['fbgemm'])}, {batch} x {bag}{note}"
        results.append(Result(work, ratios, figures))
    return results


def fused_lookup(context: Context) -> list[Result]:
    model, example = _model(context)
    kernel, exported = fbgemm_kernel(context, model), rowdelta.export(model, example)
    programs = {"loaded": from_file(exported), "on the model's memory": rowdelta.load(exported)}
    results = _against_fbgemm(context, kernel, programs)
    if context.device.type == "cpu":
        with _threads(2):
            results += _against_fbgemm(context, kernel, programs, ", two threads")
        results.append(_two_callers(context, programs["loaded"]))
    return results


def same_pages(context: Context, dtype: str, width: int) -> list[Result]:
    """Both sides read ordinary pages, since a program loaded from memory keeps the model's."""
    context.require_fbgemm()
    model, example = _model(context, width)
    if dtype == "float32":
        kernel = fbgemm_kernel(context, model)
    else:
        model = quantize_inference_model(model, quantization_dtype=_QUANTIZED[dtype])
        (kernel,) = copy.deepcopy(model.tables.tbes)
    programs = {"loaded": rowdelta.load(rowdelta.export(model, example))}
    results = _against_fbgemm(context, kernel, programs, turns=4)
    figures = {
        f"{batch} x {bag}": result.figures["loaded"]
        for (batch, bag), result in zip(SHAPES, results, strict=True)
    }
    cells = [
        f"{shape} **{ratio:.2f}x** of {us(result.figures['fbgemm'])}"
        for (shape, ratio), result in zip(figures.items(), results, strict=True)
    ]
    work = f"A collection against FBGEMM, same pages, {dtype}, width {width}"
    return [Result(work, "; ".join(cells), figures)]


def _same_pages_case(dtype: str, width: int) -> Callable[[Context], list[Result]]:
    """Each kind of table is a case of its own, such as ``lookup_int8_64``, to be run alone."""

    def case(context: Context) -> list[Result]:
        return same_pages(context, dtype, width)

    case.__name__ = f"lookup_{dtype}_{width}"
    return case


def _two_callers(context: Context, program: rowdelta.Program) -> Result:
    """The kernel releases the GIL, and the checks around it do not."""
    rows, speedups = context.scaled(100_000), {}

    def serve(batches: Batches) -> None:
        with torch.inference_mode():
            for kjt in batches.fresh():
                program(kjt)

    with ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(1,)) as pool:

        def timer(*work: Batches) -> Timer:
            return lambda: context.seconds(lambda: list(pool.map(serve, work))) / len(work)

        for batch, bag in SHAPES:
            batches = requests(context, rows, batch, bag)
            times = context.race({"one": timer(batches), "two": timer(batches, batches)}, 5)
            speedups[f"{batch} x {bag}"] = paired_ratio(times["one"], times["two"])
    text = "; ".join(f"{shape} {speedup:.1f}x" for shape, speedup in speedups.items())
    return Result("Requests per second from two threads, against one", text, speedups)


def compiled_lookup(context: Context) -> list[Result]:
    model, example = _model(context)
    kernel, programs = fbgemm_kernel(context, model), {}
    with tempfile.TemporaryDirectory() as folder:
        for lowering in ("aten", "ops"):
            path = Path(folder, f"{lowering}.pt2")
            options = {"lowering": lowering, "weights": False, "entry_points": False}
            rowdelta.aot_compile(model, example, path, **options)
            program = programs[f"package, {lowering}"] = rowdelta.aot_load(path)
            program.load_state_dict(model.state_dict())
    return _against_fbgemm(context, kernel, programs)


def sequence_lookup(context: Context) -> list[Result]:
    rows, results = context.scaled(100_000), []
    tables = [EmbeddingConfig(rows, 64, f"t{i}", feature_names=[f"f{i}"]) for i in range(TABLES)]
    model = Holder(EmbeddingCollection(tables, device=context.device))
    program = rowdelta.load(rowdelta.export(model, (context.batches(rows, 8, 1, 1).fresh()[0],)))
    for batch, bag in ((1, 20), (32, 20)):
        batches = requests(context, rows, batch, bag)
        ours, theirs = (module(batches.fresh()[0]) for module in (program, model))
        check_equal(*({k: v.values() for k, v in found.items()} for found in (ours, theirs)))
        models = {"loaded": program, "eager": model}
        times = context.race({n: program_timer(context, m, batches) for n, m in models.items()}, 5)
        ratio = paired_ratio(times["loaded"], times["eager"])
        text = f"**{ratio:.2f}x** the time of its {us(statistics.median(times['eager']))}"
        work = f"Loaded sequences against untracked eager, {batch} x {bag}"
        results.append(Result(work, text, {"ratio": ratio}))
    return results


CASES = [
    fused_lookup,
    *(_same_pages_case(dtype, width) for dtype, width in _TABLE_KINDS),
    compiled_lookup,
    sequence_lookup,
]
