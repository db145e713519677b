"""Turns what a module's ``get_extra_state`` returns into JSON data and back, without a pickle.

None, booleans, integers, finite floats, strings and lists are stored as they are. Any other value
becomes an object whose one key names its type. ir/log.md specifies the encoding.
"""

import base64
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import safetensors.torch
from torch import Tensor

from rowdelta.errors import FormatError, TrackingError

MAX_BYTES = 1 << 20  # for all modules together, since each record of a log holds it all
MAX_DEPTH = 32

# For a caller that stores further types. It gives the name of a value's type and its contents, or
# None for a value that it leaves alone.
Extension = Callable[[Any], tuple[str, Any] | None]


def encode(states: Mapping[str, object]) -> dict[str, Any]:
    """Encode the extra state of each module, keyed by the module's path.

    Raises:
        TrackingError: Only a pickle could hold some value, or the total is over ``MAX_BYTES``.
    """
    encoded, size = {}, 0
    for path, state in states.items():
        try:
            encoded[path] = encode_value(state)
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
        return {path: decode_value(value, {}) for path, value in encoded.items()}
    except Exception as error:
        raise FormatError(f"the extra state of a commit is damaged: {error!r}") from error


def encode_value(value: object, extension: Extension | None = None, depth: int = 0) -> Any:
    """Encode one value. Raises TypeError or ValueError."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested over {MAX_DEPTH} levels deep")
    if value is None or type(value) in (bool, int, str):
        return value
    if extension is not None and (extended := extension(value)) is not None:
        kind, content = extended
        return {kind: encode_value(content, extension, depth)}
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
        return {"dict": [encode_value(list(item), extension, depth) for item in value.items()]}
    if type(value) is tuple:
        return {"tuple": encode_value(list(value), extension, depth)}
    if isinstance(value, list):
        return [encode_value(item, extension, depth + 1) for item in value]
    raise TypeError(
        f"it holds a {type(value).__name__}, and may hold only tensors, numbers, strings, bytes, "
        "None, lists, tuples and dicts"
    )


def decode_value(value: Any, extensions: Mapping[str, Callable[[Any], Any]]) -> Any:
    """Reverse ``encode_value``. ``extensions`` make values of further types from contents."""
    if isinstance(value, list):
        return [decode_value(item, extensions) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in extensions:
        return extensions[kind](decode_value(content, extensions))
    match kind:
        case "float":
            return float(content)
        case "bytes":
            return base64.b64decode(content)
        case "tensor":
            return safetensors.torch.load(base64.b64decode(content))["tensor"]
        case "dict":
            return dict(decode_value(content, extensions))
        case "tuple":
            return tuple(decode_value(content, extensions))
    raise ValueError(f"no value is a {kind!r}")
