"""URLs, TLS and passwords, ``rowdelta follow``, and the server on a row store."""

import shutil
import subprocess
import sys
import traceback
import types

import pytest
import torch

import rowdelta
import valkey_nodes
from tests.support import serving
from tests.support.models.batches import kjt, random_bags
from tests.support.models.inference_requests import sparse
from tests.support.models.recommenders import Small
from tests.support.processes import wait_until
from tests.support.rollouts import serves, trainer_of
from tests.support.row_stores import (
    TINY_CACHE,
    Deployment,
    expire_leases,
    generations_in,
    replica_of,
)

SECRET = "hun/ter@2"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("localhost:6379", "a URL such as"),
        ("http://127.0.0.1", "a URL such as"),
        (f"redis://:{SECRET}@127.0.0.1:1", "percent-encoded"),
        (f"redis://me:123{SECRET[3:]}@127.0.0.1:1", "percent-encoded"),
        ("redis://127.0.0.1:99999", "valid port"),
        ("redis://127.0.0.1:1?socket_timeout=hunter", "has a bad value"),
        ("redis://127.0.0.1:1?pasword=hunter", "unknown"),
        ("redis://127.0.0.1:1?decode_responses=1", "unknown"),
        ("redis://127.0.0.1:1/hunter", "a number as its database"),
        (6379, "not int"),
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(tmp_path, start_nodes, url, message):
    with pytest.raises(rowdelta.ArgumentError, match=message) as raised:
        rowdelta.Replica.open(tmp_path, row_store=url)
    assert "ter" not in "".join(traceback.format_exception(raised.value, limit=0))


@pytest.mark.parametrize("user", ["hunter", "me::hunter", ":hunter"])
def test_nothing_before_the_host_is_shown(tmp_path, store, user):
    with pytest.raises(rowdelta.StreamError, match=r"'redis://\*\*\*@127") as raised:
        rowdelta.Replica.open(tmp_path, row_store=store.url.replace("//", f"//{user}@"))
    assert "hunter" not in str(raised.value)


def test_a_url_may_name_several_nodes(deployed_anywhere):
    each, (closed,) = deployed_anywhere, valkey_nodes.free_ports(1)
    url = each.store.url.replace("//", f"//127.0.0.1:{closed},")
    assert each.serves(2, rowdelta.Replica.open(each.url, row_store=url, cache_bytes=1))


def test_the_documented_permissions_are_enough(tmp_path, any_store):
    rules = ["on", ">word", "~rowdelta:*", "+@read", "+@write", "+@connection", "+@scripting"]
    if len(any_store.all) > 1:
        rules.append("+cluster|slots")
    for node in any_store.all:
        node.client.execute_command("ACL", "SETUSER", "ranker", *rules)
    as_ranker = types.SimpleNamespace(url=any_store.url.replace("//", "//ranker:word@"))
    each = Deployment(tmp_path, as_ranker)
    assert each.serves(2)
    for is_snapshot in (False, True):
        each.trainer.publish(snapshot=is_snapshot)
        each.follower.sync()
        assert each.serves(each.replica.sync()) and each.replica.audit() == []
    expire_leases(any_store)
    each.follower.sync()
    each.follower.sync()
    assert each.serves(4) and len(generations_in(any_store)) == 1


def test_a_replica_says_what_the_store_has_instead(deployed):
    rowdelta.promote(deployed.url, 2)

    def on_wait(reason, is_fault):
        if "row store" in reason:
            raise LookupError(reason)

    with pytest.raises(
        LookupError, match=r"--channel stable running.*only from follow --row-store\."
    ):
        replica_of(deployed.url, deployed.store, channel="stable", on_wait=on_wait)


def test_tls_and_a_password_through_the_command(tmp_path, start_nodes, monkeypatch):
    if shutil.which("openssl") is None:
        pytest.skip("needs openssl")
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=store"
    request += f" -addext subjectAltName=IP:127.0.0.1 -keyout {key} -out {certificate}"
    subprocess.run(["openssl", *request.split()], check=True, capture_output=True)
    options = ["--tls-port", "{spare_port}", "--tls-auth-clients", "no"]
    options += ["--tls-cert-file", certificate, "--tls-key-file", key]
    (trainer := trainer_of(Small, log := tmp_path / "log")).publish()

    with start_nodes(1, options=options, password=SECRET) as nodes:
        address = f"127.0.0.1:{nodes.all[0].spare_port}?socket_timeout=60"
        trusted = f"{address}&ssl_ca_certs={certificate}"
        url = f"valkeys://:hun%2Fter%402@{trusted}"
        command = [sys.executable, "-m", "rowdelta", "follow", log, "--row-store", url]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as follower:
            try:
                assert follower.stdout.readline() == "following from seq 1\n"
                for bad in (f"rediss://:hunter3@{trusted}", f"rediss://:hun%2Fter%402@{address}"):
                    with pytest.raises(rowdelta.StreamError, match=r"\*\*\*.*fails") as raised:
                        rowdelta.Replica.open(log, row_store=bad)
                    assert "hun" not in "".join(traceback.format_exception(raised.value, limit=0))
                monkeypatch.setenv("ROWDELTA_ROW_STORE_PASSWORD", SECRET)
                replica = rowdelta.Replica.open(log, row_store=f"rediss://{trusted}", cache_bytes=1)
                trainer.publish()
                wait_until(lambda: replica.sync() == replica.metrics().row_store.position.seq == 2)
                assert serves(replica, trainer)
            finally:
                follower.terminate()
            logged = follower.stderr.read()
        assert follower.returncode == 0 and "starts at seq 1" in logged and "hun" not in logged


def test_the_server_merges_requests_and_reports_on_its_store(deployed):
    options = {"row_store": f"{deployed.store.url}?socket_timeout=60", "cache_bytes": TINY_CACHE}
    bags = [random_bags(seed) for seed in range(4)]

    def answer_together(seq):
        replies = worker.together([lambda each=each: worker.infer(sparse(each)) for each in bags])
        for each, (status, reply) in zip(bags, replies, strict=True):
            assert status == 200 and reply["parameters"]["seq"] == seq
            torch.testing.assert_close(serving.scores_in(reply), deployed.trainer.model(kjt(each)))

    with serving.running(deployed.url, batch=64, replica=options) as worker:
        worker.wait_until_at(2).service.worker.model.replica.close()
        answer_together(2)
        deployed.trainer.publish(3)
        deployed.follower.sync()
        answer_together(5)
        figures = {key[0].removeprefix("rowdelta_"): n for key, n in worker.metrics().items()}
        assert figures["merging"] == figures["row_store_retries_total"] == 1
        assert figures["row_store_position"] == 5
        assert figures["row_store_pinned_rows"] == 0
        misses = figures["row_store_cache_misses_total"]
        assert misses > figures["row_store_fetch_seconds_count"] > 0

        deployed.store.flush()
        status, reply = worker.infer(sparse(random_bags(9, batch=16)))
        assert status == 503 and "has lost a part" in reply["error"]
        assert worker.metrics()["rowdelta_failing",] == 1
