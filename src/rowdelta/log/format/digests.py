"""Hashes of rows, and the digests that are made of them. ir/log.md is the specification.

A row's hash is ``key(row) * sum(key(column) * word(value))``, modulo 2**64, and a table's digest is
the sum over its rows. So a digest is updated in O(rows changed), and the digests of row and column
shards add up. Keys are odd, so a change of any one value always shows. It guards against accidents,
not against an adversary.
"""

import functools
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from rowdelta.log.format.records import Digest, Digests
from rowdelta.log.format.safetensors_index import tensor_checksum
from rowdelta.types import TableRows, dtype_name, dtype_named

WeightedSums = Callable[[np.ndarray, np.ndarray], np.ndarray]

_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 / golden ratio


def _keys(numbers: np.ndarray) -> np.ndarray:
    """Return these outputs of SplitMix64 from seed 0, made odd. Input and result are int64."""
    bits = (numbers + 1).view(np.uint64) * np.uint64(_GOLDEN)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits = bits ^ (bits >> np.uint64(31))
    return (bits | np.uint64(1)).view(np.int64)


# Rows have the even keys. Of the odd ones, the first is the raw id's, and the rest the columns'.
_RAW_ID_KEY = int(_keys(np.array([1]))[0])


def _column_keys(columns: np.ndarray) -> np.ndarray:
    return _keys(2 * columns + 3)


@functools.lru_cache(maxsize=256)
def whole_row_keys(width: int) -> np.ndarray:
    return _column_keys(np.arange(width))


def _words(values: Tensor) -> Tensor:
    """Map each float to an integer that depends on its value alone, and not on its dtype."""
    single = values.float().contiguous()
    words = single.view(torch.int32)
    if values.dtype != torch.float64:
        return words
    rounded_off = values.contiguous().view(torch.int64) - single.double().view(torch.int64)
    return words + rounded_off * (_GOLDEN - 2**64)


def _weighted_sums(words: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return np.einsum("ij,j->i", words, keys)  # several times as fast as torch, for integers


def row_hashes(rows: TableRows, weighted_sums: WeightedSums = _weighted_sums) -> np.ndarray:
    """Return an int64 hash for each row, on the host. The hashes of column shards add up.

    ``weighted_sums`` lets a caller that has a compiler bring a faster ``words @ keys``.
    """
    return hashes_from(rows.ids, row_sums(rows, weighted_sums))


def row_sums(rows: TableRows, weighted_sums: WeightedSums) -> Tensor:
    """Compute the part of each row's hash that reads the values, on their device, with no sync."""
    if rows.columns is None:
        keys = whole_row_keys(rows.values.shape[1])
    else:
        keys = _column_keys(rows.columns.numpy())
    words = _words(rows.values)
    if words.is_cpu:
        sums = torch.from_numpy(weighted_sums(words.numpy(), keys))
    else:
        sums = (words * torch.from_numpy(keys).to(words.device, non_blocking=True)).sum(dim=1)
    if rows.raw_ids is not None and rows.has_first_column:
        sums += rows.raw_ids * _RAW_ID_KEY
    return sums


def hashes_from(ids: Tensor, sums: Tensor) -> np.ndarray:
    """Turn the result of ``row_sums`` into row hashes, on the host."""
    return _keys(2 * ids.numpy()) * sums.numpy()


def table_digest(dtype: torch.dtype, total: int) -> Digest:
    """Return the digest of a table whose row hashes add up to ``total``."""
    return Digest(dtype_name(dtype), f"{total % 2**64:016x}")


def dense_digest(tensor: Tensor) -> Digest:
    return Digest(dtype_name(tensor), tensor_checksum(tensor))


def wider(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """Return a float dtype that holds the values of both."""
    if first == second:
        return first
    return torch.float64 if torch.float64 in (first, second) else torch.float32


def can_hold(dtype: torch.dtype, digest: Digest) -> bool:
    """Return whether ``dtype`` holds exactly all the values that ``digest`` can stand for."""
    theirs = dtype_named(digest.dtype)
    is_same_kind = dtype.is_floating_point == theirs.is_floating_point
    return dtype == theirs or (is_same_kind and dtype.itemsize > theirs.itemsize)


def combine(by_rank: Iterable[Digests]) -> Digests:
    """Add up the digests of each rank's part into those of the whole model."""
    tables: dict[str, Digest] = {}
    dense: dict[str, Digest] = {}
    for part in by_rank:
        dense |= part.dense
        for fqn, share in part.tables.items():
            tables[fqn] = _sum(tables[fqn], share) if fqn in tables else share
    return Digests(tables, dense)


def _sum(first: Digest, second: Digest) -> Digest:
    dtype = wider(dtype_named(first.dtype), dtype_named(second.dtype))
    return table_digest(dtype, int(first.hash, 16) + int(second.hash, 16))


class DigestBuilder:
    """Computes the digests of a state that is given each row and dense tensor exactly once."""

    def __init__(self, fqns: Iterable[str]) -> None:
        self._fqns = list(fqns)
        self._tables: dict[str, Digest] = {}
        self._dense: dict[str, Digest] = {}

    def add_rows(self, fqn: str, rows: TableRows) -> None:
        share = table_digest(rows.values.dtype, int(row_hashes(rows).sum()))
        self._tables[fqn] = _sum(self._tables[fqn], share) if fqn in self._tables else share

    def add_dense(self, dense: Mapping[str, Tensor]) -> None:
        self._dense.update((name, dense_digest(tensor)) for name, tensor in dense.items())

    def digests(self) -> Digests:
        no_rows = table_digest(torch.float16, 0)
        return Digests({fqn: self._tables.get(fqn, no_rows) for fqn in self._fqns}, self._dense)


class RowHashes:
    """The hash of each row of a table, and their sum. A new one describes a table of zeros.

    Args:
        zeros: An int64 zero for each row. The hashes are kept there.
    """

    def __init__(self, zeros: np.ndarray, dtype: torch.dtype) -> None:
        self.hashes = zeros
        self.total = 0
        self.dtype = dtype  # holds every value that has been hashed

    @property
    def digest(self) -> Digest:
        return table_digest(self.dtype, self.total)

    def update(self, ids: np.ndarray, hashes: np.ndarray) -> None:
        """Set the hashes of these rows. ``ids`` must not repeat."""
        self.total += int((hashes - self.hashes[ids]).sum())
        self.hashes[ids] = hashes
