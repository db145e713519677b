import copy
import json
import pickle
import zipfile

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchrec import EmbeddingBagCollection
from torchrec.models.dlrm import DLRMTrain

import rowdelta
from rowdelta.ops import capture
from tests.support.models.batches import DIM, ROWS, kjt, one, random_bags, request
from tests.support.models.recommenders import (
    ITEM,
    MODELS,
    SMALL_TABLES,
    USER,
    Sequential,
    Small,
    bag,
    collection,
)
from tests.support.oracles import looked_up, read, same_state, train
from tests.support.processes import run_python


def round_trip(model, args, tmp_path, kwargs=None, **options):
    rowdelta.save(rowdelta.export(model, args, kwargs), tmp_path / "model.pt2")
    return rowdelta.load(tmp_path / "model.pt2", **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = Small(), tmp_path_factory.mktemp("saved") / "model.pt2"
    rowdelta.save(rowdelta.export(model, (kjt(random_bags(0)),)), path)
    return model, path


def rewritten(path, target, edit):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(name, old.read(name)))
    return target


def test_a_fresh_process_needs_none_of_the_models_code(saved, tmp_path):
    model, path = saved
    batches = [random_bags(1, 1), random_bags(2, 9), random_bags(3, 2, most=0)]
    code = """
import json, sys, rowdelta, torch, torchrec
program = rowdelta.load(sys.argv[1])
for bags in json.loads(sys.argv[2]):
    values = torch.tensor([i for f in bags.values() for ids in f for i in ids], dtype=torch.int64)
    lengths = torch.tensor([len(ids) for f in bags.values() for ids in f])
    out = program(torchrec.KeyedJaggedTensor(list(bags), values, lengths=lengths))
    ids = {fqn: ids.tolist() for fqn, ids in program.tracker.get_unique_ids().items()}
    print(json.dumps([out.tolist(), ids]))
"""
    lines = run_python(code, path, json.dumps(batches), cwd=tmp_path).splitlines()
    expected = [[model(kjt(bags)).tolist(), looked_up(SMALL_TABLES, bags)] for bags in batches]
    assert [json.loads(line) for line in lines] == expected


def test_the_graph_has_one_capture_and_one_lookup_per_collection():
    graph = rowdelta.export(Small(), (kjt(random_bags(0)),)).graph
    ops = [node for node in graph.nodes if "rowdelta" in str(node.target) and node.args]
    assert [str(node.target) for node in ops] == [
        "rowdelta.capture.default",
        "rowdelta.pooled_lookup.default",
    ]
    description = json.loads(ops[0].args[-1])
    assert description["qualname"] == "torchrec.modules.embedding_modules.EmbeddingBagCollection"
    assert [table["features"] for table in description["tables"]] == [["user"], ["item", "history"]]


@pytest.mark.parametrize("name", MODELS)
def test_export_leaves_the_model_as_it_found_it(name):
    model = MODELS[name]()
    before = repr(model), [set(vars(module)) for module in model.modules()]
    rowdelta.export(model, request(0)[0])
    assert (repr(model), [set(vars(module)) for module in model.modules()]) == before


@pytest.mark.slow_on_sim
def test_the_file_holds_no_example_data_and_no_marks(tmp_path):
    tracker = rowdelta.track(model := Small(rows=3_000_000, device=None))
    model(one([7]))
    exported = rowdelta.export(model, (one([2_654_321]),))
    exported.module()(one([8]))
    rowdelta.save(exported, tmp_path / "model.pt2")
    assert read(tracker)[USER] == [7]
    with zipfile.ZipFile(tmp_path / "model.pt2") as file:
        assert not file.read("model/data/sample_inputs/model.pt")
        constants = [name for name in file.namelist() if "/constants/tensor" in name]
        assert len(constants) == 2 and not any(file.read(name).strip(b"\0") for name in constants)


@pytest.mark.parametrize(
    "example", [one([1]), one(), kjt(random_bags(0), torch.int32, offsets=True)]
)
def test_any_example_gives_a_program_for_any_request(example, tmp_path):
    program = round_trip(model := Small(), (example.to(torch.get_default_device()),), tmp_path)
    for seed, names in enumerate([["history", "x", "user", "item"], ["item", "history", "user"]]):
        bags = random_bags(seed, 1 + 4 * seed, features=names)
        for dtype in (torch.int32, torch.int64):
            for offsets in (False, True):
                features = kjt(bags, dtype, weighted=offsets, offsets=offsets)
                assert torch.equal(program(features=features), model(kjt(bags)))
                assert read(program.tracker) == looked_up(SMALL_TABLES, bags)


def test_a_sequence_model_exported_on_one_example(tmp_path):
    program = round_trip(model := Sequential(), (torch.rand(1, 2), one([1], [2], [3])), tmp_path)
    torch.testing.assert_close(program(*request(1, 6)[0]), model(*request(1, 6)[0]))


@pytest.mark.host_only("an id out of range stops a GPU for good")
def test_a_wide_id_does_not_wrap_into_range(tmp_path):
    program = round_trip(Small(), (kjt(random_bags(0), torch.int32),), tmp_path)
    with pytest.raises(rowdelta.ArgumentError, match="does not fit int32"):
        program(one([2**32 + 1]))
    with pytest.raises(RuntimeError):
        program(one([ROWS]))
    assert read(program.tracker)[USER] == []
    assert program.tracker.feature_stats()[USER] == {"user": (1, 1)}


def test_bad_requests_are_named(tmp_path):
    model = nn.Sequential(collection(is_weighted=True))
    program = round_trip(model, (kjt(random_bags(0), weighted=True),), tmp_path)
    for inputs, message in [
        (
            (kjt({"user": [[1]], "item": [[1]]}, weighted=True),),
            r"lacks the features \['history'\]",
        ),
        ((one([1]),), r"weights\(\) must be a tensor"),
        ((torch.ones(1),), "must be a KeyedJaggedTensor"),
        ((), "takes"),
    ]:
        with pytest.raises(rowdelta.ArgumentError, match=message):
            program(*inputs)


def test_programs_own_their_marks(saved):
    with torch.device("cpu"):  # torch cannot load under another default
        exported = torch.export.load(saved[1])
    first, second = rowdelta.load(exported), rowdelta.load(exported)
    twin = copy.deepcopy(first)
    first.eval()(one([1]))
    twin(one([2]))
    assert [read(p.tracker)[USER] for p in (first, second, twin)] == [[1], [], [2]]


def test_tied_tables_stay_tied(tmp_path):
    model = Small()
    model.ebc.embedding_bags["item"].weight = model.ebc.embedding_bags["user"].weight
    program = round_trip(model, (one([1]),), tmp_path)
    for module in (model, program):
        train(module, torch.optim.SGD(module.parameters(), 0.1), one([1], [2]))
    torch.testing.assert_close(program.state_dict(), model.state_dict())
    assert read(program.tracker) == {USER: [1, 2], ITEM: [1, 2]}


@pytest.mark.parametrize("rebuild", [False, True])
def test_table_names_stay_text(rebuild, tmp_path):
    names = ["class", "a b/../c".replace(".", "_"), "é-😀", "0"]
    model = nn.Sequential(EmbeddingBagCollection([bag(name, [f'"{name}\n']) for name in names]))
    features = kjt({f'"{name}\n': [[index]] for index, name in enumerate(names)})
    program = round_trip(model, (features,), tmp_path, rebuild=rebuild)
    assert torch.equal(program(features).values(), model(features).values())
    assert read(program.tracker) == {f"0.embedding_bags.{n}": [i] for i, n in enumerate(names)}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.tags = nn.Embedding(ROWS, DIM), nn.EmbeddingBag(ROWS, DIM)
        self.norm = nn.BatchNorm1d(DIM)

    def forward(self, words, *, tags, offsets):
        return self.norm(self.words(words).sum(1) + self.tags(tags, offsets))


@pytest.mark.parametrize("decompose", [False, True])
def test_plain_embeddings_and_mutated_buffers(decompose):
    def inputs(batch, width):
        kwargs = {"offsets": torch.arange(batch), "tags": torch.randint(ROWS, (batch + width,))}
        return (torch.randint(ROWS, (batch, width)),), kwargs

    model = Plain()
    exported = rowdelta.export(copy.deepcopy(model), *inputs(3, 2), training=True)
    program = rowdelta.load(exported.run_decompositions() if decompose else exported)
    args, kwargs = inputs(5, 4)
    torch.testing.assert_close(program(*args, **kwargs), model(*args, **kwargs))
    torch.testing.assert_close(program.state_dict(), model.state_dict())
    assert read(program.tracker) == {
        "words": args[0].unique().tolist(),
        "tags": kwargs["tags"].unique().tolist(),
    }
    tracker = rowdelta.track(model)
    train(model, torch.optim.SGD(model.parameters(), 0.1), *args, **kwargs)
    rowdelta.apply_delta(program, tracker.get_delta())
    assert same_state(program, model)


class LargestOutput(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.largest = max(self.largest, result.numel())
        return result


def test_a_decomposed_program_does_no_work_per_row():
    class Twice(Small):
        def forward(self, features):
            return super().forward(features) + super().forward(features)

    exported = rowdelta.export(Twice(rows=100_000), (one([1]),)).run_decompositions()
    assert "auto_functionalized" in exported.graph_module.code
    program = rowdelta.load(exported)
    with LargestOutput() as watch:
        program(one([99_999]))
    assert watch.largest < 100 and read(program.tracker)[USER] == [99_999]


@pytest.mark.host_only("it fakes a device of its own")
def test_capture_on_fake_cuda_never_leaves_the_device():
    class Lowered(nn.Module):
        def forward(self, marks, counts, values, lengths):
            capture.lower(marks, counts, values, lengths, [0, 0, 9, 1, 0, 9, 1, 512, 9], 2, "")
            return marks + 0

    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        model = nn.Sequential(collection(device=torch.device("meta"))).requires_grad_(False)
        for table in model[0].embedding_bags.values():
            table.weight = nn.Parameter(torch.empty(ROWS, DIM, device="cuda"), False)
        ids = [torch.zeros(size, dtype=torch.int64, device="cuda") for size in (7, 6)]
        features = type(one())(["user", "item", "history"], ids[0], lengths=ids[1])
        graph = rowdelta.export(model, (features,)).graph
    assert any(node.target is capture.op for node in graph.nodes)
    for node in graph.nodes:
        value = node.meta.get("val")
        assert not isinstance(value, torch.Tensor) or value.is_cuda, node
        assert "item" not in str(node.target).split(".") and "_local_scalar" not in str(node.target)

    marks, counts = torch.zeros(1027, dtype=torch.uint8), torch.zeros(3, 2, dtype=torch.int64)
    lowered = torch.export.export(Lowered(), (marks, counts, torch.arange(7), torch.ones(6).long()))
    assert not lowered.range_constraints  # nothing depends on data, so nothing has to be read


@pytest.mark.parametrize("rebuild", [False, True])
def test_device_moves_weights_and_marks_together(saved, rebuild):
    program = rowdelta.load(saved[1], device="meta", rebuild=rebuild)
    assert {t.device.type for t in (*program.parameters(), *program.buffers())} == {"meta"}
    assert any("marks" in name for name, _ in program.named_buffers())


@pytest.mark.host_only("it edits a file from the CPU")
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_file_from_a_gpu_loads_on_the_cpu(saved, tmp_path):
    def to_cuda(name, data):
        return data.replace(b'{"type": "cpu", "index": null}', b'{"type": "cuda", "index": 0}')

    path = rewritten(saved[1], tmp_path / "gpu.pt2", to_cuda)
    with pytest.raises(rowdelta.ArgumentError, match="device='cpu'"):
        rowdelta.load(path)
    assert torch.equal(rowdelta.load(path, "cpu")(one([1])), saved[0](one([1])))


def test_damaged_and_foreign_files(saved, tmp_path):
    data, path = saved[1].read_bytes(), tmp_path / "bad.pt2"
    weights = saved[0].ebc.embedding_bags["user"].weight.detach().cpu().numpy().tobytes()
    at = data.index(weights)
    for content in (b"", b"text", data[: len(data) // 2], data[:at] + b"\1\2" + data[at + 2 :]):
        path.write_bytes(content)
        with pytest.raises(rowdelta.FormatError, match=r"bad\.pt2.* is damaged"):
            rowdelta.load(path)
    with pytest.raises(rowdelta.FormatError, match=r"cannot read .*none\.pt2"):
        rowdelta.load(tmp_path / "none.pt2")
    untracked = torch.export.export(nn.Linear(1, 1), (torch.ones(1),))
    torch.export.save(untracked, path)
    for call in (lambda: rowdelta.load(path), lambda: rowdelta.save(untracked, path)):
        with pytest.raises(rowdelta.FormatError, match="not described by rowdelta"):
            call()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"format_version":1', b'"format_version":2', "format version 2"),
        (b'"use_pickle": false', b'"use_pickle": true', "pickled objects"),
        (b'"expr_str": "', b'"expr_str": "print(1) or ', "not arithmetic"),
    ],
)
def test_files_that_are_refused(saved, tmp_path, old, new, message):
    path = rewritten(saved[1], tmp_path / "edited.pt2", lambda _, data: data.replace(old, new))
    with pytest.raises(rowdelta.FormatError, match=message):
        rowdelta.load(path)


def test_pickled_example_inputs_need_an_opt_in(tmp_path):
    torch.export.save(rowdelta.export(model := Small(), (one([1]),)), tmp_path / "plain.pt2")
    with pytest.raises(rowdelta.FormatError, match=r"pickled example inputs.*allow_pickle"):
        rowdelta.load(tmp_path / "plain.pt2")
    program = rowdelta.load(tmp_path / "plain.pt2", allow_pickle=True)
    assert torch.equal(program(one([2])), model(one([2])))


@pytest.mark.slow_on_sim
@pytest.mark.parametrize("plain", [False, True])
def test_accessed_features_agree_in_all_three_forms(plain, tmp_path):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.scored = Sequential(), collection(is_weighted=True)

        def forward(self, dense, features):
            return self.inner(dense, features) + self.scored(features).values()

    model, inputs = Outer(), (torch.rand(4, 2), kjt(random_bags(0), weighted=True))
    rowdelta.track(model, skip=["scored.embedding_bags.user"])
    exported = (torch.export.export if plain else rowdelta.export)(model, inputs)
    rowdelta.save(exported, tmp_path / "ours.pt2")
    torch.export.save(exported, tmp_path / "theirs.pt2")
    features = rowdelta.AccessedFeatures
    expected = {
        "inner": [features("dense", ["age", "hour"])],
        "inner.ebc.embedding_bags.item": [features("id_list", ["user"])],
        "inner.ec.embeddings.item": [features("sequence", ["history", "item"])],
        "scored.embedding_bags.user": [features("weighted_id_list", ["user"])],
        "scored.embedding_bags.item": [features("weighted_id_list", ["item", "history"])],
    }
    program = rowdelta.load(tmp_path / "ours.pt2")
    for form in (model, exported, tmp_path / "ours.pt2", str(tmp_path / "theirs.pt2"), program):
        assert rowdelta.accessed_features(form) == expected
    assert "scored.embedding_bags.user" not in read(program.tracker)


class Branching(Small):
    def forward(self, *inputs):
        scores = super().forward(inputs[0])
        return scores - scores.mean() if scores.shape[0] > 1 else scores


@pytest.mark.filterwarnings("ignore:.*has a batch of 1")
@pytest.mark.parametrize("decompose", [False, True])
def test_a_request_that_would_take_another_branch_is_refused(decompose, tmp_path):
    exported = rowdelta.export(model := Branching(), (kjt(random_bags(0)),))
    rowdelta.save(exported.run_decompositions() if decompose else exported, tmp_path / "m.pt2")
    program = rowdelta.load(tmp_path / "m.pt2")
    torch.testing.assert_close(program(kjt(random_bags(1, 2))), model(kjt(random_bags(1, 2))))
    with pytest.raises(rowdelta.ArgumentError, match="inputs_0 has a batch of 1, but"):
        program(one([1]))


def alter_mode(ebc):
    ebc.embedding_bags["item"].mode = "mean"


def alter_padding(ebc):
    ebc.embedding_bags["item"].padding_idx = 1


def add_hook(ebc):
    ebc.embedding_bags["item"].register_forward_hook(lambda *args: 2 * args[-1])


@pytest.mark.parametrize("alter", [alter_mode, alter_padding, add_hook])
def test_an_altered_table_exports_as_it_runs_and_is_not_rebuilt(alter):
    alter((model := Small()).ebc)
    exported, features = rowdelta.export(model, (kjt(random_bags(0)),)), one([1], [1, 2, 3])
    assert torch.equal(rowdelta.load(exported)(features), model(features))
    with pytest.raises(rowdelta.ExportError, match=r"'ebc'.*cannot be rebuilt"):
        rowdelta.load(exported, rebuild=True)


def test_weighted_half_tables():
    model = nn.Sequential(collection(is_weighted=True)).half()
    features = kjt(random_bags(0), weighted=True)
    program = rowdelta.load(rowdelta.export(model, (features,)))
    features._weights = features.weights().half()
    expected = model(features).values()
    assert torch.equal(program(kjt(random_bags(0), weighted=True)).values(), expected)


def test_a_float_mask_keeps_its_length_dynamic():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(ROWS, DIM)

        def forward(self, ids, mask):
            return (self.words(ids) * mask.unsqueeze(2)).sum(1)

    model, inputs = (
        Masked(),
        [(torch.randint(ROWS, (n, 2 * n)), torch.rand(n, 2 * n)) for n in (3, 5)],
    )
    assert torch.equal(
        rowdelta.load(rowdelta.export(model, inputs[0]))(*inputs[1]), model(*inputs[1])
    )


def test_torchrecs_batch_as_the_input(tmp_path):
    batch = pytest.importorskip("torchrec.datasets.utils").Batch(*request(0)[0], torch.ones(4))
    model = DLRMTrain(MODELS["dlrm"]())
    rowdelta.save(rowdelta.export(model, (batch,)), tmp_path / "m.pt2")
    assert torch.equal(rowdelta.load(tmp_path / "m.pt2")(batch)[0], model(batch)[0])
    code = "import sys, rowdelta; print(len(rowdelta.load(sys.argv[1]).tracker.get_unique_ids()))"
    assert run_python(code, tmp_path / "m.pt2").strip() == "2"


def test_a_plain_export_takes_deltas_for_a_table_that_it_never_calls():
    model = Small()
    model.tower = nn.Embedding(5, 2)
    tracker = rowdelta.track(model)
    with pytest.warns(rowdelta.RowDeltaWarning, match=r"no lookups of \['tower'\]"):
        program = rowdelta.load(torch.export.export(copy.deepcopy(model), (one([1]),)))
    train(model.tower, torch.optim.SGD(model.parameters(), 0.1), torch.tensor([3]))
    rowdelta.apply_delta(program, tracker.get_delta())
    assert same_state(program, model)


@pytest.mark.filterwarnings("ignore:.*has a batch of 1")
@pytest.mark.parametrize("from_file", [False, True])
def test_an_unpickled_program_keeps_its_guards_and_can_move(from_file, tmp_path):
    model, batch = Branching(), kjt(random_bags(0))
    if from_file:
        program = round_trip(model, (batch,), tmp_path)
    else:
        program = rowdelta.load(rowdelta.export(model, (batch,)))
    program = pickle.loads(pickle.dumps(program))
    with pytest.raises(rowdelta.ArgumentError, match="inputs_0 has a batch of 1, but"):
        program(one([1]))
    program.to("meta").to_empty(device=torch.get_default_device())
    program.load_state_dict(model.state_dict())
    program.tracker.clear()
    torch.testing.assert_close(program(batch), model(batch))
    assert read(program.tracker) == looked_up(SMALL_TABLES, random_bags(0))


def test_a_program_that_makes_a_tensor_of_its_batch_size_can_be_unpickled():
    class Offset(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) + torch.ones(1, ids.shape[0], 4)

    model, ids = Offset(9, 4), torch.tensor([1, 2, 3])
    program = pickle.loads(pickle.dumps(rowdelta.load(rowdelta.export(model, (ids[:2],)))))
    assert torch.equal(program(ids), model(ids))
