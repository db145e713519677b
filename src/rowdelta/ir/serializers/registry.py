"""The registry of serializers, by qualname. Nothing is ever imported because a file names it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from rowdelta._utils.arguments import check_type
from rowdelta.errors import ArgumentError, ExportError
from rowdelta.specs import qualname

Serialize = Callable[[Any], Any]
Deserialize = Callable[[Any, Any, Mapping[str, Any]], nn.Module]


class Serializer(NamedTuple):
    """How to store the settings of one module class, and to build it from them."""

    cls: type[nn.Module]
    serialize: Serialize
    deserialize: Deserialize


_serializers: dict[str, Serializer] = {}
_aliases: dict[str, str] = {}


def register_serializer(
    cls: type[nn.Module],
    serialize: Serialize | None = None,
    deserialize: Deserialize | None = None,
    *,
    aliases: Sequence[str] = (),
) -> None:
    """Let ``load(..., rebuild=True)`` turn ``cls`` back into a real module.

    Register in the process that exports and in the one that loads.

    Args:
        cls: The exact class. Its subclasses are not covered.
        serialize: ``serialize(module)`` returns its constructor's settings, as JSON data.
        deserialize: ``deserialize(cls, settings, children)`` returns a new module. ``children``
            holds its already rebuilt serializable submodules, by relative name. The saved
            parameters and buffers are put in afterwards. Leave both functions out to use those
            of the nearest registered base class.
        aliases: Qualnames (``module.Class``) that the class had in files written earlier.

    Raises:
        ArgumentError: A function is missing, or an alias belongs to another class.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise ArgumentError(f"cls must be a subclass of nn.Module, not {cls!r}")
    name = qualname(cls)
    base = nearest(cls)
    if serialize is None and deserialize is None and base is not None:
        serialize, deserialize = base.serialize, base.deserialize
    if not callable(serialize) or not callable(deserialize):
        raise ArgumentError(f"{name} needs both a serialize and a deserialize function")
    if isinstance(aliases, str) or not isinstance(aliases, Iterable):
        raise ArgumentError(f"aliases must be a list of qualnames, not {aliases!r}")
    aliases = list(aliases)
    for alias in aliases:
        check_type("each of aliases", alias, str, "a qualname")
        owner = alias if alias in _serializers else _aliases.get(alias, name)
        if owner != name:
            raise ArgumentError(f"alias {alias!r} already stands for {owner}")
    _serializers[name] = Serializer(cls, serialize, deserialize)
    _aliases.update(dict.fromkeys(aliases, name))


def nearest(cls: type) -> Serializer | None:
    """Return the serializer of ``cls`` or of its nearest base. Loading uses ``resolve``."""
    for base in cls.__mro__:
        if qualname(base) in _serializers:
            return _serializers[qualname(base)]
    return None


def resolve(name: str) -> Serializer:
    """Return the serializer for a name in a file: a qualname, an alias or a unique class name."""
    if name in _serializers:
        return _serializers[name]
    if name in _aliases:
        return _serializers[_aliases[name]]
    candidates = sorted(key for key, s in _serializers.items() if s.cls.__name__ == name)
    if len(candidates) == 1:
        return _serializers[candidates[0]]
    if candidates:
        raise ExportError(
            f"the bare class name {name!r} could be any of {candidates}; "
            f"choose one with register_serializer(cls, aliases=[{name!r}])"
        )
    raise ExportError(
        f"no serializer is registered for {name}. Call rowdelta.register_serializer for that "
        f"class (with aliases=[{name!r}] if it has moved), or load with rebuild=False."
    )
