"""Programs for batches in which each feature has its own batch size."""

import functools
import pickle
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor, PoolingType
from torchrec.datasets.utils import Batch
from torchrec.inference.modules import quantize_embeddings

import rowdelta
from rowdelta.ops import strides
from tests.support.devices.costs import costs
from tests.support.models import collisions
from tests.support.models.batches import FEATURES, kjt, random_bags
from tests.support.models.recommenders import SMALL_TABLES, Processed, Small, bag, sequence
from tests.support.oracles import looked_up, read


def varied(seed, sizes=(3, 1, 2), batch=4, keys=FEATURES, rows=None, ranks=1, **form):
    """A batch and its bags. ``rows`` are the inverse indices' keys; ``batch=None`` has none."""
    rng, size_of = random.Random(seed), dict(zip(keys, sizes, strict=True))
    bags = {key: random_bags(rng.random(), size_of[key], features=[key])[key] for key in keys}
    plain, inverse = kjt(bags, weighted=True, **form), None
    if batch is not None:
        rows = list(rows or keys)
        indices = [[rng.randrange(size_of.get(key, 9)) for _ in range(batch)] for key in rows]
        inverse = rows, torch.tensor(indices, dtype=form.get("dtype", torch.int64))
    features = KeyedJaggedTensor(
        list(keys),
        plain.values(),
        plain.weights(),
        plain.lengths_or_none(),
        plain.offsets_or_none(),
        stride_per_key_per_rank=[[size - ranks + 1] + [1] * (ranks - 1) for size in sizes],
        inverse_indices=inverse,
    )
    return features, bags


def uniform(seed, batch=3):
    bags = random_bags(seed, batch)
    return kjt(bags, weighted=True), bags


REQUESTS = [
    functools.partial(varied, 1),
    functools.partial(varied, 2, (1, 7, 4), 9),
    functools.partial(varied, 3, (1, 1, 1), 1),
    functools.partial(varied, 4, (5, 2, 6), 2, offsets=True, dtype=torch.int32),
    functools.partial(varied, 5, rows=["history", "other", "user", "item"], ranks=2),
    functools.partial(varied, 6, (2, 5, 3, 1), 6, ["history", "x", "item", "user"], FEATURES),
    functools.partial(varied, 7, (2, 2, 2), None),
    functools.partial(uniform, 8),
]


def assert_serves(program, model, requests=REQUESTS, tables=None):
    for make in requests:
        features, bags = make()
        torch.testing.assert_close(program(features), model(make()[0]), rtol=0, atol=0)
        if tables is not None:
            assert read(program.tracker) == looked_up(tables, bags)


def loaded_forms(model, example):
    exported = rowdelta.export(model, (example,))
    return [rowdelta.load(exported), rowdelta.load(exported, rebuild=True)]


class Mixed(nn.Module):
    """Pools in each way, from shared tables of several widths, and reads a sequence."""

    def __init__(self):
        super().__init__()
        mean = bag("mean", ["user", "item"], dim=12, pooling=PoolingType.MEAN)
        self.ebc = EmbeddingBagCollection([bag("sum", ["item", "history"]), mean])
        self.weighted = EmbeddingBagCollection([bag("t", ["user"], dim=3)], is_weighted=True)
        self.ec = EmbeddingCollection([sequence("t", ["history"])])

    def forward(self, features):
        history = self.ec(features)["history"]
        pooled = torch.cat([self.ebc(features).values(), self.weighted(features).values()], 1)
        return pooled, history.values(), history.lengths().long()


MIXED_TABLES = {
    "ebc.embedding_bags.sum": ["item", "history"],
    "ebc.embedding_bags.mean": ["user", "item"],
    "weighted.embedding_bags.t": ["user"],
    "ec.embeddings.t": ["history"],
}


class ByKeyword(Small):
    def forward(self, features):
        return self.head(self.ebc(features=features).values())


@pytest.fixture(scope="module")
def small():
    model = ByKeyword()
    root = rowdelta.load(rowdelta.export(model.ebc, (varied(0)[0],)), rebuild=True)
    return model, *loaded_forms(model, varied(0)[0]), root


def test_every_form_of_a_program_serves_every_request(tmp_path):
    model = Mixed()
    exported = rowdelta.export(model, (varied(0, rows=FEATURES[::-1])[0],))
    rowdelta.save(exported, tmp_path / "m.pt2")
    program = rowdelta.load(tmp_path / "m.pt2")
    rebuilt = rowdelta.load(tmp_path / "m.pt2", rebuild=True)
    for form in (program, rebuilt, pickle.loads(pickle.dumps(program))):
        assert_serves(form, model, tables=MIXED_TABLES)


@pytest.mark.slow_on_sim
def test_a_program_can_be_exported_again(small):
    model, program, *_ = small
    again = rowdelta.load(rowdelta.export(program, (REQUESTS[5]()[0],)))
    assert_serves(again, model, REQUESTS[5:6], SMALL_TABLES)


@pytest.mark.host_only("FBGEMM has no backward for the eager model on a simulated device")
def test_gradients_equal_the_eager_models(small):
    model, program, *_ = small
    for form in (model, program):
        form(REQUESTS[1]()[0]).square().sum().backward()
    for name, weight in model.named_parameters():
        assert weight.grad.any()
        torch.testing.assert_close(program.get_parameter(name).grad, weight.grad)


def test_a_rebuilt_program_still_serves_them_once_quantized(small):
    model, _, rebuilt, _ = small
    quantized = quantize_embeddings(rebuilt, torch.qint8, inplace=False)
    for make in REQUESTS:
        torch.testing.assert_close(quantized(make()[0]), model(make()[0]), atol=0.01, rtol=0)
    with pytest.raises(rowdelta.ExportError, match="ignores per-feature batch sizes"):
        rowdelta.export(quantize_embeddings(model, torch.qint8, inplace=False), (varied(0)[0],))


class Sequences(nn.Module):
    """Pools the user and the item, which leaves the history free to have any batch size."""

    def __init__(self):
        super().__init__()
        self.ebc = EmbeddingBagCollection([bag("t", ["user", "item"])])
        self.ec = EmbeddingCollection([sequence("t", ["history"])])

    def forward(self, features):
        return self.ebc(features).values(), self.ec(features)["history"].values()


@pytest.mark.parametrize("batch", [None, 4])
def test_only_pooled_features_need_inverse_indices(batch):
    requests = [functools.partial(varied, 1, (3, 3, 7), None), functools.partial(uniform, 2)]
    if batch is not None:
        requests.append(functools.partial(varied, 3, rows=["item", "user"]))
    model = Sequences()
    for program in loaded_forms(model, varied(0, (2, 2, 5), batch, rows=["item", "user"])[0]):
        assert_serves(program, model, requests)
        with pytest.raises(rowdelta.ArgumentError, match="needs inverse_indices"):
            program(varied(4, batch=None)[0])


def test_a_program_exported_without_them_says_so():
    model = Small()
    for program in loaded_forms(model, uniform(0)[0]):
        assert_serves(program, model, REQUESTS[6:], SMALL_TABLES)
        for request in (varied(1), varied(1, batch=None), varied(1, (2, 2, 2))):
            with pytest.raises(rowdelta.ArgumentError, match="export it with an example that has"):
                program(request[0])


def test_managed_collision():
    model, keys = collisions.Managed(), ["item", "history"]
    for _ in range(4):
        model(collisions.features(list(range(20))))
    tracker = rowdelta.track(model.eval())
    for program in loaded_forms(model, varied(0, (2, 3), keys=keys)[0]):
        features, _ = varied(1, (6, 4), 7, keys, keys[::-1])
        assert torch.equal(program(features), model(features))
        rows = read(tracker)
        assert read(program.tracker) == rows and len(rows[collisions.TABLE]) > 1


def test_feature_processors():
    """TorchRec's drop the inverse indices, so the features must have one batch size."""
    model = Processed().fp
    for program in loaded_forms(nn.Sequential(model), varied(0, (2, 2, 2))[0]):
        features, _ = varied(1, (5, 5, 5))
        assert torch.equal(program(features).values(), model(features).values())


class Nested(Small):
    def forward(self, inputs):
        batch = inputs["batch"]
        return super().forward(batch.sparse_features) * batch.dense_features


def test_inside_a_batch_inside_a_dict():
    def inputs(features):
        dense = torch.arange(features.stride() * 2.0).view(-1, 2)
        return {"batch": Batch(dense, features, dense[:, 0].clone())}

    example = inputs(varied(0)[0])
    model = Nested()
    for program in loaded_forms(model, example):
        for make in REQUESTS:
            assert torch.equal(program(inputs(make()[0])), model(inputs(make()[0])))


class Inside(Small):
    """Makes the batch itself, and permutes it without permuting the inverse indices."""

    def forward(self, tensors):
        values, lengths, sizes, inverse = tensors
        made = KeyedJaggedTensor(FEATURES, values, lengths=lengths, stride_per_key_per_rank=sizes)
        order = [2, 0, 1]
        moved = made.permute(order)
        features = KeyedJaggedTensor(
            moved.keys(),
            moved.values(),
            lengths=moved.lengths(),
            stride_per_key_per_rank=sizes[order],
            inverse_indices=(FEATURES, inverse),
        )
        return super().forward(features)


def flat(features):
    sizes = torch.tensor(features.stride_per_key_per_rank(), device="cpu")
    return [features.values(), features.lengths(), sizes, features.inverse_indices()[1]]


def refuses_or_counts(program, request, message):
    """As a CPU does, and as another device does."""
    is_on_device = torch.get_default_device().type != "cpu"
    program.tracker.feature_stats(reset=True)
    try:
        program(request)
    except rowdelta.ArgumentError as error:
        return message in str(error) or (is_on_device and "do not fit its values" in str(error))
    stats = program.tracker.feature_stats().values()
    is_counted = any(stat.out_of_range for table in stats for stat in table.values())
    return is_counted and is_on_device


def test_made_and_permuted_in_forward():
    model = Inside()
    with pytest.warns(rowdelta.RowDeltaWarning, match="froze dimension 0"):  # the number of keys
        forms = loaded_forms(model, flat(varied(0)[0]))
    for loaded in forms:
        program = pickle.loads(pickle.dumps(loaded))
        features, bags = REQUESTS[1]()
        assert torch.equal(program(flat(features)), model(flat(features)))
        assert read(program.tracker) == looked_up(SMALL_TABLES, bags)
        *good, inverse = flat(features)
        assert refuses_or_counts(program, [*good, inverse + 1], "inverse_indices hold")


GOOD = {
    "lengths": [1, 1, 0, 2],
    "stride_per_key_per_rank": [[2], [1], [1]],
    "rows": FEATURES,
    "indices": [[0, 1], [0, 0], [0, 0]],
}
MALFORMED = [
    ({"stride_per_key_per_rank": [[2], [1], [2]]}, "4 bags, but strides for 5"),
    ({"stride_per_key_per_rank": [[4], [-1], [1]]}, "negative stride"),
    ({"stride_per_key_per_rank": [[2], [2]]}, "a row for each of 3 keys"),
    ({"stride_per_key_per_rank": [2, 1, 1]}, "must have 2 dimensions"),
    ({"stride_per_key_per_rank": [[2], [2], [0]]}, "but 0 bags for the key 'history'"),
    ({"stride_per_key": [1, 2, 1]}, "wrong stride_per_key"),
    ({"length_per_key": [2, 2, 2]}, "wrong length_per_key"),
    ({"lengths": [1, 1, -1, 3]}, "negative length"),
    (
        {"indices": [[0, 1], [0, 1], [0, 0]]},
        "1 bags for the key 'item', but inverse_indices hold 1",
    ),
    ({"indices": [[0, -1], [0, 0], [0, 0]]}, "inverse_indices hold -1"),
    ({"indices": [[0, 2**62], [0, 0], [0, 0]]}, "inverse_indices hold"),
    ({"indices": [[0.0, 1], [0, 0], [0, 0]]}, "int32 or int64"),
    ({"indices": [0, 0, 0]}, "must have 2 dimensions"),
    ({"indices": [[0, 1], [0, 0]]}, "a row for each of 3 keys"),
    ({"indices": [[], [], []]}, "for 0 examples"),
    ({"rows": ["user", "item", "other"]}, "lacks the features ['history']"),
    ({"rows": ["user", "item", "item"]}, "more than once"),
    ({"rows": None}, "needs inverse_indices"),
    ({"keys": ["user", "item", "other"]}, "lacks the features ['history']"),
]


def spelled(keys=FEATURES, **change):
    fields = GOOD | change
    rows, indices = fields.pop("rows"), torch.tensor(fields.pop("indices"))
    fields["lengths"] = torch.tensor(fields["lengths"])
    inverse = None if rows is None else (rows, indices)
    return KeyedJaggedTensor(
        keys, torch.arange(4), torch.ones(4), inverse_indices=inverse, **fields
    )


@pytest.mark.parametrize(("change", "message"), MALFORMED)
def test_each_fault_is_named_or_counted(change, message, small):
    for program in small[1:]:
        assert not refuses_or_counts(program, spelled(), "")
        assert refuses_or_counts(program, spelled(**change), message)


@pytest.mark.host_only("the lowerings check on a CPU only")
def test_the_ops_agree_with_their_fakes_and_lowerings():
    _, lengths, sizes, inverse = flat(REQUESTS[1]()[0])
    for op, lower, args in [
        (strides.pad_op, strides.lower_pad, (lengths, sizes, 3)),
        (strides.example_op, strides.lower_example, (lengths, sizes, inverse, [2, 0, 2], 3)),
        (strides.example_op, strides.lower_example, (lengths, sizes, None, [1, 1], 3)),
        (strides.example_op, strides.lower_example, (lengths, None, inverse % 4, [1], 3)),
    ]:
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))
        assert torch.equal(op(*args), lower(*args))
        assert str(op._schema) in (Path(__file__).parents[3] / "ir" / "ops.md").read_text()


@pytest.mark.device_only
def test_they_add_no_sync(device):
    spent = []
    for make in (uniform, varied):
        program, (features, _) = rowdelta.load(rowdelta.export(Small(), make(0)[:1])), make(1)
        program(make(1)[0])
        with costs(device) as cost:
            program(features)
        spent.append(cost.syncs)
    assert spent[0] == spent[1]
