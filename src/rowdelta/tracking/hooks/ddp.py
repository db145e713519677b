"""DistributedDataParallel's broadcasts.

It must not send rank 0's marks over those of the other ranks. And as it wraps a model it rewrites
every table, which must not pass for a hidden write.
"""

import functools
import weakref

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from rowdelta._compat import torch_nn
from rowdelta.model.storage.scratch import is_scratch
from rowdelta.tracking.hooks import wrappers
from rowdelta.tracking.writes.known import begin_broadcast
from rowdelta.tracking.writes.watch import WriteWatch

_watches: weakref.WeakSet[WriteWatch] = weakref.WeakSet()
# The wrappers that ignore all marks there are. Finding a wrapper's marks takes a walk over it.
_shielded: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def announce_wrapping(watch: WriteWatch) -> None:
    """Tell ``watch`` of each wrapper's first broadcast, for as long as it lives."""
    _install_hook()
    _watches.add(watch)


def stop_announcing(watch: WriteWatch) -> None:
    _watches.discard(watch)


@functools.cache
def _install_hook() -> None:
    register_module_module_registration_hook(_child_added)


def _child_added(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or child is None:
        return
    is_being_built = name == "module" and not torch_nn.children(parent)
    if is_being_built:
        parameters = torch_nn.parameters_to_broadcast(parent, child)
        for watch in list(_watches):
            torch_nn.call_after_broadcast(parent, begin_broadcast(watch, parameters))


def shield(model: nn.Module) -> None:
    """Cover the wrappers that ``model`` contains, and one that is put around it later."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            torch_nn.stop_broadcasting(module, _scratch_names(module.module))
    others = [name for name in torch_nn.ignored_by_ddp(model) if not is_scratch(name)]
    torch_nn.set_ignored_by_ddp(model, others + _scratch_names(model))


def note_new_marks() -> None:
    """Have ``shield_active`` look at each wrapper again."""
    _shielded.clear()


def shield_active() -> None:
    """Cover a wrapper further out than the tracked model, once it runs."""
    if torch.compiler.is_compiling():
        return
    wrapper = torch_nn.running_ddp()
    if wrapper is not None and wrapper not in _shielded:
        torch_nn.stop_broadcasting(wrapper, _scratch_names(wrapper.module))
        wrappers.cover(wrapper)
        _shielded.add(wrapper)


def _scratch_names(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_buffers() if is_scratch(name)]
