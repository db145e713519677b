"""What the Store protocol promises, on local disk, in memory and on S3.

tests/end_to_end/test_faults.py puts a trainer and a replica through faults on the same three.
"""

import contextlib
import errno
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fsspec.implementations import memory

import rowdelta
from rowdelta.log.format.records import Commit
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import LARGE_BYTES, LocalStore, open_store
from tests.support.stores import contents, intercept


@pytest.fixture
def store(url):
    return open_store(url)


def test_what_is_absent(store):
    assert store.list("data") == []
    with pytest.raises(FileNotFoundError):
        store.read("data/a", 10)
    store.remove("data/a")
    assert store.list("data") == []


@pytest.mark.parametrize("data", [b"", b"\0\xff\r\n", bytes(range(256)) * 4096], ids=len)
def test_a_file_reads_back_up_to_the_limit(store, data):
    store.write("data/a", data)
    for limit in (0, 1, len(data), len(data) + 1, 4 << 30):
        assert store.read("data/a", limit) == data[:limit]


def test_a_large_file_is_written_in_parts_and_reads_back_up_to_the_limit(store):
    data = random.Random(0).randbytes(size := LARGE_BYTES + 5000)
    store.write("data/a", data[:99], b"", memoryview(data)[99:-7], data[-7:])
    for limit in (size + 1, size - 1, 10):
        assert bytes(store.read_large("data/a", limit)) == data[:limit]
    with pytest.raises(FileNotFoundError):
        store.read_large("data/b", size)


def test_a_listing_is_sorted_and_holds_one_folder(store):
    for name in ("data/b", "data/a", "data/a.b", "database/c", "commits/d"):
        store.write(name, b"x")
    assert store.list("data") == ["a", "a.b", "b"]


def test_another_client_sees_each_change_at_once(store, url):
    other = open_store(url)
    assert other.list("data") == []
    store.create("data/a", b"first")
    assert other.list("data") == ["a"] and other.read("data/a", 99) == b"first"
    store.write("data/a", b"the second")
    assert other.read("data/a", 99) == b"the second"
    store.remove("data/a")
    assert other.list("data") == []
    with pytest.raises(FileNotFoundError):
        other.read("data/a", 99)


def test_create_never_replaces(store):
    store.create("commits/a", b"first")
    with pytest.raises(FileExistsError):
        store.create("commits/a", b"second")
    assert contents(store) == {"commits/a": b"first"}
    store.remove("commits/a")
    store.create("commits/a", b"third")
    assert contents(store) == {"commits/a": b"third"}


def test_one_of_several_racing_creators_wins(store, url, monkeypatch, is_thorough):
    racers = 4
    # SeaweedFS makes each loser wait some seconds for a lock.
    attempts = 1 if url.startswith("s3://") and not is_thorough else 5
    start, checked = threading.Barrier(racers), threading.Barrier(racers)
    commit = memory.MemoryFile.commit

    def commit_once_all_have_checked(file):
        """fsspec's memory store checks and then writes. A lock keeps the others from arriving."""
        with contextlib.suppress(threading.BrokenBarrierError):
            checked.wait(0.2)
        commit(file)

    def race(name, data):
        client = open_store(url)
        start.wait(60)
        try:
            client.create(name, data)
        except FileExistsError:
            return None
        return data

    monkeypatch.setattr(memory.MemoryFile, "commit", commit_once_all_have_checked)
    with ThreadPoolExecutor(racers) as pool:
        for attempt in range(attempts):
            name = f"commits/{attempt}"
            outcomes = pool.map(race, [name] * racers, [b"%d" % n for n in range(racers)])
            assert [data for data in outcomes if data] == [store.read(name, 99)]


def test_a_reader_sees_a_whole_file_while_it_is_replaced(store):
    versions = [bytes([byte]) * 200_000 for byte in range(8)]
    store.write("data/a", versions[0])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [store.write("data/a", data) for data in versions])
        while not writing.done():
            assert store.read("data/a", 1 << 20) in versions
        writing.result()
    assert store.read("data/a", 1 << 20) == versions[-1]


class ClientError(Exception):
    """Like a client library's own errors, it is no OSError."""


def break_writes(store, monkeypatch):
    """Fail at the last moment: when a local file is synced, or inside a client's upload."""

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "refused")

    def refuse(*args, **kwargs):
        raise ClientError("refused")

    if isinstance(store, LocalStore):
        monkeypatch.setattr(os, "fsync", no_space)
    else:
        monkeypatch.setattr(store._filesystem, "pipe_file", refuse)


def test_a_failed_write_is_an_os_error_and_leaves_no_trace(store, monkeypatch):
    store.write("data/a", b"old")
    with monkeypatch.context() as patch:
        break_writes(store, patch)
        for write, name in [(store.write, "a"), (store.write, "b"), (store.create, "c")]:
            with pytest.raises(OSError, match="refused") as caught:
                write(f"data/{name}", b"new")
            assert not isinstance(caught.value, FileExistsError)
    assert contents(store) == {"data/a": b"old"}


@pytest.mark.parametrize("failure", [ClientError("down"), PermissionError("down")], ids=repr)
def test_a_store_that_is_down_never_looks_empty(store, failure, monkeypatch):
    def fail(*args, **kwargs):
        raise failure

    store.write("commits/a", b"x")
    for method in ("ls", "cat_file", "rm_file"):
        monkeypatch.setattr(store._filesystem, method, fail)
    monkeypatch.setattr("rowdelta.log.storage.store.open", fail, raising=False)
    for call, args in [
        (store.list, ["commits"]),
        (store.read, ["commits/a", 9]),
        (store.remove, ["commits/a"]),
    ]:
        with pytest.raises(OSError, match="down"):
            call(*args)
    with pytest.raises(rowdelta.StreamError, match=r"cannot read .*commits.*down"):
        Log(store).listing()


def test_a_commit_whose_answer_was_lost_can_be_repeated(store, url, monkeypatch):
    def lose_the_answer(create, *_):
        create()
        raise ConnectionResetError

    log, commit = Log(store), Commit("snapshot", "run", 1, "model", [])
    with monkeypatch.context() as patch, pytest.raises(ConnectionResetError):
        intercept(patch, url, ["create"], lose_the_answer)
        log.append(commit)
    log.append(commit)
    assert log.record(1) == commit


def test_a_writer_with_a_stale_listing_is_still_fenced(store, url, monkeypatch):
    log, first = Log(store), Commit("snapshot", "first", 1, "model", [])
    log.append(first)
    intercept(monkeypatch, url, ["list"], lambda *_: [])
    with pytest.raises(rowdelta.FencedError):
        log.append(Commit("snapshot", "second", 1, "model", []))
    assert log.record(1) == first


def test_a_file_url_is_a_local_store(tmp_path):
    store = open_store(tmp_path.as_uri())
    store.create("data/a", b"x")
    assert isinstance(store, LocalStore) and (tmp_path / "data" / "a").read_bytes() == b"x"
