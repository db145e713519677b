"""A loaded program looks up quantized tables in its own kernel, with the bits of FBGEMM's."""

import copy
import os
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor, PoolingType
from torchrec.inference.modules import (
    DEFAULT_QUANT_MAPPING,
    quantize_embeddings,
    quantize_inference_model,
)
from torchrec.quant import embedding_modules as quant

import rowdelta
from rowdelta import kernels
from rowdelta.kernels import backend
from rowdelta.kernels.backend import Backend
from rowdelta.ops import native_lookup
from tests.support.devices.costs import costs
from tests.support.models import collisions
from tests.support.models.batches import FEATURES, ROWS, kjt, random_bags
from tests.support.models.inference import KINDS, Served, for_inference
from tests.support.models.recommenders import bag, collection, sequence
from tests.support.oracles import looked_up, read

DTYPES = {"a": torch.quint4x2, "b": torch.float16, "c": torch.float32, "d": torch.int8}
BACKWARDS = FEATURES[::-1]
host_only = pytest.mark.host_only("the graph is rewritten alike for a device")


def slow(case):
    return pytest.param(case, marks=pytest.mark.slow)


@pytest.fixture
def launches(monkeypatch, pytestconfig):
    """Whether each call of the native kernel has captured as well, or None if it gave no result."""
    found = []
    if pytestconfig.getoption("device") == "sim":  # whose usual backend is aten
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("it needs Triton's interpreter")
        monkeypatch.setattr(
            backend, "of", lambda device: Backend.NUMBA if device.type == "cpu" else Backend.TRITON
        )

    def spy(method):
        def call(self, buffers, *arguments):
            is_captured, result = method(self, buffers, *arguments)
            found.append(None if result is None else bool(buffers))
            return is_captured, result

        return call

    for name in ("pooled", "sequences"):
        method = getattr(native_lookup.NativeLookup, name)
        monkeypatch.setattr(native_lookup.NativeLookup, name, spy(method))
    return found


class Tensors(nn.Module):
    """Returns every tensor of each collection's result."""

    def __init__(self, *tables, grad=True):
        super().__init__()
        self.tables, self.grad = nn.ModuleList(tables), grad

    def forward(self, features):
        with torch.set_grad_enabled(self.grad):
            return [self.tensors_of(tables(features)) for tables in self.tables]

    def tensors_of(self, result):
        if not isinstance(result, dict):
            return result.values()
        return {k: (v.values(), v.weights_or_none(), v.lengths()) for k, v in result.items()}


def one_each(names=FEATURES, **kwargs):
    return EmbeddingBagCollection([bag(name, [name], **kwargs) for name in names])


def sequences(names=FEATURES, **kwargs):
    return EmbeddingCollection([sequence(name, [name]) for name in names], **kwargs)


def quantized(*tables, grad=True, **kwargs):
    return quantize_inference_model(Tensors(*tables, grad=grad), **kwargs)


def load(model, example, decomposed=False):
    exported = rowdelta.export(copy.deepcopy(model), (example,))
    return rowdelta.load(exported.run_decompositions() if decomposed else exported)


def code_of(program):
    """The graph that has served the requests, with its regions."""
    parts = program._runner.fast.__self__.modules()
    return "".join(part.code for part in parts)


def assert_same(program, model, make_features):
    """Each gets a batch of its own, since FBGEMM replaces bad ids in place."""
    ours, theirs = program(make_features()), model(make_features())
    # Triton's interpreter rounds a multiply-add twice.
    tolerance = 1e-6 if torch.get_default_device().type == "sim" else 0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def assert_fused(program, model, launches, expected, features=FEATURES, **kwargs):
    tables = program.tracker.fqn_to_feature_names()
    for seed, mode in enumerate((torch.inference_mode, torch.enable_grad)):
        bags = random_bags(seed + 1, batch=1 + 4 * seed, most=9, features=features)
        launches.clear()
        with mode():
            assert_same(program, model, lambda: kjt(bags, **kwargs))  # noqa: B023
        assert launches == expected
        assert read(program.tracker) == looked_up(tables, bags)
    assert "int_nbit" not in code_of(program)


@pytest.mark.slow_on_sim
@pytest.mark.parametrize("kind", KINDS)
def test_a_collection_of_every_dtype_is_one_call(kind, launches):
    model, weighted = for_inference(Served(kind), per_table_weight_dtype=DTYPES), kind == "weighted"
    program = load(model, kjt(random_bags(0, features=BACKWARDS), weighted=weighted))
    assert_fused(program, model, launches, [True], weighted=weighted)
    assert "permute_2D" not in code_of(program) and "bounds_check" not in code_of(program)
    assert ("tolist" in code_of(program)) == (kind in ("sequence", "processed"))  # it takes a sync

    with program.tracker.paused():
        program(kjt(random_bags(9), weighted=weighted))
    assert_same(program, model, lambda: kjt(random_bags(0, most=0), weighted=weighted))
    assert not any(read(program.tracker).values())


MODELS = {
    "in order": lambda: quantized(one_each()),
    "some keys": lambda: quantized(one_each(["item"], pooling=PoolingType.MEAN)),
    "sum and mean": lambda: quantized(collection(pooling=PoolingType.MEAN)),
    "quantize_embeddings": lambda: quantize_embeddings(Tensors(one_each()), torch.quint4x2, True),
    "float16 output": lambda: quantized(collection(), sequences(), output_dtype=torch.float16),
    "in a region": lambda: quantized(collection(pooling=PoolingType.MEAN), grad=False),
    "sequences in order": lambda: quantized(sequences()),
    "with their ids": lambda: quantized(sequences(BACKWARDS, need_indices=True)),
    "with their ids in order": lambda: quantized(sequences(need_indices=True)),
}
RARE = ("some keys", "sequences in order", "with their ids in order")


@host_only
@pytest.mark.parametrize("name", [slow(name) if name in RARE else name for name in MODELS])
def test_each_collection_is_one_call(name, launches):
    model = MODELS[name]()
    program = load(model, kjt(random_bags(0)))
    assert_fused(program, model, launches, [True] * len(model.tables))


@host_only
@pytest.mark.parametrize("name", ["in order", slow("sum and mean"), slow("with their ids")])
def test_a_decomposed_graph(name, launches):
    model = MODELS[name]()
    assert_fused(load(model, kjt(random_bags(0)), decomposed=True), model, launches, [True])


@pytest.mark.slow_on_sim
@pytest.mark.parametrize(
    ("features", "options"),
    [(FEATURES, {"dtype": torch.int32}), (FEATURES, {"offsets": True}), (["user"], {})],
    ids=["int32", "offsets", "one key"],
)
def test_other_kinds_of_batch(features, options, launches):
    model = quantized(one_each(features[::-1]), sequences(features))
    program = load(model, kjt(random_bags(0, features=features), **options))
    assert_fused(program, model, launches, [True, True], features, **options)


@pytest.mark.host_only("it is slow there")
@pytest.mark.parametrize("pooled", [True, slow(False)])
@pytest.mark.parametrize("whole", [True, slow(False)])
def test_managed_collision(pooled, whole, launches):
    model, mapping = collisions.Managed(pooled=pooled), dict(DEFAULT_QUANT_MAPPING)
    for step in range(4):
        model(collisions.features(collisions.traffic(step)))
    features = collisions.features(collisions.traffic(3))
    rows = set(model.eval().mc._managed_collision_collection(features).values().tolist())
    if whole:
        mapping[torch.typename(model.mc)] = getattr(quant, f"Quant{type(model.mc).__name__}")
    model = quantize_inference_model(model, mapping)
    program = load(model, collisions.features([1, 2]))
    assert torch.equal(program(features), model(features))
    assert launches == [not whole]
    assert len(rows) > 2 and list(read(program.tracker).values()) == [sorted(rows)]


@pytest.mark.parametrize("name", ["in order", slow("sum and mean"), "with their ids"])
def test_an_id_out_of_range_gives_fbgemms_answer_and_is_counted(name, launches):
    model = MODELS[name]()
    program = load(model, kjt(random_bags(0)))
    bags = {"user": [[1, ROWS], [-7]], "item": [[2], []], "history": [[3], [4]]}
    if name == "in order":
        bags["history"][1].append(-1)  # FBGEMM's id for a pruned row
    assert_same(program, model, lambda: kjt(bags))
    assert launches == [None if kjt(bags).values().is_cpu else True]
    found = read(program.tracker)
    assert sorted(row for rows in found.values() for row in rows) == [1, 2, 3, 4]
    (user,) = (fqn for fqn in found if fqn.endswith("user"))
    assert program.tracker.feature_stats()[user]["user"] == (3, 2)


class Shortened(Tensors):
    def forward(self, features):
        lengths = features.lengths().clamp(max=2)
        return super().forward(KeyedJaggedTensor(FEATURES, features.values(), lengths=lengths))


def test_lengths_that_the_model_gets_wrong(launches):
    model = quantize_inference_model(Shortened(collection(pooling=PoolingType.MEAN)))
    program = load(model, kjt(random_bags(0, most=2)))
    assert_same(program, model, lambda: kjt(random_bags(1, most=2)))
    assert launches == [True]
    too_long = kjt(random_bags(1, most=9))
    if too_long.values().is_cpu:
        with pytest.raises(rowdelta.ArgumentError, match="but lengths for"):
            program(too_long)
    else:
        assert program(too_long)[0].isnan().all()


@host_only
@pytest.mark.parametrize(
    "options",
    [{"per_table_weight_dtype": {"item": torch.quint2x4}}, {"output_dtype": torch.bfloat16}],
    ids=["int2", "bfloat16 output"],
)
def test_what_the_kernel_lacks_stays_with_fbgemm(options, launches):
    model, bags = quantized(one_each(dim=16), **options), random_bags(1)
    program = load(model, kjt(random_bags(0)))
    assert_same(program, model, lambda: kjt(bags))
    assert not launches
    assert read(program.tracker) == looked_up(program.tracker.fqn_to_feature_names(), bags)


@host_only
def test_a_kernel_that_is_fused_before_one_that_is_not(launches):
    tables = [bag("user", ["user"]), bag("item", ["item"], dim=16, pooling=PoolingType.MEAN)]
    dtypes = {"item": torch.quint2x4}
    model = quantized(EmbeddingBagCollection(tables), per_table_weight_dtype=dtypes)
    program, bags = load(model, kjt(random_bags(0))), random_bags(1)
    assert_same(program, model, lambda: kjt(bags))
    assert launches == [True] and "int_nbit" in code_of(program)
    assert read(program.tracker) == looked_up(program.tracker.fqn_to_feature_names(), bags)


@pytest.mark.host_only("it pickles a program")
def test_the_kernel_reads_the_weights_that_each_program_has_now(launches):
    first, second = (quantized(collection()) for _ in range(2))
    program, bags = load(first, kjt(random_bags(0))), random_bags(1)
    assert_same(program, first, lambda: kjt(bags))
    others = load(second, kjt(random_bags(0))).state_dict()
    assert not torch.equal(first(kjt(bags))[0], second(kjt(bags))[0])
    for assign, twin in [
        (False, pickle.loads(pickle.dumps(program))),
        (True, copy.deepcopy(program)),
    ]:
        assert_same(twin, first, lambda: kjt(bags))
        twin.load_state_dict(others, assign=assign)
        assert_same(twin, second, lambda: kjt(bags))
        assert_same(program, first, lambda: kjt(bags))
    assert launches == [True] * 7


@pytest.mark.device_only
def test_a_program_that_has_moved_to_the_device_does_not_wait_for_it(device, launches):
    with torch.device("cpu"):
        model, features = quantized(collection()), kjt(bags := random_bags(1))
        program, (expected,) = load(model, kjt(random_bags(0))), model(features)
    features = features.to(device)
    program.to(device)(features)
    program.tracker.clear()
    with costs(device) as spent:
        (found,) = program(features)
    assert spent.syncs == 0, spent.sync_sites
    torch.testing.assert_close(found.cpu(), expected)
    assert launches == [True, True]
    assert read(program.tracker) == looked_up(program.tracker.fqn_to_feature_names(), bags)


@pytest.mark.host_only("it traces real tensors")
def test_a_tracer_sees_fbgemms_ops_and_a_profiler_the_usual_path(launches):
    model, features = quantized(one_each()), kjt(random_bags(1))
    program = load(model, features)
    with torch.profiler.profile():
        program(features)
    assert launches == [True]

    def with_ids(values):
        return program(KeyedJaggedTensor(FEATURES, values, lengths=features.lengths()))[0]

    traced, others = make_fx(with_ids)(features.values()), ROWS - 1 - features.values()
    assert "rowdelta.capture" in traced.code and torch.equal(traced(others), with_ids(others))


@pytest.mark.host_only("it compiles for a CPU")
def test_an_opened_replica_has_compiled_its_kernel(tmp_path, monkeypatch, launches):
    model, features, loops = Tensors(collection()), kjt(random_bags(0)), []
    served = quantize_inference_model(copy.deepcopy(model))
    program = rowdelta.export(served, (features,))
    with rowdelta.Publisher(rowdelta.track(model), tmp_path, program=program) as publisher:
        publisher.publish()
    native_lookup._compile_for_packed.cache_clear()
    loop_for = kernels.cpu.lookup.loop_for
    monkeypatch.setattr(kernels.cpu.lookup, "loop_for", lambda *k: loops.append(k) or loop_for(*k))
    with rowdelta.Replica.open(tmp_path) as replica:
        compiled = set(loops)
        launches.clear()
        assert torch.equal(replica(features)[0], served(features)[0])
    assert launches == [True] and compiled and set(loops) == compiled
