"""Requests and replies of the Open Inference Protocol, with its binary tensor extension.

A body is a JSON header, and then the bytes of the tensors that it gives a ``binary_data_size``.
Nothing here knows the program.
"""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from rowdelta.serve.core.service import MODEL_VERSION
from rowdelta.serve.errors import RequestError, TooLargeError
from rowdelta.serve.http import json_arrays
from rowdelta.serve.signature import datatypes, request
from rowdelta.serve.signature.datatypes import DATATYPES, DTYPES
from rowdelta.serve.signature.request import HEADER_LENGTH, MAX_RANK, InferRequest
from rowdelta.types import Position

_MAX_NUMBERS_IN_JSON = 1 << 22  # in a reply: each takes up to 24 bytes
# All JSON but ``data`` becomes Python objects, which take up to 50 times its size.
_MAX_BYTES_BESIDE_DATA = 1 << 20
_MAX_OBJECTS_AND_QUOTES = 1 << 19
_Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
_ABSENT = (b"", b"null")


class _Parameters(msgspec.Struct, gc=False):
    """The ``parameters`` of an input or an output. Unknown ones are ignored."""

    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str | None = None


class _Input(msgspec.Struct, gc=False):
    """One input of a request. Its ``data`` is not decoded until the shapes pass the limits."""

    name: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MAX_RANK)]
    datatype: str
    data: msgspec.Raw = msgspec.Raw()
    parameters: _Parameters | None = None


class _Output(msgspec.Struct, gc=False):
    """An output that the client asks for."""

    name: str
    parameters: _Parameters | None = None


class _Header(msgspec.Struct, gc=False):
    """The JSON part of a request."""

    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: dict[str, Any] | None = None


class _InputData(msgspec.Struct, gc=False):
    """An input, of which only the extent of its ``data`` is read."""

    data: msgspec.Raw = msgspec.Raw()


class _HeaderData(msgspec.Struct, gc=False):
    """A request, of which only the extents of its ``data`` are read."""

    inputs: list[_InputData]


class EncodedReply(NamedTuple):
    """The body of a reply, and the length of its JSON if binary tensors follow that."""

    body: bytes
    header_length: int | None


_decode_header = msgspec.json.Decoder(_Header).decode
_decode_extents = msgspec.json.Decoder(_HeaderData).decode


class HttpRequest:
    """A request whose JSON has been read, and checked for all that needs no tensor's data.

    Args:
        text: The JSON, which may be the whole body.
    """

    def __init__(self, text: bytes, max_body: int) -> None:
        header = self._header = _read_header(text)
        self._inputs = {given.name: given for given in header.inputs}
        self._shapes = {given.name: given.shape for given in header.inputs}
        if len(self._inputs) < len(header.inputs):
            request.check_unique("input", [given.name for given in header.inputs])
        self._outputs = [wanted.name for wanted in header.outputs or ()]
        request.check_unique("output", self._outputs)
        for wanted in header.outputs or ():
            _check_parameters("output", wanted)
        self._spans: dict[str, slice] = {}  # of the binary inputs, in the body
        self._end = len(text)
        for given in header.inputs:
            if (size := _binary_size(given, max_body)) is not None:
                self._spans[given.name] = slice(self._end, self._end + size)
                self._end += size

    def with_body(self, body: bytes | None) -> InferRequest:
        """Return the request for the server's core. Without a body, only its shapes can be used."""
        if body is not None and len(body) != self._end:
            self._refuse_length(len(body))
        view = memoryview(body or b"")

        def decode(name: str) -> np.ndarray:
            given, span = self._inputs[name], self._spans.get(name)
            if span is None:
                return _from_json(given)
            return datatypes.from_bytes(view[span], DTYPES[given.datatype], given.shape)

        return InferRequest(
            self._shapes, decode, self._outputs, self._header.parameters or {}, self._end
        )

    def reply(
        self, model: str, outputs: Mapping[str, np.ndarray], position: Position
    ) -> EncodedReply:
        """Encode the outputs, each in the form that the request asks for."""
        header = self._header
        are_binary = (header.parameters or {}).get("binary_data_output") is True
        forms = {o.name: o.parameters.binary_data for o in header.outputs or () if o.parameters}
        described: list[dict[str, Any]] = []
        parts, num_numbers = [], 0
        for name, array in outputs.items():
            entry = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
            is_binary = forms.get(name)
            if are_binary if is_binary is None else is_binary:
                parts.append(array.reshape(-1).view(np.uint8).data)
                described.append(entry | {"parameters": {"binary_data_size": array.nbytes}})
                continue
            if (num_numbers := num_numbers + array.size) > _MAX_NUMBERS_IN_JSON:
                what = f"the count of numbers in the reply's JSON, up to output {name!r},"
                raise TooLargeError(what, num_numbers, _MAX_NUMBERS_IN_JSON, "ask for binary_data")
            described.append(entry | {"data": json_arrays.encode(array)})
        reply: dict[str, Any] = {"model_name": model, "model_version": MODEL_VERSION}
        if header.id is not None:
            reply["id"] = header.id
        reply["parameters"] = {"run_id": position.run_id, "seq": position.seq}
        reply["outputs"] = described
        text = msgspec.json.encode(reply)
        return EncodedReply(b"".join([text, *parts]), len(text) if parts else None)

    def _refuse_length(self, length: int) -> None:
        for name, span in self._spans.items():
            if span.stop > length:
                raise RequestError(f"the body ends inside input {name!r}; see {HEADER_LENGTH}")
        excess = length - self._end
        raise RequestError(f"the body has {excess:,} bytes that no binary_data_size covers")


def _read_header(text: bytes) -> _Header:
    is_large = len(text) > _MAX_BYTES_BESIDE_DATA
    if is_large and (count := text.count(b"{") + text.count(b'"')) > _MAX_OBJECTS_AND_QUOTES:
        what = "the number of braces and quotation marks in the JSON"
        raise TooLargeError(what, count, _MAX_OBJECTS_AND_QUOTES, "send binary data")
    if b"NaN" in text or b"Infinity" in text:
        text = json_arrays.quote_non_finite(text)
    try:
        if is_large:
            size = len(text) - sum(len(given.data) for given in _decode_extents(text).inputs)
            if size > _MAX_BYTES_BESIDE_DATA:
                what = "the size of the JSON without its data"
                raise TooLargeError(what, size, _MAX_BYTES_BESIDE_DATA, "pack the features")
        return _decode_header(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"the request is not valid: {error}") from error


def _check_parameters(kind: str, tensor: _Input | _Output) -> None:
    given = tensor.parameters
    if given is not None and (given.classification or given.shared_memory_region):
        request.refuse_unsupported(kind, tensor.name)


def _binary_size(given: _Input, max_body: int) -> int | None:
    """Check an input, and return the size of its binary data, or None if it has JSON."""
    _check_parameters("input", given)
    expected = request.input_bytes(given.name, given.datatype, given.shape, max_body)
    size = None if given.parameters is None else given.parameters.binary_data_size
    has_data = len(given.data) > 4 or bytes(given.data) not in _ABSENT
    if size is None and not has_data and not expected:  # some clients leave out what is empty
        return 0
    if has_data == (size is not None):
        raise RequestError(f"input {given.name!r} must have either data or a binary_data_size")
    if size is not None and size != expected:
        raise RequestError(
            f"input {given.name!r} has a binary_data_size of {size:,}, but {given.datatype} "
            f"{list(given.shape)} takes {expected:,} bytes"
        )
    return size


def _from_json(given: _Input) -> np.ndarray:
    try:
        return json_arrays.decode(bytes(given.data), DTYPES[given.datatype], given.shape)
    except ValueError as error:
        raise RequestError(
            f"the data of input {given.name!r} is not {given.datatype} {list(given.shape)}: {error}"
        ) from error
