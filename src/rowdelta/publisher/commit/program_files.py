"""Turns a Publisher's ``program`` into the files that its log stores."""

from collections.abc import Mapping
from typing import NamedTuple

from torch.export import ExportedProgram

from rowdelta._utils.arguments import check_type
from rowdelta.errors import ArgumentError, FormatError
from rowdelta.ir.deploy.weightless import WeightlessProgram, weightless_program_of
from rowdelta.ir.pt2.archive import InMemory
from rowdelta.log.format.records import Commit, ProgramFile, checksum, program_name
from rowdelta.log.storage import programs
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import StorageOptions
from rowdelta.model.view import ModelView
from rowdelta.types import PathLike

Programs = ExportedProgram | PathLike | Mapping[str, ExportedProgram | PathLike]
Prefixes = str | Mapping[str, str]

# Limited because each record names all programs.
MAX_PROGRAMS = 32
MAX_NAME_LENGTH = 100


class StoredProgram(NamedTuple):
    """A program's bytes, how records name them, and what the program has built in."""

    file: ProgramFile
    data: bytes
    weightless: WeightlessProgram


def stored_programs(
    program: Programs | None,
    prefix: Prefixes | None,
    trainer: ModelView,
    storage_options: StorageOptions,
) -> dict[str, StoredProgram] | None:
    """Strip the user's programs of weights, by name. Raises unless each fits the trainer."""
    check_type("program_prefix", prefix, str | Mapping | None, "a dotted path or a dict of them")
    if program is None:
        if prefix is not None:
            raise ArgumentError("program_prefix needs a program")
        return None
    by_name = program if isinstance(program, Mapping) else {programs.DEFAULT: program}
    _check_names(by_name)
    prefixes = prefix if isinstance(prefix, Mapping) else dict.fromkeys(by_name, prefix)
    unknown = [name for name in prefixes if name not in by_name]
    if unknown:
        raise ArgumentError(f"program_prefix names {unknown}; the programs are {list(by_name)}")

    stored = {}
    for name, one in by_name.items():
        try:
            made = weightless_program_of(
                one, trainer, prefix=prefixes.get(name), storage_options=storage_options
            )
        except ArgumentError as error:
            if by_name is not program:
                raise
            raise ArgumentError(f"program[{name!r}]: {error}") from error
        data, needs = made.data, (made.is_pickled, made.custom_ops)
        file = ProgramFile(checksum(data), len(data), made.is_compiled, made.prefix, *needs)
        stored[name] = StoredProgram(file, data, made)
    return stored


def inherited_programs(log: Log, head: Commit, trainer: ModelView) -> dict[str, StoredProgram]:
    """Read the head's programs, byte for byte. Raises unless each is intact and fits."""
    stored = {}
    for name, file in head.programs.items():
        try:
            data = programs.read(log, file)
            source = InMemory(data, log.describe(program_name(file)))
            weightless = weightless_program_of(source, trainer, prefix=file.prefix)
            stored[name] = StoredProgram(file, data, weightless)
        except (ArgumentError, FormatError) as error:
            raise type(error)(
                f"cannot inherit the program {name!r}: {error}. Pass program= instead."
            ) from error
    return stored


def _check_names(by_name: Mapping[str, object]) -> None:
    if len(by_name) > MAX_PROGRAMS:
        raise ArgumentError(f"a log takes at most {MAX_PROGRAMS} programs, not {len(by_name)}")
    for name in by_name:
        check_type("each key of program", name, str, "a string")
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            raise ArgumentError(
                f"a program's name must be 1 to {MAX_NAME_LENGTH} printable characters, "
                f"not {name[: MAX_NAME_LENGTH + 1]!r}"
            )
