"""The GPU's own time for the lookup kernel. It needs no CUDA build of FBGEMM."""

import torch

from bench.common import TABLES, Batches, Context, Result, paired_ratio
from rowdelta.kernels import geometry, lookup_plan
from rowdelta.kernels.lookup_plan import SUM, PackedTable
from rowdelta.model.storage import packing
from rowdelta.ops.native_lookup import NativeLookup

SHAPES = [(1, 1), (32, 1), (32, 20), (1024, 1), (1024, 20), (4096, 1), (16384, 1)]
_KINDS = [("float32", 24), ("float32", 64), ("float32", 128), ("int8", 64), ("int4", 64)]
_PACKED = {"int8": lookup_plan.INT8, "int4": lookup_plan.INT4}
_BATCHES = 10  # in one graph, so that no call finds just its own rows in the cache
_ROW_ALIGNMENT = 16  # bytes, as FBGEMM pads a packed row


class Contenders:
    """A collection's fused capture and lookup, and one ``embedding_bag`` over the same values.

    ``embedding_bag`` reads float32, gets its offsets ready, and leaves its result table by table.
    """

    def __init__(self, context: Context, dtype: str, width: int) -> None:
        self.rows = rows = context.scaled(100_000)
        self.floats = torch.randn(TABLES * rows, width, device=context.device)
        self.weights, packed = list(self.floats.split(rows)), []
        if dtype in _PACKED:
            vector, stride = self._quantize(dtype)
            self.weights = [vector]
            for offset in range(0, len(vector), rows * stride):
                packed.append(PackedTable(0, offset, _PACKED[dtype], rows, width, stride))
        bases, size = geometry.allocate([rows] * TABLES)
        routes = [n for key, base in enumerate(bases) for n in (key, base, rows)]
        lookups = [n for key in range(TABLES) for n in (key, key, SUM)]
        self.lookup = NativeLookup(routes, lookups, TABLES, len(self.weights), packed=packed)
        marks = self.floats.new_zeros(size, dtype=torch.uint8)
        self.buffers = (marks, marks.new_zeros(TABLES, 2, dtype=torch.int64))

    def _quantize(self, dtype: str) -> tuple[torch.Tensor, int]:
        """Pack the tables, and leave in ``floats`` the values that the packed rows stand for."""
        rows = packing.pack(self.floats, dtype, "the tables").to(self.floats.device)
        scales, biases = rows[:, :4].contiguous().view(torch.float16).float().split(1, dim=1)
        codes = rows[:, 4:]
        if dtype == "int4":
            codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
        self.floats = codes * scales + biases
        rows = torch.nn.functional.pad(rows, (0, -rows.shape[1] % _ROW_ALIGNMENT))
        return rows.view(-1), rows.shape[1]

    def calls(self, batches: Batches) -> dict:
        """Return, for each contender, a function that looks up all the batches."""
        lengths = batches.lengths
        offsets = lengths.cumsum(0) - lengths
        bases = self.rows * torch.arange(TABLES, device=lengths.device).unsqueeze(1)
        all_flat = [(ids.view(TABLES, -1) + bases).view(-1) for ids in batches.ids]

        def ours() -> torch.Tensor:
            for ids in batches.ids:
                _, pooled = self.lookup.pooled(self.buffers, self.weights, ids, lengths, None)
            return pooled

        def theirs() -> torch.Tensor:
            for flat in all_flat:
                pooled = torch.embedding_bag(self.floats, flat, offsets)[0]
            return pooled

        by_table = theirs().view(TABLES, -1, self.floats.shape[1])
        torch.testing.assert_close(ours(), by_table.transpose(0, 1).flatten(1), atol=1e-4, rtol=0)
        return {"ours": ours, "embedding_bag": theirs}


def lookup_kernel(context: Context) -> list[Result]:
    if context.device.type != "cuda":
        return []
    results = []
    for dtype, width in _KINDS:
        contenders, cells, figures = Contenders(context, dtype, width), [], {}
        for batch, bag in SHAPES:
            calls = contenders.calls(context.batches(contenders.rows, batch, bag, _BATCHES))
            times = context.race(
                {name: context.graph_timer(call) for name, call in calls.items()}, 5
            )
            ratio = paired_ratio(times["ours"], times["embedding_bag"])
            microseconds = 1e6 * min(times["ours"]) / _BATCHES
            cells.append(f"{batch} x {bag} **{ratio:.2f}x**, {microseconds:.1f} µs")
            figures[f"{batch} x {bag}"] = ratio
        work = f"The lookup kernel against one `embedding_bag`, {dtype}, width {width}"
        results.append(Result(work, "; ".join(cells), figures))
    return results


CASES = [lookup_kernel]
