import random

import pytest
import torch

from rowdelta.kernels import transfer
from tests.support.devices.costs import costs

DTYPES = [torch.float64, torch.int64, torch.float32, torch.bfloat16, torch.uint8, torch.bool]


def random_tensors(seed):
    rng, tensors = random.Random(seed), []
    for _ in range(rng.randint(1, 6)):
        shape = rng.choice([(), (0,), (1,), (3,), (0, 4), (3, 5)])
        tensor = torch.randint(3, shape).to(rng.choice(DTYPES))
        tensors.append(rng.choice([tensor, tensor.t(), tensor.expand(2, *shape)]))
    return tensors


@pytest.mark.device_only
def test_any_tensors_make_the_round_trip_in_one_copy_each_way(device):
    for seed in range(40):
        tensors = random_tensors(seed)
        with costs(device) as spent:
            on_device = transfer.to_device(tensors, device)
            back = transfer.to_host([tensor.t() for tensor in on_device if tensor.dim() < 3])
        assert max(spent.syncs, spent.copies_to_host, spent.copies_to_device) <= 1
        assert all(tensor.device == device for tensor in on_device)
        sent = [tensor.t() for tensor in tensors if tensor.dim() < 3]
        torch.testing.assert_close(back, sent, rtol=0, atol=0)
        torch.testing.assert_close([tensor.cpu() for tensor in on_device], tensors, rtol=0, atol=0)


def test_tasks_share_their_syncs_and_each_gets_its_own_answers(monkeypatch):
    def count_down(start):
        seen = []
        for number in range(start, 0, -1):
            seen += yield [start * 10 + number] * number
        return seen

    rounds = []
    monkeypatch.setattr(transfer, "to_host", lambda values: rounds.append(values) or values)
    inner = transfer.together([count_down(1), count_down(0)])
    assert transfer.run(transfer.together([count_down(2), inner])) == [[22, 22, 21], [[11], []]]
    assert rounds == [[22, 22, 11], [21]]
