"""Keeps DistributedDataParallel from broadcasting rank 0's marks over those of the other ranks."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rowdelta.model.scratch import is_scratch
from rowdelta.private import torch_nn
from rowdelta.tracking.marks import Scratch


def shield(model: nn.Module) -> None:
    """Cover the wrappers that ``model`` contains, and one that is put around it later."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            torch_nn.stop_broadcasting(module, _scratch_names(module.module))
    others = [name for name in torch_nn.ignored_by_ddp(model) if not is_scratch(name)]
    torch_nn.set_ignored_by_ddp(model, others + _scratch_names(model))


def shield_active(scratch: Scratch) -> None:
    """Cover a wrapper further out than the tracked model, once it runs."""
    if torch.compiler.is_compiling():
        return
    wrapper = torch_nn.running_ddp()
    if wrapper is not None and scratch.shielded_from != id(wrapper):
        torch_nn.stop_broadcasting(wrapper, _scratch_names(wrapper.module))
        scratch.shielded_from = id(wrapper)


def _scratch_names(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_buffers() if is_scratch(name)]
