"""Takes wrappers such as ``torch.compile`` out of a model for the length of a trace.

A wrapper changes how a module runs, but not its result. Left in, it would put its own names, such
as ``_orig_mod``, into the program, which then would fit neither the log nor a plain model.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from rowdelta._compat import torch_nn
from rowdelta.ir.trace.overrides import override
from rowdelta.model.adapters.wrappers import wrapped_attribute


def remove_wrappers(undo: contextlib.ExitStack, model: nn.Module) -> None:
    """Put each wrapped module of the model in its wrapper's place, until ``undo`` closes."""
    replacements: dict[nn.Module, nn.Module] = {}

    def visit(module: nn.Module) -> nn.Module:
        if module in replacements:
            return replacements[module]
        if (attribute := wrapped_attribute(module)) is not None:
            inner = replacements[module] = visit(getattr(module, attribute))
            _stand_in(undo, inner, module, attribute)
            return inner
        replacements[module] = module
        _remove_hooks_of_wrappers(undo, module)
        children = torch_nn.children(module)
        for name, child in children.items():
            if child is not None and (plain := visit(child)) is not child:
                undo.callback(children.__setitem__, name, child)
                children[name] = plain
        return module

    visit(model)


def _remove_hooks_of_wrappers(undo: contextlib.ExitStack, module: nn.Module) -> None:
    hooks = torch_nn.forward_hooks(module)
    kept = [hook for hook in hooks if not torch_nn.is_hook_of_wrapper(hook)]
    if len(kept) < len(hooks):
        for name, remaining in torch_nn.without_hooks(module, keep=kept).items():
            override(undo, module, name, remaining)


def _stand_in(
    undo: contextlib.ExitStack, inner: nn.Module, wrapper: nn.Module, attribute: str
) -> None:
    """Give ``inner`` what the model's code may expect of its wrapper: hooks, and ``.module``."""
    if not hasattr(inner, attribute):
        override(undo, inner, attribute, inner)
    before, after = torch_nn.forward_hooks_by_kind(wrapper)
    for hook, with_kwargs in reversed(before):
        moved = functools.partial(_call_hook, hook, wrapper)
        handle = inner.register_forward_pre_hook(moved, prepend=True, with_kwargs=with_kwargs)
        undo.enter_context(handle)
    for hook, with_kwargs in after:
        moved = functools.partial(_call_hook, hook, wrapper)
        undo.enter_context(inner.register_forward_hook(moved, with_kwargs=with_kwargs))


def _call_hook(hook: Callable[..., Any], wrapper: nn.Module, _: nn.Module, *args: Any) -> Any:
    return hook(wrapper, *args)
