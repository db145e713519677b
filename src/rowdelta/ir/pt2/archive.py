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
from torch.export.pt2_archive import constants as paths

from rowdelta import specs
from rowdelta._utils import urls
from rowdelta.errors import FormatError, RowDeltaError
from rowdelta.ir.pt2 import allowed_ops, graph_json, manifest
from rowdelta.ir.pt2.graph_json import JsonObject
from rowdelta.ir.pt2.manifest import Manifest


class PayloadDir(NamedTuple):
    """Where an archive keeps one kind of tensor."""

    path: str
    config: str  # the JSON entry that lists the tensors, each with its shape and its entry
    prefix: str  # of the names of the tensors' entries, which end in a number


NAME = "model"  # of the program in an archive, and of the top folder that rowdelta writes
FILE_NAME = f"{NAME}.pt2"  # torch names an archive's top folder after the file that it writes
MANIFEST = "rowdelta.json"
MANIFEST_ENTRY = paths.EXTRA_DIR + MANIFEST
COMPILED = f"{paths.EXTRA_DIR}rowdelta-compiled.json"
MODEL = paths.MODELS_FILENAME_FORMAT.format(NAME)
MODEL_CODE = f"{paths.AOTINDUCTOR_DIR}{NAME}/"
WEIGHTS = PayloadDir(
    paths.WEIGHTS_DIR,
    paths.WEIGHTS_CONFIG_FILENAME_FORMAT.format(NAME),
    paths.WEIGHT_FILENAME_PREFIX,
)
CONSTANTS = PayloadDir(
    paths.CONSTANTS_DIR,
    paths.CONSTANTS_CONFIG_FILENAME_FORMAT.format(NAME),
    paths.TENSOR_CONSTANT_FILENAME_PREFIX,
)
_PAYLOAD_DIRS = (WEIGHTS.path, CONSTANTS.path)
_RAW_TENSOR = re.compile(rf"({WEIGHTS.prefix}|{CONSTANTS.prefix})\d+")


class InMemory(urls.File):
    """A file whose bytes are in memory already. Errors call it ``name``."""

    def __init__(self, data: bytes, name: str) -> None:
        super().__init__(FILE_NAME)
        self.name = name
        self._data = data

    def __str__(self) -> str:
        return self.name

    def open(self) -> IO[bytes]:
        return io.BytesIO(self._data)


class Archive:
    """An open ``.pt2``. Entry names leave out the archive's top folder."""

    def __init__(self, file: zipfile.ZipFile, source: str) -> None:
        self.file = file
        self.source = source
        self.entries = {info.filename.partition("/")[2]: info for info in file.infolist()}
        self._parse = functools.cache(self.read_json)  # for documents that nothing edits

    def read(self, name: str) -> bytes:
        return self.file.read(self.entries[name])

    def read_json(self, name: str) -> JsonObject:
        return json.loads(self.read(name))

    def payloads(self, directory: PayloadDir) -> dict[str, JsonObject]:
        """Return the description of each tensor in ``directory``, by name, as a fresh copy."""
        return self.read_json(directory.config)["config"]

    @property
    def is_compiled(self) -> bool:
        """Whether the archive holds native code, or claims to."""
        has_code = any(name.startswith(paths.AOTINDUCTOR_DIR) for name in self.entries)
        return has_code or COMPILED in self.entries

    def manifest(self) -> Manifest:
        """Return the stored manifest, or else one made from the graph's capture ops."""
        if MANIFEST_ENTRY in self.entries:
            return specs.decode(self.read(MANIFEST_ENTRY), Manifest, self.source)
        if MODEL not in self.entries:
            raise FormatError(f"{self.source} is not a saved torch.export program")
        module = self._parse(MODEL)["graph_module"]
        custom = json.loads(module.get("metadata", {}).get("custom", "{}"))
        if manifest.META_KEY in custom:
            return specs.decode(custom[manifest.META_KEY], Manifest, self.source)
        captures = (
            (marks_name, specs.decode(text, specs.CollectionSpec, self.source))
            for marks_name, text in graph_json.captures(self._parse(MODEL))
        )
        return manifest.from_captures(captures, self.source)

    def verify(self) -> None:
        """Check every entry's CRC, which torch does not, and that torch will read these entries."""
        names = self.file.namelist()
        folders = {name.partition("/")[0] for name in names}
        if len(folders) > 1 or len({name.lower() for name in names}) < len(names):
            raise FormatError(f"{self.source} is damaged: it has stray or repeated entries")
        if (name := self.file.testzip()) is not None:
            raise FormatError(f"{self.source} is damaged: {name!r} fails its checksum")

    @functools.cached_property
    def code_to_run(self) -> str | None:
        """The first thing that would make torch unpickle, import or evaluate, if any."""
        for name in self.entries:
            if name.startswith(paths.AOTINDUCTOR_DIR):
                return "compiled code"
            if name.startswith(_PAYLOAD_DIRS) and self._has_pickles(name):
                return f"pickled objects ({name})"
            if name.startswith(paths.SAMPLE_INPUTS_DIR) and not _is_safe_pickle(self.read(name)):
                return "pickled example inputs"
            if name.startswith(paths.MODELS_DIR):
                if graph_json.names_a_module(graph_json.tree_specs(self._parse(name))):
                    return "a reference to a Python module"
                if graph_json.has_unsafe_expression(self._parse(name)):
                    return "a size expression that is not arithmetic"
                if graph_json.has_unsafe_name(self._parse(name)):
                    return "a name that is not an identifier"
        calls = self.manifest().calls
        if graph_json.names_a_module(s for call in calls for s in (call.in_spec, call.out_spec)):
            return "a reference to a Python module"
        return None

    @functools.cached_property
    def custom_ops(self) -> list[str]:
        """The ops that the program calls, and that a reader has to allow by name."""
        graphs = [self._parse(name) for name in self.entries if name.startswith(paths.MODELS_DIR)]
        return allowed_ops.custom_among(set().union(*map(graph_json.targets, graphs)))

    def permission_warning(self, reader: str) -> str | None:
        """Return a warning if ``reader`` will need an ``allow_*`` argument to open the file."""
        if self.code_to_run is not None:
            reason, argument = f"holds {self.code_to_run}", "allow_pickle=True"
        elif self.custom_ops:
            reason, argument = "calls custom ops", f"allow_ops={self.custom_ops}"
        else:
            return None
        return f"{self.source} {reason}, so {reader} will open it only with {argument}"

    def _has_pickles(self, name: str) -> bool:
        """Return whether an entry among the tensors is a pickle, or a config that lists one."""
        if not name.endswith(".json"):
            return name.endswith(".pt")
        for payload in self._parse(name)["config"].values():
            if payload["use_pickle"] or not _RAW_TENSOR.fullmatch(payload["path_name"]):
                return True
        return False

    def compiled_facts(self) -> dict[str, Any] | None:
        """Summarize a package for ``inspect``, without TorchRec. Return None for a graph."""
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
        """Return the names of the container types among the program's inputs and outputs."""
        if COMPILED in self.entries:
            compiled = self._parse(COMPILED)
            return graph_json.container_types([compiled["in_spec"], compiled["out_spec"]])
        return graph_json.container_types(graph_json.tree_specs(self._parse(MODEL)))

    def accelerators(self) -> set[str]:
        """Return the devices besides the CPU that torch would allocate on to load the file."""
        found = set()
        for name in filter(_names_devices, self.entries):
            for device in graph_json.accelerators(self._parse(name)):
                index = device.get("index")
                found.add(device["type"] if index is None else f"{device['type']}:{index}")
        return found

    def copy_for_cpu(self, path: Path) -> None:
        """Write the archive again with the CPU for every device: torch has no map_location."""
        with zipfile.ZipFile(path, "w") as out:
            for name, info in self.entries.items():
                if _names_devices(name):
                    document = self.read_json(name)
                    graph_json.move_to_cpu(document)
                    out.writestr(info.filename, json.dumps(document))
                    continue
                with (
                    self.file.open(info) as old,
                    out.open(info.filename, "w", force_zip64=True) as new,
                ):
                    shutil.copyfileobj(old, new)


def _names_devices(name: str) -> bool:
    """Return whether the entry is one of torch's documents that say where each tensor goes."""
    return name.startswith((paths.MODELS_DIR, *_PAYLOAD_DIRS)) and name.endswith(".json")


def _is_safe_pickle(pickled: bytes) -> bool:
    try:
        if pickled:
            torch.load(io.BytesIO(pickled), map_location="cpu", weights_only=True)
    except Exception:
        return False
    return True


@contextlib.contextmanager
def open_archive(file: urls.File) -> Iterator[Archive]:
    """Open a ``.pt2``, and turn any foreign error in the block into a ``FormatError``."""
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
    """Blame the file for an error in assembling its program: valid parts may not fit together."""
    with file.hiding_secrets():
        try:
            yield
        except RowDeltaError:
            raise
        except Exception as error:
            raise FormatError(f"cannot make a program of {file}: {error!r}") from error
