"""Reads the data files of commits as bytes, several at once. This needs no torch."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rowdelta._utils.worker import prefetched
from rowdelta.errors import FormatError
from rowdelta.log.format.records import Buffer, DataFile, check_checksum, data_name
from rowdelta.log.storage.buffers import Allocate, from_heap
from rowdelta.log.storage.log import Log

_T = TypeVar("_T")

_PARALLEL_FILES = 8
AHEAD_BYTES = 100 << 20


def read(log: Log, file: DataFile, allocate: Allocate = from_heap) -> Buffer:
    """Return a whole file. Raise FormatError unless it has the recorded size and checksum."""
    name = data_name(file)
    source = log.describe(name)
    data = log.read_data(name, file.size + 1, allocate)  # one more byte shows if it is too long
    if len(data) != file.size:
        raise FormatError(f"{source} is damaged: it is not {file.size} bytes")
    check_checksum(data, file.checksum, source)
    return data


def fetch_all(
    groups: Sequence[Sequence[DataFile]],
    fetch: Callable[[DataFile], _T],
    ahead_bytes: int = AHEAD_BYTES,
) -> Iterator[Iterator[_T]]:
    """Yield an iterator over the results of ``fetch`` for each group. Exhaust each in turn."""
    actions = [
        (functools.partial(fetch, file), file.size)
        for file in itertools.chain.from_iterable(groups)
    ]
    if len(actions) == 1:  # the usual case, which needs no thread
        contents: Iterator[_T] = (action() for action, _ in actions)
    else:
        contents = prefetched(actions, _PARALLEL_FILES, ahead_bytes)
    for files in groups:
        yield itertools.islice(contents, len(files))
