"""A connection to an FTP server."""

import contextlib
import ftplib
import io
import ssl
from collections.abc import Iterator

import fsspec

_BLOCK_BYTES = 1 << 20


class FtpConnection:
    """A ``FileServerConnection`` through the ftplib client that fsspec has opened.

    fsspec's own methods list a whole folder for each file, and take a failed transfer for a missing
    file. The protocol's rename replaces a file without asking, so it cannot fence.
    """

    renames_exclusively = False

    def __init__(self, filesystem: fsspec.AbstractFileSystem) -> None:
        self._filesystem = filesystem  # it closes the client when it is collected
        self._ftp: ftplib.FTP = filesystem.ftp

    def list(self, folder: str) -> list[str]:
        with _builtin_errors():
            self._ftp.cwd(folder)  # servers read a listing's argument as a pattern
            return [name for name in self._ftp.nlst() if name not in (".", "..")]

    def read(self, path: str, start: int, limit: int) -> bytes:
        size = self._size(path)
        if start and start >= size:  # servers refuse to start there
            return b""
        data = bytearray()
        with _builtin_errors(), self._ftp.transfercmd(f"RETR {path}", start or None) as channel:
            while len(data) <= limit and (block := channel.recv(_BLOCK_BYTES)):
                data += block
            is_cut_short = len(data) > limit
            if isinstance(channel, ssl.SSLSocket) and not is_cut_short:
                channel.unwrap()
        try:
            self._ftp.voidresp()
        except ftplib.error_temp:
            if not is_cut_short:
                raise
        return bytes(data[:limit])

    def stamp(self, path: str) -> str:
        with _builtin_errors():
            return f"{self._size(path)} {self._ftp.voidcmd(f'MDTM {path}')}"

    def upload(self, path: str, data: bytes) -> None:
        with _builtin_errors():
            self._ftp.storbinary(f"STOR {path}", io.BytesIO(data), _BLOCK_BYTES)

    def make_folder(self, folder: str) -> None:
        self._ftp.mkd(folder)

    def rename(self, source: str, target: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._size(target)
            raise FileExistsError(target)
        self.replace(source, target)

    def replace(self, source: str, target: str) -> None:
        self._ftp.rename(source, target)

    def remove(self, path: str) -> None:
        with _builtin_errors():
            self._ftp.delete(path)

    def close(self) -> None:
        self._ftp.close()

    def _size(self, path: str) -> int:
        with _builtin_errors():
            self._ftp.voidcmd("TYPE I")  # a listing leaves the connection in text mode
            return self._ftp.size(path) or 0


@contextlib.contextmanager
def _builtin_errors() -> Iterator[None]:
    """Raise FileNotFoundError or PermissionError. FTP has the same codes for both."""
    try:
        yield
    except ftplib.error_perm as error:
        reply = str(error)
        if not reply.startswith(("550", "553")):
            raise
        if any(word in reply.lower() for word in ("denied", "privileges")):
            raise PermissionError(reply) from error
        raise FileNotFoundError(reply) from error
