"""How each cost grows with ten times the tables, the rows and the batch."""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import rowdelta
from bench.common import TABLES, Context, Holder, Result, collection, ms, paired_ratio, us

_DIM, _STEPS = 16, 10


class _Size(NamedTuple):
    tables: int
    rows: int
    batch: int


class _Setup:
    """Each timer gets the same ten batches, from a state with nothing pending."""

    def __init__(self, context: Context, size: _Size) -> None:
        self._context = context
        self._model = Holder(collection(size.rows, _DIM, context.device, size.tables))
        self._batches = context.batches(size.rows, size.batch, 1, _STEPS, size.tables)
        self._program = rowdelta.load(rowdelta.export(self._model, (self._batches.fresh()[0],)))
        self._trainer = rowdelta.track(self._model, consumers=[])
        self._log = tempfile.TemporaryDirectory()
        self._publisher = rowdelta.Publisher(self._trainer, self._log.name)
        self._publisher.publish()

    def request(self) -> float:
        return self._each_batch(self._program)

    def record(self) -> float:
        return self._each_batch(self._program.tracker.record_ids)

    def read(self) -> float:
        self.record()
        return self._context.seconds(self._program.tracker.get_unique_ids)

    def publish(self) -> float:
        self.record()
        for fqn, ids in self._program.tracker.get_unique_ids().items():
            self._model.get_parameter(f"{fqn}.weight").data[ids] += 1
            self._trainer.mark(fqn, ids)
        seconds = self._context.seconds(self._publisher.publish)
        self._publisher.flush()
        return seconds

    def close(self) -> None:
        self._publisher.close()
        self._log.cleanup()

    @torch.inference_mode()
    def _each_batch(self, action: Callable[..., object]) -> float:
        self._program.tracker.clear()
        kjts = self._batches.fresh()
        return self._context.seconds(lambda: [action(kjt) for kjt in kjts]) / _STEPS


_COSTS = {
    "A request": _Setup.request,
    "`record_ids`": _Setup.record,
    "`get_unique_ids`": _Setup.read,
    "`publish()`": _Setup.publish,
}


def growth(context: Context) -> list[Result]:
    base = _Size(TABLES, context.scaled(50_000), 128)
    first = _Setup(context, base)
    figures: dict[str, dict[str, float]] = {cost: {} for cost in _COSTS}
    for grown in base._fields:
        second = _Setup(context, base._replace(**{grown: 10 * getattr(base, grown)}))
        for cost, timer in _COSTS.items():
            timers = {"base": partial(timer, first), "grown": partial(timer, second)}
            times = context.race(timers, 4)
            figures[cost]["base"] = statistics.median(times["base"])
            figures[cost][grown] = paired_ratio(times["grown"], times["base"])
        second.close()
    first.close()
    results = []
    for cost, its in figures.items():
        start = us(its["base"]) if its["base"] < 1e-3 else ms(its["base"])
        text = "; ".join(f"{grown} **{its[grown]:.1f}x**" for grown in base._fields)
        results.append(Result(f"{cost} of {start}, at ten times the", text, its))
    return results


CASES = [growth]
