"""Streams of ratings for the demo: read from a MovieLens-style file, or generated."""

import csv
import datetime
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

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


class Ratings(NamedTuple):
    """In time order. ``users`` and ``items`` are the file's own ids."""

    users: np.ndarray
    items: np.ndarray
    ratings: np.ndarray


def generate(events: int, seed: int = 0) -> Ratings:
    """Zipf-distributed users and items, where what a user likes depends on both."""
    rng = np.random.default_rng(seed)
    users, items = ((rng.zipf(1.15, events) - 1) % size for size in (50_000, 100_000))
    taste = rng.normal(size=50_000)[users] + rng.normal(size=100_000)[items]
    return Ratings(users, items, np.clip(np.round(3.5 + taste + rng.normal(0, 0.5, events)), 1, 5))


class _Line(NamedTuple):
    """A line that is neither blank nor a comment."""

    number: int
    text: str


@dataclass(frozen=True)
class _Layout:
    """How a file's table is written."""

    separator: str
    columns: dict[str, int]  # the index of each column that matters
    width: int  # the number of columns, not counting empty and unnamed ones at the end
    start: int  # the index of the first line of ratings


def read(path: str, encoding: str = "utf-8-sig") -> Ratings:
    """Lines of user, item, rating and an optional time.

    A header may name the columns in any order, among others, and a title may stand above it.
    """
    lines = _lines(path, encoding)
    if not lines:
        raise FormatError(f"{path!r} holds no ratings")
    layout = _layout_by_header(lines) or _layout_by_position(path, lines)
    times, users, items, ratings = [], [], [], []
    for line in lines[layout.start :]:
        try:
            cells = _cells(line, layout)
            users.append(_id("user", cells["user"]))
            items.append(_id("item", cells["item"]))
            ratings.append(_number("rating", cells["rating"]))
            times.append(_time(cells["time"]) if "time" in cells else 0.0)
        except (ValueError, csv.Error) as error:
            raise FormatError(f"{path!r}, line {line.number}: {error}") from None
    if not ratings:
        raise FormatError(f"{path!r} holds no ratings")
    order = np.argsort(times, kind="stable")
    return Ratings(np.array(users)[order], np.array(items)[order], np.array(ratings)[order])


def _lines(path: str, encoding: str) -> list[_Line]:
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise FormatError(f"{path!r} is over the demo's limit of 1 GiB")
        # Ratings are ASCII, so a stray byte in a title or in another column does no harm.
        text = Path(path).read_text(encoding, errors="replace")
    except OSError as error:
        raise FormatError(f"cannot read {path!r}: {error.strerror}") from error
    except LookupError:
        raise ArgumentError(f"{encoding!r} is not a text encoding") from None
    except UnicodeError as error:
        raise FormatError(f"{path!r} is not {encoding} text: {error}") from None
    lines = []
    for number, line in enumerate(text.split("\n"), start=1):
        is_blank = not line.strip(' \t,;"\x1a')
        if not is_blank and not line.lstrip().startswith(("#", "sep=")):
            lines.append(_Line(number, line))
    return lines


def _layout_by_header(lines: list[_Line]) -> _Layout | None:
    """Whatever stands above a header is a title, unless it looks like a rating."""
    for index, line in enumerate(lines[: MAX_TITLE_LINES + 1]):
        separator = _separator(line)
        if separator is None:
            continue
        fields = _fields(line, separator)
        if _count_numbers(fields) >= 2:
            return None
        columns, width = _named_columns(fields), len(fields)
        if not all(column in columns for column in _REQUIRED):
            continue
        time_is_last = columns.get("time") == width - 1
        if time_is_last and all(
            _lacks_last(below, separator, width) for below in lines[index + 1 :]
        ):
            del columns["time"]
            width -= 1
        return _Layout(separator, columns, width, index + 1)
    return None


def _layout_by_position(path: str, lines: list[_Line]) -> _Layout:
    """Without a header, only words that are not split into columns count as a title."""
    for index, line in enumerate(lines[: MAX_TITLE_LINES + 1]):
        separator = _separator(line)
        if separator is None:
            if any(character.isalpha() for character in line.text):
                continue
            break
        fields = _fields(line, separator)
        if _count_numbers(fields):
            columns = dict(zip(_COLUMNS, range(len(fields)), strict=False))
            return _Layout(separator, columns, len(fields), index)
        missing = [column for column in _REQUIRED if column not in _named_columns(fields)]
        raise FormatError(
            f"{path!r}, line {line.number}: the header {fields} has no column named "
            + " or ".join(missing)
        )
    raise FormatError(
        f"{path!r}, line {lines[0].number}: expected user, item and rating, separated by commas, "
        f"tabs, semicolons or '::', not {lines[0].text[:40]!r}. "
        "If the file is not UTF-8, pass --encoding."
    )


def _separator(line: _Line) -> str | None:
    """The first that splits the line into three or more fields, if it is text at all."""
    if "\0" in line.text or len(line.text) > csv.field_size_limit():
        return None
    for separator in _SEPARATORS:
        if len(_fields(line, separator)) >= 3:
            return separator
    return None


def _fields(line: _Line, separator: str) -> list[str]:
    """Without the empty ones at the end."""
    text = line.text
    if separator == "::":  # csv takes a single character
        text, separator = text.replace("::", "\t"), "\t"
    row = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    fields = [field.strip() for field in row]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _lacks_last(line: _Line, separator: str, width: int) -> bool:
    return _separator(line) == separator and len(_fields(line, separator)) == width - 1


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


def _cells(line: _Line, layout: _Layout) -> dict[str, str]:
    """The line's text in each column that matters. Those after them may be empty."""
    fields = _fields(line, layout.separator)
    if not max(layout.columns.values()) < len(fields) <= layout.width:
        raise ValueError(f"expected {layout.width} fields, found {len(fields)}")
    return {column: fields[index] for column, index in layout.columns.items()}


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
