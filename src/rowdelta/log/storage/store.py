"""Where a log's files are kept: the ``Store`` protocol, and the stores that a URL can name."""

import contextlib
import importlib
import os
import posixpath
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

import fsspec
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from rowdelta._utils import atomic, exits, forks, urls
from rowdelta._utils.arguments import check_path, check_type
from rowdelta._utils.locks import Mutex
from rowdelta._utils.redaction import hiding_secrets_of, redacted
from rowdelta._utils.urls import StorageOptions
from rowdelta._utils.worker import run_with_timeout
from rowdelta.errors import ArgumentError, StreamError
from rowdelta.log.format.records import Buffer
from rowdelta.log.storage import failures
from rowdelta.log.storage.buffers import HUGE_PAGE_BYTES, Allocate
from rowdelta.log.storage.failures import as_os_errors
from rowdelta.log.storage.file_server import FileServerConnection, FileServerStore, FsspecConnection

Url = str | os.PathLike[str]

LARGE_BYTES = HUGE_PAGE_BYTES  # from this size on, a data file is read with ``read_large``
_FLUSH_BYTES = 2 << 20

_T = TypeVar("_T")

# The packages whose file systems make a file with one conditional request. fsspec's own default
# looks and then writes, so that two racing writers both succeed.
_CONDITIONAL_WRITERS = {"s3fs", "gcsfs", "adlfs"}
# For each of fsspec's file servers, the module and class of its connection. It is imported on first
# use, since it needs a client library.
_CONNECTIONS = {
    "fsspec.implementations.sftp": ("sftp", "SftpConnection"),
    "fsspec.implementations.smb": ("smb", "SmbConnection"),
    "fsspec.implementations.ftp": ("ftp", "FtpConnection"),
}


class Store(Protocol):
    """A file store with names such as ``folder/file``. Each must pass tests/log/test_store.py.

    A file is visible whole or not at all, and is durable and visible to every client once the call
    that wrote it has returned. Every failure is an OSError. A write that raises may still have
    happened. ``url`` is for messages, and has a mask in place of any secret.
    """

    url: str

    @property
    def creates_exclusively(self) -> bool:
        """Whether ``create`` can be trusted to pick one of several callers."""

    def exists(self) -> bool:
        """Return whether the root exists. On a server, an empty one counts as missing."""

    def list(self, folder: str) -> list[str]:
        """Return the names in ``folder``, sorted. A folder that does not exist is empty."""

    def read(self, name: str, limit: int) -> bytes:
        """Return the file, or its first ``limit`` bytes. Raises FileNotFoundError."""

    def read_large(self, name: str, limit: int, allocate: Allocate) -> Buffer:
        """Return what ``read`` would, in a buffer from ``allocate`` if that is quicker."""

    def read_at(self, name: str, start: int, limit: int) -> bytes:
        """Return up to ``limit`` bytes from the offset ``start``. Raises FileNotFoundError."""

    def stamp(self, name: str) -> str:
        """Return text that changes when the file does, like an ETag. Raises FileNotFoundError."""

    def write(self, name: str, *parts: Buffer) -> None:
        """Make the file from these parts, or replace it."""

    def create(self, name: str, data: bytes) -> None:
        """Make the file, or raise FileExistsError. Of several callers at once, one makes it.

        That one too gets FileExistsError if its client has lost the answer and asked again.
        """

    def remove(self, name: str) -> None:
        """Delete the file, if there is one."""


def open_store(url: Url, options: StorageOptions = None) -> Store:
    """Return the store for a directory or an fsspec URL. Nothing is read or written yet."""
    check_path("url", url)
    check_type("storage_options", options, Mapping | None, "a dict")
    url = os.fspath(url)
    if not url:
        raise ArgumentError("url must not be empty")
    if "://" not in url:  # a plain path stays text: fsspec would read "::" as a chain
        return LocalStore(url, LocalFileSystem, os.path.abspath(os.path.expanduser(url)))
    filesystem, root = _connect(url, options or {})
    if isinstance(filesystem, LocalFileSystem):
        return LocalStore(redacted(url), LocalFileSystem, root)
    if isinstance(filesystem, MemoryFileSystem):
        return MemoryStore(redacted(url), MemoryFileSystem, root)

    def connect() -> fsspec.AbstractFileSystem:
        return _connect(url, options or {})[0]

    store: Store
    if (kind := _connection_class(filesystem)) is not None:
        store = FileServerStore(redacted(url), kind(filesystem), lambda: kind(connect()), root)
    else:
        store = FsspecStore(redacted(url), connect, root)
    return store if store.url == url else _StoreWithSecrets(store, url)


def address_of(url: Url) -> str:
    """Normalize a log's URL, so that its usual spellings give one text, without secrets."""
    url = os.fspath(url).removeprefix("file://")
    if "://" in url:
        return redacted(url).rstrip("/")
    return os.path.realpath(os.path.expanduser(url))


def _connect(url: str, options: Mapping[str, Any]) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system that holds the log, with no cache in between, and the log's path.

    A log's files and listings change. Of the layers that a chained URL can put in front of a store,
    only ``dir::`` passes that on: a cache or an archive goes on showing what it saw first.
    """
    layers, _, last = url.rpartition("::")
    is_chained = "://" in last and bool(layers)
    if is_chained and layers.partition("://")[0] != "dir":
        raise _cannot_follow(url)
    filesystem, root = urls.resolve(url, options)
    while isinstance(filesystem, DirFileSystem):
        filesystem, root = filesystem.fs, posixpath.join(filesystem.path, root.lstrip("/"))
    if isinstance(filesystem, CachingFileSystem | AbstractArchiveFileSystem):
        raise _cannot_follow(url)
    if isinstance(filesystem, AsyncFileSystem) and not filesystem.asynchronous:
        exits.keep_usable(filesystem.loop)
    return filesystem, root


def _connection_class(filesystem: fsspec.AbstractFileSystem) -> type[FileServerConnection] | None:
    """Return how to talk to a server that has real folders, or None for an object store."""
    for cls in type(filesystem).__mro__:
        if cls.__module__ in _CONNECTIONS:
            module, name = _CONNECTIONS[cls.__module__]
            return getattr(importlib.import_module(f"{__package__}.{module}"), name)
    # fsspec's own ``mv`` copies and deletes. A file system that replaces it can rename.
    can_rename = type(filesystem).mv is not fsspec.AbstractFileSystem.mv
    return FsspecConnection if can_rename and not _writes_conditionally(filesystem) else None


def _writes_conditionally(filesystem: fsspec.AbstractFileSystem) -> bool:
    packages = {cls.__module__.partition(".")[0] for cls in type(filesystem).__mro__}
    return not packages.isdisjoint(_CONDITIONAL_WRITERS)


def _cannot_follow(url: str) -> ArgumentError:
    return ArgumentError(
        f"{redacted(url)!r} puts a cache or an archive in front of the log, which would hide new "
        "commits; give the URL of the store itself"
    )


class FsspecStore:
    """An object store such as S3, whose own writes are atomic and can be conditional.

    A forked child calls ``connect`` again, since a client's threads and sockets are the parent's.
    """

    def __init__(
        self, url: str, connect: Callable[[], fsspec.AbstractFileSystem], root: str
    ) -> None:
        self.url = url
        self._connect = connect
        self._root = root.rstrip("/")
        self._client: fsspec.AbstractFileSystem | None = connect()
        forks.watch(self)

    @property
    def creates_exclusively(self) -> bool:
        return _writes_conditionally(self._filesystem)

    def exists(self) -> bool:
        with self._as_store_errors():
            return self._filesystem.exists(self._root)

    def list(self, folder: str) -> list[str]:
        try:
            with self._as_store_errors():
                paths = self._filesystem.ls(self._path(folder), detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def read(self, name: str, limit: int) -> bytes:
        return self._read(self._path(name), 0, limit)

    def read_large(self, name: str, limit: int, allocate: Allocate) -> Buffer:
        return self.read(name, limit)

    def read_at(self, name: str, start: int, limit: int) -> bytes:
        return self._read(self._path(name), start, limit)

    def stamp(self, name: str) -> str:
        with self._as_store_errors():
            return self._filesystem.ukey(self._path(name))

    def write(self, name: str, *parts: Buffer) -> None:
        self._upload(self._path(name), b"".join(parts), "overwrite")

    def create(self, name: str, data: bytes) -> None:
        try:
            self._upload(self._path(name), data, "create")
        except OSError as error:
            if failures.is_failed_precondition(error):
                raise FileExistsError(self._path(name)) from error
            raise

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._as_store_errors():
            self._filesystem.rm_file(self._path(name))

    def after_fork(self) -> None:
        self._client = None

    @property
    def _filesystem(self) -> fsspec.AbstractFileSystem:
        if self._client is None:
            self._client = self._connect()
        return self._client

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _as_store_errors(self) -> contextlib.AbstractContextManager[None]:
        return failures.as_bucket_errors(self._root.partition("/")[0])

    def _upload(self, path: str, data: bytes, mode: str) -> None:
        with self._as_store_errors():
            try:
                self._filesystem.pipe_file(path, data, mode=mode)
            except FileNotFoundError:
                if self.creates_exclusively:  # these have no folders, and must not make a bucket
                    raise
                self._filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
                self._filesystem.pipe_file(path, data, mode=mode)

    def _read(self, path: str, start: int, limit: int) -> bytes:
        """Read in one request. Servers refuse a range that is empty or beyond the end."""
        with self._as_store_errors():
            try:
                data = self._filesystem.cat_file(path, start=start, end=start + max(limit, 1))
            except FileNotFoundError:
                raise
            except Exception:
                if self._filesystem.size(path) > start:
                    raise
                return b""
        return data[:limit]


class LocalStore(FsspecStore):
    """A local directory. It writes by itself, since fsspec's writes show before they finish."""

    creates_exclusively = True

    def read_large(self, name: str, limit: int, allocate: Allocate) -> Buffer:
        with as_os_errors(), open(self._path(name), "rb") as file:
            buffer = allocate(min(limit, os.fstat(file.fileno()).st_size))
            return buffer[: file.readinto(buffer)]

    def write(self, name: str, *parts: Buffer) -> None:
        self._put(name, parts, exclusive=False)

    def create(self, name: str, data: bytes) -> None:
        self._put(name, [data], exclusive=True)

    def _read(self, path: str, start: int, limit: int) -> bytes:
        with as_os_errors(), open(path, "rb") as file:
            rest = max(0, os.fstat(file.fileno()).st_size - start)
            file.seek(start)
            return file.read(min(limit, rest))  # it allocates as much as it is asked for

    def _put(self, name: str, parts: Iterable[Buffer], exclusive: bool) -> None:
        path = Path(self._path(name))
        if not path.parent.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
            atomic.sync_folder(path.parent.parent)
        with atomic.writing(path, exclusive=exclusive) as temporary, open(temporary, "wb") as file:
            flushed = 0
            for part in parts:
                file.write(part)
                # Linux takes this advice as a reason to start writing, which shortens the fsync.
                unflushed = file.tell() - flushed
                if unflushed >= _FLUSH_BYTES and sys.platform == "linux":
                    os.posix_fadvise(file.fileno(), flushed, unflushed, os.POSIX_FADV_DONTNEED)
                    flushed += unflushed


class MemoryStore(FsspecStore):
    """A ``memory://`` store, visible within one process.

    It needs a lock: fsspec checks and then writes, and fails to list a file as it is removed.
    """

    creates_exclusively = True
    _lock = Mutex("a memory:// log", StreamError)

    def list(self, folder: str) -> list[str]:
        return self._lock.run(super().list, folder)

    def create(self, name: str, data: bytes) -> None:
        self._lock.run(self._create, name, data)

    def remove(self, name: str) -> None:
        self._lock.run(super().remove, name)

    def after_fork(self) -> None:
        def refuse() -> fsspec.AbstractFileSystem:
            raise OSError("a memory:// log stays in the parent when a process forks")

        self._client = None
        self._connect = refuse

    def _create(self, name: str, data: bytes) -> None:
        """Create a file, without fsspec's own check, which goes through every file in memory."""
        if self._filesystem.isfile(self._path(name)):
            raise FileExistsError(self._path(name))
        super().write(name, data)


class WatchedStore:
    """Wraps a store, and calls ``on_answer`` whenever one of its calls has ended.

    With a ``timeout``, a call that takes longer raises. That suits readers only: a write that was
    given up on might still succeed.
    """

    def __init__(
        self, store: Store, on_answer: Callable[[], None], timeout: float | None = None
    ) -> None:
        self.timeout = timeout
        self.url = store.url
        self._store = store
        self._on_answer = on_answer

    @property
    def creates_exclusively(self) -> bool:
        return self._store.creates_exclusively

    def exists(self) -> bool:
        return self._call(self._store.exists)

    def list(self, folder: str) -> list[str]:
        return self._call(self._store.list, folder)

    def read(self, name: str, limit: int) -> bytes:
        return self._call(self._store.read, name, limit)

    def read_large(self, name: str, limit: int, allocate: Allocate) -> Buffer:
        return self._call(self._store.read_large, name, limit, allocate)

    def read_at(self, name: str, start: int, limit: int) -> bytes:
        return self._call(self._store.read_at, name, start, limit)

    def stamp(self, name: str) -> str:
        return self._call(self._store.stamp, name)

    def write(self, name: str, *parts: Buffer) -> None:
        self._call(self._store.write, name, *parts)

    def create(self, name: str, data: bytes) -> None:
        self._call(self._store.create, name, data)

    def remove(self, name: str) -> None:
        self._call(self._store.remove, name)

    def _call(self, method: Callable[..., _T], *args: object) -> _T:
        try:
            if self.timeout is None:
                return method(*args)
            late = TimeoutError(f"the store has made no progress for {self.timeout:g} s")
            return run_with_timeout(self.timeout, lambda: method(*args), late)
        finally:
            self._on_answer()


class _StoreWithSecrets(WatchedStore):
    """A store whose URL has a password or a signature, which its errors must not show."""

    def __init__(self, store: Store, secret_url: str) -> None:
        super().__init__(store, on_answer=lambda: None)
        self._secret_url = secret_url

    def _call(self, method: Callable[..., _T], *args: object) -> _T:
        with hiding_secrets_of(self._secret_url):
            return method(*args)
