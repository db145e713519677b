"""Looks through wrappers, which change how a module runs but not what it computes."""

from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.train_pipeline.postproc import PipelinedPostproc

from rowdelta._compat import torch_nn


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside any wrappers, such as DDP, that add nothing to rowdelta's names."""
    name = wrapped_attribute(module)
    return module if name is None else unwrap(getattr(module, name))


def wrapped_attribute(module: nn.Module) -> str | None:
    """Return the attribute under which a wrapper has its module, or None if it is no wrapper."""
    if isinstance(module, DistributedModelParallel):
        return "module"
    if isinstance(module, PipelinedPostproc):  # a train pipeline wraps modules as it starts
        return "postproc_module"
    return torch_nn.wrapped_child(module)
