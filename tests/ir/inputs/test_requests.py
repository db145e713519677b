"""Requests that are not what they claim to be."""

import collections
import copy
import pickle
import random
import re

import fuzz
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree
from torchrec import EmbeddingCollection, EmbeddingConfig, JaggedTensor, KeyedJaggedTensor
from torchrec.inference.modules import quantize_embeddings

import rowdelta
from fuzzing.requests import Bags, bags_example
from rowdelta.ir.inputs import graph_checks, jagged, malformed
from rowdelta.ir.passes import pipelines
from tests.support.models.batches import DIM, ROWS, kjt, one, random_bags
from tests.support.models.recommenders import Small, collection

KEYS = ["user", "item", "history"]
GOOD = {"values": [1, 2, 3, 4], "lengths": [1, 2, 1]}
MALFORMED = [
    ({"values": []}, "0 values, but lengths for 4"),
    ({"lengths": [1, 2, 10**7]}, "4 values, but lengths for 10000003"),
    ({"lengths": [-(10**7), 10**7 + 3, 1]}, "negative length"),
    ({"lengths": [2**63 - 1, 2**63 - 1, 6]}, "4 values, but lengths for"),
    ({"lengths": [1, 1, 1, 1]}, "4 bags, which 3 keys"),
    ({"lengths": [[1, 2, 1]]}, r"lengths\(\) must have 1 dimension"),
    ({"lengths": []}, "no bag for its 4 values"),
    ({"lengths": None}, "neither lengths nor offsets"),
    ({"lengths": None, "offsets": [1, 2, 3, 4]}, "start at 1"),
    ({"lengths": None, "offsets": [0, 3, 1, 4]}, "decrease"),
    ({"lengths": None, "offsets": [0, 1, 3, 3]}, "4 values, but offsets up to 3"),
    ({"offsets": [0, 2, 3, 4]}, "disagree"),
    ({"offsets": [0, 4]}, "3 lengths, but 2 offsets"),
    ({"weights": [1.0]}, "4 values, but weights"),
    ({"stride": 2}, "stride"),
    ({"stride_per_key": [1, 2, 0]}, "stride"),
    ({"length_per_key": [2, 1, 1]}, "length_per_key"),
    ({"offset_per_key": [0, 1, 2, 4]}, "offset_per_key"),
    ({"keys": ["user", "item", "history", "user"], "lengths": [1, 1, 1, 1]}, "more than once"),
]


def features(keys=KEYS, device=None, **change):
    fields = GOOD | change
    for name in ("values", "lengths", "offsets", "weights"):
        if fields.get(name) is not None:
            dtype = torch.float32 if name == "weights" else torch.int64
            fields[name] = torch.tensor(fields[name], dtype=dtype, device=device)
    return KeyedJaggedTensor(keys, **fields)


@pytest.fixture(scope="module")
def programs():
    exported = rowdelta.export(Small(), (one([1]),))
    rebuilt = rowdelta.load(exported, rebuild=True)
    root = rowdelta.load(rowdelta.export(collection(), (one([1]),)), rebuild=True)
    return [
        rowdelta.load(exported),
        rebuilt,
        quantize_embeddings(rebuilt, torch.qint8, inplace=False),
        root,
        rowdelta.load(rowdelta.export(root, (one([1]),)), rebuild=True),
        quantize_embeddings(nn.Sequential(root), torch.qint8, inplace=False),
    ]


@pytest.mark.host_only("a device clamps what only the CPU can read")
@pytest.mark.parametrize("keys", [KEYS, KEYS[::-1]])
@pytest.mark.parametrize(("change", "message"), MALFORMED)
def test_each_fault_is_named(change, message, keys, programs):
    for program in programs:
        program(features(keys))
        with pytest.raises(rowdelta.ArgumentError, match=message):
            program(features(**{"keys": keys} | change))


@pytest.mark.device_only
@pytest.mark.parametrize("keys", [KEYS, KEYS[::-1]])
@pytest.mark.parametrize(("change", "message"), MALFORMED)
def test_on_a_device_each_fault_is_refused_or_spoils_the_answer(change, message, keys, programs):
    request = features(**{"keys": keys} | change)
    if message in ("length_per_key", "offset_per_key"):  # a cache that fits the values goes unread
        return
    for program in programs[3:]:  # they have no graph, so they wait for the device
        with pytest.raises(rowdelta.ArgumentError, match=f"{message}|do not fit its values"):
            program(request)
    for program in programs[:3]:
        program.tracker.feature_stats(reset=True)
        try:
            assert program(request).isnan().all()
        except rowdelta.ArgumentError as error:
            assert re.search(message, str(error))
            continue
        stats = program.tracker.feature_stats().values()
        assert any(stat.out_of_range for table in stats for stat in table.values())


class Choosing(Small):
    def forward(self, batch, as_flags: bool):
        scores = super().forward(batch)
        return scores > 0 if as_flags else scores.argmax(0)


@pytest.mark.device_only
def test_on_a_device_an_output_that_cannot_be_nan_is_no_answer_either():
    model, broken = Choosing(), features(lengths=[4, -1, 1])
    best = rowdelta.load(rowdelta.export(model, (one([1]), False)))
    assert best(broken, False).tolist() == [-(2**63)] and best(features(), False).tolist() == [0]
    flags = rowdelta.load(rowdelta.export(model, (one([1]), True)))
    with pytest.raises(rowdelta.ArgumentError, match="do not fit its values"):
        flags(broken, True)
    assert rowdelta.export(Small(), (features(),)).module()(broken).isnan().all()


@pytest.mark.host_only("the fuzzer forks")
@pytest.mark.parametrize(
    ("target", "count"), [("requests", 1000), ("ops", 500), ("archives", 40), ("server", 150)]
)
def test_seeded_fuzzing(target, count, tmp_path):
    results = list(fuzz.outcomes(fuzz.TARGETS[target](tmp_path), range(count)))
    assert [(seed, problem) for seed, _, problem in results if problem] == []
    assert len(results) == count and len({outcome for _, outcome, _ in results}) > 1


@pytest.mark.host_only("the fuzzer forks")
def test_the_fuzzer_reports_a_crash_and_goes_on():
    def case(rng):
        if rng.random() == random.Random(1).random():
            fuzz.sys.exit(3)
        return "right"

    results = [(outcome, problem) for _, outcome, problem in fuzz.outcomes(case, range(3))]
    crash = "failed", "the process died with exit code 3"
    assert results == [("right", None), crash, ("right", None)]


def test_float_ids_are_refused_even_if_only_an_extra_feature_has_any(programs):
    request = KeyedJaggedTensor([*KEYS, "x"], torch.ones(1), lengths=torch.tensor([0, 0, 0, 1]))
    with pytest.raises(rowdelta.ArgumentError, match=r"values\(\) must be torch.int64"):
        programs[0](request)


@pytest.mark.host_only("a device clamps what only the CPU can read")
def test_torchs_own_module_checks_its_lookups():
    module = rowdelta.export(Small(), (kjt(random_bags(0)),)).module()
    with pytest.raises(rowdelta.ArgumentError, match="negative length"):
        module(features(lengths=[-(10**7), 10**7 + 1, 1, 1, 1, 0]))


Pair = collections.namedtuple("Pair", ["features", "words"])
pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


class Nested(Small):
    def __init__(self):
        super().__init__()
        self.words = nn.EmbeddingBag(ROWS, DIM, include_last_offset=True)

    def forward(self, inputs):
        batch, words = inputs["pairs"][0]
        return super().forward(batch) + self.words(words.values(), words.offsets()).sum()


@pytest.mark.host_only("a device clamps what only the CPU can read")
def test_jagged_tensors_are_checked_at_any_depth():
    def inputs(batch, lengths):
        words = JaggedTensor(torch.arange(4), lengths=torch.tensor(lengths))
        return collections.OrderedDict(pairs=[Pair(batch, words)])

    program = rowdelta.load(rowdelta.export(model := Nested(), (inputs(features(), [3, 1]),)))
    assert torch.equal(program(inputs(one([5]), [1, 1, 2])), model(inputs(one([5]), [1, 1, 2])))
    with pytest.raises(rowdelta.ArgumentError, match=r"\['pairs'\]\[0\]\.features has 0 values"):
        program(inputs(features(values=[]), [3, 1]))
    with pytest.raises(rowdelta.ArgumentError, match=r"\['pairs'\]\[0\]\.words has a negative"):
        program(inputs(features(), [-(10**8), 10**8 + 4]))


class Tagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.tags = nn.EmbeddingBag(ROWS, DIM)

    def forward(self, ids, starts):
        with torch.no_grad():  # a graph of its own
            return self.tags(ids, starts)


@pytest.mark.host_only("a device clamps what only the CPU can read")
def test_offsets_stay_checked_in_every_form_of_a_program(tmp_path):
    rowdelta.register_serializer(Tagged, lambda _: {}, lambda cls, *_: cls())
    model, good = Tagged(), (torch.arange(4), torch.tensor([0, 1, 3]))
    exported = rowdelta.export(model, good)
    program = rowdelta.load(exported)
    rowdelta.save(exported, tmp_path / "model.pt2")  # loading has left it as it was
    for form in (
        program,
        copy.deepcopy(program),
        rowdelta.load(tmp_path / "model.pt2", rebuild=True),
        rowdelta.load(rowdelta.export(program, good)),
    ):
        assert torch.equal(form(*good), model(*good))
        for starts in ([0, -(10**8), 1], [0, 3, 1], [1, 2], [0, 5], []):
            with pytest.raises(rowdelta.ArgumentError, match="EmbeddingBag"):
                form(good[0], torch.tensor(starts).long())
            assert torch.is_grad_enabled()


@pytest.mark.host_only("a device clamps what only the CPU can read")
@pytest.mark.parametrize("with_checks", [False, True], ids=["first release", "current"])
def test_an_unpickled_program_checks_offsets(with_checks, monkeypatch):
    with monkeypatch.context() as patch:
        if not with_checks:
            patch.setattr(pipelines, "FOR_LOAD", ())
        pickled = pickle.dumps(rowdelta.load(rowdelta.export(Bags(), bags_example())))
    with pytest.raises(rowdelta.ArgumentError, match="decrease"):
        pickle.loads(pickled)(torch.arange(3), torch.tensor([0, -(10**8), 1, 3]))


def in_a_request(check, *args):
    (result,) = malformed.run(pytree.tree_structure(0), lambda: [check(*args)])
    return result


def test_checks_off_the_cpu_read_nothing():
    """Reading a meta tensor raises, as a sync would."""
    request = features(device="meta", offsets=[0, 1, 3, 4], length_per_key=[1, 2, 1])
    batch = jagged.select_keys(jagged.checked(request, "x"), [2, 1])
    assert batch.malformed.is_meta and batch.values.shape == (3,)
    counts = torch.zeros(1, 2, dtype=torch.int64, device="meta")
    assert in_a_request(
        graph_checks.check_offsets, request.values(), request.offsets(), None, True, counts
    ).is_meta
    with pytest.raises(rowdelta.ArgumentError, match="length_per_key"):
        jagged.checked(features(device="meta", length_per_key=[1, 2, 10**7]), "x")


def test_a_clamped_request_gets_nan_and_is_counted(monkeypatch):
    """The path that a GPU takes, on a CPU."""
    program = rowdelta.load(rowdelta.export(model := Small(), (one([1]),)))
    monkeypatch.setattr(
        jagged, "checked", lambda value, _: jagged._clamped(jagged.unchecked(value))
    )
    for seed in range(200):
        rng = random.Random(seed)
        keys, lengths = rng.sample([*KEYS, "extra"], 4), [1, 2, 0, 1]
        bounds = [0, 1, 3, 3, 4]
        if is_malformed := seed % 4 > 0:
            damaged = rng.choice([lengths, bounds])
            damaged[rng.randrange(4)] = rng.choice([-1, 7, 10**7, 2**63 - 1, -(2**63)])
        request = features(keys, lengths=lengths, offsets=bounds)
        output = program(request)
        stats = program.tracker.feature_stats(reset=True).values()
        assert {stat.out_of_range for table in stats for stat in table.values()} == {is_malformed}
        assert output.isnan().all() if is_malformed else torch.equal(output, model(request))


@pytest.mark.host_only("a device clamps what only the CPU can read")
def test_torch_compile_reorders_keys_safely():
    torch._dynamo.reset()
    program = rowdelta.load(rowdelta.export(model := Small(), (one([1]),)))
    compiled = torch.compile(program, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        assert torch.equal(compiled(features(KEYS[::-1])), model(features(KEYS[::-1])))
        with pytest.raises((RuntimeError, rowdelta.ArgumentError)):
            compiled(features(KEYS[::-1], lengths=[1, 2, 10**7]))


class Inside(nn.Module):
    """Makes its own jagged tensor."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        tables = [EmbeddingConfig(ROWS, DIM, key) for key in KEYS]
        self.tables = EmbeddingCollection(tables) if kind == "sequence" else collection()

    def forward(self, values, lengths):
        if self.kind == "filled":
            given, lengths = lengths, torch.zeros_like(lengths)
            lengths[:].copy_(given)
        if self.kind == "dense":
            starts = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
            values = torch.ops.fbgemm.jagged_to_padded_dense(values, [starts], [2]).flatten()
            lengths = torch.full_like(lengths, 2)
        batch = KeyedJaggedTensor(KEYS, values, lengths=lengths)
        if self.kind == "permuted":
            batch = batch.permute([2, 0, 1])
        output = self.tables(batch)
        return output["item"].values() if self.kind == "sequence" else output.values()


RAW = torch.arange(7), torch.tensor([1, 2, 1, 0, 2, 1])


def checks_in(program):
    checks = (graph_checks.check_lengths, graph_checks.check_offsets)
    return [node for node in program.traced_module.graph.nodes if node.target in checks]


@pytest.mark.host_only("a device clamps what only the CPU can read")
@pytest.mark.parametrize("kind", ["pooled", "permuted", "sequence", "quantized", "filled", "dense"])
def test_a_jagged_tensor_made_in_forward_is_checked(kind):
    model = Inside(kind)
    if kind == "quantized":
        model = quantize_embeddings(model, torch.qint8, inplace=False)
    exported = rowdelta.export(model, RAW)
    program = rowdelta.load(exported)
    forms = [program, pickle.loads(pickle.dumps(program))]
    if kind != "quantized":
        forms.append(rowdelta.load(exported, rebuild=True))
    for form in forms:
        assert len(checks_in(form)) == (2 if kind == "dense" else 1)
        assert torch.equal(form(*RAW), model(*RAW))
        for start in ([1, 10**7], [-(10**7), 10**7 + 3], [-1, 4], [1, 1]):
            with pytest.raises(rowdelta.ArgumentError, match="made in forward"):
                form(RAW[0], torch.tensor([*start, 1, 0, 2, 1]))


@pytest.mark.device_only
@pytest.mark.parametrize("kind", ["pooled", "permuted", "sequence", "quantized", "filled", "dense"])
def test_on_a_device_a_jagged_tensor_made_in_forward_is_clamped(kind):
    model, raw = Inside(kind), tuple(tensor.to(torch.get_default_device()) for tensor in RAW)
    if kind == "quantized":
        model = quantize_embeddings(model, torch.qint8, inplace=False)
    program = rowdelta.load(rowdelta.export(model, raw))
    assert torch.equal(program(*raw), model(*raw))
    for start in ([1, 10**7], [-(10**7), 10**7 + 3], [-1, 4], [1, 1]):
        assert program(raw[0], torch.tensor([*start, 1, 0, 2, 1])).isnan().all()
        stats = program.tracker.feature_stats(reset=True).values()
        assert any(stat.out_of_range for table in stats for stat in table.values())


@pytest.mark.host_only("a device clamps what only the CPU can read")
def test_a_program_pickled_without_checks_of_lengths_gets_them(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pipelines, "FOR_LOAD", ())
        pickled = pickle.dumps(rowdelta.load(rowdelta.export(Inside("permuted"), RAW)))
    with pytest.raises(rowdelta.ArgumentError, match="negative length"):
        pickle.loads(pickled)(RAW[0], -RAW[1])


class Permuting(Small):
    def forward(self, batch):
        return super().forward(batch.permute([2, 0, 1]))


def test_a_checked_request_is_not_checked_again(programs):
    quantized = quantize_embeddings(Small(), torch.qint8, inplace=False)
    example = (kjt(random_bags(0)),)
    others = [rowdelta.load(rowdelta.export(model, example)) for model in (quantized, Permuting())]
    for program in (*programs[:2], *others):
        assert checks_in(program) == []


def test_lengths_are_clamped_off_the_cpu_without_being_read():
    values, sizes = (tensor.to("meta") for tensor in RAW)
    counts = torch.zeros(1, 2, dtype=torch.int64, device="meta")
    assert in_a_request(
        graph_checks.check_lengths, values, sizes.view(3, 2), None, 3, counts
    ).shape == (
        3,
        2,
    )


@pytest.mark.host_only("a device clamps what only the CPU can read")
def test_clamped_lengths_reach_a_permute_and_are_counted():
    """The path that a GPU takes, on a CPU."""

    def clamp(values, sizes, weights, num_keys, counts):
        return graph_checks._clamp_lengths(values, sizes, counts)

    program = rowdelta.load(rowdelta.export(Inside("permuted"), RAW))
    always_clamp = pipelines.replace_calls({graph_checks.check_lengths: clamp})
    program._runner = program._runner.rewritten([always_clamp])
    for start in ([1, 10**7], [-(10**7), 3], [0, 0]):
        assert program(RAW[0], torch.tensor([*start, 1, 0, 2, 1])).isnan().all()
        stats = program.tracker.feature_stats(reset=True).values()
        assert {stat.out_of_range for table in stats for stat in table.values()} == {1}
