"""Sparse tensors on the device, which the gradients of tables can be."""

import functools

from torch._C import DispatchKey

from tests.support.simulated import dispatch

# Their CPU kernels only call other ops on the indices and values, which may be on any device.
_STRUCTURAL = {
    "_coalesced_",
    "_dimI",
    "_dimV",
    "_indices",
    "_nnz",
    "_sparse_coo_tensor_with_dims",
    "_sparse_coo_tensor_with_dims_and_tensors",
    "_values",
    "clone",
    "copy_",
    "copy_sparse_to_sparse_",
    "dense_dim",
    "empty",
    "empty_like",
    "indices",
    "is_coalesced",
    "resize_as_sparse_",
    "sparse_dim",
    "sparse_resize_",
    "sparse_resize_and_clear_",
    "values",
    "zero_",
}


def register():
    kernels = {}
    for op in dispatch.aten_ops("SparseCPU"):
        if op.overloadpacket.__name__ in _STRUCTURAL:
            kernels[op] = functools.partial(op._op_dk, DispatchKey.SparseCPU)
        else:
            kernels[op] = functools.partial(dispatch.run, op)
    dispatch.implement(kernels, "SparsePrivateUse1")
