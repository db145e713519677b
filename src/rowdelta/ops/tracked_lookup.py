"""``torch.ops.rowdelta.tracked_pooling`` and ``tracked_sequences``: capture and lookup in one.

A loaded program calls them in place of the nodes that it was saved with. ir/ops.md is the contract.

Dispatching their list arguments takes longer than the kernel takes for a small request. So a graph
calls the objects here, which use the dispatcher only while a profiler or tracer watches ops.
Quantized tables have no such op: a tracer sees FBGEMM's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rowdelta._compat.torch_guards import are_ops_traced, are_ops_watched, outside_dynamo
from rowdelta.errors import ArgumentError
from rowdelta.kernels.lookup_plan import POOLED, UNPOOLED, PackedTable
from rowdelta.ops import bags, capture, library, lookup
from rowdelta.ops.native_lookup import NativeLookup

_SHARED = "Tensor(a!) marks, Tensor(b!) counts, Tensor[] weights, Tensor values"
pooling_op = library.define(
    f"tracked_pooling({_SHARED}, Tensor lengths, Tensor? per_sample_weights, "
    "int[] routes, int[] lookups, int num_keys) -> Tensor"
)
sequences_op = library.define(
    f"tracked_sequences({_SHARED}, SymInt[] sizes, int[] routes, int[] lookups) -> Tensor",
    cudagraph_unsafe=True,  # each call sends its sizes to the device
)


class TrackedPooling(NativeLookup):
    """A ``capture`` followed by a ``pooled_lookup``, with their constant arguments bound."""

    def call(
        self,
        marks: Tensor,
        counts: Tensor,
        weights: list[Tensor],
        values: Tensor,
        lengths: Tensor,
        scales: Tensor | None,
    ) -> Tensor:
        """Capture and pool, as the target of a graph node. Unlike the op, this has a gradient."""
        if torch.is_grad_enabled() and _need_gradients(*weights, scales):
            capture.op(marks, counts, values, lengths, self._routes, self._num_keys, "")
            return lookup.op(weights, values, lengths, scales, self._lookups, self._num_keys)
        if are_ops_watched():
            constants = (self._routes, self._lookups, self._num_keys)
            return pooling_op(marks, counts, weights, values, lengths, scales, *constants)
        return self.run(marks, counts, weights, values, lengths, scales)

    def run(
        self,
        marks: Tensor,
        counts: Tensor,
        weights: list[Tensor],
        values: Tensor,
        lengths: Tensor,
        scales: Tensor | None,
    ) -> Tensor:
        """Capture and pool, as the op's kernel."""
        buffers = (marks, counts)
        is_captured, pooled = self.pooled(buffers, weights, values, lengths, scales)
        if pooled is not None:
            return pooled
        if not is_captured:
            capture.op(marks, counts, values, lengths, self._routes, self._num_keys, "")
        return lookup.reference(weights, values, lengths, scales, self._lookups, self._num_keys)


class TrackedSequences(NativeLookup):
    """A ``capture`` followed by an ``embedding`` for each pair (key, table) of ``lookups``."""

    def __init__(
        self, routes: Sequence[int], lookups: Sequence[int], num_keys: int, num_tables: int
    ) -> None:
        if len(lookups) % 2:
            raise ArgumentError(f"lookups must hold pairs, but has {len(lookups)} entries")
        self._flat_pairs = list(lookups)
        self._pairs = list(zip(lookups[::2], lookups[1::2], strict=True))
        triples = [number for pair in self._pairs for number in (*pair, UNPOOLED)]
        super().__init__(routes, triples, num_keys, num_tables, modes=(UNPOOLED,))

    def call(
        self, marks: Tensor, counts: Tensor, weights: list[Tensor], values: Tensor, sizes: list[int]
    ) -> list[Tensor]:
        """Capture and look up, as a graph node's target. Unlike the op, this has a gradient."""
        if torch.is_grad_enabled() and _need_gradients(*weights):
            self.capture_sequences(marks, counts, values, sizes)
            return self._reference(weights, values, sizes)
        if not are_ops_watched():
            return self.run(marks, counts, weights, values, sizes)
        flat = sequences_op(marks, counts, weights, values, sizes, self._routes, self._flat_pairs)
        shapes = [(sizes[key], weights[table].shape[1]) for key, table in self._pairs]
        parts = flat.split([rows * width for rows, width in shapes])
        return [part.view(shape).clone() for part, shape in zip(parts, shapes, strict=True)]

    def run(
        self, marks: Tensor, counts: Tensor, weights: list[Tensor], values: Tensor, sizes: list[int]
    ) -> list[Tensor]:
        """Capture and look up. The op joins these results, as a traced op cannot return a list."""
        is_captured, rows = self.sequences((marks, counts), weights, values, sizes)
        if rows is not None:
            return rows
        if not is_captured:
            self.capture_sequences(marks, counts, values, sizes)
        return self._reference([weight.detach() for weight in weights], values, sizes)

    def _reference(self, weights: list[Tensor], values: Tensor, sizes: list[int]) -> list[Tensor]:
        ids = values.split(sizes)
        return [torch.embedding(weights[table], ids[key]).float() for key, table in self._pairs]


class QuantizedLookup(NativeLookup):
    """The lookups of FBGEMM's inference kernels, and the ``capture`` before them if there is one.

    ``fallback`` runs the nodes that a call replaces, on that call's ``inputs``. It serves whatever
    the native kernel does not: a tracer, a device without Triton, and on a CPU a bad id or length.
    """

    def __init__(
        self,
        routes: Sequence[int],
        lookups: Sequence[int],
        num_keys: int,
        num_tables: int,
        packed: Sequence[PackedTable],
        fallback: Callable[..., Any],
    ) -> None:
        super().__init__(routes, lookups, num_keys, num_tables, (*POOLED, UNPOOLED), packed)
        self._fallback = fallback

    def call_pooled(
        self,
        buffers: Sequence[Tensor],
        weights: Sequence[Tensor],
        values: Tensor,
        lengths: Tensor,
        scales: Tensor | None,
        inputs: Sequence[Any],
    ) -> Tensor:
        """Capture and pool, as the target of a graph node."""
        is_captured, pooled = False, None
        if not are_ops_traced() and (scales is None or scales.dtype is torch.float32):
            is_captured, pooled = self.pooled(buffers, weights, values, lengths, scales)
        if pooled is not None:
            return pooled
        return self._fall_back(() if is_captured else buffers, values, lengths, inputs)[0]

    def call_sequences(
        self,
        buffers: Sequence[Tensor],
        weights: Sequence[Tensor],
        values: Tensor,
        lengths: Tensor,
        sizes: list[int],
        inputs: Sequence[Any],
    ) -> Sequence[Tensor]:
        """Capture and look up, as the target of a graph node."""
        is_captured, rows = False, None
        if not are_ops_traced():
            is_captured, rows = self.sequences(buffers, weights, values, sizes)
        if rows is not None:
            return rows
        return self._fall_back(() if is_captured else buffers, values, lengths, inputs)

    def _fall_back(
        self, buffers: Sequence[Tensor], values: Tensor, lengths: Tensor, inputs: Sequence[Any]
    ) -> Sequence[Tensor]:
        if buffers:
            capture.op(*buffers, values, lengths, self._routes, self._num_keys, "")
        return self._fallback(*inputs)


def _need_gradients(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


_pooling_for = functools.lru_cache(maxsize=1024)(TrackedPooling)
_sequences_for = functools.lru_cache(maxsize=1024)(TrackedSequences)


def _pooling(
    marks: Tensor,
    counts: Tensor,
    weights: list[Tensor],
    values: Tensor,
    lengths: Tensor,
    per_sample_weights: Tensor | None,
    routes: list[int],
    lookups: list[int],
    num_keys: int,
) -> Tensor:
    pooling = _pooling_for(tuple(routes), tuple(lookups), num_keys, len(weights))
    pooled = pooling.run(marks, counts, weights, values, lengths, per_sample_weights)
    return bags.nan_if_malformed(pooled, lengths, values.shape[0])


def _sequences(
    marks: Tensor,
    counts: Tensor,
    weights: list[Tensor],
    values: Tensor,
    sizes: list[int],
    routes: list[int],
    lookups: list[int],
) -> Tensor:
    sequences = _sequences_for(tuple(routes), tuple(lookups), len(sizes), len(weights))
    results = sequences.run(marks, counts, weights, values, sizes)
    return torch.cat([rows.view(-1) for rows in results])


def _fake_pooling(marks: Tensor, counts: Tensor, *arguments: Any) -> Tensor:
    weights, values, lengths, per_sample_weights, _, lookups, num_keys = arguments
    return lookup.fake(weights, values, lengths, per_sample_weights, lookups, num_keys)


def _fake_sequences(marks: Tensor, counts: Tensor, *arguments: Any) -> Tensor:
    weights, values, sizes, _, lookups = arguments
    pairs = zip(lookups[::2], lookups[1::2], strict=True)
    size = sum(sizes[key] * weights[table].shape[1] for key, table in pairs)
    return values.new_empty(size, dtype=torch.float32)


library.implement(pooling_op, outside_dynamo(_pooling), _fake_pooling)
library.implement(sequences_op, outside_dynamo(_sequences), _fake_sequences)
