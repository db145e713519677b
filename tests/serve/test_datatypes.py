"""Each datatype in and out, in JSON and in binary, through tritonclient."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn
from tritonclient import http as triton
from tritonclient.utils import np_to_triton_dtype

from rowdelta.serve.http import json_arrays
from tests.support.models.inference_requests import INFER, entry, send
from tests.support.serving import publish, running

ARRAYS = {
    "hashes": np.array([0, 2**63, 2**64 - 1], np.uint64),
    "numbers": np.array([math.nan, math.inf, -math.inf], np.float32),
    "flags": np.array([True, False, True]),
    "ids": np.array([1]),
}


class Echo(nn.Sequential):
    def forward(self, hashes, numbers, flags, ids):
        echoed = {"hashes": hashes.clone(), "numbers": numbers * 1, "flags": flags.clone()}
        return echoed | {"column": self[0](ids)[:, 1]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if torch.__version__ < "2.13":
        pytest.skip("this torch cannot save a program that takes uint64")
    log, model = tmp_path_factory.mktemp("log"), Echo(nn.Embedding(3, 4))
    example = [torch.from_numpy(array) for array in (ARRAYS | {"ids": np.arange(3)}).values()]
    publish(model, tuple(example), log)
    with running(log) as worker:
        worker.model = model
        yield worker.wait_until_at(1)


@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("binary_out", [False, True])
def test_extreme_values_and_a_strided_number_come_back(binary_in, binary_out, server):
    inputs = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        for name, array in ARRAYS.items()
    ]
    for each in inputs:
        each.set_data_from_numpy(ARRAYS[each.name()], binary_in)
    expected = ARRAYS | {"column": server.model[0].weight.detach().numpy()[1:2, 1]}
    del expected["ids"]
    outputs = [triton.InferRequestedOutput(name, binary_out) for name in expected]
    before = server.metrics()["rowdelta_non_finite_outputs_total",]
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        result = client.infer("model", inputs, outputs=outputs)
    for name, array in expected.items():
        np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)
    assert server.metrics()["rowdelta_non_finite_outputs_total",] == before + 1


def test_empty_inputs_need_no_data_and_null_is_no_number(server):
    def ask(numbers):
        hashes = entry("hashes", None, "UINT64", [0]) | {"parameters": {"binary_data_size": 0}}
        others = [hashes, entry("flags", None, "BOOL", [0]), entry("ids", [1])]
        body = {"inputs": [entry("numbers", numbers, "FP32"), *others], "id": 'NaN \\" NaN'}
        return send(server.port, INFER, json.dumps(body))

    status, reply = ask(["NaN", -math.inf, 1e300])
    assert (status, reply["id"]) == (200, 'NaN \\" NaN')
    assert reply["outputs"][1]["data"] == ["NaN", "-Infinity", "Infinity"]
    status, reply = ask([None])
    assert status == 400 and "'numbers' is not FP32" in reply["error"]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    arrays.arrays(
        st.sampled_from(["bool", "int8", "int64", "uint64", "float16", "float32", "float64"]),
        arrays.array_shapes(max_dims=3, min_side=0, max_side=3),
    ),
    st.sampled_from([None, 1]),
)
def test_arrays_in_json_agree_with_the_standard_library(array, indent):
    for nested in (array.tolist(), array.ravel().tolist()):
        text = json_arrays.quote_non_finite(json.dumps(nested, indent=indent).encode())
        np.testing.assert_array_equal(json_arrays.decode(text, array.dtype, array.shape), array)
    numbers = json.loads(bytes(json_arrays.encode(array)), parse_constant=pytest.fail)
    np.testing.assert_array_equal(np.array(numbers, array.dtype), array.ravel())
