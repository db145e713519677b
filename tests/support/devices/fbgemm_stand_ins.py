"""Runs FBGEMM's ops on a device that its build has no kernels for, by way of uncounted copies."""

import functools

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.devices.spending import uncounted

_SERVES_ANY_DEVICE = ("CompositeImplicitAutograd", "CompositeExplicitAutograd")
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_libraries = []


def has_cuda_build():
    return _has_kernel("fbgemm::asynchronous_complete_cumsum", "CUDA") and not _libraries


def register(key):
    """Give a kernel for a dispatch key to each op that only has one for the CPU."""
    _libraries.append(library := torch.library.Library("fbgemm", "IMPL"))
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("fbgemm::") and _is_for_the_cpu(name) and not _has_kernel(name, key):
            packet, _, overload = name.removeprefix("fbgemm::").partition(".")
            op = getattr(getattr(torch.ops.fbgemm, packet), overload or "default")
            library.impl(op, functools.partial(_through_the_host, op), key)


def _is_for_the_cpu(name):
    if name == "fbgemm::murmur_hash3":  # the CPU build offers its CPU kernel to every device
        return True
    return _has_kernel(name, "CPU") and not any(_has_kernel(name, k) for k in _SERVES_ANY_DEVICE)


def _through_the_host(op, *args, **kwargs):
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, args, strict=False), **kwargs)
    device = next(tensor.device for tensor in _tensors_in(given) if not tensor.is_cpu)
    with uncounted(), torch._C.DisableTorchFunction():
        on_host = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), given)
        if (placements := on_host.get("weights_placements")) is not None:
            on_host["weights_placements"] = torch.full_like(placements, EmbeddingLocation.HOST)
        positional = [on_host[name] for name in names[: len(args)]]
        result = op(*positional, **{name: on_host[name] for name in kwargs})

        for argument in op._schema.arguments:
            if argument.is_write:
                pair = (_tensors_in(side.get(argument.name)) for side in (given, on_host))
                for tensor, values in zip(*pair, strict=True):
                    tensor.data.copy_(values)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), result)


def _tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
