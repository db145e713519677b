"""How compiled code holds a program's state: as *constants*, with the tables in *arenas*.

An arena is one matrix that holds the rows of all tables of one width and dtype, table after table.
``delta`` and ``patch`` reach any row of it with one index, so their code, their launches and the
time to compile them do not grow with the number of tables. With a tensor for each table, Inductor
took over four minutes for a ``delta`` of 260 tables.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rowdelta.ir.pt2 import constants, layouts
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.model.storage.scratch import is_scratch
from rowdelta.specs import Count, join

# Inductor writes the name of a constant into C++ source as it is, so other names get an alias.
_SAFE_NAME = re.compile(r"[\w.]+", re.ASCII)


@dataclass(frozen=True)
class Place:
    """Where a tensor of the state is: in these ``rows`` of a constant, or else in all of it."""

    constant: str
    rows: tuple[Count, Count] | None = None  # start and stop

    @property
    def first_row(self) -> int:
        return 0 if self.rows is None else self.rows[0]

    def view(self, constant: Tensor) -> Tensor:
        return constant if self.rows is None else constant[self.rows[0] : self.rows[1]]

    def apart(self, constant: Tensor) -> Tensor:
        """The same memory as ``view``, which torch takes for a storage of its own.

        Views of one storage share a version counter, and are saved whole or not at all.
        """
        if self.rows is None:
            return constant
        start, stop = self.rows
        width = constant.shape[1]
        row_bytes = width * constant.element_size()
        storage = constant.untyped_storage()[start * row_bytes : stop * row_bytes]
        return constant.new_empty(0).set_(storage, 0, (stop - start, width), (width, 1))


@dataclass(frozen=True)
class ConstantMap:
    """The constants by name, and the place of each tensor of the state."""

    constants: dict[str, Tensor]
    places: dict[str, Place]

    @property
    def scratch(self) -> list[str]:
        """The constants that are capture buffers."""
        return [place.constant for name, place in self.places.items() if is_scratch(name)]


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return {**parameters, **dict(module.named_buffers(remove_duplicate=False))}


def arrange(state: nn.Module, described: Manifest) -> ConstantMap:
    """Give each tensor one place, however many names it has. Tables are copied to their arenas."""
    named = named_tensors(state)
    tables = [
        named[join(path, table.tensor_name)]
        for path, spec in described.collections.items()
        for table in spec.tables
        if table.packed is None  # quantized tables lie in one buffer already
    ]
    held, by_identity = _arenas(tables)
    places = {}
    for name, tensor in named.items():
        identity = constants.identity(tensor)
        if identity not in by_identity:
            constant = name if _SAFE_NAME.fullmatch(name) else f"_rowdelta_alias_{len(held)}"
            held[constant] = layouts.compact(tensor)
            by_identity[identity] = Place(constant)
        places[name] = by_identity[identity]
    return ConstantMap(held, places)


def _arenas(tables: Iterable[Tensor]) -> tuple[dict[str, Tensor], dict[Hashable, Place]]:
    """The arenas by name, and the place of each table by its identity."""
    alike: dict[Hashable, dict[Hashable, Tensor]] = defaultdict(dict)
    for table in tables:
        alike[table.device, table.dtype, table.shape[1]][constants.identity(table)] = table.detach()
    arenas, places = {}, {}
    for number, members in enumerate(alike.values()):
        name, start = f"_rowdelta_tables_{number}", 0
        arenas[name] = torch.cat(list(members.values())).contiguous()
        for identity, table in members.items():
            places[identity] = Place(name, (start, start + len(table)))
            start += len(table)
    return arenas, places


def tensors_at(places: Mapping[str, Place], held: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state's tensors by name, sharing memory with the constants. Tied ones are one tensor."""
    tensors = {place: place.apart(held[place.constant]) for place in set(places.values())}
    return {name: tensors[place] for name, place in places.items()}
