"""An error of ``export`` names the module, the line and a way out, and each way out works."""

import inspect

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import rowdelta
from tests.support.models.batches import kjt, random_bags
from tests.support.models.recommenders import collection

pytestmark = [
    pytest.mark.host_only("a trace is the same on any device"),
    pytest.mark.filterwarnings("ignore:.*(recurrent layer|_flat_weights)"),
]
slow = pytest.mark.slow


class Head(nn.Module):
    def __init__(self, function, layer):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, rows, ids):
        return self.function(self.layer, rows, ids)


class Tower(nn.Module):
    """Its head has two names, for which the tracer uses a proxy."""

    def __init__(self, function, layer=None):
        super().__init__()
        self.items = nn.Embedding(20, 4)
        self.heads = nn.ModuleDict({"click": Head(function, layer)})
        self.alias = self.heads["click"]

    def forward(self, ids):
        return self.heads["click"](self.items(ids), ids)


def ids(batch):
    """Padded with zeros."""
    lengths = torch.randint(1, 6, (batch, 1))
    return torch.randint(1, 20, (batch, 5)) * (torch.arange(5) < lengths)


def packed(lstm, rows, ids):
    return lstm(pack_padded_sequence(rows, (ids > 0).sum(1), True, enforce_sorted=False))[1][0][-1]


def padded(lstm, rows, ids):
    output, lengths = lstm(rows)[0], (ids > 0).sum(1)
    return output[torch.arange(output.shape[0]), lengths - 1]


def signed(_, rows, ids):
    return rows if rows.sum() > 0 else -rows


def with_numpy(_, rows, ids):
    return rows * torch.from_numpy(np.sqrt(ids.float().numpy()))[:, :, None]


def unless_empty(_, rows, ids):
    return rows[ids > 0].mean(0) if (ids > 0).sum().item() > 0 else rows.sum((0, 1))


def never_empty(_, rows, ids):
    count = (ids > 0).sum().item()
    torch._check(count > 0)
    return rows[ids > 0].mean(0) if count > 0 else rows.sum((0, 1))


@torch.library.custom_op("test_failures::signed", mutates_args=())
def signed_op(rows: torch.Tensor) -> torch.Tensor:
    return signed(None, rows, None).clone()


signed_op.register_fake(torch.empty_like)


def causal(rows):
    return nn.Transformer.generate_square_subsequent_mask(rows.shape[1])


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)


# What fails, the layer that it needs, a word of the advice, and code that follows the advice.
CASES = {
    "where": (signed, None, "torch.where", lambda _, x, ids: torch.where(x.sum() > 0, x, -x)),
    "packed": (packed, lambda: nn.LSTM(4, 4, batch_first=True), "padded tensor", padded),
    "cond": (
        *(signed, None, "torch.cond"),
        lambda _, x, ids: torch.cond(x.sum() > 0, torch.clone, torch.neg, (x,)),
    ),
    "custom op": (signed, None, "custom_op", lambda _, x, ids: signed_op(x)),
    "check": (unless_empty, None, "torch._check", never_empty),
    "numpy": (with_numpy, None, "torch's ops", lambda _, x, ids: x * ids.sqrt()[:, :, None]),
    "mask": (
        lambda _, x, ids: x[ids > 0].sum(0) / len(x[ids > 0]),
        *(None, "multiply by a mask"),
        lambda _, x, ids: (x * (ids > 0)[:, :, None]).sum((0, 1)) / (ids > 0).sum(),
    ),
    "dict": (
        lambda _, x, ids: x * {1: 2}.get(ids[0].tolist()[0], 1),
        *(None, "torch.where"),
        lambda _, x, ids: x * torch.where(ids[0, 0] == 1, 2, 1),
    ),
    "causal": (
        lambda layer, x, ids: layer(x, causal(x), ids == 0),
        *(encoder, "is_causal=True"),
        lambda layer, x, ids: layer(x, causal(x), ids == 0, is_causal=True),
    ),
}


@pytest.mark.parametrize(
    "name", [n if n in ("where", "packed") else pytest.param(n, marks=slow) for n in CASES]
)
def test_the_error_and_its_way_out(name):
    failing, layer, advice, working = CASES[name]
    model = Tower(failing, layer and layer()).eval()
    with pytest.raises(rowdelta.ExportError) as raised:
        rowdelta.export(model, (ids(4),))
    lines, first = inspect.getsourcelines(failing)
    module = "'heads.click' (Head)" if layer is None else "'heads.click.layer' ("
    for part in (f"Tower in its module {module}", f"{__file__}:{first + len(lines) - 1}", advice):
        assert part in str(raised.value)

    model.alias.function = working
    program = rowdelta.load(rowdelta.export(model, (ids(4),)))
    model.alias.function = failing
    for request in (ids(1), ids(3), ids(7)):
        torch.testing.assert_close(program(request), model(request))


def test_the_eager_model_serves_without_an_export(tmp_path):
    model, request = Tower(signed), ids(3)
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        publisher.publish()
    replica = rowdelta.Replica(Tower(signed), tmp_path)
    replica.sync()
    assert torch.equal(replica(request), model(request))


def test_an_output_of_an_unknown_type():
    class Cache:
        pass

    with pytest.raises(rowdelta.ExportError, match=r"(?s)returns only tensors.*Cache"):
        rowdelta.export(Tower(lambda _, x, ids: (x, Cache())), (ids(4),))


def test_any_other_error_names_its_module_too():
    with pytest.raises(rowdelta.ExportError, match=r"'heads.click.layer' \(Linear\), at .*\nCheck"):
        rowdelta.export(Tower(lambda layer, x, ids: layer(x), nn.Linear(3, 3)), (ids(4),))


class Permuting(nn.Module):
    def __init__(self, order, tests_for_empty=False):
        super().__init__()
        self.ebc, self.order, self.tests_for_empty = collection(), order, tests_for_empty

    def forward(self, features):
        features = features.permute(self.order)
        if self.tests_for_empty and features.values().shape[0] == 0:
            return torch.ones(1)
        return self.ebc(features).values()


def test_a_permuted_batch_may_have_no_ids(tmp_path):
    model = Permuting([2, 0, 1])
    rowdelta.save(rowdelta.export(model, (kjt(random_bags(0)),)), tmp_path / "model.pt2")
    for rebuild in (False, True):
        program = rowdelta.load(tmp_path / "model.pt2", rebuild=rebuild)
        for batch, most in ((1, 0), (3, 0), (5, 2)):
            request = kjt(random_bags(1, batch, most))
            assert torch.equal(program(request), model(request))


def test_unless_the_model_tests_for_that(capsys):
    model = Permuting([2, 0, 1], tests_for_empty=True)
    program = rowdelta.load(rowdelta.export(model, (kjt(random_bags(0)),)))
    request = kjt(random_bags(1))
    assert torch.equal(program(request), model(request))
    with pytest.raises(rowdelta.ArgumentError, match="computes from features is not 0"):
        program(kjt(random_bags(1, most=0)))
    assert not capsys.readouterr().err  # of the first attempt to trace it
