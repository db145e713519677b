"""``rowdelta inspect``. For a ``.pt2`` it reads the manifest alone: no weights, and no pickle."""

import datetime
import os
from typing import Any

import msgspec
import torch

from rowdelta.cli import text
from rowdelta.errors import FormatError
from rowdelta.ir import archive
from rowdelta.specs import TableSpec, join
from rowdelta.stream import codec, log
from rowdelta.stream.maintenance import open_log

Facts = dict[str, Any]


def describe(path: str) -> Facts:
    if path.endswith(".safetensors"):
        return _data_file(path)
    if path.endswith(".json"):
        commit = log.unseal(_read(path, log.MAX_RECORD_BYTES), repr(path))
        return {"type": "log", "head": commit.seq, "commits": [_commit(commit)], "model": None}
    if "://" in path or os.path.isdir(path):
        return _log(path)
    return _program(path)


def _read(url: str, limit: int) -> bytes:
    folder, _, name = url.rpartition("/")
    parent = log.Log(folder or ("/" if url.startswith("/") else "."))
    with parent.reading(name):
        return parent.store.read(name, limit)


def _table_bytes(table: TableSpec) -> int:
    if table.packed is not None:
        return table.rows * table.packed.row_bytes
    dtype = getattr(torch, table.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise FormatError(f"table {table.name!r} has the unknown dtype {table.dtype!r}")
    return table.rows * table.dim * dtype.itemsize


def _program(path: str) -> Facts:
    manifest = archive.read_manifest(path)
    tables = [
        {
            "fqn": join(where, table.key),
            "rows": table.rows,
            "dim": table.dim,
            "dtype": table.dtype,
            "bytes": _table_bytes(table),
            "pooling": table.pooling,
            "feature_type": spec.feature_type,
            "features": table.features,
            "tracked": table.tracked,
            "managed_collision": table.id_map and table.id_map.qualname,
        }
        for where, spec in manifest.collections.items()
        for table in spec.tables
    ]
    modules = {where: m.qualname for where, m in (manifest.collections | manifest.modules).items()}
    return {
        "type": "program",
        "format_version": manifest.format_version,
        "tables": tables,
        "modules": modules,
        "declared_features": msgspec.to_builtins(manifest.declared),
    }


def _commit(commit: log.Commit, kind: str | None = None) -> Facts:
    return {
        "seq": commit.seq,
        "kind": kind or commit.kind,
        "run_id": commit.run_id,
        "time": datetime.datetime.fromtimestamp(commit.time, datetime.UTC).isoformat(
            "T", "seconds"
        ),
        "rows": sum(file.rows for file in commit.files),
        "bytes": sum(file.size for file in commit.files),
        "files": len(commit.files),
        "format_version": commit.format_version,
    }


def _log(url: str) -> Facts:
    opened, listing = open_log(url)
    commits, model = [], None
    records = [(seq, False) for seq in listing.commits] + [(s, True) for s in listing.checkpoints]
    for seq, is_checkpoint in sorted(records):
        try:
            commit = opened.record(seq, log.CHECKPOINTS if is_checkpoint else log.COMMITS)
        except FormatError as error:
            commits.append({"seq": seq, "kind": "damaged", "error": str(error)})
            continue
        commits.append(_commit(commit, "checkpoint" if is_checkpoint else None))
        model = commit.model or model
    return {
        "type": "log",
        "head": listing.head,
        "commits": commits,
        "model": msgspec.to_builtins(model),
    }


def _data_file(path: str) -> Facts:
    contents = codec.decode(_read(path, log.MAX_FILE_BYTES), repr(path))
    tables = [
        {
            "fqn": fqn,
            "rows": len(r.ids),
            "columns": r.values.shape[-1],
            "raw_ids": r.raw_ids is not None,
        }
        for fqn, r in contents.tables.items()
    ]
    dense = {name: list(tensor.shape) for name, tensor in contents.dense.items()}
    return {"type": "data", **vars(contents.header), "tables": tables, "dense": dense}


def render(facts: Facts) -> str:
    renderers = {"program": _render_program, "log": _render_log, "data": _render_data}
    return "\n\n".join(renderers[facts["type"]](facts))


def _render_program(facts: Facts) -> list[str]:
    total = text.size(sum(table["bytes"] for table in facts["tables"]))
    tables = [
        [
            t["fqn"],
            t["rows"],
            t["dim"],
            t["dtype"],
            text.size(t["bytes"]),
            "yes" if t["tracked"] else "no",
        ]
        for t in facts["tables"]
    ]
    readers = [(t["fqn"], t["feature_type"], t["features"]) for t in facts["tables"]]
    for path, declared in facts["declared_features"].items():
        readers += [(path, entry["feature_type"], entry["feature_names"]) for entry in declared]
    return [
        f"program, format version {facts['format_version']}, {len(tables)} tables, {total}",
        text.table(["table", "rows", "dim", "dtype", "size", "tracked"], tables),
        text.table(
            ["read by", "type", "features"],
            [[path or "(model)", kind, ", ".join(names)] for path, kind, names in readers],
        ),
        text.table(
            ["module", "qualname"],
            [[path or "(model)", name] for path, name in facts["modules"].items()],
        ),
    ]


def _render_log(facts: Facts) -> list[str]:
    commits = [
        [
            c["seq"],
            c["kind"],
            c["run_id"][:8],
            c["time"],
            c["rows"],
            text.size(c["bytes"]),
            c["files"],
        ]
        if "error" not in c
        else [c["seq"], c["kind"], *"-----"]
        for c in facts["commits"]
    ]
    sections = [
        f"log, up to seq {facts['head']}",
        text.table(["seq", "kind", "run", "time", "rows", "size", "files"], commits),
    ]
    if facts["model"]:
        tables = [[fqn, *shape] for fqn, shape in facts["model"]["tables"].items()]
        sections.append(text.table(["table", "rows", "dim"], tables))
    return sections


def _render_data(facts: Facts) -> list[str]:
    title = (
        f"data file, format version {facts['format_version']}, seq {facts['seq']} "
        f"of run {facts['run_id'][:8]}, {facts['wire']} rows"
    )
    tables = [
        [t["fqn"], t["rows"], t["columns"], "yes" if t["raw_ids"] else "no"]
        for t in facts["tables"]
    ]
    return [
        text.printable(title),
        text.table(["table", "rows", "columns", "raw ids"], tables),
        text.table(["dense tensor", "shape"], list(facts["dense"].items())),
    ]
