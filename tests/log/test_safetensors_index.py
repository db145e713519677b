"""Data files are safetensors: the library reads what rowdelta writes, and the other way round."""

import pytest
import safetensors.torch
import torch
from torch import nn

import rowdelta
from rowdelta.log.format import safetensors_index

DTYPES = [torch.bool, torch.int8, torch.bfloat16, torch.float32, torch.int64, torch.float8_e5m2]
SHAPES = [(), (0, 3), (3,), (2, 5)]


def described(tensors):
    return {key: (tensor.dtype, tensor.shape, tensor.tolist()) for key, tensor in tensors.items()}


def test_both_ways():
    tensors = {f"{d} {s}": torch.randint(9, s).to(d) for d in DTYPES for s in SHAPES}
    parts = safetensors_index.serialize(tensors | {"strided": torch.eye(3)[:, 1]}, {"é": '"\n'})
    data = b"".join(parts)
    tensors["strided"] = torch.tensor([0.0, 1.0, 0.0])
    assert described(safetensors.torch.load(data)) == described(tensors)
    assert safetensors_index.head_size(data) % 8 == 0

    data = safetensors.torch.save(tensors)
    stored = safetensors_index.SafetensorsIndex(data, len(data), "a file")
    read = stored.tensors(stored.keys, lambda start, size: data[start : start + size])
    assert described(read) == described(tensors)


def test_a_dtype_that_the_format_lacks(tmp_path):
    model = nn.Embedding(3, 2)
    model.register_buffer("phase", torch.ones(2, dtype=torch.complex128))
    with (
        pytest.raises(rowdelta.StreamError, match=r"'phase' is torch\.complex128"),
        rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher,
    ):
        publisher.publish()
