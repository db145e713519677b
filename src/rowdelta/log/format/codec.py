"""Encodes rows and dense tensors as data files, in each wire. ir/log.md is the specification."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from rowdelta import specs
from rowdelta.errors import FormatError
from rowdelta.log.format import safetensors_index
from rowdelta.log.format.records import BASE_LOG_FORMAT, LOG_FORMAT, Buffer, Wire
from rowdelta.log.format.safetensors_index import Fetch, SafetensorsIndex
from rowdelta.types import TableRows, dtype_name, dtype_named

_METADATA_KEY = "rowdelta"
_FIELDS = ("ids", "first_id", "values", "raw_ids", "columns", "scale_bias")


@dataclass(frozen=True)
class FileHeader:
    """A data file's metadata. Tensor keys refer to ``tables`` and ``dense`` by position."""

    fingerprint: str
    run_id: str
    seq: specs.Count
    wire: Wire = "exact"  # the lossiest form that the rows have been through
    tables: list[str] = field(default_factory=list)
    dense: list[str] = field(default_factory=list)
    dtypes: list[str] | None = None  # what each table's rows are cast to when read; not in format 1
    checksums: dict[str, str] | None = None  # of each tensor, by key; not in format 1
    format_version: int = BASE_LOG_FORMAT


@dataclass(frozen=True)
class PackedRows(TableRows):
    """Rows in a lossy form: ``values`` are float16, or codes that go with ``scale_bias``."""

    scale_bias: Tensor | None = None
    dtype: torch.dtype = torch.float32  # the table's

    @property
    def nbytes(self) -> int:
        return super().nbytes + (0 if self.scale_bias is None else self.scale_bias.nbytes)

    def select(self, index: Tensor | slice) -> "PackedRows":
        scale_bias = None if self.scale_bias is None else self.scale_bias[index]
        return replace(self, **vars(super().select(index)), scale_bias=scale_bias)


@dataclass(frozen=True)
class DecodedFile:
    """A decoded data file, or the part of one that was fetched."""

    header: FileHeader
    tables: dict[str, TableRows]
    dense: dict[str, Tensor]


@dataclass(frozen=True)
class WireCodec:
    """How one value of the ``wire`` option encodes rows."""

    name: Wire
    pack: Callable[[TableRows], TableRows]  # to the stored form, on the rows' own device
    value_bytes: Callable[[int, int], int]  # the stored size of a row's values, by dim and itemsize
    is_lossy: bool = True
    range_dtype: torch.dtype | None = None  # what values must fit, if the wire narrows their range


def _pack_fp16(rows: TableRows) -> TableRows:
    values = rows.values
    return PackedRows(rows.ids, values.half(), rows.raw_ids, rows.columns, None, values.dtype)


def _pack_int8(rows: TableRows) -> TableRows:
    floats = rows.values.float()
    low, high = floats.amin(dim=1, keepdim=True), floats.amax(dim=1, keepdim=True)
    scale = high / 255 - low / 255  # the difference itself could overflow
    codes = (floats - low).div_(scale).nan_to_num_(0).round_().clamp_(0, 255).to(torch.uint8)
    scale_bias = torch.cat([scale, low], dim=1)
    return PackedRows(rows.ids, codes, rows.raw_ids, rows.columns, scale_bias, rows.values.dtype)


EXACT = WireCodec("exact", lambda rows: rows, lambda dim, itemsize: dim * itemsize, is_lossy=False)
CODECS: dict[Wire, WireCodec] = {  # each loses more than the one before
    "exact": EXACT,
    "fp16": WireCodec("fp16", _pack_fp16, lambda dim, _: dim * 2, range_dtype=torch.float16),
    "int8": WireCodec("int8", _pack_int8, lambda dim, _: dim + 8),
}
WIRES = tuple(CODECS)


def lossiest(wires: Iterable[Wire]) -> Wire:
    return max(wires, key=WIRES.index, default="exact")


def unpack(rows: TableRows) -> TableRows:
    """Undo any wire's ``pack``, giving the rows that every reader gets, bit for bit.

    No wire is named, because the tensors show how they are packed. A header's ``wire`` does not: a
    fold of int8 deltas holds floats.
    """
    if not isinstance(rows, PackedRows):
        return rows
    values = rows.values
    if rows.scale_bias is not None:
        scale, bias = rows.scale_bias.split(1, dim=1)
        values = values.float().mul_(scale).add_(bias)
    return TableRows(rows.ids, values.to(rows.dtype), rows.raw_ids, rows.columns)


def encode(
    header: FileHeader, tables: Mapping[str, TableRows], dense: Mapping[str, Tensor]
) -> list[Buffer]:
    """Return a data file in parts, of which the first is its head. Rows may be packed ones."""
    tensors = {f"dense.{index}": tensor for index, tensor in enumerate(dense.values())}
    dtypes = []
    for index, rows in enumerate(tables.values()):
        dtypes.append(dtype_name(rows.dtype if isinstance(rows, PackedRows) else rows.values))
        for name, tensor in stored_tensors(rows, header).items():
            tensors[f"table.{index}.{name}"] = tensor
    on_host = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
    checksums = {key: safetensors_index.tensor_checksum(tensor) for key, tensor in on_host.items()}
    header = replace(
        header, tables=list(tables), dense=list(dense), dtypes=dtypes, checksums=checksums
    )
    return safetensors_index.serialize(on_host, {_METADATA_KEY: specs.encode(header)})


def stored_tensors(rows: TableRows, header: FileHeader) -> dict[str, Tensor]:
    """Return the tensors that a file has for these rows, by the last part of their keys.

    From format 3 on the ids take as little room as they can, since a row of an optimizer's state
    may be smaller than an int64.
    """
    tensors = {name: tensor for name, tensor in vars(rows).items() if isinstance(tensor, Tensor)}
    if header.format_version <= BASE_LOG_FORMAT or not rows.values.numel():
        return tensors
    ids = rows.ids.numpy()
    if ids[-1] - ids[0] == len(ids) - 1 and (np.diff(ids) == 1).all():
        tensors["first_id"] = tensors.pop("ids")[0]
    elif ids.max() <= np.iinfo(np.int32).max:
        tensors["ids"] = rows.ids.int()
    return tensors


def decode(data: Buffer, source: str, copies_rows: bool = True) -> DecodedFile:
    """Decode a whole data file. ``source`` names it in a FormatError.

    Without ``copies_rows``, the rows may be views of ``data``, and keep all of it alive.
    """

    def fetch(start: int, size: int) -> memoryview:
        return memoryview(data)[start:][:size]

    stored = SafetensorsIndex(data, len(data), source)
    header = _header_of(stored)
    row_keys = {key for key in stored.keys if key.startswith("table.")}
    tensors = stored.tensors(row_keys, fetch, copies_rows)
    tensors |= stored.tensors(stored.keys - row_keys, fetch)
    return _contents(header, tensors, set(header.tables), set(header.dense), source)


def decode_part(
    stored: SafetensorsIndex, fetch: Fetch, tables: Set[str], dense: Set[str]
) -> DecodedFile:
    """Fetch, check and decode only the named tables and dense tensors of a data file."""
    header = _header_of(stored)
    keys = [f"dense.{index}" for index, name in enumerate(header.dense) if name in dense]
    for index, fqn in enumerate(header.tables):
        if fqn in tables:
            keys += [f"table.{index}.{name}" for name in _FIELDS]
    tensors = stored.tensors([key for key in keys if key in stored.keys], fetch)
    for key, tensor in tensors.items():
        if safetensors_index.tensor_checksum(tensor) != (header.checksums or {}).get(key):
            raise FormatError(f"{stored.source} is damaged: it fails its checksum")
    return _contents(header, tensors, tables, dense, stored.source)


def _header_of(stored: SafetensorsIndex) -> FileHeader:
    if _METADATA_KEY not in stored.metadata:
        raise FormatError(f"{stored.source} is damaged, or is not a rowdelta data file")
    return specs.decode(stored.metadata[_METADATA_KEY], FileHeader, stored.source, LOG_FORMAT)


def _contents(
    header: FileHeader, tensors: Mapping[str, Tensor], fqns: Set[str], names: Set[str], source: str
) -> DecodedFile:
    """Assemble the tables ``fqns`` and the dense tensors ``names`` from a file's tensors."""
    tables, dense = {}, {}
    try:
        for index, fqn in enumerate(header.tables):
            if fqn in fqns:
                tables[fqn] = _rows(tensors, index, header)
        for index, name in enumerate(header.dense):
            if name in names:
                dense[name] = tensors[f"dense.{index}"]
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise FormatError(f"{source} is damaged: {error!r}") from error
    return DecodedFile(header, tables, dense)


def _rows(tensors: Mapping[str, Tensor], index: int, header: FileHeader) -> TableRows:
    key = f"table.{index}."
    values = tensors[key + "values"]
    if key + "first_id" in tensors and values.numel():
        ids = torch.arange(len(values), device="cpu") + tensors[key + "first_id"].item()
    else:
        ids = tensors[key + "ids"]
        ids = ids.long() if ids.dtype == torch.int32 else ids
    raw_ids, columns = tensors.get(key + "raw_ids"), tensors.get(key + "columns")
    scale_bias = tensors.get(key + "scale_bias")
    if ids.dim() != 1 or values.dim() != 2:
        raise ValueError("ids must be a vector, and values a matrix")
    if values.is_floating_point() != (scale_bias is None):
        raise ValueError("values must be floats, or codes with a scale and a bias")
    if header.dtypes is not None:
        dtype = dtype_named(header.dtypes[index])
    else:
        dtype = values.dtype if scale_bias is None else torch.float32
    if scale_bias is None and dtype == values.dtype:
        return TableRows(ids, values, raw_ids, columns)
    return unpack(PackedRows(ids, values, raw_ids, columns, scale_bias, dtype))
