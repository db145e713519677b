"""The files of a shared directory: who may use them, and how they are made and deleted."""

import contextlib
import errno
import mmap
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rowdelta.errors import ArgumentError, FormatError, StreamError
from rowdelta.types import PathLike

_GENERATION = re.compile(r"rowdelta-generation-([0-9]+)")
_FOR_A_GROUP = stat.S_ISGID | stat.S_IWGRP


class DamageError(FormatError):
    """The directory's state cannot be used, and has to be built again from the log."""


class DeletedError(StreamError):
    """The directory is gone, and only a replica that is opened anew gets further commits."""


class DirectoryFiles:
    """Creates a shared directory if need be, and rowdelta's files in it. It touches no others.

    Whoever can write to the directory decides what is served, and may bring native code. So it
    must be this user's own, unless its setgid bit hands it to a group.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            info = self.path.stat()
        except OSError as error:
            raise ArgumentError(f"cannot use {self}: {error.strerror}") from error
        self._is_for_a_group = info.st_mode & _FOR_A_GROUP == _FOR_A_GROUP
        if info.st_mode & stat.S_IWOTH:
            raise ArgumentError(f"every user can write to {self}; name a new directory inside it")
        if info.st_uid != os.geteuid() and not self._is_for_a_group:
            raise ArgumentError(
                f"{self} belongs to another user; to share it with a group, give it mode 2770"
            )

    def __str__(self) -> str:
        return f"the shared directory {str(self.path)!r}"

    def open(self, path: Path) -> int:
        """Open or create a file for reading and writing, and return its descriptor."""
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if self._is_for_a_group and os.fstat(descriptor).st_uid == os.geteuid():
            os.fchmod(descriptor, 0o660)  # whatever the umask
        return descriptor

    def temporary(self, size: int, is_sparse: bool) -> mmap.mmap:
        """Map a file of zeros that has no name. Writing to a sparse one is fatal on a full disk."""
        with self.writing(size), tempfile.TemporaryFile(dir=self.path) as file:
            file.truncate(size)
            if not is_sparse:
                os.posix_fallocate(file.fileno(), 0, size)
            return mmap.mmap(file.fileno(), size)

    def generation_path(self, number: int) -> Path:
        return self.path / f"rowdelta-generation-{number}"

    def make_generation(self, number: int) -> None:
        self.generation_path(number).mkdir(0o700)
        if self._is_for_a_group:
            self.generation_path(number).chmod(0o2770)

    def generation_numbers(self) -> list[int]:
        matches = map(_GENERATION.fullmatch, os.listdir(self.path))
        return [int(match[1]) for match in matches if match]

    def delete_generations(self, keep: int | None) -> None:
        """Delete all generations but one. Their memory is freed once nobody maps it."""
        for number in self.generation_numbers():
            if number != keep:
                shutil.rmtree(self.generation_path(number), ignore_errors=True)

    @contextlib.contextmanager
    def writing(self, nbytes: int) -> Iterator[None]:
        """Turn an OSError of a block that writes ``nbytes`` into an error naming the directory."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StreamError(f"{self} has no room for {nbytes:,} more bytes") from error
            raise StreamError(f"cannot write to {self}: {error}") from error

    def damage_error(self, why: str) -> DamageError:
        return DamageError(f"{self} is damaged: {why}")
