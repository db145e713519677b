"""Converts the protocol's inference messages. Nothing here knows the program.

The message classes are tritonclient's, which are the protocol's own, plus Triton's extensions.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from rowdelta.serve.core.service import MODEL_VERSION
from rowdelta.serve.errors import RequestError, TooLargeError
from rowdelta.serve.signature import datatypes, request
from rowdelta.serve.signature.datatypes import DATATYPES, DTYPES
from rowdelta.serve.signature.request import MAX_RANK, UNSUPPORTED_PARAMETERS, InferRequest
from rowdelta.types import Position

_MAX_ENTRIES = 1 << 14  # inputs, outputs or parameters: each becomes Python objects
# The field of ``InferTensorContents`` for each datatype. FP16 and BF16 come only as raw bytes.
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
}


class GrpcRequest:
    """A ``ModelInferRequest``, checked for all that needs no tensor's data.

    Attributes:
        for_core: The request for the server's core.
    """

    def __init__(self, data: bytes, max_body: int) -> None:
        message = parse(service_pb2.ModelInferRequest, data)
        self.model_name, self.model_version = message.model_name, message.model_version
        self._id = message.id
        inputs: dict[str, tuple[Any, bytes | None]] = {}
        shapes: dict[str, list[int]] = {}
        _check_counts(message)
        raw = message.raw_input_contents or [None] * len(message.inputs)
        for given, its_bytes in zip(message.inputs, raw, strict=True):
            inputs[given.name] = given, its_bytes
            shapes[given.name] = _checked_shape(given, its_bytes, max_body)
        if len(inputs) < len(message.inputs):
            request.check_unique("input", [given.name for given in message.inputs])
        outputs = [wanted.name for wanted in message.outputs]
        request.check_unique("output", outputs)
        for wanted in message.outputs:
            _check_parameters("output", wanted)
        parameters = {key: _value_of(value) for key, value in message.parameters.items()}
        self.for_core = InferRequest(
            shapes, lambda name: _decode(*inputs[name]), outputs, parameters, len(data)
        )

    def reply(self, outputs: Mapping[str, np.ndarray], position: Position) -> bytes:
        """Encode a ``ModelInferResponse``. Like Triton's, it has all outputs as raw bytes."""
        reply = service_pb2.ModelInferResponse(
            model_name=self.model_name, model_version=MODEL_VERSION, id=self._id
        )
        reply.parameters["run_id"].string_param = position.run_id
        reply.parameters["seq"].int64_param = position.seq
        for name, array in outputs.items():
            reply.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
            reply.raw_output_contents.append(array.tobytes())
        return reply.SerializeToString()


def parse(message_type: Any, data: bytes) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise RequestError(f"the request is not valid: {error}") from error


def _check_counts(message: Any) -> None:
    count = max(len(message.inputs), len(message.outputs), len(message.parameters))
    if count > _MAX_ENTRIES:
        what = "the number of inputs, outputs or parameters"
        raise TooLargeError(what, count, _MAX_ENTRIES, "pack the features")
    if len(message.raw_input_contents) not in (0, len(message.inputs)):
        raise RequestError(
            f"the request has {len(message.inputs)} inputs, but raw_input_contents for "
            f"{len(message.raw_input_contents)}"
        )


def _check_parameters(kind: str, tensor: Any) -> None:
    given = tensor.parameters
    if given and any(name in given and _value_of(given[name]) for name in UNSUPPORTED_PARAMETERS):
        request.refuse_unsupported(kind, tensor.name)


def _checked_shape(given: Any, raw: bytes | None, max_body: int) -> list[int]:
    """Return an input's shape, once its data is known to be of that size."""
    name, datatype, shape = given.name, given.datatype, given.shape[: MAX_RANK + 1]
    _check_parameters("input", given)
    if len(shape) > MAX_RANK or (shape and min(shape) < 0):
        raise RequestError(f"input {name!r} must have at most {MAX_RANK} sizes, none negative")
    expected = request.input_bytes(name, datatype, shape, max_body)
    if raw is not None:
        if len(raw) != expected:
            raise RequestError(
                f"input {name!r} has {len(raw):,} bytes, but {datatype} {shape} takes {expected:,}"
            )
    elif datatype not in _CONTENTS:
        raise RequestError(f"input {name!r} is {datatype}, which needs raw_input_contents")
    elif (count := len(getattr(given.contents, _CONTENTS[datatype]))) != math.prod(shape):
        raise RequestError(
            f"input {name!r} has {count:,} {_CONTENTS[datatype]}, and the shape {shape}"
        )
    return shape


def _decode(given: Any, raw: bytes | None) -> np.ndarray:
    dtype, shape = DTYPES[given.datatype], given.shape[:]
    if raw is not None:
        return datatypes.from_bytes(raw, dtype, shape)
    contents = getattr(given.contents, _CONTENTS[given.datatype])
    is_narrow = dtype.kind in "iu" and dtype.itemsize < 4  # its field has 32 bits
    wide = np.fromiter(contents, np.int64 if is_narrow else dtype, len(contents))
    array = wide.astype(dtype, copy=False)
    if is_narrow and (array != wide).any():
        raise RequestError(f"input {given.name!r} has a number that {given.datatype} cannot hold")
    return array.reshape(shape)


def _value_of(parameter: Any) -> Any:
    kind = parameter.WhichOneof("parameter_choice")
    return None if kind is None else getattr(parameter, kind)
