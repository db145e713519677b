"""A write whose answer is lost counts once, and no commit rewrites a file."""

import collections
import contextlib
import http.server

import pytest

import rowdelta
from rowdelta.log.format.records import FLOOR, Commit
from rowdelta.log.storage import fencing
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import open_store
from tests.support.models.recommenders import Small
from tests.support.models.trainer import Trainer, synced
from tests.support.processes import wait_until
from tests.support.rollouts import program_of
from tests.support.stores import intercept, leave_failures_in_doubt, treat_as_long


@pytest.fixture(params=["client repeats", "fails", "fails, and so does a read", "lands late"])
def lose_answers(request, tmp_path, monkeypatch):
    """The first request to create each file, or to write each program, gets no answer."""
    fault, tried, late = request.param, set(), {}

    def write(call, name, *_):
        if name in late:  # just before the second request
            late.pop(name)()
        if name in tried or name.startswith("data/"):
            return call()
        tried.add(name)
        if fault == "lands late":
            late[name] = call
        else:
            call()
        if fault == "client repeats":
            return call()
        raise ConnectionResetError("no answer")

    def begin():
        intercept(monkeypatch, tmp_path, ["create", "write"], write)
        if fault == "fails, and so does a read":
            leave_failures_in_doubt(monkeypatch, tmp_path)

    return begin


def check_has(count, url, trainer):
    assert Log.at(url).listing().commits == list(range(1, count + 1))
    assert trainer.is_served_by(synced(url)) and not rowdelta.verify(url).problems


@pytest.mark.parametrize("is_long", [False, True])
def test_each_publish_commits_once(is_long, lose_answers, tmp_path, monkeypatch):
    if is_long:
        treat_as_long(monkeypatch)
    lose_answers()
    first = Trainer(tmp_path)
    assert first.publish(3) == 3
    resumed, restarted = first.restarted(tmp_path), Trainer(tmp_path)
    assert resumed.publish() == 4 and restarted.publish(2) == 6
    check_has(6, tmp_path, restarted)
    for fenced in (first, resumed):
        with pytest.raises(rowdelta.FencedError):
            fenced.publish()


@pytest.mark.parametrize("lose_answers", ["fails"], indirect=True)
def test_a_program_is_stored_once(lose_answers, tmp_path):
    lose_answers()
    (trainer := Trainer(tmp_path, program=program_of(Small))).publish()
    check_has(1, tmp_path, trainer)
    assert len(open_store(tmp_path).list("programs")) == 1


def test_a_rollback_commits_once(lose_answers, tmp_path):
    (trainer := Trainer(tmp_path)).publish(2)
    lose_answers()
    assert rowdelta.rollback(tmp_path, 1) == 3
    trainer.states[3] = trainer.states[1]
    check_has(3, tmp_path, trainer)


def test_of_two_writers_that_hear_nothing_one_wins(lose_answers, tmp_path):
    log, winners = Log.at(tmp_path), []
    rivals = [Commit("snapshot", run, 1, "model", [], time=0) for run in ("first", "second")]
    lose_answers()
    for commit in rivals * 2:
        with contextlib.suppress(ConnectionResetError):
            if log.try_create(commit):
                winners.append(commit)
    assert winners and all(winner == log.record(1) for winner in winners)


@pytest.mark.parametrize(
    ("answers", "error"),
    [
        ([200, 412], None),
        ([412], None),  # the client has repeated the first request
        ([200, 200], rowdelta.ArgumentError),
        ([400, 200, 412], None),
        ([400, 400], OSError),
        ([200, 400, 400], OSError),  # the file exists, but the server has not said that it minds
        ([200, 400, 200], rowdelta.ArgumentError),
        ([404], rowdelta.StreamError),
    ],
)
def test_only_a_refusal_proves_that_a_server_fences(answers, error, serve_http):
    pytest.importorskip("s3fs")
    answers = list(answers)

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(answers.pop(0))

        def answer(self, status=200):
            body = b"<Error><Code>NoSuchBucket</Code></Error>" if status == 404 else b""
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_DELETE = answer

    options = {"endpoint_url": f"http://{serve_http(Handler)}", "key": "x", "secret": "x"}
    with pytest.raises(error) if error else contextlib.nullcontext():
        fencing.check_server(open_store("s3://bucket/log", options))
    assert answers == []


def test_no_name_is_written_twice(tmp_path, monkeypatch):
    """GCS and R2 take one write a second to a name."""
    trainer, names = Trainer(tmp_path, snapshot_every=8, keep_snapshots=1), collections.Counter()

    def count(call, name, *_):
        names[name] += 1
        call()

    intercept(monkeypatch, tmp_path, ["create", "write"], count)
    trainer.publish(20)
    rowdelta.rollback(tmp_path, 19)
    assert {name for name in names if names[name] > 1 and not name.endswith(".probe")} == set()
    assert len(names) > 40


def test_a_burst_of_snapshots_does_not_rewrite_the_floor_for_each(tmp_path, monkeypatch):
    monkeypatch.setattr("rowdelta.publisher.commit.checkpointer._PRUNE_INTERVAL_SECONDS", 1e9)
    (trainer := Trainer(tmp_path, keep_snapshots=1)).publish(2)
    rowdelta.promote(tmp_path, 1)
    floors = []

    def write_slowly(write, name, *parts):
        if name == FLOOR:
            floors.append(int(parts[0]))
            wait_until(lambda: trainer.publisher.metrics().position.seq == 8)
            wait_until(lambda: trainer.publisher.metrics().lag == 0)
        write()

    intercept(monkeypatch, tmp_path, ["write"], write_slowly)
    for _ in range(6):
        trainer.publisher.publish(snapshot=True)
    trainer.publisher.flush()
    assert len(floors) <= 2 and floors[-1] == 8
    assert Log.at(tmp_path).listing().commits == [1, 8]
