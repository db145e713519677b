"""A name may be any text, and only what torch would act on makes a file untrusted."""

import json
import zipfile

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection

import rowdelta
from tests.support.models.batches import kjt
from tests.support.models.recommenders import bag

NAMES = [
    "user__enum__id",
    "__enum__",
    "default_factory_module",
    "expr_str",
    "as_expr",
    "a;b(c",
    '"expr_str": "print(1)"',
    '{"type": "cuda", "index": 0}',
    '{"__enum__": true, "fqn": "os:x", "name": "y"}',
    '\\"type\\": \\"unknown\\"',
]
ENUM = {"__enum__": True, "fqn": "module_that_must_not_load:X", "name": "A"}
FACTORY = {"default_factory_module": "module_that_must_not_load"}


class Named(nn.ModuleDict):
    def __init__(self, names):
        super().__init__({n: EmbeddingBagCollection([bag(n, [n])]) for n in names})

    def forward(self, expr_str, as_expr):
        return {name: tables(expr_str).values() * as_expr[name] for name, tables in self.items()}


def inputs(names):
    return kjt({name: [[1], [2, 3]] for name in names}), {name: torch.rand(2, 1) for name in names}


@pytest.mark.slow_on_sim
@pytest.mark.parametrize("rebuild", ["nothing", "collections", "model"])
def test_names_and_settings_are_only_text(rebuild, tmp_path):
    settings = {"names": NAMES, "device": {"type": "cuda", "index": 0}, **ENUM, **FACTORY}
    if rebuild != "collections":
        rowdelta.register_serializer(Named, lambda _: settings, lambda cls, s, _: cls(s["names"]))
    model, args = Named(NAMES), inputs(NAMES)
    rowdelta.save(rowdelta.export(model, args), tmp_path / "model.pt2")
    program = rowdelta.load(tmp_path / "model.pt2", rebuild=rebuild != "nothing")
    torch.testing.assert_close(program(*args), model(*args))
    assert rowdelta.accessed_features(tmp_path / "model.pt2") == rowdelta.accessed_features(model)


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    path = tmp_path_factory.mktemp("archive") / "model.pt2"
    rowdelta.save(rowdelta.export(Named(["a"]), inputs(["a"])), path)
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def written(entries, path):
    with zipfile.ZipFile(path, "w") as file:
        for name, data in entries.items():
            file.writestr(name, data)
    return path


@pytest.mark.slow_on_sim
@pytest.mark.parametrize("place", ["graph", "manifest", "manifest in the graph"])
@pytest.mark.parametrize(
    ("kind", "context"),
    [
        ("builtins.dict", json.dumps([ENUM])),
        ("builtins.dict", json.dumps([ENUM]).replace("_", "\\u005f")),
        ("builtins.dict", json.dumps([ENUM])[:-1]),
        ("collections.defaultdict", FACTORY),
    ],
)
def test_references_to_modules_are_refused(kind, context, place, entries, tmp_path):
    inner = {"type": kind, "context": context, "children_spec": []}
    spec = json.dumps([1, {"type": "builtins.tuple", "context": "null", "children_spec": [inner]}])
    entries = dict(entries)
    model = json.loads(entries["model/models/model.json"])
    described = json.loads(entries.pop("model/extra/rowdelta.json"))
    if place == "graph":
        model["graph_module"]["module_call_graph"][0]["signature"]["out_spec"] = spec
    else:
        described["calls"][0]["in_spec"] = spec
    if place == "manifest":
        entries["model/extra/rowdelta.json"] = json.dumps(described)
    else:
        custom = json.dumps({"rowdelta": json.dumps(described)})
        model["graph_module"]["metadata"]["custom"] = custom
    entries["model/models/model.json"] = json.dumps(model)
    with pytest.raises(rowdelta.FormatError, match="reference to a Python module"):
        rowdelta.load(written(entries, tmp_path / "edited.pt2"), rebuild=True)


def test_a_size_expression_must_be_a_string(entries, tmp_path):
    def in_a_list(found):
        return found | {"expr_str": [found["expr_str"]]} if "expr_str" in found else found

    model = json.loads(entries["model/models/model.json"], object_hook=in_a_list)
    path = written(entries | {"model/models/model.json": json.dumps(model)}, tmp_path / "m.pt2")
    with pytest.raises(rowdelta.FormatError, match="not arithmetic"):
        rowdelta.load(path)


@pytest.mark.parametrize("name", ["version", "other/models/model.json", "model/Models/model.json"])
def test_entries_that_torch_might_read_in_place_of_the_checked_ones(name, entries, tmp_path):
    path = written({name: "{}"} | entries, tmp_path / "m.pt2")
    with pytest.raises(rowdelta.FormatError, match="stray or repeated entries"):
        rowdelta.load(path)


def test_an_input_may_be_called_device(tmp_path):
    class ByDevice(nn.Module):
        def __init__(self):
            super().__init__()
            self.devices = nn.Embedding(5, 4)

        def forward(self, device):
            return self.devices(device)

    model, ids = ByDevice(), torch.tensor([0, 3])
    rowdelta.save(rowdelta.export(model, (ids,)), tmp_path / "m.pt2")
    assert torch.equal(rowdelta.load(tmp_path / "m.pt2")(ids), model(ids))
