"""Reads and writes the programs in a log. Each is stored once, under its checksum."""

from rowdelta.log.format.records import ProgramFile, check_checksum, program_name
from rowdelta.log.storage.log import Log

DEFAULT = "default"  # the name of a program that was given without one


def read(log: Log, file: ProgramFile) -> bytes:
    name = program_name(file)
    data = log.read(name, file.size + 1)
    check_checksum(data, file.checksum, log.describe(name))
    return data


def ensure(log: Log, file: ProgramFile, data: bytes) -> None:
    """Store a program, unless it is there and intact. Raises OSError.

    Call it both before and after creating a run's first record: until that record exists, retention
    may delete the file as unused.
    """
    name = program_name(file)
    try:
        if log.store.read(name, file.size + 1) == data:
            return
    except FileNotFoundError:
        pass
    log.store.write(name, data)
