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
    """Name each leaf of the value called ``name``."""
    if spec.is_leaf():
        return [name]
    children = zip(spec.children(), of_children(spec, name), strict=True)
    return [leaf for child, child_name in children for leaf in of_leaves(child, child_name)]


def of_children(spec: pytree.TreeSpec, name: str) -> list[str]:
    """Name each item of the container called ``name``, as in ``x['a']`` or ``x.values()``."""
    fields = _field_names(spec)
    if fields is None:
        return [f"{name}[{key!r}]" for key in keys_of(spec)]
    are_methods = spec.type in JAGGED_FIELDS or spec.type is KeyedTensor
    return [f"{name}.{field}()" if are_methods else f"{name}.{field}" for field in fields]


def paths_of(spec: pytree.TreeSpec, path: str) -> list[str]:
    """Return a dotted path for each item of the container at ``path``, which may be empty."""
    fields = _field_names(spec)
    return [below(path, item) for item in (keys_of(spec) if fields is None else fields)]


def jagged_fields(spec: pytree.TreeSpec) -> Sequence[str]:
    """Return the name of each leaf of a jagged tensor, or nothing for any other type."""
    return JAGGED_FIELDS[spec.type][: spec.num_children] if spec.type in JAGGED_FIELDS else ()


def jagged_field_of_leaves(spec: pytree.TreeSpec) -> Sequence[str | None]:
    """Return for each leaf the field of a jagged tensor that it is, or else None."""
    if spec.is_leaf():
        return [None]
    children = spec.children()
    return jagged_fields(spec) or [f for child in children for f in jagged_field_of_leaves(child)]


def _field_names(spec: pytree.TreeSpec) -> Sequence[str] | None:
    """Return the names of a container's fields, or None if its items are reached by index."""
    if spec.type in JAGGED_FIELDS:
        return jagged_fields(spec)
    if spec.type is KeyedTensor:
        return ["values"]
    if spec.type is namedtuple:
        return spec.context._fields
    return spec.context[0] if is_dataclass(spec) else None


def below(path: str, item: object) -> str:
    return f"{path}.{item}" if path else str(item)


def has_named_children(spec: pytree.TreeSpec) -> bool:
    """Return whether ``spec`` is a container whose items have names, not only positions."""
    if spec.is_leaf() or spec.type in JAGGED_FIELDS:
        return False
    return not all(path.isdigit() for path in paths_of(spec, ""))


def keys_of(spec: pytree.TreeSpec) -> Sequence[Any]:
    """Return the keys of a mapping, or else the positions of the items."""
    if spec.type is defaultdict:
        return spec.context[1]
    has_one_for_each = isinstance(spec.context, list) and len(spec.context) == spec.num_children
    if has_one_for_each and issubclass(spec.type, Mapping):
        return spec.context
    return range(spec.num_children)


def is_dataclass(spec: pytree.TreeSpec) -> bool:
    """Return whether the context is ``register_dataclass``'s: the set fields, then the others."""
    context = spec.context
    if not isinstance(context, list) or len(context) != 2:
        return False
    is_two_lists = all(isinstance(fields, list) for fields in context)
    return is_two_lists and dataclasses.is_dataclass(spec.type)


def in_guard(text: str, leaves: Sequence[str]) -> str:
    """Rewrite one of torch's guard expressions to use these names for the leaves."""
    text = re.sub(rf"\._({_ACCESSORS})\b", r".\1()", text)

    def argument(match: re.Match[str]) -> str:
        return match["name"] or leaves[int(match["leaf"])]

    return re.sub(r"\bL\[(?:'flat_args'\]\[(?P<leaf>\d+)|'(?P<name>\w+)')\]", argument, text)
