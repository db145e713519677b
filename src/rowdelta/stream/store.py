"""A directory reached through fsspec, with the atomic writes that a log needs."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rowdelta.errors import ArgumentError, InstallError

Url = str | os.PathLike[str]


class Store:
    """Every failure to reach the store is an OSError, whichever client library is behind it."""

    def __init__(self, url: Url, options: Mapping[str, Any] | None = None) -> None:
        self.url = os.fspath(url)
        if not self.url:
            raise ArgumentError("url must not be empty")
        self._fs: Any
        if "://" not in self.url:  # a plain path stays text: fsspec would read "::" as a chain
            self._fs, self._root = LocalFileSystem(), os.path.abspath(os.path.expanduser(self.url))
            return
        try:
            settings = {"use_listings_cache": False, **(options or {})}
            self._fs, self._root = fsspec.core.url_to_fs(self.url, **settings)
        except ImportError as error:
            raise InstallError(
                f'cannot open {self.url!r}: {error}. For S3, install ".[s3]".'
            ) from error
        except ValueError as error:
            raise ArgumentError(f"cannot open {self.url!r}: {error}") from error

    def describe(self, name: str) -> str:
        return repr(f"{self.url.rstrip('/')}/{name}")

    def list(self, folder: str) -> list[str]:
        with self._errors():
            try:
                paths = self._fs.ls(self._path(folder), detail=False)
            except FileNotFoundError:
                return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def read(self, name: str, limit: int) -> bytes:
        """The file, or its first ``limit`` bytes."""
        with self._errors():
            size = min(limit, self._fs.size(self._path(name)))
            return self._fs.cat_file(self._path(name), start=0, end=size) if size else b""

    def write(self, name: str, data: bytes, exclusive: bool = False) -> None:
        """Durably, and visible whole or not at all. ``exclusive`` raises FileExistsError."""
        if isinstance(self._fs, LocalFileSystem):
            _write_local(self._path(name), data, exclusive)
            return
        with self._errors():
            path = self._path(name)
            try:
                self._fs.pipe_file(path, data, mode="create" if exclusive else "overwrite")
            except OSError as error:  # s3fs reports a failed precondition as an invalid argument
                if exclusive and self._fs.exists(path):
                    raise FileExistsError(path) from error
                raise

    def remove(self, name: str) -> None:
        with self._errors(), contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            raise
        except Exception as error:
            raise OSError(f"{type(error).__name__}: {error}") from error


def _write_local(path: str, data: bytes, exclusive: bool) -> None:
    """fsspec's local writes are visible before they finish, so these go through a rename."""
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
        _sync_folder(os.path.dirname(folder))
    temporary = f"{path}.{uuid.uuid4().hex}.tmp"
    try:
        with open(temporary, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        (os.link if exclusive else os.replace)(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
    _sync_folder(folder)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
