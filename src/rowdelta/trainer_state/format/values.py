"""Turns an entry into JSON data and a list of tensors, and back. ir/log.md is the specification.

It adds to the encoding of a module's extra state the types that optimizers, generators and data
loaders keep. Nothing is pickled.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from rowdelta._compat import torch_nn, torchrec_optim
from rowdelta._utils import extra_state
from rowdelta.errors import DeltaError
from rowdelta.types import dtype_name, dtype_named

_FACTORIES = {cls.__name__: cls for cls in (bool, dict, float, int, list, set, str)}
_DICTS = {cls.__name__: cls for cls in (collections.Counter, collections.OrderedDict)}


def encode(value: object) -> tuple[Any, list[Tensor]]:
    """Return JSON data, and the tensors that it refers to by index.

    Raises:
        TypeError: Only a pickle could hold some part.
        ValueError: It is nested too deeply.
    """
    tensors: list[Tensor] = []

    def as_plain(part: Any) -> tuple[str, Any] | None:
        if not isinstance(part, Tensor) or part.is_sparse:
            return _as_plain(part)
        if torchrec_optim.is_distributed(part):
            raise TypeError(f"it holds a {type(part).__name__}; pass its optimizer itself")
        if part.layout != torch.strided or part.is_quantized or part.is_meta:
            raise TypeError("it holds a tensor that is quantized, compressed or on the meta device")
        tensors.append(part.detach())
        return "tensor", len(tensors) - 1

    return extra_state.encode_value(value, as_plain), tensors


def decode(encoded: Any, tensors: Sequence[Tensor]) -> Any:
    return extra_state.decode_value(encoded, _DECODERS | {"tensor": tensors.__getitem__})


def agreed_value(saved: Mapping[str, Any], names: Sequence[str]) -> Any:
    """Return the entry of several parameters that now share one, as in a group or a kernel.

    Raises:
        DeltaError: Their saved entries differ.
    """
    first, *others = names
    encoded, tensors = encode(saved[first])
    for name in others:
        its_encoded, its_tensors = encode(saved[name])
        if its_encoded != encoded or not all(map(_are_equal, tensors, its_tensors)):
            raise DeltaError(f"{first!r} and {name!r} were saved apart, and now share one value")
    return saved[first]


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.cpu(), second.cpu())


def _as_plain(value: Any) -> tuple[str, Any] | None:
    """Return the name of a value's type and its contents, unless extra state can hold it as is."""
    cls = type(value)
    if isinstance(value, Tensor):  # sparse, as SGD's momentum can be
        indices, values = torch_nn.sparse_indices(value), torch_nn.sparse_values(value)
        return "sparse", [indices, values, list(value.shape), value.is_coalesced()]
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
        kind = "ndarray" if isinstance(value, np.ndarray) else "numpy scalar"
        return kind, torch.from_numpy(np.array(value, order="C"))
    if cls in (set, frozenset):  # sorted, so that equal sets are encoded alike
        return cls.__name__, sorted(value, key=lambda item: msgspec.json.encode(encode(item)[0]))
    if cls in _DICTS.values():
        return cls.__name__, dict(value)
    if cls is collections.defaultdict:
        if value.default_factory not in _FACTORIES.values():
            raise TypeError("it holds a defaultdict whose default is no built-in type")
        return "defaultdict", [value.default_factory.__name__, dict(value)]
    if cls is collections.deque:
        return "deque", [list(value), value.maxlen]
    if cls is torch.Size:
        return "size", list(value)
    if cls is torch.dtype:
        return "dtype", dtype_name(value)
    if cls is torch.device:
        return "device", str(value)
    return None


def _sparse(parts: list[Any]) -> Tensor:
    indices, values, shape, is_coalesced = parts
    return torch.sparse_coo_tensor(
        indices,
        values,
        shape,
        device=values.device,
        is_coalesced=is_coalesced,
        check_invariants=True,
    )


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "sparse": _sparse,
    "ndarray": Tensor.numpy,
    "numpy scalar": lambda tensor: tensor.numpy()[()],
    "set": set,
    "frozenset": frozenset,
    **_DICTS,
    "defaultdict": lambda parts: collections.defaultdict(_FACTORIES[parts[0]], parts[1]),
    "deque": lambda parts: collections.deque(*parts),
    "size": torch.Size,
    "dtype": dtype_named,
    "device": torch.device,
}
