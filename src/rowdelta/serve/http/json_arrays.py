"""Arrays in JSON: the ``data`` of an input or an output.

JSON has no NaN or infinity. Requests may have the bare words that Python and Triton write, or the
same words as strings. Replies have the strings, which every JSON parser takes and NumPy converts.
"""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from rowdelta.serve.signature.datatypes import is_finite, is_float

# Text and numbers are converted in pieces, as a number takes 32 bytes while it is a Python object.
_PIECE_BYTES = 1 << 17
_PIECE_NUMBERS = 1 << 14
_STRING = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)', re.DOTALL)  # an open one ends with the text
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_NonFinite = Literal["NaN", "Infinity", "-Infinity"]


def quote_non_finite(text: bytes) -> bytes:
    """Turn the bare words NaN, Infinity and -Infinity into strings, which makes the text JSON."""
    parts = _STRING.split(text)
    for index in range(0, len(parts), 2):
        part = parts[index].replace(b"NaN", b'"NaN"').replace(b"Infinity", b'"Infinity"')
        parts[index] = part.replace(b'-"Infinity"', b'"-Infinity"')
    return b"".join(parts)


def decode(text: bytes, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    """Decode valid JSON that is a flat list, or nested as ``shape`` says. Raises ValueError.

    Its brackets and commas are compared with the shape before any number is decoded.
    """
    count, structure = math.prod(shape), text.translate(None, _NOT_STRUCTURE)
    if not (_has_shape(structure, [count]) or _has_shape(structure, shape)):
        raise ValueError("it has another number of elements, or is nested in another way")
    if not count:
        if text.translate(None, b"[], \t\r\n"):
            raise ValueError("it is not empty")
        return np.empty(shape, dtype)
    array, start = np.empty(count, dtype), 0
    for piece in _pieces(text.translate(None, b"[]")):
        numbers = _decode_numbers(piece, dtype)
        with np.errstate(over="ignore"):  # a number beyond the dtype becomes infinite, as in torch
            array[start : start + len(numbers)] = numbers
        start += len(numbers)
    if start != count:
        raise ValueError(f"it has {start} elements")
    return array.reshape(shape)


def _has_shape(structure: bytes, shape: Sequence[int]) -> bool:
    expected = b""
    for size in reversed(shape):
        if size * len(expected) > len(structure) or size - 1 > len(structure):
            return False
        expected = b"[" + ((expected + b",") * size)[:-1] + b"]"
    return bool(shape) and structure == expected


def _pieces(numbers: bytes) -> Iterator[bytes]:
    start = 0
    while (end := numbers.find(b",", start + _PIECE_BYTES)) >= 0:
        yield numbers[start:end]
        start = end + 1
    yield numbers[start:]


def _decode_numbers(piece: bytes, dtype: np.dtype) -> Any:
    try:
        numbers = _decoder(dtype).decode(b"[" + piece + b"]")
    except msgspec.DecodeError as error:
        raise ValueError(str(error).partition(" - at ")[0]) from error
    if is_float(dtype):
        return np.array(numbers, float)
    if dtype.kind != "b" and numbers:
        bounds = np.iinfo(dtype)
        for extreme in (min(numbers), max(numbers)):
            if not bounds.min <= extreme <= bounds.max:
                raise ValueError(f"{extreme} is out of its range")
    return np.array(numbers, dtype)


@functools.cache
def _decoder(dtype: np.dtype) -> msgspec.json.Decoder:
    if is_float(dtype):
        return msgspec.json.Decoder(list[float | _NonFinite])
    return msgspec.json.Decoder(list[bool] if dtype.kind == "b" else list[int])


def encode(array: np.ndarray) -> msgspec.Raw:
    """Encode an array as a flat list."""
    flat, pieces = array.reshape(-1), []
    for start in range(0, len(flat), _PIECE_NUMBERS):
        piece = flat[start : start + _PIECE_NUMBERS]
        numbers = piece.tolist()
        if not is_finite(piece):
            numbers = list(map(_as_json, numbers))
        pieces.append(msgspec.json.encode(numbers)[1:-1])
    return msgspec.Raw(b"[%b]" % b",".join(pieces))


def _as_json(number: float) -> float | _NonFinite:
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"
