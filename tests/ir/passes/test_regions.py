"""A ``no_grad`` or ``autocast`` block whose results nothing uses can be saved, and still runs."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rowdelta
from tests.support.oracles import read


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.seen, self.head = nn.Embedding(20, 4), nn.Embedding(20, 4), nn.Linear(4, 2)

    def forward(self, ids):
        rows = self.items(ids)
        with torch.no_grad():
            rows[:, 0] = 0
            self.seen(ids + 1)
        with torch.autocast("cpu"):
            rows.mean()
        return checkpoint(self.head, rows, use_reentrant=True)


def test_regions_without_results(tmp_path):
    model, request = Blocks(), torch.tensor([3, 7, 9])
    exported = rowdelta.export(model, (torch.tensor([1, 2]),))
    rowdelta.save(exported, tmp_path / "model.pt2")
    with rowdelta.Publisher(rowdelta.track(model), tmp_path / "log", program=exported) as publisher:
        publisher.publish()
    replica = rowdelta.Replica.open(tmp_path / "log", device=request.device)
    for program in (rowdelta.load(tmp_path / "model.pt2"), replica.target):
        assert torch.equal(program(request), model(request))
        assert read(program.tracker) == {"items": [3, 7, 9], "seen": [4, 8, 10]}
