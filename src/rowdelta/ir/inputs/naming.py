"""Names the parts of a call's arguments as a user would write them."""

import dataclasses
import re
from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Mapping, Sequence
from typing import Any

from torchrec import KeyedTensor

from rowdelta._compat.torch_export import pytree
from rowdelta._compat.torchrec_jagged import JAGGED_FIELDS

MAPPINGS = (dict, OrderedDict, defaultdict)

_ACCESSORS = "|".join(sorted({field for fields in JAGGED_FIELDS.values() for field in fields}))


def of_leaves(spec: pytree.TreeSpec, name: str) -> list[str]:
    """A name for each leaf of the value called ``name``."""
    if spec.is_leaf():
        return [name]
    children = zip(spec.children(), of_children(spec, name), strict=True)
    return [leaf for child, child_name in children for leaf in of_leaves(child, child_name)]


def of_children(spec: pytree.TreeSpec, name: str) -> list[str]:
    """A name for each item of the container called ``name``."""
    if spec.type in JAGGED_FIELDS:
        return [f"{name}.{field}()" for field in JAGGED_FIELDS[spec.type][: spec.num_children]]
    if spec.type is KeyedTensor:
        return [f"{name}.values()"]
    if spec.type is namedtuple:
        return [f"{name}.{field}" for field in spec.context._fields]
    if lists_fields(spec):
        return [f"{name}.{field}" for field in spec.context[0]]
    return [f"{name}[{key!r}]" for key in keys_of(spec)]


def paths_of(spec: pytree.TreeSpec, path: str) -> list[str]:
    """A dotted path for each item of the container at ``path``, which may be empty."""
    items: Sequence[Any] = keys_of(spec)
    if spec.type in JAGGED_FIELDS:
        items = JAGGED_FIELDS[spec.type][: spec.num_children]
    elif spec.type is KeyedTensor:
        items = ["values"]
    elif spec.type is namedtuple:
        items = spec.context._fields
    elif lists_fields(spec):
        items = spec.context[0]
    return [below(path, item) for item in items]


def below(path: str, item: object) -> str:
    return f"{path}.{item}" if path else str(item)


def has_named_children(spec: pytree.TreeSpec) -> bool:
    """Whether it is a container whose items go by more than their position."""
    if spec.is_leaf() or spec.type in JAGGED_FIELDS:
        return False
    return not all(path.isdigit() for path in paths_of(spec, ""))


def keys_of(spec: pytree.TreeSpec) -> Sequence[Any]:
    """The keys of a mapping, or else the positions of the items."""
    if spec.type is defaultdict:
        return spec.context[1]
    has_one_for_each = isinstance(spec.context, list) and len(spec.context) == spec.num_children
    if has_one_for_each and issubclass(spec.type, Mapping):
        return spec.context
    return range(spec.num_children)


def lists_fields(spec: pytree.TreeSpec) -> bool:
    """Whether the context is ``register_dataclass``'s: the fields that are set, then the others."""
    context = spec.context
    if not isinstance(context, list) or len(context) != 2:
        return False
    is_two_lists = all(isinstance(fields, list) for fields in context)
    return is_two_lists and dataclasses.is_dataclass(spec.type)


def in_guard(text: str, leaves: Sequence[str]) -> str:
    """``text``, with these names of the leaves in place of those that torch's guards use."""
    text = re.sub(rf"\._({_ACCESSORS})\b", r".\1()", text)

    def argument(match: re.Match[str]) -> str:
        return match["name"] or leaves[int(match["leaf"])]

    return re.sub(r"\bL\[(?:'flat_args'\]\[(?P<leaf>\d+)|'(?P<name>\w+)')\]", argument, text)
