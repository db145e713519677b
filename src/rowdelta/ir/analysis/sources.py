"""Which inputs of a program a value in its graph comes from. ``flow`` works that out."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Source(NamedTuple):
    """An input, by its number. Of a feature, its lengths are a source apart from its values."""

    number: int
    is_lengths: bool = False


Sources = frozenset[Source]


@dataclass(frozen=True)
class Flow:
    """Where the value of a node comes from.

    Attributes:
        sources: The inputs that it was computed from.
        parts: The same for each key, if it holds the keys of a batch one after another.
        is_even: Whether those parts are known to be of one size.
        items: The flows of its items, if it is a list.
        state: The name of the state tensor that it is.
        tables: The weights of the tables that it was computed from as a whole, not by a lookup.
        constant: Its elements, if it is a short list of integers that the program holds.
        written: What in-place ops have put into its memory since. Its views share this set.
    """

    sources: Sources = frozenset()
    parts: tuple[Sources, ...] | None = None
    is_even: bool = False
    items: tuple["Flow", ...] | None = None
    state: str | None = None
    tables: frozenset[str] = frozenset()
    constant: list[int] | None = None
    written: set[Source] = field(default_factory=set)

    def all(self) -> Sources:
        return self.sources | self.written

    def of_key(self, key: int, num_keys: int) -> Sources:
        if self.parts is None or len(self.parts) != num_keys:
            return self.all()
        return self.parts[key] | self.written


def of_parts(parts: Iterable[Sources], is_even: bool) -> Flow:
    parts = tuple(parts)
    return Flow(frozenset().union(*parts), parts, is_even)


def _flows_in(value: Any) -> list[Flow]:
    """In an argument, which may be a list of them, or a constant."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [flow for item in value for flow in _flows_in(item)]
    return [value] if isinstance(value, Flow) else []


def sources_in(value: Any) -> Sources:
    return frozenset().union(*(flow.all() for flow in _flows_in(value)))


def tables_in(value: Any) -> frozenset[str]:
    return frozenset().union(*(flow.tables for flow in _flows_in(value)))
