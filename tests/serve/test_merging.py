"""Merged requests: each gets its own answer, and a model that mixes examples is not merged."""

import functools
import random

import pytest
import torch
from torch import nn
from torchrec import EmbeddingCollection, KeyedJaggedTensor

import rowdelta
from rowdelta.serve.errors import RequestError
from rowdelta.serve.merging import merger
from tests.support.log_messages import logged
from tests.support.models.batches import DIM, FEATURES, ROWS, kjt, random_bags, request
from tests.support.models.inference_requests import dense, sparse
from tests.support.models.recommenders import ITEM, MODELS, Small, quantized, sequence
from tests.support.models.trainer import Trainer
from tests.support.rollouts import Squashed, trainer_of
from tests.support.serving import (
    as_tensors,
    inference_model,
    opened,
    publish,
    read,
    running,
    scores_in,
)


def merged(served, requests):
    """The scores of each request after one merged call, or None where it must run alone."""
    answers, _ = served.run([read(served, inputs) for inputs in requests])
    return [answer and as_tensors(answer)["output"] for answer in answers]


@pytest.mark.parametrize("name", ["dlrm", "sequence", "processed"])
def test_each_request_gets_its_own_answer(name, tmp_path):
    model, rng = MODELS[name](), random.Random(0)
    served = inference_model(model, request(0)[0], tmp_path)
    dense_name, seen = served.current_signature().metadata["inputs"][0]["name"], 0
    for _ in range(8):
        calls = [
            request(rng.getrandbits(30), rng.randint(1, 5), rng.randint(0, 4))
            for _ in range(rng.randint(2, 6))
        ]
        inputs = [[dense(dense_name, numbers), *sparse(bags)] for (numbers, _), bags in calls]
        for scores, (arguments, bags) in zip(merged(served, inputs), calls, strict=True):
            torch.testing.assert_close(scores, model(*arguments))
            seen += sum(map(len, bags["item"]))
    tables = served.replica.metrics().features.values()
    assert sum(table["item"].seen for table in tables if "item" in table) == seen


class Mixing(Small):
    """It has a way from one example to another, which ``mix`` gives."""

    def __init__(self, mix):
        super().__init__()
        self.mix = mix

    def forward(self, features):
        return self.mix(super().forward(features), features)


def places(scores):
    return torch.arange(scores.shape[0], device=scores.device)[:, None]


MIXES = {
    "softmax": lambda scores, _: scores.softmax(0),
    "a faint mean": lambda scores, _: scores + 1e-5 * scores.mean(),
    "a mean that only rare scores reach": lambda scores, _: scores + (scores - 1e6).relu().mean(),
    "attention": lambda scores, _: (scores @ scores.T) @ scores,
    "the neighbour": lambda scores, _: scores + scores.roll(1, 0),
    "the first example": lambda scores, _: scores - scores[0],
    "its place": lambda scores, _: scores + places(scores),
    "the size of the batch": lambda scores, _: scores / scores.shape[0],
    "the others' ids": lambda scores, features: scores + 1e-5 * features.values().sum(),
    "the others' lengths": lambda scores, features: scores + features.lengths().max(),
    "noise": lambda scores, _: scores + torch.rand_like(scores),
    "no row for each example": lambda scores, _: scores.T,
}


@pytest.mark.parametrize("has_graph", [True, False])
@pytest.mark.parametrize("name", MIXES)
def test_a_model_that_mixes_examples_is_found_out(name, has_graph, tmp_path, monkeypatch):
    if not has_graph:  # as in a compiled program
        monkeypatch.setattr(merger, "find_example_mixing", lambda _: None)
    served = inference_model(Mixing(MIXES[name]), (kjt(random_bags(0)),), tmp_path)
    requests = [sparse(random_bags(seed, 2)) for seed in range(3)]
    if name == "a mean that only rare scores reach" and not has_graph:
        assert None not in merged(served, requests)  # no test can see it
        return
    with logged() as messages:
        assert merged(served, requests) == merged(served, requests) == [None] * 3
    assert len(messages) == 1 and "requests are not merged" in messages[0]


class Gated(Small):
    """Its examples start to depend on each other once ``gate`` has been trained."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, features):
        scores = super().forward(features)
        return scores + self.gate * places(scores)


def test_new_weights_are_tested_too(tmp_path):
    trainer = publish(Gated(), (kjt(random_bags(0)),), tmp_path)
    served = opened(tmp_path)
    requests = [sparse(random_bags(seed)) for seed in range(2)]
    assert None not in merged(served, requests)
    trainer.publish()
    served.replica.sync()
    assert trainer.model.gate != 0 and merged(served, requests) == [None, None]


class OneItemEach(nn.Module):
    """It relies on one item id for each example."""

    def __init__(self):
        super().__init__()
        self.ec, self.head = EmbeddingCollection([sequence("item", ["item"])]), nn.Linear(DIM, 1)

    def forward(self, dense, features):
        return self.head(self.ec(features)["item"].values()) + dense


def test_requests_whose_errors_cancel_out_do_not_shift_the_ids_of_others(tmp_path):
    def call(bags):
        return torch.ones(len(bags), 1), kjt({"item": bags})

    model = OneItemEach()
    served = inference_model(model, call([[1], [2], [3]]), tmp_path)
    all_bags = [[[4]], [[5, 6], [7]], [[8], [9]], [[], [10], [11]], [[12]]]
    inputs = [[dense("dense", call(bags)[0]), *sparse({"item": bags})] for bags in all_bags]
    for bags, scores in zip(all_bags, merged(served, inputs), strict=True):
        if all(len(bag) == 1 for bag in bags):
            torch.testing.assert_close(scores, model(*call(bags)))
        else:
            assert scores is None


class Histories(nn.Module):
    """Takes the last event of a history, whose items and categories are two features."""

    def __init__(self):
        super().__init__()
        self.ec = EmbeddingCollection([sequence("ids", ["item", "category", "candidate"])])

    def forward(self, dense, features):
        found = self.ec(features)
        events = found["item"].values() + found["category"].values()
        return events[found["item"].offsets()[1:] - 1] * found["candidate"].values() + dense


def test_a_request_that_would_reach_into_its_neighbours_runs_alone(tmp_path):
    def call(items, categories=None):
        bags = {"item": items, "category": categories or items, "candidate": [[9]] * len(items)}
        numbers = torch.ones(len(items), 1)
        return (numbers, kjt(bags)), [dense("dense", numbers), *sparse(bags)]

    model = Histories()
    served = inference_model(model, call([[1, 2], [3, 4, 5]])[0], tmp_path)
    assert None not in merged(served, [call([[1]])[1]] * 2)  # all three features look alike here
    sound = [call([[3, 4]]), call([[5], [6, 7, 8]]), call([[2] * 4])]
    too_many, too_few = call([[1, 2]], [[1, 2, 33]]), call([[1, 2, 3]], [[1, 2]])
    calls = [sound[0], too_many, sound[1], too_few, sound[2], call([[]]), call([[], [5]])]
    for each, scores in zip(calls, merged(served, [each[1] for each in calls]), strict=True):
        if any(each is one for one in sound):
            torch.testing.assert_close(scores, model(*each[0]))
        else:
            assert scores is None


class Filtering(nn.Sequential):
    def forward(self, candidates, seen):
        return self[0](candidates).sum(-1) - 100 * (candidates[:, None] == seen.flatten()).any(1)


def test_a_model_that_compares_the_ids_of_all_examples_is_found_out(tmp_path, monkeypatch):
    monkeypatch.setattr(merger, "find_example_mixing", lambda _: None)
    candidates, seen = torch.tensor([0, 70_000]), torch.arange(500, 506).view(2, 3)
    served = inference_model(Filtering(nn.Embedding(100_000, 2)), (candidates, seen), tmp_path)
    inputs = [dense("candidates", candidates + 7), dense("seen", seen)]
    assert merged(served, [inputs, inputs]) == [None, None]


def test_features_with_batch_sizes_of_their_own_are_merged(tmp_path):
    def call(seed, size):
        bags = random_bags(seed, size) | {"user": [[seed, 1]]}
        inverse = torch.stack([torch.zeros(size).long(), *[torch.arange(size).flip(0)] * 2])
        plain = kjt(bags)
        features = KeyedJaggedTensor(
            FEATURES,
            plain.values(),
            lengths=plain.lengths(),
            stride_per_key_per_rank=[[1], [size], [size]],
            inverse_indices=(FEATURES, inverse),
        )
        rows = zip(FEATURES, inverse, strict=True)
        return features, sparse(bags) + [dense(f"{key}.inverse_indices", row) for key, row in rows]

    model = Small()
    served = inference_model(model, (call(0, 3)[0],), tmp_path)
    calls = [call(1, 4), call(2, 1), (kjt(random_bags(3)), sparse(random_bags(3))), call(4, 2)]
    for (features, _), scores in zip(calls, merged(served, [c[1] for c in calls]), strict=True):
        torch.testing.assert_close(scores, model(features))


@pytest.mark.host_only("FBGEMM's quantized kernel")
def test_a_bad_id_for_a_quantized_table_is_not_hidden_by_merging(tmp_path):
    model = Small()
    program = rowdelta.export(quantized(model, torch.qint8), (kjt(random_bags(0)),))
    Trainer(tmp_path, model=model, program=program).publish_as_is()
    served = opened(tmp_path)
    good, bad = sparse(random_bags(1, 1)), sparse(random_bags(2, 2) | {"user": [[1], [ROWS]]})
    assert None not in merged(served, [good, good]) and merged(served, [good, bad]) == [None] * 2
    with pytest.raises(RequestError, match="the id 50"):
        merged(served, [bad])


@pytest.mark.host_only("a server's threads run on the host")
def test_a_server_merges_what_is_queued(tmp_path):
    trainer = trainer_of(Small, tmp_path)
    trainer.publish()
    all_bags = [random_bags(seed, size) for seed, size in enumerate([1, 3, 9, 2, 2, 1, 4])]

    def check(replies, seq):
        for bags, (status, reply) in zip(all_bags, replies, strict=True):
            assert (status, reply["parameters"]["seq"]) == (200, seq)
            torch.testing.assert_close(scores_in(reply), trainer.model(kjt(bags)))

    with running(tmp_path, batch=8) as worker:
        worker.wait_until_at(1)
        calls = [functools.partial(worker.infer, sparse(bags)) for bags in all_bags]
        check(worker.together(calls), seq=1)
        figures = worker.metrics()  # calls of 1 + 3 + 2 + 2, of 9, and of 1 + 4
        assert figures["rowdelta_merging",] == 1
        assert figures["rowdelta_batch_examples_count",] == 3
        assert figures["rowdelta_batch_examples_bucket", "8.0"] == 2
        assert figures["rowdelta_batch_examples_sum",] == 22
        assert figures["rowdelta_queue_seconds_count",] == 7
        seen = sum(len(bag) for bags in all_bags for bag in bags["item"])
        assert figures["rowdelta_ids_seen_total", "item", ITEM] == seen

        bad = functools.partial(worker.infer, sparse(random_bags(0, 1) | {"item": [[ROWS]]}))
        first, (status, reply), *others = worker.together([calls[0], bad, *calls[1:]])
        assert status == 400 and "'item.values' has the id 50" in reply["error"]
        check([first, *others], seq=1)

        trainer = trainer_of(Squashed, tmp_path)
        check(worker.together(calls, lambda: worker.wait_until_at(trainer.publish())), seq=2)
