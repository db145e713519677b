"""Numbers a package's tables, and sorts them into the groups that a delta is made of."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from rowdelta._compat import torchrec_modules
from rowdelta.ir.aoti.constant_map import ConstantMap, named_tensors
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.kernels import geometry
from rowdelta.model.storage.id_maps import IdMap, SortedIdMap
from rowdelta.model.storage.scratch import SCRATCH_CHILD
from rowdelta.model.walk import view_of
from rowdelta.specs import TableSpec, join

LEFT_OUT = -1  # for a table that is looked up, but that Inductor drops as no output depends on it


@dataclass(frozen=True)
class TableGroup:
    """Tables whose rows are alike, and lie in one constant.

    Attributes:
        constant: A stack of tables, or the flat byte buffer of quantized tables.
        dtype: The constant's dtype.
        columns: The number of elements in a row.
        packed: Whether the constant is such a byte buffer.
        id_map: The constants that map raw ids to rows. A table that has some is a group by itself.
        id_map_is_sorted: Whether they are sorted raw ids and their rows, or a raw id for each row.
    """

    constant: str
    dtype: torch.dtype
    columns: int
    packed: bool
    id_map: tuple[str, ...]
    id_map_is_sorted: bool


@dataclass(frozen=True)
class GroupedTable:
    """A table, as the entry points know it."""

    fqn: str
    spec: TableSpec
    group: int  # the number of its group
    start: int  # the index of its first row in the group's constant


@dataclass
class TableGroups:
    """All that ``delta`` and ``patch`` know of a model.

    Attributes:
        marks: The constants that hold marks.
        regions: Each tracked table's number, or ``LEFT_OUT``, by where its marks begin when the
            row marks of those constants are laid end to end.
        groups: The groups, by number.
        tables: The tables, by number.
        devices: The devices of the constants. The entry points need there to be just one.
    """

    marks: list[str] = field(default_factory=list)
    regions: dict[int, int] = field(default_factory=dict)
    groups: list[TableGroup] = field(default_factory=list)
    tables: list[GroupedTable] = field(default_factory=list)
    devices: set[torch.device] = field(default_factory=set)

    @property
    def state(self) -> list[str]:
        """The names of the constants that both entry points take, in order."""
        grouped = [name for group in self.groups for name in (group.constant, *group.id_map)]
        return list(dict.fromkeys(self.marks + grouped))

    def metadata(self) -> Iterator[tuple[str, object]]:
        """Yield the keys and values that describe the groups to a host; see ir/package.md."""
        yield "state", len(self.state)
        for number, name in enumerate(self.state):
            yield f"state.{number}", name
        yield "groups", len(self.groups)
        for number, group in enumerate(self.groups):
            yield f"groups.{number}.dtype", str(group.dtype).removeprefix("torch.")
            yield f"groups.{number}.columns", group.columns
            yield f"groups.{number}.tensors", 4 if group.id_map else 3
        yield "tables", len(self.tables)
        for number, table in enumerate(self.tables):
            yield f"tables.{number}.name", table.fqn
            yield f"tables.{number}.rows", table.spec.rows
            yield f"tables.{number}.dim", table.spec.dim
            yield f"tables.{number}.dtype", table.spec.dtype
            yield f"tables.{number}.group", table.group


def lay_out(
    state: nn.Module, described: Manifest, mapping: ConstantMap, used: Collection[str]
) -> TableGroups:
    """Group the tables whose constants the model's code has ``used``."""
    layout, marks_start = TableGroups(), 0
    views = view_of(state).tables
    constant_of = {
        id(tensor): mapping.places[name].constant for name, tensor in named_tensors(state).items()
    }
    for path, collection in described.collections.items():
        marks = mapping.places[join(path, SCRATCH_CHILD, "marks")].constant
        bases, size = geometry.allocate([t.rows if t.tracked else 0 for t in collection.tables])
        for spec, base in zip(collection.tables, bases, strict=True):
            fqn, place = join(path, spec.key), mapping.places[join(path, spec.tensor_name)]
            is_used = place.constant in used
            if marks in used and spec.tracked and spec.rows:
                layout.regions[marks_start + base] = len(layout.tables) if is_used else LEFT_OUT
            if not is_used:
                continue
            group = TableGroup(
                place.constant,
                mapping.constants[place.constant].dtype,
                spec.packed.row_bytes if spec.packed else spec.dim,
                spec.packed is not None,
                _id_map_constants(views[fqn].id_map, constant_of, used),
                isinstance(views[fqn].id_map, SortedIdMap),
            )
            if group not in layout.groups:
                layout.groups.append(group)
            start = spec.packed.offset if spec.packed else place.first_row
            layout.tables.append(GroupedTable(fqn, spec, layout.groups.index(group), start))
        if marks in used and geometry.summary_start(size):
            layout.marks.append(marks)
            marks_start += geometry.summary_start(size)
    layout.devices = {mapping.constants[name].device for name in layout.state}
    return layout


def _id_map_constants(
    id_map: IdMap | None, constant_of: Mapping[int, str], used: Collection[str]
) -> tuple[str, ...]:
    if id_map is None:
        return ()
    if isinstance(id_map, SortedIdMap):
        tensors: tuple[Tensor, ...] = torchrec_modules.mch_entries(id_map.module)
    else:
        tensors = (torchrec_modules.hash_identities(id_map.module),)
    names = tuple(constant_of[id(tensor)] for tensor in tensors)
    return names if all(name in used for name in names) else ()
