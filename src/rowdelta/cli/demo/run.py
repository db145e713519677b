"""Runs the demo: drives a trainer and a serving process, kills the trainer once, and reports."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as logistic_loss
from torchrec import KeyedJaggedTensor
from tqdm import tqdm

import rowdelta
from rowdelta.cli import text
from rowdelta.cli.demo import ratings, sharded
from rowdelta.cli.demo.over_http import HttpServer
from rowdelta.cli.demo.recommender import RatingStream, Recommender
from rowdelta.cli.demo.server import PipeServer
from rowdelta.cli.demo.trainer import (
    FINAL_EVENTS,
    FinalReport,
    PublishReport,
    Trainer,
    TrainerProcess,
)
from rowdelta.errors import ArgumentError
from rowdelta.inspection import Facts
from rowdelta.kernels import backend

_GENERATED_EVENTS = 60_000


def run(args: argparse.Namespace) -> int:
    torch.set_num_threads(1)  # the serving process gets the other core
    torch.manual_seed(0)
    if args.ratings is None:
        data = ratings.generate(args.events or _GENERATED_EVENTS)
    else:
        columns = ratings.read(args.ratings, args.encoding)
        data = ratings.Ratings(*(column[: args.events] for column in columns))
    stream = RatingStream(data, raw_items=args.managed_collision is not None)
    worker, rows = sharded.TorchrunWorker(), args.managed_collision
    if min(len(stream), args.batch_size) < worker.size:
        raise ArgumentError(f"a batch needs a rating for each of {worker.size} ranks")
    if rows is not None and rows < 2 * worker.size:
        raise ArgumentError("--managed-collision needs at least two rows for each rank")
    model = Recommender(stream.num_users, rows or stream.num_items, rows is not None)
    with _workspace(args.output, worker) as folder:
        return _Demo(Trainer(args, stream, model, folder, worker)).run()


@contextlib.contextmanager
def _workspace(output: str | None, worker: sharded.TorchrunWorker) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="rowdelta-") as temporary:
        folder = Path(worker.gather("folder", output or temporary)[0])
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ArgumentError(f"cannot use --output {output!r}: {error}") from error
        yield folder


def _newest_snapshot(log: Path) -> Facts:
    """Describe the newest snapshot: the first commit, unless an earlier demo's log was resumed."""
    commits = rowdelta.inspect(log)["commits"]
    return [commit for commit in commits if commit["kind"] in ("snapshot", "checkpoint")][-1]


class _Demo:
    """One rank's run. Rank 0 also drives the serving process, and prints the report."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.args, self.stream = trainer, trainer.args, trainer.stream
        self.worker, self.log = trainer.worker, trainer.folder / "log"
        self.losses = {"replica": 0.0, "frozen": 0.0}
        self.scored = 0
        self.commits: list[PublishReport] = []
        self.snapshot: Facts = {}
        self.server: PipeServer | HttpServer | None = None
        # The trainer is killed after the last publish of the first half.
        self.killed_at = len(trainer.batches()) // 2 // self.args.publish_every
        self.killed_at *= self.args.publish_every

    def run(self) -> int:
        if self.worker.rank > 0:
            self._train()
            return 0
        example, _ = self.stream.batch(slice(0, 8))
        program = rowdelta.export(self.trainer.model, (example,))
        rowdelta.save(program, self.trainer.folder / "model.pt2")
        self.server = HttpServer(self.log) if self.args.serve else PipeServer(self.log)
        try:
            finished = self._train()
            server_report = self.server.report()
            verdicts = self._check(self.server, finished)
        finally:
            self.server.close()
        self._report(server_report, verdicts)
        return 0 if all(verdicts.values()) else 1

    def _train(self) -> FinalReport:
        """Have the server score the batches after each commit, before the trainer sees them."""
        batches, every = self.trainer.batches(), self.args.publish_every
        is_watched = self.worker.rank == 0 and sys.stderr.isatty()
        process = TrainerProcess(self.trainer, restores=False)
        progress = tqdm(None, "training", len(batches), unit="step", disable=not is_watched)
        try:
            while isinstance(report := process.next_report(), PublishReport):
                self.commits.append(report)
                self.snapshot = self.snapshot or _newest_snapshot(self.log)
                progress.update(report.step - progress.n)
                for events in batches[report.step : report.step + every]:
                    self._score(*self.stream.batch(events))
                if report.step == self.killed_at:
                    self.worker.gather("halfway")
                    process.kill()
                    process = TrainerProcess(self.trainer, restores=True)
            self.worker.gather("finished")
            return report
        finally:
            progress.close()
            process.kill()

    def _score(self, features: KeyedJaggedTensor, labels: Tensor) -> None:
        """Have the server predict a batch that the trainer has not seen yet."""
        if self.server is not None:
            answer = self.server.ask(features, self.commits[-1].seq)
            for name in self.losses:
                loss = logistic_loss(torch.tensor(answer[name]), labels, reduction="sum")
                self.losses[name] += loss.item()
            self.scored += len(labels)

    def _check(self, server: PipeServer | HttpServer, trained: FinalReport) -> dict[str, bool]:
        features, _ = self.stream.batch(slice(-FINAL_EVENTS, None))
        answer = server.ask(features, self.commits[-1].seq, final=True)
        expected = torch.tensor(trained.scores)
        served = torch.tensor(answer["replica"])
        if self.worker.size == 1:
            outputs_match = torch.equal(served, expected)
        else:  # sums run in another order, and each rank has its own row for unknown raw ids
            known = self._all_resident(features)
            outputs_match = torch.allclose(served[known], expected[known], atol=1e-4)
        return {"weights": answer["weights"] == trained.weights, "outputs": outputs_match}

    def _all_resident(self, features: KeyedJaggedTensor) -> Tensor:
        """Return a mask of the examples whose raw ids all have a row."""
        known = torch.ones(features.stride(), dtype=torch.bool)
        if self.args.managed_collision is not None:
            model = self.trainer.model
            rowdelta.restore(model, self.log)
            (raw_ids,) = (t for name, t in model.state_dict().items() if "raw_ids" in name)
            for name in ("item", "history"):
                example = torch.repeat_interleave(features[name].lengths())
                known[example[~torch.isin(features[name].values(), raw_ids)]] = False
        return known

    def _report(self, server_report: dict[str, str], verdicts: dict[str, bool]) -> None:
        """Print the report. Its bytes count the optimizers' state too."""
        stream, snapshot, deltas = self.stream, self.snapshot, self.commits[1:]
        publishes = len(deltas)
        rows, nbytes = sum(delta.rows for delta in deltas), sum(delta.nbytes for delta in deltas)
        snapshot_bytes = snapshot["bytes"] + (snapshot["training_state"] or {}).get("bytes", 0)
        full_rows, full_bytes = publishes * snapshot["rows"], publishes * snapshot_bytes
        loss = {name: total / self.scored for name, total in self.losses.items()}
        kernel = backend.of(torch.device("cpu")).name.title()
        fewer_rows, fewer_bytes = full_rows / max(rows, 1), full_bytes / nbytes
        lines = {
            "data": f"{len(stream):,} ratings, {stream.num_users:,} users, "
            f"{stream.num_items:,} items",
            "trainer": f"{self.worker.size} rank(s), capturing with {kernel}",
            "recovery": f"killed after step {self.killed_at}, and restored from the log",
            "log": f"a snapshot of {text.size(snapshot_bytes)}, then {publishes} deltas",
            "rows shipped": f"{rows:,} against {full_rows:,} in full copies ({fewer_rows:.1f}x)",
            "bytes shipped": f"{text.size(nbytes)} against {text.size(full_bytes)} "
            f"in full copies ({fewer_bytes:.1f}x)",
            "unseen-data loss": f"{loss['replica']:.4f} on the replica, "
            f"{loss['frozen']:.4f} on a frozen copy",
        }
        if (table_rows := self.args.managed_collision) is not None:
            evicted = sum(delta.evicted for delta in deltas)
            lines["evictions"] = f"{evicted:,} from a table of {table_rows:,} rows"
        lines |= server_report
        lines["replica weights"] = "identical to the trainer's" if verdicts["weights"] else "DIFFER"
        lines["replica outputs"] = "match the trainer's" if verdicts["outputs"] else "DIFFER"
        print("\n".join(f"{name:<18}{value}" for name, value in lines.items()))
