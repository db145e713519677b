"""Looks inside a ``.pt2`` with ``zipfile`` and ``json`` alone, before torch gets to read it."""

import contextlib
import functools
import io
import json
import re
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from rowdelta import specs
from rowdelta._compat import torch_export
from rowdelta._utils import urls
from rowdelta.errors import FormatError, RowDeltaError
from rowdelta.ir.pt2 import allowed_ops, documents, manifest
from rowdelta.ir.pt2.manifest import Manifest

FILE_NAME = "model.pt2"  # torch names an archive's top folder after the file that it writes
MANIFEST = "rowdelta.json"
COMPILED = "extra/rowdelta-compiled.json"
CODE = "data/aotinductor/"
MODEL_CODE = f"{CODE}model/"
MODEL = "models/model.json"
_TENSOR_FOLDERS = ("data/weights/", "data/constants/")
_RAW_TENSOR = re.compile(r"(weight|tensor)_\d+")
_CAPTURE = "torch.ops.rowdelta.capture.default"


class InMemory(urls.File):
    """A file that has been read already. Errors call it ``name``."""

    def __init__(self, data: bytes, name: str) -> None:
        super().__init__(FILE_NAME)
        self.name = name
        self._data = data

    def __str__(self) -> str:
        return self.name

    def open(self) -> IO[bytes]:
        return io.BytesIO(self._data)


class RequiredPermission(NamedTuple):
    """Why a file does not open by default, and the argument that opens it."""

    reason: str
    argument: str


class Archive:
    """An open ``.pt2``. Entry names leave out the archive's top folder."""

    def __init__(self, file: zipfile.ZipFile, source: str) -> None:
        self.file = file
        self.source = source
        self.entries = {info.filename.partition("/")[2]: info for info in file.infolist()}
        self._parse = functools.cache(lambda name: json.loads(file.read(self.entries[name])))

    def read(self, name: str) -> bytes:
        return self.file.read(self.entries[name])

    @property
    def is_compiled(self) -> bool:
        """Whether it holds native code, or claims to."""
        return COMPILED in self.entries or any(name.startswith(CODE) for name in self.entries)

    def manifest(self) -> Manifest:
        if f"extra/{MANIFEST}" in self.entries:
            return specs.decode(self.read(f"extra/{MANIFEST}"), Manifest, self.source)
        if MODEL not in self.entries:
            raise FormatError(f"{self.source} is not a saved torch.export program")
        module = self._parse(MODEL)["graph_module"]
        custom = json.loads(module.get("metadata", {}).get("custom", "{}"))
        if manifest.META_KEY in custom:
            return specs.decode(custom[manifest.META_KEY], Manifest, self.source)
        return manifest.from_captures(self._captures(module), self.source)

    def _captures(self, module: dict[str, Any]) -> Iterator[tuple[str, specs.CollectionSpec]]:
        inputs = (spec["buffer"] for spec in module["signature"]["input_specs"] if "buffer" in spec)
        buffers = {spec["arg"]["name"]: spec["buffer_name"] for spec in inputs}
        return self._captures_in(module["graph"], buffers)

    def _captures_in(
        self, graph: dict[str, Any], buffers: dict[str, str]
    ) -> Iterator[tuple[str, specs.CollectionSpec]]:
        for node in graph["nodes"]:
            for subgraph, its_buffers in documents.of_node(node, buffers):
                yield from self._captures_in(subgraph, its_buffers)
            arguments = {given["name"]: given["arg"] for given in node["inputs"]}
            wrapped = [argument.get("as_operator") for argument in arguments.values()]
            if _CAPTURE not in (node["target"], *wrapped):
                continue
            if "marks" in arguments:
                marks = arguments["marks"]["as_tensor"]
            else:  # the call was made functional
                marks = arguments[torch_export.BASES]["as_tensors"][0]
            if marks["name"] in buffers:
                text = arguments["description"]["as_string"]
                yield buffers[marks["name"]], specs.decode(text, specs.CollectionSpec, self.source)

    def verify(self) -> None:
        """Check every entry's CRC, which torch does not, and that torch will read these entries."""
        names = self.file.namelist()
        folders = {name.partition("/")[0] for name in names}
        if len(folders) > 1 or len({name.lower() for name in names}) < len(names):
            raise FormatError(f"{self.source} is damaged: it has stray or repeated entries")
        if (name := self.file.testzip()) is not None:
            raise FormatError(f"{self.source} is damaged: {name!r} fails its checksum")

    def code_to_run(self) -> str | None:
        """Words for something that would make torch unpickle, import or evaluate freely."""
        for name in self.entries:
            if name.startswith(CODE):
                return "compiled code"
            if name.startswith(_TENSOR_FOLDERS) and self._has_pickles(name):
                return f"pickled objects ({name})"
            if name.startswith("data/sample_inputs/") and not _is_plain(self.read(name)):
                return "pickled example inputs"
            if name.startswith("models/"):
                if documents.names_a_module(documents.tree_specs(self._parse(name))):
                    return "a reference to a Python module"
                if documents.has_free_expression(self._parse(name)):
                    return "a size expression that is not arithmetic"
                if documents.has_free_name(self._parse(name)):
                    return "a name that is not an identifier"
        calls = self.manifest().calls
        if documents.names_a_module(s for call in calls for s in (call.in_spec, call.out_spec)):
            return "a reference to a Python module"
        return None

    def custom_ops(self) -> list[str]:
        """The ops that it calls, and that a reader has to allow by name."""
        graphs = [self._parse(name) for name in self.entries if name.startswith("models/")]
        return allowed_ops.custom_among(set().union(*map(documents.targets, graphs)))

    def permission_needed(self) -> RequiredPermission | None:
        """What a reader must be given in order to open it, if its defaults will not do."""
        if (code := self.code_to_run()) is not None:
            return RequiredPermission(f"holds {code}", "allow_pickle=True")
        ops = self.custom_ops()
        return RequiredPermission("calls custom ops", f"allow_ops={ops}") if ops else None

    def _has_pickles(self, name: str) -> bool:
        """Whether an entry among the weights is a pickle, or is an index that lists one."""
        if not name.endswith(".json"):
            return name.endswith(".pt")
        for payload in self._parse(name)["config"].values():
            if payload["use_pickle"] or not _RAW_TENSOR.fullmatch(payload["path_name"]):
                return True
        return False

    def compiled_facts(self) -> dict[str, Any] | None:
        """What ``inspect`` says of a package. It reads the JSON as it is, so needs no TorchRec."""
        if COMPILED not in self.entries:
            if MODEL not in self.entries:
                raise FormatError(f"{self.source} is damaged: it has no {MODEL} and no {COMPILED}")
            return None
        compiled = self._parse(COMPILED)
        sources = [constant["source"] for constant in compiled.get("constants", {}).values()]
        return {
            "format_version": int(compiled["format_version"]),
            "device": str(compiled["device"]),
            "lowering": str(compiled["lowering"]),
            "entry_points": [str(name) for name in compiled.get("entry_points", ["model"])],
            "weights": "host" not in sources,
        }

    def container_types(self) -> list[str]:
        """The names of the containers among the program's inputs and outputs."""
        if COMPILED in self.entries:
            compiled = self._parse(COMPILED)
            return documents.container_types([compiled["in_spec"], compiled["out_spec"]])
        return documents.container_types(documents.tree_specs(self._parse(MODEL)))

    def accelerators(self) -> set[str]:
        """The devices besides the CPU that torch would allocate on while it loads the file."""
        found = set()
        for name in filter(_names_devices, self.entries):
            for device in documents.accelerators(self._parse(name)):
                index = device.get("index")
                found.add(device["type"] if index is None else f"{device['type']}:{index}")
        return found

    def copy_for_cpu(self, path: Path) -> None:
        """Write the archive again with the CPU for every device: torch has no map_location."""
        with zipfile.ZipFile(path, "w") as out:
            for name, info in self.entries.items():
                if _names_devices(name):
                    document = json.loads(self.read(name))
                    documents.move_to_cpu(document)
                    out.writestr(info.filename, json.dumps(document))
                    continue
                with (
                    self.file.open(info) as old,
                    out.open(info.filename, "w", force_zip64=True) as new,
                ):
                    shutil.copyfileobj(old, new)


def _names_devices(name: str) -> bool:
    """Whether the entry is one of torch's documents, which say where each tensor goes."""
    return name.startswith(("models/", *_TENSOR_FOLDERS)) and name.endswith(".json")


def _is_plain(pickled: bytes) -> bool:
    try:
        if pickled:
            torch.load(io.BytesIO(pickled), map_location="cpu", weights_only=True)
    except Exception:
        return False
    return True


@contextlib.contextmanager
def open_archive(file: urls.File) -> Iterator[Archive]:
    with file.hiding_secrets():
        try:
            with file.open() as stream, zipfile.ZipFile(stream) as zipped:
                yield Archive(zipped, str(file))
        except RowDeltaError:
            raise
        except OSError as error:
            raise FormatError(f"cannot read {file}: {error.strerror or error}") from error
        except Exception as error:  # zipfile and a walk over the wrong JSON raise nearly anything
            raise FormatError(f"{file} is damaged, or is not a .pt2 file: {error!r}") from error


@contextlib.contextmanager
def blamed_on(file: urls.File) -> Iterator[None]:
    """For assembling a program from a file, whose parts may each be valid and yet not fit."""
    with file.hiding_secrets():
        try:
            yield
        except RowDeltaError:
            raise
        except Exception as error:
            raise FormatError(f"cannot make a program of {file}: {error!r}") from error


def read_manifest(file: urls.File) -> Manifest:
    with open_archive(file) as archive:
        return archive.manifest()
