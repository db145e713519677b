"""The child modules that hold what the capture ops write: marks, counters and raw ids.

Pickles of tracked models name these classes, and hold their instance attributes.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from rowdelta import specs
from rowdelta._compat import torch_nn, torchrec_jagged
from rowdelta.kernels import backend, geometry, host_memory, transfer
from rowdelta.kernels.backend import Backend
from rowdelta.model.storage.scratch import ScratchModule
from rowdelta.ops import capture, raw_ids, strides

_T = TypeVar("_T")

_MAX_CACHED_ROUTES = 16
_MAX_ATEN_IDS = 1 << 20  # of several tables in one call: the aten kernel needs 70 bytes for each
_FEW_TABLES = 1 / 32  # of a collection: a call for each then costs less than routes for all


class Transient(Generic[_T]):
    """A reference that copies and pickles of a model do not inherit.

    Calling it calls the value, if there is one, so it can also be registered as a hook.
    """

    def __init__(self, value: _T | None = None) -> None:
        self.value = value

    def __call__(self, *args: object) -> None:
        if callable(self.value):
            self.value(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Transient, ()


class BorrowFlag:
    """Says whether the tracker of some marks is in another process. A copy starts as False."""

    is_borrowed = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BorrowFlag, ()


class CaptureBuffers(ScratchModule):
    """Non-persistent buffers that follow their model's device, but not its dtype.

    ``in_graph`` says that an exported graph, not a patched method, makes the capture calls.
    """

    def __init__(self, in_graph: bool) -> None:
        super().__init__()
        self.in_graph = in_graph

    def follow(self, device: torch.device) -> None:
        """Move the buffers to ``device``, with their contents."""
        for name, buffer in list(torch_nn.buffers(self).items()):
            if buffer is not None and buffer.device != device:
                self._allocate(name, buffer.shape, buffer.dtype, device)
                if not buffer.is_meta:
                    self.get_buffer(name).copy_(buffer)

    def _allocate(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        with torch.inference_mode(False):  # an inference tensor could not be drained later
            self.register_buffer(name, host_memory.zeros(shape, dtype, device), persistent=False)

    def _convert(self, convert: Callable[[Tensor], Tensor], recurse: bool) -> None:
        # Only the destination is taken over: to_empty() would leave garbage in the marks.
        probe = convert(next(self.buffers()).new_zeros(1))
        self.follow(probe.device)
        if probe.is_cpu and probe.is_shared():
            for buffer in self.buffers():
                buffer.share_memory_()


class TrackedFeature(NamedTuple):
    """A feature of a tracked table. Each has one route, and one row of ``Marks.counts``."""

    table: int  # its index in the spec
    feature: str
    base: int  # the table's first byte in the marks
    rows: int


class Marks(CaptureBuffers):
    """The marks of one collection, plain table or kernel: a byte for each row of its tables.

    A lookup sets its rows' bytes without a lock, and a drain clears them. Each of ``inputs`` also
    has two counters: the ids seen, and those out of range. The *routes* of a batch say where its
    ids go, with three numbers for each input: its key's position, its ``base`` and its ``rows``.
    """

    marks: Tensor
    counts: Tensor
    # The counts at the last reset. Zeroing them instead would lose the captures made meanwhile.
    counts_at_reset: np.ndarray | None = None
    graph_rescales_rows = False  # a compiled or exported graph applies the table's max_norm
    loan = BorrowFlag()  # see ``hooks.sharing``; a tracker replaces this shared default
    # During rowdelta.export, what to trace in place of the collection's own forward.
    export_forward: Callable[[KeyedJaggedTensor], object] | None = None

    def __init__(
        self, spec: specs.CollectionSpec, device: torch.device, in_graph: bool = False
    ) -> None:
        super().__init__(in_graph)
        self.spec = spec
        self.description = specs.encode(spec)
        self._start()
        _, size = geometry.allocate(self.table_rows)
        self._allocate("marks", [size], torch.uint8, device)
        self._allocate("counts", [len(self.inputs), 2], torch.int64, device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for retired in ("ledger", "fuse_lookups", "before_change"):  # older pickles have these
            vars(self).pop(retired, None)
        self._start()

    def _start(self) -> None:
        """Set the attributes that a copy or a pickle must not inherit, or may lack."""
        self.table_rows = [table.rows if table.tracked else 0 for table in self.spec.tables]
        self.bases, _ = geometry.allocate(self.table_rows)
        self.inputs: list[TrackedFeature] = []
        self.inputs_of: dict[int, slice] = {}  # by the index of a tracked table
        for index, table in enumerate(self.spec.tables):
            if not table.tracked:
                continue
            features = table.features if self.spec.keyed else ("|".join(table.features),)
            self.inputs_of[index] = slice(len(self.inputs), len(self.inputs) + len(features))
            self.inputs += [
                TrackedFeature(index, name, self.bases[index], table.rows) for name in features
            ]
        self.owner: Transient[Any] = Transient()  # the Tracker that reads these marks
        self.writer: Transient[Any] = Transient()  # that tracker's ``known.TableWriter``
        self._routes: dict[tuple[str, ...], list[int]] = {}

    @property
    def exported_spec(self) -> specs.CollectionSpec | None:
        return self.spec if self.in_graph else None

    def extra_repr(self) -> str:
        return f"tables={sum(table.tracked for table in self.spec.tables)}"

    def routes_at(self, positions: Sequence[int]) -> list[int]:
        """Return the routes of a batch that has input ``i`` as its key ``positions[i]``."""
        routes = []
        for position, (_, _, base, rows) in zip(positions, self.inputs):  # noqa: B905
            routes += [position, base, rows]
        return routes

    def routes_for(self, keys: Sequence[str]) -> list[int]:
        """Return the routes of a batch with these feature names."""
        if torch.compiler.is_compiling():
            return self._match(keys)
        names = tuple(keys)
        routes = self._routes.get(names)
        if routes is None:
            if len(self._routes) >= _MAX_CACHED_ROUTES:
                self._routes.clear()
            routes = self._routes[names] = self._match(keys)
        return routes

    def _match(self, keys: Sequence[str]) -> list[int]:
        position = {key: index for index, key in enumerate(keys)}
        return self.routes_at([position.get(feature, -1) for _, feature, _, _ in self.inputs])

    def capture(self, ids: Tensor, lengths: Tensor | None, routes: list[int], keys: int) -> None:
        """Mark and count the ids of a lookup, through the op that an exported graph keeps."""
        if not torch.compiler.is_compiling() and self.marks.is_meta:
            self.follow(ids.device)  # the tables were given their weights by assignment
        capture.op(self.marks, self.counts, ids, lengths, routes, keys, self.description)

    def mark(
        self,
        ids: Tensor,
        lengths: Tensor | None,
        routes: list[int],
        keys: int,
        out_of_range_marks_row_0: bool = False,
    ) -> None:
        """Mark rows even while paused, and leave the counts alone."""
        marks = self.marks
        if lengths is None:
            (ids,) = transfer.to_device([ids], marks.device)
        elif not ids.device == lengths.device == marks.device:
            ids, lengths = transfer.to_device([ids, lengths], marks.device)
        capture.run(marks, None, ids, lengths, routes, keys, out_of_range_marks_row_0)

    def mark_tables(self, ids_by_table: Sequence[tuple[int, Tensor]]) -> None:
        """Mark ids of several tables, given by index, in one kernel call where that pays."""
        num_ids = sum(len(ids) for _, ids in ids_by_table)
        is_too_large = num_ids > _MAX_ATEN_IDS and backend.of(self.marks.device) is Backend.ATEN
        are_few = len(ids_by_table) <= max(1, _FEW_TABLES * len(self.table_rows))
        if are_few or is_too_large:
            for index, ids in ids_by_table:
                self.mark_rows(index, ids)
            return
        # Every table is a key, so that the routes never vary: a device caches each list for good.
        routes, lengths = [], [0] * len(self.table_rows)
        for index, rows in enumerate(self.table_rows):
            routes += [index, self.bases[index], rows]
        for index, ids in ids_by_table:
            lengths[index] += len(ids)
        device, in_order = self.marks.device, sorted(ids_by_table, key=lambda pair: pair[0])
        all_ids = torch.cat(transfer.to_device([ids for _, ids in in_order], device))
        self.mark(all_ids, transfer.integers(lengths, device), routes, len(lengths))

    def mark_rows(self, index: int, ids: Tensor | None) -> None:
        """Mark ``ids`` of one table, or all its rows. Ids out of range are ignored."""
        base, rows = self.bases[index], self.spec.tables[index].rows
        if ids is not None:
            self.mark(ids, None, [0, base, rows], 1)
            return
        summary = geometry.summary_start(len(self.marks)) + base // geometry.BLOCK
        self.marks[base : base + rows] = 1
        self.marks[summary : summary + geometry.num_blocks(rows)] = 1


class RawIdPairs(CaptureBuffers):
    """The (raw id, row) pairs that a managed-collision module produced since the last drain."""

    pairs: Tensor
    dropped: Tensor
    # ``TrackedTable.update_id_map``. A tracker replaces this shared default.
    on_update: Transient[Callable[[Callable[[], None], Tensor], None]] = Transient()

    def __init__(
        self, rows: int, row_offset: int, device: torch.device, in_graph: bool = False
    ) -> None:
        super().__init__(in_graph)
        self.row_offset = row_offset
        self.on_evict: Transient[Callable[[Tensor], None]] = Transient()  # takes the global rows
        self._allocate("pairs", [raw_ids.num_slots(rows) + 1, 2], torch.int64, device)
        self._allocate("dropped", [1], torch.int64, device)

    def capture(self, raw: Tensor, rows: Tensor) -> None:
        if not torch.compiler.is_compiling() and self.pairs.is_meta:
            self.follow(rows.device)
        raw_ids.op(self.pairs, self.dropped, raw.to(rows.device), rows)


def bag_lengths(features: KeyedJaggedTensor) -> Tensor:
    """Return the lengths of a batch, laid out with the same number of bags for each key."""
    sizes = torchrec_jagged.strides(features)
    if sizes is not None and not torch_nn.is_exporting():
        return _ids_per_key(features)
    lengths = features.lengths_or_none()
    if lengths is None:
        lengths = features.offsets().diff()
    if sizes is None:
        return lengths
    return strides.pad_op(lengths, sizes, len(features.keys())).view(-1)


def _ids_per_key(features: KeyedJaggedTensor) -> Tensor:
    """Count each key's ids under per-feature batch sizes. ``length_per_key()`` might sync."""
    device, known = features.values().device, features.length_per_key_or_none()
    if known is not None:
        return transfer.integers(known, device)
    offsets = features.offsets_or_none()
    if offsets is None:
        offsets = torch.nn.functional.pad(features.lengths().cumsum(0), (1, 0))
    return ids_between(offsets, features.stride_per_key())


def ids_between(offsets: Tensor, bags_per_key: Sequence[int]) -> Tensor:
    """Count each key's ids, if the keys take these numbers of bags in turn."""
    first_bags = transfer.integers([0, *itertools.accumulate(bags_per_key)], offsets.device)
    return offsets.index_select(0, first_bags).diff()
