"""Checks and copies what a user attaches to a commit."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import msgspec

from rowdelta._utils.arguments import check_type
from rowdelta.errors import ArgumentError

MAX_BYTES = 64 << 10
MAX_DEPTH = 32  # so that no reader runs out of stack

_TOO_LARGE = f"metadata must take at most {MAX_BYTES} bytes as JSON"


def checked_metadata(metadata: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return a copy, as readers will get it. Raise ArgumentError if JSON would change it."""
    check_type("metadata", metadata, dict | None, "a dict")
    if metadata is None:
        return None
    plain = _plain(metadata, "metadata", 0, itertools.count(1))
    try:
        data = msgspec.json.encode(plain)
        copy = msgspec.json.decode(data)
    except (ValueError, OverflowError, msgspec.MsgspecError) as error:
        raise ArgumentError(f"metadata cannot be stored as JSON: {error}") from error
    if len(data) > MAX_BYTES:
        raise ArgumentError(f"{_TOO_LARGE}, not {len(data)}")
    if copy != plain:
        raise ArgumentError("metadata holds a number that would not come back from JSON as it is")
    return copy


def _plain(value: object, path: str, depth: int, counter: Iterator[int]) -> Any:
    """Copy a value into built-in types. ``counter`` counts values, to stop early at too many."""
    if next(counter) > MAX_BYTES:
        raise ArgumentError(_TOO_LARGE)
    if depth > MAX_DEPTH:
        raise ArgumentError(f"metadata must be nested at most {MAX_DEPTH} levels deep")
    if isinstance(value, list):
        return [_plain(item, f"{path}[{i}]", depth + 1, counter) for i, item in enumerate(value)]
    if not isinstance(value, dict):
        return _scalar(value, path)
    copy = {}
    for key, item in value.items():
        check_type(f"each key of {path}", key, str, "a string")
        name = _scalar(key, path)
        copy[name] = _plain(item, f"{path}[{name[:40]!r}]", depth + 1, counter)
    return copy


def _scalar(value: object, path: str) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # an enum's own would give its name
    if isinstance(value, int):
        return int(value)
    if not isinstance(value, float):
        raise ArgumentError(
            f"{path} must be a dict, list, string, int, float, bool or None, to come back from "
            f"JSON as it is, not {type(value).__name__}"
        )
    if not math.isfinite(value):
        raise ArgumentError(f"{path} is {value}, which JSON cannot hold")
    return float(value)
