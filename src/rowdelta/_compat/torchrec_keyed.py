"""Has ``torch.export`` keep a KeyedTensor's ``key_dim``, which TorchRec drops when it flattens one.

A ``key_dim`` other than 1 becomes a third item of the context. Any other KeyedTensor is flattened
as before, so its specs, and the files that hold them, do not change.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import _pytree as fx_pytree
from torchrec import KeyedTensor

from rowdelta._compat.torch_export import pytree

_ORIGINAL = pytree.SUPPORTED_NODES[KeyedTensor]
_ORIGINAL_FLATTEN_SPEC = fx_pytree.SUPPORTED_NODES[KeyedTensor]


def key_dim_in(context: Any) -> int:
    return context[2] if len(context) > 2 else 1


def keep_key_dim() -> None:
    """Replace TorchRec's functions, for the life of the process."""
    own = _ORIGINAL._replace(flatten_fn=_flatten, unflatten_fn=_unflatten)
    pytree.SUPPORTED_NODES[KeyedTensor] = own
    fx_pytree.SUPPORTED_NODES[KeyedTensor] = _flatten_spec


def _flatten(keyed: KeyedTensor) -> tuple[list[Tensor], Any]:
    values, context = _ORIGINAL.flatten_fn(keyed)
    return values, context if keyed.key_dim() == 1 else (*context, keyed.key_dim())


def _unflatten(values: Any, context: Any) -> KeyedTensor:
    return KeyedTensor(context[0], context[1], values[0], key_dim_in(context))


def _flatten_spec(keyed: KeyedTensor, spec: pytree.TreeSpec) -> list[Tensor]:
    if key_dim_in(spec.context) == 1:
        return _ORIGINAL_FLATTEN_SPEC(keyed, spec)
    return [torch.cat([keyed[key] for key in spec.context[0]], key_dim_in(spec.context))]
