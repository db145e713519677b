"""Looks inside a ``.pt2`` with ``zipfile`` and ``json`` alone, before torch gets to read it."""

import contextlib
import io
import json
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rowdelta import specs
from rowdelta.errors import FormatError, RowDeltaError
from rowdelta.ir import manifest
from rowdelta.ir.manifest import Manifest
from rowdelta.private import torch_export
from rowdelta.types import PathLike

FILE_NAME = "model.pt2"  # torch names an archive's top folder after the file that it writes
MANIFEST = "rowdelta.json"
COMPILED = "extra/rowdelta-compiled.json"
_MODEL = "models/model.json"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError, NotImplementedError)

_CUDA = re.compile(rb'\{"type": ?"cuda", ?"index": ?(?:\d+|null)\}')
_RAW_TENSOR = re.compile(r"(weight|tensor)_\d+")
_CONTAINER = re.compile(rb'\\"type\\": \\"([^\\]+)\\"')
# torch evaluates size expressions as Python. Real ones hold only calls, numbers and symbol names.
_EXPRESSION = re.compile(r'"expr_str": ?"((?:[^"\\]|\\.)*)"')
_SIZE_ARITHMETIC = re.compile(r"(?:[A-Z]\w*+\(|[a-z]+=|True|False|'\w+'|'[-+.\de]+'|[-\d, )])*+")


class Archive:
    """An open ``.pt2``. Entry names leave out the archive's top folder."""

    def __init__(self, file: zipfile.ZipFile, source: str) -> None:
        self.file = file
        self.source = source
        self.entries = {info.filename.partition("/")[2]: info for info in file.infolist()}

    def read(self, name: str) -> bytes:
        return self.file.read(self.entries[name])

    def manifest(self) -> Manifest:
        if f"extra/{MANIFEST}" in self.entries:
            return specs.decode(self.read(f"extra/{MANIFEST}"), Manifest, self.source)
        if _MODEL not in self.entries:
            raise FormatError(f"{self.source} is not a saved torch.export program")
        module = json.loads(self.read(_MODEL))["graph_module"]
        custom = json.loads(module.get("metadata", {}).get("custom", "{}"))
        if manifest.META_KEY in custom:
            return specs.decode(custom[manifest.META_KEY], Manifest, self.source)
        return manifest.from_captures(self._captures(module), self.source)

    def _captures(self, module: dict[str, Any]) -> Iterator[tuple[str, specs.CollectionSpec]]:
        inputs = (spec["buffer"] for spec in module["signature"]["input_specs"] if "buffer" in spec)
        buffers = {spec["arg"]["name"]: spec["buffer_name"] for spec in inputs}
        for node in module["graph"]["nodes"]:
            arguments = {given["name"]: given["arg"] for given in node["inputs"]}
            if "description" not in arguments or "rowdelta.capture" not in json.dumps(node):
                continue
            if "marks" in arguments:
                marks = arguments["marks"]["as_tensor"]
            else:  # the call was made functional
                marks = arguments[torch_export.BASES]["as_tensors"][0]
            if marks["name"] in buffers:
                text = arguments["description"]["as_string"]
                yield buffers[marks["name"]], specs.decode(text, specs.CollectionSpec, self.source)

    def verify(self) -> None:
        """Check every entry's CRC, which torch does not."""
        if (name := self.file.testzip()) is not None:
            raise FormatError(f"{self.source} is damaged: {name!r} fails its checksum")

    def code_to_run(self) -> str | None:
        """Words for something that would make torch unpickle, import or evaluate freely."""
        for name in self.entries:
            if name.startswith("data/aotinductor/"):
                return "compiled code"
            if name.startswith(("data/weights/", "data/constants/")) and self._has_pickles(name):
                return f"pickled objects ({name})"
            if name.startswith("data/sample_inputs/") and not _is_plain(self.read(name)):
                return "pickled example inputs"
            if name.startswith("models/") or name == f"extra/{MANIFEST}":
                text = json.dumps(json.loads(self.read(name)))  # undoes any escapes
                if "__enum__" in text or "default_factory_module" in text:
                    return "a reference to a Python module"
                if not all(map(_SIZE_ARITHMETIC.fullmatch, _EXPRESSION.findall(text))):
                    return "a size expression that is not arithmetic"
        return None

    def _has_pickles(self, name: str) -> bool:
        """Whether an entry among the weights is a pickle, or is an index that lists one."""
        if not name.endswith(".json"):
            return name.endswith(".pt")
        for payload in json.loads(self.read(name))["config"].values():
            if payload["use_pickle"] or not _RAW_TENSOR.fullmatch(payload["path_name"]):
                return True
        return False

    def container_types(self) -> list[str]:
        """The names of the containers among the program's inputs and outputs."""
        text = self.read(COMPILED if COMPILED in self.entries else _MODEL)
        return [name.decode() for name in _CONTAINER.findall(text)]

    def needs_cuda(self) -> bool:
        return any(_CUDA.search(self.read(n)) for n in self.entries if n.endswith(".json"))

    def copy_for_cpu(self, path: Path) -> None:
        """Write the archive again with every CUDA device changed: torch has no map_location."""
        with zipfile.ZipFile(path, "w") as out:
            for name, info in self.entries.items():
                if name.endswith(".json"):
                    text = _CUDA.sub(b'{"type": "cpu", "index": null}', self.read(name))
                    out.writestr(info.filename, text)
                    continue
                with (
                    self.file.open(info) as old,
                    out.open(info.filename, "w", force_zip64=True) as new,
                ):
                    shutil.copyfileobj(old, new)


def _is_plain(pickled: bytes) -> bool:
    try:
        if pickled:
            torch.load(io.BytesIO(pickled), map_location="cpu", weights_only=True)
    except Exception:
        return False
    return True


@contextlib.contextmanager
def open_archive(path: PathLike) -> Iterator[Archive]:
    source = repr(os.fspath(path))
    try:
        with zipfile.ZipFile(path) as file:
            yield Archive(file, source)
    except RowDeltaError:
        raise
    except OSError as error:
        raise FormatError(f"cannot read {source}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise FormatError(f"{source} is damaged, or is not a .pt2 file: {error!r}") from error


def read_manifest(path: PathLike) -> Manifest:
    with open_archive(path) as archive:
        return archive.manifest()
