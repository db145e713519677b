"""Packed features, one user beside many candidates, and the client that sends both."""

import dataclasses
import json

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor

import rowdelta
from rowdelta.serve import Client
from rowdelta.serve.errors import RequestError, TooLargeError
from tests.support.models.batches import DIM, FEATURES, kjt, random_bags, request
from tests.support.models.inference_requests import dense, entry, send, sparse
from tests.support.models.recommenders import MODELS, Small, bag
from tests.support.rollouts import Narrow, trainer_of
from tests.support.serving import LIMITS, infer, inference_model, publish, read, running

BROADCAST = {"broadcast": True}
USER = [[3, 4, 5]]


def packed(bags, name="features"):
    features = kjt(bags)
    parts = {"values": features.values(), "lengths": features.lengths()}
    return [dense(f"{name}.{part}", tensor) for part, tensor in parts.items()]


def ids_seen(served, feature):
    tables = served.replica.metrics().features.values()
    return sum(table[feature].seen for table in tables if feature in table)


@pytest.fixture(scope="module")
def deepfm(tmp_path_factory):
    model = MODELS["deepfm"]()
    return model, inference_model(model, request(0)[0], tmp_path_factory.mktemp("log"))


def test_packed_features_follow_the_metadata_or_their_own_keys(deepfm):
    model, served = deepfm
    assert served.current_signature().properties["sparse_features.keys"] == FEATURES
    arguments, bags = request(1)
    other_order = dict(reversed((bags | {"not yet read": [[99]] * 4}).items()))
    for its_bags, keys in [
        (bags, None),
        (other_order, list(other_order)),
        (other_order, json.dumps(list(other_order))),
    ]:
        inputs = [dense("dense_features", arguments[0]), *packed(its_bags, "sparse_features")]
        scores = infer(served, inputs, {"sparse_features.keys": keys})["output"]
        torch.testing.assert_close(scores, model(*arguments))


def test_bad_packed_features(deepfm):
    def inputs(values, lengths, strides=None):
        given = {"values": values, "lengths": lengths, "stride_per_key": strides}
        parts = [entry(f"sparse_features.{name}", data) for name, data in given.items() if data]
        return [dense("dense_features", torch.ones(1, 2)), *parts]

    for given, keys, words in [
        (inputs([1, 2], [1, 1]), None, "2 bags, which 3 keys cannot share"),
        (inputs([1, 2], [1, 1, 1]), None, "adds up to 3"),
        (inputs([1, 2], [3, -1, 0]), None, "negative length"),
        (inputs([1, 2, 50], [1, 1, 1]), None, "'history.values' has the id 50"),
        (inputs([1, 2, 3], [1, 1, 1], [1, 1, 2]), None, "must divide the 3 bags"),
        (inputs([1, 2], [1, 1]), ["user", "item"], r"lacks the keys \['history'\]"),
        (inputs([1, 2, 3], [1, 1, 1]), ["user", "item", "item"], "a key twice"),
        (inputs([1, 2, 3], [1, 1, 1]), "user,item,history", "must be a list of keys"),
        (inputs([1], [1] + [0] * 194), None, "--max-batch"),
        (inputs([1], [1] + [0] * 66, [1, 1, 65]), None, "--max-batch"),
        (inputs([1] * 501, [501, 0, 0]), None, "--max-ids"),
    ]:
        with pytest.raises(RequestError, match=words):
            infer(deepfm[1], given, {"sparse_features.keys": keys})


def test_one_example_counts_for_all(deepfm):
    model, served = deepfm
    (numbers, _), bags = request(2, 9)
    for singles, its_numbers in [({"user": USER}, numbers), ({"history": [[]]}, numbers[:1])]:
        full = kjt(bags | {key: single * 9 for key, single in singles.items()})
        strides = entry("sparse_features.stride_per_key", list(map(len, (bags | singles).values())))
        for features in (
            sparse(bags | singles),
            [*packed(bags | singles, "sparse_features"), strides],
        ):
            inputs = [dense("dense_features", its_numbers), *features]
            scores = infer(served, inputs, BROADCAST)["output"]
            torch.testing.assert_close(scores, model(its_numbers.expand(9, 2), full))
            with pytest.raises(RequestError, match="set the parameter broadcast"):
                infer(served, inputs)


def test_broadcast_has_the_limits_of_its_result(deepfm):
    served, (numbers, _), bags = deepfm[1], *request(2, 9, 1)
    inputs = [dense("dense_features", numbers), *sparse(bags | {"user": [[1] * 100]})]
    with pytest.raises(TooLargeError, match="ids after broadcast is 9"):
        read(served, inputs, BROADCAST)
    with pytest.raises(TooLargeError, match="size after broadcast"):
        read(served, inputs, BROADCAST, dataclasses.replace(LIMITS, max_ids=1000, max_body=5000))
    with pytest.raises(RequestError, match=r"batches of \[2, 9\]"):
        read(served, [dense("dense_features", numbers[:2]), *inputs[1:]], BROADCAST)
    with pytest.raises(RequestError, match="must be true or false"):
        read(served, inputs, {"broadcast": "yes"})


class Bags(nn.Sequential):
    def forward(self, ids, offsets, context):
        return self[0](ids, offsets) + context


def test_flat_ids_are_no_batch(tmp_path):
    model = Bags(nn.EmbeddingBag(9, 2))
    example = torch.arange(5), torch.tensor([0, 1, 3]), torch.ones(3, 2)
    served = inference_model(model, example, tmp_path)
    for ids, offsets in [([3, 4, 5], [0]), ([3], [0, 1, 1]), ([3, 4], [0, 1])]:
        context = torch.ones(len(offsets), 2)
        inputs = [entry("ids", ids), entry("offsets", offsets), dense("context", context)]
        expected = model(torch.tensor(ids), torch.tensor(offsets), context)
        torch.testing.assert_close(infer(served, inputs, BROADCAST)["output"], expected)
        assert read(served, inputs, BROADCAST).size is None  # so it is never merged


def test_a_program_with_inverse_indices_looks_the_user_up_once(tmp_path):
    def with_one_user(bags):
        plain, size = kjt(bags | {"user": USER}), len(bags["item"])
        inverse = torch.stack([torch.zeros(size).long(), torch.arange(size), torch.arange(size)])
        return KeyedJaggedTensor(
            FEATURES,
            plain.values(),
            lengths=plain.lengths(),
            stride_per_key_per_rank=[[1], [size], [size]],
            inverse_indices=(FEATURES, inverse),
        )

    model, bags = Small(), random_bags(1, 9)
    served = inference_model(model, (with_one_user(random_bags(0)),), tmp_path)
    scores = infer(served, sparse(bags | {"user": USER}), BROADCAST)["output"]
    torch.testing.assert_close(scores, model(kjt(bags | {"user": USER * 9})))
    assert ids_seen(served, "user") == 3
    torch.testing.assert_close(infer(served, sparse(bags))["output"], model(kjt(bags)))


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = EmbeddingBagCollection([bag("user", ["user"])])
        self.items = EmbeddingBagCollection([bag("item", ["item"])])

    def forward(self, user, candidates, scale=1.0):
        items = self.items(candidates).values()
        users = self.users(user).values().expand(items.shape[0], DIM)
        return {"score": scale * (users * items).sum(1), "half": items.bfloat16()}


def candidates(seed, count):
    return kjt(random_bags(seed, count, features=["item"]))


@pytest.mark.host_only("a server's threads run on the host")
def test_the_client_ranks_with_a_program_that_takes_one_user(tmp_path):
    model, user = TwoTowers(), kjt({"user": USER})
    trainer = publish(model, (user, candidates(0, 4), 2.0), tmp_path)
    with running(tmp_path, "café ?", batch=64) as worker:
        worker.wait_until_at(1)
        with Client(worker.url, "café ?", broadcast=True) as client:
            for count in (30, 1):
                reply = client(user, scale=2.0, candidates=candidates(count, count))
                torch.testing.assert_close(
                    reply.outputs, model(user, candidates(count, count), 2.0)
                )
                assert reply.position == trainer.publisher.metrics().position
            assert ids_seen(worker.service.worker.model, "user") == 6
            for arguments, words in [
                ((user, candidates(0, 3), 3.0), "scale was 2.0 at export"),
                ((user,), "'item.values' is missing"),
                ((user, kjt({"item": [[50]]})), "the id 50"),
                ((user, "text"), "candidates is a str"),
                ((user,) * 4, "by position"),
            ]:
                with pytest.raises(rowdelta.ArgumentError, match=words):
                    client(*arguments)
        with Client(worker.url) as client, pytest.raises(rowdelta.ArgumentError, match="no model"):
            client(user)
    with pytest.raises(rowdelta.StreamError, match="does not answer"):
        client(user)
    with pytest.raises(rowdelta.ArgumentError, match="must begin with http"):
        Client("localhost:8000")


@pytest.mark.host_only("a server's threads run on the host")
def test_packed_features_are_not_misread_after_a_program_swap(tmp_path):
    bags = random_bags(1, 3)
    trainer_of(Small, tmp_path).publish()
    with running(tmp_path) as worker, Client(worker.url) as client:
        assert worker.wait_until_at(1).infer(packed(bags))[0] == 200
        assert send(worker.port, "/v2/models/model")[1]["properties"]["features.keys"] == FEATURES
        client(kjt(bags))
        model = Narrow()
        publish(model, (kjt({"user": bags["user"]}),), tmp_path)
        status, reply = worker.wait_until_at(2).infer(packed(bags))
        assert status == 400 and "has changed the keys" in reply["error"]
        torch.testing.assert_close(client(kjt(bags)).outputs["output"], model(kjt(bags)))
