"""Finds the nonzero rows of a dense gradient without scanning it, where one lookup has made it.

The argument is about the gradient's memory, and so needs to know nothing of the model or the loop:

1. The backward of a lookup returns new memory, which is zero outside the rows of its saved ids.
2. Our hook is the first on that autograd node, so nobody else has had a pointer to the memory yet.
3. The hook notes the ids, and makes the memory copy-on-write, with no second owner. torch ends that
   state, without a copy, as soon as anything asks for a pointer through which it could write. That
   includes ``.data``, NumPy and C++, which a version counter would miss.
4. So memory that is still copy-on-write at the step is still zero outside those rows.

Autograd makes that very memory the table's ``.grad`` if the lookup is the only source. A sum with a
second lookup, another term of the loss or an earlier gradient either writes to it or lies in other
memory. So does any edit. All those gradients are scanned.

Only gradients in host memory are noted. CUDA's allocator ignores ``record_stream`` on copy-on-write
memory, and a replayed CUDA graph writes without asking for a pointer.
"""

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node
from torchrec import JaggedTensor, KeyedTensor

from rowdelta._compat import torch_nn
from rowdelta._compat.torch_guards import are_ops_watched
from rowdelta.kernels import nonzero
from rowdelta.kernels.sorted_pairs import distinct
from rowdelta.model.storage.tables import Table

_MIN_VALUES = 1 << 20  # a smaller gradient is scanned sooner than it is noted
_ROWS_PER_ID = 8  # so is one with more ids
_MAX_DEPTH = 4  # of a lookup in a collection's graph: below a cat, an index_select and a cast


@dataclass(frozen=True, eq=False)
class _Note:
    """A gradient as a lookup's backward made it, and a copy of that lookup's ids."""

    shape: torch.Size
    dtype: torch.dtype
    ids: Tensor


# By the address of the gradient's storage. Python's object for the storage would keep autograd from
# adding to it in place. A reused address is copy-on-write only once a new note has taken the key.
_notes: weakref.WeakValueDictionary[int, _Note] = weakref.WeakValueDictionary()


class LookupGradients:
    """Notes the gradients of one module's lookups, and keeps the latest note of each lookup."""

    def __init__(self, tables: Iterable[Table]) -> None:
        self._has_large_table = any(t.local_rows * t.spec.dim >= _MIN_VALUES for t in tables)
        self._latest: dict[int, _Note] = {}

    def watch(self, output: object, first_number: int = 0) -> None:
        """Hook the lookups that have just made ``output``, numbering them from ``first_number``."""
        if not self._has_large_table or not torch.is_grad_enabled() or are_ops_watched():
            return
        # Ranks all-reduce their gradients, maybe on two threads, which must not both end the state.
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            return
        for number, node in enumerate(_lookups(output), first_number):
            weight = torch_nn.weight_of_lookup(node)
            if weight is not None and weight.is_cpu and weight.numel() >= _MIN_VALUES:
                torch_nn.hook_if_first(node, functools.partial(self._note, number))

    def _note(self, number: int, gradients: Sequence[Tensor | None], _: object) -> None:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or are_ops_watched():
            return
        gradient = gradients[0]
        if gradient is None or not _is_plain(gradient):
            return
        ids = torch_nn.ids_of_running_lookup()
        if ids is not None and ids.numel() * _ROWS_PER_ID <= len(gradient):
            note = _Note(gradient.shape, gradient.dtype, ids.clone())  # the caller may reuse them
            self._latest[number] = _notes[torch_nn.storage_address(gradient)] = note
            torch_nn.make_copy_on_write(gradient)


def nonzero_rows(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Return what ``nonzero.rows`` does. Of a noted gradient, read only the looked-up rows."""
    candidates = [_looked_up_rows(matrix) for matrix in matrices]
    parts = [
        matrix if ids is None else matrix.detach().index_select(0, ids)
        for matrix, ids in zip(matrices, candidates, strict=True)
    ]
    return [
        found if ids is None else ids[found]
        for found, ids in zip(nonzero.rows(parts), candidates, strict=True)
    ]


def _looked_up_rows(matrix: Tensor) -> Tensor | None:
    """Return the sorted rows outside which a matrix is known to be zero, or None."""
    if not _is_plain(matrix) or not torch_nn.is_copy_on_write(matrix):
        return None
    note = _notes.get(torch_nn.storage_address(matrix))
    if note is None or (note.shape, note.dtype) != (matrix.shape, matrix.dtype):
        return None
    matrix.data_ptr()  # ends copy-on-write, under which torch 2.13 cannot resize a storage
    return torch.from_numpy(distinct(note.ids.long().numpy()))


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and tensor.is_contiguous() and not tensor.storage_offset()


def _lookups(output: object) -> Iterator[Node]:
    """Yield the autograd nodes of the lookups in the output of a table or a collection."""
    parts = output.values() if isinstance(output, Mapping) else [output]
    tensors = [p.values() if isinstance(p, KeyedTensor | JaggedTensor) else p for p in parts]
    nodes = [tensor.grad_fn for tensor in tensors if isinstance(tensor, Tensor)]
    for _ in range(_MAX_DEPTH):
        below = []
        for node in filter(None, dict.fromkeys(nodes)):
            if torch_nn.is_lookup(node):
                yield node
            else:
                below += [following for following, _ in node.next_functions]
        nodes = below
