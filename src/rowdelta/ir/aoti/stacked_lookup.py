"""Lowers ``pooled_lookup`` to traceable aten, with one ``embedding_bag`` for each stack of tables.

A lookup for each table would make a GPU's host wait for each key's number of ids. Inductor also
takes minutes over a few hundred such sizes, when it knows that they add up to another.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rowdelta._compat import torch_export
from rowdelta.kernels.transfer import integers
from rowdelta.ops import bags, lookup


class TableSlice(NamedTuple):
    """A table, as rows of a stack. Holding ``table`` keeps its ``id`` from being reused."""

    table: Tensor
    stack: Tensor
    first_row: int


class _Lookup(NamedTuple):
    """One block of the output, which starts at ``column``."""

    key: int
    slice: TableSlice
    column: int


class _KeyedIds(NamedTuple):
    """The ids of a batch. ``lengths`` is ``[keys, batch]``, and safe to index with."""

    ids: Tensor
    lengths: Tensor
    scales: Tensor | None


def lowering(slices: Mapping[int, TableSlice]) -> Callable[..., Tensor]:
    """Make the function to trace in place of the op. ``slices`` will hold each table by ``id``."""

    def pooled_lookup(
        weights: Sequence[Tensor],
        values: Tensor,
        lengths: Tensor,
        per_sample_weights: Tensor | None,
        lookups: Sequence[int],
        num_keys: int,
    ) -> Tensor:
        if not all(id(weight) in slices for weight in weights):  # the graph has altered one
            return lookup.lower(weights, values, lengths, per_sample_weights, lookups, num_keys)
        if per_sample_weights is not None:
            torch_export.assume(per_sample_weights.shape[0] == values.shape[0])
        _require(~bags.is_malformed(lengths, values.shape[0]), "lengths that do not fit its values")
        safe = bags.clamp_lengths(lengths.long(), values.shape[0])
        batch = _KeyedIds(values.long(), lookup.by_key(safe, num_keys), per_sample_weights)
        return _pool_all(batch, [slices[id(weight)] for weight in weights], lookups)

    return pooled_lookup


def _require(condition: Tensor, fault: str) -> None:
    """Assert on the CPU only. A GPU clamps lengths, and its ``embedding_bag`` checks the ids."""
    if condition.is_cpu:
        torch_export.assert_in_graph(condition, f"an EmbeddingBagCollection was given {fault}")


def _pool_all(batch: _KeyedIds, tables: Sequence[TableSlice], lookups: Sequence[int]) -> Tensor:
    alike: dict[tuple[int, int], list[_Lookup]] = defaultdict(list)
    width = 0
    for key, number, mode in zip(lookups[::3], lookups[1::3], lookups[2::3], strict=True):
        table = tables[number]
        alike[id(table.stack), mode].append(_Lookup(key, table, width))
        width += table.stack.shape[1]

    pooled = []
    columns: list[int] = []  # where each column of the pooled blocks belongs
    for (_, mode), group in alike.items():
        group.sort(key=lambda member: member.key)
        pooled.append(_pool(batch, group, mode))
        for member in group:
            columns += range(member.column, member.column + member.slice.stack.shape[1])
    output = torch.cat(pooled, dim=1)
    if columns == sorted(columns):
        return output
    order = sorted(range(width), key=columns.__getitem__)
    return output[:, integers(order, output.device)]


def _pool(batch: _KeyedIds, group: Sequence[_Lookup], mode: int) -> Tensor:
    """Pool lookups of one stack and mode into ``float32[batch, lookups * dim]``."""
    stack = group[0].slice.stack
    ids, lengths, scales = _select(batch, [member.key for member in group])
    member_of_id = _segment_ids(ids.shape[0], lengths.sum(1))
    rows = integers([len(member.slice.table) for member in group], ids.device)[member_of_id]
    first_rows = integers([member.slice.first_row for member in group], ids.device)[member_of_id]
    in_range = (ids >= 0) & (ids < rows)
    _require(in_range.all(), "an id that is out of range")
    ids = torch.where(in_range, first_rows + ids, len(stack))  # never a neighbour's row

    offsets = torch.nn.functional.pad(lengths.reshape(-1).cumsum(0), (1, 0))
    scales = None if scales is None else scales.to(stack.dtype)
    pooled = torch.embedding_bag(stack, ids, offsets, False, mode, False, scales, True)[0]
    by_member = pooled.float().view(len(group), lengths.shape[1], stack.shape[1])
    return by_member.transpose(0, 1).flatten(1)


def _select(batch: _KeyedIds, keys: list[int]) -> _KeyedIds:
    """Keep these keys, which may repeat. Unless they are all the keys in order, this syncs."""
    if keys == list(range(batch.lengths.shape[0])):
        return batch
    chosen, sizes = integers(keys, batch.ids.device), batch.lengths.sum(1)
    new_sizes = sizes[chosen]
    num_ids = new_sizes.sum().item()
    torch_export.assume(num_ids >= 0)
    shifts = sizes.cumsum(0)[chosen] - new_sizes.cumsum(0)
    sources = torch.arange(num_ids, device=chosen.device)
    sources = sources + shifts[_segment_ids(sources.shape[0], new_sizes)]
    sources = sources.clamp(max=batch.ids.shape[0] - 1)  # Inductor tunes with a made-up num_ids
    scales = None if batch.scales is None else batch.scales[sources]
    return _KeyedIds(batch.ids[sources], batch.lengths[chosen], scales)


def _segment_ids(num_ids: int, sizes: Tensor) -> Tensor:
    """Return the number of each id's segment, for consecutive segments of these sizes."""
    positions = torch.arange(num_ids, device=sizes.device)
    return torch.bucketize(positions, sizes.cumsum(0), right=True).clamp(max=len(sizes) - 1)
