"""Data files: rows and dense tensors in safetensors. ir/log.md is the specification."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import safetensors.torch
import torch
from torch import Tensor

from rowdelta import specs
from rowdelta.errors import FormatError
from rowdelta.log.records import LOG_FORMAT
from rowdelta.types import TableRows

Wire = Literal["exact", "fp16", "int8"]
WIRES = ("exact", "fp16", "int8")

_METADATA_KEY = "rowdelta"
_MAX_HEADER = 100_000_000  # safetensors' own limit


@dataclass(frozen=True)
class FileHeader:
    """Tensor keys hold positions in ``tables`` and ``dense``, and never a user's names."""

    fingerprint: str
    run_id: str
    seq: specs.Count
    wire: Wire = "exact"
    tables: list[str] = field(default_factory=list)
    dense: list[str] = field(default_factory=list)
    format_version: int = LOG_FORMAT


@dataclass(frozen=True)
class Contents:
    """A decoded data file."""

    header: FileHeader
    tables: dict[str, TableRows]
    dense: dict[str, Tensor]


def row_bytes(dim: int, itemsize: int, wire: Wire, has_raw_id: bool) -> int:
    values = {"exact": dim * itemsize, "fp16": dim * 2, "int8": dim + 8}[wire]
    return values + (16 if has_raw_id else 8)


def encode(
    header: FileHeader, tables: Mapping[str, TableRows], dense: Mapping[str, Tensor]
) -> bytes:
    tensors = {f"dense.{index}": tensor for index, tensor in enumerate(dense.values())}
    for index, rows in enumerate(tables.values()):
        fields = {"ids": rows.ids, "raw_ids": rows.raw_ids, "columns": rows.columns}
        fields |= _compress(rows.values, header.wire)
        for name, tensor in fields.items():
            if tensor is not None:
                tensors[f"table.{index}.{name}"] = tensor
    header = replace(header, tables=list(tables), dense=list(dense))
    on_host = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
    return safetensors.torch.save(on_host, {_METADATA_KEY: specs.encode(header)})


def _compress(values: Tensor, wire: Wire) -> dict[str, Tensor]:
    if wire == "exact":
        return {"values": values}
    if wire == "fp16":
        return {"values": values.half()}
    low, high = torch.aminmax(values.float(), dim=1, keepdim=True)
    scale = high / 255 - low / 255  # the difference itself could overflow
    codes = ((values - low) / scale).nan_to_num_(0).round_().clamp_(0, 255).to(torch.uint8)
    return {"values": codes, "scale_bias": torch.cat([scale, low], dim=1)}


def read_header(data: bytes, source: str) -> FileHeader:
    size = int.from_bytes(data[:8], "little")
    if size > min(len(data) - 8, _MAX_HEADER):
        raise FormatError(f"{source} is damaged: it claims a header of {size} bytes")
    try:
        text = json.loads(data[8 : 8 + size])["__metadata__"][_METADATA_KEY]
        return specs.decode(text, FileHeader, source)
    except (ValueError, LookupError, TypeError) as error:
        raise FormatError(f"{source} is damaged, or is not a rowdelta data file") from error


def decode(data: bytes, source: str) -> Contents:
    header = read_header(data, source)
    try:
        tensors = safetensors.torch.load(data)
        tables = {}
        for index, fqn in enumerate(header.tables):
            key = f"table.{index}."
            values = tensors[key + "values"]
            if header.wire == "int8":
                scale, bias = tensors[key + "scale_bias"].split(1, dim=1)
                values = values * scale + bias
            optional = tensors.get(key + "raw_ids"), tensors.get(key + "columns")
            tables[fqn] = TableRows(tensors[key + "ids"], values, *optional)
        dense = {name: tensors[f"dense.{index}"] for index, name in enumerate(header.dense)}
    except (safetensors.SafetensorError, KeyError, RuntimeError, ValueError) as error:
        raise FormatError(f"{source} is damaged: {error!r}") from error
    return Contents(header, tables, dense)
