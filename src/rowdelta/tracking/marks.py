"""The child modules that hold what the capture ops write."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from rowdelta import specs
from rowdelta.errors import ExportError
from rowdelta.ops import capture, geometry, raw_ids

CHILD = "_rowdelta"


def is_scratch(name: str) -> bool:
    """Whether a dotted tensor name is that of a capture buffer."""
    return CHILD in name.split(".")[:-1]


class Local:
    """A reference that copies and pickles of a model do not inherit. Callable, if it holds one."""

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __call__(self, *args: Any) -> None:
        if self.value is not None:
            self.value(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Local, ()


def _zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    zeros = torch.empty(shape, dtype=dtype, device=device)
    if zeros.is_cpu and type(zeros) is Tensor and zeros.nbytes >= 1 << 22:
        # NumPy asks the kernel for huge pages, which spare scattered stores their TLB misses.
        return torch.from_numpy(np.zeros(zeros.nbytes, np.uint8)).view(dtype).view(zeros.shape)
    return zeros.zero_()


class Scratch(nn.Module):
    """Non-persistent buffers that follow their model's device, but not its dtype.

    ``in_graph`` says that an exported graph, not a patched method, makes the capture calls.
    """

    def __init__(self, in_graph: bool) -> None:
        super().__init__()
        self.in_graph = in_graph

    def _allocate(self, name: str, shape: Sequence[int], dtype: torch.dtype, device: Any) -> None:
        with torch.inference_mode(False):  # an inference tensor could not be drained later
            self.register_buffer(name, _zeros(shape, dtype, torch.device(device)), False)

    def follow(self, device: torch.device) -> None:
        for name, buffer in list(self.named_buffers()):
            if buffer.device != device:
                self._allocate(name, buffer.shape, buffer.dtype, device)
                if not buffer.is_meta:
                    self.get_buffer(name).copy_(buffer)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Only the destination is taken from fn: to_empty() would leave garbage in the marks.
        probe = fn(next(self.buffers()).new_zeros(1))
        self.follow(probe.device)
        if probe.is_cpu and probe.is_shared():
            for buffer in self.buffers():
                buffer.share_memory_()
        return self


class Marks(Scratch):
    """One byte for each row of a collection's tracked tables, and two counters for each input."""

    marks: Tensor
    counts: Tensor

    def __init__(self, spec: specs.CollectionSpec, device: Any, in_graph: bool = False) -> None:
        super().__init__(in_graph)
        self.spec = spec
        self.description = specs.encode(spec)
        self.bases, size = geometry.allocate([t.rows if t.tracked else 0 for t in spec.tables])
        # (table index, feature, first byte, rows), in the order of the routes and the counts.
        self.inputs = [
            (index, feature, self.bases[index], table.rows)
            for index, table in enumerate(spec.tables)
            if table.tracked
            for feature in (table.features if spec.keyed else ["|".join(table.features)])
        ]
        self.fuse_lookups = False
        self.ledger = Local()
        self.before_change = Local()  # takes (table index, ids) pairs, where a mode needs them
        self._routes = Local({})
        self._allocate("marks", [size], torch.uint8, device)
        self._allocate("counts", [len(self.inputs), 2], torch.int64, device)

    def extra_repr(self) -> str:
        return f"tables={sum(table.tracked for table in self.spec.tables)}"

    def routes_at(self, positions: Sequence[int]) -> list[int]:
        """Routes for a batch that holds input ``i`` as its key number ``positions[i]``."""
        routes = []
        for position, (_, _, base, rows) in zip(positions, self.inputs):  # noqa: B905
            routes += [position, base, rows]
        return routes

    def routes_for(self, keys: Sequence[str]) -> list[int]:
        """Routes for a batch with these feature names."""
        if torch.compiler.is_compiling():
            return self._match(keys)
        cache, names = self._routes.value or {}, tuple(keys)
        if names not in cache:
            cache = {**dict(list(cache.items())[-15:]), names: self._match(keys)}
            self._routes.value = cache
        return cache[names]

    def _match(self, keys: Sequence[str]) -> list[int]:
        position = {key: index for index, key in enumerate(keys)}
        return self.routes_at([position.get(feature, -1) for _, feature, _, _ in self.inputs])

    def capture(self, ids: Tensor, lengths: Tensor | None, routes: list[int], keys: int) -> None:
        """Record a lookup, through the op."""
        if not torch.compiler.is_compiling() and self.marks.is_meta:
            self.follow(ids.device)  # the tables were given their weights by assignment
        capture.op(self.marks, self.counts, ids, lengths, routes, keys, self.description)

    def mark(self, ids: Tensor, lengths: Tensor | None, routes: list[int], keys: int) -> Tensor:
        """Mark rows even while paused. Returns the counts of this call, which are not kept."""
        marks = self.marks
        counts = torch.zeros(len(routes) // 3, 2, dtype=torch.int64, device=marks.device)
        if ids.device != marks.device:
            ids = ids.to(marks.device)
            lengths = None if lengths is None else lengths.to(marks.device)
        capture.run(marks, counts, ids, lengths, routes, keys)
        return counts

    def mark_rows(self, index: int, ids: Tensor | None) -> None:
        """Mark ``ids`` of one table, or all its rows. Ids out of range are ignored."""
        base, rows = self.bases[index], self.spec.tables[index].rows
        if ids is not None:
            self.mark(ids, None, [0, base, rows], 1)
            return
        summary = geometry.summary_start(len(self.marks)) + base // geometry.BLOCK
        self.marks[base : base + rows] = 1
        self.marks[summary : summary + geometry.num_blocks(rows)] = 1


class RawIdPairs(Scratch):
    """The (raw id, row) pairs that a managed-collision module produced since the last drain."""

    pairs: Tensor
    dropped: Tensor

    def __init__(self, rows: int, row_offset: int, device: Any, in_graph: bool = False) -> None:
        super().__init__(in_graph)
        self.row_offset = row_offset
        self.on_evict = Local()
        self._allocate("pairs", [raw_ids.num_slots(rows) + 1, 2], torch.int64, device)
        self._allocate("dropped", [1], torch.int64, device)

    def capture(self, raw: Tensor, rows: Tensor) -> None:
        if not torch.compiler.is_compiling() and self.pairs.is_meta:
            self.follow(rows.device)
        raw_ids.op(self.pairs, self.dropped, raw.to(rows.device), rows)


def bag_lengths(features: Any) -> Tensor:
    """Lengths of a KeyedJaggedTensor, with the same number of bags for each key."""
    if features.variable_stride_per_key():
        if torch.compiler.is_exporting():
            raise ExportError(
                "a KeyedJaggedTensor with per-feature batch sizes (stride_per_key_per_rank) "
                "cannot be exported; give every feature the same batch size"
            )
        return torch.tensor(features.length_per_key(), device=features.values().device)
    lengths = features.lengths_or_none()
    return features.offsets().diff() if lengths is None else lengths
