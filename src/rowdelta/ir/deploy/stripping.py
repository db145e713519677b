"""Strips a program of its weights, its unread state, and all that differs between two exports.

A log stores the result under its checksum, so one model must always give the same bytes. This
module edits the JSON of a ``.pt2``: torch reads none of the file, and no weight is fetched.
"""

import copy
import functools
import io
import json
import zipfile
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.pt2_archive import constants as paths

from rowdelta import specs
from rowdelta._compat import torch_export
from rowdelta.errors import ArgumentError, ExportError, FormatError
from rowdelta.ir import save
from rowdelta.ir.analysis import unread
from rowdelta.ir.pt2 import archive, constants, frozen_copies, graph_json, manifest, payloads
from rowdelta.ir.pt2.archive import CONSTANTS, WEIGHTS, Archive, PayloadDir
from rowdelta.ir.pt2.graph_json import JsonObject
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.ir.runtime.program import build_state
from rowdelta.model.storage.scratch import is_scratch
from rowdelta.model.view import ModelView
from rowdelta.model.walk import view_of

MAX_BYTES = 1 << 30  # of a program in a log, which both ends hold in memory

_FORMAT_ENTRIES = (
    paths.ARCHIVE_FORMAT_PATH,
    paths.ARCHIVE_VERSION_PATH,
    ".data/version",
    "byteorder",
)


class StrippedProgram(NamedTuple):
    """A program without weights. Its two states are on the meta device."""

    data: bytes  # the .pt2
    kept_state: ModelView  # what the graph reads
    full_state: ModelView  # all that the program had before
    manifest: Manifest  # with the digests of the constants


def of_program(program: ExportedProgram) -> StrippedProgram:
    """Save ``program`` to memory, with only the data of its constants, and strip that file."""
    program = _own_copy(program)
    described = save.check_storable(program)
    for name, tensor in program.state_dict.items():
        if not payloads.is_plain(tensor):
            raise ExportError(f"{name!r} is a subclass of Tensor, which no log can restore")
    tied = constants.ties({name: constants.identity(t) for name, t in program.state_dict.items()})
    program = torch_export.with_parts(program, constants=payloads.trimmed(program.constants))
    serialized = save.serialize(program, replace(described, tied=tied), "the program")

    read = constants.constants_read(program)
    kept = {name: tensor for name, tensor in read.items() if not is_scratch(name)}
    _check_constants(sum(t.untyped_storage().nbytes() for t in kept.values()), "the program")
    out = io.BytesIO()
    weights = payloads.on_meta(program.state_dict)
    payloads.fill(serialized, weights, payloads.on_meta(program.constants) | kept, out)
    return of_file(Archive(zipfile.ZipFile(out), "the program"))


def _own_copy(program: ExportedProgram) -> ExportedProgram:
    """Copy the program's graph, so that it may be edited, but not its tensors."""
    module = copy.deepcopy(program.graph_module)
    for ours, theirs in zip(module.graph.nodes, program.graph.nodes, strict=True):
        ours.name = theirs.name  # the signature goes by these, and a copy may choose others
    return torch_export.with_parts(program, graph_module=module)


def of_file(file: Archive) -> StrippedProgram:
    """Strip a saved program that is not compiled."""
    model = file.read_json(archive.MODEL)
    weights, others = file.payloads(WEIGHTS), file.payloads(CONSTANTS)
    _check_restorable(file, weights)
    described = _stripped_manifest(file, weights)
    full_state = _state_view(weights, described)

    read = graph_json.state_read(model)
    unread_keys = unread.keys_of(full_state, read)
    graph_json.drop_state(model, (weights.keys() & unread_keys) | (others.keys() - read))
    described = unread.manifest_without(described, unread_keys)
    weights = {name: payload for name, payload in weights.items() if name not in unread_keys}
    others = {name: others[name] for name in sorted(others.keys() & read)}
    text = specs.encode(described)
    _make_canonical(model, text, keeps_module_paths=bool(described.calls))

    values = _read_constants(file, {n: p for n, p in others.items() if not is_scratch(n)})
    entries = {
        **_payload_entries(file, WEIGHTS, weights, kept={}),
        **_payload_entries(file, CONSTANTS, others, kept=values),
        archive.MODEL: json.dumps(model).encode(),
        paths.SAMPLE_INPUTS_FILENAME_FORMAT.format(archive.NAME): b"",
        archive.MANIFEST_ENTRY: text.encode(),
        **{name: file.read(name) for name in _FORMAT_ENTRIES if name in file.entries},
    }
    _check_constants(sum(map(len, entries.values())), file.source)
    described = replace(described, constants=constants.digests_of(values))
    return StrippedProgram(
        payloads.zipped(entries), _state_view(weights, described), full_state, described
    )


def _check_restorable(file: Archive, weights: Mapping[str, JsonObject]) -> None:
    for name, payload in weights.items():
        if payload["use_pickle"]:
            raise FormatError(f"{file.source} holds {name!r} as a pickle, which no log can restore")
    if (copied := frozen_copies.first_in(file)) is not None:
        raise ExportError(frozen_copies.refusal(copied))


def _stripped_manifest(file: Archive, weights: Mapping[str, JsonObject]) -> Manifest:
    """Record the ties, which a file without weights would lose."""
    described = file.manifest()
    identities: dict[str, Hashable] = {}  # like constants.identity, of the weights that have data
    for name, payload in weights.items():
        if file.entries[WEIGHTS.path + payload["path_name"]].file_size:
            layout = [payload["tensor_meta"][key] for key in ("storage_offset", "sizes", "strides")]
            identities[name] = payload["path_name"], json.dumps(layout)
    tied = constants.ties(identities) | described.tied
    return replace(described, has_weights=False, tied=tied)


def _state_view(weights: Mapping[str, JsonObject], described: Manifest) -> ModelView:
    """Return a view of a state on the meta device that has the weights' names and shapes."""
    state = {}
    for name, payload in weights.items():
        shape = [size["as_int"] for size in payload["tensor_meta"]["sizes"]]
        state[name] = torch.empty(shape, device="meta")
    return view_of(build_state(state, {}, described))


def _read_constants(file: Archive, config: Mapping[str, JsonObject]) -> dict[str, Tensor]:
    """Read the constants that are stored as raw bytes, and trim their storages."""
    entry = {name: CONSTANTS.path + payload["path_name"] for name, payload in config.items()}
    _check_constants(sum(file.entries[path].file_size for path in set(entry.values())), file.source)
    read = functools.cache(lambda path: np.frombuffer(bytearray(file.read(path)), np.uint8))
    storage_of = functools.cache(lambda path: torch.from_numpy(read(path)).untyped_storage())
    tensors = {}
    for name, payload in config.items():
        meta = payload["tensor_meta"]
        if meta is None or payload["use_pickle"] or not file.entries[entry[name]].file_size:
            continue
        sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        tensor = torch.empty(0, dtype=torch_export.dtype_numbered(meta["dtype"]), device="cpu")
        offset = meta["storage_offset"]["as_int"]
        tensors[name] = tensor.set_(storage_of(entry[name]), offset, sizes, strides)
    return payloads.trimmed(tensors)


def _payload_entries(
    file: Archive, directory: PayloadDir, config: dict[str, JsonObject], kept: Mapping[str, Tensor]
) -> dict[str, bytes]:
    """Return the entries for the tensors of ``config``, which is updated to match and stored too.

    Only the tensors in ``kept`` get data, and the constants that are pickles, which are copied.
    """
    path_names: dict[Hashable, str] = {}  # by storage. Tensors that share an entry go on doing so.
    entries = {}
    for number, (name, payload) in enumerate(config.items()):
        meta = payload["tensor_meta"]
        if meta is None:
            raise FormatError(f"{file.source} holds {name!r}, which is not a tensor")
        path_name, data = f"{directory.prefix}{number}", b""
        if name in kept:
            tensor = kept[name]
            path_name = path_names.setdefault(torch_export.storage_identity(tensor), path_name)
            data = b"".join(payloads.blocks(tensor))
            meta["storage_offset"] = {"as_int": tensor.storage_offset()}
            meta["strides"] = [{"as_int": stride} for stride in tensor.stride()]
        elif payload["use_pickle"] and not is_scratch(name):
            data = file.read(directory.path + payload["path_name"])
        elif directory is WEIGHTS or is_scratch(name):
            payload["use_pickle"] = False
            meta.update(device={"type": "meta", "index": None}, storage_offset={"as_int": 0})
        payload["path_name"] = path_name
        entries[directory.path + path_name] = data
    graph_json.move_to_cpu(config)
    return entries | {directory.config: json.dumps({"config": config}).encode()}


def _make_canonical(model: JsonObject, manifest_text: str, keeps_module_paths: bool) -> None:
    """Drop what differs between exports: devices, and metadata with file names and addresses.

    Args:
        keeps_module_paths: Keep which modules made each node, which a rebuild needs to know.
    """
    graph_json.move_to_cpu(model)
    for graph in graph_json.graphs(model["graph_module"]["graph"]):
        for node in graph["nodes"]:
            node["metadata"] = graph_json.module_paths(node) if keeps_module_paths else {}
    model["graph_module"]["metadata"] = {"custom": json.dumps({manifest.META_KEY: manifest_text})}
    del model["graph_module"]["module_call_graph"][1:]  # the first is the program's own signature
    model["range_constraints"] = dict(sorted(model["range_constraints"].items()))


def check_size(num_bytes: int, what: str, remedy: str) -> None:
    if num_bytes > MAX_BYTES:
        raise ArgumentError(
            f"{what} {num_bytes:,} bytes, and a log takes a program of at most {MAX_BYTES:,}; "
            f"{remedy}"
        )


def _check_constants(num_bytes: int, source: str) -> None:
    what = f"without its state_dict, {source} takes"
    check_size(num_bytes, what, "make its large constants persistent buffers")
