"""Deltas, the values that a tracker's reads return, and the checks that a delta fits a model."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowdelta.errors import ArgumentError, DeltaError, FormatError
from rowdelta.specs import Position, Schema

PathLike = str | os.PathLike[str]


def dtype_name(of: Tensor | torch.dtype) -> str:
    dtype = of if isinstance(of, torch.dtype) else of.dtype
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    """Return the dtype for a ``dtype_name`` read from a file. An unknown one raises FormatError."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise FormatError(f"{name!r} is not a dtype")
    return dtype


class UniqueRows(NamedTuple):
    """Sorted row ids, and the state that the tracking mode keeps for each (None in ``id_only``)."""

    ids: Tensor
    states: Tensor | None


class FeatureStats(NamedTuple):
    """How many ids a feature brought to a table, and how many of them were out of range.

    A malformed batch on a GPU adds 1 to ``out_of_range`` for every feature.
    """

    seen: int
    out_of_range: int


class RawIds(NamedTuple):
    """The lookups and evictions of one managed-collision table since a consumer last read them.

    ``raw_ids[i]`` was mapped to ``rows[i]``, and ``evicted_raw_ids[i]`` lost ``evicted_rows[i]``.
    ``dropped`` counts the lookups and evictions that the tracker had no room for.
    """

    raw_ids: Tensor
    rows: Tensor
    evicted_raw_ids: Tensor
    evicted_rows: Tensor
    dropped: int


class Evictions(NamedTuple):
    """The raw ids that have lost a row of one managed-collision table since a delta's base.

    ``raw_ids[i]`` had the row ``rows[i]``, and both tensors are on the host. A raw id that has
    since got a row again may be listed too; that row is then in the delta. ``unowned`` is the value
    that the delta's ``TableRows.raw_ids`` holds for a row that no raw id owns.
    """

    raw_ids: Tensor
    rows: Tensor
    unowned: int


@dataclass(frozen=True)
class TableRows:
    """Rows of one table: ``values[i]`` is the row ``ids[i]``.

    Attributes:
        raw_ids: The raw id that owns each row, if the table has managed collision.
        columns: Which columns ``values`` has, if a rank holds only some. None for whole rows.
    """

    ids: Tensor
    values: Tensor
    raw_ids: Tensor | None = None
    columns: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """The size of the ids, values and raw ids, in bytes."""
        return sum(t.nbytes for t in (self.ids, self.values, self.raw_ids) if t is not None)

    @property
    def has_first_column(self) -> bool:
        """Whether column 0 is here. A row that is split by columns counts in that shard alone.

        :meta private:
        """
        return self.columns is None or 0 in self.columns

    def select(self, index: Tensor | slice) -> "TableRows":
        """Return some of the rows, chosen by positions, a slice or a mask."""
        raw_ids = None if self.raw_ids is None else self.raw_ids[index]
        return TableRows(self.ids[index], self.values[index], raw_ids, self.columns)

    @staticmethod
    def stack(parts: Sequence["TableRows"]) -> "TableRows":
        """Concatenate whole rows and sort them by id. If an id repeats, its last row wins."""
        raw_ids = [part.raw_ids for part in parts if part.raw_ids is not None]
        ids, order = torch.cat([part.ids for part in parts]).sort(stable=True)
        last = torch.ones_like(ids, dtype=torch.bool)
        last[:-1] = ids[1:] != ids[:-1]
        keep = order[last]
        values = torch.cat([part.values for part in parts])[keep]
        return TableRows(ids[last], values, torch.cat(raw_ids)[keep] if raw_ids else None)

    @staticmethod
    def join_columns(fqn: str, parts: Sequence["TableRows"], dim: int) -> "TableRows":
        """Join the column shards that several ranks hold of the same ids into whole rows.

        Raises:
            DeltaError: The shards differ in their ids, or don't cover the ``dim`` columns once.
        """
        columns = torch.cat([part.columns for part in parts if part.columns is not None])
        complete = torch.equal(columns.cpu().sort().values, torch.arange(dim, device="cpu"))
        if not complete or any(not torch.equal(part.ids, parts[0].ids) for part in parts):
            raise DeltaError(
                f"table {fqn!r}: some rows come with only some of their columns. "
                "Merge the deltas of all ranks with Delta.merge, or use a Publisher."
            )
        values = torch.cat([part.values for part in parts], dim=1)
        return replace(parts[0], values=values[:, columns.argsort()], columns=None)


@dataclass(frozen=True)
class Delta:
    """The current values of some rows and of dense state. A Delta owns its tensors.

    Applying it takes a model with this ``fingerprint`` from ``base`` to ``position``. Most of the
    attributes below matter only for a delta that was read from a log.

    Attributes:
        schema: The names and shapes that the fingerprint was computed from, if known.
        is_snapshot: Whether this is a chunk of a snapshot, which replaces all earlier state.
        chunk: The index of this chunk within its snapshot, from 0.
        is_last: Whether this is the last chunk of its commit, which reaches ``position``.
        has_all_dense: If False, ``dense`` has only the tensors that have changed. A snapshot's
            dense tensors come with its last chunk.
        metadata: What the trainer passed to ``publish``.
        evictions: For each managed-collision table, the raw ids that have lost their rows, or None
            if that is not known. A snapshot's evictions come with its last chunk.
        extra_state: What ``get_extra_state`` returned, by the path of each module that has it.
    """

    fingerprint: str
    base: Position
    position: Position
    tables: dict[str, TableRows]
    dense: dict[str, Tensor]
    schema: Schema | None = None
    is_snapshot: bool = False
    chunk: int = 0
    is_last: bool = True
    has_all_dense: bool = True
    metadata: dict[str, Any] | None = None
    evictions: dict[str, Evictions] | None = None
    extra_state: dict[str, Any] | None = None

    @property
    def num_rows(self) -> int:
        """The number of rows, over all tables."""
        return sum(len(rows.ids) for rows in self.tables.values())

    @property
    def nbytes(self) -> int:
        """The size of the rows and the dense state, in bytes."""
        rows = sum(part.nbytes for part in self.tables.values())
        return rows + sum(tensor.nbytes for tensor in self.dense.values())

    @staticmethod
    def merge(parts: Sequence["Delta"]) -> "Delta":
        """Combine the deltas that the ranks of a sharded model got from one read, in rank order.

        Each table's rows end up on the device of the first rank that has any.

        Raises:
            ArgumentError: ``parts`` is not a list of deltas.
            DeltaError: They are not from one ``get_delta`` of one model, or columns are missing.
        """
        if not isinstance(parts, Sequence) or not all(isinstance(part, Delta) for part in parts):
            raise ArgumentError("Delta.merge takes a list of deltas")
        if not parts or parts[0].schema is None:
            raise DeltaError("Delta.merge takes one delta from get_delta for each rank")
        first, schema = parts[0], parts[0].schema
        if any((p.fingerprint, p.base.seq) != (first.fingerprint, first.base.seq) for p in parts):
            raise DeltaError("Delta.merge takes deltas of one model from the same read")
        tables = {}
        for fqn in first.tables:
            _, dim = schema.tables[fqn]
            tables[fqn] = _merge_table(fqn, [part.tables[fqn] for part in parts], dim)
        dense: dict[str, Tensor] = {}
        extra: dict[str, Any] = {}
        for part in parts:  # only some ranks hold a tower
            dense, extra = part.dense | dense, (part.extra_state or {}) | extra
        evictions = _merge_evictions(parts)
        return replace(first, tables=tables, dense=dense, evictions=evictions, extra_state=extra)


def _merge_evictions(parts: Sequence[Delta]) -> dict[str, Evictions] | None:
    by_fqn: dict[str, list[Evictions]] = {}
    for part in parts:
        if part.evictions is None:
            return None
        for fqn, evictions in part.evictions.items():
            by_fqn.setdefault(fqn, []).append(evictions)
    merged = {}
    for fqn, by_rank in by_fqn.items():
        raw_ids, rows, unowned = zip(*by_rank, strict=True)
        merged[fqn] = Evictions(torch.cat(raw_ids), torch.cat(rows), unowned[0])
    return merged


def _merge_table(fqn: str, by_rank: Sequence[TableRows], dim: int) -> TableRows:
    whole: list[TableRows] = []
    by_first_id: dict[int, list[TableRows]] = {}  # the column shards of the same rows
    device = None
    for rows in by_rank:
        if not len(rows.ids):
            continue
        if device is None:
            device = rows.values.device
        raw_ids = None if rows.raw_ids is None else rows.raw_ids.to(device)
        rows = TableRows(rows.ids.to(device), rows.values.to(device), raw_ids, rows.columns)
        if rows.columns is None:
            whole.append(rows)
        else:
            by_first_id.setdefault(int(rows.ids[0]), []).append(rows)
    for shards in by_first_id.values():
        whole.append(TableRows.join_columns(fqn, shards, dim))
    return TableRows.stack(whole) if whole else by_rank[0]


def check_rows(fqn: str, rows: TableRows, schema: Schema) -> None:
    """Raise unless ``rows`` are well formed and lie inside the table ``fqn``."""
    if fqn not in schema.tables:
        raise DeltaError(f"the target has no table {fqn!r}")
    size, dim = schema.tables[fqn]
    for vector in (rows.ids, rows.raw_ids, rows.columns):
        if vector is not None and (vector.dim() != 1 or vector.dtype != torch.int64):
            raise DeltaError(f"table {fqn!r}: ids, raw ids and columns must be int64 vectors")
    count = len(rows.ids)
    width = dim if rows.columns is None else len(rows.columns)
    if rows.values.shape != (count, width) or not rows.values.is_floating_point():
        raise DeltaError(
            f"table {fqn!r}: {count} ids need {(count, width)} floats, "
            f"not {tuple(rows.values.shape)} of {rows.values.dtype}"
        )
    if rows.raw_ids is not None and len(rows.raw_ids) != count:
        raise DeltaError(f"table {fqn!r}: {count} ids have {len(rows.raw_ids)} raw ids")
    if rows.raw_ids is not None and fqn not in schema.id_maps:
        raise DeltaError(f"table {fqn!r} has no managed collision, so its rows have no raw ids")
    if not count:
        return
    for bound in map(int, torch.aminmax(rows.ids)):
        if not 0 <= bound < size:
            raise DeltaError(f"table {fqn!r}: id {bound} is out of range for its {size} rows")
    if fqn in schema.id_maps and rows.raw_ids is None:
        raise DeltaError(f"table {fqn!r} has managed collision, and needs a raw id for each row")


def check_dense(dense: Mapping[str, Tensor], schema: Schema) -> None:
    """Raise unless the schema has a tensor of the same name and shape for each of ``dense``."""
    for name, tensor in dense.items():
        shape = tuple(tensor.shape)
        if schema.dense.get(name) != shape:
            raise DeltaError(f"the target has no tensor {name!r} of shape {shape}")


def check_all_dense(names: Iterable[str], schema: Schema) -> None:
    missing = sorted(schema.dense.keys() - set(names))
    if missing:
        raise DeltaError(f"the delta lacks the dense tensors {missing}")
