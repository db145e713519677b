"""Keeps tracking invisible to torch's wrappers, such as DistributedDataParallel (DDP).

- DDP must not broadcast rank 0's marks over those of the other ranks.
- DDP overwrites every table as it wraps a model, which must not pass for an unknown write.
- A wrapper's ``buffers()`` must leave the marks out, as that of the model inside it does.

Pickles of wrappers name ``buffers_of_parts``.
"""

import functools
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from rowdelta._compat import torch_nn
from rowdelta.model.storage.scratch import is_scratch
from rowdelta.tracking.writes.detector import WriteDetector
from rowdelta.tracking.writes.known import begin_broadcast

_detectors: weakref.WeakSet[WriteDetector] = weakref.WeakSet()
_with_patched_buffers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# The DDP wrappers that ignore all their marks. This spares each lookup a walk over the model.
_ignoring_marks: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def watch(detector: WriteDetector) -> None:
    """Patch each wrapper that is made from now on, and tell ``detector`` of DDP's broadcast."""
    _install_hook()
    _detectors.add(detector)


def unwatch(detector: WriteDetector) -> None:
    """Undo ``watch``, and restore ``buffers()`` in each wrapper whose model is tracked no more."""
    for wrapper in list(_with_patched_buffers):
        is_outermost = getattr(vars(wrapper).get("buffers"), "func", None) is buffers_of_parts
        if is_outermost and not any(map(_has_patched_buffers, wrapper.children())):
            del vars(wrapper)["buffers"]
            _with_patched_buffers.discard(wrapper)
    _detectors.discard(detector)


def make_ddp_ignore_marks(model: nn.Module) -> None:
    """Exempt the model's marks from broadcasts by DDP inside it, or by one put around it later."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            torch_nn.stop_broadcasting(module, _scratch_names(module.module))
    others = [name for name in torch_nn.ignored_by_ddp(model) if not is_scratch(name)]
    torch_nn.set_ignored_by_ddp(model, others + _scratch_names(model))


def patch_running_ddp() -> None:
    """Patch the DDP whose forward is running, which ``track`` misses if it is further out."""
    if torch.compiler.is_compiling():
        return
    wrapper = torch_nn.running_ddp()
    if wrapper is not None and wrapper not in _ignoring_marks:
        torch_nn.stop_broadcasting(wrapper, _scratch_names(wrapper.module))
        _patch_existing(wrapper)
        _ignoring_marks.add(wrapper)


def note_new_marks() -> None:
    """Have ``patch_running_ddp`` look at each wrapper again."""
    _ignoring_marks.clear()


def buffers_of_parts(
    own: Mapping[str, Tensor | None], children: Mapping[str, nn.Module | None], recurse: bool = True
) -> Iterator[Tensor]:
    """List a wrapper's buffers by calling each child's ``buffers()``, which torch does not."""
    buffers = [buffer for buffer in own.values() if buffer is not None]
    if recurse:
        for child in children.values():
            if child is not None:
                buffers += child.buffers()
    return iter({id(buffer): buffer for buffer in buffers}.values())


@functools.cache
def _install_hook() -> None:
    register_module_module_registration_hook(_child_added)


def _child_added(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    # A DDP that is being built gets "module" as its first child.
    if (
        isinstance(parent, DistributedDataParallel)
        and name == "module"
        and not torch_nn.children(parent)
    ):
        parameters = torch_nn.parameters_to_broadcast(parent, child)
        for detector in list(_detectors):
            torch_nn.call_after_broadcast(parent, begin_broadcast(detector, parameters))
    if torch_nn.is_wrapper(parent):
        _patch_buffers(parent, child)


def _patch_existing(wrapper: nn.Module) -> None:
    """Patch ``buffers()`` of a wrapper, and of the wrappers directly inside it."""
    if torch_nn.is_wrapper(wrapper):
        for child in wrapper.children():
            _patch_existing(child)
            _patch_buffers(wrapper, child)


def _patch_buffers(wrapper: nn.Module, child: nn.Module) -> None:
    if "buffers" not in vars(wrapper) and _has_patched_buffers(child):
        # A reference to the wrapper itself would keep it, and its hooks, alive after a ``del``.
        own, children = torch_nn.buffers(wrapper), torch_nn.children(wrapper)
        vars(wrapper)["buffers"] = functools.partial(buffers_of_parts, own, children)
        _with_patched_buffers.add(wrapper)


def _has_patched_buffers(module: nn.Module) -> bool:
    """Tell whether ``buffers()`` is patched in the module or, for a wrapper, in what it wraps."""
    if torch_nn.is_wrapper(module):
        return any(map(_has_patched_buffers, module.children()))
    return "buffers" in vars(module)


def _scratch_names(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_buffers() if is_scratch(name)]
