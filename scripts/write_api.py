"""Write docs/reference/api.md from the docstrings and signatures of the public names."""

from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "reference" / "api.md"

INTRODUCTION = """\
# API reference

Every name is an attribute of `rowdelta`, except `Report`, which `verify` returns, and `Client`,
`Request`, `Reply` and `Collector`, which are in `rowdelta.serve`.
`rowdelta.ops` registers [the ops](../../ir/ops.md).
`scripts/write_api.py` generates this page from the docstrings.
"""
SECTIONS = {
    "Tracking": ["track", "tracker_of", "Tracker"],
    "Programs": [
        "export",
        "save",
        "load",
        "Program",
        "accessed_features",
        "accessed_inputs",
        "register_serializer",
        "aot_compile",
        "aot_load",
    ],
    "Publishing and serving": [
        "Publisher",
        "restore",
        "Restored",
        "Replica",
        "ReplicaStatus",
        "apply_delta",
        "read_log",
        "RawEmbeddingStreamer",
        "Sink",
    ],
    "Calling a server": ["Client", "Request", "Reply"],
    "Metrics": ["ReplicaMetrics", "RowStoreMetrics", "PublisherMetrics", "Latency", "Collector"],
    "Looking after a log": [
        "inspect",
        "verify",
        "Report",
        "compact",
        "rollback",
        "promote",
        "drop_channel",
        "to_parquet",
    ],
    "Values": [
        "Delta",
        "TableRows",
        "Evictions",
        "Position",
        "UniqueRows",
        "RawIds",
        "FeatureStats",
        "AccessedFeatures",
        "AccessedInputs",
        "FeatureType",
    ],
}
# Names that signatures use, but that users need not import.
SHORTHANDS = [
    "types.PathLike",
    "log.storage.store.Url",
    "_utils.urls.StorageOptions",
    "log.format.records.Wire",
    "log.storage.writer.FILE_BYTES",
    "tracking.pending.modes.ModeName",
    "tracking.tracker.DEFAULT_CONSUMER",
    "ir.serializers.registry.Serialize",
    "ir.serializers.registry.Deserialize",
    "publisher.commit.program_files.Programs",
    "publisher.commit.program_files.Prefixes",
    "replica.sync.notifier.OnCommit",
    "replica.opening.OnWait",
    "inspection.Facts",
]
_LINE_LENGTH = 100
_PLAIN_RETURNS = {"returns_multiple_items": False, "returns_named_value": False}


def render() -> str:
    package = griffe.load("rowdelta", search_paths=[ROOT / "src"], docstring_parser="google")
    public = {str(name): package[str(name)] for name in package.exports}
    public["Report"] = package["log.admin.verify.Report"]
    public |= {str(name): package[f"serve.{name}"] for name in package["serve"].exports}
    public["inspect"] = package["inspect"]
    del public["ops"]

    blocks = [INTRODUCTION.rstrip()]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names:
            blocks += _entry(name, public.pop(name))
    blocks += ["## Errors", _errors(public)]
    shorthands = (f"{package[path].name} = {package[path].value}" for path in SHORTHANDS)
    blocks += ["## Names in the signatures", _code("\n".join(shorthands))]
    return "\n\n".join(blocks) + "\n"


def _entry(name: str, entry: griffe.Object) -> Iterator[str]:
    yield f"### {name}"
    if entry.is_function:
        yield _code(_signature(name, entry))
        yield from _docstring(entry)
        return
    members = {key: member for key, member in entry.members.items() if _is_public(key, member)}
    fields = {key: member for key, member in members.items() if _is_field(member)}
    if fields:
        lines = [f"class {name}:", *(f"    {_field(key, field)}" for key, field in fields.items())]
        yield _code("\n".join(lines))
    elif "__init__" in entry.members and name not in ("Tracker", "Program"):  # factories make those
        yield _code(_signature(name, entry["__init__"]).removesuffix(" -> None"))
    yield from _docstring(entry)
    for key, member in members.items():
        if member.is_function:
            yield _code(_signature(f"{name}.{key}", member))
            yield from _docstring(member)
        elif "property" in member.labels:
            yield _code(f"{name}.{key}: {member.annotation}")
            yield from _docstring(member)


def _is_public(name: str, member: griffe.Object) -> bool:
    if name.startswith("_") and name != "__call__":
        return False
    return member.docstring is None or ":meta private:" not in member.docstring.value


def _is_field(member: griffe.Object) -> bool:
    """Whether it is declared in the class body, as the fields of a dataclass or an enum are."""
    if not member.is_attribute or "property" in member.labels:
        return False
    return member.parent.lineno < member.lineno < _first_method_line(member.parent)


def _first_method_line(cls: griffe.Class) -> int:
    lines = [member.lineno for member in cls.members.values() if member.is_function]
    return min((line for line in lines if line), default=cls.endlineno + 1)


def _field(name: str, field: griffe.Attribute) -> str:
    return f"{name} = {field.value}" if field.annotation is None else f"{name}: {field.annotation}"


def _signature(name: str, function: griffe.Function) -> str:
    parameters = []
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is griffe.ParameterKind.var_positional:
            parameters.append(f"*{parameter.name}")
        elif parameter.kind is griffe.ParameterKind.var_keyword:
            parameters.append(f"**{parameter.name}")
        else:
            if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in parameters:
                parameters.append("*")
            default = "" if parameter.default is None else f" = {parameter.default}"
            parameters.append(f"{parameter.name}: {parameter.annotation}{default}")
    one_line = f"{name}({', '.join(parameters)}) -> {function.returns}"
    if len(one_line) <= _LINE_LENGTH:
        return one_line
    return "\n".join([f"{name}(", *(f"    {p}," for p in parameters), f") -> {function.returns}"])


def _docstring(entry: griffe.Object) -> Iterator[str]:
    if entry.docstring is None:
        raise SystemExit(f"{entry.path} is public, and has no docstring")
    for section in entry.docstring.parse(warnings=False, **_PLAIN_RETURNS):
        if isinstance(section.value, str):
            yield _markdown(section.value)
        elif section.kind.value in ("returns", "yields"):
            text = " ".join(_one_line(item.description) for item in section.value)
            yield f"{section.kind.value.capitalize()}: {text}"
        elif section.kind.value == "raises":
            items = (
                f"- `{item.annotation}`: {_one_line(item.description)}" for item in section.value
            )
            yield "Raises:\n\n" + "\n".join(items)
        else:  # arguments or attributes
            items = (f"- `{item.name}`: {_one_line(item.description)}" for item in section.value)
            yield "\n".join(items)


def _errors(errors: dict[str, griffe.Object]) -> str:
    rows = ["| Class | Is a | Meaning |", "|---|---|---|"]
    for name, error in sorted(errors.items(), key=lambda item: item[1].target.lineno):
        if not name.endswith(("Error", "Warning")):
            raise SystemExit(f"{name} is public, and in none of the sections")
        bases = ", ".join(f"`{base}`" for base in error.bases)
        rows.append(f"| `{name}` | {bases} | {_one_line(error.docstring.value)} |")
    return "\n".join(rows)


def _code(text: str) -> str:
    return f"```text\n{text}\n```"


def _markdown(text: str) -> str:
    return text.replace("``", "`")


def _one_line(text: str) -> str:
    return _markdown(" ".join(text.split()))


if __name__ == "__main__":
    PAGE.write_text(render())
