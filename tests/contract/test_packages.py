"""A release's compiled packages run, capture, and compute with the tables that they are given."""

import json
import lzma
import platform
import zipfile

import pytest
import safetensors.torch
import torch
from torchrec import KeyedJaggedTensor
from write_golden import Golden

import rowdelta
from tests.support.golden import RELEASES
from tests.support.oracles import read

FOLDERS = [release / "package" for release in RELEASES if (release / "package").exists()]
LOOKED_UP = {"ebc.embedding_bags.user": [1, 4], "ec.embeddings.item": [2, 7]}


class Package:
    def __init__(self, folder, scratch):
        self.expected = json.loads((folder / "expected.json").read_text())
        if platform.machine() != "x86_64" or torch.__version__ != self.expected["torch"]:
            pytest.skip(f"it was compiled for x86-64 and torch {self.expected['torch']}")
        self.path = scratch / "model.pt2"
        self.path.write_bytes(lzma.decompress((folder / "model.pt2.xz").read_bytes()))
        age, values, lengths = (self.tensor(name) for name in ("age", "values", "lengths"))
        self.request = age, KeyedJaggedTensor(["user", "item"], values, lengths=lengths)
        state = self.expected["other_state"]
        self.other_state = {name: torch.tensor(values) for name, values in state.items()}

    def tensor(self, name):
        return torch.tensor(self.expected[name])

    def edited(self, edit):
        copy = self.path.with_name("edited.pt2")
        with zipfile.ZipFile(self.path) as old, zipfile.ZipFile(copy, "w") as new:
            for name in old.namelist():
                new.writestr(name, edit(name, old.read(name)))
        return copy


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.parent.name)
def package(request, tmp_path):
    return Package(request.param, tmp_path)


@pytest.fixture
def version_1(tmp_path):
    return Package(FOLDERS[0], tmp_path)


def test_it_computes_captures_and_takes_a_delta(package):
    program = rowdelta.aot_load(package.path)
    torch.testing.assert_close(program(*package.request), package.tensor("output"))
    assert read(program.tracker) == LOOKED_UP

    trainer = Golden()
    trainer.load_state_dict(program.state_dict())
    tracker = rowdelta.track(trainer)
    trainer(*package.request).sum().backward()
    torch.optim.SGD([*trainer.ebc.parameters(), *trainer.ec.parameters()], 0.5).step()
    rowdelta.apply_delta(program, tracker.get_delta())
    assert not torch.allclose(trainer(*package.request), package.tensor("output"))
    torch.testing.assert_close(program(*package.request), trainer(*package.request))


def test_a_replica_fills_it_with_other_weights(package, tmp_path):
    trainer, log = Golden(), tmp_path / "log"
    trainer.load_state_dict(package.other_state)
    with pytest.warns(rowdelta.RowDeltaWarning, match="weights=False") as seen:
        publisher = rowdelta.Publisher(rowdelta.track(trainer), log, program=package.path)
    assert [w.filename for w in seen if w.category is rowdelta.RowDeltaWarning] == [__file__]
    with publisher:
        publisher.publish()
    replica = rowdelta.Replica.open(log, allow_native=True)
    torch.testing.assert_close(replica(*package.request), package.tensor("other_output"))
    assert read(replica.target.tracker) == LOOKED_UP


def test_version_1_is_bound_to_the_tables_beside_its_code(version_1):
    other = safetensors.torch.save(version_1.other_state)
    path = version_1.edited(lambda name, data: other if name.endswith(".safetensors") else data)
    output = rowdelta.aot_load(path)(*version_1.request)
    torch.testing.assert_close(output, version_1.tensor("other_output"))
    assert not torch.allclose(output, version_1.tensor("output"))


def test_version_1_code_for_an_input_that_is_not_contiguous_is_refused(version_1):
    """Version 1 compiled for the example's strides, and passed contiguous requests."""
    check = b'input_handles[1]: unmatched stride value at 0, "\n           << "expected: '
    path = version_1.edited(lambda _, data: data.replace(check + b"1", check + b"2"))
    with pytest.raises(rowdelta.FormatError, match=r"not contiguous.*compile it again"):
        rowdelta.aot_load(path)
