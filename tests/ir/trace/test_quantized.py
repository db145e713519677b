"""What ``quantize_inference_model`` returns is exported, saved, loaded and kept up to date."""

import copy

import pytest
import torch
from torch import optim
from torchrec.inference.modules import DEFAULT_QUANT_MAPPING, quantize_inference_model
from torchrec.quant import embedding_modules as quant

import rowdelta
from tests.support.models import collisions
from tests.support.models.batches import kjt, random_bags
from tests.support.models.inference import KINDS, READS, Served, attributes, for_inference
from tests.support.oracles import looked_up, read, train

BACKWARDS = ["history", "item", "user"]
host_only = pytest.mark.host_only("on a device, it runs nothing that the first test does not")


def round_trip(model, example, folder):
    before = attributes(model)
    rowdelta.save(rowdelta.export(model, (example,)), folder / "model.pt2")
    assert attributes(model) == before
    return rowdelta.load(folder / "model.pt2")


@pytest.mark.parametrize("kind", KINDS)
def test_it_exports_without_a_warm_up_and_follows_a_log(kind, tmp_path):
    def batch(bags):
        return kjt(bags, weighted=kind == "weighted")

    model = Served(kind)
    served = for_inference(model, split=kind == "weighted")
    program = round_trip(served, batch(random_bags(0, features=BACKWARDS)), tmp_path)
    for bags in (random_bags(1, 7), random_bags(2, 1), random_bags(3, 2, most=0)):
        assert torch.equal(program(batch(bags)), served(batch(bags)))
        assert read(program.tracker) == looked_up(model.tables, bags)

    features, replica = batch(random_bags(4)), rowdelta.Replica(program, tmp_path / "log")
    with rowdelta.Publisher(rowdelta.track(model), tmp_path / "log") as publisher:
        publisher.publish()
        train(model, optim.SGD(model.parameters(), 0.01), features)
        publisher.publish()
    replica.sync()
    assert torch.equal(replica(features), for_inference(model)(features))
    assert not torch.equal(replica(features), served(features))


@host_only
def test_without_weights_it_is_filled_from_a_log(tmp_path):
    model, features = Served("pooled"), kjt(bags := random_bags(1))
    program = round_trip(for_inference(Served("pooled").to("meta")), kjt(random_bags(0)), tmp_path)
    with pytest.raises(rowdelta.RowDeltaError, match="without weights"):
        program(features)
    with rowdelta.Publisher(rowdelta.track(model), tmp_path / "log") as publisher:
        publisher.publish()
    rowdelta.Replica(program, tmp_path / "log").sync()
    assert torch.equal(program(features), for_inference(model)(features))
    assert read(program.tracker) == looked_up(model.tables, bags)


@host_only
def test_a_warm_collection_as_the_root_with_keys_in_another_order(tmp_path):
    served = for_inference(Served("pooled"), output_dtype=torch.float16).sparse[0]
    tracker, expected = rowdelta.track(served), served(kjt(bags := random_bags(0)))
    backwards = kjt({name: bags[name] for name in BACKWARDS})
    program = round_trip(served, backwards, tmp_path)
    assert program(backwards).values().dtype == torch.float16
    assert torch.equal(program(backwards).values(), expected.values())
    tables = {f"embedding_bags.{name}": reads for name, reads in READS.items()}
    assert read(program.tracker) == read(tracker) == looked_up(tables, bags)


@host_only
def test_a_pruned_table_takes_its_own_rows_of_a_delta(tmp_path):
    model, features = Served("pooled"), kjt(random_bags(0, rows=20))
    served = for_inference(model, pruned={"a": 20})
    program, tracker = round_trip(served, features, tmp_path), rowdelta.track(model)
    stale = served(features)
    for batch in (features, kjt(random_bags(1, batch=20))):
        train(model, optim.SGD(model.parameters(), 0.01), batch)
    delta, fresh = tracker.get_delta(), for_inference(model, pruned={"a": 20})
    assert delta.tables["sparse.0.embedding_bags.a"].ids.max() >= 20
    for target in (served, program):
        rowdelta.apply_delta(target, delta)
        assert torch.equal(target(features), fresh(features))
    assert not torch.equal(stale, fresh(features))


@pytest.mark.host_only("it is slow there, and tests/tracking covers id maps on a device")
@pytest.mark.parametrize(
    ("pooled", "whole"), [(True, True), (False, True), (True, False)], ids=["bags", "ids", "inner"]
)
def test_managed_collision(pooled, whole, tmp_path):
    def quantize(model):
        mapping = dict(DEFAULT_QUANT_MAPPING)
        if whole:
            mapping[torch.typename(model.mc)] = getattr(quant, f"Quant{type(model.mc).__name__}")
        return quantize_inference_model(copy.deepcopy(model), mapping)

    model = collisions.Managed(pooled=pooled)
    served = quantize(model)
    program = round_trip(served, collisions.features([1, 2]), tmp_path)
    tracker, optimizer = rowdelta.track(model), optim.SGD(model.parameters(), 0.1)
    for step in range(4):
        train(model, optimizer, collisions.features(collisions.traffic(step)))
    delta, raw_ids = tracker.get_delta(), collisions.traffic(3)
    tracker.detach()
    features, (fqn,) = collisions.features(raw_ids), delta.tables
    rows = model.eval().mc._managed_collision_collection(features).values().tolist()
    assert len(set(rows)) > 2
    for target, its_tracker in [(served, rowdelta.track(served)), (program, program.tracker)]:
        rowdelta.apply_delta(target, delta)
        its_tracker.clear()  # of the rows that have changed owner
        assert torch.equal(target(features), quantize(model)(features))
        assert read(its_tracker) == {fqn: sorted(set(rows))}
        raw = its_tracker.get_raw_ids()[fqn]
        pairs = zip(raw.raw_ids.tolist(), raw.rows.tolist(), strict=True)
        assert set(pairs) == set(zip(2 * raw_ids, rows, strict=True))
