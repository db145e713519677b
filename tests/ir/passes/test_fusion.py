"""A loaded program captures and looks up in one call, and nothing that it does shows otherwise."""

import copy
import gc
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torchrec import DataType, EmbeddingCollection, EmbeddingConfig

import rowdelta
from rowdelta import kernels
from rowdelta.ops import native_lookup
from tests.support.models.batches import DIM, FEATURES, ROWS, kjt, random_bags
from tests.support.models.recommenders import SMALL_TABLES, USER, Small, collection
from tests.support.oracles import looked_up, read

GOLDEN = Path(__file__).parents[3] / "ir" / "golden"


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **(kwargs or {}))


def ops_of(program, *inputs):
    with torch.no_grad(), Calls() as calls:
        program(*inputs)
    return calls.names


def lookups_of(program, *inputs):
    names = ops_of(program, *inputs)
    return [name for name in names if "embedding" in name or name.startswith("rowdelta")]


class Around(nn.Module):
    def __init__(self, function, tables=None):
        super().__init__()
        self.function, self.tables = function, collection() if tables is None else tables

    def forward(self, features):
        return self.function(self.tables, features)


def sequences():
    half = EmbeddingConfig(ROWS, DIM, "item", DataType.FP16, ["item", "history"])
    return EmbeddingCollection([EmbeddingConfig(ROWS, DIM, "user"), half], need_indices=True)


def joined(names):
    return lambda tables, x: torch.cat([*map(tables(x).to_dict().get, names)], dim=1)


def without_gradients(tables, features):
    with torch.no_grad():
        return tables(features).values()


def all_rows(tables, features):
    return [(rows.values(), rows.weights(), rows.lengths()) for rows in tables(features).values()]


POOLED, SEQUENCES = ["rowdelta::tracked_pooling"], ["rowdelta::tracked_sequences"]
MODELS = {
    "regrouped": (lambda: Around(joined(FEATURES)), POOLED),
    "reordered": (lambda: Around(joined(FEATURES[::-1])), POOLED),
    "in part": (lambda: Around(joined(FEATURES[:2])), POOLED),
    "in a region": (lambda: Around(without_gradients), POOLED),
    "twice": (lambda: Around(lambda t, x: t(x).values() * t(x).values()), POOLED * 2),
    "sequences": (lambda: Around(all_rows, sequences()), SEQUENCES),
}


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_each_collection_is_one_call(name, decomposed):
    make, wanted = MODELS[name]
    model = make()
    exported = rowdelta.export(model, (kjt(random_bags(0)),))
    program = rowdelta.load(exported.run_decompositions() if decomposed else exported)
    assert lookups_of(program, kjt(random_bags(1))) == wanted
    program.tracker.clear()
    tables = program.tracker.fqn_to_feature_names()
    for seed, mode in enumerate((torch.inference_mode, torch.no_grad, torch.enable_grad)):
        bags = random_bags(seed, batch=seed + 1)
        with mode():
            torch.testing.assert_close(program(kjt(bags)), model(kjt(bags)), rtol=0, atol=0)
            with program.tracker.paused():
                program(kjt(random_bags(9)))
        assert read(program.tracker) == looked_up(tables, bags)


def test_a_request_of_sequences_reads_its_sizes_once():
    program = rowdelta.load(rowdelta.export(Around(all_rows, sequences()), (kjt(random_bags(0)),)))
    assert "aten::_local_scalar_dense" not in ops_of(program, kjt(random_bags(1)))


@pytest.mark.host_only("the files are for a CPU")
@pytest.mark.parametrize("name", ["model.pt2", "pickles/program.pkl"])
def test_what_the_first_release_saved_is_fused_too(name):
    path = GOLDEN / "v1" / name
    program = rowdelta.load(path) if path.suffix == ".pt2" else pickle.loads(path.read_bytes())
    code = program._runner._fast_forward([]).__self__.code
    assert "pooled_lookup.default" in program.traced_module.code
    assert "pooled_lookup.default" not in code and "call(" in code


def test_gradients_are_the_eager_models():
    for model in (Small(), Around(lambda t, x: t(x)["history"].values(), sequences())):
        program = rowdelta.load(rowdelta.export(copy.deepcopy(model), (kjt(random_bags(0)),)))
        for module in (model, program):
            module(kjt(random_bags(1))).square().sum().backward()
        wanted = {name: weight.grad for name, weight in model.named_parameters()}
        assert any(grad is not None and grad.any() for grad in wanted.values())
        torch.testing.assert_close({n: w.grad for n, w in program.named_parameters()}, wanted)


def replace_parameter(module):
    table = module.get_submodule(USER)
    table.weight = nn.Parameter(table.weight + 1)


def replace_module(module):
    module.head = nn.Linear(3 * DIM, 1)
    nn.init.ones_(module.head.weight), nn.init.ones_(module.head.bias)


def assign_state(module):
    module.load_state_dict({k: v * 2 for k, v in module.state_dict().items()}, assign=True)


@pytest.mark.parametrize("change", [replace_parameter, replace_module, assign_state])
@torch.no_grad()
def test_the_next_request_sees_new_state_and_the_old_is_freed(change):
    model, features = Small(), kjt(random_bags(1))
    program = rowdelta.load(rowdelta.export(copy.deepcopy(model), (features,)))
    twin, first = copy.deepcopy(program), program(features)
    assert torch.equal(program(features), first)
    old = weakref.ref(program.get_parameter(f"{USER}.weight"))
    change(model), change(program)
    for _ in range(2):  # they share a runner
        assert torch.equal(program(features), model(features)) and torch.equal(
            twin(features), first
        )
    gc.collect()
    assert (old() is None) == (change is not replace_module)


@pytest.mark.host_only("it traces real tensors")
@torch.no_grad()
def test_a_tracer_and_a_profiler_see_the_call():
    model, bags = Small(), random_bags(1)
    program = rowdelta.load(rowdelta.export(model, (kjt(bags),)))
    program(features := kjt(bags))
    with torch.profiler.profile() as profiler:
        program(features)
    assert [e.name for e in profiler.events() if e.name.startswith("rowdelta")] == POOLED

    def with_ids(values):
        return program(type(features)(features.keys(), values, lengths=features.lengths()))

    traced, others = make_fx(with_ids)(features.values()), ROWS - 1 - features.values()
    assert torch.equal(traced(others), with_ids(others))


@pytest.mark.host_only("it checks the CPU's error")
def test_an_id_out_of_range_is_counted_and_raises():
    program = rowdelta.load(rowdelta.export(Small(), (kjt(random_bags(0)),)))
    with torch.no_grad(), pytest.raises(RuntimeError, match=str(ROWS)):
        program(kjt({"user": [[1, ROWS]], "item": [[2]], "history": [[3]]}))
    user, item = SMALL_TABLES
    assert read(program.tracker) == {user: [1], item: [2, 3]}
    assert program.tracker.feature_stats()[user]["user"] == (2, 1)


@pytest.mark.host_only("it compiles for a CPU")
def test_an_opened_replica_has_compiled_its_kernel_before_the_first_request(tmp_path, monkeypatch):
    model, features, loops = Small(), kjt(random_bags(0)), []
    program = rowdelta.export(model, (features,))
    with rowdelta.Publisher(rowdelta.track(model), tmp_path, program=program) as publisher:
        publisher.publish()
    native_lookup.compile_for.cache_clear()
    loop_for = kernels.cpu.lookup.loop_for
    monkeypatch.setattr(kernels.cpu.lookup, "loop_for", lambda *k: loops.append(k) or loop_for(*k))
    with rowdelta.Replica.open(tmp_path) as replica, torch.no_grad():
        compiled = set(loops)
        assert torch.equal(replica(features), model(features))
    assert compiled and set(loops) == compiled


@pytest.mark.host_only("Dynamo does not know the simulated device")
@pytest.mark.parametrize("name", ["regrouped", "sequences"])
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_frames_that_torch_compile_gives_up_on(name):
    """Dynamo then traces each function that they call. Sequences make it give up by themselves."""
    torch.compiler.reset()
    model, bags = MODELS[name][0](), random_bags(1)
    program = rowdelta.load(rowdelta.export(model, (kjt(random_bags(0)),)))
    compiled = torch.compile(program, backend="eager")
    with torch._dynamo.config.patch(recompile_limit=0 if name == "regrouped" else 8):
        torch.testing.assert_close(compiled(kjt(bags)), model(kjt(bags)), rtol=0, atol=0)
    assert read(program.tracker) == looked_up(program.tracker.fqn_to_feature_names(), bags)
