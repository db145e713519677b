"""Calls watchers around the arithmetic of every optimizer step in the process.

They run after the closure and all other pre-hooks, which may edit gradients, and before all other
post-hooks. So whatever those write to a table is not taken for a part of the step.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torchrec.optim import KeyedOptimizer

from rowdelta._compat import torch_nn


class Watcher(Protocol):
    """``before`` may come twice for one step, and ``after`` never comes if the step raises."""

    def before(self, optimizer: Optimizer) -> None: ...

    def after(self, optimizer: Optimizer) -> None: ...


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def watch(watcher: Watcher) -> None:
    """Call ``watcher`` until ``unwatch``, or until it is collected."""
    _install_hooks()
    _watchers.add(watcher)


def unwatch(watcher: Watcher) -> None:
    _watchers.discard(watcher)


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_first_pre_hook)
    register_optimizer_step_post_hook(_last_post_hook)


@torch.compiler.disable
def _first_pre_hook(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """``args`` and ``kwargs`` are those of ``step``, and a result replaces them."""
    if not _watchers or _only_delegates(optimizer):
        return None
    torch_nn.forget_step_calls(optimizer)  # those of a step that raised
    torch_nn.call_before_post_hooks(optimizer, _after)

    closure: Callable[[], object] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        torch_nn.call_after_pre_hooks(optimizer, _before)
        return None

    def watched_closure() -> object:  # the gradients only exist once the closure has run
        loss = closure()
        _before(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], watched_closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": watched_closure}


@torch.compiler.disable
def _before(optimizer: Optimizer, *_: object) -> None:
    for watcher in list(_watchers):
        watcher.before(optimizer)


@torch.compiler.disable
def _after(optimizer: Optimizer, *_: object) -> None:
    for watcher in list(_watchers):
        watcher.after(optimizer)


@torch.compiler.disable
def _last_post_hook(optimizer: Optimizer, *_: object) -> None:
    torch_nn.forget_step_calls(optimizer)


def _only_delegates(optimizer: Optimizer) -> bool:
    """Whether it is one of TorchRec's wrappers, which leave the arithmetic to real optimizers."""
    has_torchrecs_step = type(optimizer).step.__module__.startswith("torchrec.")
    return has_torchrecs_step and isinstance(optimizer, KeyedOptimizer)
