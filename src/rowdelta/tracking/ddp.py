"""Keeps DistributedDataParallel from broadcasting rank 0's marks over those of the other ranks."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rowdelta.tracking.marks import Scratch, is_scratch

_IGNORED = "_ddp_params_and_buffers_to_ignore"


def _scratch_names(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_buffers() if is_scratch(name)]


def _ignore_scratch(wrapper: DistributedDataParallel) -> None:
    wrapper.parameters_to_ignore.update(_scratch_names(wrapper.module))
    wrapper._assign_modules_buffers()


def shield(model: nn.Module) -> None:
    """Cover the wrappers that ``model`` contains, and one that is put around it later."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            _ignore_scratch(module)
    others = [name for name in getattr(model, _IGNORED, ()) if not is_scratch(name)]
    if names := others + _scratch_names(model):
        setattr(model, _IGNORED, names)
    else:
        vars(model).pop(_IGNORED, None)


def shield_active(scratch: Scratch) -> None:
    """Cover a wrapper further out than the tracked model, once it runs."""
    if torch.compiler.is_compiling():
        return
    wrapper = DistributedDataParallel._get_active_ddp_module()
    if wrapper is not None and vars(scratch).get("_shielded_from") != id(wrapper):
        _ignore_scratch(wrapper)
        vars(scratch)["_shielded_from"] = id(wrapper)
