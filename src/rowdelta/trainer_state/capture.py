"""Reads a trainer's state as the tables and dense tensors that a rank has to publish."""

import collections
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from rowdelta._utils.ranks import Ranks
from rowdelta.delta.fetch import fetch_tensors
from rowdelta.errors import RowDeltaError, TrackingError
from rowdelta.kernels import transfer
from rowdelta.log.format.records import MAX_FILE_BYTES, Digest, checksum
from rowdelta.log.format.safetensors_index import raw_bytes, tensor_checksum
from rowdelta.model.storage.tables import Table
from rowdelta.trainer_state.adapters.base import (
    Entries,
    RowState,
    StateAdapter,
    as_matrix,
    empty_table,
    table_of,
    whole_table,
)
from rowdelta.trainer_state.format import documents, values
from rowdelta.trainer_state.format.documents import Document, StoredEntry, StoredTensor
from rowdelta.trainer_state.state import StatefulObjects
from rowdelta.types import dtype_name


class CapturedState(NamedTuple):
    """One rank's part of the training state at one moment.

    Attributes:
        tables: Those of all ranks, each with the shards that this rank sends. They are views.
        rows: For each table that an adapter has given this rank, the parts that it is made of.
        dense: Copies of the tensors that this rank sends, as bytes on the host.
        digests: Of ``dense``.
    """

    tables: dict[str, Table]
    rows: dict[str, list[RowState]]
    dense: dict[str, Tensor]
    digests: dict[str, Digest]


class _Entry(NamedTuple):
    """An encoded entry. ``tensors`` has a matrix for each that goes by row, and else its bytes."""

    stored: StoredEntry
    tensors: list[Tensor]

    @property
    def checksum(self) -> str:
        return checksum(msgspec.json.encode(self.stored))


class _TableLayout(NamedTuple):
    """What a rank tells the others of its part of a table."""

    shape: tuple[int, int]
    dtype: str
    split_columns: bool
    num_values: int


def capture(state: StatefulObjects, ranks: Ranks) -> CapturedState:
    """Read all objects, in one host sync. Collective.

    Raises:
        TrackingError: Some state is of a type that only a pickle could hold, or is too large.
    """
    entries, rows = _read(state, is_compared=ranks.size > 1)
    if ranks.size > 1:
        of_rank_0 = ranks.on_rank0(lambda: {name: e.checksum for name, e in entries.items()})
        if ranks.rank > 0:
            entries = {name: e for name, e in entries.items() if of_rank_0.get(name) != e.checksum}

    tables = {name: table_of(name, parts) for name, parts in rows.items()}
    # Rank 0 alone sends the state of the tables that every rank has a copy of.
    tables = {name: table for name, table in tables.items() if table.sharded or ranks.rank == 0}
    document: Document = {name: entry.stored for name, entry in entries.items()}
    own_name = documents.document_name(ranks.rank)
    dense = {own_name: documents.encode_document(document)}
    digests = {own_name: Digest("uint8", tensor_checksum(dense[own_name]))}
    for entry_name, entry in entries.items():
        for index, stored in enumerate(entry.stored.tensors):
            name = documents.tensor_name(entry_name, ranks.rank, index)
            if stored.place == "dense":
                dense[name], digests[name] = entry.tensors[index], Digest("uint8", stored.checksum)
            elif stored.place == "table":
                tables[name] = whole_table(name, entry.tensors[index])
    rows = {name: parts for name, parts in rows.items() if name in tables}
    return CapturedState(_with_those_of_other_ranks(tables, ranks), rows, dense, digests)


def _read(
    state: StatefulObjects, is_compared: bool
) -> tuple[dict[str, _Entry], dict[str, list[RowState]]]:
    """Return this rank's entries and its parts of tables, by their full names.

    Args:
        is_compared: Whether entries will be compared between ranks, so all tensors need checksums.
    """
    tables = state.view.tables.values()
    row_counts = {count for table in tables for count in (table.spec.rows, table.local_rows)}
    encoded: dict[str, tuple[Any, list[Tensor]]] = {}
    by_row: set[tuple[str, int]] = set()  # the tensors of entries that have a value for each row
    rows: dict[str, list[RowState]] = collections.defaultdict(list)
    for name, prefix, adapter in state.adapters():
        entries, its_rows = _save(name, adapter)
        for part in its_rows:
            rows[prefix + part.name].append(part)
        known: dict[int, tuple[Any, list[Tensor]]] = {}  # many entries are one and the same object
        for key, value in entries.items():
            if id(value) not in known:
                known[id(value)] = _encode(name, value)
            _, tensors = encoded[prefix + key] = known[id(value)]
            for index, tensor in enumerate(tensors if adapter.is_opaque else ()):
                if _has_rows(tensor, row_counts):
                    by_row.add((prefix + key, index))

    wanted = {
        str(id(tensor)): tensor
        for key, (_, tensors) in encoded.items()
        for index, tensor in enumerate(tensors)
        if is_compared or (key, index) not in by_row
    }
    on_host = transfer.run(fetch_tensors(wanted))
    result = {}
    for key, (value, tensors) in encoded.items():
        pairs = [
            _stored(key, tensor, on_host.get(str(id(tensor))), (key, index) in by_row)
            for index, tensor in enumerate(tensors)
        ]
        result[key] = _Entry(StoredEntry(value, [s for s, _ in pairs]), [t for _, t in pairs])
    return result, rows


def _save(name: str, adapter: StateAdapter) -> tuple[Entries, list[RowState]]:
    try:
        return adapter.save()
    except RowDeltaError:
        raise
    except Exception as error:  # from the object's own code
        raise TrackingError(
            f"training_state[{name!r}] cannot be read: {type(error).__name__}: {error}"
        ) from error


def _encode(name: str, value: object) -> tuple[Any, list[Tensor]]:
    try:
        encoded, tensors = values.encode(value)
        msgspec.json.encode(encoded)  # raises for a string that is not Unicode
    except (TypeError, ValueError, OverflowError) as error:
        raise TrackingError(f"training_state[{name!r}] cannot be published: {error}") from error
    return encoded, tensors


def _has_rows(tensor: Tensor, row_counts: set[int]) -> bool:
    is_large = tensor.nbytes > documents.INLINE_BYTES
    return is_large and as_matrix(tensor) is not None and len(tensor) in row_counts


def _stored(
    name: str, tensor: Tensor, on_host: Tensor | None, is_by_row: bool
) -> tuple[StoredTensor, Tensor]:
    """Describe a tensor, and return what is sent of it."""
    shape, strides = tuple(tensor.shape), documents.strides_of(tensor)
    stored = StoredTensor(dtype_name(tensor), shape, "dense", not tensor.is_cpu, strides)
    if is_by_row and (matrix := as_matrix(tensor)) is not None:
        its_checksum = "" if on_host is None else tensor_checksum(on_host)
        return replace(stored, place="table", checksum=its_checksum), matrix
    assert on_host is not None
    if tensor.nbytes <= documents.INLINE_BYTES:
        return replace(stored, place="inline", data=bytes(raw_bytes(on_host))), on_host
    if tensor.nbytes >= MAX_FILE_BYTES // 2:
        raise TrackingError(f"{name!r} of the training state has a tensor of 2 GiB or more")
    copy = on_host.clone(memory_format=torch.contiguous_format) if tensor.is_cpu else on_host
    data = copy.reshape(-1).view(torch.uint8)
    return replace(stored, checksum=tensor_checksum(data)), data


def _with_those_of_other_ranks(ours: Mapping[str, Table], ranks: Ranks) -> dict[str, Table]:
    """Add the tables of which this rank sends nothing, and check that ranks cover each once."""
    layouts = {}
    for name, table in ours.items():
        shape, count = (table.spec.rows, table.spec.dim), sum(s.rows * s.cols for s in table.shards)
        layouts[name] = _TableLayout(shape, table.spec.dtype, table.split_columns, count)
    tables: dict[str, Table] = {}
    num_values: collections.Counter[str] = collections.Counter()
    for theirs in ranks.gather(layouts):
        for name, layout in theirs.items():
            num_values[name] += layout.num_values
            if name in ours:
                tables[name] = ours[name]
            elif name not in tables:
                absent = empty_table(name, layout.shape, layout.dtype)
                tables[name] = replace(absent, split_columns=layout.split_columns)
    for name, table in tables.items():
        if num_values[name] != table.spec.rows * table.spec.dim:
            raise TrackingError(
                f"the ranks do not hold each row of the training state {name!r} once. Each must "
                "pass the same training_state, and publish after the same step."
            )
    return tables
