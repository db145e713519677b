"""Checks of the arguments that the public functions of this package share."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from rowdelta.errors import ArgumentError


def require(name: str, value: object, expected: Any, words: str) -> None:
    """Raise unless ``value`` is an instance of ``expected``, which ``words`` describes."""
    if not isinstance(value, expected):
        raise ArgumentError(f"{name} must be {words}, not {type(value).__name__}")


def require_path(name: str, value: Any, words: str = "a path") -> None:
    require(name, value, str | os.PathLike, words)
    text = os.fspath(value)
    if not isinstance(text, str) or "\0" in text:
        raise ArgumentError(f"{name} must be {words}, not {text!r}")


def require_keywords(name: str, value: Any) -> None:
    """None, or a mapping with strings as its keys."""
    require(name, value, Mapping | None, "a dict")
    for key in value or ():
        require(f"each key of {name}", key, str, "a string")


def require_example(args: object, kwargs: object) -> None:
    require("args", args, tuple | list, "a tuple of example inputs")
    require_keywords("kwargs", kwargs)


def require_flag(name: str, value: object) -> None:
    """Strings are refused above all: ``"false"`` is true."""
    if value is not None and not hasattr(value, "__bool__"):
        raise ArgumentError(f"{name} must be True or False, not {value!r}")


def usable_device(device: Any) -> torch.device:
    """``device``, with its index filled in."""
    try:
        return torch.empty(0, device=device).device
    except (TypeError, RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ArgumentError(f"device {device!r} cannot be used: {reason}") from error
