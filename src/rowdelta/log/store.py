"""Where a log's files are kept: the ``Store`` protocol, and the stores that a URL can name."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from rowdelta import atomic
from rowdelta.errors import ArgumentError, InstallError

Url = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None


class Store(Protocol):
    """Files under names such as ``folder/file``. tests/log/test_store.py holds a store to this.

    A file is visible whole or not at all, and is durable and visible to every client once the
    call that wrote it has returned. Every failure is an OSError. A write that raises may still
    have happened.
    """

    url: str

    def list(self, folder: str) -> list[str]:
        """The names in ``folder``, sorted. A folder that does not exist is empty."""

    def read(self, name: str, limit: int) -> bytes:
        """The file, or its first ``limit`` bytes. Raises FileNotFoundError."""

    def write(self, name: str, data: bytes) -> None:
        """Make the file, or replace it."""

    def create(self, name: str, data: bytes) -> None:
        """Make the file, or raise FileExistsError. Of several callers at once, one succeeds."""

    def remove(self, name: str) -> None:
        """Delete the file, if there is one."""


def open_store(url: Url, options: StorageOptions = None) -> Store:
    """The store of a directory or an fsspec URL. Nothing is read or written yet."""
    url = os.fspath(url)
    if not url:
        raise ArgumentError("url must not be empty")
    if "://" not in url:  # a plain path stays text: fsspec would read "::" as a chain
        return LocalStore(url, LocalFileSystem(), os.path.abspath(os.path.expanduser(url)))
    try:
        settings = {"use_listings_cache": False, **(options or {})}
        filesystem, root = fsspec.core.url_to_fs(url, **settings)
    except ImportError as error:
        raise InstallError(f'cannot open {url!r}: {error}. For S3, install ".[s3]".') from error
    except ValueError as error:
        raise ArgumentError(f"cannot open {url!r}: {error}") from error
    if isinstance(filesystem, LocalFileSystem):
        return LocalStore(url, filesystem, root)
    if isinstance(filesystem, MemoryFileSystem):
        return MemoryStore(url, filesystem, root)
    return FsspecStore(url, filesystem, root)


class FsspecStore:
    """An object store such as S3, whose own writes are atomic and can be conditional."""

    def __init__(self, url: str, filesystem: fsspec.AbstractFileSystem, root: str) -> None:
        self.url = url
        self._filesystem = filesystem
        self._root = root.rstrip("/")

    def list(self, folder: str) -> list[str]:
        try:
            with _as_os_errors():
                paths = self._filesystem.ls(self._path(folder), detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def read(self, name: str, limit: int) -> bytes:
        path = self._path(name)
        with _as_os_errors():
            size = min(limit, self._filesystem.size(path))
            if size == 0:  # S3 refuses an empty range
                return b""
            return self._filesystem.cat_file(path, start=0, end=size)

    def write(self, name: str, data: bytes) -> None:
        with _as_os_errors():
            self._filesystem.pipe_file(self._path(name), data, mode="overwrite")

    def create(self, name: str, data: bytes) -> None:
        path = self._path(name)
        with _as_os_errors():
            try:
                self._filesystem.pipe_file(path, data, mode="create")
            except OSError as error:  # s3fs reports a failed precondition as an invalid argument
                if self._filesystem.exists(path):
                    raise FileExistsError(path) from error
                raise

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            self._filesystem.rm_file(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"


class LocalStore(FsspecStore):
    """A directory. fsspec's local writes are visible before they finish, so these are our own."""

    def write(self, name: str, data: bytes) -> None:
        self._put(name, data, exclusive=False)

    def create(self, name: str, data: bytes) -> None:
        self._put(name, data, exclusive=True)

    def _put(self, name: str, data: bytes, exclusive: bool) -> None:
        path = Path(self._path(name))
        if not path.parent.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
            atomic.sync_folder(path.parent.parent)
        with atomic.writing(path, exclusive=exclusive) as temporary:
            temporary.write_bytes(data)


class MemoryStore(FsspecStore):
    """``memory://``, within one process. fsspec checks and then writes, so racers need a lock."""

    _creating = threading.Lock()

    def create(self, name: str, data: bytes) -> None:
        with self._creating:
            super().create(name, data)


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Each client library has errors of its own."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error
