"""Data files: rows and dense tensors in safetensors. ir/log.md is the specification."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

# safetensors would import this on the writer's thread, and a fork meanwhile inherits the lock.
import numpy.ctypeslib  # noqa: F401
import safetensors.torch
import torch
from torch import Tensor

from rowdelta import specs
from rowdelta.errors import FormatError
from rowdelta.log.records import LOG_FORMAT, Wire
from rowdelta.types import TableRows, dtype_name, dtype_named

_METADATA_KEY = "rowdelta"
_MAX_HEADER = 100_000_000  # safetensors' own limit


@dataclass(frozen=True)
class FileHeader:
    """Tensor keys hold positions in ``tables`` and ``dense``, and never a user's names."""

    fingerprint: str
    run_id: str
    seq: specs.Count
    wire: Wire = "exact"  # the lossiest form that the rows have been through
    tables: list[str] = field(default_factory=list)
    dense: list[str] = field(default_factory=list)
    dtypes: list[str] | None = None  # what each table's rows are cast to when read; not in format 1
    format_version: int = LOG_FORMAT


@dataclass(frozen=True)
class PackedRows(TableRows):
    """Rows in a lossy form: ``values`` are float16, or codes that go with ``scale_bias``."""

    scale_bias: Tensor | None = None
    dtype: torch.dtype = torch.float32  # the table's

    @property
    def nbytes(self) -> int:
        return super().nbytes + (0 if self.scale_bias is None else self.scale_bias.nbytes)


@dataclass(frozen=True)
class Contents:
    """A decoded data file."""

    header: FileHeader
    tables: dict[str, TableRows]
    dense: dict[str, Tensor]


def row_bytes(dim: int, itemsize: int, wire: Wire, has_raw_id: bool) -> int:
    values = {"exact": dim * itemsize, "fp16": dim * 2, "int8": dim + 8}[wire]
    return values + (16 if has_raw_id else 8)


def pack(rows: TableRows, wire: Wire) -> TableRows:
    """The rows as a file stores them, on the device where they are."""
    if wire == "exact":
        return rows
    if wire == "fp16":
        values, scale_bias = rows.values.half(), None
    else:
        floats = rows.values.float()
        low, high = floats.amin(dim=1, keepdim=True), floats.amax(dim=1, keepdim=True)
        scale = high / 255 - low / 255  # the difference itself could overflow
        values = (floats - low).div_(scale).nan_to_num_(0).round_().clamp_(0, 255).to(torch.uint8)
        scale_bias = torch.cat([scale, low], dim=1)
    return PackedRows(rows.ids, values, rows.raw_ids, rows.columns, scale_bias, rows.values.dtype)


def unpack(rows: TableRows) -> TableRows:
    """The rows as every reader gets them, bit for bit."""
    if not isinstance(rows, PackedRows):
        return rows
    values = rows.values
    if rows.scale_bias is not None:
        scale, bias = rows.scale_bias.split(1, dim=1)
        values = values.float().mul_(scale).add_(bias)
    return TableRows(rows.ids, values.to(rows.dtype), rows.raw_ids, rows.columns)


def encode(
    header: FileHeader, tables: Mapping[str, TableRows], dense: Mapping[str, Tensor]
) -> bytes:
    """``tables`` may hold the results of ``pack``."""
    tensors = {f"dense.{index}": tensor for index, tensor in enumerate(dense.values())}
    dtypes = []
    for index, rows in enumerate(tables.values()):
        dtypes.append(dtype_name(rows.dtype if isinstance(rows, PackedRows) else rows.values))
        for name, tensor in vars(rows).items():
            if isinstance(tensor, Tensor):
                tensors[f"table.{index}.{name}"] = tensor
    header = replace(header, tables=list(tables), dense=list(dense), dtypes=dtypes)
    on_host = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
    return safetensors.torch.save(on_host, {_METADATA_KEY: specs.encode(header)})


def read_header(data: bytes, source: str) -> FileHeader:
    size = int.from_bytes(data[:8], "little")
    if size > min(len(data) - 8, _MAX_HEADER):
        raise FormatError(f"{source} is damaged: it claims a header of {size} bytes")
    try:
        text = json.loads(data[8 : 8 + size])["__metadata__"][_METADATA_KEY]
        return specs.decode(text, FileHeader, source)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise FormatError(f"{source} is damaged, or is not a rowdelta data file") from error


def decode(data: bytes, source: str) -> Contents:
    header = read_header(data, source)
    try:
        tensors = safetensors.torch.load(data)
        tables = {fqn: _rows(tensors, index, header) for index, fqn in enumerate(header.tables)}
        dense = {name: tensors[f"dense.{index}"] for index, name in enumerate(header.dense)}
    except (safetensors.SafetensorError, LookupError, RuntimeError, ValueError) as error:
        raise FormatError(f"{source} is damaged: {error!r}") from error
    return Contents(header, tables, dense)


def _rows(tensors: Mapping[str, Tensor], index: int, header: FileHeader) -> TableRows:
    key = f"table.{index}."
    ids, values = tensors[key + "ids"], tensors[key + "values"]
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
    return unpack(PackedRows(ids, values, raw_ids, columns, scale_bias, dtype))
