"""Keeps TorchRec's quantized and sharded modules from misreading a batch with reordered keys.

They cache the position of each feature in their first batch, and don't check later batches.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.types import ShardedModule
from torchrec.quant.embedding_modules import MODULE_ATTR_CACHE_FEATURES_ORDER

from rowdelta.errors import ArgumentError

_FIRST_KEYS = "_rowdelta_first_keys"


def guard(modules: Iterable[nn.Module]) -> None:
    """Make quantized collections match features by name, and sharded ones refuse another order."""
    for module in modules:
        if vars(module).get(MODULE_ATTR_CACHE_FEATURES_ORDER):
            setattr(module, MODULE_ATTR_CACHE_FEATURES_ORDER, False)
        if isinstance(module, ShardedModule) and _FIRST_KEYS not in vars(module):
            module.register_forward_hook(_check_keys, with_kwargs=True)
            vars(module)[_FIRST_KEYS] = None


def _check_keys(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
    """Compare the keys with those of the first batch that succeeded, hence a hook after forward."""
    features = next(iter([*args, *kwargs.values()]), None)
    if not isinstance(features, KeyedJaggedTensor):
        return
    first = vars(module)[_FIRST_KEYS] = vars(module)[_FIRST_KEYS] or list(features.keys())
    if any(key != expected for key, expected in zip(features.keys(), first, strict=False)):
        raise ArgumentError(
            f"the request has the keys {features.keys()}, but a sharded collection keeps the order "
            f"of its first batch, {first}; permute the request to that"
        )
