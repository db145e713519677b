"""Reads and writes the rows of many tables at once: one op call, and one copy to each device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowdelta._compat import torch_nn
from rowdelta._utils.casts import checked_cast
from rowdelta.kernels import transfer
from rowdelta.model.storage import packing
from rowdelta.model.storage.id_maps import IdMap
from rowdelta.model.storage.remote import RemoteShard
from rowdelta.model.storage.tables import Shard, Table, rows_in_range
from rowdelta.ops import rows as row_ops
from rowdelta.types import TableRows

LocalRows = tuple[Table, np.ndarray]  # a table, and local ids in it


class ShardRows(NamedTuple):
    """New rows for a shard, in the form that it stores them, with ids local to the shard."""

    shard: Shard
    ids: Tensor
    values: Tensor


def gather(requests: Sequence[tuple[Sequence[Tensor], np.ndarray]]) -> list[Tensor]:
    """Copy rows. A request is matrices and ids; its result has their rows side by side."""
    all_ids = transfer.to_devices(
        [torch.from_numpy(ids) for _, ids in requests],
        [matrices[0].device for matrices, _ in requests],
    )
    results, sources, source_ids, targets = [], [], [], []
    for (matrices, _), ids in zip(requests, all_ids, strict=True):
        widths = [matrix.shape[1] for matrix in matrices]
        result = torch.empty((len(ids), sum(widths)), dtype=matrices[0].dtype, device=ids.device)
        results.append(result)
        if not len(ids):
            continue
        parts = [result] if len(matrices) == 1 else result.split(widths, dim=1)
        for matrix, part in zip(matrices, parts, strict=True):
            if matrix.is_meta:
                continue
            if matrix.is_sparse or matrix.dtype != part.dtype:  # possible for optimizer state
                part.copy_(matrix.index_select(0, ids).to_dense())
            else:
                sources.append(matrix)
                source_ids.append(ids)
                targets.append(part)
    if sources:
        row_ops.gather_op(sources, source_ids, targets)
    return results


def read_rows(
    wanted: Sequence[LocalRows], owners_of: Callable[[IdMap], Tensor] | None = None
) -> list[TableRows]:
    """Copy the rows for a delta. Their global ids are on the host, and the rest on their device.

    Args:
        owners_of: Replaces ``IdMap.owners``, so that a caller can cache its result.
    """
    requests = []
    for table, ids in wanted:
        requests.append((table.matrices(), ids))
        if table.id_map is not None:
            owners = table.id_map.owners() if owners_of is None else owners_of(table.id_map)
            requests.append(([owners.unsqueeze(1)], ids))
    gathered, results = iter(gather(requests)), []
    for table, ids in wanted:
        values = next(gathered)
        raw_ids = None if table.id_map is None else next(gathered).view(-1)
        results.append(TableRows(_global_on_host(table, ids), values, raw_ids, table.columns))
    return results


def peek_rows(wanted: Sequence[LocalRows], owners_of: Callable[[IdMap], Tensor]) -> list[TableRows]:
    """Read the rows with these sorted ids, as views of the table's own memory where possible."""
    are_blocks = [_is_one_block(table, ids) for table, ids in wanted]
    scattered = [some for some, is_block in zip(wanted, are_blocks, strict=True) if not is_block]
    copies, results = iter(read_rows(scattered, owners_of)), []
    for (table, ids), is_block in zip(wanted, are_blocks, strict=True):
        if not is_block:
            results.append(next(copies))
            continue
        (matrix,), block = table.matrices(), slice(ids[0], ids[-1] + 1)
        raw_ids = None if table.id_map is None else owners_of(table.id_map)[block]
        results.append(
            TableRows(_global_on_host(table, ids), matrix[block], raw_ids, table.columns)
        )
    return results


def _is_one_block(table: Table, ids: np.ndarray) -> bool:
    has_no_gap = len(ids) > 0 and ids[-1] - ids[0] + 1 == len(ids)
    return has_no_gap and len(table.shards) == 1 and table.device.type == "cpu"


def global_ids(local_ids: Sequence[tuple[Table, Tensor]]) -> list[Tensor]:
    """Convert local ids to global ones on each table's device, as a tracker returns them."""
    devices = [table.device for table, _ in local_ids]
    devices = [transfer.HOST if device.type == "meta" else device for device in devices]
    results = transfer.to_devices([ids for _, ids in local_ids], devices)
    # On a device, add even 0: that copies the ids out of a buffer that a pickle would hold whole.
    offsets = {
        position: table.row_offset
        for position, (table, _) in enumerate(local_ids)
        if table.row_offset or not results[position].is_cpu
    }
    sums = torch_nn.add_all([results[position] for position in offsets], list(offsets.values()))
    for position, ids in zip(offsets, sums, strict=True):
        results[position] = ids
    return results


def _global_on_host(table: Table, ids: np.ndarray) -> Tensor:
    return torch.from_numpy(ids + table.row_offset if table.row_offset else ids)


def encode(table: Table, rows: TableRows) -> list[ShardRows]:
    """Split rows among the table's shards, and cast or quantize them to the stored form.

    ``rows`` must have local ids, and every column that is held here.

    Raises:
        DeltaError: A value does not fit the table's dtype.
    """
    if table.is_quantized:
        return _encode_quantized(table, rows)
    parts = []
    for shard in table.shards:
        start = shard.col_offset
        if rows.columns is not None:
            start = rows.columns.tolist().index(start)
        values = rows.values
        if values.shape[1] != shard.cols:
            values = values[:, start : start + shard.cols]
        cast = checked_cast(values.detach(), shard.weight().dtype, f"table {table.fqn!r}")
        parts.append(ShardRows(shard, rows.ids, cast))
    return parts


def _encode_quantized(table: Table, rows: TableRows) -> list[ShardRows]:
    """Quantize whole rows before splitting them, since scale and bias depend on every column."""
    dtype = table.spec.dtype
    packed = TableRows(rows.ids, packing.pack(rows.values.detach(), dtype, f"table {table.fqn!r}"))
    parts = []
    for shard in table.shards:
        shard_rows = packed
        if shard.rows != table.local_rows:
            shard_rows = rows_in_range(packed, shard.row_offset, shard.rows)
        values = shard_rows.values
        if shard.cols != table.spec.dim:
            values = packing.columns(values, dtype, shard.col_offset, shard.cols)
        parts.append(ShardRows(shard, shard_rows.ids, values))
    return parts


def write(parts: Sequence[ShardRows]) -> None:
    """Write rows that are already on their shards' devices. No tracker sees the write."""
    for shard, ids, values in parts:
        if isinstance(shard, RemoteShard):
            shard.write(ids, values)
    parts = [part for part in parts if not isinstance(part.shard, RemoteShard)]
    if parts:
        weights = [part.shard.writable(part.values.shape[1]) for part in parts]
        row_ops.patch_op(weights, [part.ids for part in parts], [part.values for part in parts])
