"""Lets any module name through the text in which torch saves the modules around each node.

torch joins those paths with commas and semicolons, unescaped, and cannot load what they break.
"""

import contextlib
import functools
import re
from collections.abc import Iterator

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


@contextlib.contextmanager
def escaped(module: fx.GraphModule) -> Iterator[None]:
    """Give every node's stack its saved form, until the block ends."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    stacks = {n: n.meta[_STACK] for graph in graphs for n in graph.nodes if n.meta.get(_STACK)}
    try:
        for node, stack in stacks.items():
            node.meta[_STACK] = {
                saved_form(key): (saved_form(path), cls) for key, (path, cls) in stack.items()
            }
        yield
    finally:
        for node, stack in stacks.items():
            node.meta[_STACK] = stack


def was_traced_inside(node: fx.Node, paths: list[str]) -> bool:
    """Whether one of the modules at ``paths`` made the node, saved since or not."""
    if node.op != "call_function":
        return False
    stack = node.meta.get(_STACK, {}).values()
    callers = {saved_form(path.partition("@")[0]) for path, _ in stack}  # a second call is path@1
    return not callers.isdisjoint(map(saved_form, paths))
