"""What a server says of itself: in probes, in metrics and in its log."""

import functools
import multiprocessing
import os
import shutil
import tempfile

import pytest
import torch

import rowdelta
from rowdelta.log.storage.log import Log
from rowdelta.serve import supervisor
from rowdelta.serve.core.shared_status import SharedStatus
from tests.support.log_messages import logged
from tests.support.models.batches import FEATURES, kjt, random_bags
from tests.support.models.inference_requests import entry, send, sparse
from tests.support.models.recommenders import ITEM, Small
from tests.support.processes import wait_until
from tests.support.rollouts import Narrow, Squashed, trainer_of
from tests.support.serving import publish, running, scores_in

BAGS = random_bags(3)


def verdict(server):
    """Why it is not ready, or None, and whether it is failing. Both sources must agree."""
    status, reply = send(server.port, "/v2/health/ready")
    figures = server.metrics()
    assert figures["rowdelta_ready",] == (status == 200)
    return reply.get("error"), bool(figures["rowdelta_failing",])


def says(server, words):
    return words in send(server.port, "/v2/health/ready")[1].get("error", "")


def test_a_server_that_waits_says_for_what(tmp_path):
    log = tmp_path / "log"
    with running(log, "café ?", channel="stable") as server:
        wait_until(lambda: says(server, "no such path"))
        assert send(server.port, "/v2/health/live")[0] == 200
        assert send(server.port, "/v2/models/caf%C3%A9%20%3F/infer", {"inputs": []})[0] == 503
        assert verdict(server)[1] is True
        trainer_of(Small, log).publish()
        wait_until(lambda: says(server, "no channel 'stable'"))
        index = send(server.port, "/v2/repository/index", b"")[1]
        assert index[0]["state"] == "UNAVAILABLE" and "'stable'" in index[0]["reason"]
        rowdelta.promote(log, 1)
        assert verdict(server.wait_until_at(1)) == (None, False)
        labels = [key[1:] for key in server.metrics() if key[0] == "rowdelta_program_info"]
        assert labels == [("stable", Log.at(log).record(1).programs["default"].checksum, "")]


def test_an_empty_log_and_a_download_are_no_faults(tmp_path):
    with logged() as messages, running(tmp_path) as server:
        wait_until(lambda: says(server, "no commit yet"))
        assert verdict(server)[1] is False
        trainer_of(Small, tmp_path).publish()
        server.wait_until_at(1)
    assert any("not ready: downloading the weights: 0.0 of" in message for message in messages)


def test_metrics_and_log_through_a_rollout_and_a_rollback(tmp_path):
    trainer = trainer_of(Narrow, tmp_path)
    trainer.publish()
    with logged() as messages, running(tmp_path) as server:
        server.wait_until_at(1)
        metadata = {"step": 7, "eval": {"auc": 0.5}, "host": "a", "huge": 10**400, "é\n": 1}
        server.wait_until_at(trainer.publish(metadata=metadata))
        numbers = {k[1]: n for k, n in server.metrics().items() if k[0].endswith("_metadata")}
        assert numbers == {"step": 7, "eval.auc": 0.5, "é\n": 1}

        trainer = trainer_of(Small, tmp_path)
        server.wait_until_at(trainer.publish())
        assert torch.equal(scores_in(server.infer(sparse(BAGS))[1]), trainer.model(kjt(BAGS)))
        assert len(send(server.port, "/v2/models/model")[1]["inputs"]) == 2 * len(FEATURES)
        before = server.metrics()
        server.infer(sparse({"user": [[1]], "item": [[2, 3]], "history": [[77]]}))
        after = server.metrics()
        server.wait_until_at(trainer.publish())
        server.wait_until_at(rowdelta.rollback(tmp_path, 3))
        wait_until(lambda: "rollback" in messages[-1])

    assert (after["rowdelta_position",], after["rowdelta_lag_commits",]) == (3, 0)
    for key, growth in [
        (("rowdelta_ids_seen_total", "item", ITEM), 2),
        (("rowdelta_ids_out_of_range_total", "history", ITEM), 1),
        (("rowdelta_errors_total", "request"), 1),
        (("rowdelta_http_requests_total", "400"), 1),
        (("rowdelta_request_latency_seconds_count",), 1),
    ]:
        assert after[key] - before.get(key, 0) == growth, key
    for words in ["snapshot at seq 1", "program swap at seq 3", "with 400", "rollback to seq 3"]:
        assert sum(words in message for message in messages) == 1, (words, messages)
    assert not any("applied seq 2" in message or "applied seq 4" in message for message in messages)


class Ambiguous(Small):
    def forward(self, features):
        score = super().forward(features)
        return {"a.b": score, "a": {"b": -score}}


def test_a_program_that_cannot_be_presented_does_not_take_over(tmp_path):
    trainer_of(Small, tmp_path).publish()
    with running(tmp_path) as server:
        server.wait_until_at(1)
        trainer_of(Ambiguous, tmp_path).publish_as_is()
        wait_until(lambda: verdict(server) == (None, True))
        assert server.infer(sparse(BAGS))[1]["parameters"]["seq"] == 1
        server.wait_until_at(rowdelta.rollback(tmp_path, 1))
        wait_until(lambda: verdict(server) == (None, False))


def test_limits_are_those_of_the_program_that_runs_a_queued_request(tmp_path):
    publish(Narrow(), (kjt({"user": BAGS["user"]}),), tmp_path)
    inputs = sparse({"user": [[1]], "item": [[2] * 501], "history": [[]]})
    with running(tmp_path) as server:
        assert server.wait_until_at(1).infer(inputs)[0] == 200
        [(status, reply)] = server.together(
            [functools.partial(server.infer, inputs)],
            lambda: server.wait_until_at(trainer_of(Squashed, tmp_path).publish()),
        )
    assert status == 413 and "--max-ids" in reply["error"]


def test_the_routes_that_tritons_tools_call(tmp_path, monkeypatch):
    trainer_of(Small, tmp_path / "log").publish()
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with running(tmp_path / "log") as server:
        server.wait_until_at(1)
        shutil.rmtree(temporary)
        assert server.infer(sparse(BAGS))[0] == 200 and server.infer([entry("x", [])])[0] == 400
        config = send(server.port, "/v2/models/model/config")[1]
        assert config["output"] == [{"name": "output", "data_type": "TYPE_FP32", "dims": [-1, 1]}]
        (stats,) = send(server.port, "/v2/models/model/versions/1/stats")[1]["model_stats"]
        counts = [stats["inference_stats"][kind]["count"] for kind in ("success", "fail")]
        assert (stats["inference_count"], stats["execution_count"], counts) == (4, 1, [1, 1])
        index = send(server.port, "/v2/repository/index", {"ready": True})[1]
        assert index == [{"name": "model", "version": "1", "state": "READY"}]
        wait_until(temporary.exists)


def test_a_worker_that_keeps_dying_is_restarted_ever_later_and_ends_the_server(monkeypatch):
    def start(work, index):
        worker = multiprocessing.get_context("fork").Process(target=os._exit, args=(3,))
        worker.start()
        return worker

    monkeypatch.setattr(supervisor, "_start", start)
    monkeypatch.setattr(supervisor, "_FIRST_DELAY_SECONDS", 0.001)
    monkeypatch.setattr(supervisor, "_TICK_SECONDS", 0.001)
    status = SharedStatus(1)
    with logged() as messages, pytest.raises(rowdelta.RowDeltaError, match="5 deaths in a row"):
        supervisor.Supervisor(None, 1, status).run(should_stop=lambda: False)
    assert [message.split()[-2] for message in messages] == ["0.001", "0.002", "0.004", "0.008"]
    assert "has exited with 3" in messages[0] and status.restarts.value == 4
