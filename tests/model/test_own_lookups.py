"""Subclasses of torch's tables, and modules that call ``F.embedding``, are tracked by row."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F
from torch.nn.utils import prune

import rowdelta
from tests.support.models.batches import kjt, random_bags
from tests.support.models.own_lookups import (
    DIM,
    KINDS,
    ROWS,
    Nested,
    QuotientRemainder,
    Shifted,
    matrix,
)
from tests.support.models.recommenders import collection
from tests.support.oracles import read, same_state, state, train


def batch(*ids):
    return torch.tensor(ids)


@pytest.mark.parametrize("kind", KINDS)
def test_tracking_records_the_rows_that_are_read_and_changes_nothing(kind):
    model, ids = KINDS[kind].build(), batch(3, 7, 7, 21)
    plain = copy.deepcopy(model)
    tracker = rowdelta.track(model)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    with torch.no_grad():
        assert torch.equal(model(ids), plain(ids))
    assert read(tracker) == KINDS[kind].expected(ids)

    for each in (model, plain):
        train(each, torch.optim.Adagrad(each.parameters()), ids + 1)
    assert same_state(model, plain)
    tracker.detach()
    assert vars(model).keys() == vars(plain).keys()
    assert len(list(model.modules())) == len(list(plain.modules()))


@pytest.mark.slow_on_sim
@pytest.mark.parametrize("kind", KINDS)
def test_a_replica_gets_only_the_changed_rows_and_records_its_own(kind, tmp_path):
    def build():
        return nn.Sequential(KINDS[kind].build(), nn.Linear(DIM, 1))

    model, ids = build(), batch(3, 7, 7)
    program = rowdelta.export(model, (batch(1, 2),))
    with rowdelta.Publisher(rowdelta.track(model), tmp_path, program=program) as publisher:
        publisher.publish()
        train(model, torch.optim.SGD(model.parameters(), 0.1), ids)
        publisher.publish()
    *_, delta = rowdelta.read_log(tmp_path)
    shipped = {fqn: rows.ids.tolist() for fqn, rows in delta.tables.items()}
    assert shipped == KINDS[kind].expected(ids, "0")

    served, eager = rowdelta.Replica.open(tmp_path, device=ids.device), build()
    for request in (batch(9), batch(3, 5, 30, 7, 2)):
        torch.testing.assert_close(served(request), model(request))
        assert read(served.target.tracker) == KINDS[kind].expected(request, "0")
    rowdelta.Replica(eager, tmp_path).sync()
    assert same_state(eager, model)


@pytest.mark.host_only("the simulated device cannot be compiled for")
def test_a_compiled_graph_records_them_also_inside_a_checkpoint():
    model = nn.Sequential(checkpoint_wrapper(QuotientRemainder()))
    tracker = rowdelta.track(model)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for ids in (batch(3, 9), batch(14, 40)):
        compiled(ids).sum().backward()
        assert read(tracker) == KINDS["quotients"].expected(ids, "0")


def importing_the_module(self, ids):
    import torch.nn.functional as lookups

    return lookups.embedding(ids, self.rows) @ self.mix


def importing_the_function(self, ids):
    from torch.nn.functional import embedding

    return sum(embedding(each, self.rows) for each in ids) @ self.mix


@pytest.mark.parametrize("forward", [importing_the_module, importing_the_function])
def test_a_lookup_that_the_method_imports_itself(forward):
    model = type("Importing", (nn.Module,), {"forward": forward})()
    model.rows, model.mix = matrix(), matrix(DIM)
    tracker = rowdelta.track(model)
    model(batch(3, 9))
    assert read(tracker) == {"rows": [3, 9]}


def test_a_pruned_table_exports_without_a_warning():
    model = nn.Sequential(prune.l1_unstructured(nn.Embedding(ROWS, DIM), "weight", 0.5))
    with warnings.catch_warnings(action="error", category=UserWarning):
        program = rowdelta.load(rowdelta.export(model, (batch(1, 2),)))
    assert torch.equal(program(batch(7)), model(batch(7)))


def test_any_method_records_each_lookup_once_also_in_a_copy():
    model = Nested()
    tracker = rowdelta.track(model)
    model.encode(batch(5))
    model(batch(8, 9))
    assert read(tracker) == {"": [5, 8, 9], "embedding": [9, 10]}
    assert [stats.seen for stats in tracker.feature_stats()[""].values()] == [3]
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        its_tracker = rowdelta.track(other)
        other.encode(batch(6))
        assert (read(its_tracker)[""], read(tracker)[""]) == ([6], [])


def test_one_table_of_a_module_can_be_skipped_loaded_or_rescaled():
    model = QuotientRemainder(max_norm=0.1)
    tracker = rowdelta.track(model, skip=["remainders"])
    before = state(model)
    model(batch(9))
    assert not torch.equal(model.quotients, before["quotients"])
    assert read(tracker) == {"quotients": [2]}
    model.load_state_dict(before)
    assert read(tracker) == {"quotients": list(range(13))}


def test_each_table_of_a_module_has_its_own_inputs():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.users, self.items = matrix(), matrix()

        def forward(self, user, item):
            return F.embedding(user, self.users) * F.embedding(item, self.items)

    program = rowdelta.export(Pair(), (batch(1, 2), batch(3, 4)))
    assert rowdelta.accessed_inputs(program).tables == {"items": ["item"], "users": ["user"]}


def test_a_subclass_inside_a_collection_keeps_its_features():
    class Shifting(nn.EmbeddingBag):
        def forward(self, input, offsets, per_sample_weights):
            return super().forward(input // 2, offsets, per_sample_weights)

    model, bags = collection(), random_bags(0)
    name, table = next(iter(model.embedding_bags.items()))
    (config,) = [config for config in model.embedding_bag_configs() if config.name == name]
    model.embedding_bags[name] = Shifting(*table.weight.shape, include_last_offset=True)
    tracker = rowdelta.track(model)
    model(kjt(bags))
    halves = {i // 2 for feature in config.feature_names for ids in bags[feature] for i in ids}
    assert read(tracker)[f"embedding_bags.{name}"] == sorted(halves)
    (accessed,) = rowdelta.accessed_features(model)[f"embedding_bags.{name}"]
    assert accessed.feature_names == config.feature_names


@pytest.mark.host_only("it is about torch's fast path for the CPU")
def test_a_transformer_inside_such_a_module_keeps_its_fast_path():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(DIM, 2, 8, batch_first=True)
            self.items, self.encoder = matrix(), nn.TransformerEncoder(layer, 1)

        def forward(self, ids):
            return self.encoder(F.embedding(ids, self.items), src_key_padding_mask=ids == 0)

    model, ids = Encoder().eval(), torch.tensor([[4, 5, 6], [7, 0, 0]])
    with torch.no_grad():
        untracked = model(ids)
        tracker = rowdelta.track(model)
        assert torch.equal(model(ids), untracked) and not untracked[1, 1:].any()
    assert read(tracker) == {"items": [0, 4, 5, 6, 7]}
    tracker.detach()
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_lookup_in_another_tensor_makes_no_table():
    class Codes(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.embedding = matrix(DIM), nn.Embedding(ROWS, DIM)
            self.register_buffer("codes", torch.randn(ROWS, DIM))

        def forward(self, ids):
            return (F.embedding(ids, self.codes) + self.embedding(ids)) @ self.mix

    assert list(read(rowdelta.track(Codes()))) == ["embedding"]


class Whole(nn.Module):
    """Has the state of a ``Shifted`` or a ``QuotientRemainder``, and no lookup that is found."""

    def __init__(self, like):
        super().__init__()
        for name, tensor in like.named_parameters():
            self.register_parameter(name, nn.Parameter(torch.randn_like(tensor)))


@pytest.mark.parametrize("subset", [False, True])
@pytest.mark.parametrize("is_whole_in_log", [False, True])
def test_a_matrix_may_be_a_table_on_one_side_only(is_whole_in_log, subset, tmp_path):
    by_row = nn.ModuleList([nn.Embedding(9, 2), Shifted(ROWS, DIM), QuotientRemainder()])
    whole = nn.ModuleList([nn.Embedding(9, 2), Whole(by_row[1]), Whole(by_row[2])])
    trainer, target = (whole, by_row) if is_whole_in_log else (by_row, whole)
    tracker, optimizer = rowdelta.track(trainer), torch.optim.SGD(trainer.parameters(), 0.1)
    with rowdelta.Publisher(tracker, tmp_path) as publisher:
        for row in range(3):
            sum(tensor[row].sum() for tensor in trainer.parameters()).backward()
            optimizer.step()
            publisher.publish()
            publisher.flush()
            assert not same_state(target, trainer)
            replica = rowdelta.Replica(target, tmp_path, subset=subset)  # at the model's position
            replica.sync()
            assert same_state(target, trainer)
    replica.audit()


def frozen():
    table = nn.Embedding(ROWS, DIM)
    weight = table.weight.detach()
    del table.weight
    table.register_buffer("weight", weight)
    return table


class SlicedEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = matrix()

    def forward(self, ids):
        return self.rows[ids]


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (frozen, "not in a float parameter"),
        (SlicedEmbedding, "none of its parameters to F.embedding"),
        (lambda: torch.jit.script(nn.Embedding(ROWS, DIM)), "TorchScript"),
    ],
)
def test_a_table_that_cannot_be_tracked_is_named_with_the_reason(build, reason, tmp_path):
    model, words = nn.ModuleDict({"catalogue": build()}), f"'catalogue'.*{reason}"
    with pytest.raises(rowdelta.ExportError, match=words):
        rowdelta.export(model, (batch(1, 2),))
    with pytest.raises(rowdelta.DeltaError, match=words):
        rowdelta.Replica(model, tmp_path)
    with (
        pytest.warns(rowdelta.RowDeltaWarning, match=words),
        pytest.raises(rowdelta.TrackingError, match=words),
    ):
        rowdelta.track(model)


def test_a_table_inside_a_module_that_is_sent_whole_is_tracked():
    model = SlicedEmbedding()
    model.inner = nn.Embedding(9, 2)
    with pytest.warns(rowdelta.RowDeltaWarning, match="sent whole"):
        tracker = rowdelta.track(model)
    model.inner(batch(4))
    assert read(tracker) == {"inner": [4]}


@pytest.mark.host_only("the simulated device has no batching rules")
def test_vmap_records_the_ids_of_every_call():
    model = Shifted(ROWS, DIM)
    tracker = rowdelta.track(model)
    ids = torch.tensor([[1, 2], [3, 9]])
    assert torch.equal(torch.vmap(model, in_dims=1)(ids), (model.weight[ids.T + 2] * 4.0))
    assert read(tracker) == {"": [3, 4, 5, 11]}
