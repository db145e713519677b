import errno
import os
import stat

import pytest
import torch
from torch import nn

import rowdelta
from rowdelta._utils import atomic
from rowdelta.log.storage.store import open_store


def save_a_program(path):
    rowdelta.save(rowdelta.export(nn.Embedding(3, 2), (torch.tensor([1, 2]),)), path)


def save_parquet(path):
    pytest.importorskip("pyarrow")
    rowdelta.to_parquet(rowdelta.track(nn.Embedding(3, 2)).get_delta(), path)


def write_to_a_log(path):
    open_store(path.parent.parent).write(f"{path.parent.name}/{path.name}", b"data")


@pytest.mark.parametrize("write", [save_a_program, save_parquet, write_to_a_log])
def test_a_file_is_synced_before_it_appears_and_its_folder_after(write, tmp_path, monkeypatch):
    path, synced = tmp_path / "file", []

    def fsync(descriptor):
        synced.append((os.fstat(descriptor).st_ino, path.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    write(path)
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", [None, "model.pt2"])
def test_an_interrupted_write_keeps_the_old_file(name, tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic.writing(path, name=name) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_file_system_that_cannot_sync_folders(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    save_a_program(tmp_path / "model.pt2")
    assert rowdelta.inspect(tmp_path / "model.pt2")["tables"][0]["rows"] == 3


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(rowdelta.FormatError, match=r"cannot write .*absent.*No such file"):
        save_a_program(tmp_path / "absent" / "model.pt2")
