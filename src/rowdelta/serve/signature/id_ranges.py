"""Finds the inputs that hold row ids, and names an id that its table has no row for."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rowdelta.ir.pt2 import manifest
from rowdelta.ir.runtime.program import Program
from rowdelta.model.walk import view_of
from rowdelta.serve.errors import RequestError
from rowdelta.serve.signature.fields import InputField
from rowdelta.serve.signature.inputs import InputMapping, Values
from rowdelta.serve.signature.jagged import JaggedInput


class _IdInput(NamedTuple):
    """An input of row ids, and a table that it reaches.

    Attributes:
        place: The input's place among a request's values.
        key: Its place among the keys of a jagged tensor, or None for a plain tensor.
    """

    field: InputField
    place: int
    key: int | None
    fqn: str
    rows: int
    is_quantized: bool
    is_pooled: bool


class IdRanges:
    """The rows that the ids of each input must stay below. Managed collision takes any id."""

    def __init__(self, program: Program, mapping: InputMapping) -> None:
        self._id_inputs = list(_find_id_inputs(program, mapping))
        self._quantized = [each for each in self._id_inputs if each.is_quantized]
        largest_first = sorted(self._id_inputs, key=lambda each: -each.rows)
        self._fewest_rows = {(each.place, each.key): each.rows for each in largest_first}
        for id_input in self._id_inputs:
            id_input.field.note_ids()
        _note_flat_ids(mapping, self._id_inputs)

    def fewest_rows(self, place: int, key: int | None) -> int | None:
        """Return the rows of the smallest table that a tensor or a feature reaches, if any."""
        return self._fewest_rows.get((place, key))

    def check(self, values: Values) -> None:
        """Raise for an id that has no row, even if the model would map it to one."""
        for _, problem in _problems(self._id_inputs, values):
            raise RequestError(problem)

    def quantized_problems(self, values: Values) -> list[tuple[str, str]]:
        """Return the table and the message for each input with an id that a quantized table lacks.

        Call it before the program: FBGEMM does not fail for such an id, but overwrites it with 0.
        """
        return list(_problems(self._quantized, values)) if self._quantized else []


def _problems(id_inputs: list[_IdInput], values: Values) -> Iterator[tuple[str, str]]:
    """Yield the table and the message for each input that has an id out of range."""
    extremes: dict[int, list[tuple[int, int] | None]] = {}
    for field, index, key, fqn, rows, *_ in id_inputs:
        if index not in extremes:
            value = values[index]
            if key is None:
                extremes[index] = _extremes(value, np.array([len(value) if value.ndim else 1]))
            else:
                extremes[index] = _extremes(value.values, value.ids_per_key())
        for extreme in extremes[index][key or 0] or ():
            if not 0 <= extreme < rows:
                where = f"table {fqn!r} has {rows} rows"
                what = f"input {field.name!r} has the id {extreme}"
                yield fqn, f"{what}, which is out of range: {where}"


def _extremes(ids: np.ndarray, counts: np.ndarray) -> list[tuple[int, int] | None]:
    """Return the lowest and highest id in each run of ``counts`` entries, or None if empty."""
    found: list[tuple[int, int] | None] = [None] * len(counts)
    if ids.size:
        sizes = counts * (ids.size // counts.sum())
        (filled,) = sizes.nonzero()
        flat, starts = ids.reshape(-1), (sizes.cumsum() - sizes)[filled]
        lowest, highest = np.minimum.reduceat(flat, starts), np.maximum.reduceat(flat, starts)
        for run, low, high in zip(filled.tolist(), lowest.tolist(), highest.tolist(), strict=True):
            found[run] = low, high
    return found


def _find_id_inputs(program: Program, mapping: InputMapping) -> Iterator[_IdInput]:
    by_source: dict[str, tuple[InputField, int, int | None]] = {}
    for index, each in enumerate(mapping.inputs):
        if isinstance(each, JaggedInput):
            by_source |= {f.source: (f, index, key) for key, f in enumerate(each.value_fields)}
        else:
            by_source[each.field.source] = each.field, index, None
    accessed = manifest.remembered_inputs(program)
    for fqn, table in view_of(program).tables.items():
        sources = [] if accessed is None or table.id_map else accessed.tables.get(fqn, [])
        reaching = [by_source[source] for source in sources if source in by_source]
        by_name = [place for place in reaching if place[0].feature in table.spec.features]
        for field, index, key in by_name or reaching:
            if field.slot.dtype in ("int32", "int64"):
                rows, is_pooled = table.spec.rows, table.spec.pooling != "none"
                yield _IdInput(field, index, key, fqn, rows, table.is_quantized, is_pooled)


def _note_flat_ids(mapping: InputMapping, id_inputs: list[_IdInput]) -> None:
    """Find the ids and offsets of each ``nn.EmbeddingBag``: two vectors that reach one table."""
    vectors = collections.defaultdict(list)
    for each in id_inputs:
        if each.is_pooled and each.key is None and len(each.field.slot.sizes) == 1:
            vectors[each.fqn].append(each.place)
    for places in vectors.values():
        for place in places if len(places) > 1 else ():
            mapping.inputs[place].is_ids_or_offsets = True
