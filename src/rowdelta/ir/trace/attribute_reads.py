"""Finds the attributes that a trace reads, whose values the program then has built in."""

import contextlib
import dis
import enum
import numbers
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor, nn

from rowdelta._compat import is_from_a_library, patches, torch_nn
from rowdelta.ir.pt2 import constants, manifest
from rowdelta.kernels import transfer
from rowdelta.kernels.addresses import share_memory
from rowdelta.model import attributes
from rowdelta.model.view import ModelView
from rowdelta.specs import join

_IS_IMMUTABLE_TYPE = 1 << 8  # among a type's flags
_NOT_CONFIGS = (nn.Module, Tensor, type, enum.Enum, numbers.Number, str)


class AttributeReads:
    """Records what the model's own code, and torch's layers, read from modules and config objects.

    A value that the trace assigns before reading it is left out, since the program computes that
    itself. So are the reads of TorchRec's modules, which read only their structure.
    """

    def __init__(self, view: ModelView, training: bool) -> None:
        self._view = view
        self._ignored_in_torch = frozenset() if training else attributes.FOR_TRAINING
        # The path of each module and config object whose reads are reported, by its id.
        self.watched = {id(module): path for path, module in reversed(list(view.modules.items()))}
        self._read: set[str] = set()
        self._assigned: set[str] = set()
        self._incremented: set[str] = set()  # as by +=, which keeps a part of the old value
        self._undo = contextlib.ExitStack()
        self._watched_types: set[type] = set()
        self._owners: list[object] = []  # kept alive, so that no other object gets one's id

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Record this thread's reads until the block ends."""
        with self._undo:
            self._watch_type(nn.Module)
            yield

    def digests(self) -> dict[str, str] | None:
        """Return the digest of each attribute that was read. Call it after ``watching`` has ended.

        Returns:
            None if the model holds a loaded program whose own attributes were not recorded.
        """
        values: dict[str, Any] = {}
        for name in sorted(self._read):
            values |= _leaves(name, attributes.find(self._view, name))
        for fqn, table in attributes.table_modules(self._view):  # export forwards bypass these
            settings = filter(vars(table).__contains__, ("mode", *attributes.TABLE_SETTINGS))
            values |= {join(fqn, name): getattr(table, name) for name in settings}
        state = self._view.root.state_dict(keep_vars=True).values()
        tensors = [t for t in state if isinstance(t, Tensor) and attributes.has_values(t)]
        values = {name: v for name, v in values.items() if _is_built_in(v, tensors)}
        digests = transfer.run(attributes.digests_of(values))

        for path, module in self._view.modules.items():
            if (trace := manifest.remembered_trace(module)) is None:
                continue
            if trace.attributes is None:
                return None
            digests |= {join(path, name): digest for name, digest in trace.attributes.items()}
        return digests

    def _watch_type(self, cls: type) -> None:
        if not any(issubclass(cls, watched) for watched in self._watched_types):
            self._watched_types.add(cls)
            self._undo.enter_context(patches.reporting_attributes(cls, self))

    def on_assignment(self, owner: object, name: str) -> None:
        self._assigned.add(join(self.watched[id(owner)], name))

    def on_read(self, owner: object, name: str, frame: FrameType) -> None:
        if not self._affects_program(owner, name, frame):
            return
        if isinstance(owner, nn.Module) and torch_nn.tensors(owner).get(name) is not None:
            return  # the graph takes it as an input
        value, dotted = attributes.member(owner, name), join(self.watched[id(owner)], name)
        if _is_read_to_increment(frame):
            self._incremented.add(dotted)
        elif dotted not in self._assigned or dotted in self._incremented:
            self._read.add(dotted)
            for path, leaf in _leaves(dotted, value).items():
                self._watch_config(path, leaf)

    def _affects_program(self, owner: object, name: str, frame: FrameType) -> bool:
        """Return whether a read by the code in ``frame`` can decide what the program computes."""
        caller = frame.f_globals.get("__name__", "")
        if name in torch_nn.MODULE_INTERNALS:
            return False
        if caller.startswith(attributes.TORCH_LAYERS) and caller != nn.Module.__module__:
            return not name.startswith("_") and name not in self._ignored_in_torch
        if caller.partition(".")[0] in sys.stdlib_module_names and isinstance(owner, nn.Module):
            return False
        return not is_from_a_library(caller) and _is_inside_a_call(frame)

    def _watch_config(self, path: str, value: object) -> None:
        if _is_config(value) and id(value) not in self.watched:
            self._owners.append(value)
            self.watched[id(value)] = path
            self._watch_type(type(value))


def _is_inside_a_call(frame: FrameType | None) -> bool:
    """Return whether a module call runs the frame, and not torch's walk, which hashes modules."""
    while frame is not None and frame.f_code.co_name not in ("__hash__", torch_nn.CALL):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == torch_nn.CALL


def _is_read_to_increment(frame: FrameType) -> bool:
    """Return whether the frame is at the read of a ``+=``, as in a counter of calls."""
    return frame.f_code.co_code[frame.f_lasti - 2] == dis.opmap["COPY"]


def _is_config(value: object) -> bool:
    """Return whether ``value`` is of a Python class whose fields can be watched one by one."""
    cls = type(value)
    if cls.__flags__ & _IS_IMMUTABLE_TYPE or is_from_a_library(cls.__module__):
        return False
    return not (attributes.is_container(value) or isinstance(value, _NOT_CONFIGS))


def _leaves(name: str, value: Any) -> dict[str, Any]:
    """Return the value itself, its fields, and each tensor and config inside it, by name."""
    found = {name: value}
    if attributes.is_container(value):
        for step, item in attributes.items_of(value):
            inner = _leaves(join(name, step), item)
            if not attributes.has_fields(value):
                inner = {k: v for k, v in inner.items() if isinstance(v, Tensor) or _is_config(v)}
            found |= inner
    return found


def _is_built_in(value: Any, state: list[Tensor]) -> bool:
    """Return whether ``value`` needs a digest. Code, whole configs and a log's state need none."""
    if isinstance(value, Tensor):
        is_readable = attributes.has_values(value) and not constants.lacks_values(value)
        return is_readable and not any(share_memory(value, tensor) for tensor in state)
    is_code = isinstance(value, nn.Module | type) or hasattr(type(value), "__get__")
    return not is_code and not _is_config(value)
