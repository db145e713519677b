"""Checks for the rebuilt modules that no graph stands in front of. Pickles name this module."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rowdelta.ir import jagged, offsets
from rowdelta.private.torch_export import pytree


def check_jagged(
    module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
) -> None:
    """A pre-hook for a rebuilt model. Quantizing moves it over, and then passes no keywords."""
    if torch.compiler.is_compiling():
        return
    given = {f"args[{index}]": value for index, value in enumerate(args)} | dict(kwargs or {})
    for name, value in given.items():
        for leaf in pytree.tree_leaves(value, is_leaf=jagged.is_jagged):
            if jagged.is_jagged(leaf):
                jagged.checked(leaf, name)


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
