"""The device's kernels. Nearly all are the CPU's, run on the device's memory.

Ops that torch composes of other ops, and rowdelta's, need none: they run as they do on CUDA.
"""

import functools

import torch
from torch._C import DispatchKey

from tests.support.simulated import copies, memory, rules, stream

_aten = torch.ops.aten
_libraries = []

# Their CPU kernels touch no element, so they serve any device.
_METADATA_OPS = [
    _aten._reshape_alias.default,
    _aten.as_strided.default,
    _aten.is_set_to.default,
    _aten.set_.source_Storage,
    _aten.set_.source_Storage_storage_offset,
    _aten.set_.source_Tensor,
    _aten.unfold.default,
    _aten.view.default,
    _aten.view_as_complex.default,
    _aten.view_as_real.default,
]


def register():
    kernels = {op: functools.partial(run, op) for op in aten_ops("CPU")}
    kernels |= {op: functools.partial(op._op_dk, DispatchKey.CPU) for op in _METADATA_OPS}
    kernels |= {
        _aten._copy_from.default: copies.copy,
        _aten._to_copy.default: copies.to_copy,
        _aten.empty.memory_format: functools.partial(_allocate, _aten.empty.memory_format),
        _aten.empty_strided.default: functools.partial(_allocate, _aten.empty_strided.default),
        _aten.record_stream.default: lambda tensor, stream: None,
    }
    implement(kernels, "PrivateUse1")


def aten_ops(key):
    """The ops of aten that have a kernel for a dispatch key."""
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(_aten, packet), overload or "default")


def implement(kernels, key):
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for op, kernel in kernels.items():
        library.impl(op, kernel, key)


@stream.kernel
def _allocate(op, *args, device, pin_memory=None, **kwargs):
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    host = op(*args, device=memory.HOST, **kwargs)
    host.untyped_storage().fill_(memory.GARBAGE)
    return memory.on_device(host, device)


@stream.kernel
def run(op, *args, **kwargs):
    """Check a call as CUDA would, make it on the host, and count it."""
    signature = rules.signature_of(op)
    arguments = dict(zip(signature.arguments, args, strict=False), **kwargs)
    tensors = _tensors_in(arguments.values())
    written = _tensors_in(arguments.get(name) for name in signature.written)
    call = _HostCall(rules.device_of(signature.name, arguments, tensors, written))

    host_args = call.to_host(list(args))
    # A number that torch has wrapped in a tensor reaches Python as a number again.
    for position in signature.need_a_tensor:
        if not isinstance(number := args[position], torch.Tensor):
            host_args[position] = torch.tensor(number, dtype=torch.result_type(tensors[0], number))
    try:
        result = op(*host_args, **{name: call.to_host(value) for name, value in kwargs.items()})
    except (IndexError, RuntimeError) as error:
        rules.check_error(signature.name, error)
        raise
    for tensor in written:
        call.write_back(tensor)
    result = call.to_device(result)
    rules.count(signature.name, arguments, _tensors_in([result]))
    return result


class _HostCall:
    """Translates the arguments of one call to the host, and its results back."""

    def __init__(self, device):
        self.device = device
        self.twins = {}  # by the id of a tensor on the device
        self.originals = {}  # by the id of its twin

    def to_host(self, value):
        if isinstance(value, list):
            return [self.to_host(item) for item in value]
        if isinstance(value, torch.device):
            return memory.HOST
        if not isinstance(value, torch.Tensor) or value.is_cpu:
            return value
        if id(value) not in self.twins:
            twin = self.twins[id(value)] = memory.on_host(value)
            self.originals[id(twin)] = value
        return self.twins[id(value)]

    def write_back(self, tensor):
        """The values are in place already, unless the op resized the tensor."""
        memory.follow(tensor, self.twins[id(tensor)])

    def to_device(self, value):
        if isinstance(value, (list, tuple)):
            return type(value)(self.to_device(item) for item in value)
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in self.originals:
            return self.originals[id(value)]
        return memory.on_device(value, self.device)


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _tensors_in(value)
    return found
