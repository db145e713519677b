"""Finds the attributes that a trace reads. Their values are built into the program for good."""

import contextlib
import dis
import enum
import numbers
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor, nn

from rowdelta._compat import patches, torch_nn
from rowdelta.ir.pt2 import constants, layouts, manifest
from rowdelta.kernels import transfer
from rowdelta.model import attributes
from rowdelta.model.view import ModelView
from rowdelta.specs import join

_IS_IMMUTABLE_TYPE = 1 << 8  # among a type's flags
_NO_CONFIGS = (nn.Module, Tensor, type, enum.Enum, numbers.Number, str)


class AttributeReads:
    """Notes what the model's own code, and torch's layers, read from modules and config objects.

    It leaves out a value that the trace has assigned before it reads it: the program computes
    that itself. TorchRec's modules read only their structure.
    """

    def __init__(self, view: ModelView, training: bool) -> None:
        self._view = view
        self._ignored_in_torch = frozenset() if training else attributes.FOR_TRAINING
        self._paths = {id(module): path for path, module in reversed(list(view.modules.items()))}
        self._read: set[str] = set()
        self._assigned: set[str] = set()
        self._incremented: set[str] = set()  # as by +=, which keeps a part of the old value
        self._undo = contextlib.ExitStack()
        self._watched_types: set[type] = set()
        self._owners: list[object] = []  # kept alive, so that no other object gets one's id

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The block to trace in. It patches classes, but notes only what this thread does."""
        with self._undo:
            self._watch_type(nn.Module)
            yield

    def digests(self) -> dict[str, str] | None:
        """The digest of each attribute that was read. Call it after the block.

        Returns None if the model holds a loaded program whose own are not known.
        """
        values: dict[str, Any] = {}
        for name in sorted(self._read):
            values |= _leaves(name, attributes.find(self._view, name))
        for fqn, table in attributes.table_modules(self._view):  # a stand-in may have passed it by
            settings = filter(vars(table).__contains__, ("mode", *attributes.TABLE_SETTINGS))
            values |= {join(fqn, name): getattr(table, name) for name in settings}
        state = self._view.root.state_dict(keep_vars=True).values()
        tensors = [t for t in state if isinstance(t, Tensor) and attributes.has_values(t)]
        values = {name: v for name, v in values.items() if _is_built_in(v, tensors)}
        digests = transfer.run(attributes.digests_of(values))

        for path, module in self._view.modules.items():
            if (facts := manifest.remembered_trace(module)) is None:
                continue
            if facts.attributes is None:
                return None
            digests |= {join(path, name): digest for name, digest in facts.attributes.items()}
        return digests

    def _watch_type(self, cls: type) -> None:
        if not any(issubclass(cls, watched) for watched in self._watched_types):
            self._watched_types.add(cls)
            self._undo.enter_context(patches.reporting_attributes(cls, self))

    @property
    def watched(self) -> dict[int, str]:
        """The path of each module and config object that is watched, by its id."""
        return self._paths

    def on_assignment(self, owner: object, name: str) -> None:
        self._assigned.add(join(self._paths[id(owner)], name))

    def on_read(self, owner: object, name: str, frame: FrameType) -> None:
        if not self._counts(owner, name, frame):
            return
        if isinstance(owner, nn.Module) and torch_nn.tensors(owner).get(name) is not None:
            return  # the graph takes it as an input
        value, dotted = attributes.member(owner, name), join(self._paths[id(owner)], name)
        if _is_read_to_increment(frame):
            self._incremented.add(dotted)
        elif dotted not in self._assigned or dotted in self._incremented:
            self._read.add(dotted)
            for path, leaf in _leaves(dotted, value).items():
                self._watch_config(path, leaf)

    def _counts(self, owner: object, name: str, frame: FrameType) -> bool:
        """Whether a read by this code can decide what the program computes."""
        caller = frame.f_globals.get("__name__", "")
        if name in torch_nn.MODULE_INTERNALS:
            return False
        if caller.startswith(attributes.TORCH_LAYERS) and caller != nn.Module.__module__:
            return not name.startswith("_") and name not in self._ignored_in_torch
        if caller.partition(".")[0] in sys.stdlib_module_names and isinstance(owner, nn.Module):
            return False
        return not attributes.is_from_a_library(caller) and _is_inside_a_call(frame)

    def _watch_config(self, path: str, value: object) -> None:
        if _is_config(value) and id(value) not in self._paths:
            self._owners.append(value)
            self._paths[id(value)] = path
            self._watch_type(type(value))


def _is_inside_a_call(frame: FrameType | None) -> bool:
    """False for code that torch runs as it walks the modules, such as a metric's ``__hash__``."""
    while frame is not None and frame.f_code.co_name not in ("__hash__", torch_nn.CALL):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == torch_nn.CALL


def _is_read_to_increment(frame: FrameType) -> bool:
    """Whether the frame is at the first half of a ``+=``, so that a mere counter does not count."""
    return frame.f_code.co_code[frame.f_lasti - 2] == dis.opmap["COPY"]


def _is_config(value: object) -> bool:
    """Whether it is an instance of a Python class whose fields can be watched one by one."""
    cls = type(value)
    if cls.__flags__ & _IS_IMMUTABLE_TYPE or attributes.is_from_a_library(cls.__module__):
        return False
    return not (attributes.is_container(value) or isinstance(value, _NO_CONFIGS))


def _leaves(name: str, value: Any) -> dict[str, Any]:
    """The value itself, its fields, and each tensor and config object inside it, by name."""
    found = {name: value}
    if attributes.is_container(value):
        for step, item in attributes.items_of(value):
            inner = _leaves(join(name, step), item)
            if not attributes.has_fields(value):
                inner = {k: v for k, v in inner.items() if isinstance(v, Tensor) or _is_config(v)}
            found |= inner
    return found


def _is_built_in(value: Any, state: list[Tensor]) -> bool:
    """False for code, for an object whose fields are listed, and for what a log supplies."""
    if isinstance(value, Tensor):
        is_readable = attributes.has_values(value) and not constants.lacks_values(value)
        return is_readable and not any(layouts.share_memory(value, tensor) for tensor in state)
    is_code = isinstance(value, nn.Module | type) or hasattr(type(value), "__get__")
    return not is_code and not _is_config(value)
