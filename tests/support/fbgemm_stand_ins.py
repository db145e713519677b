"""Runs FBGEMM's ops on a GPU where only its CPU build is installed, by way of copies."""

import functools

import fbgemm_gpu  # noqa: F401  # defines the ops
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.support import cuda_meter

_SERVES_ANY_DEVICE = ("CompositeImplicitAutograd", "CompositeExplicitAutograd")
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_libraries = []


def has_cuda_build():
    return _has_kernel("fbgemm::asynchronous_complete_cumsum", "CUDA") and not _libraries


def register(key="CUDA"):
    """Give a kernel for a dispatch key to each op that only has one for the CPU."""
    _libraries.append(library := torch.library.Library("fbgemm", "IMPL"))
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("fbgemm::") or not _has_kernel(name, "CPU"):
            continue
        if not any(_has_kernel(name, other) for other in (key, *_SERVES_ANY_DEVICE)):
            packet, _, overload = name.removeprefix("fbgemm::").partition(".")
            op = getattr(getattr(torch.ops.fbgemm, packet), overload or "default")
            library.impl(op, functools.partial(_through_the_host, op), key)


def _through_the_host(op, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    device = next(tensor.device for tensor in tensors if not tensor.is_cpu)
    with cuda_meter.uncounted(), torch._C.DisableTorchFunction():
        copies = {id(tensor): tensor.detach().cpu() for tensor in tensors}
        host_args, host_kwargs = tree_map(lambda leaf: copies.get(id(leaf), leaf), (args, kwargs))
        result = op(*host_args, **host_kwargs)
        for tensor in _written(op, args, kwargs):
            tensor.data.copy_(copies[id(tensor)])
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), result)


def _written(op, args, kwargs):
    for position, argument in enumerate(op._schema.arguments):
        if argument.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
