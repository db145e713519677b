"""Checks of arguments, for the public functions. Each error names the argument."""

import numbers
import os
from types import UnionType

from rowdelta.errors import ArgumentError


def check_type(name: str, value: object, kind: type | UnionType, expected: str) -> None:
    """``expected`` says ``kind`` in words."""
    if not isinstance(value, kind):
        raise ArgumentError(f"{name} must be {expected}, not {type(value).__name__}")


def check_path(name: str, value: object) -> None:
    if not isinstance(value, str | os.PathLike) or not isinstance(os.fspath(value), str):
        raise ArgumentError(f"{name} must be a string or a path, not {type(value).__name__}")


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be an integer of at least {least}, not {value!r}")


def check_size(name: str, value: object) -> None:
    """A number of bytes. It may be a float, such as 1e9."""
    if not isinstance(value, numbers.Real) or not float(value) >= 1:
        raise ArgumentError(f"{name} must be a positive number of bytes, not {value!r}")


def check_seconds(name: str, value: object, allow_zero: bool = False) -> None:
    if isinstance(value, numbers.Real) and (float(value) > 0 or (allow_zero and value == 0)):
        return
    sign = "zero or positive" if allow_zero else "positive"
    raise ArgumentError(f"{name} must be {sign}, in seconds, not {value!r}")
