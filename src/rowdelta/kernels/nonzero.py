"""Finds nonzero entries and rows, with as few syncs as possible."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rowdelta import kernels
from rowdelta._compat import torch_nn
from rowdelta.kernels import backend, transfer
from rowdelta.kernels.backend import Backend
from rowdelta.kernels.transfer import Task


def positions(mask: Tensor) -> Task[Tensor]:
    """Return the indices at which a vector is true, on its device. It must not change meanwhile."""
    if mask.is_cpu:
        return mask.nonzero().view(-1)
    (count,) = yield [mask.sum()]
    return torch.nonzero_static(mask, size=int(count)).view(-1)


def rows(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Return, for each gradient or optimizer state, ids that include all of its nonzero rows.

    Ids may repeat. On accelerators they are padded with -1, which avoids a sync.
    """
    found: dict[int, Tensor] = {}
    for_triton: dict[torch.device, dict[int, Tensor]] = {}
    for position, matrix in enumerate(matrices):
        if matrix.is_sparse:
            found[position] = torch_nn.sparse_indices(matrix)[0]
            continue
        matrix = matrix.detach()
        if matrix.dim() != 2:
            matrix = matrix.reshape(len(matrix), -1)
        kind = backend.of(matrix.device)
        if kind is Backend.TRITON:
            for_triton.setdefault(matrix.device, {})[position] = matrix.contiguous()
        elif kind is Backend.NUMBA:
            found[position] = _rows_on_cpu(matrix)
        else:
            ids = torch.arange(len(matrix), device=matrix.device)
            found[position] = torch.where(matrix.any(dim=1), ids, -1)
    for batch in for_triton.values():
        found.update(
            zip(batch, kernels.triton.rows.nonzero_rows(list(batch.values())), strict=True)
        )
    return [found[position] for position in range(len(matrices))]


def count(found: Sequence[Tensor]) -> Sequence[Tensor]:
    """Count the ids, without the padding, in each result that ``rows`` gave for a dense matrix.

    The results must be on one device, and the counts stay there.
    """
    device = found[0].device
    if backend.of(device) is Backend.NUMBA:
        return transfer.integers([len(ids) for ids in found], device).unbind()
    bounds = transfer.integers([0, *itertools.accumulate(map(len, found))], device)
    is_id = torch.cat([bounds.new_full([1], -1), *found]) >= 0
    return is_id.cumsum(0).index_select(0, bounds).diff().unbind()


def _rows_on_cpu(matrix: Tensor) -> Tensor:
    data = matrix.contiguous().view(torch.uint8).numpy()
    words = data.view(np.int64) if data.shape[1] % 8 == 0 else data
    ids = np.empty(len(matrix), np.int64)
    count = kernels.cpu.marks.nonzero_rows(words.reshape(-1), words.shape[1], ids)
    return torch.from_numpy(ids[:count].copy())
