"""Streams of ratings for the demo: read from a MovieLens-style file, or generated."""

import csv
import datetime
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rowdelta.errors import ArgumentError, FormatError

MAX_FILE_BYTES = 1 << 30
MAX_TITLE_LINES = 20

_SEPARATORS = ("::", "\t", ";", ",")
_COLUMNS = {
    "user": ("user", "userid", "uid"),
    "item": ("item", "itemid", "movie", "movieid", "iid"),
    "rating": ("rating", "score", "stars"),
    "time": ("time", "timestamp", "date", "datetime", "ts"),
}
_REQUIRED = ("user", "item", "rating")
_NUMERIC = re.compile(r"[-+]?[0-9.,]+")
_INTEGER = re.compile(r"([-+]?[0-9]+)(?:\.0*)?")
_AMBIGUOUS = re.compile(r"[0-9]{1,3}[.,][0-9]{3}")
_SPACES_AFTER_A_QUOTE = re.compile(r'" +(?=[,;\t]|$)')

# One row of a table: the line where it begins, and its fields without the empty ones at the end.
_Record = tuple[int, list[str]]


class Ratings(NamedTuple):
    """Ratings in time order. ``users`` and ``items`` are the file's own ids."""

    users: np.ndarray
    items: np.ndarray
    ratings: np.ndarray


def generate(events: int) -> Ratings:
    """Generate ratings by Zipf-distributed users of such items. Each depends on both ids."""
    rng = np.random.default_rng(0)
    users, items = ((rng.zipf(1.15, events) - 1) % size for size in (50_000, 100_000))
    taste = rng.normal(size=50_000)[users] + rng.normal(size=100_000)[items]
    return Ratings(users, items, np.clip(np.round(3.5 + taste + rng.normal(0, 0.5, events)), 1, 5))


def read(path: str, encoding: str = "utf-8-sig") -> Ratings:
    """Read a table of user, item, rating and an optional time.

    A header may name the columns in any order, among others, and a title may stand above it.

    Raises:
        FormatError: The file is unreadable, too large or malformed. The message names the line.
    """
    lines = _read_lines(path, encoding)
    start, separator = _find_table(path, lines)
    records = list(_parse(path, lines, start, separator))
    columns, width = _take_columns(records)
    if not records:
        raise FormatError(f"{path!r} holds no ratings")

    times, users, items, ratings = [], [], [], []
    for line, fields in records:
        try:
            if not max(columns.values()) < len(fields) <= width:
                raise ValueError(f"expected {width} fields, found {len(fields)}")
            users.append(_id("user", fields[columns["user"]]))
            items.append(_id("item", fields[columns["item"]]))
            ratings.append(_number("rating", fields[columns["rating"]]))
            times.append(_time(fields[columns["time"]]) if "time" in columns else 0.0)
        except ValueError as error:
            raise FormatError(f"{path!r}, line {line}: {error}") from None
    order = np.argsort(times, kind="stable")
    return Ratings(np.array(users)[order], np.array(items)[order], np.array(ratings)[order])


def _read_lines(path: str, encoding: str) -> list[str]:
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise FormatError(f"{path!r} is over the demo's limit of 1 GiB")
        # Ratings are ASCII, so a bad byte in a title or in another column does no harm.
        with open(path, encoding=encoding, errors="replace") as file:
            return file.readlines()
    except OSError as error:
        raise FormatError(f"cannot read {path!r}: {error.strerror}") from error
    except LookupError:
        raise ArgumentError(f"{encoding!r} is not a text encoding") from None
    except UnicodeError as error:
        raise FormatError(f"{path!r} is not {encoding} text: {error}") from None


def _parse(path: str, lines: list[str], start: int, separator: str) -> Iterator[_Record]:
    """Yield the records from ``lines[start]`` on. A quoted field may span lines."""
    reader, line = _reader(lines[start:], separator, strict=True), start + 1
    try:
        for row in reader:
            if not _is_blank("".join(row)) and not _is_comment(lines[line - 1]):
                yield line, _trimmed(row)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise FormatError(f"{path!r}, line {line}: check its quotes ({error})") from None


def _reader(lines: Iterable[str], separator: str, strict: bool) -> Any:
    """Return a ``csv.reader``. A strict one refuses a quote that is never closed."""
    if separator == "::":  # csv takes a single character
        lines, separator = (line.replace("::", "\t") for line in lines), "\t"
    unpadded = (_SPACES_AFTER_A_QUOTE.sub('"', line) for line in lines)
    return csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=strict)


def _find_table(path: str, lines: list[str]) -> tuple[int, str]:
    """Return the index of the table's first line, below any title, and its separator."""
    indices = (i for i, line in enumerate(lines) if not _is_blank(line) and not _is_comment(line))
    top = {i: _guess_separator(lines[i]) for i in itertools.islice(indices, MAX_TITLE_LINES + 1)}
    if not top:
        raise FormatError(f"{path!r} holds no ratings")

    # Whatever stands above a header is a title, unless it looks like a rating.
    for index, (separator, fields) in top.items():
        if _count_numbers(fields) >= 2:
            break
        if not _missing_columns(fields):
            return index, separator

    # Without a header, only words that are not split into columns count as a title.
    for index, (separator, fields) in top.items():
        if _count_numbers(fields):
            return index, separator
        if fields:
            raise FormatError(
                f"{path!r}, line {index + 1}: the header {fields} has no column named "
                + " or ".join(_missing_columns(fields))
            )
        if not any(character.isalpha() for character in lines[index]):
            break
    first = min(top)
    raise FormatError(
        f"{path!r}, line {first + 1}: expected user, item and rating, separated by commas, "
        f"tabs, semicolons or '::', not {lines[first].rstrip()[:40]!r}. "
        "If the file is not UTF-8, pass --encoding."
    )


def _guess_separator(line: str) -> tuple[str, list[str]]:
    """Return the first separator that gives three or more fields, and those; or no fields."""
    if "\0" not in line and len(line) <= csv.field_size_limit():
        for separator in _SEPARATORS:
            fields = _trimmed(next(_reader([line], separator, strict=False)))
            if len(fields) >= 3:
                return separator, fields
    return "", []


def _take_columns(records: list[_Record]) -> tuple[dict[str, int], int]:
    """Remove the header, if any. Return the index of each known column, and the table's width."""
    _, first = records[0]
    width = len(first)
    if _missing_columns(first):
        return dict(zip(_COLUMNS, range(width), strict=False)), width
    del records[0]
    columns = _named_columns(first)
    time_is_last = columns.get("time") == width - 1
    if time_is_last and all(len(fields) == width - 1 for _, fields in records):
        del columns["time"]  # the column is empty
        width -= 1
    return columns, width


def _is_blank(text: str) -> bool:
    return not text.strip(' \t\n,;"\x1a')


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", "sep="))  # the second is a hint for spreadsheets


def _trimmed(row: list[str]) -> list[str]:
    fields = [field.strip() for field in row]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _missing_columns(fields: list[str]) -> list[str]:
    named = _named_columns(fields)
    return [column for column in _REQUIRED if column not in named]


def _count_numbers(fields: list[str]) -> int:
    return sum(bool(_NUMERIC.fullmatch(field)) for field in fields)


def _named_columns(fields: list[str]) -> dict[str, int]:
    columns = {}
    for index, field in enumerate(fields):
        name = re.sub(r"[^a-z]", "", field.lower().partition(":")[0])
        for column, spellings in _COLUMNS.items():
            if name in spellings:
                columns[column] = index
    return columns


def _id(name: str, text: str) -> int:
    match = _INTEGER.fullmatch(text)
    if not match or _AMBIGUOUS.fullmatch(text) or not -(2**63) <= int(match[1]) < 2**63:
        raise ValueError(f"the {name} id {text[:40]!r} is not a plain 64-bit integer")
    return int(match[1])


def _number(name: str, text: str) -> float:
    try:
        if math.isfinite(value := float(text.replace(",", "."))):
            return value
    except ValueError:
        pass
    raise ValueError(f"the {name} {text[:40]!r} is not a number")


def _time(text: str) -> float:
    if re.fullmatch(r"-?[0-9]+([.,][0-9]+)?", text):
        return _number("time", text)
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"the time {text[:40]!r} is neither seconds nor an ISO 8601 date"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
