"""``inspect``: what a program, a log or one of a log's files holds, as plain data.

Only a program or a data file needs torch, which is slow to import, so it is imported for those.
"""

import collections
import datetime
import json
import os
from typing import Any

import msgspec

from rowdelta._utils import urls
from rowdelta._utils.arguments import check_path, checked_count
from rowdelta._utils.redaction import hiding_secrets_of, redacted
from rowdelta.errors import ArgumentError, FormatError
from rowdelta.log.format import records
from rowdelta.log.format.records import CHECKPOINTS, Commit, DataFile
from rowdelta.log.read import channels
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import StorageOptions, Url
from rowdelta.specs import TableSpec, join

Facts = dict[str, Any]


def inspect(path: Url, storage_options: StorageOptions = None, *, seq: int | None = None) -> Facts:
    """Describe a ``.pt2``, a log, or one of a log's files, as ``rowdelta inspect --json`` does.

    It reads only the manifest of a ``.pt2``, so no weights and no pickle, and only the records of a
    log. ``seq`` limits a log's description to that commit.

    Returns:
        JSON data whose ``type`` is ``program``, ``log`` or ``data``. Each commit of a log has its
        ``metadata`` and ``programs``, the bytes of its ``tables`` and ``dense`` tensors, and apart
        from those its ``training_state``.

    Raises:
        FormatError: There is no such file or log, or it is damaged.
        StreamError: The log cannot be reached.
    """
    check_path("path", path)
    path = os.fspath(path)
    shown = repr(redacted(path))
    if seq is not None:
        if path.endswith((".safetensors", ".json", ".pt2")):
            raise ArgumentError(f"seq picks a commit of a log, and {shown} is a file")
        facts = _log(Log.at(path, storage_options), checked_count("seq", seq))
    elif path.endswith(".safetensors"):
        data = _read(path, records.MAX_FILE_BYTES, storage_options)
        facts = _data_file(data, shown)
    elif path.endswith(".json"):
        commit = records.decode_record(
            _read(path, records.MAX_RECORD_BYTES, storage_options), shown
        )
        facts = {"type": "log", "head": commit.seq, "commits": [_commit(commit)]}
        facts |= {"model": None, "channels": {}, "previous_seqs": {}}
    elif _is_program(file := urls.File(path, storage_options)):
        facts = _program(file)
    else:
        facts = _log(Log.at(path, storage_options))
    return json.loads(json.dumps(msgspec.to_builtins(facts)))  # leaves no tuple, enum or dataclass


def _is_program(file: urls.File) -> bool:
    """Tell a program from a log. If nothing is there, guess by the name, for the better error."""
    kind = file.kind()
    if kind is None:
        return "://" not in file.name or file.name.endswith(".pt2")
    return kind == "file"


def _read(url: str, limit: int, storage_options: StorageOptions) -> bytes:
    folder, slash, name = url.rpartition("/")
    with hiding_secrets_of(url):  # a query ends up in the name
        return Log.at(folder + slash or ".", storage_options).read(name, limit)


def _table_bytes(table: TableSpec) -> int:
    import torch

    if table.packed is not None:
        return table.rows * table.packed.row_bytes
    dtype = getattr(torch, table.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise FormatError(f"table {table.name!r} has the unknown dtype {table.dtype!r}")
    return table.rows * table.dim * dtype.itemsize


def _program(file: urls.File) -> Facts:
    from rowdelta.ir.pt2 import archive

    with archive.open_archive(file) as opened:
        manifest, compiled = opened.manifest(), opened.compiled_facts()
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
            "managed_collision": None if table.id_map is None else table.id_map.qualname,
        }
        for where, spec in manifest.collections.items()
        for table in spec.tables
    ]
    modules = manifest.collections | manifest.modules
    facts = {
        "type": "program",
        "format_version": manifest.format_version,
        "tables": tables,
        "modules": {where: module.qualname for where, module in modules.items()},
        "declared_features": manifest.declared,
        "inputs": manifest.inputs,
        "method": manifest.method,
        "weights": manifest.has_weights if compiled is None else compiled["weights"],
    }
    if compiled is not None:
        facts["compiled"] = compiled
    return facts


def _commit(commit: Commit) -> Facts:
    time = datetime.datetime.fromtimestamp(commit.time, datetime.UTC)
    return {
        "seq": commit.seq,
        "kind": commit.kind,
        "run_id": commit.run_id,
        "time": time.isoformat(timespec="seconds"),
        "rows": commit.rows,
        "bytes": commit.size,
        "files": len(commit.files),
        **_contents(commit.files),
        "training_state": _training_state(commit),
        "wire": commit.wire,
        "metadata": commit.metadata,
        "programs": commit.programs,
        "resumes": commit.resumes,
        "rolls_back_to": commit.rolls_back_to,
        "digests": commit.digests,
        "format_version": commit.format_version,
    }


def _training_state(commit: Commit) -> Facts | None:
    state = commit.training_state
    if state is None:
        return None
    restart_seq = None if state.restart_at is None else state.restart_at.seq
    facts = {"names": state.names, "ranks": state.num_ranks, "restart_at": restart_seq}
    return facts | {"bytes": state.size, "files": len(state.files)} | _contents(state.files)


def _contents(files: list[DataFile]) -> Facts:
    """List the bytes of each table and dense tensor, largest first. Format 1 records lack them."""
    sizes: collections.Counter[str] = collections.Counter()
    rows: collections.Counter[str] = collections.Counter()
    dense: collections.Counter[str] = collections.Counter()
    for file in files:
        if file.index is None:
            return {"tables": None, "dense": None}
        dense.update(file.index.dense)
        for fqn, extent in file.index.tables.items():
            sizes[fqn] += extent.size
            rows[fqn] += extent.rows
    return {
        "tables": {fqn: {"rows": rows[fqn], "bytes": size} for fqn, size in sizes.most_common()},
        "dense": {name: {"bytes": size} for name, size in dense.most_common()},
    }


def _channels(log: Log) -> Facts:
    """Give each channel's seq, which is None if its file is damaged, and its previous seqs."""
    present: dict[str, int | None] = {}
    previous: dict[str, list[int]] = {}
    for channel in channels.names(log):
        try:
            seqs = [position.seq for position in channels.positions_of(log, channel)]
        except FormatError:
            seqs = []
        present[channel], previous[channel] = next(iter(seqs), None), seqs[1:]
    return {"channels": present, "previous_seqs": previous}


def _log(log: Log, only: int | None = None) -> Facts:
    listing = log.nonempty_listing()
    if only is not None:
        listing.check_holds(only)
    commits, model = [], None
    for seq, folder in listing.as_written():
        if only not in (None, seq):
            continue
        try:
            commit = log.record(seq, folder)
        except FormatError as error:
            commits.append({"seq": seq, "kind": "damaged", "error": str(error)})
            continue
        facts = _commit(commit)
        if folder == CHECKPOINTS:
            facts["kind"] = "checkpoint"
        commits.append(facts)
        if commit.model is not None:
            model = commit.model
    facts = {"type": "log", "head": listing.head, "commits": commits}
    return facts | {"model": model} | _channels(log)


def _data_file(data: bytes, source: str) -> Facts:
    from rowdelta.log.format import codec

    contents = codec.decode(data, source)
    tables = [
        {
            "fqn": fqn,
            "rows": len(rows.ids),
            "columns": rows.values.shape[-1],
            "raw_ids": rows.raw_ids is not None,
        }
        for fqn, rows in contents.tables.items()
    ]
    dense = {name: list(tensor.shape) for name, tensor in contents.dense.items()}
    return {"type": "data", **vars(contents.header), "tables": tables, "dense": dense}
