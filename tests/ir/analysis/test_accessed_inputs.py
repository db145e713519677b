"""Which inputs reach which table. The oracle is what changes when one input does."""

import json

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor

import rowdelta
from rowdelta.cli.main import main
from tests.support.models import collisions
from tests.support.models.batches import kjt, request
from tests.support.models.recommenders import MODELS, TABLES, bag, sequence
from tests.support.oracles import read

pytestmark = pytest.mark.host_only("a graph is the same on any device")


class Clicks(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items, self.places, self.crosses, self.idle, self.shifted = (
            nn.Embedding(100, 4) for _ in range(6)
        )
        self.tags = nn.EmbeddingBag(100, 4)

    def forward(self, user, x):
        history = x["history"]
        places = torch.arange(history.shape[1]).expand_as(history)
        with torch.no_grad():
            crossed = self.crosses((user * 7 + x["item"]) % 100)
        padded = torch.zeros_like(history)
        padded[:, 1:] = x["older"][:, :-1]
        rows = self.items(history) + self.places(places) + self.shifted(padded)
        rows = rows.sum(1) + self.users(user) + self.items(x["item"]) + self.tags(x["tags"])
        return (rows + crossed) * x["age"] + torch.zeros_like(x["sized"])


def clicks(changed=None):
    shapes = {"user": [3], "item": [3], "history": [3, 5], "older": [3, 5], "tags": [3, 2]}
    shapes |= {"age": [3, 4], "sized": [3, 4], "label": [3]}
    x = {
        name: torch.full(shape, number + 1 + 20 * (name == changed))
        for number, (name, shape) in enumerate(shapes.items())
    }
    return x.pop("user"), x


def test_plain_tables(tmp_path, capsys):
    model = Clicks()
    exported = rowdelta.export(model, clicks())
    tracker = rowdelta.track(model)
    output, rows = model(*clicks()), read(tracker)
    expected = rowdelta.AccessedInputs({fqn: [] for fqn in rows}, [])
    for key in ["user", *clicks()[1]]:
        name = "user" if key == "user" else f"x[{key!r}]"
        if torch.equal(model(*clicks(key)), output):
            expected.unread.append(name)
        for fqn, ids in read(tracker).items():
            if ids != rows[fqn]:
                expected.tables[fqn].append(name)
    assert expected.tables["items"] == ["x['item']", "x['history']"]
    assert expected.unread == ["x['sized']", "x['label']"]

    path = tmp_path / "m.pt2"
    rowdelta.save(exported, path)
    for source in (exported, path, rowdelta.load(path)):
        assert rowdelta.accessed_inputs(source) == expected
    assert rowdelta.accessed_features(path)["items"][0].feature_names == ["items"]
    main(["inspect", str(path), "--json"])
    assert json.loads(capsys.readouterr().out)["inputs"] == vars(expected)
    main(["inspect", str(path)])
    printed = capsys.readouterr().out
    assert "x['item'], x['history']" in printed and "unread inputs: x['sized'], x" in printed
    with pytest.raises(rowdelta.ArgumentError, match="no graph to follow"):
        rowdelta.accessed_inputs(model)


class Keyed(nn.Module):
    def __init__(self):
        super().__init__()
        self.ebc = EmbeddingBagCollection([bag("t", ["a", "b"])])
        self.ec = EmbeddingCollection([sequence("t", ["c"])])
        self.made = EmbeddingBagCollection([bag("p", ["p"]), bag("q", ["q"])])
        self.plain = nn.Embedding(50, 8)

    def forward(self, k, p, q):
        ids = torch.cat([p, q])
        made = self.made(KeyedJaggedTensor(["p", "q"], ids, lengths=torch.ones_like(ids)))
        pooled, rows = self.ebc(k).values(), self.ec(k)["c"].values()
        return pooled, rows, made.values(), self.plain(k["d"].values()), k["e"].lengths()


def test_each_feature_of_a_batch_is_an_input():
    batch = kjt({name: [[1], [2, 3]] for name in "zabcde"})
    exported = rowdelta.export(Keyed(), (batch, torch.tensor([1, 2]), torch.tensor([3, 4])))
    assert rowdelta.accessed_inputs(exported) == rowdelta.AccessedInputs(
        {
            "ebc.embedding_bags.t": ["k['a']", "k['b']"],
            "ec.embeddings.t": ["k['c']"],
            "made.embedding_bags.p": ["p"],
            "made.embedding_bags.q": ["q"],
            "plain": ["k['d']"],
        },
        ["k['z']"],
    )


class Indirect(nn.Module):
    def __init__(self):
        super().__init__()
        self.renamed = EmbeddingBagCollection([bag("a", ["a"]), bag("b", ["b"])])
        self.permuted = EmbeddingBagCollection([bag("c", ["c"])])
        self.graph, self.halved = nn.Embedding(9, 4), nn.Embedding(9, 4)

    def forward(self, k, p, q):
        renamed = self.renamed(KeyedJaggedTensor.from_jt_dict({"a": k["b"], "b": k["c"]}))
        half = torch.cat([p[:, 0], q.flatten()]).view(2, -1)[0]
        rows = nn.functional.normalize(self.graph.weight)[p], self.halved(half)
        return renamed.values(), self.permuted(k.permute([2, 0])).values(), rows


def test_features_that_move_and_tables_that_are_read_whole():
    batch = kjt({name: [[1], [2, 3]] for name in "abc"})
    p, q = torch.ones(2, 2, dtype=torch.int64), torch.ones(2, 3, dtype=torch.int64)
    with pytest.warns(rowdelta.RowDeltaWarning, match="froze"):  # from_jt_dict calls len()
        exported = rowdelta.export(Indirect(), (batch, p, q))
    assert rowdelta.accessed_inputs(exported).tables == {
        "renamed.embedding_bags.a": ["k['b']"],
        "renamed.embedding_bags.b": ["k['c']"],
        "permuted.embedding_bags.c": ["k['c']"],
        "graph": ["p"],
        "halved": ["p", "q"],
    }


@pytest.mark.parametrize("name", ["sequence", "processed"])
def test_each_table_has_only_its_own_features(name):
    inputs = rowdelta.accessed_inputs(rowdelta.export(MODELS[name](), request(0)[0]))
    assert {fqn: sorted(names) for fqn, names in inputs.tables.items()} == {
        fqn: sorted(f"features[{key!r}]" for key in keys) for fqn, keys in TABLES[name].items()
    }


def test_through_managed_collision_and_for_a_file_that_records_none(tmp_path):
    model, batch = collisions.Managed().eval(), collisions.features([1, 2])
    expected = {collisions.TABLE: ["features['item']", "features['history']"]}
    assert rowdelta.accessed_inputs(rowdelta.export(model, (batch,))).tables == expected

    model = nn.Sequential(nn.Embedding(5, 2))
    rowdelta.track(model)
    plain = torch.export.export(model, (torch.tensor([1, 2]),)).run_decompositions({})
    torch.export.save(plain, tmp_path / "m.pt2")
    assert rowdelta.inspect(tmp_path / "m.pt2")["inputs"] is None
    assert rowdelta.accessed_inputs(tmp_path / "m.pt2").tables == {"0": ["input"]}
