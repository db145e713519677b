"""Digests of what a model holds outside its ``state_dict``: numbers, flags and plain tensors.

No log carries these values, and an exported program has them built in. So trainer and program each
keep a digest of every one, and a mismatch shows that the two no longer compute the same function.

An attribute is named by a dotted path, such as ``head.temperature`` or ``config.scales.0``. A
digest is a hash, or ``dtype:hash`` for a tensor.
"""

import argparse
import collections
import dataclasses
import enum
import functools
import inspect
import numbers
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from rowdelta._compat import is_from_a_library, torch_nn
from rowdelta.kernels.transfer import Task
from rowdelta.model.adapters.wrappers import unwrap
from rowdelta.model.eval_mode import overrides_train
from rowdelta.model.view import ModelView, paths_to
from rowdelta.specs import join
from rowdelta.types import dtype_name, dtype_named

_MAX_TENSOR_BYTES = 64 << 10  # the largest tensor that is hashed at every publish
TABLE_SETTINGS = ("padding_idx", "max_norm")  # what a lookup depends on, besides the pooling
MISSING = object()

TORCH_LAYERS = "torch.nn.modules."
# Attributes of torch's layers that are passed on in eval mode too, and change no output there.
FOR_TRAINING = frozenset(["p", "dropout", "momentum", "sparse", "scale_grad_by_freq", "inplace"])

_MAX_ITEMS = 1024  # the longest list or dict that is searched for settings
_MAX_DEPTH = 3  # how deeply configs may be nested
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_CONTAINERS = (
    *(Mapping, list, tuple, collections.deque, *_NAMESPACES),
    *(functools.partial, types.MethodType),  # which hold arguments, or an object
)


def settings_of(view: ModelView) -> dict[str, Any]:
    """Return the numbers and small tensors of the user's modules, and torch's layers' settings.

    It leaves out strings, which may be secret, and whatever the user's ``train`` methods may set.
    """
    found: dict[str, Any] = {}
    set_by_mode = _names_in_train(view)
    for path, module in view.modules.items():
        library = type(module).__module__
        if not is_from_a_library(library):
            for name, value in _own_attributes(module).items():
                if name not in set_by_mode:
                    found |= _settings_in(join(path, name), value, _MAX_DEPTH)
        elif library.startswith(TORCH_LAYERS):
            floats = [name for name, value in vars(module).items() if type(value) is float]
            found |= {join(path, n): vars(module)[n] for n in floats if n not in FOR_TRAINING}
    for fqn, module in table_modules(view):
        for name in TABLE_SETTINGS:
            found[join(fqn, name)] = getattr(module, name)
    return found


def _names_in_train(view: ModelView) -> set[str]:
    """Return every attribute name that the user's ``train`` methods mention."""
    trains = {type(module).train for module in view.modules.values() if overrides_train(module)}
    return {name for train in trains for name in inspect.unwrap(train).__code__.co_names}


def _settings_in(name: str, value: Any, depth: int) -> dict[str, Any]:
    """Return the value by name if it is a setting, or else the settings among its fields."""
    if is_setting(value):
        return {name: value}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: member(value, field.name) for field in dataclasses.fields(value)}
    found: dict[str, Any] = {}
    if depth and has_fields(value):
        for step, item in items_of(value):
            found |= _settings_in(join(name, step), item, depth - 1)
    return found


def table_modules(view: ModelView) -> Iterator[tuple[str, nn.Embedding | nn.EmbeddingBag]]:
    """Yield the fqn and module of each table that is an ``nn.Embedding`` or ``nn.EmbeddingBag``."""
    for fqn in view.tables:
        module = view.bags[fqn].module if fqn in view.bags else find(view, fqn)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            yield fqn, module


def find(view: ModelView, name: str) -> Any:
    """Return the model's attribute of this dotted name, or ``MISSING``. It runs no property."""
    start = next(path for path in reversed(paths_to(name)) if path in view.modules)
    value = view.modules[start]
    for step in filter(None, name.removeprefix(start).split(".")):
        value = member(unwrap(value) if isinstance(value, nn.Module) else value, step)
    return value


def member(owner: object, name: str) -> Any:
    """Return an item of a container or an attribute of any other object, or else ``MISSING``."""
    if isinstance(owner, nn.Module):
        for store in (torch_nn.buffers, torch_nn.parameters, torch_nn.children):
            if name in store(owner):
                return store(owner)[name]
    if is_container(owner):
        return dict(items_of(owner)).get(name, MISSING)
    value = inspect.getattr_static(owner, name, MISSING)
    return getattr(owner, name, MISSING) if inspect.ismemberdescriptor(value) else value


def is_container(value: object) -> bool:
    return isinstance(value, _CONTAINERS)


def has_fields(value: object) -> bool:
    """Return whether the value is a small dict or a namespace, which is digested by item."""
    if isinstance(value, Mapping):
        return len(value) <= _MAX_ITEMS
    return isinstance(value, _NAMESPACES)


def items_of(container: Any) -> Iterable[tuple[str, Any]]:
    """Return each item of a container, with the key or index that a dotted name uses for it."""
    if isinstance(container, _NAMESPACES):
        container = vars(container)
    elif isinstance(container, functools.partial):
        container = {name: getattr(container, name) for name in ("func", "args", "keywords")}
    elif isinstance(container, types.MethodType):
        container = {"__self__": container.__self__, "__name__": container.__name__}
    items = container.items() if isinstance(container, Mapping) else enumerate(container)
    return ((str(key).replace(".", "%2E"), value) for key, value in items)


def digests_of(
    values: Mapping[str, Any], like: Mapping[str, str] | None = None
) -> Task[dict[str, str]]:
    """Compute the digest of each value, with one sync if any tensor is on a device.

    Args:
        like: Digests to compare the result with. A tensor is cast to the dtype of its entry, since
            a program may come from a copy of the model in another precision.
    """
    names = [name for name, value in values.items() if isinstance(value, Tensor)]
    on_host = yield [values[name].detach() for name in names]
    digests = {}
    for name, value in values.items():
        if value is None:  # as are nearly all settings of tables
            digests[name] = _DIGEST_OF_NONE
            continue
        text = _text_of([step for step, _ in items_of(value)] if has_fields(value) else value)
        digests[name] = _hash(text.encode())
    for name, tensor in zip(names, on_host, strict=True):
        if dtype := dtype_in((like or {}).get(name, "")):
            tensor = tensor.to(dtype_named(dtype))
        flat = tensor.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        data = flat.view(-1).view(torch.uint8).numpy().tobytes()
        digests[name] = f"{dtype_name(tensor)}:{_hash(str(tuple(tensor.shape)).encode() + data)}"
    return digests


def dtype_in(digest: str) -> str:
    """Return the name of the dtype in a tensor's digest, or an empty string for another digest."""
    return digest.rpartition(":")[0]


def has_values(value: object) -> bool:
    """Return False for ``MISSING``, a meta, sparse or quantized tensor, or a tensor subclass."""
    if not isinstance(value, Tensor):
        return value is not MISSING
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return is_plain and not value.is_meta and not value.is_quantized


def _own_attributes(module: nn.Module) -> dict[str, Any]:
    buffers, transient = torch_nn.buffers(module), torch_nn.transient_buffers(module)
    plain = {k: v for k, v in vars(module).items() if k not in torch_nn.MODULE_INTERNALS}
    return plain | {name: buffers[name] for name in sorted(transient) if name in buffers}


def is_setting(value: object) -> bool:
    """Return whether the value is None, a number, a short list of numbers or a small tensor."""
    if isinstance(value, Tensor):
        return has_values(value) and value.nbytes <= _MAX_TENSOR_BYTES
    if isinstance(value, list | tuple):
        return len(value) <= _MAX_ITEMS and all(isinstance(v, numbers.Real) for v in value)
    return value is None or isinstance(value, numbers.Real)


def _text_of(value: Any) -> str:
    """Return text that equal values share in any process. Of unknown objects, only names count."""
    if value is None or isinstance(value, bool | str | bytes | enum.Enum | range | slice):
        return repr(value)
    if isinstance(value, numbers.Integral):
        return repr(int(value))
    if isinstance(value, numbers.Real):
        number = float(value)
        return repr(int(number) if number.is_integer() else number)
    if isinstance(value, np.ndarray | np.generic):
        return _text_of(value.tolist())
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_text_of, value)))
    if is_container(value):
        return repr([(step, _text_of(item)) for step, item in items_of(value)])
    return "a tensor" if isinstance(value, Tensor) else getattr(value, "__name__", "an object")


def _hash(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


_DIGEST_OF_NONE = _hash(_text_of(None).encode())
