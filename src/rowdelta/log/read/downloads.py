"""Fetches, verifies and decodes the data files of commits, several at once."""

import functools
from collections.abc import Callable, Iterator, Sequence, Set

from torch import Tensor

from rowdelta._compat import torch_threads
from rowdelta.errors import FormatError, VersionError
from rowdelta.log.format import codec
from rowdelta.log.format.records import Commit, DataFile, check_checksum, data_name
from rowdelta.log.format.safetensors_index import SafetensorsIndex
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.log.storage import data_files
from rowdelta.log.storage.buffers import Allocate, from_heap, from_kernel
from rowdelta.log.storage.log import Log

Files = Iterator[codec.DecodedFile]

_MIN_BUFFER_BYTES = 4 << 20


class BadFileError(FormatError):
    """A data file is missing or damaged. ``file`` says which."""

    file: DataFile | None = None

    @staticmethod
    def of(file: DataFile, message: str) -> "BadFileError":
        error = BadFileError(message)
        error.file = file
        return error


def download(
    log: Log,
    commits: Sequence[Commit],
    only: TableSubset | None = None,
    keeps_rows: bool = True,
    on_progress: Callable[[int, int], None] | None = None,
) -> Iterator[Files]:
    """Yield an iterator over each commit's files. Exhaust each before taking the next.

    Of a file that has an index, only the tables and tensors of ``only`` are fetched.

    Args:
        keeps_rows: False if the caller drops all rows of a file together. They may then be views of
            the file's bytes, which saves a copy.
        on_progress: Called with the size of the files fetched so far, and of all, on any thread.
    """
    needed = [_needed_files(commit, only) for commit in commits]
    total = sum(file.size for files in needed for file in files)
    fetched: list[int] = []

    def fetch(file: DataFile) -> codec.DecodedFile:
        if on_progress is not None:
            on_progress(sum(fetched), total)
        decoded = _fetch(log, file, only, keeps_rows, from_heap)
        fetched.append(file.size)
        return decoded

    torch_threads.prepare_for_threads()
    return data_files.fetch_all(needed, fetch)


def download_sparingly(
    log: Log, commits: Sequence[Commit], only: TableSubset | None
) -> Iterator[Files]:
    """Do as ``download`` does, in as little memory as keeps two reads going. Rows are views."""
    needed = [_needed_files(commit, only) for commit in commits]
    ahead_bytes = min(2 * buffer_bytes(commits), data_files.AHEAD_BYTES)
    fetch = functools.partial(_fetch, log, only=only, keeps_rows=False, allocate=from_kernel)
    torch_threads.prepare_for_threads()
    return data_files.fetch_all(needed, fetch, ahead_bytes)


def buffer_bytes(commits: Sequence[Commit]) -> int:
    """Return the size of the commits' largest file, so that a writer's ``file_bytes`` sets it."""
    return max([_MIN_BUFFER_BYTES, *(file.size for commit in commits for file in commit.files)])


def newest_dense(
    log: Log, commits: Sequence[Commit], names: Set[str]
) -> Iterator[tuple[str, Tensor]]:
    """Yield the named dense tensors, each from the last of ``commits`` that holds it."""
    remaining = set(names)
    for commit in reversed(commits):
        if not remaining:
            return
        (files,) = download(log, [commit], TableSubset({}, frozenset(remaining)))
        for file in files:
            for name in remaining & file.dense.keys():
                remaining.remove(name)
                yield name, file.dense[name]
    if remaining:
        raise FormatError(f"no commit up to seq {commits[-1].seq} holds {min(remaining)!r}")


def _needed_files(commit: Commit, only: TableSubset | None) -> list[DataFile]:
    """Return the files to fetch, sorted so that column shards of the same rows come together."""
    files = [file for file in commit.files if only is None or only.bytes_in(file)]
    return sorted(files, key=_first_rows)


def _first_rows(file: DataFile) -> tuple[str, int]:
    """Return the fqn and the first id of the table that takes most of a file."""
    extents = {} if file.index is None else file.index.tables
    if not extents:
        return "", 0
    fqn = max(extents, key=lambda fqn: extents[fqn].size)
    return fqn, extents[fqn].first


def _fetch(
    log: Log, file: DataFile, only: TableSubset | None, keeps_rows: bool, allocate: Allocate
) -> codec.DecodedFile:
    try:
        return _read(log, file, only, keeps_rows, allocate)
    except VersionError:
        raise
    except FormatError as error:
        raise BadFileError.of(file, str(error)) from error


def _read(
    log: Log, file: DataFile, only: TableSubset | None, keeps_rows: bool, allocate: Allocate
) -> codec.DecodedFile:
    """Read, check and decode a file: whole, or only the wanted tensors if its index allows that."""
    name, index = data_name(file), file.index
    source = log.describe(name)
    if only is None or index is None or only.bytes_in(file) == file.size:
        return codec.decode(data_files.read(log, file, allocate), source, copies_rows=keeps_rows)
    head = log.read(name, index.head_size)
    check_checksum(head, index.head_checksum, source)
    stored, fetch = SafetensorsIndex(head, file.size, source), functools.partial(log.read_at, name)
    return codec.decode_part(stored, fetch, set(only.tables_in(index)), set(only.dense_in(index)))
