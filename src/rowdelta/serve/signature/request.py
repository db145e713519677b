"""A request as any transport hands it over, and the checks that need no program."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rowdelta.serve.errors import RequestError, TooLargeError
from rowdelta.serve.signature.datatypes import DTYPES

HEADER_LENGTH = "Inference-Header-Content-Length"  # of the JSON before binary tensors, in HTTP
MAX_RANK = 16
UNSUPPORTED_PARAMETERS = ("classification", "shared_memory_region")  # of an input or an output


class InferRequest(NamedTuple):
    """An inference request. No input is decoded until the shapes have passed the limits.

    Attributes:
        shapes: The shape that each input declares.
        decode: Returns a new array of that shape, for an input's name.
        outputs: The outputs that the client asks for. If there are none, it gets all.
        parameters: Those of the request itself, such as ``broadcast``.
        nbytes: The request's size as it was sent.
    """

    shapes: Mapping[str, Sequence[int]]
    decode: Callable[[str], np.ndarray]
    outputs: Sequence[str]
    parameters: Mapping[str, Any]
    nbytes: int


def input_bytes(name: str, datatype: str, shape: Sequence[int], max_body: int) -> int:
    """Check an input's datatype and shape, and return the size of its data in binary."""
    dtype = DTYPES.get(datatype)
    if dtype is None:
        raise RequestError(
            f"input {name!r} has the datatype {datatype!r}; use one of {list(DTYPES)}"
        )
    count = math.prod(shape)
    extent = count or math.prod(filter(None, shape))  # an empty tensor can ask for much, too
    if extent > max_body:
        raise TooLargeError(f"the size of input {name!r}", extent, max_body, "--max-body")
    return count * dtype.itemsize


def check_unique(kind: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise RequestError(f"{kind} {name!r} is given twice")
        seen.add(name)


def refuse_unsupported(kind: str, name: str) -> NoReturn:
    raise RequestError(
        f"{kind} {name!r} asks for classification or shared memory, which this server does not have"
    )
