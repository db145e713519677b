"""The device's memory: host memory, seen through a storage that claims to be on the device."""

import functools

import torch
from torch._C import DispatchKey

NAME = "sim"
HOST = torch.device("cpu")
DEVICE_COUNT = 2
GARBAGE = 0xA5

_aten = torch.ops.aten
_alias = _aten.alias.default._op_dk


class _Unbacked(torch.Tensor):
    """Only a subclass can be made on a device that has no allocator."""

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise NotImplementedError


def is_simulated(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


@functools.cache
def indexed(device):
    index = torch.device(device).index or 0
    if index >= DEVICE_COUNT:
        raise RuntimeError(f"invalid device ordinal: {device}")
    return torch.device(NAME, index)


def device_storage(host_storage, device):
    storage = torch._C._construct_storage_from_data_pointer(
        host_storage.data_ptr(), indexed(device), host_storage.nbytes()
    )
    storage.host = host_storage  # torch keeps this object for as long as any tensor uses it
    return storage


def on_device(host, device):
    """A tensor on ``device`` that takes over the memory of ``host``."""
    if host.is_sparse:
        indices, values = (on_device(part, device) for part in (host._indices(), host._values()))
        return _sparse_like(host, indices, values)
    blank = _blank(device, host.dtype, torch.is_inference_mode_enabled())
    tensor = _alias(DispatchKey.CompositeExplicitAutograd, blank)
    _point(tensor, device_storage(host.untyped_storage(), device), host)
    return tensor


@functools.cache
def _blank(device, dtype, is_inference):
    """Its aliases are plain tensors, and inference tensors if it is one."""
    return torch.Tensor._make_wrapper_subclass(_Unbacked, (0,), dtype=dtype, device=indexed(device))


def on_host(tensor):
    """A CPU tensor on the memory of ``tensor``. Nothing is copied or counted."""
    if tensor.is_sparse:
        return _sparse_like(tensor, on_host(tensor._indices()), on_host(tensor._values()))
    host = torch.empty(0, dtype=tensor.dtype, device=HOST)
    storage = tensor.untyped_storage()
    if not hasattr(storage, "host"):  # a slice of another storage
        storage.host = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), host.device, storage.nbytes()
        )
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return host.set_(storage.host, tensor.storage_offset(), tensor.shape, tensor.stride())


def follow(tensor, host):
    """Give ``tensor`` the shape and the memory that an op has given to ``on_host(tensor)``."""
    if tensor.is_sparse:
        source = on_device(host, tensor.device)
        _aten.copy_sparse_to_sparse_.default._op_dk(DispatchKey.SparseCPU, tensor, source)
        return
    storage = tensor.untyped_storage()
    if storage.data_ptr() != host.untyped_storage().data_ptr():
        _point(tensor, device_storage(host.untyped_storage(), tensor.device), host)
    elif (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
        _point(tensor, storage, host)


def _sparse_like(like, indices, values):
    return _aten._sparse_coo_tensor_with_dims_and_tensors.default._op_dk(
        DispatchKey.SparseCPU,
        like.sparse_dim(),
        like.dense_dim(),
        like.shape,
        indices,
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=like.is_coalesced(),
    )


def _point(tensor, storage, like):
    _aten.set_.source_Storage_storage_offset._op_dk(
        DispatchKey.CPU, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )


def pin(host):
    host.untyped_storage().pinned = True
    return host


def is_pinned(host):
    return getattr(host.untyped_storage(), "pinned", False)
