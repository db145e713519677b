"""Finds where a class of the user's calls ``F.embedding`` or ``F.embedding_bag``.

``track`` gets no example batch, and must know the tables before the model has run. So this reads
the class's bytecode, which unlike its source is always at hand. A mistake loses no update: a matrix
that is not found is sent whole, and the rows of one that is wrongly found are followed through the
optimizer like those of any table.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from rowdelta._compat import torch_nn

_POOLED = (functional.embedding_bag, torch.embedding_bag)
LOOKUPS = (functional.embedding, torch.embedding, *_POOLED)

_MAX_DEPTH = 4  # of the helpers between a method and its lookup
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


class LookupCall(NamedTuple):
    """A call of ``F.embedding`` or the like, and the attributes that its arguments name.

    For ``F.embedding(ids % self.size, self.table)``, those are ``size`` and ``table``.
    """

    is_pooled: bool
    attributes: frozenset[str]


@functools.lru_cache(maxsize=1024)
def by_method(cls: type) -> Mapping[str, frozenset[LookupCall]]:
    """Return the lookups of each method that makes any, itself or through helpers."""
    finder = _CallFinder(cls)
    found = {}
    for name in finder.definitions:
        is_method = inspect.isfunction(inspect.getattr_static(cls, name))
        if is_method and not name.startswith("__") and (calls := finder.in_method(name)):
            found[name] = calls
    return found


class _CallFinder:
    """Follows the calls of one class's methods.

    Attributes:
        definitions: The functions of each name, in all base classes, since ``super`` may call any.
    """

    def __init__(self, cls: type) -> None:
        self.definitions: dict[str, list[FunctionType]] = {}
        self._found: dict[tuple[FunctionType, int], frozenset[LookupCall]] = {}
        for base in cls.__mro__:
            if base is nn.Module:
                continue
            for name, member in vars(base).items():
                function = getattr(member, "__func__", member)  # of a static or class method
                if inspect.isfunction(function):
                    self.definitions.setdefault(name, []).append(function)

    def in_method(self, name: str) -> frozenset[LookupCall]:
        return self._in_function(self.definitions[name][0], _MAX_DEPTH)

    def _in_function(self, function: FunctionType, depth: int) -> frozenset[LookupCall]:
        if (function, depth) not in self._found:
            calls, helpers = self._read(function)
            for helper in helpers if depth else ():
                calls |= self._in_function(helper, depth - 1)
            self._found[function, depth] = frozenset(calls)
        return self._found[function, depth]

    def _read(self, function: FunctionType) -> tuple[set[LookupCall], set[FunctionType]]:
        """Return the function's own lookups, and the functions that it may call."""
        calls, helpers = set(), set()
        scope = function.__globals__ | _closure(function)
        imported: dict[str, object] = {}
        for code in _with_nested(function.__code__):
            instructions = list(dis.get_instructions(code))
            imported.update(_imports(instructions))
            # From Python 3.13 on, LOAD_FAST also hands a variable to an inner function.
            local = {name: imported[name] for name in imported.keys() - code.co_cellvars}
            for position, value in _loaded_values(instructions, scope | imported, local):
                if any(value is lookup for lookup in LOOKUPS):
                    attributes = _attributes_in_call(instructions[position:])
                    calls.add(LookupCall(value in _POOLED, attributes))
                elif inspect.isfunction(value) and not torch_nn.is_from_torch(value):
                    helpers.add(value)
            for name in code.co_names:
                helpers.update(self.definitions.get(name, ()))
        if inspect.isfunction(wrapped := inspect.unwrap(function)) and wrapped is not function:
            helpers.add(wrapped)
        return calls, helpers


def _closure(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            values[name] = cell.cell_contents
    return values


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _imports(instructions: list[dis.Instruction]) -> Iterator[tuple[str, object]]:
    """Yield each variable that an ``import`` inside the code sets, with its value."""
    module = ""
    for before, instruction in itertools.pairwise(instructions):
        if before.opname == "IMPORT_NAME":
            module = before.argval
        if instruction.opname not in ("STORE_FAST", "STORE_DEREF"):
            continue
        if before.opname == "IMPORT_NAME":  # import a.b
            yield instruction.argval, sys.modules.get(module.partition(".")[0])
        elif before.opname == "IMPORT_FROM" and (found := sys.modules.get(module)) is not None:
            is_the_module = module.endswith(f".{before.argval}")  # import a.b as c
            yield instruction.argval, found if is_the_module else vars(found).get(before.argval)


def _loaded_values(
    instructions: list[dis.Instruction], scope: Mapping[str, object], local: Mapping[str, object]
) -> Iterator[tuple[int, object]]:
    """Yield what each dotted name such as ``nn.functional.embedding`` is, and where it ends."""
    value: object = None
    for position, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            value = scope.get(instruction.argval)
        elif instruction.opname.startswith("LOAD_FAST"):
            value = local.get(instruction.argval)
        elif instruction.opname in _ATTRIBUTE_LOADS and isinstance(value, ModuleType):
            value = vars(value).get(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            value = None
        if value is not None:
            yield position, value


def _attributes_in_call(instructions: list[dis.Instruction]) -> frozenset[str]:
    """Return the attributes that are loaded between a function's name and its call.

    ``instructions`` begin with the one that loads the function. Those of its arguments come from
    later in the source text, and the call is the first that does not.
    """
    function = _start(instructions[0])
    attributes: set[str] = set()
    for instruction in instructions[1:]:
        if instruction.opname.startswith("CALL") and _start(instruction) <= function:
            return frozenset(attributes)
        if instruction.opname in _ATTRIBUTE_LOADS:
            attributes.add(instruction.argval)
    return frozenset()  # the function is passed on, and is called elsewhere


def _start(instruction: dis.Instruction) -> tuple[int, int]:
    """Return the line and column at which the instruction's expression begins."""
    positions = instruction.positions or dis.Positions()
    return positions.lineno or 0, positions.col_offset or 0
