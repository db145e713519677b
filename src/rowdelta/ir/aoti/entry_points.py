"""``delta`` and ``patch``, as modules that Inductor compiles. ir/package.md is the contract.

Both take the model's constants as inputs. If they held them as parameters, a write would copy the
whole table and then be lost, silently.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim

from rowdelta._compat import torch_export
from rowdelta.ir.aoti.groups import LEFT_OUT, TableGroup, TableGroups
from rowdelta.kernels import geometry

State = dict[str, Tensor]  # constants by name

EXAMPLE_ROWS = 8192  # Inductor tunes its kernels for this many
_CHUNK = 64  # as many marks as fill a cache line
_FAULTS = (
    "tensors of one group that differ in length",
    "a table number that is not of its group",
    "an id that is out of range",
    "one id of a table twice",
)


class GroupDelta(NamedTuple):
    """One group's share of a delta."""

    tables: Tensor
    ids: Tensor
    rows: Tensor
    raw_ids: Tensor | None = None


class EntryPoint(nn.Module):
    """A function of flat tensors, which begin with the constants that ``layout.state`` names."""

    def __init__(self, layout: TableGroups) -> None:
        super().__init__()
        self.layout = layout
        (self._device,) = layout.devices

    def example(self, state: Sequence[Tensor]) -> tuple[list[Tensor], list[object]]:
        """Return inputs to trace it with, and the dynamic dimensions of each."""
        return list(state), [None] * len(state)

    def _state(self, tensors: Sequence[Tensor]) -> State:
        return dict(zip(self.layout.state, tensors, strict=False))

    def _vector(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=self._device)

    def _index(self, group: TableGroup, tables: Tensor, ids: Tensor) -> Tensor:
        """Return the index of these rows in the group's constant."""
        starts = self._vector([table.start for table in self.layout.tables])[tables]
        if not group.packed:
            return starts + ids
        first_bytes = starts + ids * group.columns
        return first_bytes[:, None] + torch.arange(group.columns, device=ids.device)


class DeltaEntryPoint(EntryPoint):
    """Clears the marks, and returns the marked ids with their rows."""

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        state = self._state(tensors)
        tables, ids = self._drain(state)
        layout = self.layout
        needs_sorting_out = len(layout.groups) > 1 or LEFT_OUT in layout.regions.values()
        # LEFT_OUT indexes the last entry, which is no group's number.
        groups = self._vector([table.group for table in layout.tables] + [LEFT_OUT])
        outputs = []
        for number, group in enumerate(layout.groups):
            its_tables, its_ids = tables, ids
            if needs_sorting_out:
                chosen = (groups[tables] == number).nonzero().view(-1)
                its_tables, its_ids = tables[chosen], ids[chosen]
            rows = state[group.constant][self._index(group, its_tables, its_ids)]
            outputs += [its_tables, its_ids, rows]
            if group.id_map:
                outputs.append(_owners(group, state)[its_ids])
        return tuple(outputs)

    def _drain(self, state: State) -> tuple[Tensor, Tensor]:
        """Clear the marks, and return the table and the id of each.

        Requests may set more marks meanwhile, so only those that were seen are cleared. Each
        block's summary byte stays set, which only says that its rows may be marked: a graph has no
        memory fence with which to clear it safely.
        """
        buffers = [state[name] for name in self.layout.marks]
        if not buffers:
            return self._vector([]), self._vector([])
        found, start = _find_marks(buffers), 0
        for marks in buffers:
            size, scratch = geometry.summary_start(len(marks)), len(marks) - 1
            is_here = (found >= start) & (found < start + size)
            marks.index_put_((torch.where(is_here, found - start, scratch),), marks.new_zeros(()))
            start += size

        starts = self._vector(list(self.layout.regions))
        region = torch.bucketize(found, starts, right=True) - 1
        return self._vector(list(self.layout.regions.values()))[region], found - starts[region]


def _find_marks(buffers: Sequence[Tensor]) -> Tensor:
    """Return the positions of the set marks, with the buffers' row marks laid end to end.

    ``nonzero`` is slow, so it gets only the chunks that have a mark. It also corrupts memory if
    its input changes, so it never gets the marks themselves.
    """
    chunked = [  # as words, since Inductor's loops over bytes take thirty times as long
        marks[: geometry.summary_start(len(marks))].view(torch.int64).view(-1, _CHUNK // 8)
        for marks in buffers
    ]
    dirty = torch.cat([(chunks != 0).any(1) for chunks in chunked]).nonzero().view(-1)
    copied, start = chunked[0].new_zeros(()), 0
    for chunks in chunked:  # each buffer overrides the earlier ones from its first chunk on
        own = chunks[(dirty - start).clamp(0, len(chunks) - 1)]
        copied = torch.where((dirty >= start)[:, None], own, copied)
        start += len(chunks)
    found = copied.reshape(-1).view(torch.uint8).nonzero().view(-1)
    return dirty[found // _CHUNK] * _CHUNK + found % _CHUNK


class PatchEntryPoint(EntryPoint):
    """Checks all of a delta, then writes its rows, and returns their number."""

    def example(self, state: Sequence[Tensor]) -> tuple[list[Tensor], list[object]]:
        tensors, shapes = super().example(state)
        for group in self.layout.groups:
            delta = [self._vector([0] * EXAMPLE_ROWS) for _ in range(3 if group.id_map else 2)]
            delta.insert(2, delta[0].new_zeros(EXAMPLE_ROWS, group.columns, dtype=group.dtype))
            tensors += delta
            shapes += [{0: Dim.DYNAMIC}] * len(delta)
        return tensors, shapes

    def forward(self, *tensors: Tensor) -> tuple[Tensor]:
        state, deltas = self._state(tensors), list(self._group_deltas(tensors))
        faults = [self._count_faults(number, delta) for number, delta in enumerate(deltas)]
        sizes = [delta.ids.new_full((), _common_length(delta)) for delta in deltas]
        # A failed assertion on a GPU would end the process's use of it, so the host decides.
        totals = torch.stack(faults).sum(0)
        on_host = torch.cat([totals, torch.stack(sizes) * (totals.sum() == 0)]).cpu()
        for index, fault in enumerate(_FAULTS):
            torch_export.assert_in_graph(on_host[index] == 0, f"patch was given {fault}")

        # Inductor orders kernels by their data alone, so the writes depend on these counts, which
        # are zero after a fault.
        counts = on_host[len(_FAULTS) :].tolist()
        for group, delta, count in zip(self.layout.groups, deltas, counts, strict=True):
            torch_export.assume(count >= 0)
            self._write(group, state, delta, torch.arange(count, device=delta.ids.device))
        return (on_host[len(_FAULTS) :].sum(),)

    def _group_deltas(self, tensors: Sequence[Tensor]) -> Iterator[GroupDelta]:
        start = len(self.layout.state)
        for group in self.layout.groups:
            stop = start + (4 if group.id_map else 3)
            yield GroupDelta(*tensors[start:stop])
            start = stop

    def _count_faults(self, group: int, delta: GroupDelta) -> Tensor:
        """Count each of ``_FAULTS``, reading no further than the delta's shortest tensor."""
        length, known = _common_length(delta), self.layout.tables
        excess = sum(tensor.shape[0] - length for tensor in delta if tensor is not None)
        each = torch.arange(length, device=delta.ids.device)
        given, ids = delta.tables[each], delta.ids[each]
        tables = given.clamp(0, len(known) - 1)
        is_foreign = (tables != given) | (self._vector([t.group for t in known])[tables] != group)
        is_outside = (ids < 0) | (ids >= self._vector([t.spec.rows for t in known])[tables])
        keys = (ids * len(known) + tables).sort().values
        is_repeated = (keys == keys[(each - 1).clamp(min=0)]) & (each > 0)
        return torch.stack(
            [
                ids.new_full((), excess),
                is_foreign.sum(),
                (is_outside & ~is_foreign).sum(),
                is_repeated.sum() * ~(is_outside | is_foreign).any(),
            ]
        )

    def _write(self, group: TableGroup, state: State, delta: GroupDelta, each: Tensor) -> None:
        ids = delta.ids[each]
        index = self._index(group, delta.tables[each], ids)
        state[group.constant].index_put_((index,), delta.rows[each])
        if delta.raw_ids is not None:
            _assign(group, state, ids, delta.raw_ids[each])


def _common_length(delta: GroupDelta) -> int:
    """Return the length of the delta's shortest tensor.

    Compiled code takes sizes on trust, so the trace must never learn that the lengths are equal.
    """
    tensors = (delta.ids, delta.tables, delta.rows, delta.raw_ids)
    return functools.reduce(torch.sym_min, [t.shape[0] for t in tensors if t is not None])


def _owners(group: TableGroup, state: State) -> Tensor:
    """Return the raw id of each row, as ``IdMap.owners`` does."""
    tensors = [state[name] for name in group.id_map]
    if not group.id_map_is_sorted:
        return tensors[0][:, 0]
    raw_ids, rows = tensors
    return torch.zeros_like(raw_ids).index_put((rows,), raw_ids)


def _assign(group: TableGroup, state: State, ids: Tensor, raw_ids: Tensor) -> None:
    """Give the rows to the raw ids, as an ``IdMap`` does."""
    tensors = [state[name] for name in group.id_map]
    if not group.id_map_is_sorted:
        tensors[0].index_put_((ids, torch.zeros_like(ids)), raw_ids)
        return
    owners, order = _owners(group, state).index_put((ids,), raw_ids).sort(stable=True)
    tensors[0].copy_(owners)
    tensors[1].copy_(order)
