"""A read scans an MCH map only if something other than its own updates has written to it."""

import copy
import random

import pytest
import torch
from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule

import rowdelta
from rowdelta.kernels import nonzero
from rowdelta.model.storage import id_maps, sorted_entries
from rowdelta.publisher.diff import untracked_writes
from rowdelta.tracking import spot_check
from tests.support.models.collisions import (
    MAP,
    ROWS,
    TABLE,
    Managed,
    features,
    hand_over,
    owners,
    served,
    traffic,
)
from tests.support.oracles import state, train

pytestmark = pytest.mark.host_only("a map on a device is always scanned")

SLICES = 8


@pytest.fixture(autouse=True)
def large_maps(monkeypatch):
    """Treat a small map as a large one, of which a read compares only a part."""
    monkeypatch.setattr(id_maps, "_MIN_SLICE", ROWS // SLICES)
    monkeypatch.setattr(id_maps, "_SAMPLE", 1)
    monkeypatch.setattr(untracked_writes, "_SLICE_VALUES", 4)
    monkeypatch.setattr(spot_check, "SAMPLE_ROWS", 1)


@pytest.fixture
def scans(monkeypatch):
    """The scans of a map, and of the set of its raw ids."""
    calls = []
    for module, name in [(sorted_entries, "by_row"), (nonzero, "positions")]:
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real: calls.append(real) or real(*a))
    return calls


def trained(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step in range(12):
        train(model, optimizer, features(traffic(step)))
    return model


def edit_unseen(model, position):
    """Give a row to the next raw id, which keeps the entries sorted."""
    model.get_submodule(MAP)._mch_sorted_raw_ids.data[position] += 1


def apply(delta, by_row):
    rows = delta.tables[TABLE]
    by_row.update(zip(rows.ids.tolist(), rows.raw_ids.tolist(), strict=True))
    return {raw: row for row, raw in by_row.items() if raw != id_maps.SortedIdMap.UNOWNED}


@pytest.mark.parametrize("clone", [lambda m: m, copy.deepcopy])
def test_training_and_publishing_scan_nothing(clone, scans, tmp_path):
    rowdelta.track(model := Managed())
    model, target = clone(model), Managed().eval()
    tracker = rowdelta.tracker_of(model) or rowdelta.track(model)
    optimizer, evicted = torch.optim.SGD(model.parameters(), 0.05), 0
    with rowdelta.Publisher(tracker, tmp_path) as publisher:
        publisher.publish()
        replica = rowdelta.Replica(target, tmp_path)
        for step in range(24):
            before = owners(model)
            scans.clear()
            train(model, optimizer, features(traffic(step)))
            publisher.publish()
            raw = tracker.get_raw_ids()[TABLE]
            assert not scans
            assert set(raw.raw_ids.tolist()) == set(traffic(step))
            assert set(raw.evicted_raw_ids.tolist()) == before.keys() - owners(model).keys()
            evicted += len(raw.evicted_raw_ids)
            publisher.flush()
            replica.sync()
            assert served(target) == served(model)
        replica.close()
    assert evicted


@pytest.mark.parametrize("seed", range(6))
def test_other_writes_between_updates_are_in_the_next_delta(seed):
    rng, model, by_row = random.Random(seed), Managed(), {}
    tracker, module, earlier = (
        rowdelta.track(model),
        model.get_submodule(MAP),
        state(trained(Managed())),
    )

    def replace_buffer():
        module._mch_remapped_ids_mapping = module._mch_remapped_ids_mapping.roll(1)

    def assign_data():
        module._mch_remapped_ids_mapping.data = module._mch_remapped_ids_mapping.flip(0)

    writes = [
        lambda: hand_over(model, {rng.randrange(ROWS - 1): rng.randrange(2**60)}),
        lambda: model.load_state_dict(earlier),
        lambda: model.load_state_dict(copy.deepcopy(earlier), assign=True),
        replace_buffer,
        assign_data,
    ]
    for step in range(40):
        model(features(traffic(step)))
        if rng.random() < 0.3:
            rng.choice(writes)()
        if rng.random() < 0.4:
            assert apply(tracker.get_delta(), by_row) == owners(model)
    assert len(owners(model)) > ROWS // 2


def test_a_delta_that_is_applied_to_the_map_is_passed_on():
    source = rowdelta.track(trainer := Managed())
    tracker = rowdelta.track(model := Managed().eval())
    trained(trainer)
    rowdelta.apply_delta(model, source.get_delta())
    assert apply(tracker.get_delta(), {}) == owners(trainer) != {}


@pytest.mark.parametrize("position", [0, 13, 22])
def test_an_unseen_write_is_found_within_one_round_of_slices(position):
    tracker, by_row = rowdelta.track(model := Managed()), {}
    trained(model)
    assert apply(tracker.get_delta(), by_row) == owners(model)
    edit_unseen(model, position)
    found = [apply(tracker.get_delta(), by_row) for _ in range(SLICES)]
    assert found[-1] == owners(model)


@pytest.mark.parametrize("end", ["close", "audit", "snapshot"])
def test_a_publisher_that_reads_the_whole_table_sends_an_unseen_write(end, tmp_path):
    model, target = trained(Managed()), Managed().eval()
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        publisher.publish()
        edit_unseen(model, 22)
        if end == "close":
            publisher.close()
        else:
            if end == "audit":
                publisher.audit()
            publisher.publish(snapshot=end == "snapshot")
            model.eval()(features(list(owners(model))[:-1]))  # a stale copy would undo the write
            publisher.publish()
            publisher.flush()
        with rowdelta.Replica(target, tmp_path) as replica:
            replica.sync()
        assert served(target) == served(model)


def test_a_subclass_with_an_update_of_its_own_is_scanned():
    class Expiring(MCHManagedCollisionModule):
        def _update_and_evict(self, *args):
            super()._update_and_evict(*args)
            self._mch_sorted_raw_ids[0] -= 1

    model = Managed(Expiring(ROWS, torch.device("cpu"), LFU_EvictionPolicy(), 1))
    tracker, by_row = rowdelta.track(model), {}
    for step in range(8):
        model(features(traffic(step)))
        assert apply(tracker.get_delta(), by_row) == owners(model)


def test_a_read_in_the_middle_of_an_update():
    tracker, by_row = rowdelta.track(model := Managed()), {}
    module = model.get_submodule(MAP)

    def read_and_sort():
        apply(tracker.get_delta(), by_row)
        MCHManagedCollisionModule._sort_mch_buffers(module)

    module._sort_mch_buffers = read_and_sort
    for step in range(12):
        model(features(traffic(step)))
        assert apply(tracker.get_delta(), by_row) == owners(model)


def test_detach_restores_the_module():
    module = (model := Managed()).get_submodule(MAP)
    before = set(vars(module))
    rowdelta.track(model).detach()
    assert set(vars(module)) == before
