"""The hint that wakes a follower of a local log."""

from rowdelta.log.storage.store import open_store
from rowdelta.replica.sync.folder_watch import FolderWatch


def test_a_record_ends_one_wait_and_its_temporary_file_none(tmp_path):
    store, watch = open_store(tmp_path), FolderWatch(str(tmp_path / "commits"), ".json")
    assert not watch.start()  # the folder does not exist yet
    store.create("commits/1.json", b"x")
    assert watch.start()
    (tmp_path / "commits/2.json.token.tmp").touch()
    assert not watch.wait(0.01)
    store.create("commits/2.json", b"x")
    assert watch.wait(60) and not watch.wait(0.01)
    watch.close()
