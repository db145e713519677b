"""Runs the lookups of converted tables in rowdelta's kernel, which reads quantized rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rowdelta._compat.torch_export import named_arguments
from rowdelta.ir.passes import fusion, peepholes
from rowdelta.ir.tables.batches import select_keys
from rowdelta.ir.tables.uses import EMBEDDING, weights_of
from rowdelta.kernels import lookup_plan
from rowdelta.kernels.geometry import triples
from rowdelta.kernels.lookup_plan import ALL_ROWS, POOLED, UNPOOLED, PackedTable
from rowdelta.model.storage import packing
from rowdelta.model.storage.packing import RowFormat
from rowdelta.ops import bags, capture, lookup, tracked_lookup
from rowdelta.ops.native_lookup import NativeLookup

_DTYPE_CODES = {
    "int8": lookup_plan.INT8,
    "int4": lookup_plan.INT4,
    "float16": lookup_plan.PACKED_FLOAT16,
}


class ConvertedLookup(NativeLookup):
    """Lookups in tables of which some may be quantized, and the capture before them, if any.

    A quantized table is a vector of bytes. Its rows are summed as FBGEMM sums them, but an id out
    of range is an error, as it is in the float program. The results have no gradient.

    Args:
        formats: That of each table, or None for one that is a float matrix.
    """

    def __init__(
        self,
        routes: Sequence[int],
        lookups: Sequence[int],
        num_keys: int,
        formats: Sequence[RowFormat | None],
    ) -> None:
        self._formats = [each if each and each.is_quantized else None for each in formats]
        packed = [each and _packed(number, each) for number, each in enumerate(self._formats)]
        super().__init__(routes, lookups, num_keys, len(packed), (*POOLED, UNPOOLED), packed)

    def call_pooled(
        self,
        buffers: Sequence[Tensor],
        weights: Sequence[Tensor],
        values: Tensor,
        lengths: Tensor,
        scales: Tensor | None,
    ) -> Tensor:
        is_captured, pooled = self.pooled(buffers, weights, values, lengths, scales)
        if pooled is not None:
            return pooled if buffers else bags.nan_if_malformed(pooled, lengths, values.shape[0])
        if buffers and not is_captured:
            capture.op(*buffers, values, lengths, self._routes, self._num_keys, "")
        batch = select_keys(values, lengths, scales, self._num_keys, self._lookups[::3])
        rows = self._rows_in_aten(weights, batch.values.split(batch.sizes))
        positions = torch.cat([torch.arange(size, device=values.device) for size in batch.sizes])
        modes = self._lookups[2::3]
        own = [number for key, mode in enumerate(modes) for number in (key, key, mode)]
        return lookup.reference(rows, positions, batch.lengths, batch.scales, own, len(rows))

    def call_sequences(
        self, marks: Tensor, counts: Tensor, weights: list[Tensor], values: Tensor, sizes: list[int]
    ) -> list[Tensor]:
        is_captured, rows = self.sequences((marks, counts), weights, values, sizes)
        if rows is not None:
            return rows
        if not is_captured:
            self.capture_sequences(marks, counts, values, sizes)
        ids = values.split(sizes)
        rows = self._rows_in_aten(weights, [ids[key] for key in self._lookups[::3]])
        return [each.float() for each in rows]

    def call_embedding(self, weight: Tensor, ids: Tensor, dtype: torch.dtype) -> Tensor:
        flat = ids.reshape(-1)
        _, found = self.sequences((), [weight], flat, [len(flat)])
        (rows,) = found or self._rows_in_aten([weight], [flat])
        return rows.view(*ids.shape, rows.shape[1]).to(dtype)

    def _rows_in_aten(self, weights: Sequence[Tensor], ids: Sequence[Tensor]) -> list[Tensor]:
        """Return the rows for each lookup's ids, as floats. A bad id raises torch's own error."""
        found = []
        for (_, table, _), its_ids in zip(triples(self._lookups), ids, strict=True):
            weight, row_format = weights[table].detach(), self._formats[table]
            if row_format is None:
                found.append(torch.embedding(weight, its_ids))
            else:
                rows = torch.embedding(weight.view(-1, row_format.stride), its_ids)
                found.append(packing.unpack(rows, row_format))
        return found


def _packed(tensor: int, row_format: RowFormat) -> PackedTable:
    dtype, dim, stride = _DTYPE_CODES[row_format.dtype], row_format.dim, row_format.stride
    return PackedTable(tensor, 0, dtype, ALL_ROWS, dim, stride, checks_ids=True)


def use_kernel(formats: Mapping[fx.Node, RowFormat], graph: fx.Graph) -> None:
    """Replace the lookups of these tables with calls of a ``ConvertedLookup``."""

    def is_quantized(weight: fx.Node) -> bool:
        return weight in formats and formats[weight].is_quantized

    def bind_sequences(routes: Any, pairs: Any, num_keys: int, weights: list[fx.Node]) -> Any:
        if not any(map(is_quantized, weights)):
            return fusion.bind_float_sequences(routes, pairs, num_keys, weights)
        lookups = [
            n for pair in zip(pairs[::2], pairs[1::2], strict=True) for n in (*pair, UNPOOLED)
        ]
        its_formats = [formats.get(weight) for weight in weights]
        return ConvertedLookup(routes, lookups, num_keys, its_formats).call_sequences

    fusion.fuse_pooled(graph)
    fusion.fuse_sequences(graph, bind_sequences)
    for node in list(graph.nodes):
        if node.target in (lookup.op, tracked_lookup.pooling_op):
            _replace_pooled(node, formats)
        elif node.target is EMBEDDING and is_quantized(weight := weights_of(node)[0]):
            native = ConvertedLookup((), (0, 0, UNPOOLED), 1, [formats[weight]])
            arguments = weight, named_arguments(node)["indices"], node.meta["val"].dtype
            node.target, node.args, node.kwargs = native.call_embedding, arguments, {}


def _replace_pooled(node: fx.Node, formats: Mapping[fx.Node, RowFormat]) -> None:
    given = named_arguments(node)
    its_formats = [formats.get(weight) for weight in given["weights"]]
    if not any(its_formats):
        return
    if node.target is lookup.op:
        buffers, routes, lookups = [], [], given["routes"]
    else:
        buffers = [given["marks"], given["counts"]]
        routes, lookups = given["routes"], given["lookups"]
    native = ConvertedLookup(routes, lookups, given["num_keys"], its_formats)
    tensors = [given[name] for name in ("weights", "values", "lengths", "per_sample_weights")]
    node.target, node.args, node.kwargs = native.call_pooled, (buffers, *tensors), {}
    peepholes.skip_regrouping(node)


def compile_kernels(graph: fx.Graph) -> None:
    """Compile the CPU kernels that the calls from ``use_kernel`` need for quantized tables."""
    for node in graph.nodes:
        native = getattr(node.target, "__self__", None)
        if not isinstance(native, ConvertedLookup):
            continue
        arguments: Any = node.args
        is_pooled = node.target == native.call_pooled
        ids = arguments[2] if is_pooled else arguments[-2]
        id_dtype = getattr(ids.meta.get("val"), "dtype", torch.int64)
        native.compile_for(id_dtype, is_weighted=is_pooled and arguments[-1] is not None)
