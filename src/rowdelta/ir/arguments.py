"""Checks of the arguments that the public functions of this package share."""

from collections.abc import Mapping
from typing import Any

import torch

from rowdelta._utils.arguments import check_type
from rowdelta.errors import ArgumentError


def check_keywords(name: str, value: Any) -> None:
    """Check that ``value`` is None, or a mapping with strings as its keys."""
    check_type(name, value, Mapping | None, "a dict")
    for key in value or ():
        check_type(f"each key of {name}", key, str, "a string")


def check_example(args: object, kwargs: object) -> None:
    check_type("args", args, tuple | list, "a tuple of example inputs")
    check_keywords("kwargs", kwargs)


def usable_device(device: Any) -> torch.device:
    """Return ``device`` with its index filled in, or raise ArgumentError if it cannot be used."""
    try:
        return torch.empty(0, device=device).device
    except (TypeError, RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ArgumentError(f"device {device!r} cannot be used: {reason}") from error
