"""A connection to an SFTP server."""

import contextlib
import io

import fsspec

_TIMEOUT_SECONDS = 60  # of silence, after which the connection counts as broken


class SftpConnection:
    """A ``FileServerConnection`` through the paramiko client that fsspec has opened.

    The protocol's own rename refuses to replace a file. OpenSSH does it with a hard link, so one of
    several racing writers wins.
    """

    renames_exclusively = True

    def __init__(self, filesystem: fsspec.AbstractFileSystem) -> None:
        self._ssh, self._sftp = filesystem.client, filesystem.ftp
        self._sftp.get_channel().settimeout(_TIMEOUT_SECONDS)

    def list(self, folder: str) -> list[str]:
        return self._sftp.listdir(folder)

    def read(self, path: str, start: int, limit: int) -> bytes:
        with self._sftp.open(path, "rb") as file:
            end = min(start + limit, file.stat().st_size)
            file.seek(start)
            file.prefetch(end)  # asks for all blocks at once, instead of waiting for each
            # paramiko takes quadratic time to join the blocks of one large read.
            step = file.MAX_REQUEST_SIZE
            return b"".join(file.read(min(step, end - at)) for at in range(start, end, step))

    def stamp(self, path: str) -> str:
        found = self._sftp.stat(path)
        return f"{found.st_size} {found.st_mtime}"

    def upload(self, path: str, data: bytes) -> None:
        self._sftp.putfo(io.BytesIO(data), path, confirm=True)

    def make_folder(self, folder: str) -> None:
        self._sftp.mkdir(folder)

    def rename(self, source: str, target: str) -> None:
        try:
            self._sftp.rename(source, target)
        except OSError as error:  # the protocol has no code for "it exists"
            with contextlib.suppress(FileNotFoundError):
                self._sftp.stat(target)
                raise FileExistsError(target) from error
            raise

    def replace(self, source: str, target: str) -> None:
        self._sftp.posix_rename(source, target)

    def remove(self, path: str) -> None:
        self._sftp.remove(path)

    def close(self) -> None:
        self._ssh.close()
