"""Strips a program of its weights, its unread state, and all that differs between two exports.

It edits the JSON of a ``.pt2``. torch reads none of the file, and the weights are never fetched.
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

from rowdelta import specs
from rowdelta._compat import torch_export
from rowdelta.errors import ArgumentError, ExportError, FormatError
from rowdelta.ir import save
from rowdelta.ir.analysis import reach, unread
from rowdelta.ir.passes import training_ops
from rowdelta.ir.pt2 import archive, constants, copies, documents, manifest, payloads, storages
from rowdelta.ir.pt2.archive import Archive
from rowdelta.ir.pt2.documents import JsonObject
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.ir.runtime.program import build_state
from rowdelta.model.storage.scratch import is_scratch
from rowdelta.model.view import ModelView
from rowdelta.model.walk import view_of

MAX_BYTES = 1 << 30  # of a program in a log, which both ends hold in memory

_FORMAT_ENTRIES = ("archive_format", "archive_version", ".data/version", "byteorder")
_SAMPLE_INPUTS = "data/sample_inputs/model.pt"


class Stripped(NamedTuple):
    """A program without weights.

    Attributes:
        data: Its ``.pt2``.
        read: The shapes of the state that it has kept.
        whole: The shapes of the state that it had.
        described: Its manifest, with the digests of its constants.
    """

    data: bytes
    read: ModelView
    whole: ModelView
    described: Manifest


def check_size(num_bytes: int, what: str, cure: str) -> None:
    if num_bytes > MAX_BYTES:
        raise ArgumentError(
            f"{what} {num_bytes:,} bytes, and a log takes a program of at most {MAX_BYTES:,}; "
            f"{cure}"
        )


def _check_constants(num_bytes: int, source: str) -> None:
    what = f"without its state_dict, {source} takes"
    check_size(num_bytes, what, "make its large constants persistent buffers")


def of_program(program: ExportedProgram) -> Stripped:
    program = _own_copy(program)
    constants.rebind_aliases(program)
    constants.check_supplied(program)
    constants.check_no_views(program)
    for name, tensor in program.state_dict.items():
        if not payloads.is_plain(tensor):
            raise ExportError(f"{name!r} is a subclass of Tensor, which no log can restore")
    tied = constants.ties({name: constants.identity(t) for name, t in program.state_dict.items()})
    described = replace(reach.completed(manifest.of_program(program), program), tied=tied)
    training_ops.check_intended(program, described)
    program = torch_export.with_parts(program, constants=storages.trimmed(program.constants))
    skeleton = save.checked_skeleton(program, described, "the program")

    read = constants.constants_read(program)
    kept = {name: tensor for name, tensor in read.items() if not is_scratch(name)}
    _check_constants(sum(t.untyped_storage().nbytes() for t in kept.values()), "the program")
    out = io.BytesIO()
    weights = payloads.twins(program.state_dict)
    payloads.fill(skeleton, weights, payloads.twins(program.constants) | kept, out)
    return of_file(Archive(zipfile.ZipFile(out), "the program"))


def _own_copy(program: ExportedProgram) -> ExportedProgram:
    """With a graph that may be edited, and the same tensors."""
    module = copy.deepcopy(program.graph_module)
    for ours, theirs in zip(module.graph.nodes, program.graph.nodes, strict=True):
        ours.name = theirs.name  # the signature goes by these, and a copy may choose others
    return torch_export.with_parts(program, graph_module=module)


def of_file(file: Archive) -> Stripped:
    model = json.loads(file.read(archive.MODEL))
    weights, others = _index(file, payloads.WEIGHTS), _index(file, payloads.CONSTANTS)
    for name, payload in weights.items():
        if payload["use_pickle"]:
            raise FormatError(f"{file.source} holds {name!r} as a pickle, which no log can restore")
    if (copied := copies.first_in(file)) is not None:
        raise ExportError(copies.refusal(copied))
    described = _bare(file.manifest(), constants.ties(_identities(file, weights)))
    whole = _outline(weights, described)

    read = documents.state_read(model)
    unread_keys = unread.keys_of(whole, read)
    documents.drop_state(model, (weights.keys() & unread_keys) | (others.keys() - read))
    described = unread.manifest_without(described, unread_keys)
    weights = {name: payload for name, payload in weights.items() if name not in unread_keys}
    others = {name: others[name] for name in sorted(others.keys() & read)}
    text = specs.encode(described)
    _make_canonical(model, text)

    values = _constants_in(file, {n: p for n, p in others.items() if not is_scratch(n)})
    entries = {
        **_folder(file, payloads.WEIGHTS, weights, kept={}),
        **_folder(file, payloads.CONSTANTS, others, kept=values),
        archive.MODEL: json.dumps(model).encode(),
        _SAMPLE_INPUTS: b"",
        f"extra/{archive.MANIFEST}": text.encode(),
        **{name: file.read(name) for name in _FORMAT_ENTRIES if name in file.entries},
    }
    described = replace(described, constants=constants.digests_of(values))
    return Stripped(_zipped(entries, file.source), _outline(weights, described), whole, described)


def _bare(described: Manifest, ties: dict[str, str]) -> Manifest:
    """Without what only ``rebuild`` needs, which also tells of the modules that no request runs."""
    tied = ties | described.tied
    return replace(described, modules={}, calls=[], graph_digest="", has_weights=False, tied=tied)


def _zipped(entries: Mapping[str, bytes], source: str) -> bytes:
    """With no dates."""
    _check_constants(sum(map(len, entries.values())), source)
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as zipped:
        for name, data in entries.items():
            zipped.writestr(zipfile.ZipInfo(f"{payloads.TOP}/{name}"), data)
    return out.getvalue()


def _index(file: Archive, folder: payloads.Folder) -> dict[str, JsonObject]:
    return json.loads(file.read(folder.path + folder.listing))["config"]


def _identities(file: Archive, weights: Mapping[str, JsonObject]) -> dict[str, Hashable]:
    """As ``constants.identity``, for the weights that have values."""
    identities: dict[str, Hashable] = {}
    for name, payload in weights.items():
        if file.entries[payloads.WEIGHTS.path + payload["path_name"]].file_size:
            layout = [payload["tensor_meta"][key] for key in ("storage_offset", "sizes", "strides")]
            identities[name] = payload["path_name"], json.dumps(layout)
    return identities


def _outline(weights: Mapping[str, JsonObject], described: Manifest) -> ModelView:
    """A state on the meta device, with the right names and shapes."""
    state = {}
    for name, payload in weights.items():
        shape = [size["as_int"] for size in payload["tensor_meta"]["sizes"]]
        state[name] = torch.empty(shape, device="meta")
    return view_of(build_state(state, {}, described))


def _constants_in(file: Archive, index: Mapping[str, JsonObject]) -> dict[str, Tensor]:
    """The constants that are stored as plain bytes, without what else their storages held."""
    paths = {
        name: payloads.CONSTANTS.path + payload["path_name"] for name, payload in index.items()
    }
    _check_constants(sum(file.entries[path].file_size for path in set(paths.values())), file.source)
    read = functools.cache(lambda path: np.frombuffer(bytearray(file.read(path)), np.uint8))
    storage_of = functools.cache(lambda path: torch.from_numpy(read(path)).untyped_storage())
    tensors = {}
    for name, payload in index.items():
        meta = payload["tensor_meta"]
        if meta is None or payload["use_pickle"] or not file.entries[paths[name]].file_size:
            continue
        sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        tensor = torch.empty(0, dtype=torch_export.dtype_numbered(meta["dtype"]), device="cpu")
        offset = meta["storage_offset"]["as_int"]
        tensors[name] = tensor.set_(storage_of(paths[name]), offset, sizes, strides)
    return storages.trimmed(tensors)


def _folder(
    file: Archive, folder: payloads.Folder, index: dict[str, JsonObject], kept: Mapping[str, Tensor]
) -> dict[str, bytes]:
    """The entries for the tensors of ``index``.

    Of the plain ones, only those ``kept`` have values. A constant that is a pickle is copied.
    """
    path_names: dict[Hashable, str] = {}  # by storage. Tensors that share an entry go on doing so.
    entries = {}
    for number, (name, payload) in enumerate(index.items()):
        meta = payload["tensor_meta"]
        if meta is None:
            raise FormatError(f"{file.source} holds {name!r}, which is not a tensor")
        path_name, data = f"{folder.prefix}{number}", b""
        if name in kept:
            tensor = kept[name]
            path_name = path_names.setdefault(torch_export.storage_identity(tensor), path_name)
            data = b"".join(payloads.blocks(tensor, is_blank=False))
            meta["storage_offset"] = {"as_int": tensor.storage_offset()}
            meta["strides"] = [{"as_int": stride} for stride in tensor.stride()]
        elif payload["use_pickle"] and not is_scratch(name):
            data = file.read(folder.path + payload["path_name"])
        elif folder is payloads.WEIGHTS or is_scratch(name):
            payload["use_pickle"] = False
            meta.update(device={"type": "meta", "index": None}, storage_offset={"as_int": 0})
        payload["path_name"] = path_name
        entries[folder.path + path_name] = data
    documents.move_to_cpu(index)
    return entries | {folder.path + folder.listing: json.dumps({"config": index}).encode()}


def _make_canonical(model: JsonObject, manifest_text: str) -> None:
    """Drop the notes on where each node came from. They hold paths, and addresses of objects."""
    documents.move_to_cpu(model)
    for graph in documents.graphs(model["graph_module"]["graph"]):
        for node in graph["nodes"]:
            node["metadata"] = {}
    model["graph_module"]["metadata"] = {"custom": json.dumps({manifest.META_KEY: manifest_text})}
    del model["graph_module"]["module_call_graph"][1:]  # the first is the program's own signature
    model["range_constraints"] = dict(sorted(model["range_constraints"].items()))
