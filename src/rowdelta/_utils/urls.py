"""Reads and writes single files that a user names by a path or by an fsspec URL."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rowdelta._utils import atomic
from rowdelta._utils.arguments import check_type
from rowdelta._utils.redaction import hiding_secrets_of, redacted
from rowdelta.errors import ArgumentError, FormatError, InstallError, StreamError

StorageOptions = Mapping[str, Any] | None

_BLOCK_BYTES = 8 << 20

# The extra that installs each protocol's client.
_EXTRAS = {
    **dict.fromkeys(["s3", "s3a"], "s3"),
    **dict.fromkeys(["gs", "gcs"], "gcs"),
    **dict.fromkeys(["az", "abfs", "abfss"], "azure"),
    **dict.fromkeys(["sftp", "ssh"], "sftp"),
    "smb": "smb",
}


def resolve(url: str, options: Mapping[str, Any]) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return a URL's file system, which caches no listing, and the URL's path there."""
    protocols = [layer.partition("://")[0] for layer in url.split("::")]
    settings = {**_defaults_for(protocols[0]), **options}
    innermost = protocols[-1]
    if len(protocols) > 1 and "://" in url.rpartition("::")[2]:
        # fsspec gives an inner layer only the options under its protocol. A cached outer layer
        # would bring its own inner one.
        settings[innermost] = {**_defaults_for(innermost), **options.get(innermost, {})}
        settings["skip_instance_cache"] = True
    with hiding_secrets_of(url):
        try:
            filesystem, path = fsspec.core.url_to_fs(url, **settings)
        except ImportError as error:
            advice = f'. Install ".[{_EXTRAS[innermost]}]".' if innermost in _EXTRAS else ""
            raise InstallError(f"cannot open {redacted(url)!r}: {error}{advice}") from error
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"cannot open {redacted(url)!r}: {error}") from error
        except Exception as error:  # some clients connect at once, and each has its own errors
            raise StreamError(f"cannot open {redacted(url)!r}: {error}") from error
    return filesystem, path


def _defaults_for(protocol: str) -> dict[str, Any]:
    if protocol in ("sftp", "ssh"):
        # It has no cache of listings, and hands unknown options to paramiko, which refuses them. An
        # instance is one connection, which threads cannot share.
        return {"skip_instance_cache": True}
    return {"use_listings_cache": False}


class File:
    """A file that may be local or remote. A failure to reach it is a FormatError that names it."""

    def __init__(self, where: str | os.PathLike[str], options: StorageOptions = None) -> None:
        check_type("storage_options", options, Mapping | None, "a dict")
        self._url = self._path = os.fspath(where)
        self.name = redacted(self._url)
        self._remote: fsspec.AbstractFileSystem | None = None
        if "://" in self.name:  # a plain path bypasses fsspec, which reads "::" as a chain
            # A file system of its own, since a transaction covers all of an instance's writes.
            settings = {"skip_instance_cache": True, **(options or {})}
            filesystem, self._path = resolve(self._url, settings)
            if not isinstance(filesystem, LocalFileSystem):
                self._remote = filesystem

    def __str__(self) -> str:
        return repr(self.name)

    def kind(self) -> str | None:
        """Return ``"file"`` or ``"directory"``, or None if nothing is there."""
        with self._as_format_error("read"):
            if self._remote is None:
                if not os.path.exists(self._path):
                    return None
                return "directory" if os.path.isdir(self._path) else "file"
            try:
                return self._remote.info(self._path)["type"]
            except FileNotFoundError:
                return None

    def open(self) -> IO[bytes]:
        """Open the file for reading. Only the parts of a remote file that are read are fetched."""
        with self._as_format_error("read"):
            if self._remote is None:
                return open(self._path, "rb")
            return self._remote.open(self._path, "rb", block_size=1 << 16)

    @contextlib.contextmanager
    def fetched(self) -> Iterator["File"]:
        """Yield a local file of the same name and bytes. A download lasts until the block ends."""
        if self._remote is None:
            yield self
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = File(Path(folder, "download"))
            with (
                self._as_format_error("read"),
                self._remote.open(self._path, "rb", block_size=_BLOCK_BYTES) as source,
                open(copy.name, "wb") as out,
            ):
                shutil.copyfileobj(source, out, _BLOCK_BYTES)
            copy.name = self.name
            yield copy

    @contextlib.contextmanager
    def written(self) -> Iterator[IO[bytes]]:
        """Yield a stream whose bytes become the file, but only if the block succeeds."""
        if self._remote is None:
            with self.staged("upload") as temporary, temporary.open("wb") as out:
                yield out
            return
        remote = self._remote
        with (
            self._as_format_error("write"),
            remote.transaction,
            remote.open(self._path, "wb") as out,
        ):
            yield out

    @contextlib.contextmanager
    def staged(self, name: str) -> Iterator[Path]:
        """Yield a local path that becomes the file if the block succeeds. Its folder is scratch."""
        if self._remote is None:
            with atomic.output_file(self._path, name) as temporary:
                yield temporary
            return
        with tempfile.TemporaryDirectory() as folder:
            temporary = Path(folder, name)
            yield temporary
            with temporary.open("rb") as source, self.written() as out:
                shutil.copyfileobj(source, out, _BLOCK_BYTES)

    def hiding_secrets(self) -> contextlib.AbstractContextManager[None]:
        """Mask the URL's secrets in a block's errors. Read ``open``'s stream in such a block."""
        return hiding_secrets_of(self._url)

    @contextlib.contextmanager
    def _as_format_error(self, verb: str) -> Iterator[None]:
        with self.hiding_secrets():
            try:
                yield
            except FileNotFoundError as error:
                raise FormatError(f"cannot {verb} {self}: No such file or directory") from error
            except Exception as error:  # each client library has errors of its own
                reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
                raise FormatError(f"cannot {verb} {self}: {reason}") from error
