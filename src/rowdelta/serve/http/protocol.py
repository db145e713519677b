"""Requests and replies of the Open Inference Protocol, with its binary tensor extension.

A body is a JSON header, and then the bytes of the tensors that it gives a ``binary_data_size``.
Nothing here knows the program.
"""

import functools
import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from rowdelta.serve.core.errors import RequestError, TooLargeError
from rowdelta.serve.core.signature import DATATYPES, DTYPES
from rowdelta.types import Position

HEADER_LENGTH = "Inference-Header-Content-Length"
MODEL_VERSION = "1"  # the position says which weights have answered

_MAX_RANK = 16
_MAX_NUMBERS_IN_JSON = 1 << 22  # in a reply: each takes some 50 bytes while it is encoded
_Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]


class Parameters(msgspec.Struct):
    """The ``parameters`` of a request, an input or an output. Unknown ones are ignored."""

    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0
    shared_memory_region: str | None = None


class _Parameterized(msgspec.Struct, kw_only=True):
    """An object with optional ``parameters``, which some clients send as null."""

    given_parameters: Parameters | None = msgspec.field(default=None, name="parameters")

    @property
    def parameters(self) -> Parameters:
        return self.given_parameters or _DEFAULTS


_DEFAULTS = Parameters()


class RequestInput(_Parameterized):
    """One input of a request. Its ``data`` is not decoded until the shapes pass the limits."""

    name: str
    shape: Annotated[list[_Size], msgspec.Meta(max_length=_MAX_RANK)]
    datatype: str
    data: msgspec.Raw = msgspec.Raw()


class RequestedOutput(_Parameterized):
    """An output that the client asks for."""

    name: str


class RequestHeader(_Parameterized):
    """The JSON part of a request."""

    inputs: list[RequestInput]
    id: str | None = None
    outputs: list[RequestedOutput] | None = None


class EncodedReply(NamedTuple):
    """The body of a reply, and the length of its JSON if binary tensors follow that."""

    body: bytes
    header_length: int | None


_decode_header = msgspec.json.Decoder(RequestHeader).decode


def read_header(text: bytes, max_body: int) -> RequestHeader:
    """Decode a request's JSON, and check all that does not need the tensors' data."""
    try:
        header = _decode_header(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"the request is not valid: {error}") from error
    for kind, tensors in (("input", header.inputs), ("output", header.outputs or [])):
        names = set()
        for tensor in tensors:
            if tensor.name in names:
                raise RequestError(f"{kind} {tensor.name!r} is given twice")
            names.add(tensor.name)
            if tensor.parameters.classification or tensor.parameters.shared_memory_region:
                raise RequestError(
                    f"{kind} {tensor.name!r} asks for classification or shared memory, which this "
                    "server does not have"
                )
    for given in header.inputs:
        _check_input(given, max_body)
    return header


def _check_input(given: RequestInput, max_body: int) -> None:
    name, size = f"input {given.name!r}", given.parameters.binary_data_size
    if given.datatype not in DTYPES:
        raise RequestError(f"{name} has the datatype {given.datatype!r}; use one of {list(DTYPES)}")
    extent = math.prod(filter(None, given.shape))  # an empty tensor can ask for much, too
    if extent > max_body:
        raise TooLargeError(f"the size of {name}", extent, max_body, "--max-body")
    if (size is None) == (len(given.data) == 0):
        raise RequestError(f"{name} must have either data or a binary_data_size")
    expected = math.prod(given.shape) * DTYPES[given.datatype].itemsize
    if size not in (None, expected):
        raise RequestError(
            f"{name} has a binary_data_size of {size:,}, but {given.datatype} {given.shape} takes "
            f"{expected:,} bytes"
        )


def read_tensors(header: RequestHeader, binary: bytes) -> dict[str, Tensor]:
    """Decode the inputs into host tensors, by name. ``binary`` is what follows the header."""
    tensors, start = {}, 0
    for given in header.inputs:
        size = given.parameters.binary_data_size
        if size is None:
            tensors[given.name] = _from_json(given)
            continue
        if start + size > len(binary):
            raise RequestError(f"the body ends inside input {given.name!r}; see {HEADER_LENGTH}")
        tensors[given.name] = _from_bytes(given, memoryview(binary)[start : start + size])
        start += size
    if start < len(binary):
        excess = len(binary) - start
        raise RequestError(f"the body has {excess:,} bytes that no binary_data_size covers")
    return tensors


def _from_bytes(given: RequestInput, data: memoryview) -> Tensor:
    dtype = DTYPES[given.datatype]
    if not data:
        return torch.empty(given.shape, dtype=dtype, device="cpu")
    aligned = bytearray(data)
    if dtype == torch.bool:
        return torch.frombuffer(aligned, dtype=torch.uint8).view(given.shape) != 0
    return torch.frombuffer(aligned, dtype=dtype).view(given.shape)


def _from_json(given: RequestInput) -> Tensor:
    """Decode an input's ``data``, which may be flat, or nested as its shape says."""
    dtype, name = DTYPES[given.datatype], f"the data of input {given.name!r}"
    is_nested = len(given.shape) > 1 and b"[" in bytes(given.data)[1:]
    depth = len(given.shape) if is_nested else 1
    try:
        tensor = torch.tensor(_decoder(dtype, depth).decode(given.data), dtype=dtype, device="cpu")
    except (msgspec.DecodeError, ValueError, RuntimeError) as error:
        raise RequestError(f"{name} is not {given.datatype} {given.shape}: {error}") from error
    is_nested_otherwise = is_nested and tensor.numel() and list(tensor.shape) != given.shape
    if tensor.numel() != math.prod(given.shape) or is_nested_otherwise:
        raise RequestError(f"{name} has the shape {list(tensor.shape)}, and not {given.shape}")
    return tensor.view(given.shape)


@functools.cache
def _decoder(dtype: torch.dtype, depth: int) -> msgspec.json.Decoder:
    kind: Any = bool if dtype == torch.bool else float
    if dtype != torch.bool and not dtype.is_floating_point:
        bounds = torch.iinfo(dtype)
        kind = Annotated[int, msgspec.Meta(ge=bounds.min, le=min(bounds.max, 2**63 - 1))]
    for _ in range(depth):
        kind = list[kind]
    return msgspec.json.Decoder(kind)


def write_reply(
    model: str, header: RequestHeader, outputs: Mapping[str, Tensor], position: Position
) -> EncodedReply:
    """Encode the outputs that the request asks for, or else all. They must be on the host."""
    are_binary = header.parameters.binary_data_output
    described, parts, num_numbers = [], [], 0
    for wanted in header.outputs or map(RequestedOutput, outputs):
        tensor, is_binary = outputs[wanted.name], wanted.parameters.binary_data
        entry: dict[str, Any] = {"name": wanted.name, "datatype": DATATYPES[tensor.dtype]}
        entry["shape"] = list(tensor.shape)
        flat = tensor.reshape(-1)
        if are_binary if is_binary is None else is_binary:
            parts.append(flat.contiguous().view(torch.uint8).numpy().data if len(flat) else b"")
            entry["parameters"] = {"binary_data_size": tensor.nbytes}
        else:
            num_numbers += len(flat)
            if num_numbers > _MAX_NUMBERS_IN_JSON:
                raise RequestError(
                    f"with output {wanted.name!r}, the reply has over {_MAX_NUMBERS_IN_JSON:,} "
                    "numbers; ask for binary_data"
                )
            entry["data"] = flat.tolist()
        described.append(entry)
    reply: dict[str, Any] = {"model_name": model, "model_version": MODEL_VERSION}
    if header.id is not None:
        reply["id"] = header.id
    reply["parameters"] = {"run_id": position.run_id, "seq": position.seq}
    text = msgspec.json.encode(reply | {"outputs": described})
    return EncodedReply(b"".join([text, *parts]), len(text) if parts else None)
