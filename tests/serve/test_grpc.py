"""The gRPC service, through tritonclient and through bare calls."""

import functools
import queue

import grpc
import numpy as np
import pytest
import torch
from tritonclient import grpc as triton
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from rowdelta.serve import Client
from tests.support.log_messages import logged
from tests.support.models.batches import FEATURES, kjt, random_bags, request
from tests.support.models.inference_requests import dense, sparse
from tests.support.models.recommenders import Sequential
from tests.support.processes import wait_until
from tests.support.serving import publish, running

SERVICE = "/inference.GRPCInferenceService"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("log"), Sequential()
    publish(model, request(0)[0], folder)
    return folder, model


@pytest.fixture(scope="module")
def server(log):
    with (
        running(log[0], batch=64, has_grpc=True, max_pending=4) as worker,
        triton.InferenceServerClient(worker.grpc_address) as worker.triton,
        grpc.insecure_channel(worker.grpc_address) as worker.channel,
    ):
        worker.model = log[1]
        yield worker.wait_until_at(1)


def ask(server, *arguments, broadcast=False):
    """Call the model as the guide shows."""
    with Client(server.url, broadcast=broadcast) as client:
        arrays, parameters = client.request(*arguments)
    inputs = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        for name, array in arrays.items()
    ]
    for given in inputs:
        given.set_data_from_numpy(arrays[given.name()])
    return server.triton.infer("model", inputs, request_id="é", parameters=parameters)


def typed_request(seed=1, **changes):
    """A request with its data in ``contents``, as clients in other languages send it."""
    (numbers, _), bags = request(seed)
    message = service_pb2.ModelInferRequest(model_name="model")
    for given in [dense("dense", numbers) | changes, *sparse(bags)]:
        field = "fp32_contents" if given["name"] == "dense" else "int64_contents"
        message.inputs.add(contents={field: given.pop("data")}, **given)
    return message


def call(server, method, data):
    return server.channel.unary_unary(f"{SERVICE}/{method}")(data, timeout=60)


def test_health_and_metadata(server):
    client = server.triton
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("model")
    assert not client.is_model_ready("other")
    assert client.get_server_metadata().name == "rowdelta"
    metadata, config = client.get_model_metadata("model"), client.get_model_config("model").config
    assert (metadata.inputs[0].name, metadata.inputs[0].shape) == ("dense", [-1, 2])
    assert [each.name for each in config.input] == [each.name for each in metadata.inputs]
    assert config.parameters["features.keys"].string_value == str(FEATURES).replace("'", '"')
    assert client.get_model_repository_index().models[0].state == "READY"
    before = client.get_inference_statistics().model_stats[0]
    ask(server, *request(1)[0])
    after = client.get_inference_statistics("model").model_stats[0]
    assert after.inference_count - before.inference_count == 4
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*no model 'other'"):
        client.get_model_metadata("other")


def test_raw_and_typed_requests_get_the_models_answer(server):
    for shape in [(4, 3), (1, 0), (64, 2)]:
        arguments = request(1, *shape)[0]
        result = ask(server, *arguments)
        assert torch.equal(torch.tensor(result.as_numpy("output")), server.model(*arguments))
        reply = result.get_response()
        assert (reply.id, reply.parameters["seq"].int64_param) == ("é", 1)
    data = call(server, "ModelInfer", typed_request().SerializeToString())
    (raw,) = service_pb2.ModelInferResponse.FromString(data).raw_output_contents
    assert np.frombuffer(raw, np.float32).tolist() == server.model(*request(1)[0]).view(-1).tolist()


def test_requests_of_both_transports_are_merged(server):
    calls, one = [request(seed, 3)[0] for seed in range(2)], torch.ones(1, 2)
    before = server.metrics()
    with Client(server.url) as client:
        plain, over_http, broadcast = server.together(
            [
                functools.partial(ask, server, *calls[0]),
                functools.partial(client, *calls[1]),
                functools.partial(ask, server, one, calls[0][1], broadcast=True),
            ]
        )
    torch.testing.assert_close(over_http.outputs["output"], server.model(*calls[1]))
    for result, arguments in [(plain, calls[0]), (broadcast, (one.expand(3, 2), calls[0][1]))]:
        torch.testing.assert_close(
            torch.tensor(result.as_numpy("output")), server.model(*arguments)
        )
    growth = {key: value - before[key] for key, value in server.metrics().items() if key in before}
    assert growth["rowdelta_batch_requests_count",] == 1
    assert growth["rowdelta_grpc_requests_total", "OK"] == 2
    assert growth["rowdelta_http_requests_total", "200"] == 1


def test_errors_have_codes_and_name_their_cause(server):
    elsewhere, half_raw = typed_request(), typed_request()
    elsewhere.model_version = "2"
    half_raw.raw_input_contents.append(bytes(32))
    for method, message, code, words in [
        ("ModelInfer", b"\xff\xff", "INVALID_ARGUMENT", "not valid"),
        ("ModelMetadata", b"\xff\xff", "INVALID_ARGUMENT", "not valid"),
        ("ModelInfer", elsewhere, "NOT_FOUND", "version '2'"),
        ("ModelInfer", half_raw, "INVALID_ARGUMENT", "raw_input_contents for 1"),
        ("ModelInfer", typed_request(shape=[3, 2]), "INVALID_ARGUMENT", "has 8 fp32_contents"),
        ("ModelInfer", typed_request(shape=[-4, -2]), "INVALID_ARGUMENT", "none negative"),
        ("ModelInfer", typed_request(datatype="FP16"), "INVALID_ARGUMENT", "raw_input_contents"),
        ("ModelInfer", typed_request(shape=[65, 1], data=[0] * 65), "RESOURCE_EXHAUSTED", "batch"),
        ("ModelInfer", bytes(20_001), "RESOURCE_EXHAUSTED", "20000"),
        ("ModelStreamInfer", b"", "UNIMPLEMENTED", ""),
    ]:
        with pytest.raises(grpc.RpcError) as caught:
            data = message if isinstance(message, bytes) else message.SerializeToString()
            call(server, method, data)
        assert (caught.value.code().name, words in caught.value.details()) == (code, True), words
    with pytest.raises(InferenceServerException, match=r"'item\.values' has the id 50"):
        ask(server, torch.ones(1, 2), kjt(random_bags(0, 1) | {"item": [[50]]}))
    assert server.metrics()["rowdelta_grpc_requests_total", "NOT_FOUND"] == 1


def begin(channel):
    """A call that has yet to send its request, and the queue from which it will take that."""
    messages = queue.SimpleQueue()
    method = channel.stream_unary(f"{SERVICE}/ModelInfer")
    return method.future(iter(messages.get, None), timeout=60), messages


def test_a_full_worker_sheds_calls_and_answers_probes(server):
    stalled = [begin(server.channel) for _ in range(4)]
    wait_until(lambda: server.service.admission.pending == 4)
    with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*--max-pending"):
        ask(server, *request(1)[0])
    assert server.triton.is_server_live()
    for future, messages in stalled:
        future.cancel()
        messages.put(None)
    wait_until(lambda: server.service.admission.pending == 0)


def test_a_call_that_sends_nothing_runs_out_of_time(log):
    with (
        running(log[0], has_grpc=True, client_timeout=0.3) as worker,
        grpc.insecure_channel(worker.grpc_address) as channel,
    ):
        worker.wait_until_at(1)
        wait_until(lambda: "--client-timeout" in begin(channel)[0].exception().details())


def test_calls_that_are_slow_to_arrive_count_as_the_largest(log):
    with (
        running(log[0], has_grpc=True, max_body=1 << 20) as worker,
        grpc.insecure_channel(worker.grpc_address) as channel,
    ):
        worker.wait_until_at(1)
        first, _ = begin(channel)
        wait_until(lambda: worker.service.admission.nbytes == 1 << 20)
        assert "--max-buffered" in begin(channel)[0].exception().details()
        first.cancel()
        wait_until(lambda: worker.service.admission.nbytes == 0)


def test_a_client_that_does_not_read_its_reply_is_disconnected(tmp_path):
    publish(torch.nn.Sequential(torch.nn.Embedding(2, 1 << 16)), (torch.tensor([0, 1]),), tmp_path)
    ids = {"name": "input", "datatype": "INT64", "shape": [64]}
    message = service_pb2.ModelInferRequest(
        model_name="model", inputs=[ids], raw_input_contents=[bytes(8 * 64)]
    )
    with (
        logged() as messages,
        running(tmp_path, has_grpc=True, max_buffered=1 << 25, client_timeout=1) as worker,
        grpc.insecure_channel(worker.grpc_address, [("grpc.http2.bdp_probe", 0)]) as channel,
    ):
        worker.wait_until_at(1)
        replies = channel.unary_stream(f"{SERVICE}/ModelInfer")(message.SerializeToString())
        wait_until(lambda: any("with 408" in message for message in messages))
        wait_until(lambda: worker.service.admission.nbytes == 0)
        with pytest.raises(grpc.RpcError):
            next(replies)


def test_calls_under_way_are_answered_when_the_server_stops(log):
    with (
        running(log[0], has_grpc=True) as worker,
        grpc.insecure_channel(worker.grpc_address) as channel,
    ):
        worker.wait_until_at(1)
        future, messages = begin(channel)
        wait_until(lambda: worker.service.admission.pending == 1)
        worker.server.should_exit = True
        wait_until(lambda: not worker.server.servers[0].is_serving())
        wait_until(lambda: worker.server._grpc_server._methods.is_draining)
        assert begin(channel)[0].exception().code() is grpc.StatusCode.UNAVAILABLE
        messages.put(typed_request().SerializeToString())
        messages.put(None)
        assert service_pb2.ModelInferResponse.FromString(future.result()).outputs[0].shape == [4, 1]
