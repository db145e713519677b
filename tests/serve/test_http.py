"""One worker, in a thread of this process, on a real socket."""

import contextlib
import copy
import gzip
import json
import random
import socket

import numpy as np
import pytest
import torch
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException

from tests.support.models.batches import request
from tests.support.models.inference_requests import INFER, dense, entry, send, sparse
from tests.support.models.recommenders import Sequential
from tests.support.processes import wait_until
from tests.support.serving import publish, running

LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log, model = tmp_path_factory.mktemp("log"), Sequential()
    publish(model, request(0)[0], log)
    with running(log, max_pending=3) as worker:
        worker.model = model
        yield worker.wait_until_at(1)


def good(seed=1):
    (numbers, _), bags = request(seed)
    return {"inputs": [dense("dense", numbers), *sparse(bags)]}


def triton_inputs(inputs, binary):
    made = []
    for given in inputs:
        dtype = np.float32 if given["datatype"] == "FP32" else np.int64
        made.append(triton.InferInput(given["name"], given["shape"], given["datatype"]))
        made[-1].set_data_from_numpy(np.array(given["data"], dtype).reshape(given["shape"]), binary)
    return made


def test_tritonclient_reads_health_and_metadata(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("model") and client.is_model_ready("model", "1")
        assert not client.is_model_ready("other") and not client.is_model_ready("model", "2")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        metadata = client.get_model_metadata("model")
        assert [each["name"] for each in metadata["inputs"]] == [
            i["name"] for i in good()["inputs"]
        ]
        assert metadata["outputs"] == [{"name": "output", "datatype": "FP32", "shape": [-1, 1]}]
        with pytest.raises(InferenceServerException, match=r"\[404\] there is no model 'other'"):
            client.get_model_metadata("other")
        with pytest.raises(InferenceServerException, match=r"\[400\] input 'dense' is missing"):
            client.infer("model", triton_inputs(good()["inputs"][1:], True))


@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize(
    ("binary_out", "compression"), [(None, None), (False, "gzip"), (True, "deflate")]
)
def test_tritonclient_gets_the_models_answer(binary_in, binary_out, compression, server):
    wanted = None if binary_out is None else [triton.InferRequestedOutput("output", binary_out)]
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        for seed, shape in enumerate([(4, 3), (1, 0), (64, 2)]):
            arguments, bags = request(seed, *shape)
            inputs = triton_inputs([dense("dense", arguments[0]), *sparse(bags)], binary_in)
            result = client.infer(
                "model", inputs, "", wanted, "é", request_compression_algorithm=compression
            )
            assert torch.equal(torch.tensor(result.as_numpy("output")), server.model(*arguments))
            reply = result.get_response()
            assert (reply["id"], reply["parameters"]["seq"]) == ("é", 1)
            assert ("data" in reply["outputs"][0]) == (binary_out is False)


def test_data_may_be_nested_and_of_either_integer_type(server):
    body, (arguments, _) = good(), request(1)
    body["inputs"][0]["data"] = arguments[0].tolist()
    body["inputs"][1] |= {"datatype": "INT32", "parameters": None}
    status, reply = send(server.port, INFER, body)
    assert (
        status == 200 and reply["outputs"][0]["data"] == server.model(*arguments).view(-1).tolist()
    )


def changed(target, **fields):
    body = good()
    next(given for given in body["inputs"] if given["name"] == target).update(fields)
    return body


def with_inputs(*inputs):
    names = {given["name"] for given in inputs}
    return {"inputs": [*(i for i in good()["inputs"] if i["name"] not in names), *inputs]}


BAD = [
    (b"", 400, "not valid"),
    (b"\xff{}", 400, "not valid"),
    (b'{"inputs": [{"data": ' + b"[" * 10_000, 400, "not valid"),
    ({}, 400, "`inputs`"),
    ({"inputs": []}, 400, "'dense' is missing"),
    (changed("dense", shape=[-4, 2]), 400, "inputs[0].shape[0]"),
    (changed("dense", shape=[2, 4]), 400, "'dense' has size 4 in dimension 1"),
    (changed("dense", shape=[8]), 400, "'dense' must be a tensor of 2"),
    (changed("dense", shape=[3, 2]), 400, "'dense' is not FP32 [3, 2]"),
    (changed("dense", shape=[3, 2], data=[0] * 6), 400, "dense"),
    (changed("dense", data=[[0, 1, 2, 3]] * 2), 400, "'dense' is not FP32 [4, 2]"),
    (changed("dense", data=[[0, 1], [2]]), 400, "'dense' is not FP32"),
    (changed("dense", data=["0"] * 8), 400, "'dense' is not FP32"),
    (changed("dense", data=None), 400, "'dense' must have either"),
    (changed("dense", datatype="FP64"), 400, "'dense' must be torch.float32"),
    (changed("dense", datatype="BYTES"), 400, "'dense' has the datatype 'BYTES'"),
    (changed("dense", parameters={"binary_data_size": 32}), 400, "'dense' must have either"),
    (changed("dense", parameters={"shared_memory_region": "r"}), 400, "'dense' asks for"),
    (changed("user.lengths", data=[0.5] * 4), 400, "'user.lengths' is not INT64"),
    (changed("user.lengths", data=[2**63] * 4), 400, "'user.lengths' is not INT64"),
    (changed("user.lengths", data=[2**62] * 4), 400, "'user.lengths' adds up to"),
    (changed("item.lengths", data=[-1, 1, 1, 1]), 400, "'item.lengths' has a negative"),
    (with_inputs(*sparse({"item": [[1]]})), 400, "'item.lengths' is for a batch of 1"),
    (with_inputs(*sparse({"item": [[1], [50], [], []]})), 400, "'item.values' has the id 50"),
    (with_inputs(entry("user.weights", [1.0], "FP32")), 400, "'user.weights' is unknown"),
    (with_inputs(entry("\x1b[2J", [1])), 400, r"'\x1b[2J' is unknown"),
    ({"inputs": good()["inputs"] * 2}, 400, "'dense' is given twice"),
    (good() | {"outputs": [{"name": "logits"}]}, 400, "output 'logits' is unknown"),
    (changed("dense", shape=[65, 2]), 413, "batch of input 'dense' is 65"),
    (changed("user.lengths", shape=[65]), 413, "--max-batch"),
    (changed("user.values", shape=[501]), 413, "--max-ids"),
    (changed("dense", shape=[0, 2**40], data=[]), 413, "size of input 'dense'"),
    (b" " * 20_001, 413, "Content-Length is 20,001"),
    ([b" " * 1000] * 21, 413, "size of the body"),
]


def test_a_bad_request_is_told_what_is_wrong(server):
    for body, expected, words in BAD:
        status, reply = send(server.port, INFER, body)
        assert status == expected and words in reply["error"], (words, reply)
    assert send(server.port, INFER)[0] == 405 and "error" in send(server.port, "/v3")[1]
    assert send(server.port, INFER, good())[0] == 200


def binary_header(batch, size):
    body = changed("dense", shape=[batch, 2], parameters={"binary_data_size": size})
    del body["inputs"][0]["data"]
    return json.dumps(body).encode()


def test_bad_framing(server):
    header = binary_header(4, 32)
    for body, headers, expected, words in [
        (header + bytes(32), {LENGTH: len(header)}, 200, ""),
        (header + bytes(31), {LENGTH: len(header)}, 400, "ends inside input 'dense'"),
        (header + bytes(33), {LENGTH: len(header)}, 400, "1 bytes that no"),
        (binary_header(4, 31), {}, 400, "takes 32 bytes"),
        (header, {LENGTH: 9999}, 400, f"{LENGTH} is 9,999"),
        (header, {LENGTH: "-1"}, 400, f"{LENGTH} must be"),
        (header, {"Content-Encoding": "br"}, 415, "Content-Encoding"),
        (header, {"Content-Encoding": "gzip"}, 400, "Content-Encoding"),
        (gzip.compress(header)[:-9], {"Content-Encoding": "gzip"}, 400, "Content-Encoding"),
        (gzip.compress(bytes(10**7)), {"Content-Encoding": "gzip"}, 413, "decompressed"),
    ]:
        status, reply = send(server.port, INFER, body, headers)
        assert status == expected and words in reply.get("error", ""), (words, reply)


def begin(port, content_length, sent=b"", header_length=None):
    """A connection that has sent only the beginning of a request."""
    lines = [f"POST {INFER} HTTP/1.1", "Host: x", f"Content-Length: {content_length}"]
    lines += [f"{LENGTH}: {header_length}"] if header_length else []
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    connection.sendall("\r\n".join([*lines, "", ""]).encode() + sent)
    return connection


def test_what_is_too_large_is_refused_before_it_is_sent(server):
    header = binary_header(1000, 8000)
    for arguments in [(10**12,), (len(header) + 8000, header, len(header))]:
        with begin(server.port, *arguments) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_full_worker_sheds_requests_and_answers_probes(server):
    with contextlib.ExitStack() as stalled:
        for _ in range(3):
            stalled.enter_context(begin(server.port, 100))
        wait_until(lambda: send(server.port, INFER, good())[0] == 503)
        assert send(server.port, "/v2/health/ready")[0] == 200
    wait_until(lambda: send(server.port, INFER, good())[0] == 200)


def test_seeded_fuzzing_gets_no_server_error(server):
    oddities = [
        None,
        True,
        -1,
        0,
        1,
        49,
        50,
        2**31,
        2**63,
        1e308,
        "",
        "BOOL",
        "UINT64",
        "BF16",
        [],
        {},
    ]
    statuses = set()
    for seed in range(250):
        rng, body = random.Random(seed), good(seed)
        for _ in range(rng.randint(1, 2)):
            parent = rng.choice(body["inputs"])
            key = rng.choice(list(parent))
            if isinstance(parent[key], list) and parent[key] and rng.random() < 0.8:
                parent, key = parent[key], rng.randrange(len(parent[key]))
            parent[key] = copy.deepcopy(rng.choice(oddities))
        statuses.add(send(server.port, INFER, body)[0])
    assert statuses == {200, 400, 413}
