"""Lets any module name through the text in which torch saves the modules around each node.

torch joins those paths with commas and semicolons, unescaped, and cannot load what they break.
"""

import functools
import re
from typing import Any

from torch import fx

_STACK = "nn_module_stack"
_BRACKETED = re.compile(r"[(\[][^()\[\];]*[)\]]")  # torch leaves the commas inside these alone
_SYNTAX = re.compile(r"[,;()\[\]]")


@functools.lru_cache(maxsize=4096)
def saved_form(path: str) -> str:
    """``path``, escaped if torch could not read it back."""
    rest, removed = path, 1
    while removed:
        rest, removed = _BRACKETED.subn("", rest)
    if not _SYNTAX.search(rest):
        return path
    return _SYNTAX.sub(lambda match: f"%{ord(match[0]):02X}", path)


def escaped(meta: dict[str, Any]) -> dict[str, Any]:
    """A copy of a node's meta, whose stack has its saved form."""
    if not meta.get(_STACK):
        return dict(meta)
    stack = meta[_STACK].items()
    return meta | {_STACK: {saved_form(key): (saved_form(path), cls) for key, (path, cls) in stack}}


def innermost(node: fx.Node) -> str:
    """The path of the module that made the node."""
    paths = [path for path, _ in node.meta.get(_STACK, {}).values()]
    return paths[-1].partition("@")[0] if paths else ""


def was_traced_inside(node: fx.Node, paths: list[str]) -> bool:
    """Whether one of the modules at ``paths`` made the node, saved since or not."""
    if node.op != "call_function":
        return False
    stack = node.meta.get(_STACK, {}).values()
    callers = {saved_form(path.partition("@")[0]) for path, _ in stack}  # a second call is path@1
    return not callers.isdisjoint(map(saved_form, paths))
