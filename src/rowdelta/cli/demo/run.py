"""The demo's trainer: it trains, publishes, checks the serving process, and reports."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as logistic_loss
from torchrec import KeyedJaggedTensor
from torchrec.optim import RowWiseAdagrad
from tqdm import tqdm

import rowdelta
from rowdelta._compat.torch_nn import apply_optimizer_in_backward
from rowdelta._utils.ranks import Ranks
from rowdelta.cli import text
from rowdelta.cli.demo import ratings, sharded
from rowdelta.cli.demo.over_http import HttpServer
from rowdelta.cli.demo.recommender import RatingStream, Recommender
from rowdelta.cli.demo.server import PipeServer, digest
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
    with sharded.process_group() as ranks, _workspace(args.output, ranks) as folder:
        if min(len(stream), args.batch_size) < ranks.size:
            raise ArgumentError(f"a batch needs a rating for each of {ranks.size} ranks")
        return _Demo(args, stream, ranks, folder).run()


@contextlib.contextmanager
def _workspace(output: str | None, ranks: Ranks) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="rowdelta-") as temporary:
        folder = Path(ranks.gather(output or temporary)[0])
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

    def __init__(
        self, args: argparse.Namespace, stream: RatingStream, ranks: Ranks, folder: Path
    ) -> None:
        self.args, self.stream, self.ranks, self.folder = args, stream, ranks, folder
        self.losses = {"replica": 0.0, "frozen": 0.0}
        self.scored = self.evicted = self.publishes = 0
        self.seq = 0  # of the last publish
        self.server_report: dict[str, str] = {}
        self.server: PipeServer | HttpServer | None = None

    def run(self) -> int:
        model, program, log = self._new_model(), self.folder / "model.pt2", self.folder / "log"
        if self.ranks.rank == 0:
            example, _ = self.stream.batch(slice(0, 8))
            rowdelta.save(rowdelta.export(model, (example,)), program)
            self.server = HttpServer(log) if self.args.serve else PipeServer(log)
        try:
            trainer, optimizers = self._prepare(model)
            tracker = rowdelta.track(trainer)
            with rowdelta.Publisher(tracker, log, program=program, resume=True) as publisher:
                self.seq = publisher.publish()
                publisher.flush()
                first_rows, first_bytes = publisher.rows_published, publisher.bytes_published
                snapshot = _newest_snapshot(log)
                self._train(trainer, optimizers, tracker, publisher)
                publisher.close(publish=False)  # its full scan would hide a wrong delta
            self.server_report = {} if self.server is None else self.server.report()
            self.evicted = sum(self.ranks.gather(self.evicted))
            verdicts = self._check(trainer)
        finally:
            if self.server is not None:
                self.server.close()
        if self.ranks.rank == 0:
            shipped = publisher.rows_published - first_rows, publisher.bytes_published - first_bytes
            self._report(snapshot, shipped, verdicts)
        passed = self.ranks.gather(all(verdicts.values()))
        return 0 if all(passed) else 1

    def _new_model(self) -> Recommender:
        rows = self.args.managed_collision
        if rows is not None and rows < 2 * self.ranks.size:
            raise ArgumentError("--managed-collision needs at least two rows for each rank")
        return Recommender(self.stream.num_users, rows or self.stream.num_items, rows is not None)

    def _prepare(self, model: Recommender) -> tuple[nn.Module, list[torch.optim.Optimizer]]:
        """Return the model to train, and optimizers. Adagrad moves only the looked-up rows."""
        tables = [*model.users.parameters(), *model.items.parameters()]
        head = torch.optim.Adam(model.head.parameters(), lr=0.01)
        if self.ranks.size == 1:
            return model, [RowWiseAdagrad(tables, lr=0.05), head]
        if model.managed:  # an eviction resets optimizer state, which FBGEMM does on GPUs only
            apply_optimizer_in_backward(torch.optim.SGD, tables, {"lr": 5.0})
        else:
            apply_optimizer_in_backward(RowWiseAdagrad, tables, {"lr": 0.05})
        return sharded.shard(model), [head]

    def _train(
        self,
        trainer: nn.Module,
        optimizers: list[torch.optim.Optimizer],
        tracker: rowdelta.Tracker,
        publisher: rowdelta.Publisher,
    ) -> None:
        rank, size = self.ranks.rank, self.ranks.size
        batches = list(self.stream.slices(self.args.batch_size, size))
        is_watched = rank == 0 and sys.stderr.isatty()
        progress = tqdm(batches, "training", unit="step", disable=not is_watched)
        for step, events in enumerate(progress, 1):
            self._score(*self.stream.batch(events))
            features, labels = self.stream.batch(slice(events.start + rank, events.stop, size))
            trainer.zero_grad()
            logistic_loss(trainer(features), labels).backward()
            for optimizer in optimizers:
                optimizer.step()
            if step % self.args.publish_every == 0 or step == len(batches):
                self.seq = publisher.publish(metadata={"step": step})
                publisher.flush()  # only so that the losses are the same from run to run
                self.publishes += 1
                self.evicted += sum(len(r.evicted_rows) for r in tracker.get_raw_ids().values())

    def _score(self, features: KeyedJaggedTensor, labels: Tensor) -> None:
        """Have the server predict a batch that the trainer has not seen yet."""
        if self.server is not None:
            answer = self.server.ask(features, self.seq)
            for name in self.losses:
                loss = logistic_loss(torch.tensor(answer[name]), labels, reduction="sum")
                self.losses[name] += loss.item()
            self.scored += len(labels)

    def _check(self, trainer: nn.Module) -> dict[str, bool]:
        weights = sharded.whole_weights(trainer, self.ranks)
        features, _ = self.stream.batch(slice(-min(len(self.stream), 2048), None))
        with torch.no_grad():
            expected = trainer.eval()(features)
        if self.server is None:
            return {}
        answer = self.server.ask(features, self.seq, final=True)
        served = torch.tensor(answer["replica"])
        if self.ranks.size == 1:
            outputs_match = torch.equal(served, expected)
        else:  # sums run in another order, and each rank has its own row for unknown raw ids
            known = self._all_resident(features)
            outputs_match = torch.allclose(served[known], expected[known], atol=1e-4)
        same = answer["weights"] == {name: digest(weight) for name, weight in weights.items()}
        return {"weights": same, "outputs": outputs_match}

    def _all_resident(self, features: KeyedJaggedTensor) -> Tensor:
        """Return a mask of the examples whose raw ids all have a row."""
        known = torch.ones(features.stride(), dtype=torch.bool)
        if self.args.managed_collision is not None:
            model = self._new_model()
            rowdelta.Replica(model, self.folder / "log").sync()
            (raw_ids,) = (t for name, t in model.state_dict().items() if "raw_ids" in name)
            for name in ("item", "history"):
                example = torch.repeat_interleave(features[name].lengths())
                known[example[~torch.isin(features[name].values(), raw_ids)]] = False
        return known

    def _report(self, snapshot: Facts, shipped: tuple[int, int], verdicts: dict[str, bool]) -> None:
        """Print the report. ``shipped`` is the rows and bytes of all deltas."""
        stream, publishes, (rows, nbytes) = self.stream, self.publishes, shipped
        full_rows, full_bytes = publishes * snapshot["rows"], publishes * snapshot["bytes"]
        loss = {name: total / self.scored for name, total in self.losses.items()}
        kernel = backend.of(torch.device("cpu")).name.title()
        fewer_rows, fewer_bytes = full_rows / max(rows, 1), full_bytes / nbytes
        lines = {
            "data": f"{len(stream):,} ratings, {stream.num_users:,} users, "
            f"{stream.num_items:,} items",
            "trainer": f"{self.ranks.size} rank(s), capturing with {kernel}",
            "log": f"a snapshot of {text.size(snapshot['bytes'])}, then {publishes} deltas",
            "rows shipped": f"{rows:,} against {full_rows:,} in full copies ({fewer_rows:.1f}x)",
            "bytes shipped": f"{text.size(nbytes)} against {text.size(full_bytes)} "
            f"in full copies ({fewer_bytes:.1f}x)",
            "unseen-data loss": f"{loss['replica']:.4f} on the replica, "
            f"{loss['frozen']:.4f} on a frozen copy",
        }
        if (table_rows := self.args.managed_collision) is not None:
            lines["evictions"] = f"{self.evicted:,} from a table of {table_rows:,} rows"
        lines |= self.server_report
        lines["replica weights"] = "identical to the trainer's" if verdicts["weights"] else "DIFFER"
        lines["replica outputs"] = "match the trainer's" if verdicts["outputs"] else "DIFFER"
        print("\n".join(f"{name:<18}{value}" for name, value in lines.items()))
