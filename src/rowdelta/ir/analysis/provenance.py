"""Describes which inputs of a program a value in its graph comes from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class InputRef(NamedTuple):
    """An input of a program, by its number. A feature's lengths count apart from its values."""

    number: int
    is_lengths: bool = False


InputRefs = frozenset[InputRef]


@dataclass(frozen=True)
class Provenance:
    """Where the value of a node comes from.

    Attributes:
        sources: The inputs that the value was computed from.
        parts: The inputs of each key, if the value holds the keys of a batch one after another.
        is_even: Whether those parts are known to be of one size.
        items: The provenance of each item, if the value is a list.
        state: The name of the state tensor, if the value is one.
        tables: The table weights that the value was computed from as a whole, not by a lookup.
        constant: The elements, if the value is a short list of integers that the program holds.
        written: The inputs that in-place ops have since written into it. Its views share this set.
    """

    sources: InputRefs = frozenset()
    parts: tuple[InputRefs, ...] | None = None
    is_even: bool = False
    items: tuple["Provenance", ...] | None = None
    state: str | None = None
    tables: frozenset[str] = frozenset()
    constant: list[int] | None = None
    written: set[InputRef] = field(default_factory=set)

    def all(self) -> InputRefs:
        return self.sources | self.written

    def of_key(self, key: int, num_keys: int) -> InputRefs:
        if self.parts is None or len(self.parts) != num_keys:
            return self.all()
        return self.parts[key] | self.written


def of_parts(parts: Iterable[InputRefs], is_even: bool) -> Provenance:
    parts = tuple(parts)
    return Provenance(frozenset().union(*parts), parts, is_even)


def _flatten(value: Any) -> list[Provenance]:
    """Return each Provenance in an argument, which may be a container or a constant."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [found for item in value for found in _flatten(item)]
    return [value] if isinstance(value, Provenance) else []


def sources_in(value: Any) -> InputRefs:
    return frozenset().union(*(found.all() for found in _flatten(value)))


def tables_in(value: Any) -> frozenset[str]:
    return frozenset().union(*(found.tables for found in _flatten(value)))
