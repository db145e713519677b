"""The conformance test: what the Store protocol promises, and a log's life, on each kind of store.

tests/end_to_end/test_faults.py puts a trainer and a replica through faults on the main kinds.
"""

import contextlib
import errno
import os
import random
import re
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations import memory

import rowdelta
from rowdelta.log.format.records import Commit
from rowdelta.log.storage.buffers import from_heap, from_kernel
from rowdelta.log.storage.file_server import FileServerStore
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import LARGE_BYTES, LocalStore, open_store
from tests.support.commands import output
from tests.support.models.trainer import Trainer, synced
from tests.support.processes import in_a_fork
from tests.support.servers import BUCKET
from tests.support.stores import contents, intercept, treat_as_long

FILE_SERVERS = ["sftp", "smb", "ftp"]
CLOUDS = ["s3", "gcs", "azure"]
KINDS = ["local", "memory", *CLOUDS, *FILE_SERVERS, "other", "dir::local"]
KINDS += [pytest.param(f"dir::{kind}", marks=pytest.mark.slow) for kind in CLOUDS + FILE_SERVERS]


class OtherFileSystem(fsspec.AbstractFileSystem):
    """One that rowdelta does not know, with real folders and a rename, as HDFS has."""

    protocol = "other"
    root_marker = "/"
    _local = fsspec.filesystem("file")
    ls, info, mkdir, mv = _local.ls, _local.info, _local.mkdir, _local.mv
    rm_file, _open = _local.rm_file, _local._open


fsspec.register_implementation("other", OtherFileSystem)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def url(kind, tmp_path, url_on):
    without_a_server = {
        "local": str(tmp_path / "my [log]::*"),
        "memory": f"memory://{uuid.uuid4().hex}",
        "other": f"other://{tmp_path}/my logs/log",
        "dir::local": f"dir://my logs/log::file://{tmp_path}",
    }
    if kind in without_a_server:
        return without_a_server[kind]
    layer, _, server = kind.rpartition("::")
    return f"dir://log::{url_on(server)}" if layer else url_on(server)


@pytest.fixture
def can_fence(kind):
    if kind.endswith("gcs"):  # the emulator that the tests start ignores conditions
        return "ROWDELTA_TEST_GCS" in os.environ
    return kind.removeprefix("dir::") not in ("ftp", "other")


@pytest.fixture
def needs_fencing(can_fence):
    if not can_fence:
        pytest.skip("this store cannot fence")


@pytest.fixture
def store(url):
    return open_store(url)


def test_what_is_absent(store):
    assert store.list("data") == []
    for others in ([], ["b"]):  # without the folder, and with it
        for call, args in [(store.read, [10]), (store.read_at, [5, 10]), (store.stamp, [])]:
            with pytest.raises(FileNotFoundError):
                call("data/a", *args)
        store.remove("data/a")
        assert store.list("data") == others
        store.write("data/b", b"x")


@pytest.mark.parametrize("data", [b"", b"\0\xff\r\n", bytes(range(256)) * 4096], ids=len)
def test_a_file_reads_back_up_to_the_limit(store, data):
    store.write("data/a", data)
    for limit in (0, 1, len(data), len(data) + 1, 4 << 30):
        assert store.read("data/a", limit) == data[:limit]


def test_a_part_of_a_file(store):
    store.write("data/a", data := random.Random(0).randbytes(100_000))
    for start, limit in [(1, 5), (7, 0), (500, 70_000), (99_999, 9), (100_000, 9), (200_000, 9)]:
        assert store.read_at("data/a", start, limit) == data[start : start + limit]


def test_a_stamp_changes_with_the_file_alone(store):
    store.write("data/a", b"first")
    stamp = store.stamp("data/a")
    assert store.read("data/a", 9) == b"first" and store.stamp("data/a") == stamp
    store.write("data/a", b"the second")
    assert store.stamp("data/a") != stamp


@pytest.mark.parametrize("allocate", [from_heap, from_kernel])
def test_a_large_file_is_written_in_parts_and_reads_back_up_to_the_limit(store, allocate):
    data = random.Random(0).randbytes(size := LARGE_BYTES + 5000)
    store.write("data/a", data[:99], b"", memoryview(data)[99:-7], data[-7:])
    for limit in (size + 1, size - 1, 10):
        assert bytes(store.read_large("data/a", limit, allocate)) == data[:limit]
    with pytest.raises(FileNotFoundError):
        store.read_large("data/b", size, allocate)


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


@pytest.mark.usefixtures("needs_fencing")
def test_create_never_replaces(store):
    store.create("commits/a", b"first")
    with pytest.raises(FileExistsError):
        store.create("commits/a", b"second")
    assert contents(store) == {"commits/a": b"first"}
    store.remove("commits/a")
    store.create("commits/a", b"third")
    assert contents(store) == {"commits/a": b"third"}


@pytest.mark.usefixtures("needs_fencing")
def test_one_of_several_racing_creators_wins(store, url, monkeypatch, is_thorough):
    racers = 4
    # SeaweedFS makes each loser wait some seconds for a lock.
    attempts = 1 if "s3://" in url and not is_thorough else 5
    if is_thorough and ("smb://" in url or "sftp://" in url):
        attempts = 300  # a rename that looks first has two winners only now and then
    start, checked = threading.Barrier(racers), threading.Barrier(racers)
    commit = memory.MemoryFile.commit

    def commit_once_all_have_checked(file):
        """fsspec's memory store checks and then writes. A lock keeps the others from arriving."""
        with contextlib.suppress(threading.BrokenBarrierError):
            checked.wait(0.2)
        commit(file)

    def race(client, name, data):
        start.wait(60)
        try:
            client.create(name, data)
        except FileExistsError:
            return None
        return data

    monkeypatch.setattr(memory.MemoryFile, "commit", commit_once_all_have_checked)
    clients = [open_store(url) for _ in range(racers)]
    with ThreadPoolExecutor(racers) as pool:
        for attempt in range(attempts):
            name = f"commits/{attempt}"
            outcomes = pool.map(race, clients, [name] * racers, [b"%d" % n for n in range(racers)])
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


def test_a_reader_sees_a_new_file_whole_or_not_at_all(store):
    data = bytes(range(256)) * 2000
    with ThreadPoolExecutor(1) as pool:
        for number in range(3):
            writing = pool.submit(store.create, f"commits/{number}", data)
            while not writing.done():
                with contextlib.suppress(FileNotFoundError):
                    assert store.read(f"commits/{number}", 1 << 20) == data
            writing.result()
    assert contents(store) == {f"commits/{number}": data for number in range(3)}


class ClientError(Exception):
    """Like a client library's own errors, it is no OSError."""


def break_calls(store, monkeypatch, failure, of_a_filesystem, of_a_connection):
    """Make some methods of the store's client raise."""

    def fail(*args, **kwargs):
        raise failure

    bare = getattr(store, "_store", store)  # a URL with a password has a wrapper
    if isinstance(bare, FileServerStore):
        client, methods = type(bare._pool._idle[0]), of_a_connection
    else:
        client, methods = bare._filesystem, of_a_filesystem
    for method in methods:
        monkeypatch.setattr(client, method, fail)
    return fail


def test_a_failed_write_is_an_os_error_and_leaves_no_trace(store, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "refused")

    store.write("data/a", b"old")
    with monkeypatch.context() as patch:
        # Fail at the last moment: when a file is synced or renamed, or inside a client's upload.
        patch.setattr(os, "fsync", no_space)
        break_calls(store, patch, ClientError("refused"), ["pipe_file"], ["rename"])
        writes = [(store.write, "a"), (store.write, "b"), (store.create, "c")]
        for write, name in writes:
            with pytest.raises(OSError, match="refused") as caught:
                write(f"data/{name}", b"new")
            assert not isinstance(caught.value, FileExistsError)
    assert contents(store) == {"data/a": b"old"}


@pytest.mark.parametrize("failure", [ClientError("down"), PermissionError("down")], ids=repr)
def test_a_store_that_is_down_never_looks_empty(store, failure, monkeypatch):
    store.write("commits/a", b"x")
    methods = ["ls", "cat_file", "rm_file"], ["list", "read", "remove"]
    fail = break_calls(store, monkeypatch, failure, *methods)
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


@pytest.mark.parametrize("kind", FILE_SERVERS)
def test_a_connection_that_has_broken_is_replaced(store):
    store.write("data/a", b"x")
    for connection in getattr(store, "_store", store)._pool._idle:
        connection.close()
    store.create("data/b", b"y")
    assert contents(store) == {"data/a": b"x", "data/b": b"y"}


@pytest.mark.parametrize("kind", ["smb"])
def test_a_share_without_hard_links(store, monkeypatch):
    from smbprotocol.exceptions import SMBOSError
    from smbprotocol.header import NtStatus

    def link(source, *_, **__):
        raise SMBOSError(NtStatus.STATUS_NOT_SUPPORTED, source)

    monkeypatch.setattr("smbclient.link", link)
    store.create("commits/a", b"first")
    with pytest.raises(FileExistsError):
        store.create("commits/a", b"second")
    assert contents(store) == {"commits/a": b"first"}


@pytest.mark.parametrize("kind", FILE_SERVERS)
def test_a_forked_child_leaves_the_parents_connection_alone(store):
    store.write("data/a", b"parent")
    connections = list(idle := getattr(store, "_store", store)._pool._idle)
    in_a_fork(lambda: store.write("data/b", store.read("data/a", 9) + b"'s child"))()
    assert store.read("data/b", 99) == b"parent's child" and idle == connections


@pytest.mark.usefixtures("needs_fencing")
def test_a_writer_with_a_stale_listing_is_still_fenced(store, url, monkeypatch):
    log, first = Log(store), Commit("snapshot", "first", 1, "model", [])
    log.append(first)
    intercept(monkeypatch, url, ["list"], lambda *_: [])
    with pytest.raises(rowdelta.FencedError):
        log.append(Commit("snapshot", "second", 1, "model", []))
    assert log.record(1) == first


def test_the_life_of_a_log(url, can_fence, monkeypatch):
    """Each record is created twice, as by a client that has lost the answer to its request."""

    def twice(create, name, _):
        if name.endswith(".json"):
            create()
        create()

    treat_as_long(monkeypatch)
    intercept(monkeypatch, url, ["create"], twice)
    if not can_fence:
        with pytest.raises(rowdelta.ArgumentError, match="allow_unfenced=True"):
            Trainer(url)
    unfenced = {"allow_unfenced": not can_fence}
    first = Trainer(url, snapshot_every=2, keep_snapshots=1, **unfenced)
    replica = synced(url)
    assert first.publish() == replica.sync() == 1 and first.is_served_by(replica)
    assert first.publish(2) == replica.sync() == 3 and first.is_served_by(replica)
    assert Log.at(url).listing() == ([3], [3])

    resumed = first.restarted(url, **unfenced)
    assert resumed.publish() == replica.sync() == 4 and resumed.is_served_by(replica)
    rowdelta.promote(url, 3)
    rowdelta.promote(url, 4)
    held = synced(url, channel="stable")
    restarted = Trainer(url, **unfenced)
    assert restarted.publish(2) == replica.sync() == 6 and restarted.is_served_by(replica)

    assert rowdelta.rollback(url, 4, **unfenced) == replica.sync() == 7
    resumed.states[7] = resumed.states[4]
    assert resumed.is_served_by(replica) and held.sync() == 4 and resumed.is_served_by(held)
    for trainer in (first, resumed, restarted) if can_fence else ():
        with pytest.raises(rowdelta.FencedError):
            trainer.publish()

    rowdelta.drop_channel(url, "stable")
    assert rowdelta.compact(url) == 7 and Log.at(url).listing() == ([7], [])
    assert rowdelta.inspect(url)["head"] == 7
    assert resumed.is_served_by(synced(url)) and not rowdelta.verify(url).problems


@pytest.mark.parametrize("kind", [*CLOUDS, "smb"])
def test_a_mistyped_bucket_is_an_error_at_once(kind, url, capsys):
    url = url.replace(BUCKET, f"mistyped-{uuid.uuid4().hex[:8]}")
    message = r"the (bucket|container|share) 'mistyped.*' does not exist"
    for call in (
        # SeaweedFS makes the bucket that the fencing probe is written to.
        lambda: Trainer(url, allow_unfenced=kind == "s3").publish(),
        lambda: Trainer(url, allow_unfenced=True).publish(),
        lambda: synced(url),
        lambda: synced(f"dir://log::{url}", channel="stable"),
        lambda: rowdelta.Replica.open(url, timeout=30),
        lambda: rowdelta.compact(url),
        lambda: list(rowdelta.read_log(url)),
    ):
        with pytest.raises(rowdelta.StreamError, match=message):
            call()
    for command in (["verify", url], ["promote", url, 1]):
        assert re.search(message, output(capsys, *command, code=2))
    assert re.search(f"{message}|No such file", output(capsys, "inspect", url, code=2))


def test_folders_are_made_on_a_file_system_that_cannot_rename(tmp_path, monkeypatch):
    monkeypatch.delattr(OtherFileSystem, "mv")
    monkeypatch.setattr(OtherFileSystem, "makedirs", OtherFileSystem._local.makedirs)
    url = f"other://{tmp_path}/my logs/log"
    (trainer := Trainer(url, allow_unfenced=True)).publish(2)
    assert not isinstance(open_store(url), FileServerStore) and trainer.is_served_by(synced(url))


def test_a_file_url_is_a_local_store(tmp_path):
    store = open_store(tmp_path.as_uri())
    store.create("data/a", b"x")
    assert isinstance(store, LocalStore) and (tmp_path / "data" / "a").read_bytes() == b"x"
