"""The demo's trainer, which runs in a process of its own so that it can be killed."""

import argparse
import contextlib
import multiprocessing
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as logistic_loss
from torchrec.optim import RowWiseAdagrad

import rowdelta
from rowdelta._compat import torch_threads
from rowdelta._compat.torch_nn import apply_optimizer_in_backward
from rowdelta._utils.ranks import Ranks
from rowdelta.cli.demo import sharded
from rowdelta.cli.demo.recommender import RatingStream, Recommender
from rowdelta.cli.demo.server import digest

FINAL_EVENTS = 2048  # the last ratings, on which the replica is compared with the trainer


class PublishReport(NamedTuple):
    """A durable commit after ``step``, and what the trainer has done since the one before."""

    step: int
    seq: int
    rows: int
    nbytes: int
    evicted: int


class FinalReport(NamedTuple):
    """The digests of the trained weights, and the model's scores of the last ratings."""

    weights: dict[str, str]
    scores: list[float]


@dataclass(frozen=True)
class Trainer:
    """Trains ``model``, which is untrained, on the stream. The log is its only checkpoint."""

    args: argparse.Namespace
    stream: RatingStream
    model: Recommender
    folder: Path
    worker: sharded.TorchrunWorker

    def batches(self) -> list[slice]:
        return list(self.stream.slices(self.args.batch_size, self.worker.size))

    def run(self, restores: bool) -> Iterator[PublishReport | FinalReport]:
        """Train from the start, or from the log's last commit, and report each publish."""
        with self.worker.process_group("restored" if restores else "first") as ranks:
            model, optimizers = self._prepare()
            log, state = self.folder / "log", {**optimizers, "rng": torch.default_generator}
            restored = rowdelta.restore(model, log, training_state=state) if restores else None
            start = restored.metadata["step"] + 1 if restored and restored.metadata else 0
            tracker = rowdelta.track(model)
            with rowdelta.Publisher(
                tracker,
                log,
                program=self.folder / "model.pt2",
                training_state=state,
                overwrite_training_state=not restores,  # --output may have an earlier demo's log
                resume=True,
            ) as publisher:
                for step in self._steps_to_publish(model, optimizers, start):
                    yield _publish(publisher, tracker, step, ranks)
                publisher.close(publish=False)  # its full scan would hide a wrong delta
            finished = self._finish(model, ranks)
        yield finished

    def _prepare(self) -> tuple[nn.Module, dict[str, torch.optim.Optimizer]]:
        """Return the model to train, and optimizers. Adagrad moves only the looked-up rows."""
        model = self.model
        tables = [*model.users.parameters(), *model.items.parameters()]
        head = torch.optim.Adam(model.head.parameters(), lr=0.01)
        if self.worker.size == 1:
            return model, {"tables": RowWiseAdagrad(tables, lr=0.05), "head": head}
        if model.managed:  # an eviction resets optimizer state, which FBGEMM does on GPUs only
            apply_optimizer_in_backward(torch.optim.SGD, tables, {"lr": 5.0})
        else:
            apply_optimizer_in_backward(RowWiseAdagrad, tables, {"lr": 0.05})
        return sharded.shard(model), {"head": head}

    def _steps_to_publish(
        self, model: nn.Module, optimizers: dict[str, torch.optim.Optimizer], start: int
    ) -> Iterator[int]:
        """Train from step ``start`` on, and yield when a publish is due. Step 0 trains nothing."""
        batches, rank, size = self.batches(), self.worker.rank, self.worker.size
        for step in range(start, len(batches) + 1):
            if step:
                events = batches[step - 1]
                features, labels = self.stream.batch(slice(events.start + rank, events.stop, size))
                model.zero_grad()
                logistic_loss(model(features), labels).backward()
                for optimizer in optimizers.values():
                    optimizer.step()
            if step % self.args.publish_every == 0 or step == len(batches):
                yield step

    def _finish(self, model: nn.Module, ranks: Ranks) -> FinalReport:
        weights = sharded.whole_weights(model, ranks)
        features, _ = self.stream.batch(slice(-FINAL_EVENTS, None))
        with torch.no_grad():
            scores = model.eval()(features).tolist()
        ranks.gather(None)  # no rank leaves while another still needs it
        return FinalReport({name: digest(weight) for name, weight in weights.items()}, scores)


def _publish(
    publisher: rowdelta.Publisher, tracker: rowdelta.Tracker, step: int, ranks: Ranks
) -> PublishReport:
    rows, nbytes = publisher.rows_published, publisher.bytes_published
    seq = publisher.publish(metadata={"step": step})
    publisher.flush()  # only so that the losses are the same from run to run
    rows, nbytes = publisher.rows_published - rows, publisher.bytes_published - nbytes
    evicted = sum(len(raw_ids.evicted_rows) for raw_ids in tracker.get_raw_ids().values())
    return PublishReport(step, seq, rows, nbytes, sum(ranks.gather(evicted)))


class TrainerProcess:
    """A trainer in a fork of this process, which trains up to its next report when it is asked."""

    def __init__(self, trainer: Trainer, restores: bool) -> None:
        context = multiprocessing.get_context("fork")  # a new interpreter would take seconds
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._main, args=(trainer.run(restores), theirs))
        self._process.start()
        theirs.close()

    def next_report(self) -> PublishReport | FinalReport:
        try:
            self._pipe.send(None)
            report = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            raise rowdelta.StreamError(
                f"the trainer exited with {self._process.exitcode}"
            ) from None
        if isinstance(report, rowdelta.RowDeltaError):
            raise report
        return report

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def _main(self, reports: Iterator[Any], pipe: Connection) -> None:
        torch_threads.prepare_for_threads()  # for those of gloo
        self._pipe.close()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and kills this one
        with contextlib.suppress(EOFError, BrokenPipeError):
            while pipe.recv() is None:
                try:
                    pipe.send(next(reports))
                except rowdelta.RowDeltaError as error:
                    pipe.send(error)
