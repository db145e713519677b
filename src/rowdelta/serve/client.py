"""``Client``: calls a server with the arguments that the model itself takes."""

import dataclasses
import http.client
import json
import urllib.parse
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor

from rowdelta._compat.torch_export import pytree
from rowdelta._utils.arguments import check_flag, check_type, checked_timeout
from rowdelta._utils.redaction import redacted
from rowdelta.errors import ArgumentError, StreamError
from rowdelta.ir.inputs import inverse_indices
from rowdelta.serve.signature import datatypes
from rowdelta.serve.signature.request import HEADER_LENGTH
from rowdelta.types import Position, dtype_name

_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
_CALLERS_FAULT = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


class Request(NamedTuple):
    """A call of the model, as the protocol's named inputs and request parameters."""

    inputs: dict[str, np.ndarray]
    parameters: dict[str, str | bool]

    def to_http(self) -> tuple[bytes, dict[str, str]]:
        """Return the body and headers for ``POST /v2/models/NAME/infer``, with binary tensors."""
        described = [
            {
                "name": name,
                "datatype": datatypes.DATATYPES[array.dtype],
                "shape": array.shape,
                "parameters": {"binary_data_size": array.nbytes},
            }
            for name, array in self.inputs.items()
        ]
        parameters = self.parameters | {"binary_data_output": True}
        text = json.dumps({"inputs": described, "parameters": parameters}).encode()
        body = b"".join([text, *(array.tobytes() for array in self.inputs.values())])
        return body, {HEADER_LENGTH: str(len(text)), "Content-Type": "application/octet-stream"}


class Reply(NamedTuple):
    """The model's outputs by name, and the position of the commit that computed them."""

    outputs: dict[str, Tensor]
    position: Position


class Client:
    """Calls ``rowdelta serve`` over HTTP, with the arguments of the model's ``forward``.

    It keeps one connection open, so give each thread its own client. Each KeyedJaggedTensor is sent
    packed, with its keys, so they may come in any order and include some that the model ignores.

    Args:
        url: The server's address, such as ``"http://localhost:8000"``.
        name: The server's ``--name``.
        broadcast: Let inputs of one example count for all, such as a user's beside N candidates.
        timeout: How many seconds to wait for the server.
    """

    def __init__(
        self, url: str, name: str = "model", *, broadcast: bool = False, timeout: float = 60.0
    ) -> None:
        check_type("url", url, str, "an address such as 'http://localhost:8000'")
        check_type("name", name, str, "the model's name")
        check_flag("broadcast", broadcast)
        self._url, self._broadcast = redacted(url), broadcast
        try:
            parts = urllib.parse.urlsplit(url)
            if parts.scheme not in _CONNECTIONS or not parts.hostname:
                raise ValueError("it must begin with http:// or https:// and a host")
            connect = _CONNECTIONS[parts.scheme]
            self._connection = connect(parts.hostname, parts.port, timeout=checked_timeout(timeout))
        except (ValueError, http.client.InvalidURL) as error:
            raise ArgumentError(f"cannot call {self._url!r}: {error}") from error
        self._path = f"{parts.path.rstrip('/')}/v2/models/{urllib.parse.quote(name, safe='')}"
        self._metadata: dict[str, Any] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Reply:
        """Run the model.

        Raises:
            ArgumentError: The request does not fit the model, or is over a limit.
            StreamError: The server is out of reach, or cannot serve now.
        """
        known = self._metadata
        try:
            return self._infer(self.request(*args, **kwargs))
        except ArgumentError:
            if known is None or self.metadata() == known:
                raise
        return self._infer(self.request(*args, **kwargs))  # the server has a new program

    def request(self, /, *args: Any, **kwargs: Any) -> Request:
        """Turn a call into a request without sending it, such as for tritonclient's gRPC client."""
        metadata = self._metadata or self.metadata()
        names = metadata["properties"]["arguments"]
        if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            raise ArgumentError(
                f"the model takes {names} by position, but got {len(args)} and {list(kwargs)}"
            )
        request = Request({}, {"broadcast": True} if self._broadcast else {})
        for name, value in _leaves(dict(zip(names, args, strict=False)) | kwargs, ""):
            _add_to(request, name, value, metadata["properties"]["constants"])
        return request

    def metadata(self) -> dict[str, Any]:
        """Fetch the names, datatypes and shapes of the model's inputs and outputs."""
        metadata = self._metadata = json.loads(self._send("GET", self._path, None, {})[0])
        return metadata

    def close(self) -> None:
        """Close the connection. The next call opens another."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _infer(self, request: Request) -> Reply:
        body, headers = self._send("POST", f"{self._path}/infer", *request.to_http())
        start = int(headers.get(HEADER_LENGTH, len(body)))
        reply, outputs = json.loads(body[:start]), {}
        for output in reply["outputs"]:
            end = start + output["parameters"]["binary_data_size"]
            dtype = datatypes.DTYPES[output["datatype"]]
            array = datatypes.from_bytes(memoryview(body)[start:end], dtype, output["shape"])
            outputs[output["name"]], start = datatypes.to_tensor(array), end
        return Reply(outputs, Position(reply["parameters"]["run_id"], reply["parameters"]["seq"]))

    def _send(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str]
    ) -> tuple[bytes, http.client.HTTPMessage]:
        was_open = self._connection.sock is not None
        try:
            self._connection.request(method, path, body, headers)
            response = self._connection.getresponse()
            data = response.read()
        except BaseException as error:
            self.close()
            if was_open and isinstance(error, ConnectionError):  # the server had closed it
                return self._send(method, path, body, headers)
            if isinstance(error, OSError | http.client.HTTPException):
                raise StreamError(f"{self._url!r} does not answer: {error!r}") from error
            raise
        if response.status == HTTPStatus.OK:
            return data, response.headers
        try:
            message = json.loads(data)["error"]
        except (ValueError, KeyError, TypeError):  # a proxy has answered
            message = f"{self._url!r} answers {response.status} {response.reason!r}"
        raise (ArgumentError if response.status in _CALLERS_FAULT else StreamError)(message)


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield what is inside dicts, lists, tuples and dataclasses, with the server's name for it."""
    items: Any
    if isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif pytree.is_namedtuple(value):
        items = value._asdict().items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    else:
        yield path, value
        return
    for key, item in items:
        yield from _leaves(item, f"{path}.{key}" if path else str(key))


def _add_to(request: Request, name: str, value: Any, constants: Mapping[str, str]) -> None:
    if name in constants:
        if repr(value) != constants[name]:
            raise ArgumentError(f"{name} was {constants[name]} at export, and cannot change")
    elif isinstance(value, KeyedJaggedTensor | JaggedTensor):
        for field, tensor in _jagged_fields(value).items():
            _add_to(request, f"{name}.{field}", tensor, {})
        if isinstance(value, KeyedJaggedTensor):
            request.parameters[f"{name}.keys"] = json.dumps(value.keys())
    elif isinstance(value, Tensor | np.ndarray | np.number | int | float | list):
        request.inputs[name] = _as_array(name, value)
    elif value is not None:
        raise ArgumentError(f"{name} is a {type(value).__name__}, which cannot be sent")


def _jagged_fields(jagged: KeyedJaggedTensor | JaggedTensor) -> dict[str, Any]:
    fields = {"values": jagged.values(), "lengths": jagged.lengths()}
    fields["weights"] = jagged.weights_or_none()
    if isinstance(jagged, KeyedJaggedTensor):
        if jagged.variable_stride_per_key():
            fields["stride_per_key"] = jagged.stride_per_key()
        if (inverse := jagged.inverse_indices_or_none()) is not None:
            fields["inverse_indices"] = inverse_indices.rows_for(inverse, jagged.keys())
    return fields


def _as_array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        is_known = dtype_name(value) in datatypes.BY_TORCH_NAME
        array = datatypes.to_array(value.cpu()) if is_known else None
    else:
        array = value if isinstance(value, np.ndarray) else np.array(value, ndmin=1)
    if array is None or array.dtype not in datatypes.DATATYPES:
        raise ArgumentError(f"{name} has a dtype for which the protocol has no datatype")
    return array
