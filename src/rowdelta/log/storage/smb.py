"""A connection to an SMB server, such as Samba or Windows."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import fsspec
import smbclient
import tenacity
from smbprotocol.connection import Connection
from smbprotocol.exceptions import SMBOSError
from smbprotocol.file_info import FileInformationClass
from smbprotocol.header import NtStatus

from rowdelta.log.storage.failures import MissingBucketError

_BUSY_SECONDS = 10  # how long a file that is replaced waits for its readers
_CHUNK_BYTES = 8 << 20  # the most that a server sends at once
_UNSUPPORTED = (NtStatus.STATUS_NOT_SUPPORTED, NtStatus.STATUS_INVALID_DEVICE_REQUEST)
_ERRNOS = {
    NtStatus.STATUS_ACCESS_DENIED: errno.EACCES,
    NtStatus.STATUS_DELETE_PENDING: errno.ENOENT,  # it goes once its last reader has closed it
}


class SmbConnection:
    """A ``FileServerConnection`` through smbclient, to the address that fsspec has parsed.

    It does not use smbclient's own pool of connections, which a forked child would inherit.
    """

    renames_exclusively = True

    def __init__(self, filesystem: fsspec.AbstractFileSystem) -> None:
        self._host, self._port = filesystem.host, filesystem.port or 445
        self._connections: dict[str, Any] = {}
        self._options = {
            "port": self._port,
            "username": filesystem.username,
            "password": filesystem.password,
            "encrypt": filesystem.encrypt,
            "connection_timeout": filesystem.timeout,
            "connection_cache": self._connections,
        }

    def list(self, folder: str) -> list[str]:
        try:
            return list(self._list(folder))
        except FileNotFoundError:
            self._check_share(folder.lstrip("/").partition("/")[0])
            raise

    def read(self, path: str, start: int, limit: int) -> bytes:
        with _builtin_errors(), self._open(path, "rb") as file:
            left = min(limit, file.seek(0, os.SEEK_END) - start)
            file.seek(start)
            chunks = []
            while left > 0 and (chunk := file.read(min(left, _CHUNK_BYTES))):
                chunks.append(chunk)
                left -= len(chunk)
        return b"".join(chunks)

    def stamp(self, path: str) -> str:
        with _builtin_errors():
            found = smbclient.stat(self._unc(path), **self._connected())
        return f"{found.st_ino} {found.st_size} {found.st_mtime_ns}"

    def upload(self, path: str, data: bytes) -> None:
        with _builtin_errors(), self._open(path, "wb") as file:
            rest = memoryview(data)
            while rest:
                rest = rest[file.write(rest) :]
            file.flush()  # to the server's disk

    def make_folder(self, folder: str) -> None:
        with _builtin_errors():
            smbclient.mkdir(self._unc(folder), **self._connected())

    def rename(self, source: str, target: str) -> None:
        """Rename by a hard link. Samba's own rename looks first, so two at once can both win."""
        paths = self._unc(source), self._unc(target)
        with _builtin_errors():
            try:
                smbclient.link(*paths, **self._connected())
            except SMBOSError as error:
                if error.ntstatus not in _UNSUPPORTED:
                    raise
                smbclient.rename(*paths, **self._connected())
            else:
                smbclient.remove(paths[0], **self._connected())

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(PermissionError),
        stop=tenacity.stop_after_delay(_BUSY_SECONDS),
        wait=tenacity.wait_random_exponential(multiplier=0.005, max=0.1),
        reraise=True,
    )
    def replace(self, source: str, target: str) -> None:
        """Replace a file. The server denies that for as long as anyone has it open."""
        with _builtin_errors():
            smbclient.replace(self._unc(source), self._unc(target), **self._connected())

    def remove(self, path: str) -> None:
        with _builtin_errors():
            smbclient.remove(self._unc(path), **self._connected())

    def close(self) -> None:
        for connection in self._connections.values():
            connection.disconnect(close=False)

    def _list(self, folder: str) -> Sequence[str]:
        # ``listdir`` would keep others from changing the folder meanwhile.
        with _builtin_errors(), self._open(folder, "rb", file_type="dir") as opened:
            entries = opened.query_directory("*", FileInformationClass.FILE_NAMES_INFORMATION)
            names = [entry["file_name"].get_value().decode("utf-16-le") for entry in entries]
        return [name for name in names if name not in (".", "..")]

    def _check_share(self, share: str) -> None:
        try:
            self.stamp(f"/{share}")
        except FileNotFoundError as error:
            raise MissingBucketError(f"the share {share!r} does not exist") from error

    def _connected(self) -> dict[str, Any]:
        """Connect if need be, and return the options that make smbclient use that connection.

        smbclient would give all connections one client id. Samba then moves them into one process,
        and can leave one without an answer if several begin at once.
        """
        if not any(each.transport.connected for each in self._connections.values()):
            connection = Connection(uuid.uuid4(), self._host, self._port)
            connection.connect(timeout=self._options["connection_timeout"])
            self._connections[f"{self._host.lower()}:{self._port}"] = connection
        return self._options

    def _open(self, path: str, mode: str, **options: Any) -> Any:
        """Open a file without a buffer, and let others read, write and delete it meanwhile."""
        options = {"buffering": 0, "share_access": "rwd", **options, **self._connected()}
        return smbclient.open_file(self._unc(path), mode, **options)

    def _unc(self, path: str) -> str:
        return f"//{self._host}{path}".replace("/", "\\")


@contextlib.contextmanager
def _builtin_errors() -> Iterator[None]:
    """Raise FileNotFoundError and the like, where smbclient has one class for all."""
    try:
        yield
    except SMBOSError as error:
        raise OSError(_ERRNOS.get(error.ntstatus, error.errno), str(error)) from error
