"""Giving the rows of an MCH map to new raw ids."""

import random

import pytest
import torch
from torchrec.modules import mc_modules

import rowdelta
from rowdelta.delta import update
from rowdelta.delta.apply import Target
from rowdelta.model.storage import sorted_entries
from rowdelta.model.storage.id_maps import SortedIdMap
from tests.support.models.collisions import MAP, UNOWNED, Managed, features, traffic
from tests.support.oracles import same_state

ROWS = 100


def buffers(module):
    entries = module._mch_sorted_raw_ids, module._mch_remapped_ids_mapping
    return [*entries, *module._mch_metadata.values()]


def entries_of(module):
    """(raw id, row, statistics...) in the module's order."""
    return list(zip(*(buffer.tolist() for buffer in buffers(module)), strict=True))


def filled(entries, offset):
    policy = mc_modules.DistanceLFU_EvictionPolicy()
    module = mc_modules.MCHManagedCollisionModule(
        ROWS, torch.get_default_device(), policy, 1, output_global_offset=offset
    )
    for buffer, values in zip(buffers(module), zip(*entries, strict=True), strict=True):
        buffer.copy_(torch.tensor(values))
    return module


def test_entries_end_up_as_a_sort_would_leave_them():
    rng = random.Random(0)

    def raw_id():  # with ties, among the owned and the unowned
        return rng.choice([UNOWNED, rng.randint(-9, 9), rng.randint(-(2**63), 2**63 - 2)])

    for _ in range(150):
        offset = rng.choice([0, 300])
        entries = sorted((raw_id(), offset + row, rng.randrange(3), 0) for row in range(ROWS))
        owners = {row - offset: raw for raw, row, *_ in entries}
        rows = rng.sample(range(ROWS), rng.choice([1, 2, 3, 10, 15, 90, ROWS]))
        assigned = {row: rng.choice([owners[row], raw_id(), raw_id()]) for row in rows}
        if rng.random() < 0.2 and not assigned.items() <= owners.items():
            rng.shuffle(entries)
        module = filled(entries, offset)
        addresses = [buffer.data_ptr() for buffer in buffers(module)]
        id_map = SortedIdMap(module, offset)
        assignment = id_map.prepare(torch.tensor(rows), torch.tensor(list(assigned.values())))
        assert entries_of(module) == entries
        expected = sorted((assigned.get(e[1] - offset, e[0]), *e[1:]) for e in entries)
        for _ in range(2):
            assignment.write()
            assert entries_of(module) == expected
        assert id_map.owners().tolist() == list((dict(sorted(owners.items())) | assigned).values())
        assert addresses == [buffer.data_ptr() for buffer in buffers(module)]


@pytest.mark.host_only("a device sorts the whole map")
def test_only_the_entries_between_two_places_are_written(monkeypatch):
    monkeypatch.delattr(sorted_entries, "by_sorting")
    module = filled([(10 * row, row, row, 0) for row in range(ROWS)], 0)
    assignment = SortedIdMap(module, 0).prepare(torch.tensor([7, 9, 7]), torch.tensor([5, 90, 105]))
    for buffer in buffers(module):
        buffer.fill_(-1)
    assignment.write()
    written = [entry[:3] for entry in entries_of(module) if entry[0] != -1]
    assert written == [(80, 8, 8), (90, 9, 9), (100, 10, 10), (105, 7, 7)]


@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
def test_an_update_has_its_entries_ready_before_it_writes(batch_bytes, monkeypatch):
    model, target, before = Managed(), Managed().eval(), Managed()
    for other in (target, before):
        other.load_state_dict(model.state_dict())
    tracker = rowdelta.track(model)
    for step in range(4):
        model(features(traffic(step)))
    ((fqn, rows),) = tracker.get_delta().tables.items()
    rows = rowdelta.TableRows(rows.ids.cpu(), rows.values, rows.raw_ids)
    chunks = [(fqn, rows.select(slice(start, start + 3))) for start in range(0, len(rows.ids), 3)]
    monkeypatch.setattr(update, "DEVICE_BATCH_BYTES", batch_bytes)
    prepared = update.Update(Target(target).view, lambda: chunks, {})
    assert same_state(target, before)
    monkeypatch.delattr(SortedIdMap, "_rearrangement")
    for _ in range(2):
        prepared.write()
        ours, theirs = (entries_of(m.get_submodule(MAP)) for m in (target, model))
        assert [entry[:2] for entry in ours] == [entry[:2] for entry in theirs]
    assert not same_state(target, before)
