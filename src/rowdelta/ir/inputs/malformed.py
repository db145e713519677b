"""Keeps a malformed request from getting a plausible answer on a device, without a sync.

Raising would make the host wait for the device. So a check there clamps what it finds, which is
safe to index with, and leaves a flag on the device. A set flag turns the outputs to NaN.
"""

import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rowdelta._compat import torch_export
from rowdelta._compat.torch_export import pytree
from rowdelta.errors import ArgumentError
from rowdelta.ir.inputs import naming
from rowdelta.ops import bags

_MESSAGE = "the request has lengths, offsets or inverse indices that do not fit its values"
_DATA_FIELDS = (None, "values", "weights")  # the others say how values are divided into bags

_flags: contextvars.ContextVar[list[Tensor] | None] = contextvars.ContextVar("flags", default=None)


def report(flag: Tensor, counts: Tensor | None = None) -> None:
    """Record a flag that says whether a check has clamped anything, and add it to ``counts``.

    Outside ``run`` there are no outputs to invalidate, so this waits for the device, and raises.
    """
    if counts is not None:
        bags.count_malformed(counts, flag)
    flags = _flags.get()
    if flags is None:
        _raise_if(flag)
    else:
        flags.append(flag)


def run(
    out_spec: pytree.TreeSpec, compute: Callable[..., Sequence[Any]], *args: Any
) -> Sequence[Any]:
    """Return the flat outputs of ``compute(*args)``, invalidated if a check has clamped anything.

    Floats become NaN, and signed integers their lowest value. The lengths and offsets of a jagged
    output stay safe to index with. Other dtypes have no such value, so for them this waits for the
    device, and raises.
    """
    flags: list[Tensor] = []
    context = contextvars.copy_context()  # so that no interrupt can leave the list in place
    context.run(_flags.set, flags)
    outputs = context.run(compute, *args)
    if not flags:
        return outputs
    flag = functools.reduce(lambda first, other: first | other.to(first.device), flags)
    pairs = zip(outputs, naming.jagged_field_of_leaves(out_spec), strict=True)
    return [_invalidated(out, flag) if field in _DATA_FIELDS else out for out, field in pairs]


def assert_in_graph(condition: Tensor, message: str) -> None:
    """Trace an assertion, whose failure a compiled program raises as an ArgumentError."""
    torch_export.assert_in_graph(condition, f"{ArgumentError.__name__}: {message}")


def _invalidated(output: Any, flag: Tensor) -> Any:
    if not isinstance(output, Tensor):
        return output
    if output.is_floating_point() or output.is_complex():
        return torch.where(flag.to(output.device), math.nan, output)
    if output.dtype.is_signed:
        return torch.where(flag.to(output.device), torch.iinfo(output.dtype).min, output)
    _raise_if(flag)
    return output


def _raise_if(flag: Tensor) -> None:
    if torch.compiler.is_compiling():
        assert_in_graph(~flag, _MESSAGE)
    elif flag:
        raise ArgumentError(_MESSAGE)
