"""Tables that are copied and compared in one batch, beside others that are not."""

import pytest
import torch
from torch import nn

import rowdelta
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import LARGE_BYTES
from tests.support.stores import intercept, refuse

ROWS = 40
WIDTHS = (16, 48, 1, 32, 24, 1040, 16, 8)  # whole cache lines or not, at aligned places or not


def mixed_tables():
    tables = nn.ModuleList(nn.Embedding(ROWS, width) for width in WIDTHS)
    tables[-1].half()
    tables[-2].weight.data = tables[-2].weight.data.t().contiguous().t()
    return tables


def shipped(url, seq):
    """The ids of each table in a commit, by the table's number."""
    ids = {}
    for delta in rowdelta.read_log(url):
        for fqn, rows in delta.tables.items():
            if delta.position.seq == seq:
                ids.setdefault(int(fqn), set()).update(rows.ids.tolist())
    return ids


def assert_served(model, url, target):
    replica = rowdelta.Replica(target, url)
    replica.sync()
    assert all(map(torch.equal, model.parameters(), target.parameters()))
    assert replica.audit() == []


@pytest.mark.parametrize("file_bytes", [700, 1 << 20])
def test_a_delta_holds_exactly_the_changed_rows(tmp_path, file_bytes):
    torch.manual_seed(0)
    model = mixed_tables()
    tracker = rowdelta.track(model)
    with rowdelta.Publisher(tracker, tmp_path, file_bytes=file_bytes) as publisher:
        publisher.publish()
        for share in (0.1, 0.8, 1.0):
            changed = {}
            for number, table in enumerate(model):
                ids = torch.randperm(ROWS)[: int(share * ROWS)]
                table.weight.data[ids, -1] += 1
                changed[number] = set(ids.tolist())
                tracker.mark(str(number), range(0, ROWS, 2))  # the odd rows are written unseen
            seq = publisher.publish()
            publisher.flush()
            assert shipped(tmp_path, seq) == changed
    assert_served(model, tmp_path, mixed_tables())


@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
@pytest.mark.parametrize("number", [1, 4])
def test_a_refused_batch_is_sent_whole_after_the_repair(tmp_path, number, value):
    model = mixed_tables()
    tracker = rowdelta.track(model)
    with rowdelta.Publisher(tracker, tmp_path) as publisher:
        publisher.publish()
        for index, table in enumerate(model):
            table.weight.data[[3, 7, 9]] += 1
            tracker.mark(str(index), [3, 7, 9])
        model[number].weight.data[7, 20] = value
        with pytest.raises(rowdelta.DeltaError, match=f"table '{number}': row 7 is NaN or inf"):
            publisher.publish()
        model[number].weight.data[7, 20] = torch.finfo(torch.float32).max
        seq = publisher.publish()
        publisher.flush()
        assert shipped(tmp_path, seq) == {index: {3, 7, 9} for index in range(len(model))}
    assert_served(model, tmp_path, mixed_tables())


def test_a_retry_in_the_middle_of_a_batch_writes_each_row_once(tmp_path, monkeypatch):
    tried = set()

    def fail_once(call, name, *_):
        if name.startswith("data/") and name not in tried:
            tried.add(name)
            refuse()
        return call()

    intercept(monkeypatch, tmp_path, ["write"], fail_once)
    model, options = mixed_tables(), {"file_bytes": 9000, "retries": 1, "backoff": 0}
    with rowdelta.Publisher(rowdelta.track(model), tmp_path, **options) as publisher:
        publisher.publish()
    assert len(tried) > 3 and Log.at(tmp_path).record(1).rows == ROWS * len(WIDTHS)
    assert_served(model, tmp_path, mixed_tables())


def test_a_large_file_is_applied_passed_on_and_checked(tmp_path):
    def new():
        return nn.ModuleList([nn.Embedding(LARGE_BYTES // 256, 64), nn.Embedding(3, 4)])

    model = new()
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        publisher.publish()
    assert_served(model, tmp_path, new())

    deltas = []
    rowdelta.Replica(new(), tmp_path, on_commit=deltas.append).sync()
    (small,) = [delta.tables["1"].values for delta in deltas if "1" in delta.tables]
    assert torch.equal(small, model[1].weight.detach().cpu())

    (file,) = (tmp_path / "data").iterdir()
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(rowdelta.FormatError, match="fails its checksum"):
        rowdelta.Replica(new(), tmp_path).sync()
