"""An exception at any line of a publish loses no state, and a restore can be repeated after one."""

import itertools
import uuid

import pytest
import torch
from torch import nn

import rowdelta
from tests.support.interrupts import in_another_thread, interrupted, step_of_a_variant
from tests.support.models.restarts import Run, everything
from tests.support.models.trainer import treat_as_large

pytestmark = pytest.mark.host_only("the sweeps take minutes")


class Counts:
    """It is a table of state at every other step, so tables keep coming and going."""

    def __init__(self):
        self.tensor = torch.zeros(40)

    def step(self):
        self.tensor = torch.rand(81 - len(self.tensor))

    def state_dict(self):
        return {"tensor": self.tensor}

    def load_state_dict(self, saved):
        self.tensor = saved["tensor"]


def new_run():
    model = nn.Embedding(40, 2)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    return Run(model, optimizer, lambda n: torch.tensor([n % 30, 7 * n % 30]), counts=Counts())


@pytest.mark.parametrize("resumes", [False, True])
def test_publish(resumes, is_thorough, monkeypatch):
    treat_as_large(monkeypatch)
    url, run, restored = f"memory://{uuid.uuid4().hex}", new_run(), new_run()
    publisher = run.publisher(url, snapshot_every=10, keep_snapshots=1)
    publisher.publish()
    for line in itertools.count(0, step_of_a_variant(is_thorough) * (5 if resumes else 1)):
        if resumes:
            publisher.close(publish=False)
            publisher = run.publisher(url, snapshot_every=10, keep_snapshots=1)
        run.train()
        run.optimizer.state[run.model.weight]["sum"][30 + line % 10] += 1  # it has no gradient
        interrupt, _ = interrupted(publisher.publish, line, visits=2, distinct=True)
        in_another_thread(lambda publisher=publisher: (publisher.publish(), publisher.flush()))
        restored.restore(url)
        assert everything(restored) == everything(run), interrupt
        if interrupt is None:
            break
    publisher.close()
    assert line > 200 and not rowdelta.verify(url).problems


@pytest.mark.slow
def test_restore():
    url = f"memory://{uuid.uuid4().hex}"
    (run := new_run()).publish_steps(url, 2)
    for line in itertools.count():
        restored = new_run()
        interrupt, _ = interrupted(lambda r=restored: r.restore(url), line, visits=1, distinct=True)
        in_another_thread(lambda r=restored: r.restore(url))
        assert everything(restored) == everything(run), interrupt
        if interrupt is None:
            break
    assert line > 100
