"""A request whose sizes do not fit gets an error that speaks of its inputs."""

import re
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim
from torchrec import JaggedTensor

import rowdelta
from rowdelta.serve.core.model import InferenceModel
from rowdelta.serve.errors import RequestError
from tests.support.models.batches import kjt, random_bags
from tests.support.models.inference_requests import dense
from tests.support.models.recommenders import collection
from tests.support.serving import infer

pytestmark = pytest.mark.host_only("sizes are compared on the host")


def sparse(batch):
    return kjt(random_bags(batch, batch))


def seq(batch):
    return JaggedTensor(torch.arange(2 * batch), lengths=torch.full((batch,), 2))


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.ebc = collection()

    def forward(self, sparse, seq, x):
        return torch.cat([self.ebc(sparse).values(), seq.lengths()[:, None], x["dense"]], dim=1)


def joined(first, second, third):
    return sparse(first), seq(second), {"dense": torch.rand(third, 2)}


def refusal(program, *args, **kwargs):
    with pytest.raises(rowdelta.ArgumentError) as raised:
        program(*args, **kwargs)
    assert not re.search(r"size\(\)|//|L\[|\b[su]\d+\b", str(raised.value))
    return str(raised.value)


def check_batches(program):
    assert set(refusal(program, *joined(4, 3, 4)).split(" but ")) == {
        "seq has a batch of 3",
        "sparse has a batch of 4",
    }
    assert "x['dense'] has a batch of 5" in refusal(program, *joined(2, 2, 5)).split(" but ")


def test_batches_that_differ(tmp_path):
    model = Joined()
    exported = rowdelta.export(model, joined(4, 4, 4))
    with rowdelta.Publisher(rowdelta.track(model), tmp_path, program=exported) as publisher:
        publisher.publish()
    replica = rowdelta.Replica.open(tmp_path)
    check_batches(replica)

    tensors = {"x.dense": torch.rand(4, 2)}
    for name, bags in (sparse(4).to_dict() | {"seq": seq(3)}).items():
        tensors |= {f"{name}.values": bags.values(), f"{name}.lengths": bags.lengths()}
    with pytest.raises(RequestError, match="seq has a batch of 3"):
        infer(InferenceModel(replica, False), [dense(*each) for each in tensors.items()])


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.items, self.function = nn.Embedding(10, 4), function

    def forward(self, ids, other):
        return self.function(self.items(ids), other)


def ones(*shape):
    return torch.ones(shape, dtype=torch.int64)


def split_by(rows, other):
    return rows.split(other[0].tolist())[0]


def at_most_three(rows, other):
    count = other.max().item()
    torch._check(count <= 3)
    return rows * count


EXPORTED = "the program was exported for"
CASES = {
    "later dimension": (
        (lambda rows, other: rows + other[:, :, None], None),
        (ones(4, 2), ones(4, 3)),
        "ids has size 2 in dimension 1 but other has size 3 in dimension 1",
    ),
    "multiple": (
        (lambda rows, other: rows.sum(1).view(-1, 2, 4), None),
        (ones(5, 2), ones(4, 2)),
        f"ids has a batch of 5, but {EXPORTED} inputs where the batch of ids is a multiple of 2",
    ),
    "slice": (
        (lambda rows, other: rows + torch.ones(6, 4)[: rows.shape[1]], None),
        (ones(4, 9), ones(4, 2)),
        f"ids has size 9 in dimension 1, but {EXPORTED} inputs where dimension 1 of ids is at "
        "most 6",
    ),
    "range": (
        (lambda rows, other: rows, ({0: Dim("batch", min=3, max=8)}, None)),
        (ones(9, 2), ones(4, 2)),
        f"ids has a batch of 9, but {EXPORTED} 3 to 8",
    ),
    "one Dim twice": (
        (lambda rows, other: rows.sum() + other.sum(), ({0: Dim("batch")},) * 2),
        (ones(3, 2), ones(4, 2)),
        "ids has a batch of 3 but other has a batch of 4",
    ),
    "sum of values": (
        (split_by, None),
        (ones(4, 2), ones(4, 2)),
        f"{EXPORTED} inputs where a number that the model computes from other is the batch of ids",
    ),
    "value": (
        (at_most_three, None),
        (ones(4, 2), 4 * ones(4, 2)),
        f"{EXPORTED} inputs where a number that the model computes from other is at most 3",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_condition(name):
    (function, shapes), request, message = CASES[name]
    if name == "slice" and torch.__version__ < "2.13":  # it records a range there
        message = f"ids has size 9 in dimension 1, but {EXPORTED} 0 to 6"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rowdelta.RowDeltaWarning)
        exported = rowdelta.export(Applying(function), (ones(4, 2), 2 * ones(4, 2)), None, shapes)
    said = refusal(rowdelta.load(exported), *request)
    assert sorted(said.split(" but ")) == sorted(message.split(" but "))


def test_a_frozen_batch_of_features():
    class Frozen(Joined):
        def forward(self, sparse):
            return self.ebc(sparse).values() / int(sparse.stride())

    with pytest.warns(rowdelta.RowDeltaWarning):
        program = rowdelta.load(rowdelta.export(Frozen(), (sparse(4),)))
    assert re.fullmatch(f"sparse has a batch of 5, but {EXPORTED}.* 4", refusal(program, sparse(5)))


@pytest.mark.slow
def test_in_a_compiled_package(tmp_path):
    class Checking(Joined):
        def forward(self, **given):
            rows = super().forward(given["sparse"], given["seq"], given["x"])
            rows = rows if rows.shape[0] == 1 else rows.expand(rows.shape[0], -1)
            return at_most_three(rows, given["the count"])

    def request(*batches, count=2):
        given = dict(zip(["sparse", "seq", "x"], joined(*batches), strict=True))
        return given | {"the count": torch.tensor([count, 0])}

    model, path = Checking(), tmp_path / "model.pt2"
    rowdelta.aot_compile(model, (), path, request(4, 4, 4), entry_points=False)
    program = rowdelta.aot_load(path)
    for given in (request(1, 1, 1), request(6, 6, 6)):
        torch.testing.assert_close(program(**given), model(**given))
    assert "seq has a batch of 3" in refusal(program, **request(4, 3, 4))
    assert "the count" in refusal(program, **request(4, 4, 4, count=4))
