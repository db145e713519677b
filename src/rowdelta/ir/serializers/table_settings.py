"""Converts a table's config to and from JSON data, with every attribute that it has.

The fields that every config has come first. ``"class"`` names a subclass, and ``"more"`` holds the
attributes that are not at TorchRec's defaults. In there, a value that JSON has no form for is a
mapping from its kind to its parts. A class is only looked for among those that are imported.
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterator
from enum import Enum
from typing import Any

from torch import nn
from torchrec import DataType, EmbeddingBagConfig, EmbeddingConfig, PoolingType
from torchrec.modules import embedding_configs
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from rowdelta.errors import ExportError
from rowdelta.specs import qualname

Settings = dict[str, Any]

_PLAIN_FIELDS = (
    "name",
    "num_embeddings",
    "embedding_dim",
    "feature_names",
    "weight_init_min",
    "weight_init_max",
    "need_pos",
)
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
# TorchRec's configs, eviction policies and the like.
_RECORDS: tuple[type, ...] = tuple(
    cls
    for cls in vars(embedding_configs).values()
    if isinstance(cls, type) and dataclasses.is_dataclass(cls)
)
_INITIALIZERS = {
    name: function
    for name, function in vars(nn.init).items()
    if callable(function) and name.endswith("_") and not name.startswith("_")
}


def dump(config: BaseEmbeddingConfig) -> Settings:
    """Convert a config. Raise ExportError if an attribute other than ``init_fn`` is not data."""
    table = {name: getattr(config, name) for name in _PLAIN_FIELDS}
    table["data_type"] = config.data_type.name
    if hasattr(config, "pooling"):
        table["pooling"] = config.pooling.name

    given = {name: value for name, value in _attributes(config).items() if name not in table}
    given.pop("init_fn", None)
    more = _dump_attributes(given, f"the config of its table {config.name!r}")
    if initializer := _dump_initializer(config):
        more["init_fn"] = initializer
    if type(config) not in (EmbeddingBagConfig, EmbeddingConfig):
        table["class"] = qualname(type(config))
    if more:
        table["more"] = more
    return table


def load(table: Settings) -> BaseEmbeddingConfig:
    """Return the config that ``dump`` was given."""
    attributes = {name: table[name] for name in _PLAIN_FIELDS}
    attributes["data_type"] = DataType[table["data_type"]]
    if "pooling" in table:
        attributes["pooling"] = PoolingType[table["pooling"]]
    attributes |= {name: _load(value) for name, value in table.get("more", {}).items()}
    config = _make(_config_class(table), attributes)
    if config.init_fn is None:
        object.__setattr__(config, "init_fn", _default_initializer(config))
    return config


def _config_class(table: Settings) -> type:
    """Find the config's class. TorchRec's will do for a missing subclass that adds nothing."""
    base = EmbeddingBagConfig if "pooling" in table else EmbeddingConfig
    cls = _imported(table["class"], (BaseEmbeddingConfig,)) if "class" in table else base
    if cls is not None:
        return cls
    added = table.get("more", {}).keys() - {field.name for field in dataclasses.fields(base)}
    if added:
        raise ExportError(
            f"the config of table {table['name']!r} is a {table['class']}, with {sorted(added)}. "
            "Import that class before loading, or load with rebuild=False."
        )
    return base


def _attributes(record: Any) -> dict[str, Any]:
    """Return the attributes of a dataclass, except those that are at TorchRec's defaults."""
    attributes = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    attributes |= vars(record)
    nearest = next(cls for cls in type(record).__mro__ if cls in _RECORDS)
    defaults, own_defaults = _defaults(nearest), _defaults(type(record))

    def is_default(name: str, value: object) -> bool:
        if name not in defaults or type(value) is not type(defaults[name]):
            return False
        return value == defaults[name] == own_defaults.get(name)

    return {name: value for name, value in attributes.items() if not is_default(name, value)}


def _defaults(cls: type) -> dict[str, Any]:
    defaults = {}
    for field in dataclasses.fields(cls):
        if field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    return defaults


def _make(cls: type, attributes: dict[str, Any]) -> Any:
    """Make a dataclass without its constructor, which has already processed these values."""
    record: Any = object.__new__(cls)
    for name, value in (_defaults(cls) | attributes).items():
        object.__setattr__(record, name, value)  # it may be frozen
    return record


def _dump_attributes(attributes: dict[str, Any], owner: str) -> Settings:
    return {name: _dump(value, f"{name!r} in {owner}") for name, value in attributes.items()}


def _dump(value: Any, name: str) -> Any:
    if isinstance(value, Enum):
        return {"enum": [qualname(type(value)), value.name]}
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else {"float": str(value)}
    if type(value) in _SEQUENCES.values():
        return {type(value).__name__: [_dump(item, name) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_dump(key, name), _dump(item, name)] for key, item in value.items()]}
    if isinstance(value, _RECORDS):
        return {"record": [qualname(type(value)), _dump_attributes(_attributes(value), name)]}
    raise ExportError(f"{name} holds a {type(value).__name__}, which a file cannot")


def _load(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((kind, parts),) = stored.items()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(_load, parts))
    if kind == "float":
        return float(parts)
    if kind == "dict":
        return {_load(key): _load(item) for key, item in parts}
    if kind == "initializer":
        return functools.partial(_INITIALIZERS[parts[0]], **_load(parts[1]))
    cls: Any = _imported(parts[0], (Enum,) if kind == "enum" else _RECORDS)
    if cls is None:
        raise ExportError(
            f"a table's config holds a {parts[0]}. Import that class before loading, or load "
            "with rebuild=False."
        )
    if kind == "enum":
        return cls[parts[1]]
    return _make(cls, {name: _load(value) for name, value in parts[1].items()})


def _imported(name: str, bases: tuple[type, ...]) -> type | None:
    """Find the imported class with this qualname that is, or derives from, one of ``bases``."""
    found = [cls for base in bases for cls in _with_subclasses(base) if qualname(cls) == name]
    return found[-1] if found else None  # the last, if it was defined again


def _with_subclasses(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from _with_subclasses(subclass)


def _dump_initializer(config: BaseEmbeddingConfig) -> Settings | None:
    """Convert an ``init_fn`` from ``torch.nn.init``. Return None for the default or other code."""
    given = _name_and_keywords(config.init_fn)
    if given is None or given == _name_and_keywords(_default_initializer(config)):
        return None
    name, keywords = given
    try:
        return {"initializer": [name, _dump(keywords, "init_fn")]}
    except ExportError:  # such as a generator
        return None


def _name_and_keywords(initializer: object) -> tuple[str, dict[str, Any]] | None:
    function, keywords = initializer, {}
    if isinstance(initializer, functools.partial) and not initializer.args:
        function, keywords = initializer.func, initializer.keywords
    names = [name for name, known in _INITIALIZERS.items() if known is function]
    return (names[0], keywords) if names else None


def _default_initializer(config: BaseEmbeddingConfig) -> object:
    low, high = config.weight_init_min, config.weight_init_max
    sizes = config.num_embeddings, config.embedding_dim
    return EmbeddingConfig(*sizes, weight_init_min=low, weight_init_max=high).init_fn
