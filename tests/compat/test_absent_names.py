"""A private name that a new TorchRec or torch has dropped raises, and never changes an answer."""

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection

import rowdelta
from rowdelta._compat import torch_export
from tests.support.models.batches import kjt, one, random_bags, request
from tests.support.models.collisions import MAP, Managed, features, hashed
from tests.support.models.recommenders import Processed, Small, collection
from tests.support.sharding import shard


def rename(module, name):
    """As a new release might."""
    for store in (vars(module), module._modules, module._buffers, module._parameters):
        if name in store:
            store[f"{name}_renamed"] = store.pop(name)
            return
    raise AssertionError(f"{name} is already absent")


def test_weights_are_asked_for_through_the_public_accessor(monkeypatch):
    model = nn.Sequential(collection(is_weighted=True))
    batch = kjt(random_bags(0), weighted=True)
    expected = model(batch).values()
    rename(model[0], "_is_weighted")
    monkeypatch.setattr(EmbeddingBagCollection, "is_weighted", lambda m: m._is_weighted_renamed)
    assert torch.equal(rowdelta.load(rowdelta.export(model, (batch,)))(batch).values(), expected)


@pytest.mark.parametrize("name", ["_is_weighted", "_env", "_lookups", "_table_name_to_config"])
def test_of_a_sharded_collection(name, one_rank):
    model = shard(Small(), "table_wise")
    rename(model.module.ebc, name)
    with pytest.raises(rowdelta.InstallError, match=f"has no '{name}'"):
        rowdelta.track(model)


@pytest.mark.parametrize(
    ("make", "path", "name"),
    [
        (Managed, "mc", "_embedding_module"),
        (Managed, "mc", "_managed_collision_collection"),
        (Managed, "mc._managed_collision_collection", "_managed_collision_modules"),
        (Managed, MAP, "_mch_sorted_raw_ids"),
        (Managed, MAP, "_mch_remapped_ids_mapping"),
        (lambda: Managed(hashed()), MAP, "_hash_zch_identities"),
    ],
)
def test_of_an_id_map(make, path, name):
    rename((model := make()).get_submodule(path), name)
    with pytest.raises(rowdelta.InstallError, match=f"has no '{name}'"):
        rowdelta.track(model)


@pytest.mark.parametrize(
    ("make", "inputs", "path", "name"),
    [
        (Small, (one([1]),), "ebc", "_embedding_names"),
        (Processed, request(0)[0], "regroup", "_emb_dtype"),
        (Managed, (features([1]),), "mc", "_return_remapped_features"),
        (Managed, (features([1]),), MAP, "_input_hash_func"),
        (lambda: Managed(hashed()), (features([1]),), MAP, "_disable_fallback"),
        (lambda: Managed(hashed()), (features([1]),), MAP, "_eviction_module"),
    ],
)
def test_at_export(make, inputs, path, name):
    rename((model := make()).get_submodule(path), name)
    with pytest.raises(rowdelta.InstallError, match=f"has no '{name}'"):
        rowdelta.export(model, inputs)


def test_a_name_that_is_written_must_exist_too():
    class Renamed:
        constants = property(lambda self: {})

    with pytest.raises(rowdelta.InstallError, match="has no '_constants'"):
        torch_export.with_parts(Renamed(), constants={})
