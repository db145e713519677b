"""Stores on a file server, which has real folders and shows a file while it is being written."""

import contextlib
import os
import posixpath
import threading
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import fsspec

from rowdelta._utils import forks
from rowdelta.log.format.records import Buffer
from rowdelta.log.storage.buffers import Allocate
from rowdelta.log.storage.failures import as_os_errors

_T = TypeVar("_T")

_MAX_CONNECTIONS = 4  # servers limit how many one client may open
# The errors that are a server's answer. After any other, the state of the connection is unknown.
_ANSWERS = (FileNotFoundError, FileExistsError, PermissionError)


class FileServerConnection(Protocol):
    """A connection to a file server, for one thread at a time. Paths are the server's.

    A missing file or folder is a FileNotFoundError.
    """

    renames_exclusively: bool  # whether the server itself refuses to rename onto a file

    def __init__(self, filesystem: fsspec.AbstractFileSystem) -> None: ...

    def list(self, folder: str) -> list[str]:
        """Return the names in a folder."""

    def read(self, path: str, start: int, limit: int) -> bytes:
        """Return up to ``limit`` bytes from the offset ``start``."""

    def stamp(self, path: str) -> str:
        """Return text that changes when the file does."""

    def upload(self, path: str, data: bytes) -> None:
        """Write a new file, in a folder that exists."""

    def make_folder(self, folder: str) -> None:
        """Make a folder, in one that exists. Raise any error if it is there already."""

    def rename(self, source: str, target: str) -> None:
        """Rename a file, or raise FileExistsError."""

    def replace(self, source: str, target: str) -> None:
        """Rename a file onto one that exists."""

    def remove(self, path: str) -> None:
        """Delete a file."""

    def close(self) -> None:
        """End the connection, without waiting for the server."""


class FileServerStore:
    """A ``Store`` on a file server, such as SFTP or SMB.

    It writes each file under a temporary name, and then renames it. ``first`` is an open
    connection, and ``connect`` opens another.
    """

    def __init__(
        self,
        url: str,
        first: FileServerConnection,
        connect: Callable[[], FileServerConnection],
        root: str,
    ) -> None:
        self.url = url
        self.creates_exclusively = first.renames_exclusively
        self._root = root.rstrip("/")
        self._pool = _Pool(first, connect)

    def exists(self) -> bool:
        return bool(self.list(""))

    def list(self, folder: str) -> list[str]:
        try:
            return sorted(self._pool.run(lambda server: server.list(self._path(folder))))
        except FileNotFoundError:
            return []

    def read(self, name: str, limit: int) -> bytes:
        return self.read_at(name, 0, limit)

    def read_large(self, name: str, limit: int, allocate: Allocate) -> Buffer:
        return self.read_at(name, 0, limit)

    def read_at(self, name: str, start: int, limit: int) -> bytes:
        return self._pool.run(lambda server: server.read(self._path(name), start, limit))

    def stamp(self, name: str) -> str:
        return self._pool.run(lambda server: server.stamp(self._path(name)))

    def write(self, name: str, *parts: Buffer) -> None:
        self._put(name, parts, exclusive=False)

    def create(self, name: str, data: bytes) -> None:
        self._put(name, [data], exclusive=True)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._pool.run(lambda server: server.remove(self._path(name)))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _put(self, name: str, parts: Sequence[Buffer], exclusive: bool) -> None:
        path, data = self._path(name), b"".join(parts)
        temporaries = []  # one for each attempt, since the server may still be renaming the last

        def upload_and_rename(server: FileServerConnection) -> None:
            temporaries.append(f"{name}.{uuid.uuid4().hex}.tmp")  # a form that retention knows
            temporary = self._path(temporaries[-1])
            try:
                server.upload(temporary, data)
            except FileNotFoundError:
                _make_folders(server, posixpath.dirname(path))
                server.upload(temporary, data)
            try:
                server.rename(temporary, path)
            except FileExistsError:
                if exclusive:
                    raise
                server.replace(temporary, path)

        try:
            self._pool.run(upload_and_rename)
        except OSError:
            with contextlib.suppress(OSError):
                for temporary in temporaries:
                    self.remove(temporary)
            raise


def _make_folders(server: FileServerConnection, folder: str) -> None:
    """Make a folder and those above it, which other writers may be doing too."""
    parent = posixpath.dirname(folder)
    try:
        server.list(folder)
    except FileNotFoundError:
        if parent not in ("", folder):
            _make_folders(server, parent)
        try:
            server.make_folder(folder)
        except Exception as error:
            try:
                server.list(folder)
            except FileNotFoundError:
                raise error from None


class _Pool:
    """Lends each call a connection of its own, and replaces those that have broken."""

    # In a forked child, the parent's. Collecting one could send the server a goodbye.
    _inherited: list[FileServerConnection] = []  # noqa: RUF012

    def __init__(
        self, first: FileServerConnection, connect: Callable[[], FileServerConnection]
    ) -> None:
        self._connect = connect
        self._idle = [first]
        self._room = threading.Semaphore(_MAX_CONNECTIONS)
        closer = weakref.finalize(self, _close_all, self._idle)
        closer.atexit = False  # a publisher still writes while the interpreter exits
        forks.watch(self)

    def run(self, call: Callable[[FileServerConnection], _T]) -> _T:
        """Make a call. If a used connection fails, as after an idle timeout, try a new one."""
        with self._room, as_os_errors():
            try:
                used = self._idle.pop()
            except IndexError:
                return self._run_on(self._connect(), call)
            try:
                return self._run_on(used, call)
            except _ANSWERS:
                raise
            except Exception:
                return self._run_on(self._connect(), call)

    def after_fork(self) -> None:
        self._inherited.extend(self._idle)
        self._idle.clear()
        self._room = threading.Semaphore(_MAX_CONNECTIONS)

    def _run_on(
        self, connection: FileServerConnection, call: Callable[[FileServerConnection], _T]
    ) -> _T:
        try:
            result = call(connection)
        except _ANSWERS:
            self._idle.append(connection)
            raise
        except BaseException:
            _close_all([connection])
            raise
        self._idle.append(connection)
        return result


def _close_all(connections: list[FileServerConnection]) -> None:
    for connection in connections:
        with contextlib.suppress(Exception):
            connection.close()


class FsspecConnection:
    """A ``FileServerConnection`` through fsspec's common methods, as for HDFS."""

    renames_exclusively = False

    def __init__(self, filesystem: fsspec.AbstractFileSystem) -> None:
        self._filesystem = filesystem

    def list(self, folder: str) -> list[str]:
        paths = self._filesystem.ls(folder, detail=False)
        return [posixpath.basename(path.rstrip("/")) for path in paths]

    def read(self, path: str, start: int, limit: int) -> bytes:
        with self._filesystem.open(path, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(min(start, size))
            rest = max(0, size - start)
            return file.read(min(limit, rest))  # it may allocate all that it is asked for

    def stamp(self, path: str) -> str:
        return self._filesystem.ukey(path)

    def upload(self, path: str, data: bytes) -> None:
        self._filesystem.pipe_file(path, data)

    def make_folder(self, folder: str) -> None:
        self._filesystem.mkdir(folder)

    def rename(self, source: str, target: str) -> None:
        if self._filesystem.exists(target):
            raise FileExistsError(target)
        self._filesystem.mv(source, target)

    def replace(self, source: str, target: str) -> None:
        with contextlib.suppress(FileExistsError):
            self._filesystem.mv(source, target)
        if self._filesystem.exists(source):  # some servers cannot rename onto a file
            self._filesystem.rm_file(target)
            self._filesystem.mv(source, target)

    def remove(self, path: str) -> None:
        self._filesystem.rm_file(path)

    def close(self) -> None:
        """Do nothing, since fsspec may share the file system with other code."""
