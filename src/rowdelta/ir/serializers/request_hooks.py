"""Checks for the rebuilt modules that no graph stands in front of. Pickles name this module."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.modules.mc_modules import ManagedCollisionModule

from rowdelta._compat.torch_export import pytree
from rowdelta.ir.inputs import batch_sizes, jagged, malformed, naming, offsets
from rowdelta.ir.runtime import unfilled
from rowdelta.ir.trace import batch_size_hooks
from rowdelta.model.adapters.configs import table_configs
from rowdelta.model.storage.scratch import scratch_child
from rowdelta.tracking.pending.marks import Marks


def check_jagged(
    module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
) -> None:
    """A pre-hook for a rebuilt model. Quantizing moves it over, and then passes no keywords."""
    unfilled.check(module)
    if torch.compiler.is_compiling():
        return
    given = dict(zip(_names(module, len(args)), args, strict=True)) | dict(kwargs or {})
    for name, value in given.items():
        leaves, spec = pytree.tree_flatten(value, is_leaf=jagged.is_jagged)
        for leaf, leaf_name in zip(leaves, naming.of_leaves(spec, name), strict=True):
            flag = jagged.checked(leaf, leaf_name).malformed if jagged.is_jagged(leaf) else None
            if flag is not None:
                malformed.note(flag)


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


def fit_batch_sizes(
    module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
) -> Any:
    """A pre-hook for a rebuilt EmbeddingBagCollection, which trusts per-feature batch sizes."""
    features = args[0] if args else (kwargs or {}).get("features")
    if torch.compiler.is_compiling() or not jagged.has_batch_sizes(features):
        return None
    fitted = _fitted(module, features, "features")
    if kwargs is None:
        return (fitted, *args[1:])
    if args:
        return (fitted, *args[1:]), kwargs
    return args, {**kwargs, "features": fitted}


def _fitted(module: nn.Module, features: KeyedJaggedTensor, name: str) -> KeyedJaggedTensor:
    batch, keys = jagged.checked(features, name), features.keys()
    wanted = [feature for config in table_configs(module) for feature in config.feature_names]
    read = sorted(set(jagged.positions_of(wanted, keys, name)))
    batch = batch_sizes.with_inverse(batch, keys, read, name)
    marks = scratch_child(module)
    if batch.malformed is not None:
        malformed.note(batch.malformed, marks.counts if isinstance(marks, Marks) else None)
    if isinstance(module, EmbeddingBagCollection):
        return batch_sizes.as_features(batch, keys, read)
    return batch_sizes.written_out(batch, keys, read)  # once quantized, it ignores the batch sizes


def validate_loaded_state(module: ManagedCollisionModule, incompatible_keys: object) -> None:
    """Stands for the hook that TorchRec gives an id map, which is local and cannot be pickled."""
    module.validate_state()


# The forward hooks that a rebuild or an export adds, and that are no part of the model.
HOOKS = (check_jagged, check_offsets, fit_batch_sizes, *batch_size_hooks.HOOKS)
