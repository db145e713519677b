"""What a model reads outside its weights reaches replicas, or an error names it."""

import collections
import dataclasses
import functools
import math
import re
import types

import pytest
import torch
from torch import nn

import rowdelta
from tests.support.models.batches import one
from tests.support.models.rankers import Ranker, ids, opened, publish, publisher_of, step
from tests.support.models.recommenders import USER, Small
from tests.support.models.trainer import synced


@dataclasses.dataclass
class Config:
    gain: float = 1.0
    learning_rate: float = 0.1

    def current(self):
        return self.gain


class Metric(nn.Module):
    total = 0

    def __hash__(self):  # as in torchmetrics
        return hash((id(self), self.total is None))


class Tempered(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.register_buffer("temperature", torch.ones(1), persistent=False)
        self.register_buffer("last_rows", torch.ones(1), persistent=False)
        self.scale, self.bias, self.is_squashed = 1.0, torch.zeros(8), False
        self.masks, self.limits, self.config = [torch.ones(8)], {"high": 9.0}, Config()
        self.more = types.SimpleNamespace(offset=0.0)
        self.calls, self.epoch, self.width, self.mean = 0, 0, 0, None
        self.dropout, self.leaky, self.metric = nn.Dropout(0.5), nn.LeakyReLU(0.1), Metric()
        self.register_buffer("prior", None, persistent=False)
        self.recent, self.schedule = collections.deque([1.0], maxlen=3), Config()
        self.warm_up, self.whole = self.schedule.current, Config()
        self.squash = functools.partial(nn.functional.softplus, beta=1.0)

    @property
    def half_scale(self):
        return self.scale / 2

    def forward(self, rows):
        self.calls += 1
        self.width = rows.shape[1]
        if self.training:
            self.last_rows = rows.detach() * self.epoch
        mean = self.width if self.mean is None else self.mean
        rows = self.leaky(rows if self.prior is None else rows + self.prior) * sum(self.recent)
        rows = self.squash(rows) * self.warm_up() * dataclasses.asdict(self.whole)["gain"]
        rows = (self.dropout(rows) * self.half_scale + self.bias + self.shift) / self.temperature
        rows = (rows * self.masks[0] + mean + self.more.offset).clamp(max=self.limits["high"])
        return self.config.gain * (rows.tanh() if self.is_squashed else rows)


CHANGES = {
    "middle.temperature": lambda m: m.middle.temperature.data.mul_(2),
    "middle.bias": lambda m: setattr(m.middle, "bias", torch.ones(8)),
    "middle.scale": lambda m: setattr(m.middle, "scale", 2.0),
    "middle.shift": lambda m: setattr(m.middle, "shift", 2.0),
    "middle.is_squashed": lambda m: setattr(m.middle, "is_squashed", True),
    "middle.masks.0": lambda m: m.middle.masks[0].zero_(),
    "middle.limits.high": lambda m: m.middle.limits.update(high=0.0),
    "middle.config.gain": lambda m: setattr(m.middle.config, "gain", 2.0),
    "middle.more.offset": lambda m: setattr(m.middle.more, "offset", 2.0),
    "middle.mean": lambda m: setattr(m.middle, "mean", torch.ones(8)),
    "middle.prior": lambda m: setattr(m.middle, "prior", torch.ones(8)),
    "middle.leaky.negative_slope": lambda m: setattr(m.middle.leaky, "negative_slope", 0.9),
    "middle.recent": lambda m: m.middle.recent.append(3.0),
    "middle.warm_up.__self__.gain": lambda m: setattr(m.middle.schedule, "gain", 2.0),
    "middle.whole.gain": lambda m: setattr(m.middle.whole, "gain", 2.0),
    "middle.squash": lambda m: m.middle.squash.keywords.update(beta=2.0),
    "items.max_norm": lambda m: setattr(m.items, "max_norm", 0.1),
}


def naming(name):
    return re.escape(repr(name))


@pytest.fixture
def saved(tmp_path):
    rowdelta.save(rowdelta.export(Ranker(Tempered()), (ids(),)), tmp_path / "model.pt2")
    return tmp_path / "model.pt2"


@pytest.mark.parametrize("as_file", [False, True])
def test_a_change_of_what_the_program_has_built_in_is_refused(as_file, saved, tmp_path):
    program = saved if as_file else rowdelta.export(Ranker(Tempered()), (ids(),))
    for name, change in CHANGES.items():
        model, log = Ranker(Tempered()), tmp_path / name
        publisher = publisher_of(model, log, program=program)
        publisher.publish()
        change(model)
        with pytest.raises(rowdelta.ExportError, match=naming(name)):
            publisher.close()
        with pytest.raises(rowdelta.ExportError, match=naming(name)):  # as after a restart
            publisher_of(model, log, program=program)
        with pytest.raises(rowdelta.ExportError, match=naming(name)):
            publish(model, log, inherit_programs=True)
        assert rowdelta.inspect(log)["head"] == 1


def test_what_no_output_depends_on_may_change(saved, tmp_path):
    model = Ranker(Tempered())
    with publisher_of(model, tmp_path / "log", program=saved) as publisher:
        for epoch in range(3):
            model.middle.epoch, model.middle.dropout.p = epoch, 0.1 * epoch
            model.middle.config.learning_rate /= 2
            model.middle.metric.total += 1
            step(model)
            publisher.publish()
    for replica in (opened(tmp_path / "log"), synced(tmp_path / "log", rowdelta.load(saved))):
        torch.testing.assert_close(replica(ids()), model.eval()(ids()))


def test_a_change_can_be_allowed_by_name(saved, tmp_path):
    model = Ranker(Tempered())
    model.middle.limits["unread"] = 1
    assert publish(model, tmp_path / "log", program=saved, allow_changed=["middle.limits"]) == 1
    (model := Ranker(Tempered())).middle.limits["high"] = 1
    assert (
        publish(model, tmp_path / "one", program=saved, allow_changed=["middle.limits.high"]) == 1
    )


def test_allowed_changes_are_a_list_of_names(tmp_path):
    for given in ("middle.scale", [""], torch.tensor(1)):
        with pytest.raises(rowdelta.ArgumentError, match="allow_changed must be a list of names"):
            publisher_of(Ranker(), tmp_path, allow_changed=given)


class Cached(nn.Linear):
    """It keeps a product for eval mode, and has a number that follows the mode."""

    def __init__(self):
        super().__init__(8, 8)
        self.product, self.noise, self.scale = None, 0.1, 1.0

    def train(self, mode=True):
        self.product, self.noise = None, 0.1 * mode
        return super().train(mode)

    def forward(self, rows):
        if self.training or self.product is None:
            self.product = self.weight @ self.weight
        return rows @ self.product * self.scale + self.noise


def test_a_model_with_a_train_of_its_own(tmp_path):
    model, log = Ranker(Cached()), tmp_path / "log"
    program = rowdelta.export(Ranker(Cached()), (ids(),))
    replicas = [rowdelta.Replica(t, log) for t in (Ranker(Cached()), rowdelta.load(program))]
    with publisher_of(model, log) as publisher:
        for _ in range(3):
            step(model.train())
            publisher.publish(), publisher.flush()
            for replica in replicas:
                replica.sync()
                torch.testing.assert_close(replica(ids()), model.eval()(ids()))
        model.middle.scale = 2.0
        publisher.publish()
    with pytest.raises(rowdelta.DeltaError, match=naming("middle.scale")):
        replicas[1].sync()


@pytest.mark.parametrize(
    "name", ["temperature", "scale", "shift", "limits.high", "config.gain", "leaky.negative_slope"]
)
def test_a_replica_that_brings_its_own_program_stops(name, saved, tmp_path):
    name = f"middle.{name}"
    model, replica = Ranker(Tempered()), rowdelta.Replica(rowdelta.load(saved), tmp_path / "log")
    with publisher_of(model, tmp_path / "log") as publisher:
        publisher.publish()
        expected = model.eval()(ids())
        CHANGES[name](model)
        publisher.publish()
    with pytest.raises(rowdelta.DeltaError, match=naming(name)):
        replica.sync()
    torch.testing.assert_close(replica(ids()), expected)


@pytest.mark.parametrize("name", ["middle.temperature", "middle.scale"])
def test_a_program_that_does_not_say_what_it_read_may_have_read_anything(name, tmp_path):
    model = Ranker(Tempered()).eval()
    model(ids())
    rowdelta.track(model)
    with publisher_of(model, tmp_path, program=torch.export.export(model, (ids(),))) as publisher:
        publisher.publish()
        CHANGES[name](model)
        with pytest.raises(rowdelta.ExportError, match=naming(name)):
            publisher.publish()


def test_a_large_constant_is_hashed_once_torch_reveals_a_write_and_at_the_end(tmp_path):
    class Lookup(nn.Module):
        def forward(self, rows):
            return rows + self.matrix.sum(0)

    model = Ranker(Lookup())
    model.middle.register_buffer("matrix", torch.ones(10_000, 8), persistent=False)
    publisher = publisher_of(model, tmp_path, program=rowdelta.export(model, (ids(),)))
    publisher.publish()
    model.middle.matrix[7] = 2
    with pytest.raises(rowdelta.ExportError, match=naming("middle.matrix")):
        publisher.publish()
    model.middle.matrix[7] = 1
    assert publisher.publish() == 2
    model.middle.matrix.data[7] = 2
    with pytest.raises(rowdelta.ExportError, match=naming("middle.matrix")):
        publisher.close()


@pytest.mark.parametrize(("setting", "value"), [("mode", "mean"), ("padding_idx", 3)])
def test_a_table_that_pools_in_another_way(setting, value, tmp_path):
    model = Small()
    rowdelta.track(model)
    stale = rowdelta.export(model, (one([1, 2], [3], [4]),))
    with publisher_of(model, tmp_path / "before") as publisher:
        publisher.publish()
        setattr(model.get_submodule(USER), setting, value)
        with pytest.raises(rowdelta.TrackingError, match=f"{USER}.*mode or padding_idx"):
            publisher.publish()
    with pytest.raises(rowdelta.RowDeltaError, match=USER):
        publish(model, tmp_path / "after", program=stale)

    publish(model, tmp_path / "after", program=rowdelta.export(model, (one([1, 2], [3], [4]),)))
    assert torch.allclose(opened(tmp_path / "after")(one([3, 5])), model(one([3, 5])), atol=1e-6)
    for target in (Small(), rowdelta.load(stale)):
        with pytest.raises(rowdelta.DeltaError, match=USER):
            synced(tmp_path / "after", target)


class Calibrated(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = {"scale": 1.0}

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state

    def forward(self, rows):
        return rows * self.state["scale"]


def test_extra_state_reaches_every_kind_of_reader(tmp_path):
    model, heard = Ranker(Calibrated()), []
    rest = {1: (None, True, "é", b"\xff", -math.inf, 2**70), "list": [{"dict": "tensor"}]}
    with publisher_of(model, tmp_path, snapshot_every=2, keep_snapshots=None) as publisher:
        for scale in (2.0, 3.0, 4.0):
            model.middle.state = {"scale": scale}
            publisher.publish()
        model.middle.state = {"scale": torch.tensor(5.0, device="cpu"), **rest}  # close sends it
    fed, direct = Ranker(Calibrated()), Ranker(Calibrated())
    for delta in rowdelta.read_log(tmp_path):
        rowdelta.apply_delta(fed, delta)
    rowdelta.apply_delta(direct, rowdelta.tracker_of(model).get_delta())
    nested = nn.ModuleDict({"ranker": Ranker(Calibrated())})
    replica = synced(tmp_path, nested, rename={"": "ranker."}, on_commit=heard.append)
    for served in (fed, direct, nested["ranker"]):
        assert served.middle.state == model.middle.state
    assert heard[-1].extra_state == {"ranker.middle": model.middle.state}

    assert replica.sync(to=3) == 3 and nested["ranker"].middle.state == {"scale": 4.0}
    assert rowdelta.rollback(tmp_path, 2) == replica.sync()
    assert nested["ranker"].middle.state == {"scale": 3.0}


@pytest.mark.parametrize(
    ("state", "reason"),
    [(Config(), "holds a Config"), (bytes(1 << 20), "over 1,048,576 bytes")],
    ids=["object", "large"],
)
def test_extra_state_that_no_log_can_hold_is_refused(state, reason, tmp_path):
    model = Ranker(Calibrated())
    model.middle.state = state
    with pytest.raises(rowdelta.TrackingError, match=f"'middle'.*{reason}"):
        publish(model, tmp_path)
