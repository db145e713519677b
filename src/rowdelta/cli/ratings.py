"""Streams of ratings for the demo: read from a MovieLens-style file, or generated."""

import codecs
import csv
import datetime
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rowdelta.errors import FormatError

MAX_FILE_BYTES = 1 << 30

_SEPARATORS = ("::", "\t", ";", ",")
_COLUMNS = {
    "user": ("user", "userid", "uid"),
    "item": ("item", "itemid", "movie", "movieid", "iid"),
    "rating": ("rating", "score", "stars"),
    "time": ("time", "timestamp", "date", "datetime", "ts"),
}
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


def read(path: str) -> Ratings:
    """Lines of user, item, rating and an optional time; a header may name them in any order."""
    lines = _lines(path)
    order: dict[str, int] = {}
    records, width = [], 0
    for number, fields in lines:
        try:
            if not order:
                width, order = len(fields), _header(fields)
                if order:
                    continue
                order = dict(zip(_COLUMNS, range(width), strict=False))
            if len(fields) != width or width < 3:
                raise ValueError(f"expected {max(width, 3)} fields, found {len(fields)}")
            time = _time(fields[order["time"]]) if "time" in order else 0.0
            user, item = (_id(name, fields[order[name]]) for name in ("user", "item"))
            records.append((time, user, item, _number("rating", fields[order["rating"]])))
        except ValueError as error:
            raise FormatError(f"{path!r}, line {number}: {error}") from None
    if not records:
        raise FormatError(f"{path!r} holds no ratings")
    records.sort(key=lambda record: record[0])
    _, users, items, ratings = map(np.array, zip(*records, strict=True))
    return Ratings(users, items, ratings)


def _lines(path: str) -> Iterator[tuple[int, list[str]]]:
    """The fields of each line that has any, with its number."""
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise FormatError(f"{path!r} is over the demo's limit of 1 GiB")
        data = Path(path).read_bytes()
    except OSError as error:
        raise FormatError(f"cannot read {path!r}: {error.strerror}") from error
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    separator = None
    lines = re.split(r"\r\n|\r|\n", data.decode("utf-16" if wide else "utf-8-sig", "replace"))
    for number, line in enumerate(lines, start=1):
        if not line.strip(' \t,;"\x1a') or line.lstrip().startswith(("#", "sep=")):
            continue
        separator = separator or next((s for s in _SEPARATORS if line.count(s) >= 2), None)
        if separator is None:
            raise FormatError(
                f"{path!r}, line {number}: expected user, item and rating, separated by "
                f"commas, tabs, semicolons or '::', not {line[:40]!r}"
            )
        try:
            text = line.replace("::", "\t") if separator == "::" else line
            delimiter = "\t" if separator == "::" else separator
            fields = [
                f.strip()
                for f in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
            ]
        except csv.Error as error:
            raise FormatError(f"{path!r}, line {number}: {error}") from None
        while not fields[-1]:
            fields.pop()
        yield number, fields


def _header(fields: list[str]) -> dict[str, int]:
    """Where each column is, or nothing if this line is data."""
    if any(re.fullmatch(r"[-+]?[0-9.,]+", field) for field in fields):
        return {}
    names = [re.sub(r"[^a-z]", "", field.lower().partition(":")[0]) for field in fields]
    order = {
        column: index
        for index, name in enumerate(names)
        for column, spellings in _COLUMNS.items()
        if name in spellings
    }
    if missing := [column for column in ("user", "item", "rating") if column not in order]:
        raise ValueError(f"the header {fields} has no column named {' or '.join(missing)}")
    return order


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
