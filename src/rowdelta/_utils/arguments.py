"""Checks the arguments of the public functions. Each raises an ArgumentError that names one."""

import math
import numbers
import os
from collections.abc import Iterable
from operator import index
from typing import Any

from rowdelta.errors import ArgumentError


def check_type(name: str, value: object, kind: Any, expected: str) -> None:
    """Raise unless ``isinstance(value, kind)``. ``expected`` describes ``kind`` in the error."""
    if not isinstance(value, kind):
        raise ArgumentError(f"{name} must be {expected}, not {type(value).__name__}")


def check_path(name: str, value: Any, expected: str = "a string or a path") -> None:
    check_type(name, value, str | os.PathLike, expected)
    text = os.fspath(value)
    if not isinstance(text, str) or "\0" in text:
        raise ArgumentError(f"{name} must be {expected}, not {text!r}")


def check_flag(name: str, value: object) -> None:
    """Accept a bool, or what commonly stands for one: None, an integer, or a one-element tensor."""
    is_one_element = hasattr(value, "shape") and math.prod(value.shape) == 1
    if not (value is None or is_one_element or isinstance(value, int)):
        raise ArgumentError(f"{name} must be True or False, not {value!r}")


def checked_count(name: str, value: Any, least: int = 1) -> int:
    """Return ``value`` as an int. A whole float, or a tensor of one integer, is accepted too."""
    try:
        count = int(value) if isinstance(value, float) and value.is_integer() else index(value)
    except TypeError:
        count = None
    if count is None or count < least:
        raise ArgumentError(f"{name} must be an integer of at least {least}, not {value!r}")
    return count


def checked_timeout(value: float | None) -> float:
    """Return a timeout in seconds, which is infinite for None."""
    if value is None:
        return math.inf
    check_seconds("timeout", value)
    return float(value)


def check_size(name: str, value: object) -> None:
    """Accept a positive number of bytes. It may be a float, such as 1e9."""
    if not isinstance(value, numbers.Real) or not float(value) >= 1:
        raise ArgumentError(f"{name} must be a positive number of bytes, not {value!r}")


def check_seconds(name: str, value: object, allow_zero: bool = False) -> None:
    if isinstance(value, numbers.Real) and (float(value) > 0 or (allow_zero and value == 0)):
        return
    sign = "zero or positive" if allow_zero else "positive"
    raise ArgumentError(f"{name} must be {sign}, in seconds, not {value!r}")


def checked_names(name: str, given: Iterable[str]) -> list[str]:
    is_flat = getattr(given, "ndim", 1) == 1  # a tensor with no dimensions cannot be iterated
    if isinstance(given, Iterable) and not isinstance(given, str | bytes) and is_flat:
        listed = list(given)
        if all(isinstance(item, str) and item for item in listed):
            return listed
    raise ArgumentError(f"{name} must be a list of names, not {given!r}")
