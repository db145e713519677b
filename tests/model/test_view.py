"""A view tells tables from dense state, and looking changes neither the model nor the view."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import rowdelta
from rowdelta.model.storage import access
from rowdelta.model.walk import view_of
from tests.support.models.batches import kjt, one, random_bags, request
from tests.support.models.collisions import Managed
from tests.support.models.recommenders import ITEM, MODELS, TABLES, USER, Small, quantized
from tests.support.oracles import same_state, state, train
from tests.support.sharding import shard


def exported():
    return rowdelta.export(Small(), (kjt(random_bags(0)),))


def tracked():
    rowdelta.track(model := Small())
    return model


FORMS = {
    "eager": Small,
    "tracked": tracked,
    "quantized": lambda: quantized(Small(), torch.qint8),
    "sharded": lambda: shard(Small(), "table_wise"),
    "graph module": lambda: exported().module(),
    "unflattened": lambda: torch.export.unflatten(exported()),
    "loaded": lambda: rowdelta.load(exported()),
    "rebuilt": lambda: rowdelta.load(exported(), rebuild=True),
}


def outline(model):
    """The identity of every module and tensor, and the names of all attributes."""
    return [
        (path, id(module), set(vars(module)), [id(t) for t in module.buffers(recurse=False)])
        for path, module in model.named_modules()
    ]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_has_the_same_names_and_is_left_untouched(form, one_rank, tmp_path):
    model = FORMS[form]()
    before = outline(model)
    view = view_of(model)
    assert view.schema.tables == {USER: (50, 8), ITEM: (50, 8)}
    assert view.schema.dense == {"head.weight": (1, 24), "head.bias": (1,)}
    assert list(rowdelta.accessed_features(model)) == [ITEM, USER]
    rowdelta.tracker_of(model)
    rowdelta.Replica(model, tmp_path)
    assert outline(model) == before and view.replaced() is None


def test_exporting_a_graph_module_leaves_it_its_own_buffers():
    model = torch.export.unflatten(exported())
    before = outline(model)
    rowdelta.export(model, (kjt(random_bags(0)),))
    assert outline(model) == before


@pytest.mark.parametrize("name", MODELS)
def test_each_tensor_of_the_state_dict_is_a_table_or_dense(name):
    model = MODELS[name]()
    view = view_of(model)
    assert {fqn: list(table.spec.features) for fqn, table in view.tables.items()} == TABLES[name]
    names = [*view.dense, *(f"{fqn}.weight" for fqn in view.tables)]
    assert sorted(names) == sorted(model.state_dict())
    model(*request(0)[0])
    assert view.replaced() is None


def test_an_id_map_is_neither():
    view = view_of(Managed())
    assert list(view.schema.id_maps) == list(view.tables) and not view.dense


def test_a_view_cannot_be_changed():
    view = view_of(Small())
    table = view.tables[USER]
    for part, field in [(view, "tables"), (table, "spec"), (table.shards[0], "rows")]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(part, field, None)
    wider = view.with_tables_of(dataclasses.replace(view.schema, tables={"head": (1, 24)}))
    assert wider.schema.tables["head"] == (1, 24) and list(wider.dense) == ["head.bias"]
    assert "head" not in view.schema.tables and "head.weight" in view.dense


def test_a_view_follows_its_tensors():
    view = view_of(model := Small())
    model.half().load_state_dict(other := Small().double().state_dict(), assign=True)
    (rows,) = access.read_rows([(view.tables[USER], np.array([3]))])
    assert torch.equal(rows.values, other[f"{USER}.weight"][[3]])
    assert torch.equal(view.dense["head.bias"](), other["head.bias"])


def test_a_lazy_module_may_get_its_shape_after_the_walk():
    model = Small()
    model.head = nn.LazyLinear(1)
    tracker = rowdelta.track(model)
    model(one([1]))
    assert tracker.get_delta().schema.dense["head.weight"] == (1, 24)


def test_a_refused_commit_leaves_a_replicas_view_as_it_was(tmp_path):
    def publish(model):
        with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
            publisher.publish()
            train(model["a"], torch.optim.SGD(model.parameters(), 0.1), torch.tensor([1]))
            publisher.publish()
        return state(model)

    def ours():
        return nn.ModuleDict({"a": nn.Embedding(9, 4), "b": nn.Linear(4, 9)})

    replica = rowdelta.Replica(ours(), tmp_path)
    publish(nn.ModuleDict({"a": nn.Embedding(9, 4), "b": nn.Embedding(9, 4)}))
    with pytest.raises(rowdelta.DeltaError, match="another model"):
        replica.sync()
    published = publish(ours())
    assert replica.sync() == 4 and same_state(replica.target, published)
