"""TorchRec's object pools. Their tensors are dense state, but not all lie in their buffers."""

import functools
from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor, nn
from torchrec.distributed.keyed_jagged_tensor_pool import ShardedKeyedJaggedTensorPool
from torchrec.distributed.tensor_pool import ShardedTensorPool
from torchrec.modules.keyed_jagged_tensor_pool import KeyedJaggedTensorPool

from rowdelta._compat import torchrec_modules

_WithLookup: TypeAlias = KeyedJaggedTensorPool | ShardedKeyedJaggedTensorPool | ShardedTensorPool


def live_state(module: nn.Module) -> dict[str, Callable[[], Tensor]]:
    """Getters of the tensors that a pool reads and updates, under the names of its buffers.

    The buffers themselves may be ShardedTensors, or have been left behind by ``load_state_dict``.
    """
    if not isinstance(module, _WithLookup):
        return {}
    lookup = torchrec_modules.pool_lookup(module)
    return {
        name: functools.partial(_state, lookup, name) for name, _ in lookup.states_to_register()
    }


def _state(lookup: torchrec_modules.PoolLookup, name: str) -> Tensor:
    return dict(lookup.states_to_register())[name]
