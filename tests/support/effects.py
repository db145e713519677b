"""Tells, while a call is traced, whether an exception now could differ from one a moment ago.

It could if something has been written in between, or if other handlers would run. A call that is
neither traced nor listed here counts as a write, so a name that is missing only costs time.
"""

import ast
import collections
import functools
from dataclasses import dataclass
from pathlib import Path

# Functions and methods that change nothing. Those of the first list count only as bare names.
_BUILTINS = """
    abs all any bool bytes dict enumerate float frozenset getattr hasattr id int isinstance
    issubclass iter len list max min range repr reversed round set sorted str sum super tuple type
    vars zip
"""
_READS = """
    aminmax arange argsort array astype bincount cast cat clone concatenate contiguous count
    data_ptr detach device dim element_size empty empty_like flatnonzero from_numpy fromkeys full
    get_ident getpid index_select intersect1d is_compiling is_contiguous is_floating_point is_lazy
    isin items keys monotonic new_zeros nonzero numel numpy partial prod removeprefix searchsorted
    setdiff1d size split stack storage_offset stride tensor to tolist uint64 unique unsqueeze
    untyped_storage values vector_norm view zeros
"""


class Effects:
    """Give ``see`` each event of the traced frames. Whoever reads ``has_changed`` resets it."""

    def __init__(self):
        self.has_changed = True
        # By frame: its current line, and those of the line's calls that have not entered a traced
        # function. One that has is judged by its own lines.
        self._running = {}

    def see(self, frame, event):
        key = id(frame)  # a reference would keep the frame's locals alive
        if event == "exception":
            self.has_changed = True
        elif event == "call":
            self._enter(frame)
        elif key in self._running:
            line, calls = self._running.pop(key)
            if calls or line.stores or line.is_guarded:
                self.has_changed = True
        if event in ("call", "line"):  # a generator resumes in the middle of a line
            line = _lines_of(frame.f_code.co_filename)[frame.f_lineno]
            self._running[key] = line, line.calls
            if line.is_guarded:
                self.has_changed = True

    def _enter(self, frame):
        caller = id(frame.f_back)
        if caller not in self._running:
            self.has_changed = True
            return
        line, calls = self._running[caller]
        calls -= {frame.f_code.co_name}
        self._running[caller] = line, calls
        if calls or line.stores:
            self.has_changed = True


@dataclass
class _Line:
    calls: frozenset[str] = frozenset()  # by name, without those that only read
    stores: bool = False  # to anything but a local variable
    is_guarded: bool = False  # a part of a try or with statement


@functools.cache
def _lines_of(file):
    lines = collections.defaultdict(_Line)
    for node in ast.walk(ast.parse(Path(file).read_text())):
        if isinstance(node, ast.Call) and not _only_reads(node):
            for number in (node.lineno, node.func.end_lineno):
                lines[number].calls |= {_name_of(node)}
        if _stores(node):
            for number in range(node.lineno, node.end_lineno + 1):
                lines[number].stores = True
        if isinstance(node, ast.Try | ast.With):
            for number in range(node.lineno, node.end_lineno + 1):
                lines[number].is_guarded = True
    return lines


def _name_of(call):
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "?")


def _only_reads(call):
    name = _name_of(call)
    if any(keyword.arg == "out" for keyword in call.keywords):
        return False
    if name == "get":
        return bool(call.args)  # a dict's, and not a queue's
    if isinstance(call.func, ast.Name) and name in _BUILTINS.split():
        return True
    return name in _READS.split()


def _stores(node):
    if isinstance(node, ast.Attribute | ast.Subscript):
        return not isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.FunctionDef):
        return any(isinstance(child, ast.Global | ast.Nonlocal) for child in ast.walk(node))
    return isinstance(node, ast.AugAssign | ast.Delete)
