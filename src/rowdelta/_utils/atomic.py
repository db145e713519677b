"""Local files that appear whole or not at all, and that survive a crash once they have appeared."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from rowdelta._utils.redaction import redacted
from rowdelta.errors import FormatError


@contextlib.contextmanager
def writing(path: Path, *, exclusive: bool = False, name: str | None = None) -> Iterator[Path]:
    """Yield a temporary path, which becomes ``path`` if the block succeeds.

    Args:
        path: The file to make. Its folder must exist.
        exclusive: Raise FileExistsError if ``path`` exists, instead of replacing it.
        name: The temporary file's name, for writers that depend on it. The file then gets a
            temporary folder to itself, where the block may leave other files.
    """
    token = uuid.uuid4().hex
    with contextlib.ExitStack() as cleanup:
        if name is None:
            temporary = path.with_name(f"{path.name}.{token}.tmp")
            cleanup.callback(temporary.unlink, missing_ok=True)
        else:
            temporary = path.parent / f".rowdelta-{token}" / name
            cleanup.callback(shutil.rmtree, temporary.parent, ignore_errors=True)
            temporary.parent.mkdir()
        yield temporary
        _sync(temporary)
        if exclusive:
            os.link(temporary, path)  # unlike a rename, it fails if the name is taken
        else:
            os.replace(temporary, path)
    sync_folder(path.parent)


@contextlib.contextmanager
def output_file(path: str | os.PathLike[str], name: str) -> Iterator[Path]:
    """Write a file that the user named, as ``writing`` does. An OSError becomes a FormatError."""
    try:
        with writing(Path(path), name=name) as temporary:
            yield temporary
    except OSError as error:
        name = redacted(os.fspath(path))
        raise FormatError(f"cannot write {name!r}: {error.strerror or error}") from None


def sync_folder(folder: Path) -> None:
    """Make the names in ``folder`` durable, where the file system and the permissions allow it."""
    try:
        _sync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
