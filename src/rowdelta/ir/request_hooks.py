"""Checks for the rebuilt modules that no graph stands in front of. Pickles name this module."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rowdelta.ir import jagged, naming, offsets
from rowdelta.private.torch_export import pytree


def check_jagged(
    module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
) -> None:
    """A pre-hook for a rebuilt model. Quantizing moves it over, and then passes no keywords."""
    if torch.compiler.is_compiling():
        return
    for name, value in [
        *zip(_names(module, len(args)), args, strict=True),
        *(kwargs or {}).items(),
    ]:
        leaves, spec = pytree.tree_flatten(value, is_leaf=jagged.is_jagged)
        for leaf, leaf_name in zip(leaves, naming.of_leaves(spec, name), strict=True):
            if jagged.is_jagged(leaf):
                jagged.checked(leaf, leaf_name)


def _names(module: nn.Module, count: int) -> list[str]:
    """Of the first ``count`` positional arguments of the module."""
    named, rest = _parameters(type(module).forward)
    return [*named[:count], *(f"{rest}[{index}]" for index in range(count - len(named)))]


@functools.lru_cache(maxsize=64)
def _parameters(forward: Callable[..., Any]) -> tuple[list[str], str]:
    """The positional parameters after ``self``, and the name of ``*args``."""
    spec = inspect.getfullargspec(inspect.unwrap(forward))
    return spec.args[1:], spec.varargs or "args"


def check_offsets(
    module: nn.EmbeddingBag, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
) -> None:
    """A pre-hook for an nn.EmbeddingBag inside a rebuilt module."""
    names = ("input", "offsets", "per_sample_weights")
    given = dict(zip(names, args, strict=False)) | dict(kwargs or {})
    ids, starts, weights = map(given.get, names)
    if isinstance(ids, Tensor) and isinstance(starts, Tensor) and ids.dim() == 1:
        offsets.checked(ids, starts, weights, module.include_last_offset, None)


HOOKS = (check_jagged, check_offsets)
