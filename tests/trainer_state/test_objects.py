"""Generators, loaders and other objects come back with the types that they had."""

import collections
import random

import numpy as np
import pytest
import torch
from torch import nn

import rowdelta
from tests.support.models.batches import ROWS
from tests.support.models.recommenders import Small
from tests.support.models.restarts import adagrad_run, check_goes_on_alike, plain, state_rows
from tests.support.models.trainer import files


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, saved):
        self.value = saved["value"]


def round_trip(url, saved, fresh):
    with rowdelta.Publisher(rowdelta.track(Small()), url, training_state=saved) as publisher:
        publisher.publish()
    rowdelta.restore(Small(), url, training_state=fresh)


def test_values_keep_their_types(tmp_path):
    values = [
        *(None, True, 2**200, -0.0, 1e-320, float("inf"), "é\n", b"\0\xff", (1, [2, (3,)])),
        {1: "int", "1": "str", (1, 2): None},
        {"tensor": 0},
        {3, "a", (1, 2)},
        frozenset([1]),
        collections.Counter([1, 1, 2]),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        collections.deque([1, 2], maxlen=5),
        *(torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")),
        *(np.float32(0.1), np.int8(-3), np.bool_(True)),
        np.arange(600, dtype=np.uint32).reshape(20, 30).T,
        np.array(1.5),
        np.empty((0, 3)),
        torch.tensor(3),
        torch.empty(2, 0),
        torch.rand(7, 30).T,
        torch.rand(40, dtype=torch.complex128),
        torch.rand(100) < 0.5,
        torch.full([ROWS, 2], -1),  # its bits are NaNs as floats
        torch.full([ROWS], torch.nan, dtype=torch.float16),
    ]
    round_trip(tmp_path, {"box": Box(values)}, {"box": (box := Box())})
    for old, new in zip(values, box.value, strict=True):
        assert type(new) is type(old)
        if isinstance(old, torch.Tensor):
            assert (new.shape, new.device) == (old.shape, old.device)
            assert repr(plain(new)) == repr(plain(old))
        elif isinstance(old, set):
            assert new == old
        else:
            assert repr(new) == repr(old)


@pytest.mark.host_only("generators")
def test_random_generators_go_on_alike(tmp_path):
    def generators():
        return {
            "torch": torch.Generator().manual_seed(random.SystemRandom().randrange(2**32)),
            "python": random.Random(),
            "numpy": np.random.default_rng(),
            "legacy": np.random.RandomState(),
        }

    def draw(all_of_them):
        numbers = [all_of_them[name].random() for name in ("python", "numpy", "legacy")]
        return [*numbers, torch.rand(1, generator=all_of_them["torch"]).item()]

    draw(first := generators())
    round_trip(tmp_path, first, second := generators())
    assert draw(first) == draw(second) != draw(generators())


@pytest.mark.host_only("generators")
def test_dropout_goes_on_alike_with_the_default_generator(tmp_path):
    def make():
        model = Small()
        model.head = nn.Sequential(nn.Dropout(0.5), model.head)
        return adagrad_run(model, rng=torch.default_generator)

    (first := make()).publish_steps(tmp_path, 2)
    first.train(3)
    (second := make()).restore(tmp_path)
    second.train(3)
    assert plain(second.outputs) == plain(first.outputs[-3:])


@pytest.mark.host_only("generators")
def test_a_generator_is_not_disturbed_by_objects_that_draw_from_it(tmp_path):
    class Lazy(Box):
        """As a data loader that makes its iterator, and draws a seed, once it is asked."""

        has_drawn = False

        def state_dict(self):
            if not self.has_drawn:
                self.has_drawn = bool(torch.rand(1) >= 0)
            return super().state_dict()

        def load_state_dict(self, saved):
            self.has_drawn = False

    def objects():
        return {"rng": torch.default_generator, "loader": Lazy()}

    fresh, model = objects(), Small()
    with rowdelta.Publisher(
        rowdelta.track(Small()), tmp_path, training_state=objects()
    ) as publisher:
        publisher.publish()
    expected = torch.rand(3)
    rowdelta.restore(model, tmp_path, training_state=fresh)
    fresh["loader"].state_dict()
    assert torch.equal(torch.rand(3), expected)


def test_a_tensor_with_a_value_for_each_row_is_shipped_by_row(tmp_path):
    counts = Box(torch.zeros(ROWS, dtype=torch.int64))
    tracker = rowdelta.track(Small())
    with rowdelta.Publisher(tracker, tmp_path, training_state={"counts": counts}) as publisher:
        publisher.publish()
        counts.value[[3, 9]] += 2**40
        publisher.publish()
        for size in (100, 200, ROWS):  # it stops being a table, and becomes one again
            counts.value = torch.arange(size)
            publisher.publish()
    assert [sum(state_rows(tmp_path, seq).values()) for seq in range(1, 6)] == [ROWS, 2, 0, 0, ROWS]
    for seq, total in [(2, 2**41), (3, 4950), (4, 19900), (5, 1225)]:
        rowdelta.restore(Small(), tmp_path, training_state={"counts": counts}, seq=seq)
        assert counts.value.sum() == total
    assert not rowdelta.verify(tmp_path).problems


def test_a_tensor_that_does_not_change_is_sent_once(tmp_path):
    run = adagrad_run(order=Box(torch.randperm(10_000)))
    run.publish_steps(tmp_path, 2, snapshot_every=None)
    sizes = [c["training_state"]["bytes"] for c in rowdelta.inspect(tmp_path)["commits"]]
    assert sizes[0] > 80_000 > 10 * max(sizes[1:])


@pytest.mark.parametrize(
    "value", [object(), lambda: 0, collections.namedtuple("Pair", "a b")(1, 2), "\ud800", range(3)]
)
def test_what_only_a_pickle_could_hold_is_refused_and_nothing_is_lost(value, tmp_path):
    first = adagrad_run(box=Box())
    with first.publisher(tmp_path) as publisher:
        publisher.publish()
        first.train()
        first.extras["box"].value = [value]
        with pytest.raises(rowdelta.TrackingError, match=r"training_state\['box'\] cannot be"):
            publisher.publish()
        first.extras["box"].value = 1
        assert publisher.publish() == 2
    (second := adagrad_run(box=Box())).restore(tmp_path)
    check_goes_on_alike(first, second)


def test_names_stay_text(tmp_path):
    names = ["a", "a/state_dict", "a%2Fstate_dict", "../é \U0001f600", "rank 0"]
    saved = {name: Box(torch.full([30], i)) for i, name in enumerate(names)}
    round_trip(tmp_path, saved, fresh := {name: Box() for name in names})
    assert [int(box.value[0]) for box in fresh.values()] == list(range(len(names)))
    assert {path.parent.name for path in files(tmp_path)} == {"commits", "data"}


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        ([Box()], "must be a dict"),
        ({1: Box()}, "each key"),
        ({"": Box()}, "printable"),
        ({"a\n": Box()}, "printable"),
        ({"(model)": Box()}, "other than"),
        ({"step": 3}, "belongs in publish"),
        ({"box": Box().state_dict()}, "Pass the object"),
        ({"box": Box}, "is a type"),
        ({str(i): Box() for i in range(257)}, "at most 256"),
    ],
)
def test_bad_arguments(objects, words, tmp_path):
    with pytest.raises(rowdelta.ArgumentError, match=words):
        rowdelta.Publisher(rowdelta.track(Small()), tmp_path, training_state=objects)
    with pytest.raises(rowdelta.ArgumentError, match=words):
        rowdelta.restore(Small(), tmp_path, training_state=objects)
