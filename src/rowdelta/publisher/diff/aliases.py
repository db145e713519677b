"""Finds the weights that a model holds under several names.

The log has values for each name, and a replica with the same ties keeps whichever it wrote last. So
every commit must leave all names of a weight equal.
"""

from collections.abc import Hashable, Mapping

import numpy as np
from torch import Tensor

from rowdelta.kernels.addresses import share_memory
from rowdelta.model.storage.tables import Table
from rowdelta.model.view import ModelView
from rowdelta.publisher.diff.row_ids import RowIds


class TiedWeights:
    """The ties among one rank's ``tables``, and between them and the dense state.

    Attributes:
        also_dense: The tables that a dense tensor is, or is a view of, such as a tied output layer.
            Dense state is sent whole and exactly, so no row of these may be lossy or left out.
    """

    def __init__(self, view: ModelView, tables: Mapping[str, Table]) -> None:
        by_weight: dict[Hashable, list[str]] = {}
        dense: dict[Hashable, list[Tensor]] = {}
        for getter in view.dense.values():
            dense.setdefault(_memory(getter()), []).append(getter())
        self.also_dense: set[str] = set()
        for fqn, table in tables.items():
            if not table.shards:
                continue
            weight = table.shards[0].weight()
            by_weight.setdefault((_memory(weight), weight.data_ptr(), weight.shape), []).append(fqn)
            neighbours = dense.get(_memory(weight), [])
            if not table.sharded and any(share_memory(weight, other) for other in neighbours):
                self.also_dense.add(fqn)
        self._groups = [fqns for fqns in by_weight.values() if len(fqns) > 1]

    def spread(self, ids: RowIds) -> RowIds:
        """Add to each table's ids those of the tables that are tied to it."""
        spread = dict(ids)
        for fqns in self._groups:
            parts = [ids[fqn] for fqn in fqns if fqn in ids]
            if parts:
                joined = np.unique(np.concatenate(parts))
                spread |= {fqn: joined.copy() for fqn in fqns}  # a file takes no shared memory
        return spread


def _memory(tensor: Tensor) -> Hashable:
    """Return a key for a tensor's storage. Not every device lets the storage tell its address."""
    return tensor.device, tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()
