"""Names what a program returns as flat tensors.

A lone tensor is ``output``. Otherwise each is named by its path, and a KeyedTensor gives one for
each key of its columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedTensor

from rowdelta._compat.patches import key_dim_in
from rowdelta._compat.torch_export import pytree
from rowdelta.errors import ExportError
from rowdelta.ir.inputs import naming
from rowdelta.ir.inputs.signature import Slot
from rowdelta.kernels import transfer
from rowdelta.serve.signature.datatypes import to_array
from rowdelta.serve.signature.fields import NUMBER

Outputs = dict[str, np.ndarray]
_ROOT = "output"


class _OutputSource(NamedTuple):
    """Where a named output comes from: a leaf of the result, or some of its columns."""

    slot: Slot
    leaf: int
    columns: slice | None = None


class OutputMapping:
    """Maps a program's result to named arrays. Constants are left out."""

    def __init__(self, spec: pytree.TreeSpec, slots: Sequence[Slot]) -> None:
        has_own_names = spec.type is KeyedTensor or naming.has_named_children(spec)
        self._sources: dict[str, _OutputSource] = {}
        for name, source in _sources_in(spec, "" if has_own_names else _ROOT, enumerate(slots)):
            if name in self._sources:
                raise ExportError(f"the program has several outputs that are called {name!r}")
            self._sources[name] = source
        self.slots = {name: source.slot for name, source in self._sources.items()}  # dtypes, sizes

    def to_arrays(self, result: Any) -> Outputs:
        """Copy the outputs to the host. A view of a table would change with the next commit."""
        leaves = [result] if type(result) is Tensor else pytree.tree_leaves(result)
        tensors = []
        for slot, index, columns in self._sources.values():
            if slot is NUMBER:
                tensors.append(torch.tensor([leaves[index]], dtype=torch.float64, device="cpu"))
            else:
                tensors.append(leaves[index] if columns is None else leaves[index][:, columns])
        return dict(zip(self._sources, map(to_array, transfer.to_host(tensors)), strict=True))


def nbytes_of(outputs: Outputs) -> int:
    return sum([array.nbytes for array in outputs.values()])


def _sources_in(
    spec: pytree.TreeSpec, name: str, slots: Iterator[tuple[int, Slot]]
) -> Iterator[tuple[str, _OutputSource]]:
    if spec.type is KeyedTensor:
        (index, slot), (keys, widths) = next(slots), spec.context[:2]
        has_their_width = slot.sizes[1:] == ((sum(widths), sum(widths)),)
        if key_dim_in(spec.context) != 1 or not has_their_width:  # older files have no key_dim
            yield naming.below(name, "values"), _OutputSource(slot, index)
            return
        start = 0
        for key, width in zip(keys, widths, strict=True):
            its_slot = replace(slot, sizes=(slot.sizes[0], (width, width)))
            columns = slice(start, start + width)
            yield naming.below(name, key), _OutputSource(its_slot, index, columns)
            start += width
    elif spec.is_leaf():
        index, slot = next(slots)
        if slot.symbolic or slot.dtype is not None:
            yield name, _OutputSource(NUMBER if slot.symbolic else slot, index)
    else:
        for child, path in zip(spec.children(), naming.paths_of(spec, name), strict=True):
            yield from _sources_in(child, path, slots)
