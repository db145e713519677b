"""The figures of a Replica and a Publisher, from Python and through prometheus-client."""

import threading

import pytest
import torch
from prometheus_client import CollectorRegistry, generate_latest
from torch import nn

import rowdelta
from rowdelta.serve import Collector
from tests.support.models.batches import one
from tests.support.models.inference_requests import samples
from tests.support.models.recommenders import ITEM, USER, Small
from tests.support.models.trainer import Trainer, synced
from tests.support.processes import wait_until


def scraped(source):
    registry = CollectorRegistry()
    registry.register(Collector(source))
    return samples(generate_latest(registry))


def test_both_ends_count_the_same_commits(tmp_path):
    trainer, target = Trainer(tmp_path), Small()
    assert trainer.publisher.metrics().position is None and scraped(trainer.publisher)
    rowdelta.track(target)
    replica = rowdelta.Replica(target, tmp_path)
    assert scraped(replica)["rowdelta_ready",] == 0
    for _ in range(3):
        trainer.publish()
        replica.sync()
    replica(one(user=[1, 2], history=[3]))
    with pytest.raises((RuntimeError, IndexError)):
        replica(one(item=[50]))
    with pytest.raises(rowdelta.ArgumentError):
        replica.sync(to=9)
    with pytest.raises(rowdelta.ArgumentError):
        trainer.publisher.publish(metadata=[])

    commits = rowdelta.inspect(tmp_path)["commits"]
    totals = 3, sum(each["rows"] for each in commits), sum(each["bytes"] for each in commits)
    sent, got = trainer.publisher.metrics(), replica.metrics()
    assert (sent.commits_published, sent.rows_published, sent.bytes_published) == totals
    assert (got.commits_applied, got.rows_applied, got.bytes_applied) == totals
    assert (sent.position, sent.lag, sent.is_failing) == (replica.position, 0, False)
    assert (sent.publishes.count, sent.publish_errors, sent.queued_bytes) == (4, 1, 0)
    assert (got.requests.count, got.request_errors, got.sync_errors, got.is_failing) == (
        2,
        1,
        1,
        True,
    )
    assert got.features[USER] == {"user": (2, 0)} and got.features[ITEM]["item"] == (1, 1)

    figures = scraped(replica) | scraped(trainer.publisher)
    assert all(name.startswith("rowdelta_") for name, *_ in figures)
    assert figures["rowdelta_position",] == figures["rowdelta_publisher_position",] == 3
    assert figures["rowdelta_rows_applied_total",] == figures["rowdelta_publisher_rows_total",]
    assert figures["rowdelta_request_latency_seconds_bucket", "+Inf"] == 2
    assert figures["rowdelta_ids_out_of_range_total", "item", ITEM] == 1


def test_a_request_that_waits_for_a_commit_counts_the_wait(tmp_path):
    Trainer(tmp_path).publish()
    replica = synced(tmp_path)
    request = threading.Thread(target=replica, args=(one(),))

    def hold_the_lock():
        request.start()
        wait_until(lambda: replica._request_lock._changed._waiters)

    replica._request_lock.write(hold_the_lock)
    request.join()
    figures = replica.metrics()
    assert 0 < figures.lock_wait_seconds < figures.requests.seconds and figures.features == {}


def test_names_stay_text(tmp_path):
    odd = 'a"} 1\n# HELP \\ é'
    model = nn.ModuleDict({odd: nn.Embedding(5, 2)})
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        model[odd](torch.tensor([1, 2]))
        seen = {key: n for key, n in scraped(publisher).items() if "ids_seen" in key[0]}
    assert [(key[2], n) for key, n in seen.items()] == [(odd, 2)]
    with pytest.raises(rowdelta.ArgumentError, match="a Replica or a Publisher"):
        Collector(model)
