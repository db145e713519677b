"""How programs of every shape are named and called, without a socket."""

import contextlib
import dataclasses

import pytest
import torch
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

import rowdelta
from rowdelta.serve.core.model import InferenceModel
from rowdelta.serve.errors import RequestError
from tests.support.models import collisions
from tests.support.models.batches import DIM, FEATURES, ROWS, kjt, random_bags, request
from tests.support.models.inference_requests import dense, entry, sparse
from tests.support.models.recommenders import MODELS, Small, collection, quantized
from tests.support.models.trainer import Trainer
from tests.support.serving import LIMITS, infer, inference_model, read


def described(served, kind):
    metadata = served.current_signature().metadata
    return {each["name"]: (each["datatype"], each["shape"]) for each in metadata[kind]}


@pytest.mark.parametrize("name", ["dlrm", "sequence"])
def test_features_are_matched_by_name(name, tmp_path):
    model = MODELS[name]()
    served = inference_model(model, request(0)[0], tmp_path)
    first, *others = described(served, "inputs").items()
    assert first[1] == ("FP32", [-1, 2]) and described(served, "outputs") == {
        "output": ("FP32", [-1, 1])
    }
    assert dict(others) == {
        f"{feature}.{part}": ("INT64", [-1])
        for feature in FEATURES
        for part in ("values", "lengths")
    }
    for seed, shape in enumerate([(4, 3), (1, 1), (2, 0)]):
        (numbers, features), bags = request(seed, *shape)
        inputs = [*sparse(bags | {"not yet read": [[1]]})[::-1], dense(first[0], numbers)]
        torch.testing.assert_close(infer(served, inputs)["output"], model(numbers, features))


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.ebc, self.weighted = collection(), collection(is_weighted=True)
        self.words = nn.Embedding(ROWS, DIM)

    def forward(self, batch, candidates, mode):
        tags = self.words(batch["tags"].values()).sum(0) * batch["tags"].lengths().sum()
        scores = self.weighted(candidates).values() * batch["scales"][1]
        return {"pooled": self.ebc(batch["seen"]), "é": (scores, tags), mode: None}


def test_nested_arguments_and_results_are_named_by_their_paths(tmp_path):
    def arguments(seed):
        tags = JaggedTensor(torch.tensor([seed, 4, 5]), lengths=torch.tensor([1, 2]))
        batch = {"seen": kjt(random_bags(seed)), "tags": tags, "scales": (None, torch.rand(4, 1))}
        return batch, kjt(random_bags(seed + 1), torch.int32, weighted=True, offsets=True), "fast"

    model = Nested()
    served = inference_model(model, arguments(0), tmp_path)
    batch, candidates, mode = arguments(7)
    inputs = [
        *sparse(random_bags(7), "batch.seen."),
        *sparse({"batch.tags": [[7], [4, 5]]}),
        dense("batch.scales.1", batch["scales"][1]),
        *sparse(random_bags(8), "candidates."),
        *(dense(f"candidates.{name}.weights", candidates[name].weights()) for name in FEATURES),
    ]
    assert described(served, "inputs").keys() == {given["name"] for given in inputs}
    assert described(served, "inputs")["candidates.user.lengths"] == ("INT32", [-1])
    result = model(batch, candidates, mode)
    expected = {f"pooled.{name}": result["pooled"][name] for name in FEATURES}
    expected |= {"é.0": result["é"][0], "é.1": result["é"][1]}
    torch.testing.assert_close(infer(served, inputs), expected)
    assert described(served, "outputs")["pooled.item"] == ("FP32", [-1, DIM])

    inputs[-1] = entry("candidates.history.weights", [1.0] * 99, "FP32")
    with pytest.raises(RequestError, match=r"'candidates\.history\.weights' must be as long"):
        infer(served, inputs)


def test_features_with_batch_sizes_of_their_own(tmp_path):
    bags = {"user": [[3]], "item": [[1], [2, 4], []], "history": [[5, 6], [7]]}
    inverse = torch.tensor([[0, 0, 0], [0, 1, 2], [1, 0, 1]])
    features = KeyedJaggedTensor(
        FEATURES,
        torch.tensor([3, 1, 2, 4, 5, 6, 7]),
        lengths=torch.tensor([1, 1, 2, 0, 2, 1]),
        stride_per_key_per_rank=[[1], [3], [2]],
        inverse_indices=(FEATURES, inverse),
    )
    model = Small()
    served = inference_model(model, (features,), tmp_path)
    inputs = [
        dense(f"{name}.inverse_indices", row) for name, row in zip(FEATURES, inverse, strict=True)
    ]
    torch.testing.assert_close(infer(served, sparse(bags) + inputs)["output"], model(features))


def test_an_id_out_of_range_is_named_and_never_reaches_a_device(tmp_path):
    served = inference_model(Small(), (kjt(random_bags(0)),), tmp_path)
    for bad_id in (ROWS, -1, 2**63 - 1):
        with pytest.raises(
            RequestError, match=rf"'history\.values' has the id {bad_id}, .* 50 rows"
        ):
            infer(served, sparse({"user": [[1]], "item": [[2]], "history": [[3, bad_id]]}))


@pytest.mark.host_only("FBGEMM's quantized kernel")
@pytest.mark.parametrize("maps_its_ids", [False, True])
def test_a_quantized_table_does_not_answer_with_row_0(maps_its_ids, tmp_path):
    model, bags = (Hashing if maps_its_ids else Small)(), {name: [[ROWS]] for name in FEATURES}
    program = rowdelta.export(quantized(model, torch.qint8), (kjt(random_bags(0)),))
    Trainer(tmp_path, model=model, program=program).publish_as_is()
    served = InferenceModel(rowdelta.Replica.open(tmp_path), trusts_ids=False)
    with (
        contextlib.nullcontext() if maps_its_ids else pytest.raises(RequestError, match="the id 50")
    ):
        torch.testing.assert_close(
            infer(served, sparse(bags))["output"], model(kjt(bags)), atol=0.02, rtol=0
        )


class Stacked(nn.Sequential):
    def forward(self, ids, offsets):
        pooled = self[0](ids, offsets)
        return KeyedTensor(["a", "b"], [3, 5], pooled[:, None].expand(-1, 4, -1), key_dim=2)


def test_plain_ids_count_as_ids_and_other_keyed_tensors_stay_whole(tmp_path):
    model, ids, offsets = (
        Stacked(nn.EmbeddingBag(ROWS, DIM)),
        torch.arange(40),
        torch.tensor([0, 7, 9]),
    )
    served = inference_model(model, (ids, offsets), tmp_path)
    inputs = [dense("ids", ids), dense("offsets", offsets)]
    torch.testing.assert_close(infer(served, inputs), {"values": model(ids, offsets).values()})
    read(served, inputs, limits=dataclasses.replace(LIMITS, max_batch=10, max_ids=50))
    with pytest.raises(RequestError, match="ids up to input 'ids' is 40"):
        read(served, inputs, limits=dataclasses.replace(LIMITS, max_ids=39))


class Hashing(Small):
    def forward(self, features):
        ids, lengths = features.values() % ROWS, features.lengths()
        return super().forward(KeyedJaggedTensor(features.keys(), ids, lengths=lengths))


def test_a_model_that_maps_its_ids_takes_any(tmp_path):
    model, bags = Hashing(), random_bags(1, rows=2**62)
    is_on_a_device = torch.get_default_device().type != "cpu"
    served = inference_model(model, (kjt(bags),), tmp_path, trusts_ids=is_on_a_device)
    torch.testing.assert_close(infer(served, sparse(bags))["output"], model(kjt(bags)))


def test_raw_ids_have_no_range(tmp_path):
    model, raw_ids = collisions.Managed(), [-(2**63), 2**62]
    collisions.hand_over(model, dict(enumerate(raw_ids)))
    features = collisions.features(raw_ids)
    served = inference_model(model, (features,), tmp_path)
    inputs = sparse({name: [[raw] for raw in raw_ids] for name in ("item", "history")})
    torch.testing.assert_close(infer(served, inputs)["output"], model(features))
