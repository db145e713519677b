"""Trainers that can be made afresh and restored, to compare with one that was never stopped."""

import warnings

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor

import rowdelta
from tests.support.models.batches import kjt, random_bags
from tests.support.models.recommenders import Small


class Position:
    """A data loader's place in its stream."""

    def __init__(self, start=0):
        self.next = start

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, saved):
        self.next = saved["next"]


class Run:
    """A model, its optimizers and a stream of batches. ``extras`` also step, as schedulers do."""

    def __init__(self, model, optimizer, batch=None, **extras):
        rank = dist.get_rank() if dist.is_initialized() else 0
        self.model, self.optimizer, self.extras = model, optimizer, extras
        self.batch = batch or (lambda number: kjt(random_bags(number)))
        self.loader = Position(1000 * rank)
        self.objects = {"optimizer": optimizer, "loader": self.loader, **extras}
        self.outputs = []

    def train(self, steps=1):
        for _ in range(steps):
            batch = self.batch(self.loader.next)
            self.loader.next += 1

            def closure(batch=batch):
                self.optimizer.zero_grad()
                output = self.model(batch)
                self.outputs.append(output.detach().clone())
                loss = (output - 1).square().mean()
                loss.backward()
                return loss

            if isinstance(self.optimizer, torch.optim.LBFGS):
                self.optimizer.step(closure)
            else:
                closure()
                self.optimizer.step()
            for extra in self.extras.values():
                if hasattr(extra, "step"):
                    extra.step()

    def publisher(self, url, **options):
        tracker = rowdelta.tracker_of(self.model) or rowdelta.track(self.model)
        options = {"training_state": self.objects, "resume": True, "backoff": 0, **options}
        return rowdelta.Publisher(tracker, url, **options)

    def publish_steps(self, url, steps, **options):
        """Publish before the first step, while the optimizer may have no state, and after each."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*each delta holds", rowdelta.RowDeltaWarning)
            with self.publisher(url, **options) as publisher:
                publisher.publish(metadata={"next": self.loader.next})
                for _ in range(steps):
                    self.train()
                    publisher.publish(metadata={"next": self.loader.next})
        return publisher

    def restore(self, url, **options):
        return rowdelta.restore(self.model, url, training_state=self.objects, **options)

    def local_state(self):
        """Copies of this rank's weights, by way of the model's own ``state_dict``."""
        return plain(self.model.state_dict())


def adagrad_run(model=None, **extras):
    model = model or Small()
    return Run(model, torch.optim.Adagrad(model.parameters(), 0.1), **extras)


def plain(value):
    """Nested state with its tensors as lists, for ``==``."""
    if isinstance(value, ShardedTensor):
        return [plain(shard.tensor) for shard in value.local_shards()]
    if isinstance(value, torch.Tensor):
        return value.dtype, value.detach().cpu().to_dense().tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def everything(run):
    return run.local_state(), plain({k: value.state_dict() for k, value in run.objects.items()})


def check_goes_on_alike(never_stopped, restored, steps=3):
    """Both take the same further steps, which must move the weights, and agree in every bit."""
    before = never_stopped.local_state()
    assert restored.local_state() == before
    for run in (never_stopped, restored):
        run.outputs.clear()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*each delta holds", rowdelta.RowDeltaWarning)
            run.train(steps)
    assert plain(restored.outputs) == plain(never_stopped.outputs)
    assert restored.local_state() == never_stopped.local_state() != before


def check_restores(make, url, steps=4, **options):
    """Train one run of ``make``, and restore another, which starts with other weights."""
    (first := make()).publish_steps(url, steps, **options)
    second = make()
    assert second.restore(url).metadata == {"next": first.loader.next % 1000}
    check_goes_on_alike(first, second)
    assert not rowdelta.verify(url).problems
    return first, second


def state_rows(url, seq):
    """The number of rows that a commit has of each table of its training state."""
    commit = rowdelta.inspect(url, seq=seq)["commits"][0]
    return {name: part["rows"] for name, part in commit["training_state"]["tables"].items()}
