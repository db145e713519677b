"""A branch that a trace has frozen keeps its guard, and a KeyedTensor keeps its key_dim."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torchrec import KeyedTensor
from torchrec.modules.regroup import KTRegroupAsDict

import rowdelta

pytestmark = pytest.mark.host_only("a trace is the same on any device")


class ColdStart(nn.Module):
    def __init__(self, is_cold):
        super().__init__()
        self.items, self.is_cold = nn.Embedding(100, 4), is_cold

    def forward(self, history):
        return torch.ones(4) if self.is_cold(history) else self.items(history).mean(0)


TESTS = {
    "equal": (lambda ids: ids.numel() == 0, [0]),
    "truth": (lambda ids: not ids.shape[0], [0]),
    "reflected": (lambda ids: not 0 < ids.size(0), [0]),  # noqa: SIM300
    "shape": (lambda ids: ids.shape == (0,), [0]),
    "product": (lambda ids: ids.shape[0] * 3 < 1, [0]),
    "short": (lambda ids: ids.shape[0] <= 1, [0, 1]),
    "never": (lambda ids: ids.shape[0] < 0, []),
}


@pytest.mark.filterwarnings("ignore:.*history has a batch of 1")
@pytest.mark.parametrize("shapes", [None, ({0: Dim("ids", min=2)},)], ids=["default", "from 2"])
@pytest.mark.parametrize("name", TESTS)
def test_a_request_that_would_take_the_other_branch_is_refused(name, shapes, tmp_path):
    is_cold, refused = TESTS[name]
    model = ColdStart(is_cold)
    exported = rowdelta.export(model, (torch.arange(3),), dynamic_shapes=shapes)
    rowdelta.save(exported, tmp_path / "model.pt2")
    program = rowdelta.load(tmp_path / "model.pt2")
    for size in range(5):
        if size in refused:
            with pytest.raises(rowdelta.ArgumentError, match=r"for inputs where.*history"):
                program(torch.arange(size))
        else:
            expected = model(torch.arange(size))
            torch.testing.assert_close(program(torch.arange(size)), expected, equal_nan=True)


class ByRow(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.EmbeddingBag(100, 4)

    def forward(self, ids):
        return KeyedTensor(["a", "b"], [2, 2], self.items(ids).T, key_dim=0)


class Regrouped(nn.Module):
    """The KeyedTensor crosses the boundary of a module that can be rebuilt."""

    def __init__(self):
        super().__init__()
        self.rows, self.regroup = ByRow(), KTRegroupAsDict([["b"], ["a"]], ["first", "second"])

    def forward(self, ids):
        return self.regroup([self.rows(ids)])


@pytest.mark.parametrize(("kind", "key"), [(ByRow, "a"), (Regrouped, "first")])
def test_a_keyed_tensor_keeps_its_key_dim(kind, key, tmp_path):
    model, ids = kind(), torch.arange(8).view(4, 2)
    rowdelta.save(rowdelta.export(model, (ids,)), tmp_path / "model.pt2")
    result = rowdelta.load(tmp_path / "model.pt2")(ids)
    assert torch.equal(result[key], model.rows(ids)["b"] if kind is Regrouped else model(ids)[key])
