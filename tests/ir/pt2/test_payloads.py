"""A file holds only the values that its program uses, and no kernel reads freed memory."""

import pytest
import torch
from torch import nn

import rowdelta
from tests.support.models.batches import one
from tests.support.models.rankers import Ranker, ids, opened, publish
from tests.support.models.recommenders import USER, Small
from tests.support.models.trainer import files, synced


class Sliced(nn.Module):
    """Each tensor is a part of ``private``, of which the last 7 rows are nobody's."""

    def __init__(self, private):
        super().__init__()
        self.first, self.overlapping = private[0], private.view(-1)[4:12]
        self.register_buffer("spread", private[2, :1].expand(8), persistent=False)
        self.register_buffer("unread", private[-1], persistent=False)
        self.gain = nn.Parameter(private[8])
        self.column = private[:, 0][:8]

    def forward(self, rows):
        return rows * self.gain + self.first + self.overlapping + self.spread + self.column


@pytest.mark.parametrize("source", ["object", "saved", "saved by torch"])
def test_only_the_part_of_a_storage_that_is_used_is_stored(source, tmp_path):
    private = torch.rand(16, 8)
    model = Ranker(Sliced(private)).eval()
    rowdelta.track(model)
    program, folder = rowdelta.export(model, (ids(),)), tmp_path / "public"
    folder.mkdir()
    rowdelta.save(program, folder / "model.pt2")
    if source == "saved by torch":
        torch.export.save(program, tmp_path / "whole.pt2")
    path = {"object": program, "saved": folder / "model.pt2"}.get(source, tmp_path / "whole.pt2")
    publish(model, folder / "log", program=path)

    stored = b"".join(file.read_bytes() for file in files(folder))
    secrets = [*private[9:].view(-1, 2), private[2, 1:3], private[5, 1:3]]
    assert private[8].cpu().numpy().tobytes() in stored
    assert not any(pair.cpu().numpy().tobytes() in stored for pair in secrets)
    for served in (rowdelta.load(folder / "model.pt2"), opened(folder / "log")):
        torch.testing.assert_close(served(ids()), model(ids()))


@pytest.mark.host_only("the simulated device cannot free a storage")
def test_a_tensor_without_storage_raises_wherever_a_kernel_would_take_its_address(tmp_path):
    publish(Small(), tmp_path / "log")
    for name in (f"{USER}.weight", "head.weight"):
        model = Small()
        exported = rowdelta.export(model, (one([1, 2], [3], [4]),))
        program = rowdelta.load(exported)
        with torch.no_grad():
            program(one([1]))
        model.get_parameter(name).untyped_storage().resize_(0)
        calls = [
            lambda model=model: synced(tmp_path / "log", model),
            lambda model=model: publish(model, tmp_path / "other"),
            lambda exported=exported: rowdelta.save(exported, tmp_path / "model.pt2"),
        ]
        if name != "head.weight":
            calls.append(torch.no_grad()(lambda program=program: program(one([1]))))
        for call in calls:
            with pytest.raises(rowdelta.ArgumentError, match="no storage"):
                call()
