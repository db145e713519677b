"""FBGEMM's inference kernel on its own: tracked, following its training kernel, and exported."""

import itertools

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn

import rowdelta
from tests.support.models.batches import ROWS, kjt, random_bags
from tests.support.models.inference import attributes
from tests.support.oracles import looked_up, read

pytestmark = pytest.mark.host_only("a kernel's tables are placed by EmbeddingLocation")

TYPES = [SparseType.INT8, SparseType.INT4, SparseType.INT2, SparseType.FP16, SparseType.FP32]
NAMES, DIMS = list("abcde"), [8, 16, 32, 4, 12]
TABLE_OF_KEY = [1, 0, 2, 1, 4, 3]
KEYS = [f"feature_{key}" for key in range(len(TABLE_OF_KEY))]
HOST = EmbeddingLocation.HOST


def kernel(names=NAMES, dims=DIMS, types=TYPES, **kwargs):
    tables = [(n, ROWS, d, t, HOST) for n, d, t in zip(names, dims, types, strict=True)]
    return IntNBitTableBatchedEmbeddingBagsCodegen(tables, TABLE_OF_KEY, device="cpu", **kwargs)


def training_kernel(names=NAMES, dims=DIMS):
    tables = [(ROWS, dim, HOST, ComputeDevice.CPU) for dim in dims]
    return SplitTableBatchedEmbeddingBagsCodegen(tables, table_names=names, learning_rate=0.5)


def quantized(trainer, **kwargs):
    """A kernel that FBGEMM itself has filled with the trainer's rows."""
    weights, lists = trainer.split_embedding_weights(), []
    for weight, kind in zip(weights, TYPES, strict=True):
        if kind.is_float():
            lists.append((weight.to(kind.as_dtype()).view(torch.uint8), None))
        else:
            quantize = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf
            rows = quantize(weight, kind.bit_rate())
            lists.append((rows[:, :-4], rows[:, -4:]))
    return kernel(dims=[weight.shape[1] for weight in weights], weight_lists=lists, **kwargs)


def tables(names=NAMES):
    keys = list(zip(KEYS, TABLE_OF_KEY, strict=True))
    return {name: [key for key, t in keys if t == index] for index, name in enumerate(names)}


def request(bags, dtype=torch.int32, weighted=False):
    batch = kjt(bags, dtype, weighted, offsets=True)
    return (batch.values(), batch.offsets(), batch.weights_or_none())[: 3 if weighted else 2]


def learn(trainer):
    before = trainer.weights_host.clone()
    bags = random_bags(0, features=NAMES)
    trainer(*request(bags, torch.int64)).sum().backward()
    assert not torch.equal(before, trainer.weights_host)


@pytest.mark.parametrize("names", [NAMES, None], ids=["named", "unnamed"])
def test_a_blank_kernel_is_tracked_and_follows_a_training_kernel(names, tmp_path):
    trainer, served = training_kernel(names), kernel(names or [""] * 5, row_alignment=16)
    tracker, replica = rowdelta.track(served), rowdelta.Replica(served, tmp_path)
    assert not served.weight_initialized
    with rowdelta.Publisher(rowdelta.track(trainer), tmp_path) as publisher:
        publisher.publish()
        learn(trainer)
        publisher.publish()
    replica.sync()
    assert torch.equal(served.weights_host, quantized(trainer, row_alignment=16).weights_host)

    bags = random_bags(1, features=KEYS)
    replica(*request(bags))
    assert read(tracker) == looked_up(tables(names or [f"table_{i}" for i in range(5)]), bags)


def test_an_id_out_of_range_is_counted_and_marks_nothing():
    served = quantized(training_kernel(), feature_names_per_table=[["x"], ["y", "z"], *[[]] * 3])
    tracker = rowdelta.track(served, skip=["c", "d", "e"])
    served(indices=torch.tensor([7, ROWS, 1, 9, 1, 1]), offsets=torch.arange(7))
    assert read(tracker) == {"a": [], "b": [7, 9]}
    assert tracker.feature_stats() == {"a": {"x": (1, 1)}, "b": {"y": (1, 0), "z": (1, 0)}}


class Nested(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.scale = tables, nn.Parameter(torch.rand(1))

    def forward(self, *request):
        return self.tables(*request) * self.scale


@pytest.mark.parametrize("kind", ["root", "weighted", "sequence"])
def test_it_exports(kind, tmp_path):
    dims, pooling = ([16] * 5, PoolingMode.NONE) if kind == "sequence" else (DIMS, PoolingMode.SUM)
    model = trainer = training_kernel(dims=dims)
    served, names = quantized(trainer, pooling_mode=pooling), NAMES
    if kind != "root":
        model, served, names = Nested(model), Nested(served), [f"tables.{name}" for name in NAMES]
    before, weighted = attributes(served), kind == "weighted"
    example = request(random_bags(0, features=KEYS), weighted=weighted)
    rowdelta.save(rowdelta.export(served, example), tmp_path / "model.pt2")
    assert attributes(served) == before

    program, tracker = rowdelta.load(tmp_path / "model.pt2"), rowdelta.track(model)
    sizes = [(9, 3), (1, 3), (2, 0)]
    for (batch, most), dtype in itertools.product(sizes, [torch.int32, torch.int64]):
        bags = random_bags(batch, batch, most, features=KEYS)
        inputs = request(bags, dtype, weighted)
        assert torch.equal(program(*inputs), served(*inputs))
        assert read(program.tracker) == looked_up(tables(names), bags)

    stale = program(*example)
    learn(trainer)
    rowdelta.apply_delta(program, tracker.get_delta())
    fresh = quantized(trainer, pooling_mode=pooling)(*example) * getattr(model, "scale", 1)
    assert torch.equal(program(*example), fresh) and not torch.equal(stale, fresh)

    ids, weights = torch.arange(6), [torch.ones(6)] * weighted
    for offsets in (
        [],
        [0],
        [0, 3, 6],
        [0, 1, 2, 3, 4, 5, 10**6],
        [0, 4, 2, 3, 4, 5, 6],
        [-5, -4, -3, -2, -1, 0, 1],
        [1, 2, 3, 4, 5, 6, 7],
    ):
        with pytest.raises(rowdelta.ArgumentError):
            program(ids, torch.tensor(offsets, dtype=torch.int64), *weights)
    if weighted:
        with pytest.raises(rowdelta.ArgumentError):
            program(ids, torch.arange(7), torch.ones(2))


def test_what_is_refused():
    with pytest.raises(rowdelta.ExportError, match="initialize_weights"):
        rowdelta.export(kernel(), request(random_bags(0, features=KEYS)))
    remapping = [torch.arange(ROWS, dtype=torch.int32)] * 5
    for unknown in (kernel(index_remapping=remapping), kernel(reverse_qparam=True)):
        with pytest.warns(rowdelta.RowDeltaWarning, match=r"'1' .* whose rows rowdelta cannot"):
            rowdelta.track(torch.nn.ModuleList([kernel(), unknown]))
    delta = rowdelta.track(training_kernel()).get_delta()
    with pytest.raises(rowdelta.DeltaError, match="'a' is fp8"):
        rowdelta.apply_delta(kernel(types=[SparseType.FP8] * 5), delta)
