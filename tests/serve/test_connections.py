"""The limits on each stage of an HTTP connection. The tests hand the server its time."""

import contextlib
import json
import math
import socket
import time

import pytest
import torch
from torch import nn

from rowdelta.serve.settings import KEEP_ALIVE_SECONDS
from tests.support.log_messages import logged
from tests.support.models.inference_requests import INFER, entry, send
from tests.support.processes import wait_until
from tests.support.serving import LIMITS, publish, running

LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n"
WIDTH = 1 << 16  # so 64 ids get a reply of 16 MiB, which no socket's buffers hold


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    publish(nn.Sequential(nn.Embedding(2, WIDTH)), (torch.tensor([0, 1]),), folder)
    return folder


@pytest.fixture(scope="module")
def shared_server(log):
    with running(log, max_buffered=40 << 20, max_connections=8) as worker:
        yield worker.wait_until_at(1)


@pytest.fixture
def server(shared_server):
    yield shared_server
    admission = shared_server.service.admission
    wait_until(lambda: not shared_server.server._connections.all and not admission.pending)
    assert admission.nbytes == 0


def lookup(count):
    body = {"inputs": [entry("input", [1] * count)], "parameters": {"binary_data_output": True}}
    text = json.dumps(body)
    return f"POST {INFER} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()


def received(connection):
    """All that comes until the server closes the connection."""
    data = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 20):
            data += chunk
    return bytes(data)


def let_pass(server, seconds):
    def sweep():
        for connection in list(server.server._connections.all):
            connection.close_if_overdue(time.monotonic() + seconds)

    server.on_loop(sweep)


def connections(server):
    return list(server.server._connections.all)


@pytest.mark.parametrize(
    "head",
    [
        b"GET /v2 HTTP/1.1\r\nX: " + b"x" * 70_000,
        b"GET /" + b"x" * 70_000,
        b"GET /v2 HTTP/1.1\r\n" + b"a: b\r\n" * 3000 + b"\r\n",
    ],
    ids=["one header", "the path", "many headers"],
)
def test_headers_have_a_limit(head, server):
    with server.connect(head) as connection:
        assert connection.recv(12) == b"HTTP/1.1 431"


def test_what_is_not_http_is_refused_and_logged(server):
    with logged() as messages:
        for _ in range(3):
            with server.connect(b"\x16\x03\x01 hello") as connection:
                assert b"not valid HTTP" in received(connection)
    assert len(messages) == 1 and "refused a request with 400" in messages[0]


@pytest.mark.parametrize("sent", [b"GET /v2 HTT", lookup(1)[:-5]], ids=["headers", "body"])
def test_a_request_must_arrive_in_time(sent, server):
    with server.connect(sent) as connection:
        wait_until(lambda: any(each._receiving_since for each in connections(server)))
        let_pass(server, LIMITS.client_timeout + 1)
        reply = received(connection)
    assert reply.startswith(b"HTTP/1.1 408") and b"--client-timeout" in reply


def test_silent_and_idle_connections_are_closed(server):
    with server.connect() as silent, server.connect(LIVE) as idle:
        assert idle.recv(12) == b"HTTP/1.1 200"
        let_pass(server, KEEP_ALIVE_SECONDS + 1)
        assert received(idle).endswith(b'{"live":true}')
        wait_until(lambda: len(connections(server)) == 1)
        let_pass(server, LIMITS.client_timeout + 1)
        assert received(silent) == b""


def test_silent_connections_cannot_keep_a_probe_out(server):
    with contextlib.ExitStack() as stack:
        oldest, *_ = [stack.enter_context(server.connect()) for _ in range(20)]
        assert send(server.port, "/v2/health/live")[0] == 200
        assert received(oldest) == b"" and len(connections(server)) <= 8


def test_replies_that_nobody_reads_are_bounded_and_dropped(server):
    admission = server.service.admission
    with server.connect(lookup(64)), server.connect(lookup(64)) as unread:
        wait_until(lambda: sum(each.flow.write_paused for each in connections(server)) == 2)
        status, reply = server.infer([entry("input", [1] * 64)], binary_data_output=True)
        assert status == 503 and "--max-buffered" in reply["error"]
        assert send(server.port, "/v2/health/live")[0] == 200
        assert server.infer([entry("input", [], shape=[0])])[0] == 200
        let_pass(server, 0)
        let_pass(server, LIMITS.client_timeout + 1)
        wait_until(lambda: admission.nbytes == 0)
        assert len(received(unread)) < 64 * WIDTH * 4
    status, reply = server.infer([entry("input", [1] * 200)], binary_data_output=True)
    assert status == 413 and "the size of the reply" in reply["error"]
    status, reply = server.infer([entry("input", [1] * 65)])
    assert status == 413 and "ask for binary_data" in reply["error"]


def test_pipelined_requests_are_answered_up_to_a_limit(server):
    last = LIVE.replace(b"Host", b"Connection: close\r\nHost")
    with server.connect((lookup(1) + LIVE) * 4 + last) as connection:
        assert received(connection).count(b"HTTP/1.1 200 OK") == 9
    with server.connect(lookup(64) * 100) as connection:
        assert len(received(connection)) < 17 * 64 * WIDTH * 4


def test_a_client_that_leaves_is_forgotten(server):
    for sent in (lookup(64), lookup(64) * 3, lookup(1)[:-5]):
        with server.connect(sent) as connection:
            wait_until(lambda: server.service.admission.pending)
            connection.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: not server.service.admission.pending)


def test_json_is_measured_before_it_is_decoded(log):
    inputs = json.dumps([entry("input", [1])])
    with running(log, max_body=4 << 20) as server:
        server.wait_until_at(1)
        for body, expected, words in [
            ({"inputs": [entry("input", [0] * 10**6, shape=[1])]}, 400, "another number"),
            ({"inputs": [entry("input", [[]] * 10**6, shape=[1])]}, 400, "another number"),
            (f'{{"inputs": {inputs}, "parameters": {{"a": {[[]] * 10**6}}}}}', 413, "its data"),
            ({"inputs": [{}] * 10**6}, 413, "braces"),
            (f'{{"inputs": {inputs}, "id": {"[" * 10**5}', 400, "not valid"),
            ({"inputs": [entry("input", [math.nan])]}, 400, "not INT64"),
        ]:
            status, reply = send(server.port, INFER, body)
            assert status == expected and words in reply["error"], (words, reply)
