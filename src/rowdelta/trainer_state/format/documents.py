"""Each rank's entries as stored: one JSON document, and the larger tensors beside it.

Most entries are the same on every rank, so only rank 0 stores all of its own. Another rank stores
those that rank 0 lacks, or has with another value.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from rowdelta.errors import DeltaError, FormatError
from rowdelta.log.format.safetensors_index import raw_bytes
from rowdelta.specs import Count
from rowdelta.types import dtype_named

INLINE_BYTES = 64  # a tensor up to this size, such as a step count, stands in the document


@dataclass(frozen=True)
class StoredTensor:
    """A tensor of an entry. Its bytes are ``inline``, in a dense tensor, or the rows of a table."""

    dtype: str
    shape: tuple[Count, ...]
    place: Literal["inline", "dense", "table"]
    is_on_device: bool
    strides: tuple[Count, ...] | None = None  # unless it is contiguous, as its bytes always are
    data: bytes = b""  # if it is inline
    checksum: str = ""  # tells whether two ranks have the same


@dataclass(frozen=True)
class StoredEntry:
    """A value as JSON data, which refers to ``tensors`` by index."""

    value: Any
    tensors: list[StoredTensor]


Document = dict[str, StoredEntry]  # by the path of the object and the entry


def document_name(rank: int) -> str:
    """Return the name of the dense tensor that holds a rank's document."""
    return f"rank {rank}"  # all other names have a slash


def tensor_name(entry_name: str, rank: int, index: int) -> str:
    return f"{entry_name}/{rank}.{index}"


def encode_document(document: Document) -> Tensor:
    return as_tensor(msgspec.json.encode(document))


def decode_document(tensor: Tensor) -> Document:
    try:
        return msgspec.json.decode(raw_bytes(tensor), type=Document)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"a document of the training state is damaged: {error}") from error


def as_tensor(data: bytes) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def from_bytes(data: Tensor, stored: StoredTensor) -> Tensor:
    dtype = dtype_named(stored.dtype)
    if not data.numel():
        return torch.empty(stored.shape, dtype=dtype, device="cpu")
    tensor = data.view(dtype).view(stored.shape)
    if stored.strides is None:
        return tensor
    return torch.empty_strided(stored.shape, stored.strides, dtype=dtype, device="cpu").copy_(
        tensor
    )


def strides_of(tensor: Tensor) -> tuple[int, ...] | None:
    """Return the strides of a copy in the same memory format, which fused optimizers rely on."""
    return None if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()


def rank_to_read(name: str, documents: Sequence[Mapping[str, StoredEntry]], own: int | None) -> int:
    """Return the rank whose stored entry this process takes.

    Args:
        own: This process's rank, or None if the state was saved by another number of ranks.

    Raises:
        DeltaError: No rank has the entry, or ranks differ in it and none of them is this one.
    """
    holders = [rank for rank, document in enumerate(documents) if name in document]
    if not holders:
        raise DeltaError(f"the log has no {name!r}")
    if own in holders:
        assert own is not None
        return own
    first, *others = holders
    is_same_as_rank_0 = own is not None and first == 0
    if is_same_as_rank_0 or all(documents[rank][name] == documents[first][name] for rank in others):
        return first
    raise DeltaError(
        f"{name!r} differs between the {len(documents)} ranks that saved it, so it has no meaning "
        "on other ranks"
    )
