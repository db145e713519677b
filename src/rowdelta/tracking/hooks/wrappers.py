"""Has torch's wrappers leave the marks out of ``buffers()``, as the model inside them does.

Pickles of wrappers name ``buffers_of_parts``.
"""

import functools
import weakref
from collections.abc import Iterator, Mapping

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from rowdelta._compat import torch_nn

_patched: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@functools.cache
def watch_new() -> None:
    """Cover each wrapper that is made from now on."""
    register_module_module_registration_hook(_child_added)


def cover(wrapper: nn.Module) -> None:
    """Cover one that exists already, and the wrappers directly inside it."""
    if not torch_nn.is_wrapper(wrapper):
        return
    for child in wrapper.children():
        cover(child)
        _child_added(wrapper, "", child)


def restore() -> None:
    """Undo the patch wherever the wrapped model no longer needs it."""
    for wrapper in list(_patched):
        is_outermost = getattr(vars(wrapper).get("buffers"), "func", None) is buffers_of_parts
        if is_outermost and not any(map(_has_patched_buffers, wrapper.children())):
            del vars(wrapper)["buffers"]
            _patched.discard(wrapper)


def buffers_of_parts(
    own: Mapping[str, Tensor | None], children: Mapping[str, nn.Module | None], recurse: bool = True
) -> Iterator[Tensor]:
    """``buffers()`` that asks each child, which torch's own does not."""
    buffers = [buffer for buffer in own.values() if buffer is not None]
    if recurse:
        for child in children.values():
            if child is not None:
                buffers += child.buffers()
    return iter({id(buffer): buffer for buffer in buffers}.values())


def _child_added(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or not torch_nn.is_wrapper(parent) or "buffers" in vars(parent):
        return
    if _has_patched_buffers(child):
        # A reference to the wrapper itself would keep it, and its hooks, alive after a ``del``.
        own, children = torch_nn.buffers(parent), torch_nn.children(parent)
        vars(parent)["buffers"] = functools.partial(buffers_of_parts, own, children)
        _patched.add(parent)


def _has_patched_buffers(module: nn.Module) -> bool:
    """Whether it has, or the model at the core of its wrappers."""
    if torch_nn.is_wrapper(module):
        return any(map(_has_patched_buffers, module.children()))
    return "buffers" in vars(module)
