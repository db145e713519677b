"""Hooks that make rebuilt modules check their inputs, as the graph did before the rebuild."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.modules.mc_modules import ManagedCollisionModule

from rowdelta._compat.torch_export import pytree
from rowdelta.ir.inputs import graph_checks, jagged, malformed, naming
from rowdelta.ir.inputs.batch_sizes import fit_batch_sizes
from rowdelta.ir.runtime import unfilled


def check_jagged(
    module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
) -> None:
    """Check the jagged tensors of a request, as the pre-hook of a model that was rebuilt whole.

    Quantizing moves the hook to the new module, which calls it without ``kwargs``.
    """
    unfilled.check(module)
    if torch.compiler.is_compiling():
        return
    given = dict(zip(_names(module, len(args)), args, strict=True)) | dict(kwargs or {})
    for name, value in given.items():
        leaves, spec = pytree.tree_flatten(value, is_leaf=jagged.is_jagged)
        for leaf, leaf_name in zip(leaves, naming.of_leaves(spec, name), strict=True):
            flag = jagged.checked(leaf, leaf_name).malformed if jagged.is_jagged(leaf) else None
            if flag is not None:
                malformed.report(flag)


def _names(module: nn.Module, count: int) -> list[str]:
    """Name the first ``count`` positional arguments of the module."""
    named, rest = _parameters(type(module).forward)
    return [*named[:count], *(f"{rest}[{index}]" for index in range(count - len(named)))]


@functools.lru_cache(maxsize=64)
def _parameters(forward: Callable[..., Any]) -> tuple[list[str], str]:
    """Return the positional parameters after ``self``, and the name of ``*args``."""
    spec = inspect.getfullargspec(inspect.unwrap(forward))
    return spec.args[1:], spec.varargs or "args"


def check_offsets(
    module: nn.EmbeddingBag, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
) -> None:
    """Check the offsets, as the pre-hook of an nn.EmbeddingBag inside a rebuilt module."""
    names = ("input", "offsets", "per_sample_weights")
    given = dict(zip(names, args, strict=False)) | dict(kwargs or {})
    ids, starts, weights = map(given.get, names)
    if isinstance(ids, Tensor) and isinstance(starts, Tensor) and ids.dim() == 1:
        graph_checks.check_offsets(ids, starts, weights, module.include_last_offset, None)


def validate_loaded_state(module: ManagedCollisionModule, incompatible_keys: object) -> None:
    """Replace TorchRec's load hook of an id map, which is local and so cannot be pickled."""
    module.validate_state()


# The forward hooks that a rebuild adds, and that are no part of the model.
HOOKS = (check_jagged, check_offsets, fit_batch_sizes)
