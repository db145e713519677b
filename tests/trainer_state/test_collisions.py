"""A managed-collision map goes on admitting and evicting as if it had never stopped."""

import pytest
import torch
from torchrec.modules import mc_modules

import rowdelta
from tests.support.models.collisions import MAP, ROWS, Managed, features, hashed, mch, traffic
from tests.support.models.restarts import Run, check_goes_on_alike, plain, state_rows

pytestmark = pytest.mark.host_only("MCH trains on the host")

POLICIES = [
    mc_modules.LFU_EvictionPolicy,
    mc_modules.LRU_EvictionPolicy,
    mc_modules.DistanceLFU_EvictionPolicy,
]


def managed_run(module):
    model = Managed(module)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return Run(model, torch.optim.Adagrad(parameters, 0.1), lambda n: features(traffic(n)))


def every_third_step(policy):
    return mc_modules.MCHManagedCollisionModule(ROWS, torch.device("cpu"), policy(), 3)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("steps", [0, 2, 3, 13])  # before, between and at admissions, and when full
def test_mch(policy, steps, tmp_path):
    (first := managed_run(every_third_step(policy))).publish_steps(
        tmp_path, steps, snapshot_every=5
    )
    (second := managed_run(every_third_step(policy))).train(4)
    second.restore(tmp_path)
    assert second.publish_steps(tmp_path, 0, snapshot_every=None).bytes_published == 0
    check_goes_on_alike(first, second, steps=10)


def test_free_rows_keep_their_order(tmp_path):
    first, second = managed_run(mch()), managed_run(mch())
    rows = first.model.get_submodule(MAP)._mch_remapped_ids_mapping
    rows.copy_(torch.randperm(ROWS, generator=torch.Generator().manual_seed(0)))
    first.publish_steps(tmp_path, 2)
    second.restore(tmp_path)
    check_goes_on_alike(first, second, steps=6)


def test_statistics_are_shipped_by_row_though_their_buffers_shift(tmp_path):
    run = managed_run(every_third_step(mc_modules.LFU_EvictionPolicy))
    run.train(3)
    run.batch = lambda _: features([-(2**63)])  # it sorts before all other ids
    run.publish_steps(tmp_path, 3)
    by_seq = [state_rows(tmp_path, seq) for seq in (2, 3, 4)]
    counts = [sum(n for name, n in rows.items() if "statistics" in name) for rows in by_seq]
    assert counts == [0, 0, 1]


def test_hash_zch(tmp_path):
    first, second = (managed_run(hashed(evicts=True)) for _ in range(2))
    module = first.model.get_submodule(MAP)
    with first.publisher(tmp_path) as publisher:
        publisher.publish()
        module._hash_zch_identities.data[[4, 20], 0] = torch.tensor([99, 7])
        module._hash_zch_metadata[[4, 20], 0] = torch.tensor([480_000, -2], dtype=torch.int32)
        publisher.publish()
    second.restore(tmp_path)
    assert plain(second.model.state_dict()) == plain(first.model.state_dict())
    assert list(state_rows(tmp_path, 2).values()) == [2]


def test_another_policy_is_refused(tmp_path):
    managed_run(every_third_step(POLICIES[0])).publish_steps(tmp_path, 1)
    with pytest.raises(rowdelta.DeltaError, match="LRU_EvictionPolicy every 3 steps, and not LFU"):
        managed_run(every_third_step(POLICIES[1])).restore(tmp_path)
