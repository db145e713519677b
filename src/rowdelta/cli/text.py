"""Formatting for a terminal."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [list(header)] + [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if type(value) is int else printable(str(value))


# The Python arguments that errors suggest, and the flags that do the same.
_FLAGS = {
    "allow_native=True": "--allow-native",
    "allow_pickle=True": "--allow-pickle",
    "allow_unfenced=True": "--allow-unfenced",
    "force=True": "--force",
    "pass quantize=": "pass --quantize",
    "shared= with": "--shared with",
    "cache_bytes is": "--cache-bytes is",
    "row_store=": "--row-store",
    "in allow_ops": "with --allow-op",
    "pick one with program=": "pick one with --program",
}


def with_flags(message: str) -> str:
    """Replace the Python arguments that an error's message names with command-line flags.

    A message quotes the user's text, and ends with its advice. So only what follows its last
    quotation mark is changed.
    """
    start = max(message.rfind("'"), message.rfind('"')) + 1
    advice = message[start:]
    for argument, flag in _FLAGS.items():
        advice = advice.replace(argument, flag)
    return message[:start] + advice
