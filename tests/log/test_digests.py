"""Digests, against ir/log.md written out in plain Python; and what ``verify`` makes of them."""

import struct
from dataclasses import replace

import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import rowdelta
from rowdelta.kernels.cpu import hashes as cpu_hashes
from rowdelta.log.format import codec, digests
from rowdelta.log.format.records import CHECKPOINTS, COMMITS, checksum, encode_record, record_name
from rowdelta.log.storage.log import Log
from rowdelta.types import TableRows
from tests.support.models.recommenders import ITEM, USER
from tests.support.models.trainer import Trainer, files, shipped, synced

MASK, GOLDEN = 2**64 - 1, 0x9E3779B97F4A7C15


def key(n):
    x = (n + 1) * GOLDEN & MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31 | 1


def word(value):
    single = struct.pack("<f", value)
    bits = [
        struct.unpack("<q", struct.pack("<d", v))[0] for v in (value, *struct.unpack("<f", single))
    ]
    return struct.unpack("<i", single)[0] + GOLDEN * (bits[0] - bits[1])


def specified(matrix, raw_ids=None):
    total = 0
    for row, values in enumerate(matrix.tolist()):
        inner = sum(key(2 * column + 3) * word(value) for column, value in enumerate(values))
        total += key(2 * row) * (inner + (0 if raw_ids is None else key(1) * int(raw_ids[row])))
    return total & MASK


def total(rows):
    hashes = digests.row_hashes(rows)
    assert (hashes == digests.row_hashes(rows, cpu_hashes.weighted_sums)).all()
    return int(hashes.sum())


def test_the_keys_are_splitmix64():
    assert [key(0), key(1)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4 | 1]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]))
def test_shards_of_any_shape_add_up_to_the_specified_digest(data, dtype):
    rows, dim = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 9))
    matrix = torch.randn(dim, rows, dtype=torch.float64).to(dtype).T
    raw_ids = torch.randint(-(2**63), 2**63 - 1, (rows,)) if data.draw(st.booleans()) else None
    found = 0
    for ids in torch.randperm(rows).split(data.draw(st.integers(1, rows))):
        for columns in torch.randperm(dim).split(data.draw(st.integers(1, dim))):
            owners = None if raw_ids is None else raw_ids[ids]
            found += total(TableRows(ids, matrix[ids][:, columns], owners, columns))
    assert found & MASK == specified(matrix, raw_ids)
    assert total(TableRows(torch.arange(rows), matrix.double(), raw_ids)) & MASK == found & MASK


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_bit_and_every_position_counts(dtype):
    matrix, ids = torch.randn(3, 4, dtype=dtype), torch.arange(3)
    others = [matrix, matrix.flip(0), matrix.flip(1), -matrix]
    for bit in range(8 * matrix.nbytes):
        others.append(matrix.clone())
        others[-1].view(torch.uint8).view(-1)[bit // 8] ^= 1 << bit % 8
    assert len({total(TableRows(ids, other)) for other in others}) == len(others)


def test_each_commit_has_the_digests_of_the_trainers_state(tmp_path):
    trainer = Trainer(tmp_path, file_bytes=500, snapshot_every=2)
    trainer.publish(4)
    log = Log.at(tmp_path)
    for seq, folder in log.listing().records():
        logged, state = log.record(seq, folder).digests, trainer.states[seq]
        assert {fqn: int(digest.hash, 16) for fqn, digest in logged.tables.items()} == {
            fqn: specified(state[f"{fqn}.weight"]) for fqn in (USER, ITEM)
        }
        assert {name: digest.hash for name, digest in logged.dense.items()} == {
            name: xxhash.xxh3_64_hexdigest(state[name].numpy().tobytes())
            for name in ("head.weight", "head.bias")
        }


def rewrite(folder, seq, edit, where=COMMITS):
    """Change a commit's data, and give it checksums to match."""
    commit = Log.at(folder).record(seq, where)
    (file,) = commit.files
    path = folder / "data" / file.name
    contents = codec.decode(path.read_bytes(), "")
    edit(contents)
    data = b"".join(codec.encode(contents.header, contents.tables, contents.dense))
    path.write_bytes(data)
    forged = replace(commit, files=[replace(file, size=len(data), checksum=checksum(data))])
    (folder / record_name(where, seq)).write_bytes(encode_record(forged))


def drop_a_row(contents):
    contents.tables[ITEM] = contents.tables[ITEM].select(slice(1, None))


@pytest.mark.parametrize(
    ("seq", "edit", "name"),
    [
        (1, lambda contents: contents.tables[ITEM].values.mul_(2), ITEM),
        (3, lambda contents: contents.tables[USER].values[0, 0].add_(1e-6), USER),
        (3, lambda contents: contents.dense["head.bias"].neg_(), "head.bias"),
        (3, lambda contents: contents.dense.pop("head.weight"), "head.weight"),
        (3, drop_a_row, ITEM),
    ],
)
def test_wrong_values_with_good_checksums(seq, edit, name, tmp_path):
    Trainer(tmp_path).publish(3)
    rewrite(tmp_path, seq, edit)
    (problem,) = rowdelta.verify(tmp_path).problems
    assert f"seq {seq}" in problem and name in problem
    assert synced(tmp_path).audit() == [name]
    before = files(tmp_path)
    with pytest.raises(rowdelta.FormatError, match="do not match their digests"):
        rowdelta.compact(tmp_path)
    assert files(tmp_path) == before


def test_a_checkpoint_must_be_the_state_of_its_commit(tmp_path):
    Trainer(tmp_path, snapshot_every=2).publish(3)
    log = Log.at(tmp_path)
    log.add_checkpoint(replace(log.record(1), seq=3))
    (problem,) = rowdelta.verify(tmp_path).problems
    assert "its checkpoint has other values" in problem
    assert log.record(3, CHECKPOINTS).digests != log.record(3).digests


def test_a_delta_leaves_out_dense_tensors_that_have_not_changed(tmp_path):
    trainer = Trainer(tmp_path)
    trainer.model.head.bias.requires_grad_(False)
    trainer.publish(3)
    assert shipped(tmp_path, 3)[1] == {"head.weight"}
    assert not rowdelta.verify(tmp_path).problems and trainer.is_served_by(synced(tmp_path))
    assert rowdelta.compact(tmp_path) == 3 and trainer.is_served_by(synced(tmp_path))
