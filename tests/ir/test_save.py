"""What ``save`` writes, where to, and with how much memory."""

import tracemalloc
import zipfile

import fsspec
import pytest
import torch
from torch import nn

import rowdelta
from rowdelta.ir.pt2 import names, payloads
from tests.support.models.batches import one
from tests.support.models.recommenders import Small, collection
from tests.support.oracles import read, same_state

IDS = [[1, 2, 3], [4, 5, 6]]


class Ragged(nn.Module):
    """Calls an op that returns a list inside a tuple, in a region and outside it."""

    def __init__(self):
        super().__init__()
        self.items, self.ebc = nn.Embedding(10, 4), collection()

    def forward(self, ids, lengths, features):
        fbgemm = torch.ops.fbgemm
        offsets = [fbgemm.asynchronous_complete_cumsum(lengths)]
        rows = fbgemm.dense_to_jagged(self.items(ids), offsets)[0]
        with torch.autocast("cpu", enabled=False):
            for _ in range(2):
                left, right = rows.split(2, 1)
                padded = fbgemm.jagged_to_padded_dense(torch.cat([right, left], 1), offsets, [3])
                rows = fbgemm.dense_to_jagged(padded, offsets)[0]
        return *rows.split(2, 1), self.ebc(features).values()


@pytest.mark.host_only("FBGEMM's jagged ops are for the CPU")
def test_a_graph_whose_names_torch_would_reuse(tmp_path, monkeypatch):
    model, example = Ragged(), (torch.tensor(IDS), torch.tensor([2, 3]), one([1], [2]))
    exported, path = rowdelta.export(model, example), tmp_path / "m.pt2"
    before = str(exported)
    rowdelta.save(exported, path)
    assert str(exported) == before
    rowdelta.save(torch.export.load(path), path)
    for rebuild in (False, True):
        torch.testing.assert_close(rowdelta.load(path, rebuild=rebuild)(*example), model(*example))

    monkeypatch.setattr(names, "safe_names", lambda graph: {})
    with pytest.raises(rowdelta.ExportError, match="could not be loaded again"):
        rowdelta.save(exported, tmp_path / "refused.pt2")
    assert list(tmp_path.iterdir()) == [path]


def test_the_file_holds_no_paths_and_no_source(tmp_path):
    exported = rowdelta.export(Small(), (one([1]),))
    rowdelta.save(exported, tmp_path / "m.pt2")
    data = (tmp_path / "m.pt2").read_bytes()
    assert not any(text in data for text in (b".py", b"self.head(", str(tmp_path).encode()))
    assert any(
        "recommenders.py" in node.meta.get("stack_trace", "") for node in exported.graph.nodes
    )


def test_no_table_is_copied(tmp_path):
    model = nn.Embedding(1 << 18, 32)
    exported = rowdelta.export(model, (torch.tensor(IDS),))
    tracemalloc.start()  # torch's own copies are bytes objects
    rowdelta.save(exported, tmp_path / "m.pt2")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < model.weight.nbytes / 2
    assert same_state(rowdelta.load(tmp_path / "m.pt2"), model)


class Layouts(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(10, 4)
        flat = torch.rand(40)
        self.first, self.second = nn.Parameter(flat[3:7]), nn.Parameter(flat[8:40].view(8, 4).t())
        self.register_buffer("half_precision", torch.rand(4).bfloat16())
        self.register_buffer("flag", torch.tensor(True))
        self.register_buffer("nothing", torch.empty(0, 3))
        self.register_buffer("expanded", torch.rand(1).expand(8), persistent=False)

    def forward(self, ids):
        rows = self.items(ids) * self.first * self.half_precision * self.flag
        return rows @ self.second + self.expanded + self.nothing.sum()


def test_any_layout_and_dtype(tmp_path):
    model, ids = Layouts(), torch.tensor(IDS)
    rowdelta.save(rowdelta.export(model, (ids,)), tmp_path / "m.pt2")
    program = rowdelta.load(tmp_path / "m.pt2")
    assert same_state(program, model) and torch.equal(program(ids), model(ids))


class Top(nn.Sequential):
    def forward(self, x):
        return super().forward(*x.values()).topk(2)


def test_torchs_named_results_are_saved_and_keys_that_would_change_are_refused(tmp_path):
    model, ids = Top(nn.Embedding(10, 4)), torch.tensor(IDS)
    rowdelta.save(rowdelta.export(model, ({"ids": ids},)), tmp_path / "m.pt2")
    answer = rowdelta.load(tmp_path / "m.pt2")({"ids": ids})
    assert torch.equal(answer.indices, model({"ids": ids}).indices)
    with pytest.raises(rowdelta.ExportError, match="not strings or numbers"):
        rowdelta.save(rowdelta.export(model, ({("a", "b"): ids},)), tmp_path / "m.pt2")


def test_marks_are_saved_blank(tmp_path):
    model = Small()
    rowdelta.track(model)
    exported = torch.export.export(model, (one([1]),))
    model(one([7]))
    assert any(marks.any() for marks in exported.constants.values())
    rowdelta.save(exported, tmp_path / "m.pt2")
    with torch.device("cpu"):
        assert not any(m.any() for m in torch.export.load(tmp_path / "m.pt2").constants.values())


def test_a_view_of_a_weight_is_refused(tmp_path):
    model = Layouts()
    model.expanded = model.items.weight.detach().view(-1)[:8]
    with pytest.raises(rowdelta.ExportError, match="'expanded' is a view of 'items"):
        rowdelta.save(rowdelta.export(model, (torch.tensor(IDS),)), tmp_path / "m.pt2")


def test_urls(url, tmp_path, monkeypatch):
    where = f"{url}/model.pt2" if "://" in url else f"file://{tmp_path}/model.pt2"
    for missing in (rowdelta.load, rowdelta.inspect):
        with pytest.raises(rowdelta.FormatError, match=r"model\.pt2.*No such file"):
            missing(where)
    model = Small()
    exported = rowdelta.export(model, (one([1]),))
    rowdelta.save(exported, where)

    def breaks_off(serialized, weights, constants, out):
        out.write(b"half a file")
        raise OSError("the connection broke")

    monkeypatch.setattr(payloads, "fill", breaks_off)
    with pytest.raises(rowdelta.FormatError, match=r"cannot write .* the connection broke"):
        rowdelta.save(exported, where)

    program = rowdelta.load(where)
    assert torch.equal(program(one([3])), model(one([3])))
    assert read(program.tracker)["ebc.embedding_bags.user"] == [3]
    assert rowdelta.inspect(where)["type"] == "program"
    assert rowdelta.accessed_features(where) == rowdelta.accessed_features(model)
    with fsspec.open(where) as stream:
        assert zipfile.ZipFile(stream).testzip() is None
