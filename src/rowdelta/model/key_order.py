"""Keeps TorchRec's inference and sharded modules from misreading a batch in another order of keys.

They remember where their first batch had each feature, and take later batches on trust.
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
    """A quantized collection can match features by name. A sharded one has to refuse."""
    for module in modules:
        if vars(module).get(MODULE_ATTR_CACHE_FEATURES_ORDER):
            setattr(module, MODULE_ATTR_CACHE_FEATURES_ORDER, False)
        if isinstance(module, ShardedModule) and _FIRST_KEYS not in vars(module):
            module.register_forward_hook(_check_keys, with_kwargs=True)
            vars(module)[_FIRST_KEYS] = None


def _check_keys(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
    """It runs after the call, so that a batch which has raised does not count as the first."""
    features = next(iter([*args, *kwargs.values()]), None)
    if not isinstance(features, KeyedJaggedTensor):
        return
    first = vars(module)[_FIRST_KEYS] = vars(module)[_FIRST_KEYS] or list(features.keys())
    if any(key != expected for key, expected in zip(features.keys(), first, strict=False)):
        raise ArgumentError(
            f"the request has the keys {features.keys()}, but a sharded collection keeps the order "
            f"of its first batch, {first}; permute the request to that"
        )
