"""Maps a program's state to the *constants* of compiled code, with its tables stacked.

A stack is one matrix that holds the rows of all tables of one width and dtype, table after table.
``delta`` and ``patch`` reach any row of it with one index, so their code, their launches and the
time to compile them do not grow with the number of tables. With a tensor for each table, Inductor
takes minutes over a ``delta`` of a few hundred tables.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rowdelta.ir.aoti import layouts
from rowdelta.ir.pt2 import constants
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.model.storage.scratch import is_scratch
from rowdelta.specs import Count, join

# Inductor writes the name of a constant into C++ source as it is, so other names get an alias.
_SAFE_NAME = re.compile(r"[\w.]+", re.ASCII)


@dataclass(frozen=True)
class TensorPlace:
    """Where a tensor of the state is: in these ``rows`` of a constant, or else in all of it."""

    constant: str
    rows: tuple[Count, Count] | None = None  # start and stop

    @property
    def first_row(self) -> int:
        return 0 if self.rows is None else self.rows[0]

    def view(self, constant: Tensor) -> Tensor:
        return constant if self.rows is None else constant[self.rows[0] : self.rows[1]]

    def as_own_storage(self, constant: Tensor) -> Tensor:
        """Return the same memory as ``view``, but as a storage of its own.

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
    places: dict[str, TensorPlace]

    @property
    def scratch(self) -> list[str]:
        """The constants that are capture buffers."""
        return [place.constant for name, place in self.places.items() if is_scratch(name)]


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return {**parameters, **dict(module.named_buffers(remove_duplicate=False))}


def arrange(state: nn.Module, described: Manifest) -> ConstantMap:
    """Give each tensor one place, however many names it has. Tables are copied into stacks."""
    named = named_tensors(state)
    # Quantized tables lie in one buffer already.
    tables = [named[join(path, t.tensor_name)] for path, t in described.tables() if not t.packed]
    tensors, by_identity = _stack_tables(tables)
    places = {}
    for name, tensor in named.items():
        identity = constants.identity(tensor)
        if identity not in by_identity:
            constant = name if _SAFE_NAME.fullmatch(name) else f"_rowdelta_alias_{len(tensors)}"
            tensors[constant] = layouts.compact(tensor)
            by_identity[identity] = TensorPlace(constant)
        places[name] = by_identity[identity]
    return ConstantMap(tensors, places)


def _stack_tables(
    tables: Iterable[Tensor],
) -> tuple[dict[str, Tensor], dict[Hashable, TensorPlace]]:
    """Return the stacks by name, and the place of each table by its identity."""
    alike: dict[Hashable, dict[Hashable, Tensor]] = defaultdict(dict)
    for table in tables:
        alike[table.device, table.dtype, table.shape[1]][constants.identity(table)] = table.detach()
    stacks, places = {}, {}
    for number, members in enumerate(alike.values()):
        name, start = f"_rowdelta_tables_{number}", 0
        stacks[name] = torch.cat(list(members.values())).contiguous()
        for identity, table in members.items():
            places[identity] = TensorPlace(name, (start, start + len(table)))
            start += len(table)
    return stacks, places
