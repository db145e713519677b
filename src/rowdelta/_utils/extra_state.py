"""Turns what a module's ``get_extra_state`` returns into JSON data and back, without a pickle.

None, booleans, integers, finite floats, strings and lists are stored as they are. Any other value
becomes an object whose one key names its type. ir/log.md specifies the encoding.
"""

import base64
import math
import numbers
from collections.abc import Mapping
from typing import Any

import msgspec
import safetensors.torch
from torch import Tensor

from rowdelta.errors import FormatError, TrackingError

MAX_BYTES = 1 << 20  # for all modules together, since each record of a log holds it all
MAX_DEPTH = 32


def encode(states: Mapping[str, object]) -> dict[str, Any]:
    """Encode the extra state of each module, keyed by the module's path.

    Raises:
        TrackingError: Only a pickle could hold some value, or the total is over ``MAX_BYTES``.
    """
    encoded, size = {}, 0
    for path, state in states.items():
        try:
            encoded[path] = _encode(state, depth=0)
            size += len(msgspec.json.encode(encoded[path]))
        except (TypeError, ValueError, OverflowError) as error:
            raise TrackingError(
                f"the extra state of {path or 'the model'!r} cannot be published: {error}"
            ) from error
        if size > MAX_BYTES:
            raise TrackingError(
                f"with that of {path or 'the model'!r}, the extra state takes over {MAX_BYTES:,} "
                "bytes; keep large tensors in buffers"
            )
    return encoded


def decode(encoded: Mapping[str, Any]) -> dict[str, Any]:
    """Reverse ``encode``, with tensors on the CPU. Damaged data raises FormatError."""
    try:
        return {path: _decode(value) for path, value in encoded.items()}
    except Exception as error:
        raise FormatError(f"the extra state of a commit is damaged: {error!r}") from error


def _encode(value: object, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested over {MAX_DEPTH} levels deep")
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else {"float": repr(float(value))}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Tensor):
        data = safetensors.torch.save({"tensor": value.detach().cpu().contiguous()})
        return {"tensor": base64.b64encode(data).decode()}
    if isinstance(value, Mapping):
        return {"dict": [_encode(list(item), depth) for item in value.items()]}
    if type(value) is tuple:
        return {"tuple": _encode(list(value), depth)}
    if isinstance(value, list):
        return [_encode(item, depth + 1) for item in value]
    raise TypeError(
        f"it holds a {type(value).__name__}, and may hold only tensors, numbers, strings, bytes, "
        "None, lists, tuples and dicts"
    )


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    match kind:
        case "float":
            return float(content)
        case "bytes":
            return base64.b64decode(content)
        case "tensor":
            return safetensors.torch.load(base64.b64decode(content))["tensor"]
        case "dict":
            return dict(_decode(content))
        case "tuple":
            return tuple(_decode(content))
    raise ValueError(f"no value is a {kind!r}")
