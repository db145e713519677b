import copy
import functools
import gc
import json
import os
import random
import signal
import threading
import weakref
import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn

import rowdelta
from fuzzing import archives
from rowdelta.ir.aoti import layouts
from rowdelta.ir.deploy.swap import copy_state, release
from rowdelta.ops import capture
from tests.support.interrupts import in_another_thread, interrupted
from tests.support.models.batches import DIM, ROWS, request
from tests.support.models.recommenders import MODELS, TABLES, Sequential
from tests.support.oracles import looked_up, read, same_state, train
from tests.support.packages import check_cpp_host
from tests.support.processes import run_python
from tests.support.shared_host import check_shared_host
from tests.support.weightless import builder, filled, weightless_program

pytestmark = pytest.mark.host_only("it compiles for the CPU; see test_aot_cuda.py")


class Strided(Sequential):
    """Adds state in every layout, and an nn.EmbeddingBag whose offsets the model computes."""

    def __init__(self):
        super().__init__()
        self.ec.embeddings["item"].weight = nn.Parameter(torch.randn(DIM, ROWS).T)
        self.ebc.embedding_bags["item"].weight = nn.Parameter(torch.randn(ROWS, 20)[:, 3:11])
        self.tags = nn.EmbeddingBag.from_pretrained(torch.randn(2 * ROWS, DIM)[::2], freeze=False)
        self.unused = nn.Sequential(nn.Embedding(ROWS, DIM), nn.Linear(DIM, 1))
        numbers = torch.randn(12)
        self.register_buffer("shifted", numbers[5:7])
        self.register_buffer("spaced", numbers[::6])
        self.register_buffer("wide", torch.randn(3, 1).expand(3, 2), persistent=False)
        self.register_buffer("windows", torch.randn(4).unfold(0, 2, 1), persistent=False)

    def forward(self, dense, features, tags, sizes):
        scale = self.shifted + self.spaced + (self.wide * self.windows).sum(0)
        pooled = self.tags(tags, sizes.cumsum(0) - sizes)
        return super().forward(dense * scale, features) + pooled.sum()


STRIDED_TABLES = TABLES["sequence"] | {"tags": ["tags"], "unused.0": []}


def inputs_of(model, seed, *shape):
    """With a dense tensor that is not contiguous."""
    (dense, features), bags = request(seed, *shape)
    inputs = dense.T.contiguous().T, features
    if isinstance(model, Strided):
        inputs += torch.tensor([4, 7, 9]), torch.tensor([2, 1])
    return inputs, bags | {"tags": [[4, 7, 9]]}


@pytest.fixture(scope="module")
def packages(made_once):
    """Compiles take long, so all tests share these two."""
    torch.set_num_threads(1)
    models = {}
    for lowering, make in (("aten", MODELS["dlrm"]), ("ops", Strided)):
        torch.manual_seed(0)
        model = make().eval()
        write = functools.partial(compile_package, model, lowering)
        models[lowering] = model, made_once(f"{lowering}.pt2", write)
    return models


def compile_package(model, lowering, path):
    inputs = inputs_of(model, 0)[0]
    source = model if lowering == "ops" else rowdelta.load(rowdelta.export(model, inputs))
    rowdelta.aot_compile(source, inputs, path, lowering=lowering, entry_points=lowering == "aten")


@pytest.mark.filterwarnings("ignore:.*compiled with its weights")
def test_a_package_says_which_constants_it_has_built_in(packages, tmp_path):
    frozen, path = packages["ops"]
    model = copy.deepcopy(frozen)
    with rowdelta.Publisher(rowdelta.track(model), tmp_path, program=path) as publisher:
        publisher.publish()
        model.windows = model.windows + 1
        with pytest.raises(rowdelta.ExportError, match="'windows' has another value"):
            publisher.publish()


def test_a_package_whose_weight_is_freed_raises(packages):
    model, path = packages["ops"]
    program = rowdelta.aot_load(path)
    program.state_dict()["head.weight"].untyped_storage().resize_(0)
    with pytest.raises(rowdelta.ArgumentError, match="lost the storage"):
        program(*inputs_of(model, 0)[0])


@pytest.mark.parametrize("lowering", ["aten", "ops"])
def test_a_compiled_package_captures_and_is_patched_in_place(lowering, packages, tmp_path):
    frozen, path = packages[lowering]
    program, model = rowdelta.aot_load(path), copy.deepcopy(frozen)
    tables = TABLES["dlrm"] if lowering == "aten" else STRIDED_TABLES
    assert rowdelta.accessed_features(path) == rowdelta.accessed_features(model)

    replica = rowdelta.Replica(program, tmp_path / "log")
    with rowdelta.Publisher(rowdelta.track(model), tmp_path / "log") as publisher:
        publisher.publish()
        publisher.flush()
        replica.sync()
        for seed, shape in enumerate([(4, 3), (1, 3), (9, 5), (2, 0), (1, 0)]):
            inputs, bags = inputs_of(model, seed, *shape)
            torch.testing.assert_close(replica(*inputs), model(*inputs_of(model, seed, *shape)[0]))
            assert read(program.tracker) == looked_up(tables, bags)
            train(model, torch.optim.SGD(model.parameters(), 0.02), *inputs_of(model, seed + 1)[0])
            publisher.publish()
            publisher.flush()
            replica.sync()
    assert same_state(program, model)
    with pytest.raises(rowdelta.FormatError, match="aot_load"):
        rowdelta.load(path)

    if lowering == "ops":
        with program.tracker.paused():
            program(*inputs_of(model, 1)[0])
        assert not any(read(program.tracker).values())
        return

    (dense, features), bags = request(7, 3)
    tensors = [dense.tolist(), features.values().tolist(), features.lengths().tolist()]
    code = """
import json, sys, torch
model = torch._inductor.aoti_load_package(sys.argv[1])
inputs = [torch.tensor(data) for data in json.loads(sys.argv[2])]
(output,) = model(*inputs)
name = next(name for name in model.get_constant_fqns() if name.endswith("_rowdelta.marks"))
marks = torch.zeros(2 * 513 + 1, dtype=torch.uint8)
model.load_constants({name: marks}, check_full_update=False, user_managed=True)
model(*inputs)
assert not {"rowdelta", "torchrec", "fbgemm_gpu"} & set(sys.modules)
marked = [table.nonzero().view(-1).tolist() for table in marks[:1024].split(512)]
print(json.dumps([output.tolist(), marked]))
"""
    output, marked = json.loads(run_python(code, path, json.dumps(tensors)))
    torch.testing.assert_close(torch.tensor(output), frozen(dense, features))
    assert marked == list(looked_up(tables, bags).values())


@pytest.mark.parametrize("lowering", ["aten", "ops"])
def test_malformed_requests_are_refused(lowering, packages):
    model, path = packages[lowering]
    program = rowdelta.aot_load(path)
    (dense, features, *rest), _ = inputs_of(model, 1)
    keys, values, lengths = features.keys(), features.values(), features.lengths()
    shift = torch.tensor([-(10**7), 10**7] + [0] * 10)
    for inputs in (
        (dense, type(features)(keys, values, lengths=lengths + shift)),
        (dense, type(features)(keys[::-1], values[:0], lengths=lengths)),
        (dense[:1], features),
        (dense.to("meta"), features),
    ):
        with pytest.raises(rowdelta.ArgumentError):
            program(*inputs, *rest)
    for row in (-1, ROWS, 2**40):
        with pytest.raises(RuntimeError):
            program(dense, type(features)(keys, values * 0 + row, lengths=lengths), *rest)
    torch.testing.assert_close(program(dense, features, *rest), model(dense, features, *rest))


NEEDS_ERROR_TEXT = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="compiled code drops the text of an error"
)


@NEEDS_ERROR_TEXT
@pytest.mark.parametrize("sizes", [[-(10**8), 10**8, 3], [2, -1, 2], [5, 1], []])
def test_offsets_are_checked_inside_the_code(sizes, packages):
    model, path = packages["ops"]
    with pytest.raises(rowdelta.ArgumentError, match="offsets"):
        rowdelta.aot_load(path)(*inputs_of(model, 1)[0][:3], torch.tensor(sizes).long())


class Paused:
    """Requests that wait inside compiled code, in the capture op, until they are let go."""

    def __init__(self, monkeypatch):
        self.inside, self.go = threading.Semaphore(0), threading.Event()
        self.threads, self.answers = [], []

        def is_muted(_):
            if threading.current_thread() in self.threads and not self.go.is_set():
                self.inside.release()
                self.go.wait(60)
            return False

        monkeypatch.setattr(capture, "is_muted", is_muted)

    def start(self, call):
        self.threads.append(threading.Thread(target=lambda: self.answers.append(call())))
        self.threads[-1].start()

    def finish(self):
        self.go.set()
        for thread in self.threads:
            thread.join(60)
        return self.answers


def in_a_fork(check):
    """A deadlock in compiled code holds the GIL, so only a signal's default action ends it."""
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)
        try:
            check()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@pytest.mark.parametrize("num_runners", [1, 2])
def test_more_threads_than_runners_and_a_fork_among_them(num_runners, packages, monkeypatch):
    model, path = packages["ops"]
    program, inputs = rowdelta.aot_load(path, num_runners=num_runners), inputs_of(model, 1)[0]
    expected = model(*inputs)
    program(*inputs)

    def crowd(depth):
        requests = Paused(monkeypatch)
        for _ in range(num_runners):
            requests.start(lambda: program(*inputs))
            assert requests.inside.acquire(timeout=60)
        for _ in range(4):
            requests.start(lambda: program(*inputs))
        in_a_fork(serve if depth == 0 else refuse)
        torch.testing.assert_close(requests.finish(), [expected] * (num_runners + 4))

    def serve():
        torch.testing.assert_close(program(*inputs), expected)
        crowd(depth=1)

    def refuse():
        with pytest.raises(rowdelta.RowDeltaError, match="call aot_load again"):
            program(*inputs)

    in_a_fork(lambda: crowd(depth=0))


@NEEDS_ERROR_TEXT
def test_an_interrupt_at_any_line_leaves_the_program_free(packages):
    model, path = packages["ops"]
    program, inputs = rowdelta.aot_load(path), inputs_of(model, 1)[0]
    expected = program(*inputs)
    for line in range(10**4):
        interrupt, _ = interrupted(lambda: program(*inputs), line)
        assert torch.equal(in_another_thread(lambda: program(*inputs)), expected)
        if interrupt is None:
            break
    assert 100 < line < 10**4 - 1


def test_damaged_packages(packages):
    case = archives.archive_case(packages["aten"][1], archives.read_package)
    assert {case(random.Random(seed)) for seed in range(30)} >= {"refused", "opened"}


def test_a_package_with_a_damaged_entry_name_does_not_pass_for_a_program(packages, tmp_path):
    before, _, after = packages["aten"][1].read_bytes().rpartition(b"rowdelta-compiled")
    (tmp_path / "damaged.pt2").write_bytes(before + b"rowdelta-compile+" + after)
    with pytest.raises(rowdelta.FormatError, match="is damaged"):
        rowdelta.inspect(tmp_path / "damaged.pt2")


def test_a_cpp_program_serves_takes_the_delta_and_patches(packages, tmp_path):
    (model, path), requests = packages["aten"], []
    for seed, shape in enumerate([(4, 3), (1, 2), (2, 0)]):
        (dense, features), bags = request(seed, *shape)
        requests.append(((dense, features), [dense, features.values(), features.lengths()], bags))
    check_cpp_host(path, model, TABLES["dlrm"], requests, tmp_path)


@pytest.mark.filterwarnings("ignore:.*weights=False")
def test_a_cpp_host_serves_what_is_trained_beside_it(packages, tmp_path):
    frozen, path = packages["aten"]
    check_shared_host(path, copy.deepcopy(frozen), TABLES["dlrm"], tmp_path)


@pytest.mark.parametrize("lowering", ["aten", "ops"])
def test_the_weights_are_stored_once(lowering, packages):
    model, path = packages[lowering]
    contents = path.read_bytes()
    for name, weight in model.named_parameters():
        if weight.numel() >= 8:
            assert contents.count(weight.detach().contiguous().numpy().tobytes()) == 1, name


def test_tensors_outlive_their_program_and_can_be_saved_apart(packages):
    model, path = packages["aten"]
    weights = rowdelta.aot_load(path, device="cpu").state_dict()
    gc.collect()
    assert same_state(safetensors.torch.load(safetensors.torch.save(weights)), model)


def test_a_log_takes_a_package_with_weights_and_replicas_drop_what_is_unread(packages):
    (frozen, path), model = packages["ops"], Strided().eval()
    with pytest.warns(rowdelta.RowDeltaWarning, match="weights=False"):
        stored = weightless_program(path, nn.ModuleDict({"model": model}))
    assert (stored.is_compiled, stored.prefix) == (True, "model.")
    model.wide, model.windows = frozen.wide, frozen.windows  # no log carries these
    recipe, (inputs, bags) = builder(stored.data, allow_native=True), inputs_of(model, 1)
    old, new = filled(recipe.build(), model), recipe.build()
    assert set(old.state_dict()) == {key for key in model.state_dict() if "unused" not in key}
    with pytest.raises(rowdelta.RowDeltaError, match="has not been filled"):
        new(*inputs)
    assert copy_state(old, new)
    filled(old, frozen)
    memory = weakref.ref(old.head.weight.untyped_storage())
    release(old)
    assert memory() is None
    torch.testing.assert_close(new(*inputs), model(*inputs))
    assert read(new.tracker) == looked_up(TABLES["sequence"] | {"tags": ["tags"]}, bags)


def test_an_opened_replica_runs_a_package_only_if_allowed(packages, tmp_path):
    frozen, path = packages["aten"]
    model, (inputs, _) = copy.deepcopy(frozen), request(1)
    with pytest.warns(rowdelta.RowDeltaWarning, match="weights=False"):
        publisher = rowdelta.Publisher(rowdelta.track(model), tmp_path, program=path)

    def publish(**options):
        train(model, torch.optim.SGD(model.parameters(), 0.02), *inputs)
        publisher.publish(**options)
        publisher.flush()
        return model(*inputs)

    with publisher:
        first = publish()
        with pytest.raises(rowdelta.FormatError, match="allow_native=True"):
            rowdelta.Replica.open(tmp_path)
        replica = rowdelta.Replica.open(tmp_path, allow_native=True)
        torch.testing.assert_close(replica(*inputs), first)
        for snapshot in (False, True, False):
            expected = publish(snapshot=snapshot)
            replica.sync()
            torch.testing.assert_close(replica(*inputs), expected)
    assert not torch.allclose(first, expected)
    assert rowdelta.rollback(tmp_path, 1) == replica.sync() and replica.audit() == []
    torch.testing.assert_close(replica(*inputs), first)


def test_a_device_of_another_type_is_refused(packages, tmp_path):
    with pytest.raises(rowdelta.ArgumentError, match="holds code for cpu"):
        rowdelta.aot_load(packages["aten"][1], device="meta")
    path = edited(packages["aten"][1], tmp_path, lambda spec: spec | {"device": "cuda:99"})
    with pytest.raises(rowdelta.ArgumentError, match="was compiled on cuda:99"):
        rowdelta.aot_load(path)


def edited(path, folder, edit_spec):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(folder / "edited.pt2", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith("rowdelta-compiled.json"):
                data = json.dumps(edit_spec(json.loads(data)))
            new.writestr(name, data)
    return folder / "edited.pt2"


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(3.0).expand(4, 3),
        torch.arange(3.0)[:, None].expand(3, 4),
        torch.arange(24.0).view(4, 6).T[None, ::2].expand(2, 3, 4),
    ],
)
def test_an_expanded_tensor_gets_a_layout_that_can_be_patched(tensor):
    """Packages of version 1 need this."""
    strides = layouts.writable_strides(tensor.shape, tensor.stride())
    held = layouts.copy_with_strides(tensor, strides, "cpu")
    assert torch.equal(held.as_strided(tensor.shape, tensor.stride()), tensor)
    distinct = torch.arange(tensor.numel()).view(tensor.shape).float()
    assert torch.equal(held.copy_(distinct), distinct)


def test_a_view_that_deltas_would_not_reach_is_refused(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(DIM, DIM)
            self.output = self.words.weight.detach().T

        def forward(self, ids):
            return self.words(ids) @ self.output

    model, ids = Tied(), torch.tensor([1, 2])
    assert torch.equal(rowdelta.load(rowdelta.export(model, (ids,)))(ids), model(ids))
    with pytest.raises(rowdelta.ExportError, match=r"'output' is a view of 'words\.weight'"):
        rowdelta.aot_compile(model, (ids,), tmp_path / "tied.pt2")
