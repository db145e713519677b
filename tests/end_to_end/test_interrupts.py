"""An exception at any line loses no row, leaves no lock held, and shows no part of a commit."""

import copy
import itertools
import os
import threading
import uuid

import pytest
import torch
from torch import nn

import rowdelta
from rowdelta.log.storage.log import Log
from rowdelta.model.storage import access
from tests.support.interrupts import in_another_thread, interrupted, step_of_a_variant
from tests.support.models import collisions
from tests.support.oracles import same_state, state
from tests.support.stores import intercept, leave_failures_in_doubt
from tests.support.streaming import Recorder, streamer

pytestmark = pytest.mark.host_only("the sweeps take minutes")

# Two visits of each line reach both tables. ROWDELTA_TEST_VISITS=inf tries every one, in minutes.
VISITS = float(os.environ.get("ROWDELTA_TEST_VISITS", 2))
SOME = 1 if "ROWDELTA_TEST_VISITS" in os.environ else 7  # the step of the longest sweeps


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4().hex}"


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Embedding(6, 2), nn.Embedding(6, 2)
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, ids):
        return (self.a(ids) + self.b(ids) + self.bias).sum()


class Job:
    """A trainer, and a replica that follows it."""

    def __init__(self, url, mode="id_only", **options):
        self.url, self.model = url, Tiny()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.tracker = rowdelta.track(self.model, mode, consumers=[])
        self.options = {"keep_snapshots": 1, "snapshot_every": 20, "retries": 0} | options
        self.replica = rowdelta.Replica(Tiny(), url)
        self.restart()

    def restart(self):
        self.publisher = rowdelta.Publisher(self.tracker, self.url, **self.options)

    def train(self):
        before = state(self.model)
        self.optimizer.zero_grad()
        self.model(torch.randint(6, (2,))).backward()
        self.optimizer.step()
        assert not same_state(self.model, before)

    def publish(self):
        self.publisher.publish(full=True)
        self.publisher.flush()

    def check(self, interrupt):
        """The other thread would hang on a lock that this one has kept."""
        in_another_thread(self.publish)
        self.replica.sync()
        assert same_state(self.replica.target, self.model), interrupt
        assert self.replica.audit() == [], interrupt


def each_line(prepare, call, check, least, visits=VISITS, distinct=True, step=1):
    """``least`` guards against a call that ends before it has done anything."""
    for line in itertools.count(0, step):
        prepare()
        interrupt, _ = interrupted(call, line, visits, distinct)
        check(interrupt)
        if interrupt is None:
            assert line >= least
            return


@pytest.fixture(autouse=True)
def no_second_chance(monkeypatch):
    """A row that a publish has lost must not be rescued by the search for unseen writes."""
    monkeypatch.setattr(
        rowdelta.Publisher, "_warn_of_untracked_writes", lambda _, unseen: assert_empty(unseen)
    )


@pytest.fixture
def as_in_a_long_log(monkeypatch):
    monkeypatch.setattr("rowdelta.log.storage.log.SHORT_LOG_SEQS", 0)


def assert_empty(unseen):
    assert not unseen


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, {}),
        ({"mode": "embedding", "top_percentage": 0.5}, {}),
        ({"snapshot_every": 1, "wire": "int8"}, {}),
        ({}, {"snapshot": True}),
    ],
    ids=["delta", "top-k", "checkpoint", "snapshot"],
)
def test_publish(options, arguments, url, is_thorough):
    job = Job(url, **options)
    job.publish()
    step = step_of_a_variant(is_thorough) if options or arguments else 1
    each_line(job.train, lambda: job.publisher.publish(**arguments), job.check, 150, step=step)
    assert not rowdelta.verify(url).problems


def test_the_first_publish_of_a_restart(url, is_thorough):
    job = Job(url)
    job.publish()

    def restart():
        job.publisher.close()
        job.restart()
        job.train()

    step = step_of_a_variant(is_thorough)
    each_line(restart, lambda: job.publisher.publish(), job.check, 150, step=step)


def test_the_first_publish_of_a_resume(url, as_in_a_long_log):
    job = Job(url, resume=True, snapshot_every=8)
    job.publish()

    def restart():
        job.publisher.close()
        job.train()  # which the next publisher's consumer does not see
        job.restart()

    def check(interrupt):
        job.check(interrupt)
        assert job.replica.position.run_id[:16] == line, interrupt  # there has been no snapshot

    line = Log.at(url).record(1).run_id[:16]
    each_line(restart, lambda: job.publisher.publish(), check, 150, VISITS - 1, step=SOME)
    assert not rowdelta.verify(url).problems


def test_the_publish_that_recovers_from_a_failure(url, monkeypatch, as_in_a_long_log, is_thorough):
    job, is_down = Job(url), threading.Event()
    job.publish()

    def land_but_fail(create, *_):
        create()
        if is_down.is_set():
            raise OSError("down")

    def fail():
        job.train()
        is_down.set()
        with pytest.raises(rowdelta.StreamError):
            for _ in range(2):
                job.publisher.publish()
                job.train()
            job.publisher.flush()
        is_down.clear()

    intercept(monkeypatch, url, ["create"], land_but_fail)
    leave_failures_in_doubt(monkeypatch, url)
    step = step_of_a_variant(is_thorough)
    each_line(fail, job.publisher.publish, job.check, 150, VISITS - 1, step=step)


@pytest.mark.parametrize("method", ["flush", "close", "audit"])
def test_the_other_calls_of_a_publisher(method, url, is_thorough):
    job = Job(url)

    def prepare():
        job.publish()
        job.train()
        job.publisher.publish()

    def check(interrupt):
        in_another_thread(job.publisher.close)
        job.replica.sync()
        assert same_state(job.replica.target, job.model), interrupt
        assert job.tracker.nbytes == idle
        job.restart()

    job.publisher.close()
    idle = job.tracker.nbytes
    job.restart()
    is_long = method == "audit"
    step = SOME if method == "close" and not is_thorough else 1  # most of it is a publish

    def call():
        getattr(job.publisher, method)()

    each_line(prepare, call, check, 20, VISITS - 1, is_long, step)


def test_a_streamer(url):
    sink, ids = Recorder(), itertools.count()

    def put_and_flush():
        stream.put("a", rowdelta.TableRows(torch.tensor([next(ids)]), torch.ones(1, 1)))
        stream.flush()

    def check(_):
        count = len(sink.calls)
        in_another_thread(put_and_flush)
        assert len(sink.calls) > count and stream.queued_bytes == 0

    with streamer(sink, max_queue_bytes=1) as stream:
        each_line(lambda: None, put_and_flush, check, 50, distinct=False)
    written = [int(rows.ids) for _, rows in sink.calls]
    assert written == sorted(set(written))


def served_state(replica):
    with replica.pinned() as model:
        return state(model)


@pytest.mark.parametrize("kind", ["delta", "snapshot", "repair"])
def test_sync(kind, url, is_thorough):
    job = Job(url, snapshot_every=10)
    job.check(None)
    job.train()
    job.check(None)
    states = []

    def prepare():
        if kind == "repair":
            job.replica.target.a.weight.data[0] += 1
            assert job.replica.audit() == ["a"]
        else:
            job.train()
            job.publisher.publish(snapshot=kind == "snapshot")
            job.publisher.flush()
        states[:] = [state(job.replica.target), state(job.model)]

    def check(interrupt):
        served = in_another_thread(lambda: served_state(job.replica))
        assert any(same_state(served, published) for published in states), interrupt
        assert not torch.is_inference_mode_enabled()
        in_another_thread(job.replica.sync)
        assert same_state(job.replica.target, job.model), interrupt

    step = 1 if kind == "delta" else step_of_a_variant(is_thorough)
    each_line(prepare, job.replica.sync, check, 150, step=step)


def test_the_swap_of_an_opened_replica(url):
    job = Job(url, program=rowdelta.export(Tiny(), (torch.tensor([1, 2]),)))
    job.publish()
    heard, states = [], []
    replica = rowdelta.Replica.open(url, on_commit=heard.append)

    def prepare():
        job.train()
        job.publisher.publish(snapshot=True)
        job.publisher.flush()
        states[:] = [served_state(replica), state(job.model)]

    def check(interrupt):
        served = in_another_thread(lambda: served_state(replica))
        assert any(same_state(served, published) for published in states), interrupt
        assert in_another_thread(replica.sync) == heard[-1].position.seq, interrupt
        assert torch.equal(replica(torch.arange(6)), job.model(torch.arange(6))), interrupt

    each_line(prepare, replica.sync, check, 150, visits=1, step=SOME)


@pytest.mark.parametrize("way", ["call", "pinned", "audit"])
def test_a_request(way, url):
    job = Job(url)
    job.check(None)
    calls = {
        "call": lambda: job.replica(torch.tensor([1])),
        "pinned": lambda: served_state(job.replica),
        "audit": job.replica.audit,
    }
    for line in itertools.count():
        interrupt, _ = interrupted(calls[way], line, VISITS, distinct=way == "audit")
        if interrupt is None:
            break
        del interrupt, _  # inside contextlib, its frames hold the block open
        job.train()
        job.publish()
        in_another_thread(job.replica.sync)
        assert same_state(job.replica.target, job.model)
    assert line > 10


def test_apply_delta_with_an_id_map():
    model, before = collisions.Managed(), collisions.Managed().eval()
    before.load_state_dict(model.state_dict())
    tracker = rowdelta.track(model)
    for step in range(4):
        model(collisions.features(collisions.traffic(step)))
    delta, after, targets = tracker.get_delta(), copy.deepcopy(before), []
    rowdelta.apply_delta(after, delta)
    assert not same_state(after, before)

    def check(interrupt):
        assert same_state(targets[-1], before) or same_state(targets[-1], after), interrupt

    def prepare():
        targets[:] = [copy.deepcopy(before)]

    each_line(prepare, lambda: rowdelta.apply_delta(targets[-1], delta), check, 100, distinct=False)


def test_a_write_that_keeps_failing_stops_requests_until_it_is_repaired(url, monkeypatch):
    job, write = Job(url), access.write
    job.check(None)
    job.train()
    job.publish()

    def fail_on_the_second_table(parts):
        write(parts[:1])
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(access, "write", fail_on_the_second_table)
        job.replica.sync()
    assert not job.replica.status.ready and job.replica.status.last_error
    with pytest.raises(rowdelta.StreamError, match="part of a commit"):
        job.replica(torch.tensor([1]))
    job.replica.sync()
    assert same_state(served_state(job.replica), job.model)
